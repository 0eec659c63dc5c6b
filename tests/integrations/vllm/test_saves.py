"""What the connector saves in each step, and how it keeps the pages for that."""

import pickle
import threading

import pytest
from support.vllm import BlockPool, adapter, request, settings
from support.vllm_engine import FROM, TO

from kvcodec.integrations.vllm import worker as worker_module
from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompts
from kvcodec.integrations.vllm.messages import Answer, Report
from kvcodec.integrations.vllm.scheduling import Scheduler
from kvcodec.integrations.vllm.steps import StepWatch
from kvcodec.store.tiers.disk import DiskTier


@pytest.fixture
def stall(start, monkeypatch):
    """Returns a function that makes one rank's tier hang, and gives the events that control it."""
    entered, resume, holds = threading.Event(), threading.Event(), DiskTier.holds

    def stall(rank=0):
        def hang(tier, keys):
            if tier.name.endswith(f"rank{rank}"):
                entered.set()
                assert resume.wait(60)
            return holds(tier, keys)

        monkeypatch.setattr(DiskTier, "holds", hang)
        return entered, resume

    yield stall
    resume.set()


def run(engine, asking, counts, blocks=FROM):
    """Computes the request in steps, and returns the range of tokens that each one saves."""
    saved = []
    for count in counts:
        saves = engine.step({asking.request_id: count}, blocks).saves
        saved += [(save.start, save.end) for save in saves] or [None]
        asking.num_computed_tokens += count
    return saved


def test_each_step_saves_only_the_prompts_chunks_that_it_completes(start):
    engine, asking = start(), request(num_tokens=140)
    engine.match(asking)
    assert run(engine, asking, (20, 30, 10, 39, 1, 40)) == [
        *(None, (0, 32), None, (32, 96), None, None)
    ]
    engine.settle()
    again = request("b")
    engine.load(again, engine.match(again))
    assert engine.restored() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("held", "reached", "saved"),
    [(0, 64, (64, 96)), (80, 80, (64, 96)), (0, 48, (32, 96)), (0, 0, (0, 96))],
)
def test_what_was_found_is_offered_again_only_if_its_load_fell_short(start, held, reached, saved):
    engine, again = start(), request("b")
    engine.compute(request(length=64))
    engine.scheduler.allocated("b", engine.blocks(TO), engine.match(again, held))
    again.num_computed_tokens = reached
    assert run(engine, again, [100 - reached]) == [saved]


def test_a_hit_of_the_whole_prompt_saves_nothing(start):
    engine, again = start(), request("b", 96)
    engine.compute(request())
    engine.load(again, engine.match(again))
    again.num_computed_tokens = 95
    assert run(engine, again, [1], TO) == [None]


def test_blocks_are_held_past_a_requests_end_until_the_last_rank_has_read_them(start, stall):
    engine, asking = start(ranks=2), request()
    engine.match(asking)
    entered, resume = stall(rank=1)
    run(engine, asking, [100])
    engine.scheduler.finished("a")
    assert entered.wait(60)
    engine.workers[0].store.flush()
    assert engine.step().ended_prompts
    assert engine.holds and engine.pool.held() == FROM[:6]
    resume.set()
    engine.settle()
    assert not engine.pool.held() and engine.match(request("b")) == 96


def test_saves_hold_half_the_pool_at_most_and_catch_up_later(start, stall):
    engine, one, other = start(), request(), request("b", cache_salt="other")
    assert engine.match(one) == engine.match(other) == 0
    _, resume = stall()
    assert run(engine, one, [100]) + run(engine, other, [100, 1], TO) == [(0, 96), (0, 32), None]
    assert len(engine.pool.held()) == 8
    resume.set()
    engine.settle()
    assert run(engine, other, [1], TO) == [(32, 96)]


def test_a_stuck_store_keeps_only_the_blocks_of_the_save_that_it_has_begun(
    start, stall, monkeypatch, caplog
):
    engine, asking = start(), request()
    engine.match(asking)
    entered, resume = stall()
    run(engine, asking, [32, 32, 32])
    assert entered.wait(60) and engine.pool.held() == FROM[:6]
    later = worker_module.time.monotonic() + 60
    monkeypatch.setattr(worker_module, "time", type("Clock", (), {"monotonic": lambda: later}))
    engine.step()
    assert engine.pool.held() == FROM[:2] and "2 saves were dropped" in caplog.text
    resume.set()
    engine.settle()
    assert engine.match(request("b")) == 32


