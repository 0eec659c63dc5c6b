"""What a store reports: its log, and the counts of what it has done since it was opened."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

log = logging.getLogger("kvcodec.store")  # The name is public, so all modules share this logger.
_RECENT_CALLS = 1024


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
    """The running totals behind `Statistics`, which any thread may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._chunks: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._seconds: dict[str, deque[float]] = {}

    def add(self, read_from: Sequence[str] = (), /, **counts: int) -> None:
        """Adds to the named fields, and counts one chunk for each tier's name in `read_from`."""
        with self._lock:
            self._counts.update(counts)
            self._chunks.update(read_from)

    def add_call(self, call: str, seconds: float) -> None:
        with self._lock:
            self._calls[call] += 1
            self._seconds.setdefault(call, deque(maxlen=_RECENT_CALLS)).append(seconds)

    def snapshot(self, **gauges: int) -> Statistics:
        """`gauges` are the fields that the tiers, the queues and the pool keep themselves."""
        with self._lock:
            latency = {}
            for call, recent in self._seconds.items():
                times = sorted(recent)
                median, p99 = times[len(times) // 2], times[len(times) * 99 // 100]
                latency[call] = Latency(calls=self._calls[call], median=median, p99=p99)
            counts = dict(self._counts) | gauges
            return Statistics(**counts, chunks_read=dict(self._chunks), latency=latency)
