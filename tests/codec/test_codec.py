"""Settings, shapes, types and attributes through compress and decompress."""

import mmap

import numpy as np
import pytest
import torch
from support.caches import arrays, assert_same, moved, real, rms, rotated, round_trip, same_bits

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, compress, decompress

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
ROPES = {
    "half-split": Rope(1e4),
    "interleaved": Rope(1e4, interleaved=True),
    "partial": Rope(1e4, dim=16),
    "partial, interleaved": Rope(1e4, dim=24, interleaved=True),
    "table": Rope(frequencies=[1.3, 0.5, 0.0, -0.2, 7.0], scale=1.2),
}


@pytest.mark.parametrize("error", [None, 0.01, 0.3])
def test_error_is_a_share_of_the_spread(small, error, codec, device):
    data = compress(moved(small, device), codec=codec, error=error)
    back = decompress(data, dtype="f32")
    for array, before, after in zip(
        small.layout().arrays, arrays(small), arrays(back), strict=True
    ):
        x = before.float().numpy()
        x = array.rope.rotate(x, inverse=True) if array.rope else x
        allowed = (error or 0.07) * np.sqrt(x[:, 4:].var(1).mean())
        assert 0.5 * allowed < rms(before[:, 4:], after[:, 4:]) < 1.02 * allowed
        assert rms(before[:, :4], after[:, :4]) < allowed / 8


@pytest.mark.parametrize("bound", [1e-3, 0.1, 30])
def test_max_error_bounds_every_value(small, bound, codec, device):
    data = compress(moved(small, device), codec=codec, max_error=bound)
    pairs = zip(arrays(small), arrays(decompress(data, dtype="f32")), strict=True)
    assert bound / 10 < max((a.double() - b).abs().max() for a, b in pairs) <= bound


@pytest.mark.parametrize("bits", [0.8, 3, 9])
def test_bits_counts_every_byte(small, bits, codec, device):
    data = compress(moved(small, device), codec=codec, bits=bits)
    assert 0.98 * bits < 8 * len(data) / small.layout().size <= bits
    assert len(data) <= kvcodec.max_size(small, codec=codec, bits=bits)


def test_bits_that_cannot_be_met_name_the_least(small, codec):
    with pytest.raises(KVCodecError, match="at least") as refusal:
        compress(small, codec=codec, bits=0.001)
    least = float(str(refusal.value).split()[-1])
    assert kvcodec.info(compress(small, codec=codec, bits=least)).bits_per_value <= least


@pytest.mark.parametrize(
    "options",
    [
        {"error": 0.1, "bits": 3},
        {"error": 0},
        {"bits": -1},
        {"max_error": float("nan")},
        {"error": "0.1"},
        {"codec": "zip"},
        {"threads": 0},
        {"codec": "tkv1", "lane_ch": 24},
        {"codec": "tkv1", "max_error": 1e-12},
    ],
    ids=str,
)
def test_bad_options(small, options):
    with pytest.raises(KVCodecError):
        compress(small, **options)


@pytest.mark.parametrize("rope", ROPES.values(), ids=ROPES)
@pytest.mark.parametrize("start", [0, 1_000_000])
def test_the_right_rope_saves_bits_and_a_wrong_one_is_harmless(rope, start, codec, device):
    keys = rotated(real(2, 200, 64) + 500, rope, start).to(device)
    sizes = []
    for hint in (rope, None, Rope(frequencies=[0.1] * 99)):
        data = compress(KVCache([keys], rope=hint, start=start), codec=codec, max_error=0.1)
        assert (decompress(data, device=device).keys[0] - keys).abs().max() <= 0.1
        sizes.append(len(data))
    assert sizes[0] < min(sizes[1:])


def test_everything_comes_back_as_it_went_in(codec, device):
    cache = KVCache(
        [real(2, 3, 40, 32).half(), real(1, 9, 7).bfloat16(), real(2, 40, 16).to(FP8[0])],
        [real(2, 3, 40, 8), None, real(2, 40, 16).to(FP8[1])],
        rope=[ROPES["table"], None, Rope(1e6, on_values=True)],
        start=[10, 41, 10],
        key_scale=[None, None, 0.25],
        metadata={"model": "é\x1b", "turns": [1, 2.5, None, {"a": True}]},
    )
    back = round_trip(cache, device, codec=codec, error=0.02)
    for name in ("rope", "start", "key_scale", "value_scale", "metadata", "tokens"):
        assert getattr(back, name) == getattr(cache, name)
    assert back.values[1] is None
    for before, after in zip(arrays(cache), arrays(back), strict=True):
        assert (before.shape, before.dtype) == (after.shape, after.dtype)
        assert rms(before, after) < 0.04


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *FP8], ids=str)
def test_every_finite_number_of_a_type_is_read_and_rounded_like_torch(dtype, codec, device):
    size = 8 * dtype.itemsize
    codes = torch.arange(2**size).to(torch.uint8 if size == 8 else torch.int16).view(dtype)
    numbers = codes.float()[codes.float().abs() <= 65504]
    for low, high in [(0, 2**-12), (2**-12, 2**-4), (2**-4, 2**6), (2**6, 2**16)]:
        x = numbers[(numbers.abs() >= low) & (numbers.abs() < high)].reshape(1, -1, 2)
        data = compress(KVCache([x.to(dtype).to(device)]), codec=codec, max_error=high * 2**-18)
        assert ((decompress(data, dtype="f32").keys[0] - x).abs() <= high * 2**-18).all()
        x = (x * (1 - 0.2 * torch.rand(x.shape))).to(device)
        data = compress(KVCache([x]), codec=codec, max_error=high * 2**-14)
        wide, narrow = (decompress(data, dtype=d, device=device).keys[0] for d in (None, dtype))
        assert same_bits(narrow, wide.cpu().to(dtype))


