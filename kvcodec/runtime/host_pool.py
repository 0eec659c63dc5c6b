"""A bounded pool of host memory that is reused, and pinned once a GPU needs it.

Fresh memory takes longer to fault in and to pin than a GPU takes to fill it. torch's pinned
allocator would not do, since it has no bound and rounds sizes up to powers of two.
"""

import contextlib
import logging
import mmap
import os
import threading
import weakref
from bisect import bisect_left, insort
from collections import deque
from itertools import count
from typing import NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.threads import in_order, thread_count

_ALIGNMENT = 64
# Sizes are rounded up to so many leading bits, which wastes about 1%. The buffers of one model's
# chunks then mostly have the same size, and fit each other's holes.
_SIZE_BITS = 7
# The pool grows a slab at a time. What is left at a slab's end is lost, so it should hold many
# buffers, but pinning it holds up other threads' CUDA calls.
_BUFFERS_PER_SLAB, _MAX_SLAB_BYTES = 32, 256 << 20
_FULL_SLAB_BYTES = 1 << 30  # of a pool that is filled before it is used
_FAULTING_BYTES, _MAX_FAULTING_THREADS = 16 << 20, 8


class _Slab:
    """One memory mapping. Its pages cost nothing until they are touched or pinned."""

    def __init__(self, size: int) -> None:
        try:
            self.mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError:
            raise MemoryError(f"the host has no room for {size:,} more bytes") from None
        start = np.frombuffer(self.mapping, np.uint8).ctypes.data
        self.addresses = range(start, start + size)
        with contextlib.suppress(OSError, AttributeError):  # Huge pages are only faster.
            self.mapping.madvise(mmap.MADV_HUGEPAGE)

    def fault_in(self) -> None:
        """Touches each page of a new slab, which the driver would do while it holds its lock."""
        data = np.frombuffer(self.mapping, np.uint8)
        parts = [data[at : at + _FAULTING_BYTES] for at in range(0, len(data), _FAULTING_BYTES)]
        threads = min(thread_count(None), _MAX_FAULTING_THREADS)
        list(in_order(lambda part: np.copyto(part[:: mmap.PAGESIZE], 0), parts, threads))

    def pin(self, device: str) -> None:
        address = self.addresses.start
        try:
            cuda.pin(device, address, len(self.mapping))
        except KVCodecError as error:
            logging.getLogger("kvcodec.store").warning(
                "memory could not be pinned (%s), so saves and loads are slower", error
            )
            return
        weakref.finalize(self, _unpin, device, address, os.getpid(), self.mapping).atexit = False


def _unpin(device: str, address: int, pid: int, mapping: mmap.mmap) -> None:
    """Runs when a slab is freed. It takes `mapping` only to keep it mapped until then."""
    if os.getpid() == pid:  # A forked child cannot use CUDA.
        with contextlib.suppress(KVCodecError):  # The context has failed, or is gone.
            cuda.unpin(device, address)


class _Range(NamedTuple):
    """Some bytes of a slab. Ranges sort by size."""

    size: int
    slab: int  # its number
    start: int


class _Holes:
    """The free ranges of all slabs. Neighbours are joined."""

    def __init__(self) -> None:
        self.by_size: list[_Range] = []
        self.bytes = 0
        self._by_start: dict[tuple[int, int], _Range] = {}  # by slab and offset, like the next
        self._by_end: dict[tuple[int, int], _Range] = {}

    def add(self, freed: _Range) -> None:
        size, slab, start = freed
        if after := self._by_start.get((slab, start + size)):
            self.remove(after)
            size += after.size
        if before := self._by_end.get((slab, start)):
            self.remove(before)
            size, start = size + before.size, before.start
        self._by_start[slab, start] = self._by_end[slab, start + size] = _Range(size, slab, start)
        insort(self.by_size, _Range(size, slab, start))
        self.bytes += size

    def remove(self, hole: _Range) -> None:
        del self._by_start[hole.slab, hole.start], self._by_end[hole.slab, hole.start + hole.size]
        del self.by_size[bisect_left(self.by_size, hole)]
        self.bytes -= hole.size

    def take(self, size: int) -> _Range | None:
        """Cuts `size` bytes from the smallest hole that has them."""
        index = bisect_left(self.by_size, (size,))
        if index == len(self.by_size):
            return None
        self.remove(hole := self.by_size[index])
        if hole.size > size:
            self.add(_Range(hole.size - size, hole.slab, hole.start + size))
        return hole._replace(size=size)


def _rounded(size: int) -> int:
    return round_up(max(size, 1), max(1 << max(size.bit_length() - _SIZE_BITS, 0), _ALIGNMENT))


