"""Mapped and temporary files, which stand in for memory when a cache is large."""

import contextlib
import errno
import mmap
import os
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from kvcodec.arrays import Bytes
from kvcodec.atomic import StrPath, atomic_file
from kvcodec.container import MAGIC
from kvcodec.errors import KVCodecError
from kvcodec.files.reading import STREAM, mapping_of, naming, opened

_SHED_SECONDS = 0.02


class Workspace(contextlib.ExitStack):
    """Its temporary files have no names, so they go even if the process is killed.

    The system counts every page of a mapped file that was ever touched as the process's. So a
    thread hands them back to the page cache all the time.
    """

    def __enter__(self) -> Self:
        self._mappings: list[mmap.mmap] = []
        done = threading.Event()
        self.callback(done.set)
        threading.Thread(target=self._shed, args=[done], daemon=True).start()
        return self

    def _shed(self, done: threading.Event) -> None:
        while not done.wait(_SHED_SECONDS):
            for mapping in self._mappings:
                with contextlib.suppress(OSError):  # locked pages stay
                    mapping.madvise(mmap.MADV_DONTNEED)

    def map(self, file: BinaryIO, access: int = mmap.ACCESS_READ) -> Bytes:
        if isinstance(mapping := mapping_of(file, access), mmap.mmap):
            self._mappings.append(mapping)
        return np.frombuffer(mapping, np.uint8)

    def reserve(self, file: BinaryIO, size: int) -> Bytes:
        """`size` zeros to write to. A full disk is an error now, and so not a SIGBUS later."""
        require_room(file, size)
        if size:
            os.posix_fallocate(file.fileno(), 0, size)
        return self.map(file, mmap.ACCESS_WRITE)

    @contextlib.contextmanager
    def temporary(self) -> Iterator[BinaryIO]:
        """The block writes the file, which then lasts as long as the workspace."""
        try:
            file = tempfile.TemporaryFile()  # noqa: SIM115
            self.callback(_discard, file)
            yield file
            file.flush()
        except OSError as error:
            raise KVCodecError(
                f"cannot write a temporary file: {error.strerror or error}; "
                "set TMPDIR to a folder with room"
            ) from error

    def scratch(self, size: int) -> Bytes:
        with self.temporary() as file:
            return self.reserve(file, size)

    def input(self, path: StrPath, check_start: Callable[[bytes], object]) -> BinaryIO:
        """A file that can be mapped. A pipe is copied, unless `check_start` refuses it."""
        if path == STREAM:
            if sys.stdin is None or sys.stdin.isatty():
                raise KVCodecError("standard input is a terminal, or closed; pipe a file into it")
            pipe = sys.stdin.buffer
        elif _is_pipe(path):
            pipe = self.enter_context(Path(path).open("rb"))  # noqa: SIM115
        else:
            return self.enter_context(opened(path))
        with naming(path):
            check_start(start := pipe.read(64))
        with self.temporary() as file:
            file.write(start)
            shutil.copyfileobj(pipe, file)
        return file

    def kvc(self, path: StrPath) -> Bytes:
        return self.map(self.input(path, _require_kvc))

    @contextlib.contextmanager
    def output(self, path: StrPath, overwrite: bool) -> Iterator[BinaryIO]:
        """A seekable file. Nothing of it is seen unless the block ends normally."""
        if path != STREAM:
            with atomic_file(path, overwrite=overwrite) as file:
                yield file
            return
        if sys.stdout is None or sys.stdout.isatty():
            raise KVCodecError("standard output is a terminal, or closed; redirect it")
        with self.temporary() as file:
            yield file
        file.seek(0)
        with open(sys.stdout.fileno(), "wb", closefd=False) as out:
            shutil.copyfileobj(file, out)  # buffered: a raw stream may take only part of a write


def require_room(file: BinaryIO, size: int) -> None:
    disk = os.fstatvfs(file.fileno())
    if disk.f_blocks and size > disk.f_bfree * disk.f_frsize:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {size:,} bytes")


def _require_kvc(start: bytes) -> None:
    if not start.startswith(MAGIC):
        raise KVCodecError("it is not .kvc data" if start else "it is empty")


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # a write that failed would be tried again
        file.close()


def _is_pipe(path: StrPath) -> bool:
    try:
        return stat.S_ISFIFO(Path(path).stat().st_mode)
    except OSError:
        return False
