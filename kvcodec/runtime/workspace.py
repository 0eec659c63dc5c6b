"""Mapped and temporary files, which stand in for memory when an input is large."""

import contextlib
import errno
import mmap
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.runtime import inputs, mappings
from kvcodec.runtime.access import Access
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.atomic import atomic_file
from kvcodec.runtime.paths import STREAM, StrPath, is_pipe, naming, opened, os_errors

START_BYTES = 64  # enough to tell a file's type by
_MAX_IN_MEMORY = 64 << 20  # Larger inputs are mapped.


class Workspace(contextlib.ExitStack):
    """Holds one input, and the files that are made from it, for the length of a `with` block.

    Their bytes are valid inside the block only. Temporary files have no names, so they go even if
    the process is killed. If another program changed the input, the block ends with that refusal
    in place of any other error, which the change may have caused.
    """

    def __enter__(self) -> Self:
        self._source: StrPath = STREAM
        self._access: list[Access] = []  # the input's, unless that is a pipe
        self._lease: inputs.Lease | None = None
        self._mappings = mappings.Mappings()
        self.callback(self._mappings.clear)  # A mapped output would count as open for writing.
        self.callback(mappings.current.reset, mappings.current.set(self._mappings))
        return self

    def input(self, path: StrPath, check_start: Callable[[bytes], object] | None = None) -> Bytes:
        """Returns the bytes of a file or a pipe, unless `check_start` refuses the first ones."""
        self._source, file = path, self._open(path)
        with naming(path), inputs.read_errors():
            start = file.read(START_BYTES)
            if check_start:
                check_start(start)
            if _is_regular(file):
                self._access = [Access.of(file.fileno())]
                if file.tell() == len(start):  # Standard input may have been read in part.
                    return self._hold(file)
            with self.temporary() as copy:
                copy.write(start)
                shutil.copyfileobj(file, copy)
            return self.map(copy)

    @contextlib.contextmanager
    def output(self, path: StrPath, overwrite: bool) -> Iterator[BinaryIO]:
        """Yields a seekable file. Nothing of it is seen unless the block ends normally."""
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
        # This one is buffered, since a raw stream may take only part of a write.
        with open(sys.stdout.fileno(), "wb", closefd=False) as out:
            shutil.copyfileobj(file, out)

    @contextlib.contextmanager
    def temporary(self) -> Iterator[BinaryIO]:
        """Yields a file for the block to write, which then lasts as long as the workspace."""
        remedy = "; set TMPDIR to a folder with room"
        with os_errors("cannot write a temporary file", remedy=remedy):
            file = tempfile.TemporaryFile()  # noqa: SIM115
            self.callback(_discard, file)
            yield file
            file.flush()

    def scratch(self, size: int) -> Bytes:
        """Returns `size` writable zeros in a temporary file."""
        with self.temporary() as file:
            return self.reserve(file, size)

    def reserve(self, file: BinaryIO, size: int) -> Bytes:
        """Maps `size` zeros for writing. A full disk is an error now, and not a SIGBUS later."""
        require_room(file, size)
        if size:
            os.posix_fallocate(file.fileno(), 0, size)
        return self.map(file, mmap.ACCESS_WRITE)

    def map(self, file: BinaryIO, access: int = mmap.ACCESS_READ) -> Bytes:
        """Maps a file of our own, which no other program will change."""
        file.flush()
        if not inputs.size_of(file):
            return np.empty(0, np.uint8)
        self._mappings.append(mapping := mmap.mmap(file.fileno(), 0, access=access))
        return np.frombuffer(mapping, np.uint8)

    def _open(self, path: StrPath) -> BinaryIO:
        if path == STREAM:
            if sys.stdin is None or sys.stdin.isatty():
                raise KVCodecError("standard input is a terminal, or closed; pipe a file into it")
            return sys.stdin.buffer
        if is_pipe(path):
            with naming(path), inputs.read_errors():
                return self.enter_context(Path(path).open("rb"))
        return self.enter_context(opened(path))

    def _hold(self, file: BinaryIO) -> Bytes:
        """Returns a regular file's bytes, in the cheapest way that is safe from other programs."""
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
        self.push(self._on_exit)
        self._mappings.append(self._lease.mapping)
        return self._lease.data

    def _on_exit(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception | None):  # Ctrl-C passes through.
            self._finish_input()

    def _finish_input(self) -> None:
        """Refuses an input that has changed. What becomes of it afterwards does not matter."""
        if self._lease:
            with naming(self._source):
                self._lease.require_intact()
        self._lease = None


def require_room(file: BinaryIO, size: int) -> None:
    """Raises OSError unless the file's disk has `size` bytes free, or does not tell its size."""
    disk = os.fstatvfs(file.fileno())
    if disk.f_blocks and size > disk.f_bfree * disk.f_frsize:
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for {size:,} bytes")


def _discard(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # Closing tries a write that failed again.
        file.close()


def _is_regular(file: BinaryIO) -> bool:
    try:
        return stat.S_ISREG(os.fstat(file.fileno()).st_mode)
    except OSError:  # A program may put any object in sys.stdin.
        return False
