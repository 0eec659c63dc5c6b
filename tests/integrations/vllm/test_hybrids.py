"""The connector with several groups of layers, and a stand-in for vLLM. See also tests/engines."""

from types import SimpleNamespace as Fields

import pytest
import torch
from support.caches import real, rms, same_bits
from support.stores import files, flip
from support.vllm import (
    BlockPool,
    attention,
    cache_config,
    engine_config,
    request,
    spec,
    start_worker,
)

import kvcodec
from kvcodec import KVCodecError
from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompts
from kvcodec.integrations.vllm.scheduling import Scheduler
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.shard import Shard
from kvcodec.store.entry import HEADER_BYTES

BLOCKS = 200
STATE = {"shapes": ((3, 10), (4, 64)), "dtypes": (torch.float32,) * 2, "tokens_per_state": -1}
LATENT = {"num_kv_heads": 1, "head_size": 576, "head_size_v": 0}
# Each layer's spec, backend, shape of a page, and type. The last four are sparse attention's.
LAYERS = {
    "full": (spec(), "FLASH_ATTN", (3, 16, 128), torch.bfloat16),
    "wide": (spec(block_size=32), "FLASH_ATTN", (3, 16, 128), torch.bfloat16),
    "window": (
        spec("SlidingWindowSpec", sliding_window=24),
        "FLASH_ATTN",
        (3, 16, 128),
        torch.bfloat16,
    ),
    "state": (spec("MambaSpec", **STATE), "GDN_ATTN", (1, 1, 1144), torch.int8),
    "latent": (spec("MLAAttentionSpec", **LATENT), "FLASHMLA_SPARSE", (1, 16, 576), torch.bfloat16),
    "indexer": (spec("MLAAttentionSpec"), "DEEPSEEK_V32_INDEXER", (1, 16, 132), torch.uint8),
    "compressed": (
        spec("MLAAttentionSpec", tokens_per_state=8),
        "FLASHMLA",
        (1, 2, 584),
        torch.uint8,
    ),
    "packed window": (
        spec("SlidingWindowMLASpec", sliding_window=8, block_size=4),
        "SWA",
        (1, 4, 584),
        torch.uint8,
    ),
}


class Engine:
    """Has one group for each of these layers, and allocates and frees blocks as vLLM does."""

    def __init__(self, directory, kinds, device="cpu", **options):
        names = [f"model.layers.{number}.attn" for number in range(len(kinds))]
        self.pages, modules, groups = {}, {}, []
        for name, kind in zip(names, kinds, strict=True):
            layer, backend, shape, dtype = LAYERS[kind]
            split = 2 if kind == "wide" else 1
            self.pages[name] = torch.zeros(BLOCKS * split, *shape, dtype=dtype, device=device)
            modules[name] = attention(backend, kv_lora_rank=512, qk_rope_head_dim=64)
            groups.append(Fields(layer_names=[name], kv_cache_spec=layer))
        config = engine_config(**{"url": directory, "chunk_tokens": 32, "lossless": True} | options)
        self.settings, self.pool = (
            ConnectorSettings(config, cache_config(*groups)),
            BlockPool(BLOCKS),
        )
        self.shard = Shard(self.pages, self.settings.groups, modules, None)
        self.worker, self.holds = start_worker(self.settings, self.shard), Holds(self.pool, 1)
        self.scheduler = Scheduler(self.settings, Prompts(media_are_hashed=True), self.holds)
        self.scheduler.local_worker, self.device = self.worker, device

    def close(self):
        self.worker.close()

    def truth(self, pages, group, ids, index):
        """Returns what a block holds, which follows from all tokens up to its end."""
        seed = hash((group.number, *ids[: (index + 1) * group.block_size])) % 5000
        shape = (len(pages) // BLOCKS, *pages.shape[1:])
        if pages.is_floating_point():
            return real(*shape, skip=seed).to(pages)
        return torch.randint(100, shape, generator=torch.Generator().manual_seed(seed)).to(pages)

    def needed(self, group, length):
        end = -(-length // group.block_size)
        if group.is_recurrent:
            return range(max(end - 1, 0), end)
        first = max(length - group.window + 1, 0) if group.window else 0
        return range(first // group.block_size, end)

    def each_block(self, tables, length, since=None):
        """Yields the blocks that are needed from `since` on, and allocates those that are new."""
        for group, table, pages in zip(
            self.settings.groups, tables, self.pages.values(), strict=True
        ):
            needed = self.needed(group, length)
            first = (
                needed.start
                if since is None or group.is_recurrent
                else self.needed(group, since).start
            )
            table[:first] = [self.pool.blocks[0]] * first
            table += [self.pool.blocks[next(self.free)] for _ in range(len(table), needed.stop)]
            for index in range(first, needed.stop):
                yield group, pages, index, pages.unflatten(0, (BLOCKS, -1))[table[index].block_id]

    def step(self, *arguments):
        jobs = self.scheduler.take_jobs(*arguments or ({}, None))
        self.worker.before_forward(jobs)
        self.worker.after_forward(jobs)
        self.worker.leave_pages()

    def answer(self, ids, new_tokens=0, budget=1000, tolerance=0.0):
        """Runs a request on empty pages, and returns the length of its hit, which it checks."""
        for pages in self.pages.values():
            pages.zero_()
        self.free = iter(range(1, BLOCKS))
        asking = request(length=len(ids), prompt_token_ids=ids, shared_prefix_boundary=0)
        hit, tables = self.load(asking, tolerance)
        last = (len(ids) - 1) // self.settings.alignment * self.settings.alignment
        asking.output_token_ids, asking.num_computed_tokens = [9] * new_tokens, hit
        ids, asking.num_tokens = ids + asking.output_token_ids, len(ids) + new_tokens
        while (done := asking.num_computed_tokens) < len(ids):
            kept = [last, asking.shared_prefix_boundary] if self.settings.has_states else []
            stops = [each for each in (*kept, asking.num_prompt_tokens) if each > done]
            end = min(done + budget, *stops) if stops else done + 1
            for group, pages, index, block in self.each_block(tables, end, since=done):
                block.copy_(self.truth(pages, group, ids[:end], index))
            recurrent = [each.number for each in self.settings.groups if each.is_recurrent]
            offers = [(n, tables[n][-1].block_id, end) for n in recurrent if end in kept]
            self.step({"a": end - done}, lambda _: tables, {"a": offers})
            asking.num_computed_tokens = end
        self.scheduler.finished("a")
        while self.step() or self.holds:
            pass
        self.worker.store.flush()
        assert not self.pool.held()
        return hit

    def load(self, asking, tolerance):
        while (hit := self.scheduler.match(asking, 0)) is None:
            self.worker.wait_for_lookups(1)
        tables = [[] for _ in self.settings.groups]
        blocks = list(self.each_block(tables, hit))
        self.scheduler.allocated("a", tables, hit)
        self.step()
        if any(each.start_over for each in self.worker.take_loaded()):
            return self.load(asking, tolerance)
        for group, pages, index, block in blocks:
            expected = self.truth(pages, group, asking.prompt_token_ids, index)
            is_lossy = tolerance and pages.is_floating_point()
            assert 0 < rms(block, expected) < tolerance if is_lossy else same_bits(block, expected)
        assert not any(pages[0].any() for pages in self.pages.values())
        return hit, tables


@pytest.fixture
def engine(tmp_path, request):
    def start(*kinds, **options):
        request.addfinalizer((made := Engine(tmp_path, kinds, **options)).close)
        return made

    return start


def question(number, document=140):
    return list(range(document)) + [1000 + number] * 45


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
