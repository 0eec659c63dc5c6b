"""Caches that have broken other quantisers."""

import pytest
import torch
from support.caches import arrays, moved, real, rms, rotated, round_trip

from kvcodec import KVCache, KVCodecError, Rope, compress, decompress

ROPE = Rope(1e4)


@pytest.mark.parametrize(("hint", "factor"), [(ROPE, 1.05), (None, 2)])
def test_huge_constant_channels_do_not_coarsen_the_others(hint, factor, codec, device):
    plain = real(2, 250, 64)
    shifted = plain.clone()
    shifted[..., [3, 9, 20, 30]] += 300
    others = [c for c in range(64) if c % 32 not in (3, 9, 20, 30)]
    errors = []
    for x in (plain, shifted):
        keys = rotated(x, ROPE)
        back = round_trip(KVCache([keys], rope=hint), device, codec=codec)
        errors.append(rms(keys[..., others], back.keys[0][..., others]))
    assert errors[1] <= factor * errors[0]


@pytest.mark.parametrize(("start", "token"), [(0, 0), (512, 0), (0, 77)])
def test_a_huge_token_does_not_coarsen_the_others(start, token, codec, device):
    plain = real(2, 130, 64)
    spiked = plain.clone()
    spiked[:, token] *= 100
    others = torch.arange(130) != token
    errors = [
        rms(
            x[:, others],
            round_trip(KVCache([x], start=start), device, codec=codec).keys[0][:, others],
        )
        for x in (plain, spiked)
    ]
    assert errors[1] <= 1.05 * errors[0]


@pytest.mark.parametrize(
    ("tokens", "huge", "start"),
    [
        (257, [256], 0),
        (5, [2], 256),
        (4, [0], 0),
        (256, range(24), 0),
        (1024, range(10, 250, 20), 0),
    ],
    ids=[
        "in a short last tile",
        "in a short chunk",
        "among sinks",
        "as padding",
        "many in one tile",
    ],
)
def test_huge_tokens_anywhere_do_not_coarsen_the_others(tokens, huge, start, codec, device):
    x = real(4, tokens, 64)
    x[:, huge] = 100 * real(4, 1, 64, skip=500)
    others = [token for token in range(tokens) if token not in huge]
    back = round_trip(KVCache([x], start=start), device, codec=codec).keys[0]
    assert rms(x[:, others], back[:, others]) < (0.1 if tokens > 4 else 0.01)


@pytest.mark.parametrize("dim", [4, 64])
def test_a_smooth_cache_keeps_its_spread(dim, codec, device):
    x = real(2, 250, dim).unfold(1, 10, 1).sum(-1)
    back = round_trip(KVCache([x], start=9), device, codec=codec).keys[0]
    assert rms(back, x) == pytest.approx(0.07 * x.var(1).mean().sqrt().item(), rel=0.1)


def test_a_buffer_that_is_mostly_zeros_is_small(codec, device):
    x = torch.zeros(3, 1024, 64, dtype=torch.bfloat16)
    x[:, :16] = real(3, 16, 64)
    data = compress(KVCache([x.to(device)]), codec=codec)
    assert len(data) < x.nbytes / 10
    assert rms(decompress(data).keys[0][:, :16], x[:, :16]) < 0.08


@pytest.mark.parametrize("constant", [0.0, 3.25, -1e-30, 1e30])
def test_constant_layers_come_back_exactly(constant, codec, device):
    x = torch.full((2, 140, 32), constant, dtype=torch.bfloat16)
    assert torch.equal(round_trip(KVCache([x]), device, codec=codec).keys[0], x)


def test_constant_heads_and_channels(codec, device):
    x = real(3, 140, 32)
    x[0], x[1], x[2, :, 5] = 0, 7.5, -2
    back = round_trip(KVCache([x], [x], rope=ROPE), device, codec=codec).values[0]
    assert not back[0].any()
    assert (back[1] - 7.5).abs().max() < 0.07
    assert 0.02 < rms(back[2], x[2]) < 0.07


