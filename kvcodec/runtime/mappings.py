"""Keeps the resident memory of mapped files small while a long job goes through them.

Linux counts every part of a mapped file that was ever touched as the process's memory. So a loop
that may run over such a file calls `release_mapped_memory` as it goes. That loses no data, which
stays in the page cache.
"""

import contextlib
import ctypes
import mmap
import time
from collections.abc import Iterator
from contextvars import ContextVar

_SLICE_BYTES = 1 << 20
_MIN_HUGE_BYTES = 4 << 20  # Less memory need not hold a whole huge page.
# A release takes time in proportion to the files' sizes, so frequent calls must not each make one.
# A longer interval would let more memory build up.
_INTERVAL_SECONDS = 0.02


class Mappings(list[mmap.mmap]):
    """The files that a workspace has mapped."""

    next_release = 0.0  # by `time.monotonic`


current: ContextVar[Mappings] = ContextVar("mappings")  # set inside a workspace's block


def release_mapped_memory() -> None:
    """Hands back the memory of the current workspace's files. Outside one, it does nothing."""
    if (mappings := current.get(None)) and time.monotonic() >= mappings.next_release:
        for mapping in mappings:
            with contextlib.suppress(OSError):  # Locked memory stays.
                mapping.madvise(mmap.MADV_DONTNEED)
        mappings.next_release = time.monotonic() + _INTERVAL_SECONDS


def slices(first: int, end: int) -> Iterator[tuple[int, int]]:
    """Cuts the bytes `[first, end)` into short ranges, and releases memory after each."""
    for start in range(first, end, _SLICE_BYTES):
        yield start, min(start + _SLICE_BYTES, end)
        release_mapped_memory()


def prefer_huge_pages(address: int, size: int) -> None:
    """Asks for them in fresh memory, which then takes 512 times fewer faults to fill."""
    if size < _MIN_HUGE_BYTES:
        return
    skipped = -address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address + skipped), ctypes.c_size_t(size - skipped)
    ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)  # A refusal only costs time.
