"""Writes a large file so that the disk works while we do."""

import os
import threading
from typing import BinaryIO

from kvcodec.runtime.arrays import HostBytes, as_bytes

_WRITE_BACK_BYTES = 32 << 20


class LargeOutput:
    """Writes to any place in a file, from any thread.

    Args:
        write_behind: hand the bytes on to the disk as they come, and drop them from the page cache
            once they are there. The final sync then has little left to wait for, and Linux can use
            the same few pages again, which is much cheaper than finding gigabytes of new ones. It
            does not suit a file that we go on to read.
    """

    def __init__(self, file: BinaryIO, *, write_behind: bool) -> None:
        file.flush()
        self._file, self._write_behind = file, write_behind
        self._written = 0
        # Linux lets one thread at a time write to a file, and has the others spin meanwhile.
        self._lock = threading.Lock()

    def write(self, offset: int, data: HostBytes) -> None:
        rest = as_bytes(data).data
        with self._lock:
            is_due = self._written % _WRITE_BACK_BYTES + len(rest) >= _WRITE_BACK_BYTES
            self._written += len(rest)
            while rest:
                count = os.pwrite(self._file.fileno(), rest, offset)
                rest, offset = rest[count:], offset + count
        if self._write_behind and is_due:
            # This starts to write the dirty pages, without waiting, and drops only the clean ones.
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
