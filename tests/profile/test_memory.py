"""The working memory of a profile at Llama-3-8B's width, where its matrices dwarf a chunk."""

import pickle
import weakref
from contextlib import closing

import pytest
import torch
from support.caches import moved, real
from support.profiles import random_profile
from support.vllm import engine_config, names, settings, shard_of, spec, start_worker
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvcodec import KVCache, Profile, compress, decompress
from kvcodec.integrations.vllm.gpu_memory import working_bytes
from kvcodec.integrations.vllm.identity import Prompt
from kvcodec.integrations.vllm.messages import Jobs, Load, Save

LAYERS, ALL_LAYERS, TOKENS, FEATURES = 4, 32, 256, 2048


class Allocations(TorchDispatchMode):
    """Counts the bytes of the tensors that this thread makes, on any device."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = storages_in((arguments, options))
        result = function(*arguments, **options or {})
        for address, storage in storages_in(result).items():
            if address not in given:
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)


def storages_in(tree):
    storages = (x.untyped_storage() for x in tree_leaves(tree) if isinstance(x, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages}


@pytest.fixture(scope="module")
def chunk():
    each = [real(8, TOKENS, 128, skip=100 * n).bfloat16() for n in range(2 * LAYERS)]
    return KVCache(each[:LAYERS], each[LAYERS:], start=TOKENS)


def test_the_axes_are_inverted_one_layer_at_a_time(chunk, device):
    profile, device = random_profile(chunk), str(torch.empty(0, device=device).device)
    with Allocations() as allocations:
        inverses = profile.analysis(device)
    assert allocations.held >= sum(inverse.nbytes for inverse in inverses)
    assert allocations.peak - allocations.held < 3 * 8 * FEATURES**2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("depth", "rank"), [(0, 0), (1, 512), (4, 1024)], ids=["mix", "fast", "small"]
)
def test_the_connector_saves_beside_loads_within_its_bound(depth, rank, monkeypatch):
    tokens, blocks = 12 * TOKENS, 12 * TOKENS // 16
    rows = [real(8, tokens, 128, skip=100 * n).bfloat16() for n in range(2 * ALL_LAYERS)]
    paged = [each.unflatten(1, (blocks, 16)).transpose(0, 1).repeat(3, 1, 1, 1) for each in rows]
    pairs = zip(paged[:ALL_LAYERS], paged[ALL_LAYERS:], strict=True)
    layers = dict(zip(names(ALL_LAYERS), (torch.cat(p, -1).cuda() for p in pairs), strict=True))
    pages = shard_of(layers, spec(num_kv_heads=8, head_size=128, head_size_v=128))
    profile = random_profile(pages.cache, depth, rank, weighing=True) if depth else None
    coding = {"profile": "any"} if profile else {"mix": True}
    monkeypatch.setattr(Profile, "check_weights", lambda *_, **__: None)
    monkeypatch.setattr(Profile, "load", lambda _: profile)
    chosen = settings(engine_config(url="memory://", chunk_tokens=TOKENS, **coding))
    source, target = (list(range(n * blocks, (n + 1) * blocks)) for n in (1, 2))
    prompts = [Prompt([n] * tokens, None) for n in range(2)]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with closing(start_worker(chosen, pages)) as worker:
        for n, prompt in enumerate(prompts):
            save, load = Save(n, n, 0, tokens, [source]), Load("a", prompts[0], [target], 0, tokens)
            worker.after_forward(Jobs(saves=[save], new_prompts={n: prompt}))
            worker.before_forward(Jobs(loads=[load] * 10 * n))
            worker.leave_pages()
            worker.store.flush()
        stats = worker.store.stats()
    assert (stats.tokens_stored, stats.tokens_restored) == (2 * tokens, 10 * tokens)
    matrices = profile.nbytes + ALL_LAYERS * 2 * FEATURES**2 if profile else 0
    kept = matrices + 34_000_000  # The warm-up also leaves a workspace of cuBLAS's.
    assert 0 < torch.cuda.memory_reserved() - before - kept <= working_bytes(worker.store.options)


@pytest.mark.gpu
def test_a_profile_on_a_gpu_takes_at_most_1_7_times_its_file():
    cache = moved(
        KVCache(*([real(4, 40, 128, skip=n).bfloat16()] * ALL_LAYERS for n in (0, 9))), "cuda"
    )
    for profile in [random_profile(cache, depth=1, max_rank=256, weighing=True) for _ in range(2)]:
        before = torch.cuda.memory_allocated()  # The first round leaves cuBLAS's workspace.
        decompress(compress(cache, profile=profile), profile=profile, device="cuda")
        taken = torch.cuda.memory_allocated() - before
    assert profile.nbytes < taken <= 1.7 * profile.nbytes


def test_a_profile_is_pickled_without_its_copies(small):
    profile = random_profile(small)
    fresh = len(pickle.dumps(profile))
    data = compress(small, profile=profile)
    decompress(data, profile=profile)
    pickled = pickle.dumps(profile)
    assert len(pickled) < 1.01 * fresh
    assert compress(small, profile=pickle.loads(pickled)) == data
