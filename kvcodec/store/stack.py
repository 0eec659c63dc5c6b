"""A store's tiers, nearest first, read as one. writing.py writes to them."""

import contextlib
import errno
import threading
from collections.abc import Generator, Sequence
from functools import partial
from itertools import compress, takewhile
from typing import Literal, NamedTuple

from kvcodec.container import Header
from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.host_pool import HostPool
from kvcodec.store.entry import Entry, EntryHeader
from kvcodec.store.guard import GuardedTier
from kvcodec.store.history import History
from kvcodec.store.read_ahead import ReadAhead
from kvcodec.store.save_queue import SaveQueue
from kvcodec.store.series import QUEUE
from kvcodec.store.statistics import Counters, Statistics, log
from kvcodec.store.tiers.memory import MemoryTier
from kvcodec.store.tiers.protocol import Tier, unpooled

_MAX_SUSPECTS = 4096
_MAX_TRUSTED = 1 << 16  # This many keys take about 8 MB.
_MAX_STORED, _MAX_OFFERED = 1 << 20, 1 << 16  # keys in the histories
_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)  # These are not the entry's fault.


class Fetched(NamedTuple):
    """An entry whose checksum is right, and the tier that gave it, or None if it is queued."""

    key: bytes
    entry: Entry
    source: GuardedTier | None

    @property
    def was_read(self) -> bool:
        """Whether its bytes had to be moved into this process."""
        return self.source is not None and not isinstance(self.source.tier, MemoryTier)


