"""Inspects and prunes a whole directory or server, whichever namespaces its entries belong to."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.runtime.threads import Progress
from kvcodec.store.entry import Entry, EntryHeader
from kvcodec.store.tiers.protocol import Listed, ReadResult, SharedTier, eviction_order

_HEADER_BATCH = 1024  # Headers are small, so one round trip can carry many.
_REMOVAL_BATCH = 64  # A removal holds the writers' lock, for which running stores wait.


class Contents(NamedTuple):
    """What a tier holds. Sizes are in bytes, and `size` is what counts against the budget."""

    entries: int
    tokens: int  # A token counts once for each shard.
    size: int
    raw_size: int
    ratio: float | None
    budget: int | None
    longest_idle: float | None  # in seconds


class Fault(NamedTuple):
    """An entry that did not pass. Only a "damaged" one is known to be unsound."""

    entry: Listed
    kind: Literal["damaged", "unknown", "unreadable"]
    cause: Exception


def _key_batches(listed: Sequence[Listed], size: int) -> Iterator[list[bytes]]:
    for first in range(0, len(listed), size):
        yield [each.key for each in listed[first : first + size]]


def contents(tier: SharedTier) -> Contents:
    """Adds up a tier's entries from their headers, without checking them."""
    listed, tokens, raw_size = list(tier.listing()), 0, 0
    for keys in _key_batches(listed, _HEADER_BATCH):
        for data in tier.headers(keys):
            with contextlib.suppress(KVCodecError):  # `faults` reports such entries.
                header = EntryHeader.parse(data)
                tokens, raw_size = tokens + header.tokens, raw_size + header.raw_bytes
    size = sum(each.size for each in listed)
    return Contents(
        entries=len(listed),
        tokens=tokens,
        size=size,
        raw_size=raw_size,
        ratio=raw_size / size if size else None,
        budget=tier.budget(),
        longest_idle=max(0, *map(_idle_seconds, listed)) if listed else None,
    )


def _idle_seconds(listed: Listed) -> float:
    return time.time() - listed.used_ns / 1e9


def faults(
    tier: SharedTier, listed: Sequence[Listed], progress: Progress | None = None
) -> Iterator[Fault]:
    """Checks every checksum and decodes every stream. An entry evicted meanwhile is no fault."""
    for done, each in enumerate(listed, 1):
        (data,) = tier.read([each.key])
        if fault := _fault(each, data):
            yield fault
        if progress:
            progress(done, len(listed))


def _fault(listed: Listed, data: ReadResult) -> Fault | None:
    if data is None or isinstance(data, Entry):  # It is gone, or its tier has checked it.
        return None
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
    return Fault(listed, "damaged", damage) if (damage := entry.find_damage()) else None


def surplus(listed: Sequence[Listed], max_bytes: int | None, idle: float | None) -> list[Listed]:
    """Picks the least recently used entries beyond `max_bytes`, and all unused for `idle` s."""
    excess = 0 if max_bytes is None else sum(each.size for each in listed) - max_bytes
    chosen = []
    for each in sorted(listed, key=eviction_order()):
        if excess > 0 or (idle is not None and _idle_seconds(each) >= idle):
            chosen.append(each)
            excess -= each.size
    return chosen


def remove(tier: SharedTier, listed: Sequence[Listed]) -> None:
    """Removes entries in small batches, so that running stores can go on writing."""
    for keys in _key_batches(listed, _REMOVAL_BATCH):
        tier.remove(keys)
