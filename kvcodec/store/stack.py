"""Tiers, nearest first, acting as one. A tier's faults end here, as misses."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from kvcodec.errors import KVCodecError, UnknownFormatError
from kvcodec.store.entry import Entry
from kvcodec.store.saving import Background
from kvcodec.store.statistics import Counters, Statistics
from kvcodec.store.tier import Tier, Use

Result = TypeVar("Result")
_BATCH = 8  # entries read at a time; those after a missing one are read in vain
_REST = 3  # timeouts, for which a tier that was slow to fail is left alone
_WARNING_SECONDS = 60
_KEY_BYTES = 256  # that a queued key takes
_log = logging.getLogger("kvcodec.store")


class Found(NamedTuple):
    key: bytes
    entry: Entry
    tier: Tier | None  # None if it is still in the queue


class Stack:
    def __init__(self, tiers: Sequence[Tier], timeout: float, queue_bytes: int) -> None:
        self._tiers, self._timeout = tiers, timeout
        self.counters = Counters()
        self._background = Background(queue_bytes)
        self._queued: dict[bytes, Entry] = {}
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
            read = self._read(batch, self._tiers)
            for key in batch:
                if key not in read:
                    return found
                found.append(read[key])
        return found

    def _read(self, keys: Sequence[bytes], tiers: Sequence[Tier]) -> dict[bytes, Found]:
        read = {key: Found(key, entry, None) for key in keys if (entry := self._queued.get(key))}
        for tier in tiers:
            lacking = [key for key in keys if key not in read]
            if not lacking:
                break
            given = self._try(tier, partial(tier.read, lacking))
            for key, data in zip(lacking, given or (), strict=False):
                try:
                    if data is not None:
                        entry = data if isinstance(data, Entry) else Entry.checked(key, data)
                        read[key] = Found(key, entry, tier)
                except UnknownFormatError as error:
                    self.counters.add(unknown=1)
                    self._warn(tier, f"has entry {key.hex()}, which needs a newer kvcodec", error)
                except KVCodecError as error:
                    self.discard(key, tier, error)
        return read

    def discard(self, key: bytes, tier: Tier | None, cause: Exception) -> None:
        """Removes a damaged entry. What other tiers have under its key may be sound, and stays."""
        self.counters.add(damaged=1)
        where = f" in {tier.name}" if tier else ""
        _log.warning("entry %s%s is not served: %s", key.hex(), where, cause)
        if tier:
            self._try(tier, partial(tier.remove, [key]), writing=True)

    def served(self, found: Sequence[Found], use: Use) -> None:
        names = [each.tier.name if each.tier else "queue" for each in found]
        self.counters.read(names, sum([each.entry.size for each in found]))
        far = {each.key: each.entry for each in found if each.tier not in (None, self._tiers[0])}
        self.refresh(use, [each.key for each in found], far)

    def refresh(self, use: Use, held: Sequence[bytes], at_hand: dict[bytes, Entry]) -> None:
        """Notes a use, and has the `held` entries copied to the tiers that lack them."""
        for tier in self._tiers:
            if not tier.remote:
                tier.touch(use)
        if held and (len(self._tiers) > 1 or self._tiers[0].remote):
            size = _KEY_BYTES * len(use.stamps) + sum(entry.size for entry in at_hand.values())
            if not self._background.submit(partial(self._spread, use, held, at_hand), size, 0):
                self.counters.add(dropped=1)

    def _spread(self, use: Use, held: Sequence[bytes], at_hand: dict[bytes, Entry]) -> None:
        for depth, tier in enumerate(self._tiers):
            if tier.remote:
                self._try(tier, partial(tier.touch, use))
            if len(self._tiers) == 1:
                return
            flags = self._try(tier, partial(tier.holds, held))
            for key, there in zip(held, flags or (), strict=False):
                if there or tier in use.refused:
                    continue
                if entry := at_hand.get(key):
                    self._write(tier, key, entry, use)
                elif nearer := self._read([key], self._tiers[:depth]):
                    self._write(tier, key, nearer[key].entry, use)

    def save(self, key: bytes, entry: Entry, use: Use) -> bool:
        """Queues it for every tier. False if the queue stayed full for the timeout."""

        def write() -> None:
            try:
                for tier in self._tiers:
                    self._write(tier, key, entry, use)
            finally:
                self._queued.pop(key, None)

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
