"""The working memory of a profile at Llama-3-8B's width, where its matrices dwarf a chunk."""

import weakref

import pytest
import torch
from support.caches import arrays, moved, real, rms
from support.profiles import random_profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kvcodec import KVCache, compress, decompress
from kvcodec.integrations.vllm.gpu_memory import BYTES_PER_TRANSFER

LAYERS, ALL_LAYERS, TOKENS, FEATURES = 6, 32, 256, 2048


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
    assert 0 < allocations.peak < BYTES_PER_TRANSFER - coefficients_of_the_other_layers
    for got, original in zip(arrays(decompress(data, profile=profile)), arrays(chunk), strict=True):
        assert rms(got, original) < 0.12