def test_an_fp8_scale_is_applied_outside_fp8(codec, device):
    keys = (real(2, 50, 32) * 50).to(FP8[0])
    data = compress(KVCache([keys.to(device)], key_scale=0.02), codec=codec, max_error=0.01)
    back = decompress(data, dtype=torch.float32, device=device)
    assert back.key_scale is None
    assert (back.keys[0].cpu() - keys.float() * 0.02).abs().max() <= 0.01


def test_overshoot_is_clamped_but_a_type_too_small_is_an_error(codec, device):
    x = (real(1, 100, 32) * 4e4).clamp(-65504, 65504)
    assert round_trip(KVCache([x.half()]), device, codec=codec).keys[0].isfinite().all()
    with pytest.raises(KVCodecError, match="range of the output type"):
        decompress(compress(KVCache([x * 4]), codec=codec), dtype="f16", device=device)


def test_numpy_sources_and_any_strides_give_the_same_bytes(codec):
    x = real(2, 3, 50, 32)
    expected = compress(KVCache([x]), codec=codec)
    for source in [
        x.numpy(),
        np.asfortranarray(x.numpy()),
        x.numpy().astype(">f4"),
        x.flip(2).numpy()[:, :, ::-1],
        x.transpose(1, 2).contiguous().transpose(1, 2),
        x.repeat_interleave(2, -1)[..., ::2],
        x.clone().requires_grad_(),
    ]:
        assert compress(KVCache([source]), codec=codec) == expected


def test_threads_do_not_change_the_result(sample, codec):
    data = compress(sample, codec=codec, threads=1)
    assert compress(sample, codec=codec, threads=7) == data
    assert_same(decompress(data, threads=1), decompress(data, threads=7))


def test_threads_do_not_change_bytes_that_outgrow_the_first_buffer(sample, codec):
    cache = KVCache([sample.values[3].repeat(1, 8, 1)])
    one, many = (compress(cache, codec=codec, error=0.001, threads=n) for n in (1, 7))
    assert len(one) > cache.keys[0].numel()
    assert one == many


def test_any_buffer_serves_as_data_and_as_output(small, codec, device, tmp_path):
    source = moved(small, device)
    data = compress(source, codec=codec)
    room = kvcodec.max_size(small, codec=codec)
    outs = [bytearray(room), mmap.mmap(-1, room), np.empty(room, np.uint8)]
    outs.append(torch.empty(room, dtype=torch.uint8, device=device))
    outs.append(torch.empty(room + 1, dtype=torch.uint8, pin_memory=device == "cuda")[1:])
    for out in outs:
        assert kvcodec.compress_into(out, source, codec=codec) == len(data)
        assert_same(decompress(out[: len(data)], device=device), decompress(data))
    for out, cause in [(bytearray(len(data) - 1), "too few"), (bytes(room), "read-only")]:
        with pytest.raises(KVCodecError, match=cause):
            kvcodec.compress_into(out, source, codec=codec)
    with pytest.raises(KVCodecError, match="load reads a file"):
        decompress(str(tmp_path))


@pytest.mark.parametrize("tokens", [1, 9, 300])
def test_max_size_holds_for_hostile_values(tokens, codec):
    x = torch.randn(2, tokens, 32).sign() * 2 ** (torch.rand(2, tokens, 32) * 18)
    options = {"codec": codec, "max_error": 0.2}
    assert len(compress(KVCache([x]), **options)) <= kvcodec.max_size(KVCache([x]), **options)


def test_info(small, codec):
    small.metadata = {"a": ["b"]}
    data = compress(small, codec=codec, max_error=0.5)
    kvcodec.info(data).metadata["a"].clear()
    described = kvcodec.info(data)
    assert (described.codec, described.setting) == (codec, {"max_error": 0.5})
    assert (described.layers, described.tokens, described.rope) == (3, 256, Rope(1e5))
    assert described.keys == [((3, 256, 64), "bfloat16")] * 3
    assert (described.ratio, described.metadata) == (small.nbytes / len(data), {"a": ["b"]})


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda x: KVCache([]), "number of layers"),
        (lambda x: KVCache(x), "one array per layer"),
        (lambda x: KVCache([x[0]]), "heads, tokens, dim"),
        (lambda x: KVCache([x.tolist()]), "NumPy array or a torch tensor"),
        (lambda x: KVCache([x.double()]), "float64"),
        (lambda x: KVCache([x[:0]]), "head count"),
        (lambda x: KVCache([x, x], [x]), "2 layers have keys"),
        (lambda x: KVCache([x], [x[:, 1:]]), "tokens of keys"),
        (lambda x: KVCache([x], rope=1e4), "must be a Rope"),
        (lambda x: KVCache([x], start=[0, 0]), "2 entries"),
        (lambda x: KVCache([x], start=-1), "start"),
        (lambda x: KVCache([x], key_scale=2.0), "only fp8"),
        (lambda x: KVCache([x], metadata={1: 2}), "string keys"),
        (lambda x: KVCache([x], metadata=nested(33)), "nest"),
        (lambda x: compress(KVCache([torch.complex(x, x).conj().imag])), "negated view"),
        (lambda x: compress(KVCache([x[None]] * 2, start=[0, 1]), slots=[0]), "same start"),
        (lambda x: compress([x]), "expected a KVCache"),
        (lambda x: decompress(compress(KVCache([x])), device="cuda:99"), "cuda:99"),
    ],
)
def test_bad_caches(make, cause):
    with pytest.raises(KVCodecError, match=cause):
        make(real(1, 5, 8))
