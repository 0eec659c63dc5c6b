"""Tiers, nearest first, acting as one. A tier's faults end here, as misses."""

import errno
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeVar

from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.store.entry import Entry, Head
from kvcodec.store.saving import Background
from kvcodec.store.statistics import Counters, Statistics
from kvcodec.store.tiers.protocol import Tier, Use

Result = TypeVar("Result")
_BATCH = 8  # entries read at a time; those after a missing one are read in vain
_REST = 3  # timeouts, for which a tier that was slow to fail is left alone
_WARNING_SECONDS = 60
_KEY_BYTES = 256  # that a queued key takes
_MAX_SUSPECTS = 4096
_MAX_TRUSTED = 1 << 16  # keys, which take about 8 MB
_OUT_OF_RESOURCES = (errno.ENOMEM, errno.EMFILE, errno.ENFILE)  # no fault of the entry being read
_log = logging.getLogger("kvcodec.store")


class Found(NamedTuple):
    key: bytes
    entry: Entry
    tier: Tier | None  # None if it is still in the queue


class Held(NamedTuple):
    """Entries that are in use, and that every tier should have.

    Attributes:
        at_hand: those that need not be read again to be copied.
        examined: for those whose other copies are to be checked, the nearest tier with a sound one.
    """

    keys: Sequence[bytes]
    at_hand: Mapping[bytes, Entry]
    examined: Mapping[bytes, Tier]


class _Read(NamedTuple):
    found: dict[bytes, Found]
    unknown: bool  # whether an entry of a later kvcodec was met


