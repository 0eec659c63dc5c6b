import re

import pytest

from kvcodec.evaluation.kinds import Kind, Text, kinds_of
from kvcodec.evaluation.windows import Cutter, turns_of


@pytest.mark.model
@pytest.mark.parametrize("kind", ["prose", "code"])
def test_long_built_in_windows_repeat_nothing(tokenizer, kind):
    windows = Cutter(tokenizer, 7168, 256, max_windows=6).windows(kinds_of([], [kind]))
    assert [window.ids.shape for window in windows] == [(1, 7424)] * 6
    ids = [token for window in windows for token in window.ids[0].tolist()]
    runs = [tuple(ids[at : at + 64]) for at in range(len(ids) - 64)]
    assert len(set(runs)) > 0.97 * len(runs)


@pytest.mark.model
def test_a_long_look_up_window_asks_for_facts_that_it_has_listed_once(tokenizer):
    (window,) = Cutter(tokenizer, 7168, 256, max_windows=1).windows(kinds_of([], ["look-up"]))
    facts = re.findall(r"of (\w+) is (\d{5})", tokenizer.text(window.ids))
    assert len(dict(facts)) == len(set(facts)) > 350  # No name has two codes.
    assert set(facts[-10:]) <= set(facts[:-20])


@pytest.mark.model
def test_kinds_take_turns_and_so_do_their_texts(tokenizer):
    def text(name, tokens):
        return Text(name, " a" * tokens)

    kinds = [
        Kind("x", [text("a", 25), text("short", 9), text("b", 10)]),
        Kind("y", [text("c", 50)]),
    ]
    windows = Cutter(tokenizer, 8, 2, max_windows=7).windows(kinds)
    assert [f"{window.text}{window.start}" for window in windows] == [
        *("a0", "c0", "b0", "c10", "a10", "c20", "c30")
    ]


@pytest.mark.model
def test_every_window_is_a_chat_of_its_own(tokenizer):
    text = Text("a", "".join(f"Part {n}.\n\n" for n in range(100, 200)))
    windows = Cutter(tokenizer, 40, 8, max_windows=3, chat=True).windows([Kind("a", [text])])
    chats = [tokenizer.text(window.ids) for window in windows]
    assert chats[0].startswith(
        "<|im_start|>user:Part 100.<|im_end|><|im_start|>assistant:Part 101."
    )
    assert len(set(chats)) == 3 and all(chat.startswith("<|im_start|>user:") for chat in chats)
    assert {window.ids.shape for window in windows} == {(1, 48)}


@pytest.mark.parametrize(
    ("text", "turns"),
    [
        ("a\nb\n \n\nc\n\n", ["a\nb", "c"]),
        ("one two\nsix ten and five", ["one two", "six ten and five"]),
        ("one two six ten", ["one", "two six ten"]),
        ("你好世界", ["你好", "世界"]),
    ],
)
def test_the_assistant_always_gets_a_turn(text, turns):
    assert turns_of(text) == turns
