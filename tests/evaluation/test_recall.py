import re
from types import SimpleNamespace

import pytest
import torch

from kvcodec.evaluation.recall import make_quizzes, take_quiz, totals

pytestmark = pytest.mark.model
FACT = re.compile(r"of (\w+) is (\d{5})")


class Reader:
    """A model whose cache is the context's text. It predicts each code from that, and no more."""

    model = SimpleNamespace(device="cpu")

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    def prefill(self, ids):
        return self.tokenizer.text(ids)

    def logits(self, ids, cache):
        codes, asked = dict(FACT.findall(cache)), FACT.findall(self.tokenizer.text(ids))
        # This has the tokens of the questions, but with wrong ones on either side of each code.
        answers = "".join(f"The code of {name} was {codes[name]}?\n" for name, _ in asked)
        guesses = self.tokenizer.tokens(answers)[0].roll(-1)
        return SimpleNamespace(argmax=lambda _: guesses)


@pytest.mark.parametrize("positions", [8192, 340])
def test_a_fact_is_found_only_if_all_of_its_code_is(tokenizer, positions):
    quizzes = make_quizzes(tokenizer, 300, positions, facts=25)
    methods = {
        "first digit": lambda cache: (re.sub(r"is \d", "is 0", cache), 4),
        "last digit": lambda cache: (re.sub(r"[13579]\.", "0.", cache), 2),
    }
    bf16, first, last = totals([list(take_quiz(Reader(tokenizer), q, methods)) for q in quizzes])
    asked = [each.ids for quiz in quizzes for each in quiz.passes]
    is_even = [int(code) % 2 == 0 for _, code in FACT.findall(tokenizer.text(torch.cat(asked, 1)))]
    assert (bf16.method, bf16.found, first.found, last.answers) == ("bf16", 25, 0, is_even)
    assert 0 < last.lost_against(bf16) == 25 - last.found and bf16.lost_against(last) == 0
    for quiz in quizzes:
        assert 280 < quiz.ids.shape[1] <= 300
        assert all(quiz.ids.shape[1] + each.ids.shape[1] <= positions for each in quiz.passes)


def test_a_long_list_in_a_chat_fills_the_context_and_has_no_name_twice(tokenizer):
    (quiz,) = make_quizzes(tokenizer, 9000, 10_000, facts=5, chat=True)
    text = tokenizer.text(quiz.ids)
    assert text.startswith("<|im_start|>user:The code") and text.endswith("<|im_start|>assistant:")
    assert 8975 < quiz.ids.shape[1] <= 9000
    assert len(dict(FACT.findall(text))) == text.count("The code")


@pytest.mark.parametrize(("context", "positions"), [(10, 8192), (300, 301)])
def test_there_is_no_quiz_where_no_fact_fits(tokenizer, context, positions):
    assert make_quizzes(tokenizer, context, positions, facts=120) == []
