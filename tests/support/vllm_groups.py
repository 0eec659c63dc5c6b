"""Drives the connector as vLLM does for a model with several groups of layers."""

from types import SimpleNamespace as Fields

import torch

from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompts
from kvcodec.integrations.vllm.scheduling import Scheduler
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.shard import Shard
from support.caches import real, rms, same_bits
from support.vllm import (
    BlockPool,
    attention,
    cache_config,
    engine_config,
    request,
    spec,
    start_worker,
)

BLOCKS = 200
STATE = {"shapes": ((3, 10), (4, 64)), "dtypes": (torch.float32,) * 2, "tokens_per_state": -1}
LATENT = {"num_kv_heads": 1, "head_size": 576, "head_size_v": 0}
QUANTISED = {"kind": "AttentionSpec", "block_size": 64, "kv_quant_mode": Fields(name="CUSTOM")}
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
    "quantised": (spec(**QUANTISED), "KVCODEC", (3, 64, 46), torch.uint8),
    "quantised, two pages a block": (
        spec(**QUANTISED | {"block_size": 128}),
        "KVCODEC",
        (3, 64, 46),
        torch.uint8,
    ),
    "quantised window": (
        spec(**QUANTISED | {"kind": "SlidingWindowSpec"}, sliding_window=100),
        "KVCODEC",
        (2, 64, 23),
        torch.uint8,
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

    def __init__(self, directory, kinds, device="cpu", cache_dtype="auto", **options):
        names = [f"model.layers.{number}.attn" for number in range(len(kinds))]
        self.pages, modules, groups = {}, {}, []
        for name, kind in zip(names, kinds, strict=True):
            layer, backend, shape, dtype = LAYERS[kind]
            split = 2 if kind in ("wide", "quantised, two pages a block") else 1
            self.pages[name] = torch.zeros(BLOCKS * split, *shape, dtype=dtype, device=device)
            own_dtype = cache_dtype if backend == "KVCODEC" else "auto"
            modules[name] = attention(backend, own_dtype, kv_lora_rank=512, qk_rope_head_dim=64)
            groups.append(Fields(layer_names=[name], kv_cache_spec=layer))
        config = engine_config(**{"url": directory, "chunk_tokens": 32, "lossless": True} | options)
        config.cache_config.cache_dtype = cache_dtype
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
        return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed)).to(pages)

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


def question(number, document=140):
    return list(range(document)) + [1000 + number] * 45
