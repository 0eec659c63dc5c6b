"""Takes snapshots of a store's series. A snapshot waits for no tier."""

import math
import threading
import time

from kvcodec.store.guard import GuardedTier
from kvcodec.store.save_queue import Job, SaveQueue
from kvcodec.store.series import SERIES, Metrics, Values, add_value, ratio_of
from kvcodec.store.stack import TierStack
from kvcodec.store.tiers.memory import MemoryTier
from kvcodec.store.tiers.protocol import Usage

_PROBE_SECONDS = 10
_NO_ENTRYS_KEY = bytes(32)


class _Probe:
    """Asks one tier in the background whether it is up, and how full it is.

    It goes around the tier's guard, so that watching a store neither counts as an error nor makes
    the store pass over a tier.
    """

    def __init__(self, target: GuardedTier) -> None:
        self.target, self.queue = target, SaveQueue()
        self.usage = Usage(used=None, budget=None)
        self._next = -math.inf  # by the monotonic clock

    def start_if_due(self) -> None:
        """It is due at intervals, and when the tier has done its writes."""
        target = self.target
        if isinstance(target.tier, MemoryTier):
            self._run()
        elif not len(self.queue):
            if time.monotonic() >= self._next or (target.was_written and not len(target.queue)):
                self.queue.submit(Job(self._run))

    @property
    def is_settled(self) -> bool:
        # The order is that of the work, so that none can pass from one stage to the next unseen.
        return not (len(self.target.queue) or self.target.was_written or len(self.queue))

    def _run(self) -> None:
        self.target.was_written = False
        try:
            self.target.tier.holds([_NO_ENTRYS_KEY])
            self.usage = self.target.tier.usage()
        except (OSError, MemoryError) as error:
            self.target.is_up = False
            self.target.warn("does not answer", error)
        else:
            self.target.note_answer()
        finally:
            self._next = time.monotonic() + _PROBE_SECONDS


class Monitor:
    """Adds the gauges to a stack's counters. A store that nobody watches sends no probe."""

    def __init__(self, stack: TierStack) -> None:
        self._stack, self._lock = stack, threading.Lock()
        self._probes = [_Probe(each) for each in stack.tiers]

    def metrics(self, pending_saves: int) -> Metrics:
        with self._lock:
            probes = self._probes
            for probe in probes:
                probe.start_if_due()
        # This comes first, so that a settled snapshot has all that the background has done.
        is_settled = not pending_saves and all(probe.is_settled for probe in probes)
        values = self._stack.counters.values()
        for each in self._stack.tiers:
            add_value(values, "evicted_entries", each.tier.name, each.tier.evicted)
        for probe in probes:
            _add_gauges(values, probe)
        values["host_bytes"] = {"": self._stack.pool.size}
        values["pending_saves"] = {"": pending_saves}
        values |= ratio_of(values)
        return Metrics({n: _encodable(own) for n, own in values.items() if n in SERIES}, is_settled)

    def close(self) -> None:
        """Waits for the probes. Later snapshots have no gauges of the tiers."""
        with self._lock:
            probes, self._probes = self._probes, []
        for probe in probes:
            probe.queue.flush()


def _add_gauges(values: Values, probe: _Probe) -> None:
    target, name = probe.target, probe.target.tier.name
    gauges = {
        "used_bytes": probe.usage.used,
        "budget_bytes": probe.usage.budget,
        "queued_jobs": len(target.queue),
        "queued_bytes": target.queue.queued_bytes,
    }
    for series, value in gauges.items():
        if value is not None:
            add_value(values, series, name, value)
    if target.is_up is not None:
        values.setdefault("tier_up", {})[name] = int(target.is_up)


def _encodable(by_label: dict[str, float]) -> dict[str, float]:
    """A directory's name need not be UTF-8, but a label's value must."""
    if all(map(str.isascii, by_label)):
        return by_label
    return {key.encode(errors="backslashreplace").decode(): by_label[key] for key in by_label}
