"""The series that a store reports to Prometheus, in vLLM and outside it. See docs/metrics.md."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple, TypeAlias

# The value of each series, by its name and then by its label's value, or "" if it has no label.
# A histogram has the keys of `bucket_keys` instead. Plain dicts can cross any of vLLM's channels.
Values: TypeAlias = dict[str, dict[str, float]]

ALL_TIERS = "all"  # the tier of what is no one tier's doing
QUEUE = "queue"  # the tier of an entry that is read while it waits to be written
# The upper bounds of the histograms' buckets, in seconds.
BUCKETS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, math.inf),
)


class Series(NamedTuple):
    """One metric. Its `name` lacks the prefix, and a counter's `_total`."""

    name: str
    kind: Literal["counter", "gauge", "histogram"]
    label: str | None
    help: str


_ALL = [
    Series("hits", "counter", "tier", "Loads that restored tokens, by the farthest tier they read"),
    Series("misses", "counter", None, "Loads that restored nothing"),
    Series("failed_loads", "counter", None, "Loads that restored less than their look-up found"),
    Series("asked_tokens", "counter", None, "Tokens that loads asked for"),
    Series("restored_tokens", "counter", "tier", "Tokens that loads really restored"),
    Series("stored_tokens", "counter", None, "Tokens in the new entries that a tier has written"),
    Series("read_entries", "counter", "tier", "Entries that loads decoded"),
    Series("read_bytes", "counter", "tier", "Compressed bytes that loads decoded"),
    Series("written_bytes", "counter", "tier", "Bytes written, with copies between tiers"),
    Series("stored_bytes", "counter", None, "Compressed bytes of the new entries"),
    Series("stored_raw_bytes", "counter", None, "Uncompressed bytes of the new entries"),
    Series("compression_ratio", "gauge", None, "Raw over compressed bytes of the new entries"),
    Series("tier_up", "gauge", "tier", "1 if the tier answered its latest read or probe, else 0"),
    Series("used_bytes", "gauge", "tier", "Bytes that the tier holds, for all its users"),
    Series("budget_bytes", "gauge", "tier", "The most bytes that the tier may hold"),
    Series("host_bytes", "gauge", None, "Host memory for the memory tier, the queues and reads"),
    Series("pending_saves", "gauge", None, "Background saves that are not yet compressed"),
    Series("queued_jobs", "gauge", "tier", "Writes and other jobs in the tier's queue"),
    Series("queued_bytes", "gauge", "tier", "Bytes in the tier's queue"),
    Series("dropped_entries", "counter", "tier", "Entries that were to be written, and were not"),
    Series("evicted_entries", "counter", "tier", "Entries that this store removed to make room"),
    Series("damaged_entries", "counter", "tier", "Entries that were found damaged, and removed"),
    Series("unknown_entries", "counter", "tier", "Reads of entries that need a newer kvcodec"),
    Series("errors", "counter", "tier", "Calls to the tier that failed"),
    Series("exceptions", "counter", "call", "Calls of the store that raised an exception"),
    Series("lookup_seconds", "histogram", None, "The time of a look-up"),
    Series("load_seconds", "histogram", None, "The time to read and decode a prefix"),
    Series("save_seconds", "histogram", None, "The time to compress a prefix and queue its writes"),
]
SERIES = {series.name: series for series in _ALL}


class Metrics(NamedTuple):
    """A snapshot of one store object's series.

    Attributes:
        is_settled: whether no work in the background is still to change them.
    """

    values: Values
    is_settled: bool


class Bucket(NamedTuple):
    """The calls of a histogram that took up to `bound`, but longer than the bound before."""

    bound: float
    calls: int
    seconds: float  # of all of them together


def bucket_keys(bound: float) -> tuple[str, str]:
    """Returns the keys under which a histogram has one bucket's calls, and their seconds."""
    return f"calls to {bound}", f"seconds to {bound}"


_BUCKET_KEYS = {bound: bucket_keys(bound) for bound in BUCKETS}


def buckets(histogram: Mapping[str, float]) -> Iterator[Bucket]:
    for bound, (calls, seconds) in _BUCKET_KEYS.items():
        yield Bucket(bound, int(histogram.get(calls, 0)), histogram.get(seconds, 0.0))


def add_value(values: Values, name: str, key: str, amount: float) -> None:
    own = values.setdefault(name, {})
    own[key] = own.get(key, 0) + amount


def count_load(
    values: Values, asked: int, restored: Mapping[str, int], *, has_failed: bool
) -> None:
    """Adds one hit or miss. `restored` has the tokens that each tier gave, nearest tier first."""
    add_value(values, "asked_tokens", "", asked)
    add_value(values, "failed_loads", "", int(has_failed))
    for tier, tokens in restored.items():
        add_value(values, "restored_tokens", tier, tokens)
    if restored:
        add_value(values, "hits", [*restored][-1], 1)
    else:
        add_value(values, "misses", "", 1)


def total(values: Values, name: str) -> float:
    """Sums a counter or a gauge over its label."""
    return sum(values.get(name, {}).values())


def increase(now: Values, before: Values) -> Values:
    """Returns how far the counters and histograms have risen. A new label is given even at zero."""
    risen: Values = {}
    for name, by_label in now.items():
        earlier = before.get(name, {})
        if SERIES[name].kind != "gauge" and by_label != earlier:
            for key, value in by_label.items():
                if value > earlier.get(key, -1):
                    add_value(risen, name, key, value - earlier.get(key, 0))
    return risen


def ratio_of(values: Values) -> Values:
    """Returns the series `compression_ratio`, which has no value until something is stored."""
    if stored := total(values, "stored_bytes"):
        return {"compression_ratio": {"": total(values, "stored_raw_bytes") / stored}}
    return {}
