"""The kinds of text that are measured apart: the user's, and built-in ones that need no download.

A built-in kind never fills a long text window by repeating a text. The model would copy from the
first occurrence, which is easier than predicting, and every setting would look better than it is.
"""

import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from kvcodec.errors import KVCodecError, brief
from kvcodec.evaluation.texts import look_up_text, python_source, read_text
from kvcodec.evaluation.tokenizer import Tokenizer

BUILT_IN = ("prose", "code", "look-up")
_FIRST_MODULES = ["heapq.py", "shutil.py"]  # Short windows get the benchmarks' code.
_NOT_PROSE = re.compile(r">>>|::=|[-=*]{4}")  # examples, grammars, tables and underlined headings


class Text(NamedTuple):
    name: str  # says where it is from
    content: str


class Kind(NamedTuple):
    """A kind of text.

    Attributes:
        files: the user's texts, each named by its path. A built-in kind has none.
        required: whether it was asked for by name, so that leaving it out would be an error.
    """

    name: str
    files: list[Text]
    required: bool = False

    def texts(self, tokenizer: Tokenizer, context: int, tokens: int) -> Iterable[Text]:
        """Returns texts from which windows of `tokens` tokens can be cut. They may never end."""
        if self.files:
            return self.files
        if self.name == "look-up":
            return (
                Text(f"list {seed}", look_up_text(tokenizer, seed, context, tokens))
                for seed in count(1)
            )
        return _joined(_manual() if self.name == "prose" else _modules(), tokenizer, tokens)


def kinds_of(files: Sequence[Path], named: Sequence[str]) -> list[Kind]:
    """Reads the values of `--text` and of `--kind`. Without any, the built-in kinds are used."""
    kinds = {str(path): Kind(str(path), [_read(path)]) for path in files}
    for value in dict.fromkeys(named):
        name, equals, path = value.partition("=")
        if not ((name and path) if equals else name in BUILT_IN):
            raise KVCodecError(
                f"--kind takes NAME=FILE, or one of {', '.join(BUILT_IN)}; not {brief(value)}"
            )
        if name in kinds and not (path and kinds[name].required and kinds[name].files):
            raise KVCodecError(f"two kinds of text are both named {name}; rename one")
        kind = kinds.setdefault(name, Kind(name, [], required=True))
        if path:
            kind.files.append(_read(Path(path)))
    return list(kinds.values()) or [Kind(name, []) for name in BUILT_IN]


def _read(path: Path) -> Text:
    return Text(str(path), read_text(path))


def _joined(parts: Iterable[Text], tokenizer: Tokenizer, tokens: int) -> Iterator[Text]:
    """Joins consecutive parts into texts that each have at least `tokens` tokens."""
    group: list[Text] = []
    length = 0
    for part in parts:
        group.append(part)
        length += tokenizer.tokens(part.content).shape[1] - 1  # A token may merge at the seam.
        if length >= tokens:
            name = group[0].name + (f" and {len(group) - 1} more" if len(group) > 1 else "")
            yield Text(name, "\n\n".join(each.content for each in group))
            group, length = [], 0


def _manual() -> Iterator[Text]:
    """Yields the running text of the language reference behind `help()`, longest topic first."""
    try:
        from pydoc_data.topics import topics
    except ImportError:  # Some distributions leave it out to save space.
        return
    seen: set[str] = set()  # Topics overlap: a chapter's sections are also topics of their own.
    for topic in sorted(topics, key=lambda topic: -len(topics[topic])):
        unwrapped = (" ".join(each.split()) for each in re.split(r"\n\s*\n", topics[topic]))
        new = [p for p in dict.fromkeys(unwrapped) if p not in seen and not _NOT_PROSE.search(p)]
        seen.update(new)
        if new:
            yield Text(f"pydoc {topic}", "\n\n".join(new))


def _modules() -> Iterator[Text]:
    """Yields modules of Python's library, without the licences and essays at their tops."""
    present = sorted(path.name for path in Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for module in sorted(present, key=lambda module: module not in _FIRST_MODULES):
        source = python_source(module)
        if definition := re.search(r"^(def|class) \w+[(:]", source, re.MULTILINE):
            yield Text(module, source[definition.start() :])
