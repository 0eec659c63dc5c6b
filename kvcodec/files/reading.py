"""Opening a user's file, with errors that name it."""

import contextlib
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kvcodec.arrays import Bytes
from kvcodec.atomic import StrPath, check_writable
from kvcodec.errors import KVCodecError

STREAM = "-"  # in place of a path: standard input or output
MAX_INDEX_BYTES = 16 << 20  # of a safetensors header, or a zip file's directory
MAX_TENSORS = 1 << 15


def opened(path: StrPath) -> BinaryIO:
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise KVCodecError(f"cannot read {path}: it is not a regular file")
        return Path(path).open("rb")
    except OSError as error:
        raise KVCodecError(f"cannot read {path}: {error.strerror or error}") from error


def mapped(path: StrPath) -> Bytes:
    """A file's bytes. They are read from disk only as they are used."""
    with opened(path) as file:
        return np.frombuffer(mapping_of(file), np.uint8)


def mapping_of(file: BinaryIO, access: int = mmap.ACCESS_READ) -> mmap.mmap | bytearray:
    file.flush()
    if not os.fstat(file.fileno()).st_size:
        return bytearray()
    return mmap.mmap(file.fileno(), 0, access=access)


def check_output(source: StrPath, out: StrPath, overwrite: bool) -> None:
    """Before the work starts, not after it."""
    if out != STREAM:
        if source != STREAM and Path(out).exists() and Path(source).exists():
            if Path(out).samefile(source):
                raise KVCodecError(f"{out} is the input too; write to another file")
        check_writable(out, overwrite)


def require_few_tensors(count: int) -> None:
    if count > MAX_TENSORS:
        raise KVCodecError(f"it has more than {MAX_TENSORS:,} tensors; split it")


def require_small_index(what: str, size: int, most: int = MAX_INDEX_BYTES) -> None:
    if size > most:
        raise KVCodecError(f"its {what} has {size:,} bytes, and the limit is {most >> 20} MiB")


@contextlib.contextmanager
def naming(path: StrPath) -> Iterator[None]:
    try:
        yield
    except KVCodecError as error:
        raise KVCodecError(f"{shown(path)}: {error}") from None


def shown(path: StrPath, stream: str = "standard input") -> str:
    return stream if path == STREAM else str(path)
