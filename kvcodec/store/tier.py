"""What the tiers have in common."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.store.entry import Entry

_STAMP_STEP = 100  # ns; some file systems keep no finer times
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Use:
    """One use of a prefix. Its head gets the latest time, so its tail is evicted first.

    Attributes:
        stamps: by key, head first; in ns since 1970.
        device: the GPU that it was for, if any.
        refused: the tiers that did not take one of its entries, and so have no use for later ones.
    """

    def __init__(self, keys: Sequence[bytes], device: str = "cpu") -> None:
        now = time.time_ns()
        self.stamps = dict(zip(keys, range(now, 0, -_STAMP_STEP), strict=False))
        self.device = device
        self.refused: set[Tier] = set()


class Listed(NamedTuple):
    stamp: int  # of its last use
    key: bytes
    size: int  # that it takes of a budget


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
        """For each key None, an `Entry`, or bytes that are still to be checked."""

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


def byte_count(name: str, value: Any) -> int:
    """From a number, or from text such as "20GB" or "1.5GiB"."""
    if isinstance(value, str):
        match = re.fullmatch(r"([0-9]{1,19}(?:\.[0-9]{1,9})?) ?([kmgt]i?|)b?", value.lower())
        if not match:
            raise KVCodecError(f"{name} takes a size such as 500MB or 20GiB, not {brief(value)}")
        value = round(float(match[1]) * _UNITS[match[2]])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole_number(name, value, 0, 2**62)


def seconds(name: str, text: str) -> float:
    """From text such as "90", "15m" or "7d"."""
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhd]?)", text)):
        raise KVCodecError(f"{name} takes a time such as 90s, 15m, 12h or 7d, not {brief(text)}")
    return float(match[1]) * _SECONDS[match[2] or "s"]
