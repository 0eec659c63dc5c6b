"""Gives an engine's series to vLLM's periodic log line and to its /metrics."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prometheus_client import Counter, Gauge, Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvcodec.integrations.vllm.tallies import Update, combined, log_fields, summed
from kvcodec.store.series import BUCKETS, QUEUE, SERIES, Values, buckets
from kvcodec.store.tiers.memory import MemoryTier

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_PREFIX = "vllm:kvcodec_"  # vLLM lists only names that begin with "vllm:", and frees only those.


def hit_source(tier: str) -> CacheHitSource:
    """Returns vLLM's name for a kind of tier. It has none for servers and object stores."""
    if tier in (MemoryTier.name, QUEUE):
        return CacheHitSource.HOST
    is_directory = tier.startswith("file://")
    return CacheHitSource.DISK if is_directory else CacheHitSource.EXTERNAL_UNSPECIFIED


@dataclass
class ConnectorStats(KVConnectorStats):  # type: ignore[misc]
    """Holds an `Update`'s fields, or nothing. vLLM's loggers share `data`, so it never changes."""

    data: dict[str, Any]

    @property
    def _update(self) -> Update:
        return Update(**self.data) if self.data else Update({}, {})

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "ConnectorStats") -> "ConnectorStats":
        own, later = self._update, other._update
        both = Update(summed(own.counts, later.counts), own.gauges | later.gauges)
        return ConnectorStats(both._asdict())

    def reduce(self) -> dict[str, int | float]:
        return log_fields(self._update)

    def is_empty(self) -> bool:
        return not self.data


class ConnectorMetrics(KVConnectorPromMetrics):  # type: ignore[misc]
    """Registers the series with vLLM's own classes of metrics, which may be Ray's."""

    def __init__(
        self,
        vllm_config: "VllmConfig",
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        kinds: dict[str, tuple[type, dict[str, object]]] = {
            "counter": (metric_types[Counter], {}),
            "gauge": (metric_types[Gauge], {"multiprocess_mode": "mostrecent"}),
            "histogram": (metric_types[Histogram], {"buckets": list(BUCKETS[:-1])}),
        }
        self._metrics = {}
        for name, series in SERIES.items():
            make, options = kinds[series.kind]
            labels = [*labelnames, series.label] if series.label else labelnames
            self._metrics[name] = make(
                name=_PREFIX + name, documentation=series.help, labelnames=labels, **options
            )
        self._gauges: dict[int, dict[str, Values]] = defaultdict(dict)  # by engine and connector

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        update, engine = Update(**transfer_stats_data), self.per_engine_labelvalues[engine_idx]

        def child(name: str, key: str = "") -> Any:
            return self._metrics[name].labels(*engine, *([key] if key else []))

        for name, by_label in update.counts.items():
            if SERIES[name].kind == "histogram":
                # A bucket's mean lies in that bucket, so the counts and the sum come out right.
                for bound, calls, seconds in buckets(by_label):
                    for _ in range(calls):
                        child(name).observe(min(seconds / calls, bound))
            else:
                for key, count in by_label.items():
                    child(name, key).inc(count)
        if update.gauges:
            self._gauges[engine_idx] |= update.gauges
            for name, by_label in combined(self._gauges[engine_idx].values()).items():
                for key, value in by_label.items():
                    child(name, key).set(value)
