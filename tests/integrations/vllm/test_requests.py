"""The connector's scheduler and workers, in a stand-in for vLLM. tests/engines has the real one."""

import shutil

import xxhash
from support.vllm import adapter, image, request
from support.vllm_engine import TO

from kvcodec.integrations.vllm.messages import Answer, Loaded, Report


def chunk_files(directory):
    return {path for path in directory.rglob("*") if path.stat().st_size > 40_000}


def test_after_a_restart_each_rank_loads_its_own_shard_beyond_what_vllm_holds(start):
    start(ranks=2).compute(request())
    engine, again = start(ranks=2), request("b")
    assert engine.scheduler.match(again, 0) is None
    assert engine.match(again) == 96
    assert engine.match(again, held=48) == 48
    assert engine.load(again, 48) == [Loaded("b", [], start_over=False)] * 2
    assert engine.restored(0) == engine.restored(1) == [3, 4, 5]


def test_a_hit_needs_every_rank(start, tmp_path):
    start(ranks=2).compute(request(length=64))
    shutil.copytree(tmp_path / "rank1", tmp_path / "shorter")
    start(ranks=2).compute(request())
    shutil.rmtree(tmp_path / "rank1")
    (tmp_path / "shorter").rename(tmp_path / "rank1")
    assert start(ranks=2).match(request()) == 64


def test_ranks_do_not_take_each_others_chunks(start, tmp_path):
    start(ranks=2).compute(request())
    shutil.rmtree(tmp_path / "rank1")
    shutil.copytree(tmp_path / "rank0", tmp_path / "rank1")
    assert start(ranks=2).match(request()) == 0


def test_another_model_misses(start):
    start().compute(request())
    assert start(namespace="another").match(request()) == 0


def test_a_hit_waits_for_the_last_rank_and_is_never_negative(start):
    scheduler = start(ranks=2).scheduler
    assert scheduler.match(request(), 64) is None
    [lookup] = scheduler.take_jobs({}, None).lookups
    scheduler.receive(Report([Answer(lookup.ticket, 96)]))
    assert scheduler.match(request(), 64) is None
    scheduler.receive(Report([Answer(lookup.ticket, 32)]))
    assert scheduler.match(request(), 64) == 0


def test_a_damaged_chunk_is_reported_recomputed_and_stored_again(start, tmp_path):
    engine = start()
    engine.compute(request(length=32))
    first = chunk_files(tmp_path)
    engine.compute(request(length=64))
    [second] = chunk_files(tmp_path) - first
    engine.compute(request())
    second.write_bytes(second.read_bytes()[:-100] + bytes(100))

    again = request("b")
    assert engine.load(again, engine.match(again)) == [Loaded("b", TO[2:6], start_over=False)]
    assert engine.restored() == [0, 1]
    assert engine.scheduler.match(again, 0) == 0  # or the request would try for ever
    again.num_computed_tokens = 32
    engine.step({"b": 68})
    engine.settle()
    again.num_preemptions = 1
    assert engine.match(again) == 96


def test_chunks_of_a_later_format_are_recomputed_and_kept(start, tmp_path):
    start().compute(request())
    for path in chunk_files(tmp_path):
        data = bytearray(path.read_bytes())
        data[data.index(b"\x89KVC") + 4] = 99
        data[8:16] = xxhash.xxh3_64_intdigest(data[16:]).to_bytes(8, "little")
        path.write_bytes(data)
    later = {path: path.read_bytes() for path in chunk_files(tmp_path)}
    engine, again = start(), request("b")
    assert engine.load(again, engine.match(again)) == [Loaded("b", TO[:6], start_over=False)]
    assert not engine.restored()
    assert engine.step({"b": 100}).saves
    engine.settle()
    assert len(later) == 3 and all(path.read_bytes() == data for path, data in later.items())


def test_a_store_that_raises_fails_no_request(start, monkeypatch, caplog):
    engine = start()
    engine.compute(request())
    again = request("b")
    assert engine.match(again, held=16) == 80
    for method in ("locate", "get_into", "put_async"):
        monkeypatch.setattr(engine.workers[0].store, method, lambda *_, **__: 1 / 0)
    assert engine.load(again, 80) == [Loaded("b", TO[1:6], start_over=False)]
    assert engine.match(request("c")) == 0
    engine.compute(request("c"))
    assert caplog.text.count("ZeroDivisionError") == 3


def test_a_worker_in_the_schedulers_process_answers_without_a_step(start):
    engine, again = start(local=True), request("b")
    engine.compute(request())
    engine.scheduler.match(again, 0)
    engine.workers[0].wait_for_lookups(30)
    assert engine.scheduler.match(again, 0) == 96
    assert not engine.step().lookups and not engine.pool.held()


def test_nothing_waits_for_a_look_up_that_cannot_help(start):
    engine = start()
    assert engine.scheduler.match(request("short", 31), 0) == 0
    assert engine.scheduler.match(request("held"), 96) == 0
    assert engine.scheduler.match(request("all but a block", 96), 80) == 0
    assert not engine.step().lookups


def test_the_answer_for_an_aborted_request_is_not_given_to_its_namesake(start):
    engine = start()
    engine.compute(request())
    engine.scheduler.match(request("b"), 0)
    engine.scheduler.finished("b")
    assert engine.match(request("b", cache_salt="other")) == 0


def test_a_late_answer_to_an_earlier_look_up_is_ignored(start):
    scheduler = start().scheduler
    scheduler.match(request(), 0)
    scheduler.finished("a")
    scheduler.match(request(), 0)
    earlier, later = scheduler.take_jobs({}, None).lookups
    scheduler.receive(Report([Answer(earlier.ticket, 96)]))
    assert scheduler.match(request(), 0) is None
    scheduler.receive(Report([Answer(later.ticket, 32)]))
    assert scheduler.match(request(), 0) == 32


def test_roles(start):
    start(role="kv_consumer").compute(request())
    assert start().match(request()) == 0
    start(role="kv_producer").compute(request())
    assert start(role="kv_producer").match(request()) == 0
    assert start(role="kv_consumer").match(request()) == 96


def test_tenants_images_and_adapters_are_in_the_key(start, tmp_path):
    engine, one = start(), adapter(tmp_path / "one", b"1")
    for inputs in ({"cache_salt": "x"}, {"mm_features": image("cat")}, {"lora_request": one}):
        engine.compute(request(**inputs))
    cases = [
        ({"cache_salt": "x"}, 96),
        ({"cache_salt": "y"}, 0),
        ({"mm_features": image("cat")}, 96),
        ({"mm_features": image("dog")}, 32),
        ({"mm_features": image("cat", offset=41)}, 32),
        ({}, 32),
        ({"lora_request": adapter(tmp_path / "copy", b"1", 2)}, 96),
        ({"lora_request": adapter(tmp_path / "two", b"2", 3)}, 0),
    ]
    hits = [engine.match(request(str(i), **inputs)) for i, (inputs, _) in enumerate(cases)]
    assert hits == [hit for _, hit in cases]
    assert start().match(request(lora_request=adapter(tmp_path / "one", b"retrained"))) == 0
