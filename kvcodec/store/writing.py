"""Hands entries to a store's tiers: at once to those in memory, and through a queue to the others.

A tier whose queue is full does not hold up one that has room. A caller that may wait keeps the
entry in a `Backlog` meanwhile. Otherwise the tier gets a note of the key, and copies the entry from
another tier when it has caught up.
"""

import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from copy import copy as shallow_copy
from dataclasses import dataclass, field
from functools import partial

from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.threads import in_order
from kvcodec.store.entry import Entry
from kvcodec.store.guard import GuardedTier
from kvcodec.store.placing import place
from kvcodec.store.read_ahead import LARGE_ENTRY_BYTES
from kvcodec.store.save_queue import Job, SaveQueue
from kvcodec.store.series import QUEUE
from kvcodec.store.sources import Sources
from kvcodec.store.stack import Fetched, TierStack
from kvcodec.store.statistics import log
from kvcodec.store.tiers.memory import MemoryTier
from kvcodec.store.tiers.protocol import PrefixUse, Tier, unpooled
from kvcodec.store.tiers.s3 import S3Tier

_KEY_BYTES = 256  # A queued key is charged this much, for its Python objects.
_MAX_JOBS = 4096  # A tier with so many gets no more notes of keys.
_MAX_BACKLOG_BYTES = 256 << 20
_REFRESH_THREADS = 8  # for object storage; each holds an entry that no queue counts
_MAX_SPARE_BYTES = 1 << 30
_HEAD_START_SECONDS = 0.002  # Pinning would hold up the put that has asked for it, as it returns.


@dataclass
class Backlog:
    """The entries of one `put` that some tier has taken, and that wait for room in another's queue.

    Attributes:
        stuck: the tiers that had no room within the timeout, and are not waited for again.
    """

    waiting: deque[tuple[GuardedTier, bytes, Entry]] = field(default_factory=deque)
    size: int = 0
    stuck: set[GuardedTier] = field(default_factory=set)


