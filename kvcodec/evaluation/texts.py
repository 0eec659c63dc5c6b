"""Texts to measure on: the user's files, or ones that need no download."""

import codecs
import random
import sysconfig
from pathlib import Path

from kvcodec.errors import KVCodecError
from kvcodec.evaluation.model import Model
from kvcodec.runtime.inputs import read_whole

_OPENINGS = [
    "The history of the town begins with the river, which",
    "She had not expected the letter to arrive so soon, and",
    "In this report we describe how the committee reached its",
    "There are three things that every beginner should know about",
]
_VARIED_OPENINGS = [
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
_PIECES = 4
_SYLLABLES = ["ka", "lo", "mi", "ren", "tus", "vo", "zed", "pa", "ni", "gor"]
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path) -> str:
    """UTF-8; UTF-16 or UTF-32 with a byte order mark; or Windows-1252. Any line endings."""
    data = read_whole(path)
    marked = [name for mark, name in _MARKS.items() if data.startswith(mark)]
    for encoding in marked[:1] or ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise KVCodecError(f"{path} is not a text file; save it as UTF-8")


def python_source(module: str) -> str:
    """A file of the installed Python's own library."""
    return read_text(Path(sysconfig.get_path("stdlib")) / module)


def facts(seed: int, count: int) -> list[str]:
    rng = random.Random(seed)
    return [
        f"The code of {''.join(rng.choices(_SYLLABLES, k=3))} is {rng.randrange(10**4, 10**5)}.\n"
        for _ in range(count)
    ]


def ledger(model: Model, seed: int, context: int, tokens: int) -> str:
    """Random facts, then the same ones reordered: predictable only by reading the context."""
    per_fact = model.tokens("".join(facts(seed, 20))).shape[1] / 20
    rows = facts(seed, max(int(0.9 * context / per_fact), 2))
    rng, repeats = random.Random(seed), 1 + int(tokens / per_fact / len(rows))
    return "".join(rows + [row for _ in range(repeats) for row in rng.sample(rows, len(rows))])


def calibration_texts(model: Model, tokens: int, count: int) -> list[str]:
    """A window's worth each, sampled from the model. The openings vary the kind of text."""
    pieces: list[str] = []  # several to a window, since long samples take far longer
    while (missing := count * _PIECES - len(pieces)) > 0:
        openings = (_VARIED_OPENINGS * 4)[:missing]
        pieces += model.sample(openings, tokens * 21 // 20 // _PIECES + 8, seed=1 + len(pieces))
    random.Random(0).shuffle(pieces)
    return ["\n\n".join(pieces[first::count]) for first in range(count)]


def own_texts(model: Model, context: int, tokens: int) -> list[str]:
    """Eight texts of at least `tokens` tokens: prose from the model, code, and facts to look up."""
    # Sampled tokens do not all survive being decoded and tokenised again.
    prose = model.sample(_OPENINGS, min(tokens * 9 // 8 + 8, model.longest))
    code = [python_source("heapq.py")[6000:], python_source("shutil.py")]
    texts = [*prose, *code, *(ledger(model, seed, context, tokens) for seed in (1, 2))]
    return [text * -(-tokens // max(model.tokens(text).shape[1] - 2, 1)) for text in texts]