@pytest.mark.parametrize(
    ("key_dim", "value_dim"),
    [(80, 80), (96, 96), (256, 256), (576, None), (192, 128), (1, 3), (74, 129)],
)
def test_head_dimensions(key_dim, value_dim, codec, device):
    values = value_dim and [real(2, 133, value_dim, skip=99)]
    cache = KVCache([rotated(real(2, 133, key_dim), ROPE)], values, rope=ROPE)
    back = round_trip(cache, device, codec=codec)
    assert (back.values is None) == (values is None)
    assert all(rms(a, b) < 0.08 for a, b in zip(arrays(cache), arrays(back), strict=True))


@pytest.mark.parametrize("tokens", [0, 1, 2, 5, 6, 128, 129, 257, 1025])
@pytest.mark.parametrize("start", [0, 64])
def test_lengths(tokens, start, codec, device):
    x = real(2, tokens, 32)
    back = round_trip(KVCache([x], [x], rope=ROPE, start=start), device, codec=codec)
    assert back.tokens == tokens
    assert all(a.shape == x.shape and ((a - x).abs() < 0.25).all() for a in arrays(back))


def test_bf16_beyond_the_range_of_fp16(codec, device):
    large, spiked = (real(2, 70, 32) * 1e30).bfloat16(), real(2, 70, 32).bfloat16()
    spiked[1, 30, 3] = 2.0**19
    back = round_trip(KVCache([large], [spiked], rope=ROPE), device, codec=codec)
    assert rms(back.keys[0], large) < 0.08e30
    assert rms(back.values[0], spiked) < 0.08


@pytest.mark.parametrize("far", [1e9, 1e20, -3.3e38])
@pytest.mark.parametrize("options", [{}, {"max_error": 0.1}], ids=str)
def test_tkv2_carries_a_value_however_far_out(far, options, device):
    x = real(2, 70, 32)
    x[1, 30, 3] = far
    for back in arrays(round_trip(KVCache([x], [x], rope=ROPE), device, **options)):
        assert (back - x).abs().max() <= 0.1


def test_tkv1_names_a_setting_that_carries_it(device):
    x = real(2, 70, 32)
    x[1, 30, 3] = 1e20
    with pytest.raises(KVCodecError, match="layer 0's keys reach") as refusal:
        compress(KVCache([x.to(device)]), codec="tkv1")
    error = float(str(refusal.value).split("use error ")[1].split()[0])
    back = round_trip(KVCache([x]), device, codec="tkv1", error=error)
    assert back.keys[0][1, 30, 3] == pytest.approx(1e20, rel=1e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kind", ["keys", "values"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e5m2], ids=str)
def test_lossy_modes_name_a_value_that_is_not_finite(bad, kind, dtype, codec, device):
    x = real(3, 200, 32)
    spoilt = x.clone()
    spoilt[2, 150, 7] = bad
    cache = KVCache([x, x], [x, x], rope=ROPE)
    getattr(cache, kind)[1] = spoilt.to(dtype)
    with pytest.raises(KVCodecError, match=f"layer 1, head 2, token 150 of the {kind}"):
        compress(moved(cache, device), codec=codec)


def test_a_model_too_deep_for_one_launch(codec, device):
    layers = [real(1, 6, 8, skip=layer) for layer in range(260)]
    cache = KVCache(layers, layers[::-1])
    back = decompress(compress(moved(cache, device), codec=codec, max_error=0.01), device=device)
    assert all(rms(a, b) < 0.01 for a, b in zip(arrays(cache), arrays(back), strict=True))


@pytest.mark.filterwarnings("error")
def test_a_limit_for_small_rows_beyond_f32_gives_no_warning(device):
    x = real(1, 40, 128).clamp(-3, 3) * 1e38
    assert round_trip(KVCache([x]), device, codec="tkv1").keys[0].isfinite().all()
