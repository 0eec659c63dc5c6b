"""Looks over a whole directory or server, whichever namespaces its entries belong to."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvcodec import codec
from kvcodec.errors import KVCodecError
from kvcodec.store.entry import Entry, Head
from kvcodec.store.tier import Listed, SharedTier
from kvcodec.threads import Progress


class Contents(NamedTuple):
    entries: int
    tokens: int  # each shard's count
    size: int
    raw_size: int
    ratio: float | None
    budget: int | None
    longest_idle: float | None  # in seconds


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
) -> Iterator[tuple[Listed, KVCodecError]]:
    """Checks every checksum and decodes every stream. What is evicted meanwhile is no fault.

    An entry of a later kvcodec comes with an `UnknownFormatError`, and is not damaged.
    """
    for done, each in enumerate(listed, 1):
        (data,) = tier.read([each.key])
        try:
            if data is not None and (stored := Entry.checked(each.key, data).container):
                codec.verify(stored)
        except KVCodecError as error:
            yield each, error
        if progress:
            progress(done, len(listed))


def surplus(listed: Sequence[Listed], max_bytes: int | None, idle: float | None) -> list[Listed]:
    """The least recently used: as many as are over `max_bytes`, and all unused for `idle` s."""
    excess = 0 if max_bytes is None else sum(each.size for each in listed) - max_bytes
    chosen = []
    for each in sorted(listed):
        if excess <= 0 and (idle is None or time.time() - each.stamp / 1e9 < idle):
            break
        chosen.append(each)
        excess -= each.size
    return chosen


def remove(tier: SharedTier, listed: Sequence[Listed]) -> None:
    """In short turns, so that running stores can go on writing."""
    for keys in _batches(listed, 64):
        tier.remove(keys)
