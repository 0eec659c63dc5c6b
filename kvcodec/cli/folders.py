"""Finds the files under a folder for `-r`, and makes the folders of a tree that mirrors it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvcodec.cli import phrases
from kvcodec.cli.terminal import say
from kvcodec.runtime.access import Access, grant
from kvcodec.runtime.atomic import is_partial, opened_folder
from kvcodec.runtime.paths import STREAM, os_errors


class Source(NamedTuple):
    """An input that was named, or found in a folder."""

    path: str
    depth: int = 0  # 0 if it was named, 1 if it lies directly in a named folder, and so on
    refusal: str = ""  # the reason, if it is a folder that cannot be listed


def is_tree(path: str) -> bool:
    """Says whether `-r` goes into this path. An empty one, as from an unset variable, is none."""
    return path != STREAM and os.path.isdir(path)  # noqa: PTH112


def sources_under(
    paths: Sequence[str], is_wanted: Callable[[str], bool], *, quiet: bool
) -> list[Source]:
    """Puts the wanted files under each folder in its place, and says how many it passed over.

    The list is complete before anything is written, so no output is taken for an input. Links in
    a folder are not followed: they may form a loop, or lead to files that the user did not mean.
    """
    sources: dict[str, Source] = {}  # by real path, since the named folders may overlap
    passed_over = set()
    for path in paths:
        for source in _entries(path, depth=1) if is_tree(path) else [Source(path)]:
            if source.refusal or not source.depth or _is_taken(source.path, is_wanted):
                sources.setdefault(os.path.realpath(source.path), source)
            else:
                passed_over.add(source.path)
    if (passed_over or not sources) and not quiet:
        taken = phrases.counted(len(sources), "input")
        others = phrases.counted(len(passed_over), "link or other file", "links or other files")
        say(f"note: found {taken}, and passed over {others}", to_stderr=True)
    return list(sources.values())


def _entries(folder: str, depth: int) -> Iterator[Source]:
    """Yields all that is under the folder and is no folder itself, in the order of the names."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted((each.path, each.is_dir(follow_symlinks=False)) for each in listing)
    except OSError as error:
        yield Source(folder, depth - 1, refusal=f"cannot read {folder}: {error.strerror}")
        return
    for path, is_folder in entries:
        if is_folder:
            yield from _entries(path, depth + 1)
        else:
            yield Source(path, depth)


def _is_taken(path: str, is_wanted: Callable[[str], bool]) -> bool:
    file = Path(path)
    try:
        return not file.is_symlink() and file.is_file() and not is_partial(file) and is_wanted(path)
    except OSError:  # Its job will report why it cannot be read.
        return True


def make_mirror(source: str, out: str, depth: int) -> None:
    """Makes those that are missing of the `depth` folders above `out`.

    Each is as private as the folder above `source` that it stands for, since that folder may be
    all that keeps others from the files in it.
    """
    for level in reversed(range(depth)):
        original, mirror = Path(source).parents[level], Path(out).parents[level]
        with os_errors(f"cannot make {mirror}"), contextlib.suppress(FileExistsError):
            mirror.mkdir()
            with opened_folder(mirror) as descriptor:
                grant(descriptor, replaced=None, sources=[Access.of(original)])
