"""The working memory of a profile at Llama-3-8B's width, where its matrices dwarf a chunk."""

import pickle
import weakref
from contextlib import closing

import pytest
import torch
from support.caches import arrays, moved, real, rms
from support.profiles import random_profile
from support.vllm import engine_config, settings, start_worker
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvcodec import KVCache, Profile, compress, decompress
from kvcodec.integrations.vllm.gpu_memory import WORKING_BYTES
from kvcodec.integrations.vllm.identity import Prompt
from kvcodec.integrations.vllm.messages import Jobs, Load, Save

LAYERS, ALL_LAYERS, TOKENS, FEATURES = 6, 32, 256, 2048
# cuBLAS keeps 32 MiB for saves and as much for loads, and they share the rest.
SHARE = WORKING_BYTES // 2 - (32 << 20)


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


@pytest.fixture(scope="module")
def profile(chunk):
    """Its matrices are nearly as large as those of the preset `small`."""
    return random_profile(chunk, depth=4, max_rank=FEATURES // 2)


def test_the_axes_are_inverted_one_layer_at_a_time(chunk, device):
    profile, device = random_profile(chunk), str(torch.empty(0, device=device).device)
    with Allocations() as allocations:
        inverses = profile.analysis(device)
    assert allocations.held >= sum(inverse.nbytes for inverse in inverses)
    assert allocations.peak - allocations.held < 3 * 8 * FEATURES**2


def test_a_chunk_is_coded_within_the_connectors_share(chunk, profile, device):
    source = moved(chunk, device)
    profile.analysis(str(source.keys[0].device))  # The profile keeps its matrices from here on.
    with Allocations() as allocations:
        data = compress(source, profile=profile)
    coefficients_of_the_other_layers = 2 * (ALL_LAYERS - LAYERS) * TOKENS * FEATURES
    assert 0 < allocations.peak < SHARE - coefficients_of_the_other_layers
    for got, original in zip(arrays(decompress(data, profile=profile)), arrays(chunk), strict=True):
        assert rms(got, original) < 0.12


@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "rank"), [(1, 512), (4, 1024)])
def test_the_connector_saves_beside_loads_within_its_bound(depth, rank, monkeypatch):
    tokens, blocks = 4 * TOKENS, 4 * TOKENS // 16
    rows = [real(8, tokens, 128, skip=100 * n).bfloat16() for n in range(2 * ALL_LAYERS)]
    paged = [each.unflatten(1, (blocks, 16)).transpose(0, 1).repeat(3, 1, 1, 1) for each in rows]
    pages = moved(KVCache(paged[:ALL_LAYERS], paged[ALL_LAYERS:]), "cuda")
    profile = random_profile(pages, depth, rank)
    monkeypatch.setattr(Profile, "load", lambda _: profile)
    chosen = settings(engine_config(url="memory://", profile="any", chunk_tokens=TOKENS))
    source, target = (list(range(n * blocks, (n + 1) * blocks)) for n in (1, 2))
    prompts = [Prompt([n] * tokens, None) for n in range(2)]
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    with closing(start_worker(chosen, pages)) as worker:
        for n, prompt in enumerate(prompts):
            worker.after_forward(Jobs(saves=[Save(n, n, 0, source)], new_prompts={n: prompt}))
            worker.before_forward(Jobs(loads=[Load("a", prompts[0], target, 0)] * 10 * n))
            worker.leave_pages()
            worker.store.flush()
        stats = worker.store.stats()
    assert (stats.tokens_stored, stats.tokens_restored) == (2 * tokens, 10 * tokens)
    matrices = profile.nbytes + ALL_LAYERS * 4 * FEATURES**2
    assert 0 < torch.cuda.memory_reserved() - before - matrices <= WORKING_BYTES


def test_a_profile_is_pickled_without_its_copies(small):
    profile = random_profile(small)
    fresh = len(pickle.dumps(profile))
    data = compress(small, profile=profile)
    decompress(data, profile=profile)
    pickled = pickle.dumps(profile)
    assert len(pickled) < 1.01 * fresh
    assert compress(small, profile=pickle.loads(pickled)) == data
