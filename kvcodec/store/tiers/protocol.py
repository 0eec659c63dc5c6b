"""What the tiers have in common."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from kvcodec.store.entry import Entry

_STAMP_STEP = 100  # ns; some file systems keep no finer times
_CLOCK_SKEW = 10**9  # ns by which the clocks of hosts that share a directory may differ


class Use:
    """One use of a prefix. Its head gets the latest time, so its tail is evicted first.

    Attributes:
        keys: its keys, head first, each with its position.
        device: the GPU that it was for, if any.
        refused: the tiers that did not take one of its entries, and so have no use for later ones.
    """

    def __init__(self, keys: Sequence[bytes], device: str = "cpu") -> None:
        self.keys = {key: position for position, key in enumerate(keys)}
        self.device = device
        self.refused: set[Tier] = set()
        self._wall_ns, self._monotonic_ns = time.time_ns(), time.monotonic_ns()

    def wall_stamp(self, key: bytes) -> int:
        """In ns since 1970, for a tier that other processes share."""
        return self._wall_ns - _STAMP_STEP * self.keys[key]

    def monotonic_stamp(self, key: bytes) -> int:
        """By a clock that is never set back."""
        return self._monotonic_ns - _STAMP_STEP * self.keys[key]


class Listed(NamedTuple):
    stamp: int  # of its last use
    key: bytes
    size: int  # that it takes of a budget


def eviction_order() -> Callable[[Listed], tuple[bool, int]]:
    """A sort key that puts the least recently used first. Call it after listing the entries.

    A stamp in the future dates from before the clock was set back. Such an entry has not been used
    since, so it goes before the others; by its stamp it would outlast every new one.
    """
    latest = time.time_ns() + _CLOCK_SKEW
    return lambda each: (each.stamp <= latest, each.stamp)


class Tier(ABC):
    """A place for entries. Its methods raise OSError when it cannot be reached, or is full.

    Attributes:
        name: its URL, without secrets.
        evicted: how many entries this object has removed to make room.
    """

    name: str
    remote = False
    evicted = 0

    @abstractmethod
    def holds(self, keys: Sequence[bytes]) -> list[bool]: ...

    @abstractmethod
    def read(self, keys: Sequence[bytes]) -> list[Any]:
        """For each key None, an `Entry`, bytes that are still to be checked, or an exception.

        The exception is an OSError or a MemoryError that concerns that entry alone.
        """

    @abstractmethod
    def write(self, key: bytes, entry: Entry, use: Use) -> bool:
        """False if the budget has no room for it beside the rest of its prefix."""

    @abstractmethod
    def touch(self, use: Use) -> None: ...

    @abstractmethod
    def remove(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class SharedTier(Tier):
    """One that outlives the process, and so can be looked into from outside."""

    @abstractmethod
    def listing(self) -> Iterator[Listed]: ...

    @abstractmethod
    def heads(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """Each entry's first `HEAD_BYTES`."""

    @abstractmethod
    def budget(self) -> int | None: ...
