"""Opening a user's file, with errors that name it."""

import contextlib
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from kvcodec.errors import KVCodecError
from kvcodec.runtime.atomic import StrPath, check_writable

STREAM = "-"  # in place of a path: standard input or output


def opened(path: StrPath) -> BinaryIO:
    try:
        if stat.S_ISREG(Path(path).stat().st_mode):
            return Path(path).open("rb")
    except (OSError, ValueError) as error:  # the latter for a name with a null character
        reason = getattr(error, "strerror", None) or error
        raise KVCodecError(f"cannot read {path}: {reason}") from error
    raise KVCodecError(f"cannot read {path}: it is not a regular file")


def check_output(source: StrPath, out: StrPath, overwrite: bool) -> None:
    """Before the work starts, not after it."""
    if out != STREAM:
        if source != STREAM and (identity := identity_of(out)) and identity == identity_of(source):
            raise KVCodecError(f"{out} is the input too; write to another file")
        check_writable(out, overwrite)


def identity_of(path: StrPath) -> tuple[int, int] | None:
    """What all the names of one file have in common; None if the path leads to none."""
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def is_pipe(path: StrPath) -> bool:
    try:
        return stat.S_ISFIFO(Path(path).stat().st_mode)
    except (OSError, ValueError):
        return False


@contextlib.contextmanager
def naming(path: StrPath) -> Iterator[None]:
    try:
        yield
    except KVCodecError as error:
        raise KVCodecError(f"{shown(path)}: {error}") from None


def shown(path: StrPath, stream: str = "standard input") -> str:
    return stream if path == STREAM else str(path)
