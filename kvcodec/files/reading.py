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
from kvcodec.atomic import StrPath
from kvcodec.errors import KVCodecError


def mapped(path: StrPath) -> Bytes:
    """A file's bytes. They are read from disk only as they are used."""
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise KVCodecError(f"cannot read {path}: it is not a regular file")
        with Path(path).open("rb") as file:
            return map_open_file(file)
    except OSError as error:
        raise KVCodecError(f"cannot read {path}: {error.strerror or error}") from error


def map_open_file(file: BinaryIO) -> Bytes:
    file.flush()
    if not os.fstat(file.fileno()).st_size:
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


@contextlib.contextmanager
def naming(path: StrPath) -> Iterator[None]:
    try:
        yield
    except KVCodecError as error:
        raise KVCodecError(f"{path}: {error}") from None
