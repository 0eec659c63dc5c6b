"""The connector with several groups of layers, and a stand-in for vLLM. See also tests/engines."""

from types import SimpleNamespace as Fields

import pytest
from support.stores import files, flip
from support.vllm import (
    cache_config,
    engine_config,
    request,
    spec,
)
from support.vllm_groups import Engine, question

import kvcodec
from kvcodec import KVCodecError
from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.store.entry import HEADER_BYTES


@pytest.fixture
def engine(tmp_path, request):
    def start(*kinds, **options):
        request.addfinalizer((made := Engine(tmp_path, kinds, **options)).close)
        return made

    return start


@pytest.mark.parametrize(
    ("kinds", "second", "again"),
    [
        (("window", "full", "window"), 128, 160),
        (("window", "wide"), 128, 160),
        (("window",), 128, 160),
        (("latent", "indexer"), 128, 160),
        (("window", "indexer"), 128, 160),
        (("state", "full"), 0, 176),
        (("state", "window", "full"), 0, 176),
        (("state",), 0, 176),
        (("compressed", "packed window"), 0, 176),
    ],
    ids=str,
)
def test_documents_and_prompts_hit_with_the_very_bytes(kinds, second, again, engine, device):
    running = engine(*kinds, device=device)
    hits = [running.answer(question(number), budget=64) for number in (1, 2, 3, 1)]
    assert hits == [0, second, 128, again]


@pytest.mark.parametrize("setting", [{}, {"mix": True}])
def test_only_the_pages_that_are_understood_lose_anything(setting, engine, device):
    running = engine(
        "latent", "indexer", "state", "window", lossless=False, device=device, **setting
    )
    assert [running.answer(question(1), tolerance=0.1) for _ in range(2)] == [0, 176]
    assert running.shard.exact_layers == {
        "their backend is DEEPSEEK_V32_INDEXER": ["model.layers.1.attn"],
        "they hold states": ["model.layers.2.attn"],
    }


@pytest.mark.parametrize("kinds", [("window", "full"), ("state", "full")])
def test_a_hit_leaves_the_last_token_and_its_block_to_compute(kinds, engine):
    running = engine(*kinds)
    assert [running.answer(list(range(96))) for _ in range(2)] == [0, 80]


@pytest.mark.parametrize("kinds", [("state", "window", "full"), ("compressed", "packed window")])
def test_the_next_turn_starts_at_the_answers_last_block(kinds, engine, tmp_path):
    running, first = engine(*kinds), list(range(20))
    running.answer(first, new_tokens=70)
    assert lengths_with_states(tmp_path) == [16, 80]
    assert running.answer(first + [9] * 70 + [5] * 10) == 80


def lengths_with_states(directory):
    described = (
        kvcodec.info(data)
        for path in files(directory)
        if (data := path.read_bytes()[HEADER_BYTES:])
    )
    return sorted(each.start for each in described if each.states)


def test_a_state_every_so_many_tokens(engine, tmp_path):
    running = engine("state", "full", state_interval=60)
    running.answer(question(1))
    assert lengths_with_states(tmp_path) == [64, 128, 176]
    assert running.answer(question(2, document=100)) == 64


def test_after_a_damaged_state_an_earlier_one_serves_and_it_is_stored_again(engine, tmp_path):
    running = engine("state", "full", state_interval=128)
    running.answer(question(1))
    flip(next(path for path in files(tmp_path) if b'"start":176' in path.read_bytes()))
    assert [running.answer(question(1)) for _ in range(2)] == [128, 176]


def test_chunks_whose_windows_were_freed_before_their_save_still_lead_to_a_hit(engine, monkeypatch):
    running, steps = engine("window", "full"), iter([0, 0, 0])
    monkeypatch.setattr(Holds, "room", property(lambda _: next(steps, 100)))
    running.answer(question(1), budget=32)
    assert [running.answer(ids) for ids in (question(1), question(2, document=70))] == [160, 0]


@pytest.mark.parametrize("is_asked", [False, True])
def test_a_preempted_answer_gives_its_state_back(engine, is_asked):
    running, asking = engine("state", "full"), request(length=15, shared_prefix_boundary=0)
    running.scheduler.match(asking, 0)
    asking.num_computed_tokens, blocks = 15, running.pool.blocks
    running.step({"a": 1}, lambda _: [[blocks[1]], [blocks[2]]])
    assert running.pool.held() == [1, 2]
    assert running.holds.reset_despite(lambda: not running.pool.held())
    assert not running.scheduler.frees_blocks_soon()
    asking.num_preemptions += 1
    if is_asked:  # vLLM asks before it preempts a further request, and must not wait twice.
        assert [running.scheduler.frees_blocks_soon() for _ in range(2)] == [True, False]
    else:
        running.step({}, None, None, {"a"})
    assert not running.pool.held()


def test_the_groups_of_vllm_0_35():
    def group(manager, layer="AttentionSpec", **parameters):
        specs = {manager: spec(layer, block_size=96)}
        return Fields(
            kv_cache_specs=specs,
            layer_names=list(specs),
            block_size=96,
            manager_cls=type(manager, (), {}),
            manager_config=Fields(params=Fields(**parameters)),
        )

    config = cache_config(
        group("FullAttentionManager"),
        group("CircularBufferManager"),
        group("SlidingWindowManager", sliding_window=97, extra_retained_tokens=3),
        group("ChunkedLocalAttentionManager", attention_chunk_size=96),
        group("MambaManager", "MambaSpec"),
    )
    with pytest.raises(KVCodecError, match="which tokens a hit needs in CircularBufferManager"):
        ConnectorSettings(engine_config(), config)
    config.prefix_cacheable_group_ids = (0, 2, 3, 4)
    chosen = ConnectorSettings(engine_config(), config)
    found = [(each.number, each.window, each.is_state) for each in chosen.groups]
    assert found == [(0, None, False), (2, 193, False), (3, 97, False), (4, None, True)]
    assert chosen.chunk_tokens == 288
    without = engine_config()
    without.cache_config.enable_prefix_caching = False
    with pytest.raises(KVCodecError, match="--enable-prefix-caching"):
        ConnectorSettings(without, config)
