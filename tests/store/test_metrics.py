"""A store's series, as a Prometheus scrape gives them."""

import importlib
import os
import re
import sys
import threading

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics import exposition, parser
from support import servers
from support.caches import ROOT
from support.groups import grouped
from support.servers import wait_until
from support.stores import IDS, SPAN, chunk_bytes, files, flip, head, opened, pages

from kvcodec import KVCache, KVCodecError
from kvcodec.integrations.prometheus import StoreCollector
from kvcodec.store import monitor
from kvcodec.store.series import SERIES
from kvcodec.store.tiers.disk import DiskTier


class Watched:
    """Scrapes a store in OpenMetrics' format, whose parser is the strict one."""

    def __init__(self, store, **labels):
        self.collector, self.registry = StoreCollector(store, labels), CollectorRegistry()
        self.registry.register(self.collector)

    def __call__(self, name, by="tier"):
        """Returns the values of a series that are not zero, by a label."""
        return {key: value for key, value in self.all(name, by).items() if value}

    def all(self, name, by="tier"):
        text = exposition.generate_latest(self.registry).decode()
        samples = [s for each in parser.text_string_to_metric_families(text) for s in each.samples]
        return {s.labels.get(by): s.value for s in samples if s.name == f"kvcodec_{name}"}


def size_of(paths):
    return sum(path.stat().st_size for path in paths)


def test_a_hit_counts_for_the_tiers_that_gave_its_tokens(tmp_path, small):
    far, memory = tmp_path.as_uri(), "memory://"
    with opened(far) as first:
        first.put(IDS, small)
    with opened([memory, far]) as store:
        series, (pool, slots) = Watched(store), pages("cpu")
        assert store.get(IDS, end=96).tokens == 96
        assert store.locate(IDS).by_tier(40, 250) == {memory: 56, far: 154}
        assert store.get_into(IDS, *map(list, pool), slots=slots, start=40, end=250) == 210
        assert store.get(IDS).tokens == 256 and store.get(IDS, salt="other") is None

        assert series("hits_total") == {far: 2, memory: 1}
        assert series("restored_tokens_total") == {far: 96 + 154, memory: 56 + 256}
        assert series("misses_total") == {None: 1} and not series("failed_loads_total")
        assert series("asked_tokens_total") == {None: 96 + 210 + 256 + 256}
        assert series("read_entries_total") == store.stats().chunks_read == {far: 8, memory: 10}
        size = size_of(files(tmp_path))
        assert series("read_bytes_total")[far] == series("written_bytes_total")[memory] == size
        assert series("load_seconds_count") == {None: 4}


@pytest.mark.parametrize("model", [{"wrapped": True}, {"states": True}, {"windows": (12,) * 3}])
def test_tokens_are_counted_whole_with_windows_states_and_tails(tmp_path, model):
    ids = IDS[:107]
    with opened(tmp_path, lossless=True) as store:
        store.put(ids, grouped(ids, **model), tail=True)
        store.flush()
        assert store.locate(ids).by_tier(0, 107) == {tmp_path.as_uri(): 107}
        store.get(ids)
        assert Watched(store)("restored_tokens_total") == {tmp_path.as_uri(): 107}


def test_tokens_are_counted_whole_with_an_undeclared_window(small):
    keys = [small.keys[0][:, 90:107], small.keys[1][:, :107]]
    with opened("memory://", lossless=True) as store:
        store.put(IDS[:107], KVCache(keys, start=[90, 0]))
        assert store.locate(IDS).tokens == 107 and store.get(IDS)
        assert Watched(store)("restored_tokens_total") == {"memory://": 107}


def test_a_load_counts_only_what_it_gave(tmp_path, small):
    with opened(tmp_path) as store:
        series = Watched(store)
        store.put(IDS, small)
        store.flush()
        flip(files(tmp_path)[2])
        assert (store.lookup(IDS), store.get(IDS).tokens) == (256, 64)
        assert series("restored_tokens_total") == {tmp_path.as_uri(): 64}
        assert series("damaged_entries_total") == {tmp_path.as_uri(): 1}
        assert store.get(IDS).tokens == 64  # Its look-up now finds no more.
        assert series("failed_loads_total") == {None: 1}
        with pytest.raises(KVCodecError):
            store.put_async(IDS, head(small, 40), salt="short").wait()
        assert series("exceptions_total", by="call") == {"put": 1}


def test_bytes_are_held_against_each_budget(tmp_path, small):
    budget, far = 3 * chunk_bytes(small), tmp_path.as_uri()
    with opened([f"memory://?max_bytes={budget}", f"{far}?max_bytes=10MB"]) as store:
        series = Watched(store)
        assert not series.all("compression_ratio")
        for salt in range(2):
            store.put(IDS[:96], head(small, 96), salt=salt)
        wait_until(lambda: store.metrics().is_settled)
        size, used = size_of(files(tmp_path)), series("used_bytes")
        assert series("budget_bytes") == {"memory://": budget, far: 10_000_000}
        assert 0.8 * budget < used["memory://"] <= budget and size <= used[far] < 1.2 * size
        assert series("evicted_entries_total") == {"memory://": 3}
        assert series("stored_bytes_total") == {None: size}
        assert series("compression_ratio") == {None: 2 * head(small, 96).nbytes / size}
    assert series("stored_tokens_total") == {None: 192} and not series.all("tier_up")


