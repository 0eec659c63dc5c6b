"""Turns the series of the workers' stores into those of one engine.

A worker sends a snapshot now and then. The scheduler combines the latest of each, and gives vLLM
what has changed. It counts hits and misses itself: a worker's store sees no load after a look-up
that misses, and a hit is only as long as the shortest of the workers' loads.
"""

import math
import time
import uuid
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcodec.integrations.vllm.messages import Load, Outcome, Report
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.store import PrefixStore
from kvcodec.store.series import (
    ALL_TIERS,
    SERIES,
    Values,
    add_value,
    buckets,
    count_load,
    increase,
    ratio_of,
    total,
)
from kvcodec.store.tiers.memory import MemoryTier

_BY_REQUEST = ("hits", "misses", "failed_loads", "asked_tokens", "restored_tokens")
_SNAPSHOT_SECONDS = 0.5
_IDLE_SNAPSHOT_SECONDS = 0.005  # while an idle engine steps just to get the last one
_SETTLING_SECONDS = 10.0  # It steps for at most this long, since a pause waits for it.


class Update(NamedTuple):
    """What vLLM is told in one step.

    Attributes:
        counts: how far the counters and the histograms have risen.
        gauges: by connector, as a `MultiConnector` may have several, whose updates it merges.
    """

    counts: Values
    gauges: dict[str, Values]


def combined(snapshots: Iterable[Values]) -> Values:
    """Adds up the series of stores that have the same prompts, and share all tiers but memory."""
    whole: Values = {}
    for snapshot in snapshots:
        for name, by_label in snapshot.items():
            own = whole.setdefault(name, {})
            for key, value in by_label.items():
                own[key] = _combine(name, key, own[key], value) if key in own else value
    return whole | ratio_of(whole)


def _combine(name: str, key: str, one: float, other: float) -> float:
    if name == "tier_up":  # A hit needs every worker.
        return min(one, other)
    is_shared = name in ("used_bytes", "budget_bytes") and key != MemoryTier.name
    if is_shared or name in ("stored_tokens", "compression_ratio"):
        return max(one, other)
    return one + other


def outcome_of(load: Load, reached: int, counted: Values, *, is_plain: bool) -> Outcome:
    """Describes a load that has `reached` some position, during which the store `counted` this."""
    restored = {tier: int(n) for tier, n in counted.get("restored_tokens", {}).items()}
    if reached == load.end:
        return Outcome(load.ticket, restored, fault=None)
    if reached == load.start or not is_plain:  # vLLM then starts over.
        restored = {}
    if total(counted, "damaged_entries") or total(counted, "unknown_entries"):
        return Outcome(load.ticket, restored, "damaged")
    has_failed = total(counted, "errors") or total(counted, "exceptions")
    return Outcome(load.ticket, restored, "unreachable" if has_failed else "evicted")


class WorkerTally:
    """Decides when the worker with this `number` reports its series.

    Attributes:
        dropped: the chunks of the saves that the worker has cancelled.
    """

    def __init__(self, number: int) -> None:
        self._number, self.dropped = number, 0
        self._taken_at, self._is_settled = -math.inf, True  # the time is by the monotonic clock

    def add_to(self, report: Report, store: PrefixStore, *, is_idle: bool) -> None:
        is_due = is_idle and not self._is_settled
        interval, now = _IDLE_SNAPSHOT_SECONDS if is_due else _SNAPSHOT_SECONDS, time.monotonic()
        if now >= self._taken_at + interval:
            values, self._is_settled = store.metrics()
            add_value(values, "dropped_entries", ALL_TIERS, self.dropped)
            report.snapshots[self._number], self._taken_at = values, now
        elif report:
            self._is_settled = False
        if report and not self._is_settled:
            report.unsettled.append(self._number)


@dataclass
class _Loading:
    request_id: str
    asked: int
    outcomes: list[Outcome] = field(default_factory=list)


