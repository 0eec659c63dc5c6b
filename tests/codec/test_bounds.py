"""What settings promise: `error` bounds the error, and lossless bytes never outgrow the input."""

import numpy as np
import pytest
import torch
from support.caches import arrays, assert_same, moved, real, rms, rotated, round_trip
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, compress, decompress
from kvcodec.codec.quality import measure_errors
from kvcodec.coding.rate import step_for_error
from kvcodec.coding.sources import sources_of
from kvcodec.container import Container
from kvcodec.tkv2.coder import spreads

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


def repeated(x):
    x[:, 26:] = x[:, 25:26]
    return x


def on_a_grid(x):
    """As in a cache that was quantised before. Some grids lie halfway between ours."""
    return (x * 2).round() / 2


def few_tokens_in_turn(x):
    return x[:, torch.arange(x.shape[1]) % 3]


def padded_with_zeros(x):
    x[:, 40:] = 0
    return x


@pytest.mark.parametrize(
    "pattern", [repeated, on_a_grid, torch.sign, few_tokens_in_turn, padded_with_zeros]
)
@pytest.mark.parametrize("shape", [(2, 300, 32), (1, 7, 8)], ids=str)
def test_error_is_a_bound_however_the_rounding_falls(pattern, shape, codec, device):
    layers = [pattern(real(shape[0], 300, shape[2], skip=64 * i))[:, : shape[1]] for i in range(6)]
    cache = KVCache(layers, start=100)
    for error in (0.02, 0.07, 0.0721, 0.144, 0.29, 0.577):
        data = compress(moved(cache, device), codec=codec, error=error)
        assert measure_errors(cache, data).worst_relative <= 1.02 * error


def test_values_that_lie_halfway_between_the_steps(codec, device):
    x = real(2, 256, 64)
    for _ in range(5):  # moving the values moves the step, but less each time
        step = step_for_error(0.07, spreads(sources_of(KVCache([x]), None)[1], 1)[0])
        step *= 0.875 if codec == "tkv2" else 1
        x = x.mean(1, keepdim=True) + ((x - x.mean(1, keepdim=True)) / step).floor().add(0.5) * step
    back = round_trip(KVCache([x]), device, codec=codec).keys[0]
    assert rms(back, x) <= 1.02 * 0.07 * x[:, 4:].var(1).mean().sqrt()


@pytest.mark.parametrize("rope", [None, Rope(1e4)])
@pytest.mark.parametrize("offset", [1e2, 1e3, 1e4, 1e5])
def test_error_is_a_bound_near_the_precision_of_f32(rope, offset, codec, device):
    x = real(2, 200, 32) + offset * real(2, 1, 32, skip=99).sign()
    cache = KVCache([rotated(x, rope) if rope else x], rope=rope)
    for error in (0.07, 0.03, 0.01):
        try:
            data = compress(moved(cache, device), codec=codec, error=error)
        except KVCodecError as refusal:
            assert "too far for TKV1" in str(refusal)
            continue
        assert measure_errors(cache, data).worst_relative <= 1.03 * error


def pieces_share(cache, device):
    """The size of the lossless pieces over the cache's, after checking that they are lossless."""
    data = compress(moved(cache, device), lossless=True)
    assert_same(moved(decompress(data, device=device), "cpu"), cache)
    return (len(data) - Container(data).header.front_bytes) / cache.nbytes


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("tokens", [1, 3, 40, 257, 1025])
def test_lossless_never_outgrows_bits_that_are_random(tokens, dtype, device):
    bits = torch.randint(256, (24, tokens, 128 * dtype.itemsize), dtype=torch.uint8)
    assert pieces_share(KVCache([bits.view(dtype)], rope=Rope(1e4)), device) < 1.01


def test_lossless_never_outgrows_values_that_defeat_its_model(device):
    x = real(3, 2100, 64)
    x[:, 1::2] *= 1e-20
    assert pieces_share(KVCache([x.bfloat16()]), device) < 1.01
    assert pieces_share(KVCache([real(24, 1, 128).bfloat16()]), device) < 1.01


