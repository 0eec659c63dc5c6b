"""What one store object has done since it was opened."""

import contextlib
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

_RECENT_CALLS = 1024


@dataclass(frozen=True)
class Latency:
    """In seconds, over the last 1,024 calls."""

    calls: int  # all of them
    median: float
    p99: float


@dataclass(frozen=True)
class Statistics:
    hits: int = 0  # loads that restored something
    misses: int = 0  # those that did not
    tokens_asked: int = 0
    tokens_restored: int = 0
    tokens_stored: int = 0
    bytes_read: int = 0
    bytes_stored: int = 0
    raw_bytes_stored: int = 0
    missing: int = 0  # loads that ended at a chunk that no tier gave
    damaged: int = 0  # entries that were found so, and removed
    evicted: int = 0
    dropped: int = 0  # saves that the queue or a tier did not take
    errors: int = 0  # calls to a tier that failed
    queued_bytes: int = 0
    chunks_read: dict[str, int] = field(default_factory=dict)  # by tier
    latency: dict[str, Latency] = field(default_factory=dict)  # of lookup, get and put
    unknown: int = 0  # reads of entries that need a newer kvcodec, and were left alone

    @property
    def hit_rate(self) -> float:
        """The share of the tokens asked for that were restored."""
        return self.tokens_restored / self.tokens_asked if self.tokens_asked else 0.0

    @property
    def ratio(self) -> float | None:
        return self.raw_bytes_stored / self.bytes_stored if self.bytes_stored else None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"hit_rate": self.hit_rate, "ratio": self.ratio}


class Counters:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()
        self._chunks: Counter[str] = Counter()
        self._calls: Counter[str] = Counter()
        self._seconds: dict[str, deque[float]] = {}

    def add(self, **counts: int) -> None:
        with self._lock:
            self._counts.update(counts)

    def read(self, tiers: Sequence[str], size: int) -> None:
        with self._lock:
            self._chunks.update(tiers)
            self._counts["bytes_read"] += size

    @contextlib.contextmanager
    def timing(self, call: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        with self._lock:
            self._calls[call] += 1
            self._seconds.setdefault(call, deque(maxlen=_RECENT_CALLS)).append(seconds)

    def snapshot(self, **gauges: int) -> Statistics:
        with self._lock:
            latency = {}
            for call, recent in self._seconds.items():
                times = sorted(recent)
                middle, high = times[len(times) // 2], times[len(times) * 99 // 100]
                latency[call] = Latency(self._calls[call], middle, high)
            counts = dict(self._counts) | gauges
            return Statistics(**counts, chunks_read=dict(self._chunks), latency=latency)