class Stack:
    def __init__(self, tiers: Sequence[Tier], timeout: float, queue_bytes: int) -> None:
        self._tiers, self._timeout = tiers, timeout
        self.counters = Counters()
        self._background = Background(queue_bytes)
        self._queued: dict[bytes, Entry] = {}
        self._suspects: set[bytes] = set()
        self._trusted: set[bytes] = set()
        self._resting: dict[tuple[Tier, bool], float] = {}  # until when; by whether for writes only
        self._warned: dict[Tier, float] = {}

    def holds(self, keys: Sequence[bytes]) -> list[bool]:
        held = [key in self._queued for key in keys]
        for tier in self._tiers:
            if lacking := [index for index, there in enumerate(held) if not there]:
                found = self._try(tier, partial(tier.holds, [keys[index] for index in lacking]))
                for index, there in zip(lacking, found or (), strict=False):
                    held[index] = there
        return held

    def leading(self, keys: Sequence[bytes]) -> int:
        """How many are held, before the first that is not."""
        return [*self.holds(keys), False].index(False)

    def fetch(self, keys: Sequence[bytes]) -> list[Found]:
        """Sound entries, up to the first that no tier has."""
        found: list[Found] = []
        for first in range(0, len(keys), _BATCH):
            batch = keys[first : first + _BATCH]
            read = self._read(batch, self._tiers).found
            for key in batch:
                if key not in read:
                    return found
                found.append(read[key])
        return found

    def examine(self, key: bytes) -> Found | Literal["unknown"] | None:
        """Reads one entry for a `put`, which will store it anew if this gives None."""
        self._suspects.discard(key)
        read = self._read([key], self._tiers, mending=True)
        if read.found or read.unknown:
            self._trust([key])
        return read.found.get(key) or ("unknown" if read.unknown else None)

    def is_trusted(self, key: bytes) -> bool:
        """Whether this object has written or read the entry, and no load has failed on it."""
        return key in self._trusted and not self.is_suspect(key)

    def _trust(self, keys: Sequence[bytes]) -> None:
        if len(self._trusted) >= _MAX_TRUSTED:  # each then costs one more reading
            self._trusted.clear()
        self._trusted.update(keys)

    def is_suspect(self, key: bytes) -> bool:
        """Whether a load failed on this entry, which may be there all the same."""
        return key in self._suspects

    def suspect(self, key: bytes) -> None:
        if len(self._suspects) >= _MAX_SUSPECTS:  # a load that still fails will add its key again
            self._suspects.clear()
        self._suspects.add(key)

    def _read(self, keys: Sequence[bytes], tiers: Sequence[Tier], mending: bool = False) -> _Read:
        """Removes damaged copies. With `mending` they will be replaced, so unreadable ones too."""
        found = {key: Found(key, entry, None) for key in keys if (entry := self._queued.get(key))}
        unknown = False
        for tier in tiers:
            lacking = [key for key in keys if key not in found]
            if not lacking:
                break
            given = self._try(tier, partial(tier.read, lacking))
            for key, data in zip(lacking, given or (), strict=False):
                try:
                    if isinstance(data, OSError | MemoryError):
                        self._note_unreadable(key, tier, data, mending)
                    elif data is not None:
                        entry = data if isinstance(data, Entry) else Entry.checked(key, data)
                        found[key] = Found(key, entry, tier)
                except UnknownFormatError as error:
                    unknown = True
                    self.counters.add(unknown=1)
                    self._warn(tier, f"has entry {key.hex()}, which needs a newer kvcodec", error)
                except KVCodecError as error:
                    self._note_damage(key, tier, error)
                    self._remove(key, tier)
        return _Read(found, unknown)

    def _note_unreadable(self, key: bytes, tier: Tier, cause: Exception, mending: bool) -> None:
        """A load leaves the entry, which may read well later or for another user."""
        self.counters.add(errors=1)
        self._warn(tier, f"cannot read entry {key.hex()}", cause)
        if isinstance(cause, OSError) and cause.errno not in _OUT_OF_RESOURCES:
            if mending:
                self._remove(key, tier)
            else:
                self.suspect(key)

    def _note_damage(self, key: bytes, tier: Tier | None, cause: Exception) -> None:
        self.counters.add(damaged=1)
        self.suspect(key)
        where = f" in {tier.name}" if tier else ""
        _log.warning("entry %s%s is not served: %s", key.hex(), where, cause)

    def discard(self, found: Found, cause: Exception) -> None:
        """Removes an entry that is unsound although its checksum is right."""
        self._note_damage(found.key, found.tier, cause)
        self.remove_copies(found.key, found.entry.head)

    def remove_copies(self, key: bytes, head: Head) -> None:
        """Removes the entry with this head from every tier. Other entries under its key stay."""
        if key in self._queued:
            self.flush()
        for tier in self._tiers:
            copy = self._read([key], [tier]).found.get(key)
            if copy and copy.entry.head == head:
                self._remove(key, tier)

    def _remove(self, key: bytes, tier: Tier) -> None:
        self._try(tier, partial(tier.remove, [key]), writing=True)

    def served(self, found: Sequence[Found], use: Use) -> None:
        self._trust([each.key for each in found])
        names = [each.tier.name if each.tier else "queue" for each in found]
        self.counters.read(names, sum([each.entry.size for each in found]))
        far = {each.key: each.entry for each in found if each.tier not in (None, self._tiers[0])}
        self.refresh(use, Held([each.key for each in found], at_hand=far, examined={}))

    def refresh(self, use: Use, held: Held) -> None:
        """Notes a use, and has the `held` entries copied to the tiers that lack them."""
        for tier in self._tiers:
            if not tier.remote:
                tier.touch(use)
        if held.keys and (len(self._tiers) > 1 or self._tiers[0].remote):
            size = _KEY_BYTES * len(use.keys) + sum(entry.size for entry in held.at_hand.values())
            if not self._background.submit(partial(self._spread, use, held), size, 0):
                self.counters.add(dropped=1)

    def _spread(self, use: Use, held: Held) -> None:
        keys, at_hand, examined = held
        for depth, tier in enumerate(self._tiers):
            if tier.remote:
                self._try(tier, partial(tier.touch, use), writing=True)
            if len(self._tiers) == 1:
                return
            nearer = self._tiers[:depth]
            for key, sound in examined.items():
                if sound in nearer:
                    self._read([key], [tier], mending=True)
            flags = self._try(tier, partial(tier.holds, keys))
            for key, there in zip(keys, flags or (), strict=False):
                if there or tier in use.refused:
                    continue
                sources = [examined[key]] if key in examined else nearer
                if entry := at_hand.get(key):
                    self._write(tier, key, entry, use)
                elif copy := self._read([key], sources).found.get(key):
                    self._write(tier, key, copy.entry, use)

    def save(self, key: bytes, entry: Entry, use: Use) -> bool:
        """Queues it for every tier. False if the queue stayed full for the timeout."""

        def write() -> None:
            try:
                for tier in self._tiers:
                    self._write(tier, key, entry, use)
            finally:
                self._queued.pop(key, None)

        self._suspects.discard(key)
        self._trust([key])
        if self._queued.setdefault(key, entry) is not entry:  # another thread was faster
            return True
        taken = False
        try:
            taken = self._background.submit(write, entry.size + _KEY_BYTES, self._timeout)
        finally:
            if not taken:
                self._queued.pop(key, None)
                self.counters.add(dropped=1)
                _log.warning("the saving queue is full, so the rest of a prefix is not stored")
        return taken

    def _write(self, tier: Tier, key: bytes, entry: Entry, use: Use) -> None:
        write = partial(tier.write, key, entry, use)
        if tier in use.refused or not self._try(tier, write, writing=True):
            use.refused.add(tier)
            self.counters.add(dropped=1)

    def _try(self, tier: Tier, call: Callable[[], Result], writing: bool = False) -> Result | None:
        started = time.monotonic()
        if any(self._resting.get((tier, only), 0) > started for only in {False, writing}):
            return None
        try:
            return call()
        except (OSError, MemoryError) as error:
            now = time.monotonic()
            if now - started > self._timeout / 2:
                self._resting[tier, writing] = now + _REST * self._timeout
            self.counters.add(errors=1)
            self._warn(tier, "failed, and is passed over", error)
            return None

    def _warn(self, tier: Tier, what: str, cause: Exception) -> None:
        """These faults recur with every call, so each tier gets one warning a minute."""
        level, now = logging.DEBUG, time.monotonic()
        if now >= self._warned.get(tier, 0):
            level, self._warned[tier] = logging.WARNING, now + _WARNING_SECONDS
        _log.log(level, "%s %s: %s", tier.name, what, cause)

    def statistics(self) -> Statistics:
        evicted = sum(tier.evicted for tier in self._tiers)
        return self.counters.snapshot(evicted=evicted, queued_bytes=self._background.queued_bytes)

    def flush(self) -> None:
        self._background.flush()

    def close(self) -> None:
        self.flush()
        for tier in self._tiers:
            tier.close()
