"""The connector's series, log lines, explanations and labels, in a stand-in for vLLM."""

import logging
import shutil
import threading
from types import SimpleNamespace as Fields

import pytest
from support.stores import files, flip
from support.vllm import engine_config, request, settings
from support.vllm_engine import FROM, TO

from kvcodec.integrations.vllm import tallies
from kvcodec.integrations.vllm.identity import Prompts, name_of
from kvcodec.integrations.vllm.inquiries import Inquiries
from kvcodec.integrations.vllm.logs import log_through_vllm
from kvcodec.integrations.vllm.tallies import Update, combined, log_fields, summed
from kvcodec.store import PrefixStore
from kvcodec.store.entry import label_in
from kvcodec.store.keys import label, tenant_hash
from kvcodec.store.labels import salt_tag
from kvcodec.store.series import total
from kvcodec.store.tiers.disk import DiskTier

ASKING = {"kv_transfer_params": {"kvcodec_explain": True}}


def settled(engine):
    """Steps as an idle vLLM does, and returns the increases and the gauges that it is given."""
    tally, updates = engine.scheduler.tally, []

    def is_done():
        updates.extend(filter(None, [tally.take_update()]))
        return None if engine.scheduler.has_work() or tally.is_settling() else True

    engine.until(is_done)
    gauges = [each.gauges for each in updates if each.gauges]
    return summed(*(each.counts for each in updates)), combined(gauges[-1].values())


def explained(engine, asking, held=0, *, loads=True):
    """Takes a request up to its first step, and returns the explanation in its response."""
    if (tokens := engine.match(asking, held)) and loads:
        engine.load(asking, tokens)
    else:
        engine.scheduler.allocated(asking.request_id, engine.blocks(TO), 0)
    engine.step()
    engine.scheduler.finished(asking.request_id)
    reply = engine.scheduler.inquiries.take_reply(asking)
    return reply and reply["kvcodec_explanation"]


@pytest.mark.parametrize("ranks", [1, 2])
def test_tokens_count_once_and_as_far_as_every_rank_loaded_them(start, tmp_path, ranks):
    engine = start(ranks=ranks, local=ranks == 1)
    engine.compute(request())
    counts, gauges = settled(engine)
    size = sum(path.stat().st_size for path in tmp_path.rglob("*.kvs"))
    wanted = {"misses": 1, "hits": 0, "asked_tokens": 96, "stored_tokens": 96, "stored_bytes": size}
    assert {name: total(counts, name) for name in wanted} == wanted
    assert total(gauges, "tier_up") == ranks and total(gauges, "used_bytes") >= size

    flip(files(tmp_path / f"rank{ranks - 1}")[2])
    again = request("b", **ASKING)
    assert engine.match(again, held=16) == 80
    assert sum(engine.scheduler.hit_by_tier("b", 80).values()) == 80
    reply = explained(engine, again, held=16)
    assert (reply["reason"], reply["vllm_tokens"], reply["restored_tokens"]) == ("damaged", 16, 48)
    counts, _ = settled(engine)
    wanted = {"hits": 1, "misses": 0, "failed_loads": 1, "asked_tokens": 80, "restored_tokens": 48}
    assert {name: total(counts, name) for name in wanted} == wanted
    assert total(counts, "damaged_entries") == 1


def test_a_shared_tier_is_not_added_up_but_each_workers_memory_is():
    def worker(used, is_up):
        return {
            "used_bytes": {"memory://": 10, "redis://host": used},
            "tier_up": {"redis://host": is_up},
            "errors": {"file:///a": 2, "file:///b": 1},
            "stored_bytes": {"": 10},
            "stored_raw_bytes": {"": used},
        }

    both = combined([worker(30, is_up=1), worker(50, is_up=0)])
    counts = {name: both.pop(name) for name in ("errors", "stored_bytes", "stored_raw_bytes")}
    assert log_fields(Update(counts, {"connector": both})) == {
        "stored_bytes": 20,
        "stored_raw_bytes": 80,
        "compression_ratio": 4,
        "tier_up[redis]": 0,
        "used_bytes[memory]": 20,
        "used_bytes[redis]": 50,
        "errors[file:///a]": 4,
        "errors[file:///b]": 2,
    }


def test_an_idle_engine_steps_until_late_writes_are_counted_but_not_for_ever(start, monkeypatch):
    go, write = threading.Event(), DiskTier.write
    monkeypatch.setattr(DiskTier, "write", lambda *given: go.wait(30) and write(*given))
    engine = start()
    settled(engine)
    engine.match(request())
    engine.step({"a": 100})
    engine.until(lambda: None if engine.holds else True)
    for _ in range(20):
        engine.step()
        engine.scheduler.tally.take_update()
    assert engine.scheduler.tally.is_settling()
    with monkeypatch.context() as patch:
        patch.setattr(tallies, "_SETTLING_SECONDS", 0)
        engine.scheduler.tally.note_step(is_busy=True)
        assert not engine.scheduler.tally.is_settling()
    engine.scheduler.tally.note_step(is_busy=True)
    go.set()
    counts, gauges = settled(engine)
    assert total(counts, "stored_tokens") == 96 and not total(gauges, "queued_bytes")


