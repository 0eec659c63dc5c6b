"""The tier in host memory, which is pinned where a GPU uses it."""

import contextlib
import heapq
import logging
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from kvcodec.store.entry import Entry
from kvcodec.store.tiers.protocol import Tier, Use

DEFAULT_BYTES = 4 << 30
_LEAST_PINNED_BYTES = 1 << 18  # smaller copies gain little
_BOOKKEEPING_BYTES = 2048  # an entry's Python objects
_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every GPU
_log = logging.getLogger("kvcodec.store")


class _Pages(Entry):
    """An entry in pages of its own. torch's pinned memory would round it up to a power of two."""

    def __init__(self, entry: Entry) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_POPULATE", 0)
        self._pages = mmap.mmap(-1, entry.size, flags)
        self._pages[:] = entry.data.data
        self._unpinned = threading.Lock()  # taken for good by the one thread that pins
        super().__init__(self._pages)

    def pin(self, device: str) -> None:
        if not self._unpinned.acquire(blocking=False):
            return
        torch = sys.modules["torch"]
        address = self.data.ctypes.data
        with torch.cuda.device(device):
            runtime = torch.cuda.cudart()
            status = runtime.cudaHostRegister(address, self.size, _PORTABLE)
            if status != runtime.cudaError.success:
                _log.warning("memory could not be pinned (%s), so loads are slower", status)
                with contextlib.suppress(RuntimeError):  # or the caller's next launch reports it
                    torch.ones(1, device=device)
                return
        weakref.finalize(self, _unpin, device, address, os.getpid(), self._pages).atexit = False


def _unpin(device: str, address: int, pid: int, pages: mmap.mmap) -> None:
    """Holds `pages`, which must stay mapped until now."""
    if os.getpid() == pid:
        torch = sys.modules["torch"]
        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


def _cost(entry: Entry) -> int:
    unit = mmap.PAGESIZE if entry.size >= _LEAST_PINNED_BYTES else 1
    return -(-entry.size // unit) * unit + _BOOKKEEPING_BYTES


class MemoryTier(Tier):
    """An entry that is evicted while it is being read lives until its reader is done."""

    name = "memory://"

    def __init__(self, max_bytes: int | None) -> None:
        self._budget = DEFAULT_BYTES if max_bytes is None else max_bytes
        self.used = 0
        self._entries: dict[bytes, Entry] = {}
        self._stamps: dict[bytes, int] = {}
        self._heap: list[tuple[int, bytes]] = []  # a stamp here may be older than the entry's
        self._lock = threading.Lock()

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [key in self._entries for key in keys]

    def read(self, keys: Sequence[bytes]) -> list[Any]:
        return [self._entries.get(key) for key in keys]

    def write(self, key: bytes, entry: Entry, use: Use) -> bool:
        """Only one thread writes, so the room that is made stays free during the copy."""
        if key in self._entries:
            return True
        cost = _cost(entry)
        if cost > self._budget or not self._make_room(cost, use):
            return False
        kept = _Pages(entry) if entry.size >= _LEAST_PINNED_BYTES else Entry(np.array(entry.data))
        if use.device != "cpu":
            kept.pin(use.device)
        with self._lock:
            self._entries[key], self._stamps[key] = kept, use.monotonic_stamp(key)
            heapq.heappush(self._heap, (self._stamps[key], key))
            self.used += cost
        return True

    def _make_room(self, cost: int, use: Use) -> bool:
        spared, evicted = [], []  # those are freed outside the lock, since unpinning may wait
        with self._lock:
            while self.used + cost > self._budget and self._heap:
                stamp, key = heapq.heappop(self._heap)
                if key not in self._entries:
                    continue
                if stamp != self._stamps[key]:
                    heapq.heappush(self._heap, (self._stamps[key], key))
                elif key in use.keys:
                    spared.append((stamp, key))
                else:
                    evicted.append(self._drop(key))
            for item in spared:
                heapq.heappush(self._heap, item)
            self.evicted += len(evicted)
            return self.used + cost <= self._budget

    def _drop(self, key: bytes) -> Entry:
        entry = self._entries.pop(key)
        del self._stamps[key]
        self.used -= _cost(entry)
        return entry

    def touch(self, use: Use) -> None:
        with self._lock:
            for key in use.keys:
                if key in self._stamps:
                    self._stamps[key] = max(self._stamps[key], use.monotonic_stamp(key))

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in self._entries.keys() & keys:
                self._drop(key)

    def close(self) -> None:
        self.remove(list(self._entries))
        self._heap.clear()
