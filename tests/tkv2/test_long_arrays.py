"""Arrays of many tiles: merging their moments, packing them into pieces, and refusing them."""

import numpy as np
import pytest
import torch
from support.caches import moved, real

import kvcodec
from kvcodec import KVCache, KVCodecError, compress
from kvcodec.coding.sources import sources_of
from kvcodec.tkv2 import batching
from kvcodec.tkv2.coder import spreads


@pytest.mark.parametrize("blocks", [1, 2, 3, 8, 9, 19])
@pytest.mark.parametrize("zero_blocks", [[], [0], [1, 2], [-1]], ids=str)
def test_the_spread_covers_all_blocks_even_beside_a_huge_mean(blocks, zero_blocks, device):
    noise = torch.randn(blocks + 3, 256, 16, generator=torch.Generator().manual_seed(blocks))
    x = noise + 2**18 + 0.2 * torch.arange(blocks + 3)[:, None, None]  # The mean drifts.
    x[zero_blocks] = 0
    x = x.reshape(1, -1, 16)
    counted = x[0, x[0].any(1)].double()
    _, sources = sources_of(moved(KVCache([x], start=64), device), None)
    expected = counted.var(0, correction=0).mean().sqrt().item()
    assert spreads(sources, 1) == pytest.approx([expected], rel=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("blocks", [1, 2, 3, 8, 9])
def test_a_gpu_keeps_infinities_and_huge_values_as_the_cpu_does(blocks):
    x = real(2, 256 * blocks, 64)
    x[0, -200:, 1] *= 1e30
    x[0, -9, 3], x[1, 5, 7], x[1, -30:, 9] = torch.inf, torch.nan, -torch.inf
    cache = KVCache([x])
    assert compress(moved(cache, "cuda"), lossless=True) == compress(cache, lossless=True)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"lossless": True}], ids=str)
def test_a_gpu_packs_pieces_of_any_count_of_tiles_and_any_size(options):
    counts = [real(heads, tokens, 128) for heads in (31, 32, 33, 131) for tokens in (9, 300)]
    # A GPU hashes 93 KB in a round. These pieces end all around the first two rounds.
    sizes = [real(2, tokens, 128) for tokens in range(60, 900, 3)]
    cache = KVCache([x.bfloat16() for x in counts + sizes])
    assert compress(moved(cache, "cuda"), **options) == compress(cache, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("arrays", [2, 3, 7, 40])
@pytest.mark.parametrize("first_heads", [1, 3, 5])
def test_a_gpu_encodes_each_tile_once_whatever_the_arrays_sizes(arrays, first_heads, monkeypatch):
    monkeypatch.setattr(batching, "MIN_WORKING_BYTES", 1 << 21)
    keys = [real(3 if layer else first_heads, 1100, 128, skip=layer) for layer in range(arrays)]
    cache = KVCache([x.bfloat16() for x in keys])
    assert compress(moved(cache, "cuda")) == compress(cache)


def test_a_nan_in_the_last_batch_is_refused_before_anything_is_written(device, monkeypatch):
    monkeypatch.setattr(batching, "MIN_WORKING_BYTES", 1 << 18)
    cache = KVCache([real(2, 600, 64, skip=layer) for layer in range(9)])
    cache.keys[8][1, 599, 63] = torch.nan
    out = bytearray(kvcodec.max_size(cache))
    with pytest.raises(KVCodecError, match="layer 8, head 1, token 599"):
        kvcodec.compress_into(out, moved(cache, device))
    assert not any(out)


def test_a_drifting_mean_stays_cheap_among_many_zero_tokens(device):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 8192, 64), np.float32).cumsum(1) / 90
    x[:, rng.random(8192) < 0.9] = 0
    data = compress(moved(KVCache([torch.from_numpy(x)]), device), max_error=0.01)
    # A model that trusts the prediction too much takes 15 bits, since a zero row resets that.
    assert 8 * len(data) / np.count_nonzero(x) < 13


def test_a_last_piece_of_one_strided_element_is_stored(device):
    x = torch.randn(1, 1025, 3, generator=torch.Generator().manual_seed(0))[..., ::3]
    data = compress(KVCache([x.to(device)]))
    assert kvcodec.decompress(data).keys[0][0, -1] == x[0, -1]
