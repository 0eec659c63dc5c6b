"""Decides how many of a prefix's entries are read at once, while the caller decodes others."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.threads import in_order, thread_count
from kvcodec.store.tiers.memory import MemoryTier
from kvcodec.store.tiers.protocol import Tier, batches
from kvcodec.store.tiers.s3 import S3Tier

T = TypeVar("T")
# An entry of this size takes longer to move than Python takes to ask for it, so threads help.
LARGE_ENTRY_BYTES = 1 << 20
_MIN_READERS, _MAX_READERS = 4, 8  # threads for each load; even one core waits for a server
_BUCKET_READERS = 2  # A bucket has threads of its own, and a second batch keeps those busy.
_READ_AHEAD_BYTES = 384 << 20  # With entries over a sixteenth of this, there are fewer threads.
_READ_BYTES, _MAX_READ_KEYS = 4 << 20, 64  # Smaller entries are read together, up to these.
_MIN_CHUNK_BYTES = 16 << 10  # A smaller object may be a mark or a description, and no chunk.


class ReadAhead:
    """Plans the reads from one store's tiers.

    Attributes:
        chunk_bytes: the size of the latest chunk, or 0 before the first.
    """

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self._buckets, self.chunk_bytes = [tier for tier in tiers if isinstance(tier, S3Tier)], 0
        has_others = not all(isinstance(tier, S3Tier | MemoryTier) for tier in tiers)
        self._readers_with_buckets = _MAX_READERS if has_others else _BUCKET_READERS

    def results(
        self, keys: list[bytes], read: Callable[[list[bytes]], list[T]]
    ) -> Generator[T, None, None]:
        """Has threads `read` batches of the keys, and yields the result for each key in order."""
        if not self._expected_bytes():
            yield from read(keys[:1])
            keys = keys[1:]
        size = max(self._expected_bytes(), 1)
        count, threads = _plan(size)
        if self._buckets:
            count, threads = self._widened(count, size, len(keys))
        with contextlib.closing(in_order(read, list(batches(keys, count)), threads)) as results:
            for batch in results:
                yield from batch

    def requests_in_flight(self, entries: int) -> int:
        """Returns how many of some entries to read at once, each on a thread of its own.

        Only object storage is slow enough to answer for that to pay.
        """
        return self._in_flight(size, entries) if (size := self._largest_found()) else 1

    def _largest_found(self) -> int:
        return max((bucket.largest_found for bucket in self._buckets), default=0)

    def _expected_bytes(self) -> int:
        """Returns a chunk's size, or 0. Object storage has told it during the look-up."""
        found = self._largest_found()
        return self.chunk_bytes or (found if found >= _MIN_CHUNK_BYTES else 0)

    def _in_flight(self, size: int, entries: int) -> int:
        wanted = max(bucket.concurrency for bucket in self._buckets)
        if entries * size <= _READ_AHEAD_BYTES:
            return wanted
        return max(min(wanted, _READ_AHEAD_BYTES // (2 * size)), 1)

    def _widened(self, count: int, size: int, entries: int) -> tuple[int, int]:
        """Plans for object storage, which reads a batch's entries side by side.

        Larger batches keep it busy without more threads, which would slow a nearer tier's hits.
        """
        in_flight = self._in_flight(size, entries)
        count = max(count, ceil_div(in_flight, self._readers_with_buckets))
        return count, ceil_div(in_flight, count)


def _plan(size: int) -> tuple[int, int]:
    """Returns the keys in a batch, and the threads that read batches, for entries of this size."""
    count = min(max(_READ_BYTES // size, 1), _MAX_READ_KEYS)
    if count * size < LARGE_ENTRY_BYTES:
        return count, 1
    threads = min(max(thread_count(None), _MIN_READERS), _MAX_READERS)
    return count, max(min(threads, _READ_AHEAD_BYTES // (2 * size)), 1)