def test_a_save_that_fails_or_whose_step_failed_gives_its_blocks_back(start, monkeypatch, caplog):
    engine, asking = start(), request()
    engine.match(asking)
    monkeypatch.setattr(DiskTier, "holds", lambda *_: 1 / 0)
    run(engine, asking, [32])
    engine.settle()
    assert "ZeroDivisionError" in caplog.text
    jobs = engine.scheduler.take_jobs({"a": 64}, lambda _: engine.blocks(FROM))
    engine.workers[0].after_forward(jobs, computed=False)
    assert engine.workers[0].take_report().released == [jobs.saves[0].number]


@pytest.mark.parametrize("method", ["leave_pages", "close"])
def test_sleep_and_shutdown_wait_for_the_saves(start, stall, method):
    engine, asking = start(), request()
    engine.match(asking)
    entered, resume = stall()
    run(engine, asking, [32, 68])
    assert entered.wait(60)
    threading.Timer(0.1, resume.set).start()
    getattr(engine.workers[0], method)()
    for pages in engine.layers[0]:
        pages.zero_()
    engine.workers[0].close()
    engine, again = start(), request("b")
    engine.load(again, engine.match(again))
    assert engine.restored() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("runner", ["calls its hooks", "skips its hooks"])
def test_no_step_is_sound_after_one_that_raised(runner):
    steps = StepWatch()

    def step(error=None):
        steps.begin()
        try:
            if error:
                raise error
        finally:
            if not error or runner == "calls its hooks":
                steps.end_forward()

    try:
        raise KeyError("the caller's own")
    except KeyError:
        step()
    step()
    assert steps.all_sound
    with pytest.raises(MemoryError):
        step(MemoryError())
    step()
    assert not steps.all_sound


def test_an_adapters_number_that_gets_another_path_saves_and_loads_nothing(start, tmp_path):
    first, second = (adapter(tmp_path / name, name.encode()) for name in "12")
    engine, running = start(), request(lora_request=first)
    engine.match(running)
    assert run(engine, running, [32]) == [(0, 32)]
    engine.compute(request("b", lora_request=second))
    assert run(engine, running, [68]) == [None]
    assert engine.match(request("c", lora_request=adapter(tmp_path / "2", b"2", number=2))) == 0


def test_shared_blocks_count_once_and_only_timely_saves_are_waited_for(monkeypatch):
    pool = BlockPool(16)
    holds, blocks = Holds(pool, workers=1), pool.blocks[1:4]
    pool.touch(blocks)  # for the request
    numbers = [holds.add(blocks), holds.add(blocks)]
    assert holds.room == 5 and not holds.will_soon_free_blocks()
    pool.free_blocks(blocks)
    holds.release(numbers[:1])
    assert holds.room == 5 and holds.will_soon_free_blocks()
    monkeypatch.setattr("kvcodec.integrations.vllm.holds._USUAL_SECONDS", -1)
    assert not holds.will_soon_free_blocks()
    holds.release(numbers[1:])
    assert holds.room == 8


def test_vllms_reset_sees_no_holds_and_leaves_them_in_place():
    pool = BlockPool(16)
    holds = Holds(pool, workers=1)
    numbers = [holds.add(pool.blocks[1:4]), holds.add(pool.blocks[3:5])]
    assert holds.reset_despite(lambda: not pool.held())
    holds.release(numbers[:1])
    assert pool.held() == [3, 4]


def test_a_long_prompt_goes_to_the_workers_once_for_all_its_saves():
    pool, asking = BlockPool(1 << 14), request(length=122_880)
    scheduler = Scheduler(settings(), Prompts(media_are_hashed=True), Holds(pool, workers=1))
    scheduler.match(asking, 0)
    scheduler.receive(Report([Answer(scheduler.take_jobs({}, None).lookups[0].ticket, 0)]))
    sizes = []
    for asking.num_computed_tokens in range(0, 122_880, 8192):
        jobs = scheduler.take_jobs({"a": 8192}, lambda _: [pool.blocks[1:]])
        assert len(jobs.saves[0].blocks[0]) == 512
        sizes.append(len(pickle.dumps(jobs)))
    assert max(sizes[1:]) < 2048
