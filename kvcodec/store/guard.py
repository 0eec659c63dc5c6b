"""Stands between a store and one of its tiers, and turns the tier's faults into misses."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from kvcodec.store.entry import Entry
from kvcodec.store.save_queue import SaveQueue
from kvcodec.store.statistics import Counters, log
from kvcodec.store.tiers.protocol import Tier

Result = TypeVar("Result")
_BACKOFF_TIMEOUTS = 3  # A tier that was slow to fail is left alone for this many timeouts.
_WARNING_SECONDS = 60


class GuardedTier:
    """A tier, with all that its store keeps about it.

    Attributes:
        queue: its background work. Each tier has its own, so that a slow one delays no other.
        queued: the entries that wait in that queue.
        is_up: whether it answered its latest read or probe, or None before the first. A tier that
            is full or read-only refuses writes, but is up.
        was_written: whether it was given an entry since its latest probe.
    """

    def __init__(self, tier: Tier, queue: SaveQueue, counters: Counters, timeout: float) -> None:
        self.tier, self.queue, self._counters, self._timeout = tier, queue, counters, timeout
        self.queued: dict[bytes, Entry] = {}
        self.is_up: bool | None = None
        self.was_written = self._warned_of_outage = False
        # The monotonic times before which it gets no calls, no writes and no warning.
        self._calls_resume = self._writes_resume = self._warnings_resume = 0.0

    def call(self, call: Callable[[], Result], *, writing: bool = False) -> Result | None:
        """Calls the tier. Returns None if that fails, or if the tier was recently slow to fail.

        A slow write holds off only writes, since a stuck writer does not hold up readers.
        """
        started = time.monotonic()
        if started < self._calls_resume or (writing and started < self._writes_resume):
            return None
        try:
            result = call()
        except (OSError, MemoryError) as error:
            if (now := time.monotonic()) - started > self._timeout / 2:
                if writing:
                    self._writes_resume = now + _BACKOFF_TIMEOUTS * self._timeout
                else:
                    self._calls_resume = now + _BACKOFF_TIMEOUTS * self._timeout
            self._counters.add(self.tier.name, errors=1)
            if not writing:
                self.is_up = False
            self.warn("failed, and is passed over", error)
            return None
        if not writing:
            self.note_answer()
        return result

    def note_answer(self) -> None:
        self.is_up = True
        if self._warned_of_outage:
            self._warned_of_outage = False
            log.info("%s answers again", self.tier.name)

    def warn(self, what: str, cause: object) -> None:
        """Logs a fault. Faults recur with every call, so only one a minute is a warning."""
        level, now = logging.DEBUG, time.monotonic()
        if now >= self._warnings_resume:
            level, self._warnings_resume = logging.WARNING, now + _WARNING_SECONDS
            self._warned_of_outage = self.is_up is False
        log.log(level, "%s %s: %s", self.tier.name, what, cause)