class TierWriter:
    """Writes to the tiers of a `stack`."""

    def __init__(self, stack: TierStack) -> None:
        self.stack, self._count = stack, stack.counters.add
        self._growth = SaveQueue()
        self._sources: Sources | None = None

    def noting(self, sources: Sources) -> "TierWriter":
        """Returns this writer for one load, which notes its entries' tiers in `sources`."""
        writer = shallow_copy(self)
        writer._sources = sources
        return writer

    def has_room_for(self, use: PrefixUse) -> bool:
        """Tells whether some tier would take a write. One that would not gets no entry of `use`."""
        for each in self._open_to(use):
            if (can_write := each.call(each.tier.can_write, writing=True)) is False:
                each.warn("takes no writes", "it is read-only, a newer kvcodec's, or has no budget")
            if can_write:
                return True
            use.note_refusal(each.tier)
        return False

    def is_refused(self, use: PrefixUse) -> bool:
        """Tells whether every tier has refused a part of the prefix."""
        return not self._open_to(use)

    def _open_to(self, use: PrefixUse, key: bytes | None = None) -> list[GuardedTier]:
        return [each for each in self.stack.tiers if not use.is_closed(each.tier, key)]

    def allocate(self, size: int, use: PrefixUse) -> Bytes | None:
        """Returns a buffer for a new entry, or None if no tier could take one of this size.

        A memory tier evicts for it now, since it will keep the buffer itself. If queues or loads
        hold the pool's room, the buffer is ordinary memory.
        """
        stack, others = self.stack, [each for each in self._open_to(use) if not _is_memory(each)]
        memories = [m for m in stack.memories if not use.is_closed(m) and size <= m.budget]
        if not memories and not others:
            return None
        buffer = place(stack.pool, memories, size, use) if memories else stack.pool.allocate(size)
        return unpooled(size) if buffer is None else buffer

    def note_unsaved(self, entries: int) -> None:
        """Counts entries that were not made, since no tier would have taken them."""
        if entries:
            self._count(dropped_entries=entries)
            self.stack.tiers[0].warn("has not stored all of a prefix", "no tier had room for it")

    def keep_spare(self, size: int) -> None:
        """Pins memory in the background for two more saves of `size` bytes."""
        pool, spare = self.stack.pool, min(2 * size, _MAX_SPARE_BYTES)

        def grow() -> None:
            time.sleep(_HEAD_START_SECONDS)
            pool.keep_spare(spare)

        if pool.is_short_of(spare):
            self._growth.submit(Job(grow, size=1))

    def save(self, key: bytes, entry: Entry, use: PrefixUse, backlog: Backlog | None) -> bool:
        """Gives a new entry to every tier. Returns False if no queue gets room in time."""
        stack, uncounted = self.stack, threading.Lock()
        stack.suspects.discard(key)
        stack.trusted.remember(key)
        stack.learn_from(entry)
        deadline, full = time.monotonic() + stack.timeout, self._open_to(use, key)
        for each in stack.tiers:
            if each not in full:
                self._count(each.tier.name, dropped_entries=1)
        while True:
            takers = [each for each in full if self._offer(each, key, entry, use, uncounted)]
            full = [each for each in full if each not in takers and not _is_memory(each)]
            if takers or not full:
                break
            if not self._wait_for_room(full, entry.size + _KEY_BYTES, deadline):
                self._count(dropped_entries=1)
                log.warning("the saving queue is full, so the rest of a prefix is not stored")
                return False
        for each in full:
            if backlog is None:
                self._copy_later(each, key, entry.size, use)
            else:
                backlog.waiting.append((each, key, entry))
                backlog.size += entry.size
                self.work_off(backlog, use, down_to=_MAX_BACKLOG_BYTES)
        return True

    def work_off(self, backlog: Backlog, use: PrefixUse, down_to: int = 0) -> None:
        """Queues waiting entries as room comes. If none comes in time, their tier gets notes."""
        while backlog.size > down_to:
            target, key, entry = backlog.waiting.popleft()
            backlog.size -= entry.size
            deadline = time.monotonic() + (0 if target in backlog.stuck else self.stack.timeout)
            while not self._offer(target, key, entry, use):
                if not self._wait_for_room([target], entry.size + _KEY_BYTES, deadline):
                    backlog.stuck.add(target)
                    self._copy_later(target, key, entry.size, use)
                    break

    def _wait_for_room(self, tiers: list[GuardedTier], size: int, deadline: float) -> bool:
        with self.stack.job_ended:
            return self.stack.job_ended.wait_for(
                lambda: any(each.queue.fits(size) for each in tiers), deadline - time.monotonic()
            )

    def _offer(
        self,
        target: GuardedTier,
        key: bytes,
        entry: Entry,
        use: PrefixUse,
        uncounted: "threading.Lock | None" = None,
    ) -> bool:
        """Returns whether the tier, or its queue, takes the entry now.

        The first write that can acquire `uncounted` counts the entry as stored.
        """

        def write() -> bool:
            try:
                # Another thread may have stored the same chunk. A server is not asked twice.
                is_new = uncounted and (target.tier.remote or not target.tier.holds([key])[0])
                if (written := self._write(target, key, entry, use)) and is_new:
                    if uncounted and uncounted.acquire(blocking=False):
                        sizes = {"stored_bytes": entry.size, "stored_raw_bytes": entry.raw_bytes}
                        self._count(stored_tokens=entry.tokens, **sizes)
                return written
            finally:
                target.queued.pop(key, None)

        if _is_memory(target):
            return write()
        if target.queued.setdefault(key, entry) is not entry:  # Another thread was faster.
            return True
        taken, parallel = False, _is_worth_a_thread(target, entry.size)
        try:
            taken = target.queue.submit(Job(write, entry.size + _KEY_BYTES, parallel))
        finally:
            if not taken:
                target.queued.pop(key, None)
        return taken

    def _copy_later(self, target: GuardedTier, key: bytes, size: int, use: PrefixUse) -> None:
        def copy() -> None:
            others = [each for each in self.stack.tiers if each is not target]
            is_open = not use.is_closed(target.tier, key)
            if is_open and (found := self.stack.read([key], others).get(key)):
                self._write(target, key, found.entry, use)
            else:
                drop()

        def drop() -> None:
            if not use.is_closed(target.tier):
                target.warn("has not stored all of a prefix", "it has fallen too far behind")
            use.note_refusal(target.tier, key)
            self._count(target.tier.name, dropped_entries=1)

        if len(target.queue) < _MAX_JOBS:
            target.queue.submit(
                Job(copy, _KEY_BYTES, _is_worth_a_thread(target, size)), overdraw=True
            )
        else:
            drop()

    def _write(self, target: GuardedTier, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        if not use.is_closed(target.tier, key):
            if not _is_memory(target):
                entry.seal()
            written = target.call(partial(target.tier.write, key, entry, use), writing=True)
            target.was_written = True
            if written:
                self.stack.stored.add([key])
                self._count(target.tier.name, written_bytes=entry.size)
                return True
        use.note_refusal(target.tier, key)
        self._count(target.tier.name, dropped_entries=1)
        return False

    def promote(self, fetched: Fetched, use: PrefixUse) -> None:
        """Gives a sound entry to the tiers that are nearer than the one that had it."""
        key, entry, source = fetched
        for each in self.stack.tiers[: self.stack.tiers.index(source) if source else 0]:
            if use.is_closed(each.tier, key):
                continue
            if _is_memory(each) and not self.stack.pool.owns(entry.data):
                # The pool was full when it was read, and must not be added to for good.
                if (buffer := self.allocate(entry.size, use)) is not None:
                    entry = entry.copied_to(buffer)
            if not self._offer(each, key, entry, use) and not _is_memory(each):
                self._copy_later(each, key, entry.size, use)

    def record_hits(self, fetched: Sequence[Fetched], use: PrefixUse) -> None:
        """Counts and promotes entries that a load has decoded."""
        self.stack.trusted.remember(*(each.key for each in fetched))
        for each in fetched:
            tier = each.source.tier.name if each.source else QUEUE
            self._count(tier, read_entries=1, read_bytes=each.entry.size)
            if self._sources is not None:
                self._sources.note(each.entry, tier)
            self.promote(each, use)

    def refresh(
        self, use: PrefixUse, held: list[bytes], verified: Mapping[bytes, GuardedTier]
    ) -> None:
        """Marks a prefix as used, and queues the copying of its entries to farther tiers.

        Args:
            held: the keys that some tier has, and that every tier should have.
            verified: the nearest tier with a sound copy, beyond which the copies are to be checked.
        """

        def refresh(target: GuardedTier, nearer: Sequence[GuardedTier], keys: list[bytes]) -> None:
            def check(key: bytes) -> None:
                self.stack.read([key], [target], repairing=True)

            def copy(key: bytes) -> None:
                if not use.is_closed(target.tier, key):
                    if found := self.stack.read([key], nearer).get(key):
                        self._write(target, key, found.entry, use)

            threads = _REFRESH_THREADS if isinstance(target.tier, S3Tier) else 1
            if target.tier.remote:
                target.call(partial(target.tier.touch, use), writing=True)
            list(in_order(check, [key for key in keys if verified.get(key) in nearer], threads))
            answers = target.call(partial(target.tier.holds, keys)) if nearer else None
            lacking = [key for key, there in zip(keys, answers or (), strict=False) if not there]
            list(in_order(copy, lacking, threads))

        for depth, each in enumerate(self.stack.tiers):
            keys = held
            if not each.tier.remote:
                each.tier.touch(use)
            elif isinstance(each.tier, S3Tier):  # It keeps no recency, and requests are paid for.
                due = each.tier.due_for_refresh(held) if depth else set()
                keys = [key for key in held if depth and (key in due or key in verified)]
            if keys and (depth or each.tier.remote):
                job = partial(refresh, each, self.stack.tiers[:depth], keys)
                if not each.queue.submit(Job(job, _KEY_BYTES * len(use.keys))):
                    self._count(each.tier.name, dropped_entries=1)

    def flush(self) -> None:
        for each in self.stack.tiers:
            each.queue.flush()
        self._growth.flush()


def _is_worth_a_thread(target: GuardedTier, size: int) -> bool:
    """A tier that wants more calls at once than is usual keeps even a small one waiting."""
    return size >= LARGE_ENTRY_BYTES or target.tier.concurrency > Tier.concurrency


def _is_memory(target: GuardedTier) -> bool:
    return isinstance(target.tier, MemoryTier)
