"""Looks over a whole directory or server, whichever namespaces its entries belong to."""

import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.runtime.threads import Progress
from kvcodec.store.entry import Entry, Head
from kvcodec.store.tiers.protocol import Listed, SharedTier, eviction_order


class Contents(NamedTuple):
    entries: int
    tokens: int  # each shard's count
    size: int
    raw_size: int
    ratio: float | None
    budget: int | None
    longest_idle: float | None  # in seconds


class Fault(NamedTuple):
    entry: Listed
    kind: Literal["damaged", "unknown", "unreadable"]  # only the first is known to be unsound
    cause: Exception


def _batches(listed: Sequence[Listed], size: int) -> Iterator[list[bytes]]:
    for first in range(0, len(listed), size):
        yield [each.key for each in listed[first : first + size]]


def contents(tier: SharedTier) -> Contents:
    listed, tokens, raw_size = list(tier.listing()), 0, 0
    for keys in _batches(listed, 1024):
        for data in tier.heads(keys):
            try:
                head = Head.of(data or b"")
            except KVCodecError:  # `faults` is for those
                continue
            tokens, raw_size = tokens + head.tokens, raw_size + head.raw_bytes
    size = sum(each.size for each in listed)
    idle = max(time.time() - min(listed).stamp / 1e9, 0) if listed else None
    ratio = raw_size / size if size else None
    return Contents(len(listed), tokens, size, raw_size, ratio, tier.budget(), idle)


def faults(
    tier: SharedTier, listed: Sequence[Listed], progress: Progress | None = None
) -> Iterator[Fault]:
    """Checks every checksum and decodes every stream. What is evicted meanwhile is no fault."""
    for done, each in enumerate(listed, 1):
        (data,) = tier.read([each.key])
        if data is not None and (fault := _fault(each, data)):
            yield fault
        if progress:
            progress(done, len(listed))


def _fault(listed: Listed, data: object) -> Fault | None:
    if isinstance(data, MemoryError):
        raise data
    if isinstance(data, OSError):
        return Fault(listed, "unreadable", data)
    try:
        entry = Entry.checked(listed.key, data)
    except UnknownFormatError as error:
        return Fault(listed, "unknown", error)
    except KVCodecError as error:
        return Fault(listed, "damaged", error)
    cause = entry.decoding_fault()
    return Fault(listed, "damaged", cause) if cause else None


def surplus(listed: Sequence[Listed], max_bytes: int | None, idle: float | None) -> list[Listed]:
    """The least recently used: as many as are over `max_bytes`, and all unused for `idle` s."""
    excess = 0 if max_bytes is None else sum(each.size for each in listed) - max_bytes
    chosen = []
    for each in sorted(listed, key=eviction_order()):
        if excess > 0 or (idle is not None and time.time() - each.stamp / 1e9 >= idle):
            chosen.append(each)
            excess -= each.size
    return chosen


def remove(tier: SharedTier, listed: Sequence[Listed]) -> None:
    """In short turns, so that running stores can go on writing."""
    for keys in _batches(listed, 64):
        tier.remove(keys)