def test_chunks_for_which_no_block_could_be_held_count_as_dropped(start):
    engine = start()
    engine.pool.num_gpu_blocks = 4  # One chunk may be held.
    engine.compute(request(), FROM)
    counts, _ = settled(engine)
    assert (total(counts, "stored_tokens"), counts["dropped_entries"]["all"]) == (32, 2)


def test_a_request_is_told_why_it_missed_as_of_its_look_up(start, tmp_path):
    def gist(asking, **more):
        reply = explained(engine, asking, **more)
        return reply["reason"], reply["tokens"], reply["restored_tokens"]

    engine, first = start(ranks=2), request(**ASKING)
    engine.match(first)
    engine.scheduler.allocated("a", engine.blocks(FROM), 0)
    engine.step({"a": 100})
    engine.settle()
    first.num_preemptions = 1  # It now hits what it has saved itself.
    assert gist(first) == ("never stored", 0, 0)
    assert gist(request(**ASKING)) == ("hit", 96, 96)
    assert gist(request(**ASKING), loads=False) == ("bypassed", 96, 0)
    assert gist(request(length=20, **ASKING)) == ("too short", 0, 0)
    assert "own cache has 96" in explained(engine, request(**ASKING), held=96)["detail"]
    assert "streamed" in explained(engine, request(resumable=True, **ASKING))["detail"]
    assert "kv_producer" in explained(start(role="kv_producer"), request(**ASKING))["detail"]
    shutil.rmtree(tmp_path / "rank1/entries")
    assert gist(request(**ASKING)) == ("evicted", 0, 0)
    for params in (None, "kvcodec_explain", {"kvcodec_explain": "false"}):
        assert explained(engine, request(kv_transfer_params=params)) is None


def test_a_slow_explanation_holds_up_no_other_request(start, monkeypatch):
    go, explain = threading.Event(), PrefixStore.explain
    monkeypatch.setattr(PrefixStore, "explain", lambda *a, **k: go.wait(30) and explain(*a, **k))
    engine, slow = start(local=True), request(**ASKING)
    assert engine.scheduler.match(slow, 0) is None
    assert engine.match(request("b")) == 0 and engine.scheduler.match(slow, 0) is None
    go.set()
    assert explained(engine, slow)["reason"] == "never stored"


def test_connectors_reply_under_different_keys_and_only_if_allowed():
    asking, replies = request(length=5, **ASKING), []
    for allowed in (True, False, True):
        inquiries = Inquiries(
            settings(engine_config(explain=allowed)), Prompts(media_are_hashed=True)
        )
        inquiries.note_skipped(asking, held=0)
        replies += inquiries.take_reply(asking) or [None]
    assert replies == ["kvcodec_explanation", None, "kvcodec_explanation_2"]


@pytest.mark.parametrize("cache_salt", ["tenant 7", None])
def test_entries_are_labelled_with_model_and_tenant_under_the_same_keys(
    start, tmp_path, cache_salt
):
    asking = request(cache_salt=cache_salt)
    start().compute(asking)
    for path in files(tmp_path / "rank0"):
        found = label_in(key := bytes.fromhex(path.stem), path.read_bytes())
        assert (found.model.name, found.salt_tag) == (
            "org/model",
            salt_tag(key, tenant_hash(cache_salt)),
        )
    salt = Prompts(media_are_hashed=True).of(asking).salt
    assert label("salt", salt) == label("salt", f'["", "", "{cache_salt or ""}"]')


def test_the_models_name_is_the_users_even_offline():
    snapshot = f"/cache/hub/models--org--model-7b/snapshots/{'ab' * 20}"
    names = [name_of(Fields(served_model_name=given)) for given in (snapshot, "/models/a--b")]
    assert names == ["org/model-7b", "/models/a--b"]


def test_log_lines_go_through_vllms_logger_once_and_at_its_level(monkeypatch, caplog):
    theirs, ours, lines = logging.getLogger("vllm"), logging.getLogger("kvcodec"), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append((record.levelname, record.getMessage()))
    for logger, handlers in ((theirs, [handler]), (ours, [])):
        monkeypatch.setattr(logger, "handlers", handlers)
        monkeypatch.setattr(logger, "propagate", logger is ours)
    caplog.set_level("INFO", "vllm")
    caplog.set_level("NOTSET", "kvcodec")  # Both levels are put back afterwards.
    log_through_vllm()
    log_through_vllm()
    for level in (logging.DEBUG, logging.INFO, logging.WARNING):
        logging.getLogger("kvcodec.store").log(level, "%s is down", "100%")
    assert lines == [("INFO", "kvcodec: 100% is down"), ("WARNING", "kvcodec: 100% is down")]
    assert not caplog.records