class EngineTally:
    """The series of one engine, in its scheduler."""

    def __init__(self, settings: ConnectorSettings) -> None:
        self._settings, self._name = settings, uuid.uuid4().hex
        self._loads: dict[int, _Loading] = {}  # by ticket
        self._counts: Values = {}  # what the scheduler has counted since the last update
        self._snapshots: dict[int, Values] = {}
        self._has_new_snapshot = False
        self._published: Values = {}
        self._unsettled = set(range(settings.workers))  # So the series exist before any request.
        self._settle_by = math.inf  # by the monotonic clock

    def count_miss(self, asked: int) -> None:
        count_load(self._counts, asked, {}, has_failed=False)

    def count_dropped(self, chunks: int) -> None:
        """Counts chunks that no worker was asked to save."""
        if chunks:
            add_value(self._counts, "dropped_entries", ALL_TIERS, chunks * self._settings.workers)

    def expect_load(self, ticket: int, request_id: str, asked: int) -> None:
        self._loads[ticket] = _Loading(request_id, asked)

    def receive(self, report: Report) -> list[tuple[str, Outcome]]:
        """Returns the requests whose loads all workers have ended, each with its shortest load."""
        if report.snapshots:
            self._snapshots |= report.snapshots
            self._unsettled -= report.snapshots.keys()
            self._has_new_snapshot = True
        self._unsettled.update(report.unsettled)
        ended = []
        for outcome in report.outcomes:
            load = self._loads[outcome.ticket]
            load.outcomes.append(outcome)
            if len(load.outcomes) == self._settings.workers:
                del self._loads[outcome.ticket]
                least = min(load.outcomes, key=lambda each: sum(each.restored.values()))
                count_load(self._counts, load.asked, least.restored, has_failed=bool(least.fault))
                ended.append((load.request_id, least))
        return ended

    def note_step(self, *, is_busy: bool) -> None:
        if is_busy or self._settle_by == math.inf:
            self._settle_by = time.monotonic() + _SETTLING_SECONDS

    def is_settling(self) -> bool:
        """Tells whether an idle engine should take another step, for the series' sake."""
        is_awaited = bool(self._unsettled or self._counts) and self._settings.steps_when_idle
        return is_awaited and time.monotonic() < self._settle_by

    def take_update(self) -> Update | None:
        if not (self._counts or self._has_new_snapshot):
            return None
        counts, self._counts, gauges = self._counts, {}, {}
        if self._has_new_snapshot:
            whole, self._has_new_snapshot = combined(self._snapshots.values()), False
            for name in _BY_REQUEST:  # The workers' figures only give the labels.
                whole[name] = dict.fromkeys(whole[name], 0)
            counts, self._published = summed(counts, increase(whole, self._published)), whole
            gauges[self._name] = {n: own for n, own in whole.items() if SERIES[n].kind == "gauge"}
        return Update(counts, gauges)


def summed(*all_counts: Values) -> Values:
    whole: Values = {}
    for counts in all_counts:
        for name, by_label in counts.items():
            for key, count in by_label.items():
                add_value(whole, name, key, count)
    return whole


def log_fields(update: Update) -> dict[str, int | float]:
    """Returns the log line's figures for an interval. Counters that stood still are left out.

    A tier is named by its scheme, as in `hits[redis]`, unless another has the same.
    """
    gauges = combined(update.gauges.values())
    gauges.pop("compression_ratio", None)  # It is of all time.
    values = update.counts | gauges | ratio_of(update.counts)
    schemes = {key: key.partition("://")[0] for own in values.values() for key in own}
    uses = Counter(schemes.values())
    fields: dict[str, int | float] = {}
    for name, series in SERIES.items():
        if series.kind == "histogram":
            filled = list(buckets(values.get(name, {})))
            if calls := sum(bucket.calls for bucket in filled):
                mean = sum(bucket.seconds for bucket in filled) / calls
                fields[f"mean_{name.removesuffix('_seconds')}_ms"] = round(1000 * mean, 2)
            continue
        for key, value in values.get(name, {}).items():
            if value or name in ("tier_up", "used_bytes"):
                label = schemes[key] if uses[schemes[key]] == 1 else key
                fields[f"{name}[{label}]" if key else name] = round(value, 2)
    return fields