def test_stored_pieces_from_pages_and_from_numpy(device):
    x = torch.randint(2**15, (2, 1100, 8), dtype=torch.int16).view(torch.float16)
    expected, slots = compress(KVCache([x]), lossless=True), torch.randperm(1104)[:1100]
    pages = torch.zeros(69, 16, 2, 8, dtype=x.dtype)
    pages.view(-1, 2, 8)[slots] = x.transpose(0, 1)
    pages = pages.transpose(1, 2)
    assert compress(KVCache([pages.to(device)]), slots=slots.to(device), lossless=True) == expected
    assert compress(KVCache([pages.numpy()]), slots=slots, lossless=True) == expected
    assert compress(KVCache([x.numpy().astype(">f2")]), lossless=True) == expected


def zero_rows_in(pattern):
    """`[batch, heads, tokens, 1]`: which rows of `[2, 3, 1024, 64]` hold anything."""
    kept, tokens = torch.ones(2, 3, 1024, 1, dtype=torch.bool), torch.arange(1024)
    match pattern:
        case "at the end":
            kept[:, :, 200:] = False
        case "at the start":
            kept[:, :, :700] = False
        case "in between":
            kept[:, :, tokens % 4 > 0] = False
        case "of one sequence":
            kept[1, :, 30:] = False
        case "of one head":
            kept[:, 1] = False
    return kept


@pytest.mark.parametrize(
    "pattern", ["at the end", "at the start", "in between", "of one sequence", "of one head"]
)
@pytest.mark.parametrize("options", [{"lossless": True}, {}], ids=str)
def test_zero_rows_cost_next_to_nothing(pattern, options, device):
    whole, kept = (real(2, 3, 1024, 64) + 1).bfloat16(), zero_rows_in(pattern)
    cache = KVCache([whole.where(kept, 0)])
    data = compress(moved(cache, device), **options)
    for_the_rest = len(compress(KVCache([whole]), **options)) * kept.float().mean()
    assert len(data) < for_the_rest + 0.015 * cache.nbytes
    assert not decompress(data, device=device).keys[0].cpu().where(~kept, 0).any()


def test_zero_rows_keep_their_signs_at_a_bit_each(device):
    whole, kept = real(2, 3, 1024, 64).bfloat16(), zero_rows_in("at the end")
    plain = pieces_share(KVCache([whole.where(kept, 0)]), device)
    assert pieces_share(KVCache([whole * kept]), device) < plain + 1 / 16


def test_an_empty_cache_costs_nothing_however_wide(codec):
    wide = np.empty((64, 0, 65536), np.float16)
    cache = KVCache([wide, real(1, 9, 8), wide], rope=[Rope(10), None, Rope(11)])
    data = compress(cache, codec=codec)
    assert len(data) < 1000
    kvcodec.verify(data)
    assert [x.shape for x in arrays(decompress(data))] == [x.shape for x in cache.keys]


def test_an_empty_batch_costs_nothing_with_a_profile_either():
    cache = KVCache([torch.empty(3000, 2, 0, 64)] * 3)
    profile = random_profile(cache)
    data = compress(cache, profile=profile)
    assert len(data) < 1000
    assert decompress(data, profile=profile).keys[2].shape == (3000, 2, 0, 64)


@pytest.mark.parametrize("distinct", [5, 8])
def test_an_array_that_is_constant_but_for_a_few_tokens_comes_back_exactly(distinct, codec):
    """Those few do not count, so the spread is 0, and so is the error that is allowed."""
    x = real(3, 256, 64) + 3
    x[:, distinct:] = x[:, distinct - 1, None].clone()
    data = compress(KVCache([x]), codec=codec)
    assert (decompress(data).keys[0] - x).abs().max() < 1e-5