def test_a_scrape_waits_for_no_tier_and_shows_its_queue(tmp_path, small, monkeypatch):
    go, write, usage = threading.Event(), DiskTier.write, DiskTier.usage
    monkeypatch.setattr(DiskTier, "write", lambda *given: go.wait(30) and write(*given))
    monkeypatch.setattr(DiskTier, "usage", lambda tier: go.wait(30) and usage(tier))
    with opened(tmp_path, queue_bytes=int(3.3 * chunk_bytes(small)), timeout=0.05) as store:
        series = Watched(store)
        assert store.put(IDS, small) == 96
        assert series("queued_jobs") == {tmp_path.as_uri(): 3} and series("queued_bytes")
        assert series("dropped_entries_total") == {"all": 1} and not series.all("used_bytes")
        assert not store.metrics().is_settled
        go.set()
        wait_until(lambda: store.metrics().is_settled)
        assert not series("queued_jobs") and series("used_bytes")


@pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
def test_a_dead_server_is_plain_to_see_even_without_calls(tmp_path, small, monkeypatch, caplog):
    monkeypatch.setattr(monitor, "_PROBE_SECONDS", 0)
    caplog.set_level("INFO", "kvcodec")
    with (
        servers.Server(tmp_path, requirepass="open-sesame") as server,
        opened(["memory://", server.url.replace("//", "//:open-sesame@")]) as store,
    ):
        series = Watched(store)
        wait_until(lambda: series("tier_up") == {"memory://": 1, server.url: 1})
        server.kill()
        wait_until(lambda: series.all("tier_up") == {"memory://": 1, server.url: 0})
        assert not series("errors_total")  # A probe is no call of the user's.
        store.put(IDS, small)
        store.flush()
        assert series("errors_total").keys() == {server.url}
        assert series("dropped_entries_total") == {server.url: 8}
        server.start()
        wait_until(lambda: series.all("tier_up")[server.url])
        assert b"sesame" not in generate_latest(series.registry)
    assert caplog.text.count("answers again") == 1


def test_histograms_have_every_call_of_every_thread(monkeypatch):
    def look_up():
        for _ in range(400):
            store.lookup(IDS[:SPAN])

    with opened("memory://") as store:
        series, threads = Watched(store), [threading.Thread(target=look_up) for _ in range(4)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            series("lookup_seconds_count")
        assert series("lookup_seconds_count") == {None: 1600}
        times = iter([0.0, 0.25, 0.0, 0.3, 0.0, 99.0])
        monkeypatch.setattr("kvcodec.store.statistics.perf_counter", lambda: next(times))
        for _ in range(3):
            store.get(IDS)
        below = series("load_seconds_bucket", by="le")
        assert (below.get("0.1"), below["0.25"], below["30.0"], below["+Inf"]) == (None, 1, 2, 3)
        assert series("load_seconds_sum") == {None: 99.55}


def test_one_collector_has_several_stores(tmp_path):
    odd = tmp_path / os.fsdecode(b'a "\xff"\n')
    with opened("memory://") as one, opened(odd) as other:
        series = Watched(one, model="one")
        series.collector.add(other, {"model": "other"})
        other.get(IDS)
        assert series.all("misses_total", by="model") == {"one": 0, "other": 1}
        assert f'file://{tmp_path}/a "\\udcff"\n' in series.all("errors_total")
        for store, labels, message in [
            (other, {"model": "one"}, "another store has these labels"),
            (other, {"tier": "x"}, "of their own"),
            (other, {"a b": "x"}, "no name for a label"),
            (other, {"rank": 0}, "must be text"),
            ("memory://", None, "takes a store"),
        ]:
            with pytest.raises(KVCodecError, match=message):
                series.collector.add(store, labels)
        series.collector.remove(one)
        assert series.all("misses_total", by="model") == {"other": 1}


def test_the_collector_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, StoreCollector.__module__)
    with pytest.raises(ImportError, match="install the `prometheus` extra"):
        importlib.import_module(StoreCollector.__module__)


def test_the_manual_lists_every_series():
    rows = re.findall(
        r"^\| `(\w+)` \| (counter|gauge|histogram) \| `?(\w*)",
        (ROOT / "docs/metrics.md").read_text(),
        re.M,
    )
    assert rows == [
        (name + "_total" * (kind == "counter"), kind, label or "")
        for name, kind, label, _ in SERIES.values()
    ]
