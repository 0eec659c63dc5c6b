"""Texts to measure on: the user's files, or ones that need no download."""

import codecs
import random
import sysconfig
from pathlib import Path

from kvcodec.errors import KVCodecError
from kvcodec.evaluation.model import Model
from kvcodec.files.reading import mapped

_OPENINGS = [
    "The history of the town begins with the river, which",
    "She had not expected the letter to arrive so soon, and",
    "In this report we describe how the committee reached its",
    "There are three things that every beginner should know about",
]
_SYLLABLES = ["ka", "lo", "mi", "ren", "tus", "vo", "zed", "pa", "ni", "gor"]
_MARKS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_MARKS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path) -> str:
    """UTF-8; UTF-16 or UTF-32 with a byte order mark; or Windows-1252. Any line endings."""
    data = mapped(path).tobytes()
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


def own_texts(model: Model, context: int, tokens: int) -> list[str]:
    """Eight texts of at least `tokens` tokens: prose from the model, code, and facts to look up."""
    # Sampled tokens do not all survive being decoded and tokenised again.
    prose = model.sample(_OPENINGS, min(tokens * 9 // 8 + 8, model.longest))
    code = [python_source("heapq.py")[6000:], python_source("shutil.py")]
    texts = [*prose, *code, *(ledger(model, seed, context, tokens) for seed in (1, 2))]
    return [text * -(-tokens // max(model.tokens(text).shape[1] - 2, 1)) for text in texts]
