"""Finds room in a full pool, without evicting much more than an entry needs.

Chunks of one model fit each other's holes. A larger entry, such as a sliding window's, may find
only scattered ones, so the memory tier's entries are then moved out of its way.
"""

from collections.abc import Sequence

from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.host_pool import HostPool
from kvcodec.store.tiers.memory import MemoryTier
from kvcodec.store.tiers.protocol import PrefixUse

# Moving takes a pass over all entries, so evicting this share of the pool is tried first.
_EVICTED_SHARE = 256
_MAX_SPANS = 8  # An entry that is larger than any slab needs several of them to be emptied.


def place(pool: HostPool, tiers: Sequence[MemoryTier], size: int, use: PrefixUse) -> Bytes | None:
    """Returns a buffer of the pool for an entry of `use`, or None if no room can be made."""
    if not pool.could_hold(size):
        return None
    to_evict = max(2 * size, pool.limit // _EVICTED_SHARE)
    while (buffer := pool.allocate(size)) is None and to_evict > 0:
        if not (evicted := _evict(tiers, use)):
            break
        to_evict -= evicted
    for _ in range(_MAX_SPANS):
        if buffer is not None or not (span := pool.span_for(size)):
            break
        if not _clear(pool, tiers, span, use):
            break
        buffer = pool.allocate(size)
    return buffer


def _evict(tiers: Sequence[MemoryTier], use: PrefixUse) -> int:
    return next(filter(None, (tier.evict_for(use) for tier in tiers)), 0)


def _clear(pool: HostPool, tiers: Sequence[MemoryTier], span: range, use: PrefixUse) -> bool:
    """Moves the entries at these addresses elsewhere. Returns False if that cannot help."""

    def overlaps(data: Bytes) -> bool:
        return span.start - len(data) < data.ctypes.data < span.stop

    inside = [(tier, key) for tier in tiers for key in tier.keys_where(overlaps)]
    plugs = []  # They fill the holes in the span until all entries have left it.
    for tier, key in inside:
        while entry := tier.read([key])[0]:  # It may itself be evicted meanwhile.
            buffer = pool.take(entry.size)
            if buffer is None:
                if not _evict(tiers, use):
                    return False
            elif overlaps(buffer):
                plugs.append(buffer)
            else:
                tier.replace(key, entry, entry.copied_to(buffer))
                break
    return bool(inside)
