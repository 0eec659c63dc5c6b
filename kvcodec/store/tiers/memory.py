"""The tier in host memory. It copies nothing, but keeps the buffers that entries arrive in."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence

from kvcodec.runtime.arrays import Bytes
from kvcodec.store.entry import Entry
from kvcodec.store.tiers.protocol import Allocate, PrefixUse, Tier, Usage, unpooled

DEFAULT_BYTES = 4 << 30
_BOOKKEEPING_BYTES = 2048  # Each entry is charged this much for its Python objects.


def _cost(entry: Entry) -> int:
    return entry.size + _BOOKKEEPING_BYTES


class MemoryTier(Tier):
    """An LRU cache of entries. One that is evicted during a load lives until that load is done."""

    name = "memory://"

    def __init__(self, max_bytes: int | None) -> None:
        self.budget, self._used = DEFAULT_BYTES if max_bytes is None else max_bytes, 0
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()  # The first is evicted first.
        self._latest: dict[bytes, int] = {}  # the keys of the prefix that was last used
        self._lock = threading.Lock()

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        return [key in self._entries for key in keys]

    def read(self, keys: Sequence[bytes], allocate: Allocate = unpooled) -> list[Entry | None]:
        return [self._entries.get(key) for key in keys]

    def can_write(self) -> bool:
        return self.budget > _BOOKKEEPING_BYTES

    def write(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        cost = _cost(entry)
        with self._lock:
            if key in self._entries:
                return True
            while self._used + cost > self.budget:
                if cost > self.budget or not self._evict(use):
                    return False
            self._promote(use.keys)
            self._entries[key], self._used = entry, self._used + cost
            return True

    def evict_for(self, use: PrefixUse) -> int:
        """Evicts one entry for a prefix, and returns its size, or 0 if only its own are left."""
        with self._lock:
            return self._evict(use)

    def _evict(self, use: PrefixUse) -> int:
        self._promote(use.keys)
        if not self._entries or (oldest := next(iter(self._entries))) in use.keys:
            return 0
        self.evicted += 1
        return self._pop(oldest)

    def _pop(self, key: bytes) -> int:
        self._used -= _cost(entry := self._entries.pop(key))
        return entry.size

    def keys_where(self, matches: Callable[[Bytes], bool]) -> list[bytes]:
        with self._lock:
            entries = list(self._entries.items())
        return [key for key, entry in entries if matches(entry.data)]

    def replace(self, key: bytes, entry: Entry, copy: Entry) -> None:
        """Keeps a copy in an entry's place, unless that is gone."""
        with self._lock:
            if self._entries.get(key) is entry:
                self._entries[key] = copy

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

    def usage(self) -> Usage:
        return Usage(self._used, self.budget)

    def close(self) -> None:
        self._entries, self._latest, self._used = OrderedDict(), {}, 0