class HostPool:
    """Hands out buffers, each of which comes back when the last view of it is dropped.

    Attributes:
        size: the bytes of all slabs, used or not. It never exceeds `limit`.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.size = limit, 0
        self._slabs: dict[int, _Slab] = {}
        self._numbers, self._holes = count(), _Holes()
        # A buffer may be dropped by the garbage collector while its thread holds a lock, so it is
        # only noted here. The note names the slab, which thus outlives its buffers.
        self._returned: deque[tuple[_Range, _Slab]] = deque()
        self._device: str | None = None  # for which the slabs are pinned
        self._lock = threading.Lock()  # for the holes
        self._growing = threading.RLock()  # for the slabs, which are slow to make

    def could_hold(self, size: int) -> bool:
        """Tells whether a buffer would fit if all others came back."""
        return _rounded(size) <= self.limit

    def allocate(self, size: int) -> Bytes | None:
        """Returns a buffer with any contents, or None if there is no room within the limit."""
        if (buffer := self.take(size)) is not None or not self.could_hold(size):
            return buffer
        needed = _rounded(size)
        with self._growing:
            while (buffer := self.take(size)) is None:
                if self.size + needed <= self.limit:
                    wanted = min(max(_BUFFERS_PER_SLAB * needed, self.size), _MAX_SLAB_BYTES)
                    self._grow(max(wanted, needed))
                elif not self._free_an_empty_slab():
                    break
        return buffer

    def pin(self, device: str) -> None:
        """Pins the memory, and all that is added later. It then serves every GPU."""
        if self._device is None:
            with self._growing:
                if self._device is None:
                    for slab in self._slabs.values():
                        slab.pin(device)
                    self._device = device

    def is_short_of(self, spare: int) -> bool:
        """Tells whether fewer than `spare` bytes are free, although the pool may grow."""
        with self._lock:
            self._collect()
            return self._holes.bytes < spare and self.size < self.limit

    def keep_spare(self, spare: int) -> None:
        """Grows until `spare` bytes are free, so that later calls need not wait for that."""
        while self.is_short_of(spare):
            with self._growing:
                self._grow(min(max(spare, self.size), _MAX_SLAB_BYTES))

    def fill(self) -> None:
        """Grows to the limit."""
        with self._growing:
            while self.size < self.limit:
                self._grow(_FULL_SLAB_BYTES)

    def close(self) -> None:
        """Frees the memory. Buffers that are still in use stay valid."""
        with self._growing, self._lock:
            self.limit = self.size = 0
            self._slabs, self._holes, self._returned = {}, _Holes(), deque()

    def owns(self, buffer: Bytes) -> bool:
        address = buffer.ctypes.data
        return any(address in slab.addresses for slab in list(self._slabs.values()))

    def span_for(self, size: int) -> range | None:
        """Returns the addresses that are best cleared to make room for a buffer, if any are free.

        They lie around the largest hole. If no slab is large enough, they are a whole slab's.
        """
        needed = _rounded(size)
        with self._lock:
            self._collect()
            for hole in reversed(self._holes.by_size):
                if len(addresses := self._slabs[hole.slab].addresses) >= needed:
                    return addresses[min(hole.start, len(addresses) - needed) :][:needed]
            holes = self._holes.by_size
            return self._slabs[holes[-1].slab].addresses if holes else None

    def take(self, size: int) -> Bytes | None:
        """Does what `allocate` does, but never grows."""
        with self._lock:
            self._collect()
            if not (taken := self._holes.take(_rounded(size))):
                return None
            slab, returned = self._slabs[taken.slab], self._returned
        buffer = np.frombuffer(slab.mapping, np.uint8, size, taken.start)
        weakref.finalize(buffer, returned.append, (taken, slab)).atexit = False
        return buffer

    def _collect(self) -> None:
        while self._returned:
            self._holes.add(self._returned.popleft()[0])

    def _grow(self, size: int) -> None:
        if size := min(size, self.limit - self.size):
            slab, number = _Slab(size), next(self._numbers)
            if self._device:
                slab.fault_in()
                slab.pin(self._device)
            with self._lock:
                self._slabs[number], self.size = slab, self.size + size
                self._holes.add(_Range(size, number, start=0))

    def _free_an_empty_slab(self) -> bool:
        """Makes way for a larger one. Returns False if every slab is in use."""
        with self._lock:
            for hole in self._holes.by_size:
                if hole.size == len(self._slabs[hole.slab].mapping):
                    self._holes.remove(hole)
                    self.size -= hole.size
                    slab = self._slabs.pop(hole.slab)
                    break
            else:
                return False
        del slab  # Unpinning may wait for the GPU, so the lock has been released first.
        return True