class BoundedSet(set[bytes]):
    """A set of keys that is only a hint, and so may forget them all when it is full."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def remember(self, *keys: bytes) -> None:
        if len(self) >= self._limit:
            self.clear()
        self.update(keys)


class TierStack:
    """Reads each entry from the nearest tier that has it.

    Attributes:
        pool: holds the entries' bytes. Its limit is the memory tiers' budgets, and `queue_bytes`
            if there are other tiers.
        job_ended: is notified when a job in any tier's queue ends.
        trusted: the keys whose entries this object has written or read. A `put` need not read them
            again, and one that is forgotten costs one more read.
        suspects: the keys on which a load has failed, although a tier may hold them. The next `put`
            examines them, and a load that still fails adds a forgotten one again.
        stored, offered: the keys that a tier was seen to hold, and those that a `put` had to add.
        headers: the parsed .kvc header that was last read or written for each chunk's position.
    """

    def __init__(
        self, tiers: Sequence[Tier], timeout: float, queue_bytes: int, chunk_tokens: int
    ) -> None:
        self._chunk_tokens = chunk_tokens
        self.timeout, self.job_ended = timeout, threading.Condition()
        self.counters = Counters([tier.name for tier in tiers])
        self.memories = [tier for tier in tiers if isinstance(tier, MemoryTier)]
        others = len(tiers) - len(self.memories)
        queue = partial(SaveQueue, queue_bytes // max(others, 1), changed=self.job_ended)
        self.tiers = [GuardedTier(t, queue(t.concurrency), self.counters, timeout) for t in tiers]
        self.pool = HostPool(sum(m.budget for m in self.memories) + (queue_bytes if others else 0))
        self.trusted, self.suspects = BoundedSet(_MAX_TRUSTED), BoundedSet(_MAX_SUSPECTS)
        self.headers: dict[int, Header] = {}
        self.stored, self.offered = History(_MAX_STORED), History(_MAX_OFFERED)
        self.read_ahead = ReadAhead(tiers)

    def holds(self, keys: Sequence[bytes], depth: int | None = None) -> list[bool]:
        """Tells for each key whether a queue or one of the first `depth` tiers has it."""
        queued = self._queued(keys)
        held = [key in queued for key in keys]
        for each in self.tiers[:depth]:
            if lacking := [index for index, there in enumerate(held) if not there]:
                answers = each.call(partial(each.tier.holds, [keys[index] for index in lacking]))
                for index, there in zip(lacking, answers or (), strict=False):
                    held[index] = there
        return held

    def tiers_of(self, keys: Sequence[bytes]) -> list[str]:
        """Names the tier that would give each key, of keys that are known to be held.

        The last tier is not asked, since it must have whatever the others lack.
        """
        names = dict.fromkeys(self._queued(keys), QUEUE)
        for each in self.tiers[:-1]:
            is_memory = isinstance(each.tier, MemoryTier)  # It is the source, even if queued.
            if lacking := [key for key in keys if is_memory or key not in names]:
                answers = each.call(partial(each.tier.holds, lacking)) or ()
                names |= dict.fromkeys(compress(lacking, answers), each.tier.name)
        return [names.get(key, self.tiers[-1].tier.name) for key in keys]

    def fetch(self, keys: Sequence[bytes]) -> Generator[Fetched, None, None]:
        """Yields checked entries, up to the first that no tier can give.

        Threads read a bounded way ahead, while the caller decodes.
        """

        def read(batch: list[bytes]) -> list[Fetched | None]:
            return list(map(self.read(batch, self.tiers).get, batch))

        in_memory = list(takewhile(lambda each: isinstance(each.tier, MemoryTier), self.tiers))
        at_hand = self.read(keys, in_memory)
        lacking = [key for key in keys if key not in at_hand]
        with contextlib.closing(self.read_ahead.results(lacking, read)) as others:
            for key in keys:
                if not (fetched := at_hand.pop(key, None) or next(others)):
                    return
                yield fetched

    def examine(self, key: bytes) -> Fetched | Literal["unknown"] | None:
        """Reads one entry for a `put`, which will store it anew if this returns None.

        An "unknown" entry is a later kvcodec's, and must be left alone.
        """
        self.suspects.discard(key)
        if not (read := self.read([key], self.tiers, repairing=True)):
            return None
        self.trusted.remember(key)
        return read[key] or "unknown"

    def read(
        self, keys: Sequence[bytes], tiers: Sequence[GuardedTier], *, repairing: bool = False
    ) -> dict[bytes, Fetched | None]:
        """Maps the keys that were found to their entries, or to None for a later kvcodec's.

        It removes damaged copies. When `repairing`, it removes unreadable ones too, since they are
        about to be replaced.
        """
        found: dict[bytes, Fetched | None] = {
            key: Fetched(key, entry, None) for key, entry in self._queued(keys).items()
        }
        for each in tiers:
            is_memory = isinstance(
                each.tier, MemoryTier
            )  # It counts as the source, even if queued.
            if not (lacking := [key for key in keys if is_memory or not found.get(key)]):
                break
            answers = each.call(partial(each.tier.read, lacking, self._allocate))
            for key, data in zip(lacking, answers or (), strict=False):
                try:
                    if isinstance(data, OSError | MemoryError):
                        self._note_unreadable(key, each, data, repairing=repairing)
                    elif data is not None:
                        entry = data if isinstance(data, Entry) else Entry.checked(key, data)
                        found[key] = Fetched(key, entry, each)
                        if not is_memory:
                            self._note_read(key, entry)
                except UnknownFormatError as error:
                    found[key] = None
                    self.counters.add(each.tier.name, unknown_entries=1)
                    each.warn(f"has entry {key.hex()}, which needs a newer kvcodec", error)
                except KVCodecError as error:
                    self._note_damage(key, each, error)
                    _remove(key, each)
        return found

    def _queued(self, keys: Sequence[bytes]) -> dict[bytes, Entry]:
        queues = [each.queued for each in self.tiers if each.queued]
        return {key: entry for queued in queues for key in keys if (entry := queued.get(key))}

    def _allocate(self, size: int) -> Bytes:
        """A read evicts nothing. If the pool is full, it takes memory that is freed after use."""
        return unpooled(size) if (buffer := self.pool.allocate(size)) is None else buffer

    def _note_read(self, key: bytes, entry: Entry) -> None:
        self.learn_from(entry)
        if key not in self.trusted:  # Repeated hits would crowd the others out of the history.
            self.stored.add([key])

    def learn_from(self, entry: Entry) -> None:
        """Notes the size and the header of a chunk that was read or made.

        Chunks at the same position of different prompts have equal headers. While one is held, the
        others are not parsed again, and come with its tables for decoding. Other kinds of entry
        have no such equals, and their sizes say nothing about the next reads.
        """
        if stored := entry.container:
            layout = stored.header.layout
            if layout.tokens == self._chunk_tokens and layout.is_aligned:
                self.headers[layout.start] = stored.header
                self.read_ahead.chunk_bytes = entry.size

    def _note_unreadable(
        self, key: bytes, source: GuardedTier, cause: Exception, repairing: bool
    ) -> None:
        """A mere load keeps the entry, which may be readable later or for another user."""
        self.counters.add(source.tier.name, errors=1)
        source.warn(f"cannot read entry {key.hex()}", cause)
        if isinstance(cause, OSError) and cause.errno not in _OUT_OF_RESOURCES:
            if repairing:
                _remove(key, source)
            else:
                self.suspects.remember(key)

    def _note_damage(self, key: bytes, source: GuardedTier | None, cause: Exception) -> None:
        self.counters.add(source.tier.name if source else QUEUE, damaged_entries=1)
        self.suspects.remember(key)
        where = f" in {source.tier.name}" if source else ""
        log.warning("entry %s%s is not served: %s", key.hex(), where, cause)

    def discard(self, fetched: Fetched, cause: Exception) -> None:
        """Removes an entry that is damaged although its checksum is right."""
        self._note_damage(fetched.key, fetched.source, cause)
        self.remove_copies(fetched.key, fetched.entry.header)

    def remove_copies(self, key: bytes, header: EntryHeader) -> None:
        """Removes the entry with this header from every tier. Other entries under its key stay."""
        for each in self.tiers:
            if key in each.queued:
                each.queue.flush()
        for each in self.tiers:
            if (copy := self.read([key], [each]).get(key)) and copy.entry.header == header:
                _remove(key, each)

    def statistics(self) -> Statistics:
        return self.counters.snapshot(
            evicted=sum(each.tier.evicted for each in self.tiers),
            queued_bytes=sum(each.queue.queued_bytes for each in self.tiers),
            host_bytes=self.pool.size,
        )

    def close(self) -> None:
        """Frees all but the counters. The queues must be empty."""
        for kept in (self.trusted, self.suspects, self.headers, self.stored, self.offered):
            kept.clear()  # Even an empty dict keeps its table until it is cleared.
        for each in self.tiers:
            each.queued.clear()
            each.tier.close()
        self.pool.close()


def _remove(key: bytes, source: GuardedTier) -> None:
    source.call(partial(source.tier.remove, [key]), writing=True)
