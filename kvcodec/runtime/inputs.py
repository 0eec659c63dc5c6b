"""Reads a user's file within limits, and keeps its bytes steady while another program rewrites it.

Reading a mapped file beyond its end kills the process with SIGBUS, and every program that saves a
file first cuts it to nothing. So an input is either copied, or mapped under a `Lease`.
"""

import fcntl
import mmap
import os
import signal
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import BinaryIO, TypeGuard

import numpy as np
import xxhash

from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.mappings import slices
from kvcodec.runtime.native import ffi, lib, pointer
from kvcodec.runtime.paths import StrPath, naming, opened, os_errors

# docs/limits.md lists what a file may hold.
MAX_FILE_BYTES = 1 << 40
MAX_INDEX_BYTES = 16 << 20  # of a safetensors header, or of a zip file's directory
MAX_TENSORS = 1 << 15
MAX_AXES = 32
_MAP_NORESERVE = 0x4000  # Linux's value, which Python's mmap module lacks before 3.13
_CHANGED = "another program wrote to it meanwhile; try again once that is done"

read_errors = partial(os_errors, "cannot read it")  # a context manager, for use inside `naming`


def is_size(number: object) -> TypeGuard[int]:
    """Tells whether a file's number can be a length or an offset, which fit in 48 address bits."""
    return type(number) is int and 0 <= number < 1 << 48


def require_few_tensors(count: int) -> None:
    if count > MAX_TENSORS:
        raise KVCodecError(f"it has more than {MAX_TENSORS:,} tensors; split it")


def require_small_index(what: str, size: int, max_bytes: int = MAX_INDEX_BYTES) -> None:
    if size > max_bytes:
        raise KVCodecError(f"its {what} has {size:,} bytes, and the limit is {max_bytes >> 20} MiB")


def checked_size(file: BinaryIO) -> int:
    """Returns a file's size, unless it is over the limit."""
    if (size := size_of(file)) > MAX_FILE_BYTES:
        raise KVCodecError(f"it is larger than {MAX_FILE_BYTES >> 40} TiB; split it")
    return size


def size_of(file: BinaryIO) -> int:
    return os.fstat(file.fileno()).st_size


def read_whole(path: StrPath, max_bytes: int | None = None) -> bytes:
    """Reads a file that is needed in memory anyway, such as a text."""
    with opened(path) as file, naming(path):
        if max_bytes is not None:
            require_small_index("text", size_of(file), max_bytes)
        return in_memory(file)


def first_bytes(path: StrPath, count: int) -> bytes:
    with opened(path) as file, naming(path), read_errors():
        return file.read(count)


def sparse_zeros(size: int) -> Bytes:
    """Returns zeros that take memory only where they are written to."""
    if not size:
        return np.empty(0, np.uint8)
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)


def front_only(file: BinaryIO, count: int) -> Bytes:
    """Returns a file with zeros in place of all but its first `count` bytes."""
    data = sparse_zeros(checked_size(file))
    os.preadv(file.fileno(), [data[:count].data], 0)
    return data


def in_memory(file: BinaryIO) -> bytes:
    """Returns the bytes that an open file had at a single moment."""
    parts: list[bytes] = []
    copy_unchanged(file, parts.append)
    return b"".join(parts)


def copy_unchanged(file: BinaryIO, write: Callable[[bytes], object]) -> None:
    """Hands a file's bytes to `write`, and raises if they are not those of a single moment.

    The file is read twice, since its time stamp misses writes through a mapping.
    """
    before, first, second = _stamp(file), xxhash.xxh3_128(), xxhash.xxh3_128()
    for part in _parts(file):
        write(part)
        first.update(part)
    for part in _parts(file):
        second.update(part)
    if first.digest() != second.digest() or _stamp(file) != before:
        raise KVCodecError(_CHANGED)


def _parts(file: BinaryIO) -> Iterator[bytes]:
    with read_errors():
        for start, stop in slices(0, size_of(file)):
            yield os.pread(file.fileno(), stop - start, start)


def _stamp(file: BinaryIO) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


class Lease:
    """A mapped file that Linux lets nobody open for writing until we let go of it (fcntl(2)).

    A writer waits in its `open` meanwhile, so a thread looks out for one, and lets go at once. It
    first maps zeros in the file's place: threads that are reading it then come to no harm, and
    `require_intact` refuses what they make of it.

    Raises:
        OSError: there is no lease on another user's file, on one that is open for writing, or on
            most network file systems.
    """

    def __init__(self, file: BinaryIO) -> None:
        # A writer is announced by a signal, and the usual one would end the process. So one that
        # is ignored is chosen first, and then nobody is named to receive it.
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(file, fcntl.F_SETOWN, 0)
        self._file, self._stamp, self._held = file, _stamp(file), ffi.new("int*", 1)
        self.mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.data: Bytes = np.frombuffer(self.mapping, np.uint8)
        self._stop = os.eventfd(0)
        arguments = (file.fileno(), self._stop, pointer(self.data), len(self.data), self._held)
        self._watcher = threading.Thread(target=lib.hold_lease, args=arguments, daemon=True)
        self._watcher.start()

    def require_intact(self) -> None:
        """Raises if a writer has come since the file was mapped."""
        if not self._held[0] or _stamp(self._file) != self._stamp:
            raise KVCodecError(_CHANGED)

    def close(self) -> None:
        """Ends the lease. From then on, `data` holds zeros."""
        os.eventfd_write(self._stop, 1)
        self._watcher.join()
        os.close(self._stop)
