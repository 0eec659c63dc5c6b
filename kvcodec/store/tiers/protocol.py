"""What a tier must do, and what the store tells it about the use of its entries."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, takewhile
from typing import NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

import numpy as np

from kvcodec.runtime.arrays import Bytes
from kvcodec.store.entry import Entry

T = TypeVar("T")
# What a tier gives for a key: an entry that it kept or has checked, bytes that are still to be
# checked, an error that concerns this entry alone, or None if there is no such entry.
ReadResult: TypeAlias = Entry | memoryview | bytes | OSError | MemoryError | None
Allocate: TypeAlias = Callable[[int], Bytes]  # gives a buffer of that size, to read an entry into
# A profile's copy moves in parts of this size. With a server's own header, one still fits 1 MiB.
PART_BYTES = 1_000_000
MAX_PROFILE_BYTES = 64 << 30
_TIME_STEP_NS = 100  # Some file systems keep no finer times.
_CLOCK_SKEW_NS = 10**9  # The clocks of hosts that share a directory may differ by this much.


def unpooled(size: int) -> Bytes:
    return np.empty(size, np.uint8)


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Cuts a listing into lists of `size` items, without holding all of it."""
    rest = iter(items)
    while batch := list(islice(rest, size)):
        yield batch


class Usage(NamedTuple):
    """The bytes that a tier holds for all its users, and the most that it may, where known."""

    used: int | None
    budget: int | None


class PrefixUse:
    """One save or load of a prefix.

    A prefix's later chunks are useless without its earlier ones, so a tier should treat the first
    key as the most recently used, and evict from the tail.

    Attributes:
        keys: maps the prefix's keys, in order, to their indices.
    """

    def __init__(
        self, keys: Sequence[bytes], *, started_ns: int | None = None, first_index: int = 0
    ) -> None:
        self.keys = {key: index for index, key in enumerate(keys, first_index)}
        self._started_ns = time.time_ns() if started_ns is None else started_ns
        self._first_refused: dict[Tier, int] = {}  # the lowest index that each tier has refused
        self._lock = threading.Lock()

    def note_refusal(self, tier: "Tier", key: bytes | None = None) -> None:
        """Notes that a tier did not take this key's entry, or with no key, that it takes none."""
        index = 0 if key is None else self.keys[key]
        with self._lock:
            self._first_refused[tier] = min(index, self._first_refused.get(tier, index))

    def is_closed(self, tier: "Tier", key: bytes | None = None) -> bool:
        """Tells whether a tier has refused this entry or an earlier one, or with no key, any.

        A later entry's refusal does not count: entries are written side by side, in no fixed order.
        """
        refused = self._first_refused.get(tier)
        return refused is not None and (key is None or refused <= self.keys[key])

    def keys_after(self, key: bytes) -> list[bytes]:
        """Lists the keys whose entries are useless without this one's, the last first."""
        return list(takewhile(lambda other: other != key, reversed(self.keys)))

    def time_ns(self, key: bytes) -> int:
        """Returns a time of last use in ns since 1970, which is slightly earlier for later keys."""
        return self._started_ns - _TIME_STEP_NS * self.keys[key]


class Listed(NamedTuple):
    """An entry in a tier's listing."""

    used_ns: int  # when it was last used, since 1970
    key: bytes
    size: int  # the bytes that it takes of a budget


def eviction_order() -> Callable[[Listed], tuple[bool, int]]:
    """Returns a sort key that puts the least recently used first. Call it after the listing.

    A time in the future dates from before the clock was set back. Such an entry has not been used
    since, so it goes before the others; by its time it would outlast every new one.
    """
    latest = time.time_ns() + _CLOCK_SKEW_NS
    return lambda each: (each.used_ns <= latest, each.used_ns)


class Tier(Protocol):
    """A place for entries. Its methods raise OSError when it cannot be reached, or is full.

    Several threads may be in any of them at once, `read` and `write` too.

    Attributes:
        name: its URL without secrets, for messages and statistics.
        remote: whether `touch` is slow or can fail, and so must run in the background.
        concurrency: how many calls it takes at once to keep it busy.
        evicted: how many entries this object has removed to make room.
    """

    name: str
    remote: bool = False
    concurrency: int = 4
    evicted: int = 0

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        """Tells for each key whether there is an entry, without reading it."""

    def read(self, keys: Sequence[bytes], allocate: Allocate = unpooled) -> Sequence[ReadResult]:
        """Returns a result for each key. Bytes go straight into buffers from `allocate`."""

    def can_write(self) -> bool:
        """Tells cheaply whether a write could succeed, so that nothing is compressed in vain."""

    def write(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        """Stores an entry, unless the key has one. Returns False if there is no room for it.

        It may evict other entries, but no earlier one of the same prefix, whose keys `use` has.
        """

    def touch(self, use: PrefixUse) -> None:
        """Marks a prefix's entries as just used. The tier need not hold all of them."""

    def remove(self, keys: Sequence[bytes]) -> None:
        """Removes those of the entries that it holds."""

    def usage(self) -> Usage:
        """Tells how full it is. This may take a round trip, but lists no entries."""
        return Usage(used=None, budget=None)

    def close(self) -> None:
        """Frees its memory and connections."""


class ProfileCopies(Protocol):
    """A tier's copies of profiles' files, by their hashes. Its methods raise OSError too."""

    def hashes(self) -> list[str]:
        """Lists the copies, whole or not, in order."""

    def size(self, digest: str) -> int | None:
        """Returns a copy's size, or None if it is absent or lacks a part. This counts as a use."""

    def read(self, digest: str) -> Iterator[bytes]:
        """Yields a copy's bytes, which are still to be checked, in parts of up to `PART_BYTES`."""

    def write(self, digest: str, size: int, parts: Iterable[bytes]) -> None:
        """Adds or replaces a copy. A new one has no `size` until it is whole."""

    def remove(self, digest: str) -> None:
        """Removes whatever there is of a copy."""


@runtime_checkable
class SharedTier(Tier, Protocol):
    """A tier that outlives the process, so that `kvcodec store` can inspect and prune it."""

    @property
    def profiles(self) -> ProfileCopies:
        """The profiles that its entries need, which are no entries themselves."""

    def listing(self) -> Iterator[Listed]:
        """Yields every entry, of all namespaces."""

    def headers(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Returns up to `HEADER_BYTES` of each entry, or None if it is absent or unreadable.

        As far as the tier allows, this does not count as a use.
        """

    def require_store(self) -> None:
        """Raises a `KVCodecError` if it can tell that no store was ever kept there."""
        return

    def remove_leftovers(self) -> None:
        """Deletes the bytes of entries that a killed process was adding or removing."""
        return

    def stop_counting_uses(self) -> None:
        """Keeps this object's later reads from changing what is evicted first."""
        return
