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
from types import TracebackType
from typing import BinaryIO, Self

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.runtime import inputs
from kvcodec.runtime.access import Access
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.atomic import atomic_file
from kvcodec.runtime.paths import STREAM, StrPath, is_pipe, naming, opened

START_BYTES = 64  # enough to tell a file's type by
_MAX_IN_MEMORY = 64 << 20  # larger inputs are mapped
_SHED_SECONDS = 0.02


class Workspace(contextlib.ExitStack):
    """One input, and the files that are made from it. Their bytes are valid inside the block only.

    Temporary files have no names, so they go even if the process is killed.

    The system counts every page of a mapped file that was ever touched as the process's. So a
    thread hands them back to the page cache all the time.
    """

    def __enter__(self) -> Self:
        self._mappings: list[mmap.mmap] = []
        self._source: StrPath = STREAM
        self._access: list[Access] = []  # the input's, unless that is a pipe
        self._lease: inputs.Lease | None = None
        done = threading.Event()
        shedding = threading.Thread(target=self._shed, args=[done], daemon=True)
        shedding.start()
        self.callback(self._mappings.clear)  # a mapped output would count as open for writing
        self.callback(shedding.join)
        self.callback(done.set)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if error is None or isinstance(error, Exception):  # a changed input may be its cause
                self._require_intact()
        finally:
            super().__exit__(kind, error, traceback)

    def _shed(self, done: threading.Event) -> None:
        while not done.wait(_SHED_SECONDS):
            for mapping in self._mappings:
                with contextlib.suppress(OSError):  # locked pages stay
                    mapping.madvise(mmap.MADV_DONTNEED)

    def _require_intact(self) -> None:
        if self._lease:
            with naming(self._source):
                self._lease.require_intact()

    def map(self, file: BinaryIO, access: int = mmap.ACCESS_READ) -> Bytes:
        """For a file of our own, which no other program can reach."""
        file.flush()
        if not inputs.size_of(file):
            return np.empty(0, np.uint8)
        self._mappings.append(mapping := mmap.mmap(file.fileno(), 0, access=access))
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

    def input(self, path: StrPath, check_start: Callable[[bytes], object] | None = None) -> Bytes:
        """The bytes of a file or a pipe, unless `check_start` refuses the first ones."""
        file = self._open(path)
        with naming(path), inputs.read_errors():
            start = file.read(START_BYTES)
            if check_start:
                check_start(start)
            if _is_regular(file):
                self._access = [Access.of(file.fileno())]
                if file.tell() == len(start):  # standard input may have been read in part
                    return self._hold(file)
            with self.temporary() as copy:
                copy.write(start)
                shutil.copyfileobj(file, copy)
            return self.map(copy)

    def _open(self, path: StrPath) -> BinaryIO:
        self._source = path
        if path == STREAM:
            if sys.stdin is None or sys.stdin.isatty():
                raise KVCodecError("standard input is a terminal, or closed; pipe a file into it")
            return sys.stdin.buffer
        if is_pipe(path):
            with naming(path), inputs.read_errors():
                return self.enter_context(Path(path).open("rb"))
        return self.enter_context(opened(path))

    def _hold(self, file: BinaryIO) -> Bytes:
        """A regular file's bytes, in the cheapest way that is safe from other programs."""
        size = inputs.checked_size(file)
        if size <= _MAX_IN_MEMORY:
            return np.frombuffer(inputs.in_memory(file), np.uint8)
        try:
            self._lease = inputs.Lease(file)
        except OSError:
            with self.temporary() as copy:
                require_room(copy, size)
                inputs.copy_unchanged(file, copy.write)
            return self.map(copy)
        self.callback(self._lease.close)
        self._mappings.append(self._lease.mapping)
        return self._lease.data

    @contextlib.contextmanager
    def output(self, path: StrPath, overwrite: bool) -> Iterator[BinaryIO]:
        """A seekable file. Nothing of it is seen unless the block ends normally."""
        if path != STREAM:
            with atomic_file(path, overwrite=overwrite, sources=self._access) as file:
                yield file
                self._finish_input()
            return
        if sys.__stdout__ is None or sys.stdout.isatty():
            raise KVCodecError("standard output is a terminal, or closed; redirect it")
        with self.temporary() as file:
            yield file
        self._finish_input()
        file.seek(0)
        with open(sys.stdout.fileno(), "wb", closefd=False) as out:
            shutil.copyfileobj(file, out)  # buffered: a raw stream may take only part of a write

    def _finish_input(self) -> None:
        """The output is complete, so what becomes of the input from here on does not matter."""
        self._require_intact()
        self._lease = None


def require_room(file: BinaryIO, size: int) -> None:
    disk = os.fstatvfs(file.fileno())
    if disk.f_blocks and size > disk.f_bfree * disk.f_frsize:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {size:,} bytes")


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # a write that failed would be tried again
        file.close()


def _is_regular(file: BinaryIO) -> bool:
    try:
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except OSError:  # a program may put any object in sys.stdin
        return False
