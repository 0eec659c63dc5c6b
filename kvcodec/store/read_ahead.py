"""Decides how many of a prefix's entries are read at once, while the caller decodes others."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from kvcodec.runtime.threads import in_order, thread_count
from kvcodec.store.tiers.protocol import Tier

T = TypeVar("T")
# An entry of this size takes longer to move than Python takes to ask for it, so threads help.
LARGE_ENTRY_BYTES = 1 << 20
_MIN_READERS, _MAX_READERS = 4, 8  # threads for each load; even one core waits for a server
_READ_AHEAD_BYTES = 384 << 20  # With entries over a sixteenth of this, there are fewer threads.
_READ_BYTES, _MAX_READ_KEYS = 4 << 20, 64  # Smaller entries are read together, up to these.


class ReadAhead:
    """Plans the reads from one store's tiers.

    Attributes:
        chunk_bytes: the size of the latest chunk, or 0 before the first.
    """

    def __init__(self, tiers: Sequence[Tier]) -> None:
        self._tiers, self.chunk_bytes = tiers, 0

    def results(
        self, keys: list[bytes], read: Callable[[list[bytes]], list[T]]
    ) -> Generator[T, None, None]:
        """Has threads `read` batches of the keys, and yields the result for each key in order."""
        if not self.chunk_bytes:
            yield from read(keys[:1])
            keys = keys[1:]
        size, threads = max(self.chunk_bytes, 1), 1
        count = min(max(_READ_BYTES // size, 1), _MAX_READ_KEYS)
        if count * size >= LARGE_ENTRY_BYTES:
            threads = min(max(thread_count(None), _MIN_READERS), _MAX_READERS)
            threads = max(min(threads, _READ_AHEAD_BYTES // (2 * size)), 1)
        batches = [keys[first : first + count] for first in range(0, len(keys), count)]
        with contextlib.closing(in_order(read, batches, threads)) as results:
            for batch in results:
                yield from batch
