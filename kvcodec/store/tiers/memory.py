"""The tier in host memory, whose entries are pinned once a GPU uses them."""

import contextlib
import mmap
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence

from kvcodec.runtime.arithmetic import round_up
from kvcodec.store.entry import Entry
from kvcodec.store.statistics import log
from kvcodec.store.tiers.protocol import Allocate, PrefixUse, Tier, unpooled

DEFAULT_BYTES = 4 << 30
_MIN_PINNED_BYTES = 1 << 18  # Smaller copies gain little from pinning.
_BOOKKEEPING_BYTES = 2048  # Each entry is charged this much for its Python objects.
_PORTABLE = 1  # cudaHostRegisterPortable pins memory for every GPU.


class _PinnableEntry(Entry):
    """A copy of an entry in a memory mapping of its own, which can be pinned in place.

    torch's pinned allocator would round its size up to a power of two.
    """

    def __init__(self, entry: Entry) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | getattr(mmap, "MAP_POPULATE", 0)
        self._mapping = mmap.mmap(-1, entry.size, flags)
        self._mapping[:] = entry.data.data
        self._pin_once = threading.Lock()  # It is never released, so only one caller ever pins.
        super().__init__(self._mapping)

    def pin(self, device: str) -> None:
        if not self._pin_once.acquire(blocking=False):
            return
        import torch

        address = self.data.ctypes.data
        with torch.cuda.device(device):
            runtime = torch.cuda.cudart()
            status = runtime.cudaHostRegister(address, self.size, _PORTABLE)
            if status != runtime.cudaError.success:
                log.warning("memory could not be pinned (%s), so loads are slower", status)
                # This launch takes CUDA's pending error, which the caller's next one would report.
                with contextlib.suppress(RuntimeError):
                    torch.ones(1, device=device)
                return
        weakref.finalize(self, _unpin, device, address, os.getpid(), self._mapping).atexit = False


def _unpin(device: str, address: int, pid: int, mapping: mmap.mmap) -> None:
    """Runs when an entry is freed. It takes `mapping` only to keep it mapped until then."""
    if os.getpid() == pid:  # A forked child cannot use CUDA.
        import torch

        with torch.cuda.device(device):
            torch.cuda.cudart().cudaHostUnregister(address)


def _cost(entry: Entry) -> int:
    unit = mmap.PAGESIZE if entry.size >= _MIN_PINNED_BYTES else 1
    return round_up(entry.size, unit) + _BOOKKEEPING_BYTES


class MemoryTier(Tier):
    """An LRU cache of entries. One that is evicted during a load lives until that load is done."""

    name = "memory://"

    def __init__(self, max_bytes: int | None) -> None:
        self._budget, self._used = DEFAULT_BYTES if max_bytes is None else max_bytes, 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # The first is evicted first.
        self._latest: dict[bytes, int] = {}  # the keys of the prefix that was last used
        self._lock = threading.Lock()

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [key in self._entries for key in keys]

    def read(self, keys: Sequence[bytes], allocate: Allocate = unpooled) -> list[Entry | None]:
        return [self._entries.get(key) for key in keys]

    def can_write(self) -> bool:
        return self._budget > _BOOKKEEPING_BYTES

    def write(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        """Only one thread writes, so the room that is made stays free during the copy."""
        if key in self._entries:
            return True
        cost = _cost(entry)
        if cost > self._budget or not self._make_room(cost, use):
            return False
        large = entry.size >= _MIN_PINNED_BYTES
        kept = _PinnableEntry(entry) if large else Entry(entry.data.copy())
        if use.device != "cpu":
            kept.pin(use.device)
        with self._lock:
            self._promote(use.keys)  # A load may have come in between.
            self._entries[key], self._used = kept, self._used + cost
        return True

    def _make_room(self, cost: int, use: PrefixUse) -> bool:
        evicted = []  # They are freed after the lock is released, since unpinning may wait.
        with self._lock:
            self._promote(use.keys)
            while self._used + cost > self._budget:
                if (oldest := next(iter(self._entries))) in use.keys:
                    break  # Only the prefix's own entries are left.
                evicted.append(self._pop(oldest))
            self.evicted += len(evicted)
            return self._used + cost <= self._budget

    def _pop(self, key: bytes) -> Entry:
        self._used -= _cost(self._entries[key])
        return self._entries.pop(key)

    def touch(self, use: PrefixUse) -> None:
        with self._lock:
            self._promote(use.keys)

    def _promote(self, keys: dict[bytes, int]) -> None:
        """Makes a prefix the most recently used, in such an order that its tail is evicted first.

        Entries are written head first, which is the opposite order. Reordering after every write
        would take quadratic time, so the latest prefix is reordered once another takes its place.
        Nothing can evict from it before that.
        """
        if keys is not self._latest:
            for key in [*reversed(self._latest), *reversed(keys)]:
                if key in self._entries:
                    self._entries.move_to_end(key)
            self._latest = keys

    def remove(self, keys: Sequence[bytes]) -> None:
        with self._lock:
            for key in self._entries.keys() & keys:
                self._pop(key)

    def close(self) -> None:
        self._entries, self._latest, self._used = OrderedDict(), {}, 0
