"""A store's tiers, nearest first, acting as one. A tier's faults end here, as misses."""

import errno
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from kvcodec.container import Header
from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.store.entry import Entry, EntryHeader
from kvcodec.store.save_queue import SaveQueue
from kvcodec.store.statistics import Counters, Statistics, log
from kvcodec.store.tiers.protocol import PrefixUse, Tier

Result = TypeVar("Result")
SoundCopies: TypeAlias = Mapping[bytes, Entry | Tier]
# Entries read at a time. More would save round trips, but those after a miss are read in vain.
_READ_BATCH = 8
_BACKOFF_TIMEOUTS = 3  # A tier that was slow to fail is left alone for this many timeouts.
_WARNING_SECONDS = 60
_KEY_BYTES = 256  # A queued key is charged this much, for its Python objects.
_MAX_SUSPECTS = 4096
_MAX_TRUSTED = 1 << 16  # This many keys take about 8 MB.
_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)  # These are not the entry's fault.


class Fetched(NamedTuple):
    """An entry whose checksum is right, and the tier that gave it, or None if it is queued."""

    key: bytes
    entry: Entry
    tier: Tier | None


class BoundedSet(set[bytes]):
    """A set of keys that is only a hint, and so may forget them all when it is full."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def remember(self, *keys: bytes) -> None:
        if len(self) >= self._limit:
            self.clear()
        self.update(keys)


class TierStack:
    """Reads each entry from the nearest tier that has it, and writes to all in the background.

    Attributes:
        trusted: the keys whose entries this object has written or read. A `put` need not read them
            again, and one that is forgotten costs one more read.
        suspects: the keys on which a load has failed, although a tier may hold them. The next `put`
            examines them, and a load that still fails adds a forgotten one again.
    """

    def __init__(self, tiers: Sequence[Tier], timeout: float, queue_bytes: int) -> None:
        self._tiers, self._timeout = tiers, timeout
        self.counters = Counters()
        self.queue = SaveQueue(queue_bytes)
        self._queued: dict[bytes, Entry] = {}
        self.trusted, self.suspects = BoundedSet(_MAX_TRUSTED), BoundedSet(_MAX_SUSPECTS)
        self._headers: dict[int, Header] = {}
        # The monotonic times before which a tier gets no calls, no writes and no warning.
        self._calls_resume = dict.fromkeys(tiers, 0.0)
        self._writes_resume = dict.fromkeys(tiers, 0.0)
        self._warnings_resume = dict.fromkeys(tiers, 0.0)

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        """Tells for each key whether the queue or any tier has it, without reading the entry."""
        held = [key in self._queued for key in keys]
        for tier in self._tiers:
            if lacking := [index for index, there in enumerate(held) if not there]:
                answers = self._try(tier, partial(tier.holds, [keys[index] for index in lacking]))
                for index, there in zip(lacking, answers or (), strict=False):
                    held[index] = there
        return held

    def count_leading(self, keys: Sequence[bytes]) -> int:
        """Returns how many keys are held before the first that is not."""
        return [*self.holds(keys), False].index(False)

    def fetch(self, keys: Sequence[bytes]) -> list[Fetched]:
        """Reads and checks entries, up to the first that no tier can give."""
        fetched: list[Fetched] = []
        for first in range(0, len(keys), _READ_BATCH):
            batch = keys[first : first + _READ_BATCH]
            for each in map(self._read(batch, self._tiers).get, batch):
                if not each:
                    return fetched
                fetched.append(each)
        return fetched

    def examine(self, key: bytes) -> Fetched | Literal["unknown"] | None:
        """Reads one entry for a `put`, which will store it anew if this returns None.

        An "unknown" entry is a later kvcodec's, and must be left alone.
        """
        self.suspects.discard(key)
        if not (read := self._read([key], self._tiers, repairing=True)):
            return None
        self.trusted.remember(key)
        return read[key] or "unknown"

    def _read(
        self, keys: Sequence[bytes], tiers: Sequence[Tier], *, repairing: bool = False
    ) -> dict[bytes, Fetched | None]:
        """Maps the keys that were found to their entries, or to None for a later kvcodec's.

        It removes damaged copies. When `repairing`, it removes unreadable ones too, since they are
        about to be replaced.
        """
        found: dict[bytes, Fetched | None]
        found = {key: Fetched(key, entry, None) for key in keys if (entry := self._queued.get(key))}
        for tier in tiers:
            if not (lacking := [key for key in keys if not found.get(key)]):
                break
            answers = self._try(tier, partial(tier.read, lacking))
            for key, data in zip(lacking, answers or (), strict=False):
                try:
                    if isinstance(data, OSError | MemoryError):
                        self._note_unreadable(key, tier, data, repairing=repairing)
                    elif isinstance(data, Entry):
                        found[key] = Fetched(key, data, tier)
                    elif data is not None:
                        self._keep_header(entry := Entry.checked(key, data))
                        found[key] = Fetched(key, entry, tier)
                except UnknownFormatError as error:
                    found[key] = None
                    self.counters.add(unknown=1)
                    self._warn(tier, f"has entry {key.hex()}, which needs a newer kvcodec", error)
                except KVCodecError as error:
                    self._note_damage(key, tier, error)
                    self._remove(key, tier)
        return found

    def _keep_header(self, entry: Entry) -> None:
        """Holds the parsed .kvc header that was last read or written for each chunk's position.

        Chunks at the same position of different prompts have equal headers. While one is held, the
        others are not parsed again, and come with its tables for decoding. A window entry, whose
        `start` is a list, has no such equals.
        """
        if entry.container and isinstance(entry.container.header.layout.attributes.start, int):
            self._headers[entry.container.header.layout.start] = entry.container.header

    def _note_unreadable(self, key: bytes, tier: Tier, cause: Exception, repairing: bool) -> None:
        """A mere load keeps the entry, which may be readable later or for another user."""
        self.counters.add(errors=1)
        self._warn(tier, f"cannot read entry {key.hex()}", cause)
        if isinstance(cause, OSError) and cause.errno not in _OUT_OF_RESOURCES:
            if repairing:
                self._remove(key, tier)
            else:
                self.suspects.remember(key)

    def _note_damage(self, key: bytes, tier: Tier | None, cause: Exception) -> None:
        self.counters.add(damaged=1)
        self.suspects.remember(key)
        where = f" in {tier.name}" if tier else ""
        log.warning("entry %s%s is not served: %s", key.hex(), where, cause)

    def discard(self, fetched: Fetched, cause: Exception) -> None:
        """Removes an entry that is damaged although its checksum is right."""
        self._note_damage(fetched.key, fetched.tier, cause)
        self.remove_copies(fetched.key, fetched.entry.header)

    def remove_copies(self, key: bytes, header: EntryHeader) -> None:
        """Removes the entry with this header from every tier. Other entries under its key stay."""
        if key in self._queued:
            self.queue.flush()
        for tier in self._tiers:
            if (copy := self._read([key], [tier]).get(key)) and copy.entry.header == header:
                self._remove(key, tier)

    def _remove(self, key: bytes, tier: Tier) -> None:
        self._try(tier, partial(tier.remove, [key]), writing=True)

    def record_hit(self, fetched: Sequence[Fetched], use: PrefixUse) -> None:
        """Counts entries that a load has decoded, and refreshes them in every tier."""
        keys = [each.key for each in fetched]
        self.trusted.remember(*keys)
        names = [each.tier.name if each.tier else "queue" for each in fetched]
        self.counters.add(names, bytes_read=sum([each.entry.size for each in fetched]))
        far = {each.key: each.entry for each in fetched if each.tier not in (None, self._tiers[0])}
        self.refresh(use, keys, sound=far)

    def refresh(self, use: PrefixUse, held: list[bytes], sound: SoundCopies) -> None:
        """Marks a prefix as used, and queues the copying of its entries to tiers that lack them.

        Args:
            held: the keys that some tier has, and that every tier should have.
            sound: where a copy is known to be sound. It is either the loaded entry, which need not
                be read again, or the nearest such tier, beyond which the copies are to be checked.
        """

        def copy_to(tier: Tier, nearer: Sequence[Tier]) -> None:
            for key in held:
                if sound.get(key) in nearer:
                    self._read([key], [tier], repairing=True)
            answers = self._try(tier, partial(tier.holds, held))
            for key, there in zip(held, answers or (), strict=False):
                if there or tier in use.refused:
                    continue
                if isinstance(source := sound.get(key), Entry):
                    self._write(tier, key, source, use)
                elif copy := self._read([key], [source] if source else nearer).get(key):
                    self._write(tier, key, copy.entry, use)

        def replicate() -> None:
            for depth, tier in enumerate(self._tiers):
                if tier.remote:
                    self._try(tier, partial(tier.touch, use), writing=True)
                if len(self._tiers) > 1:
                    copy_to(tier, nearer=self._tiers[:depth])

        for tier in self._tiers:
            if not tier.remote:
                tier.touch(use)
        if held and (len(self._tiers) > 1 or self._tiers[0].remote):
            loaded = sum(each.size for each in sound.values() if isinstance(each, Entry))
            if not self.queue.submit(replicate, loaded + _KEY_BYTES * len(use.keys), timeout=0):
                self.counters.add(dropped=1)

    def save(self, key: bytes, entry: Entry, use: PrefixUse) -> bool:
        """Queues an entry for every tier. Returns False if the queue stays full for the timeout."""

        def write() -> None:
            try:
                for tier in self._tiers:
                    self._write(tier, key, entry, use)
            finally:
                self._queued.pop(key, None)

        self.suspects.discard(key)
        self.trusted.remember(key)
        self._keep_header(entry)
        if self._queued.setdefault(key, entry) is not entry:  # Another thread was faster.
            return True
        taken = False
        try:
            taken = self.queue.submit(write, entry.size + _KEY_BYTES, self._timeout)
        finally:
            if not taken:
                self._queued.pop(key, None)
                self.counters.add(dropped=1)
                log.warning("the saving queue is full, so the rest of a prefix is not stored")
        return taken

    def _write(self, tier: Tier, key: bytes, entry: Entry, use: PrefixUse) -> None:
        write = partial(tier.write, key, entry, use)
        if tier in use.refused or not self._try(tier, write, writing=True):
            use.refused.add(tier)
            self.counters.add(dropped=1)

    def _try(self, tier: Tier, call: Callable[[], Result], writing: bool = False) -> Result | None:
        """Calls a tier. Returns None if that fails, or if the tier was recently slow to fail.

        A slow write holds off only writes, since a stuck writer does not hold up readers.
        """
        resume, started = self._writes_resume if writing else self._calls_resume, time.monotonic()
        if started < max(resume[tier], self._calls_resume[tier]):
            return None
        try:
            return call()
        except (OSError, MemoryError) as error:
            if (now := time.monotonic()) - started > self._timeout / 2:
                resume[tier] = now + _BACKOFF_TIMEOUTS * self._timeout
            self.counters.add(errors=1)
            self._warn(tier, "failed, and is passed over", error)
            return None

    def _warn(self, tier: Tier, what: str, cause: Exception) -> None:
        """Logs a tier's fault. Faults recur with every call, so only one a minute is a warning."""
        level, now = logging.DEBUG, time.monotonic()
        if now >= self._warnings_resume[tier]:
            level, self._warnings_resume[tier] = logging.WARNING, now + _WARNING_SECONDS
        log.log(level, "%s %s: %s", tier.name, what, cause)

    def statistics(self) -> Statistics:
        evicted = sum(tier.evicted for tier in self._tiers)
        return self.counters.snapshot(evicted=evicted, queued_bytes=self.queue.queued_bytes)

    def close(self) -> None:
        """Waits for the queue, and frees all but the counters."""
        self.queue.flush()
        for kept in (self.trusted, self.suspects, self._headers, self._queued):
            kept.clear()  # Even an empty dict keeps its table until it is cleared.
        for tier in self._tiers:
            tier.close()
