"""Reports stores' series through `prometheus_client`. docs/metrics.md lists them."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from kvcodec.errors import KVCodecError, brief
from kvcodec.store import ChunkStore
from kvcodec.store.series import SERIES, Series, Values, buckets

try:
    from prometheus_client import Metric
    from prometheus_client.registry import Collector
    from prometheus_client.utils import floatToGoString
except ImportError as error:
    raise ImportError("prometheus_client is missing; install the `prometheus` extra") from error

_PREFIX = "kvcodec_"
_LABEL_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]*")
_TAKEN_LABELS = {"le", *(series.label for series in SERIES.values())}
_Labels = frozenset[tuple[str, str]]


class StoreCollector(Collector):
    """A collector of one or more stores. A scrape waits for none of their tiers.

        collector = StoreCollector(store, labels={"model": "small"})
        collector.add(other_store, labels={"model": "large"})
        prometheus_client.REGISTRY.register(collector)

    A registry takes each series' name once, so its stores share one collector.
    """

    def __init__(self, store: ChunkStore[Any], labels: Mapping[str, str] | None = None) -> None:
        self._stores: dict[_Labels, ChunkStore[Any]] = {}
        self.add(store, labels)

    def add(self, store: ChunkStore[Any], labels: Mapping[str, str] | None = None) -> None:
        """Reports a further store, whose `labels` must differ from those of the others."""
        if not isinstance(store, ChunkStore):
            raise KVCodecError(
                f"a collector takes a store, such as a CachedModel's .store, not {brief(store)}"
            )
        if (own := _checked(labels)) in self._stores:
            raise KVCodecError("another store has these labels; give each store its own")
        self._stores[own] = store
        store.metrics()  # This starts the probes, so that the first scrape has the tiers' gauges.

    def remove(self, store: ChunkStore[Any]) -> None:
        """Stops reporting a store. Until then, a closed one keeps its counters."""
        for labels, each in list(self._stores.items()):
            if each is store:
                del self._stores[labels]

    def describe(self) -> Iterator[Metric]:
        return map(_family, SERIES.values())

    def collect(self) -> Iterator[Metric]:
        stores = list(self._stores.items())
        snapshots = [(dict(labels), store.metrics().values) for labels, store in stores]
        for series in SERIES.values():
            family = _family(series)
            for labels, values in snapshots:
                if series.name in values:
                    _add_samples(family, series, labels, values)
            yield family


def _family(series: Series) -> Metric:
    return Metric(_PREFIX + series.name, series.help, series.kind)


def _add_samples(family: Metric, series: Series, labels: dict[str, str], values: Values) -> None:
    by_label = values[series.name]
    if series.kind == "histogram":
        bounds, calls, seconds = zip(*buckets(by_label), strict=True)
        for bound, count in zip(bounds, accumulate(calls), strict=True):
            family.add_sample(
                f"{family.name}_bucket", labels | {"le": floatToGoString(bound)}, count
            )
        family.add_sample(f"{family.name}_count", labels, sum(calls))
        family.add_sample(f"{family.name}_sum", labels, sum(seconds))
        return
    name = f"{family.name}_total" if series.kind == "counter" else family.name
    for key, value in by_label.items():
        family.add_sample(name, labels | {series.label: key} if series.label else labels, value)


def _checked(labels: Mapping[str, str] | None) -> _Labels:
    if not isinstance(labels, Mapping | None):
        raise KVCodecError(f"labels must be a dict of names and texts, not {brief(labels)}")
    for name, value in (labels or {}).items():
        if not isinstance(name, str) or not _LABEL_NAME.fullmatch(name):
            raise KVCodecError(f"{brief(name)} is no name for a label; use letters, digits and _")
        if name in _TAKEN_LABELS:
            raise KVCodecError(f"the series have a label {brief(name)} of their own; rename yours")
        if not isinstance(value, str):
            raise KVCodecError(f"the label {name} must be text, not {brief(value)}")
    # To Prometheus, an empty label is one that is not there.
    return frozenset((name, value) for name, value in (labels or {}).items() if value)
