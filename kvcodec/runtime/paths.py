"""Opens and identifies a user's files, with errors that name them."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

from kvcodec.errors import KVCodecError

StrPath: TypeAlias = str | os.PathLike[str]
STREAM = "-"  # in place of a path: standard input or output


@contextlib.contextmanager
def os_errors(what: str, *, also: type[Exception] = OSError, remedy: str = "") -> Iterator[None]:
    """Turns an OSError into a refusal such as "cannot read x: No such file".

    `also` is for the ValueError that a path with a null character causes.
    """
    try:
        yield
    except (OSError, also) as error:
        reason = getattr(error, "strerror", None) or error
        raise KVCodecError(f"{what}: {reason}{remedy}") from error


@contextlib.contextmanager
def naming(path: StrPath) -> Iterator[None]:
    """Puts the path in front of any refusal that the block raises."""
    try:
        yield
    except KVCodecError as error:
        raise KVCodecError(f"{shown(path)}: {error}") from None


def shown(path: StrPath, stream: str = "standard input") -> str:
    """Returns what a message calls the path."""
    return stream if path == STREAM else str(path)


def opened(path: StrPath) -> BinaryIO:
    """Opens a regular file for reading. Anything else could block, or never end."""
    with os_errors(f"cannot read {path}", also=ValueError):
        if stat.S_ISREG(Path(path).stat().st_mode):
            return Path(path).open("rb")
    raise KVCodecError(f"cannot read {path}: it is not a regular file")


def identity_of(path: StrPath) -> tuple[int, int] | None:
    """Returns the device and inode that all names of a file share, or None if there is no file."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_pipe(path: StrPath) -> bool:
    with os_errors(f"cannot read {path}"):
        return Path(path).is_fifo()
