"""Reads the user's texts, and makes ones that need no download."""

import codecs
import itertools
import logging
import random
import sysconfig
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kvcodec.errors import KVCodecError
from kvcodec.runtime.inputs import read_whole

if TYPE_CHECKING:
    from kvcodec.evaluation.model import Model
    from kvcodec.evaluation.tokenizer import Tokenizer

_CALIBRATION_OPENINGS = [
    "The battle was fought in the spring of 1644, near",
    "Once upon a time, in a village by the sea,",
    "import os\nimport sys\n\n\ndef parse_arguments(argv):",
    "Abstract. We study the effect of temperature on the",
    "Question: How do vaccines work?\nAnswer: When",
    "The city council voted on Tuesday to approve a",
    "To solve the equation 3x + 7 = 22, we first",
    '"I never said that," he replied, and turned',
    "#include <stdio.h>\n\nstatic int compare(const void",
    "The album was released in March 1998 and reached",
    "Ingredients: 2 cups of flour, 1 teaspoon of",
    "This agreement is made between the parties named below and",
    "La historia de la ciudad comienza con",
    "Year | Country | Population | Area\n1990 |",
    "Dear team,\n\nThank you for your patience while we",
    "Photosynthesis is the process by which green plants",
]
_SAMPLES_PER_WINDOW = 4  # Several short samples take far less time than one long one.
_SYLLABLES = ["ka", "lo", "mi", "ren", "tus", "vo", "zed", "pa", "ni", "gor"]
_MIN_TOKENS_PER_FACT = 5  # It has six words.
_MAX_FREE_FACTS = 128  # Of more than this many from `facts`, over an eighth would share a name.
_UNMARKED_ENCODINGS = ["utf-8", "cp1252"]  # of files without a byte order mark, in this order
_EMPTY_FILES = {b"", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE}
_EMPTY_FILES |= {codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE}

# The decoder would warn about a binary file, which `read_text` refuses in its own words.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


def read_text(path: Path) -> str:
    """Reads UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte order mark, with any line ends."""
    from bs4 import UnicodeDammit

    if (data := read_whole(path)) in _EMPTY_FILES:  # The decoder takes these for failures.
        return ""
    decoded = UnicodeDammit(data, user_encodings=_UNMARKED_ENCODINGS)
    text, marked = decoded.unicode_markup, decoded.detector.sniffed_encoding
    known = _UNMARKED_ENCODINGS if marked in (None, "utf-8") else [marked]
    # Any other encoding is a guess, and a wrong guess would quietly spoil a profile.
    is_sure = decoded.original_encoding in known and not decoded.contains_replacement_characters
    if not is_sure or not text or "\0" in text:
        raise KVCodecError(f"{path} is not a text file; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def python_source(module: str) -> str:
    """Returns a file of the installed Python's standard library."""
    return read_whole(Path(sysconfig.get_path("stdlib")) / module).decode()


def facts(seed: int, count: int) -> list[str]:
    """Returns lines that each give one of 1,000 made-up names a random five-digit code."""
    rng = random.Random(seed)
    return [_fact(rng, syllables=3) for _ in range(count)]


def _fact(rng: random.Random, syllables: int) -> str:
    name = "".join(rng.choices(_SYLLABLES, k=syllables))
    return f"The code of {name} is {rng.randrange(10**4, 10**5)}.\n"


def code_span(fact: str) -> tuple[int, int]:
    """Returns where a fact's code starts, with the space before it, and where it ends."""
    return fact.rindex(" "), fact.rindex(".")


def facts_within(tokenizer: "Model | Tokenizer", seed: int, tokens: int) -> list[str]:
    """Returns as many facts as fit in `tokens` tokens. No two of them have the same name."""
    rows = list(itertools.islice(_distinct_facts(seed), max(tokens, 0) // _MIN_TOKENS_PER_FACT))

    def length(count: int) -> int:
        return tokenizer.tokens("".join(rows[:count])).shape[1]

    return rows[: bisect_right(range(1, len(rows) + 1), tokens, key=length)]


def _distinct_facts(seed: int) -> Iterator[str]:
    """Never ends: the names get another syllable once nearly half of the shorter ones are used."""
    rng = random.Random(seed)
    for syllables in itertools.count(3):
        drawn = (_fact(rng, syllables) for _ in range(len(_SYLLABLES) ** syllables * 3 // 5))
        yield from {fact[: code_span(fact)[0]]: fact for fact in drawn}.values()


def look_up_text(model: "Model | Tokenizer", seed: int, context: int, tokens: int) -> str:
    """Lists facts in nine tenths of the context, and then repeats them in other orders.

    The repeats can only be predicted by looking the codes up in the context.
    """
    tokens_per_fact = model.tokens("".join(facts(seed, 20))).shape[1] / 20
    rows = facts(seed, max(int(0.9 * context / tokens_per_fact), 2))
    if len(rows) > _MAX_FREE_FACTS:
        rows = facts_within(model, seed, int(0.9 * context))
    rng, repeats = random.Random(seed), 1 + int(tokens / tokens_per_fact / len(rows))
    return "".join(rows + [row for _ in range(repeats) for row in rng.sample(rows, len(rows))])


def calibration_texts(model: "Model", tokens: int, count: int) -> list[str]:
    """Has the model write `count` varied texts of a little over `tokens` tokens each."""
    # Sampled text shrinks when it is tokenised again, so a twentieth more is made.
    length = tokens * 21 // 20 // _SAMPLES_PER_WINDOW + 8
    samples: list[str] = []
    while (missing := count * _SAMPLES_PER_WINDOW - len(samples)) > 0:
        batch = (_CALIBRATION_OPENINGS * 4)[:missing]  # up to 64 sequences at once
        samples += model.sample(batch, length, seed=1 + len(samples))
    random.Random(0).shuffle(samples)
    return ["\n\n".join(samples[first::count]) for first in range(count)]
