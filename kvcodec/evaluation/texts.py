"""Texts to measure on: the user's files, or ones that need no download."""

import codecs
import logging
import random
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.inputs import read_whole

if TYPE_CHECKING:
    from kvcodec.evaluation.model import Model

# Evaluation and calibration start the model off differently, so that they share no text.
_EVALUATION_OPENINGS = [
    "The history of the town begins with the river, which",
    "She had not expected the letter to arrive so soon, and",
    "In this report we describe how the committee reached its",
    "There are three things that every beginner should know about",
]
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
    """Returns lines that each give a made-up name a random five-digit code."""
    rng = random.Random(seed)
    return [
        f"The code of {''.join(rng.choices(_SYLLABLES, k=3))} is {rng.randrange(10**4, 10**5)}.\n"
        for _ in range(count)
    ]


def look_up_text(model: "Model", seed: int, context: int, tokens: int) -> str:
    """Lists facts in nine tenths of the context, and then repeats them in other orders.

    The repeats can only be predicted by looking the codes up in the context.
    """
    tokens_per_fact = model.tokens("".join(facts(seed, 20))).shape[1] / 20
    rows = facts(seed, max(int(0.9 * context / tokens_per_fact), 2))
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


def default_texts(model: "Model", context: int, tokens: int) -> list[str]:
    """Returns eight texts of at least `tokens` tokens: prose, code, and facts to look up."""
    # Sampled text shrinks when it is tokenised again, so an eighth more is made.
    prose = model.sample(_EVALUATION_OPENINGS, min(tokens * 9 // 8 + 8, model.max_positions))
    code = [python_source("heapq.py")[6000:], python_source("shutil.py")]  # past heapq's essay
    texts = [*prose, *code, *(look_up_text(model, seed, context, tokens) for seed in (1, 2))]
    # A text that is still too short is repeated. Two of its tokens may be special, or may merge.
    return [text * ceil_div(tokens, max(model.tokens(text).shape[1] - 2, 1)) for text in texts]
