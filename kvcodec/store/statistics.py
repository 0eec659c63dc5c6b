"""What a store reports: its log, and the counts of what it has done since it was opened."""

import contextlib
import logging
import threading
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from time import perf_counter
from typing import Any

from kvcodec.store.series import (
    ALL_TIERS,
    BUCKETS,
    QUEUE,
    SERIES,
    Values,
    add_value,
    bucket_keys,
    count_load,
    total,
)

log = logging.getLogger("kvcodec.store")  # The name is public, so all modules share this logger.
_RECENT_CALLS = 1024
_CALLS = {"lookup": "lookup_seconds", "get": "load_seconds", "put": "save_seconds"}
# The counter behind each field of `Statistics`.
_FIELDS = {
    "hits": "hits",
    "misses": "misses",
    "tokens_asked": "asked_tokens",
    "tokens_restored": "restored_tokens",
    "tokens_stored": "stored_tokens",
    "bytes_read": "read_bytes",
    "bytes_stored": "stored_bytes",
    "raw_bytes_stored": "stored_raw_bytes",
    "missing": "missing",
    "damaged": "damaged_entries",
    "dropped": "dropped_entries",
    "errors": "errors",
    "unknown": "unknown_entries",
}


@dataclass(frozen=True)
class Latency:
    """How often a call was made, and the seconds that the last 1,024 of them took."""

    calls: int
    median: float
    p99: float


@dataclass(frozen=True)
class Statistics:
    """A snapshot of one store object's counters.

    Attributes:
        hits, misses: the loads that restored something, and those that did not.
        bytes_stored, raw_bytes_stored: the size of the new entries that some tier has written,
            compressed and uncompressed. `tokens_stored` counts the same entries.
        missing: the loads that ended at a chunk that no tier gave.
        damaged: the entries that were found to be damaged, and were removed.
        dropped: the saves that the queue or a tier did not take.
        errors: the calls to a tier that failed.
        chunks_read: how many chunks each tier gave, by its name.
        latency: the times of "lookup", "put" and "get", which includes `get_into`.
        unknown: the reads of entries that need a newer kvcodec, and were left alone.
        host_bytes: the size of the pool that holds the memory tier, queued writes and reads.
    """

    hits: int = 0
    misses: int = 0
    tokens_asked: int = 0
    tokens_restored: int = 0
    tokens_stored: int = 0
    bytes_read: int = 0
    bytes_stored: int = 0
    raw_bytes_stored: int = 0
    missing: int = 0
    damaged: int = 0
    evicted: int = 0
    dropped: int = 0
    errors: int = 0
    queued_bytes: int = 0
    chunks_read: dict[str, int] = field(default_factory=dict)
    latency: dict[str, Latency] = field(default_factory=dict)
    unknown: int = 0
    host_bytes: int = 0

    @property
    def hit_rate(self) -> float:
        """The share of the tokens asked for that were restored."""
        return self.tokens_restored / self.tokens_asked if self.tokens_asked else 0.0

    @property
    def ratio(self) -> float | None:
        """How many times smaller the saved entries are than their caches."""
        return self.raw_bytes_stored / self.bytes_stored if self.bytes_stored else None

    def to_dict(self) -> dict[str, Any]:
        """Returns all fields and properties, in a form that JSON can hold."""
        return asdict(self) | {"hit_rate": self.hit_rate, "ratio": self.ratio}


class Counters:
    """The running totals behind `Statistics` and the series, which any thread may add to.

    Each starts at zero for every one of the `tiers`, so that a rate shows its first increase too.
    """

    def __init__(self, tiers: Sequence[str]) -> None:
        self._lock = threading.Lock()
        self._values: Values = {"missing": {"": 0}}
        keys: dict[str | None, Sequence[str]] = {None: [""], "tier": tiers, "call": [*_CALLS]}
        for name, series in SERIES.items():
            if series.kind == "counter":
                self._values[name] = dict.fromkeys(keys[series.label], 0)
        self._sources = [QUEUE, *tiers]  # nearest first
        for name in ("hits", "restored_tokens"):
            self._values[name] = dict.fromkeys(self._sources, 0)
        self._values["dropped_entries"][ALL_TIERS] = 0
        self._values |= {histogram: {} for histogram in _CALLS.values()}
        self._calls: Counter[str] = Counter()
        self._seconds: dict[str, deque[float]] = {}

    def add(self, tier: str = ALL_TIERS, /, **counts: int) -> None:
        """Adds to the named counters, under `tier` if they are by tier."""
        with self._lock:
            for name, count in counts.items():
                add_value(self._values, name, "" if "" in self._values[name] else tier, count)

    def add_load(self, asked: int, restored: Mapping[str, int], *, has_failed: bool) -> None:
        in_order = {tier: restored[tier] for tier in self._sources if tier in restored}
        with self._lock:
            count_load(self._values, asked, in_order, has_failed=has_failed)

    @contextlib.contextmanager
    def timing(self, call: str) -> Iterator[None]:
        """Notes how long the body takes, or that it raises."""
        started = perf_counter()
        try:
            yield
        except Exception:
            self.add(call, exceptions=1)
            raise
        seconds = perf_counter() - started
        calls_key, seconds_key = bucket_keys(BUCKETS[bisect_left(BUCKETS, seconds)])
        with self._lock:
            self._calls[call] += 1
            self._seconds.setdefault(call, deque(maxlen=_RECENT_CALLS)).append(seconds)
            add_value(self._values, _CALLS[call], calls_key, 1)
            add_value(self._values, _CALLS[call], seconds_key, seconds)

    def values(self) -> Values:
        with self._lock:
            return {name: own.copy() for name, own in self._values.items()}

    def snapshot(self, **gauges: int) -> Statistics:
        """`gauges` are the fields that the tiers, the queues and the pool keep themselves."""
        with self._lock:
            latency = {}
            for call, recent in self._seconds.items():
                times = sorted(recent)
                median, p99 = times[len(times) // 2], times[len(times) * 99 // 100]
                latency[call] = Latency(calls=self._calls[call], median=median, p99=p99)
        values = self.values()
        counts = {name: int(total(values, counter)) for name, counter in _FIELDS.items()} | gauges
        chunks = {tier: int(count) for tier, count in values["read_entries"].items() if count}
        return Statistics(**counts, chunks_read=chunks, latency=latency)
