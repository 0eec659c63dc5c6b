"""Lanes that are coded side by side must give what the plain coders give, one at a time."""

import random

import numpy as np
import pytest
import torch
from support.caches import INDEX, real, same_bits, vector

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, tkv1
from kvcodec.tkv1 import Batch, Placement
from kvcodec.tkv1.blocks import BlockEncoder
from kvcodec.tkv1.settings import Settings
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.stream import parse


def plainly(call, *arguments, **keywords):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("KVCODEC_CPU", "portable")
        return call(*arguments, **keywords)


def through_a_batch(stream, shape, device):
    _, tokens, hd = shape
    batch, out = Batch(), torch.full(shape, torch.nan, device=device)
    batch.add(stream, Placement(lambda head, token: (head * tokens + token) * hd))
    batch.decode(out.view(-1))
    return out.cpu().numpy()


def surprising(heads, tokens):
    """Its models grow sure of one decision after another, which then turns out the other way.

    Such values take the most bytes, and so try the coders' windows and carries.
    """
    rng, x = np.random.default_rng(0), np.zeros((heads, tokens, 64), np.float32)
    x[:, tokens // 4 :] = 2.0 ** (np.arange(heads) % 6)[:, None, None] // 2
    far = rng.random(x.shape) < 0.002
    far[:, :8] = False
    return np.where(
        far, np.rint(2 ** rng.uniform(0, 22, x.shape)) * rng.choice([-1, 1], x.shape), x
    )


def substreams(stream):
    _, data, _, offsets, lengths = parse(stream)
    return [data[at:][:length].tobytes() for at, length in zip(offsets, lengths, strict=True)]


@pytest.mark.parametrize(
    "case", [c for c in INDEX["streams"] if c["settings"].get("gpu")], ids=lambda c: c["stream"]
)
def test_the_crates_streams_with_enough_heads_to_fill_a_bundle(case, device):
    expected, copies = vector(case["stream"]), (33, 1, 1)
    x = np.tile(vector(case["input"]), copies)
    stream, own = tkv1.encode(x, **case["settings"]), substreams(expected)
    in_block = parse(expected).header.settings.substreams_per_block
    blocks = [own[first : first + in_block] for first in range(0, len(own), in_block)]
    assert substreams(stream) == [each for block in blocks for each in block * copies[0]]
    values = np.tile(plainly(tkv1.decode, expected), copies)
    assert np.array_equal(tkv1.decode(stream), values)
    assert np.array_equal(through_a_batch(stream, x.shape, device), values)


@pytest.mark.parametrize("seed", range(24))
def test_streams_of_any_shape_and_setting(seed, path):
    rng = random.Random(seed)
    hd, lane_ch = rng.choice([(2, 2), (12, 6), (48, 24), (64, 16), (80, 80), (128, 128), (256, 32)])
    x = real(rng.randint(1, 12), rng.randint(1, 300), hd, skip=seed).numpy()
    x *= np.float32(2) ** np.random.default_rng(seed).integers(0, rng.choice([1, 12]), hd)
    x = x.astype(np.float32)
    settings = Settings(
        kind="v",
        heads=len(x),
        hd=hd,
        step=10 ** rng.uniform(-1.5, 1),
        gpu=True,
        lane_ch=lane_ch,
        ar=rng.random() < 0.7,
        block=rng.choice([1, 7, 50, 128]),
        sink=rng.choice([0, 4, 60, 2**40]),
        sink_div=rng.choice([1, 3, 16]),
    )
    statistics, position = Statistics.of(x, x.shape[1], settings, 1), rng.choice([0, 3])
    assert all(map(np.array_equal, statistics, plainly(Statistics.of, x, x.shape[1], settings, 1)))
    blocks = BlockEncoder(settings, statistics, threads=rng.choice([1, 3]))
    coded, expected = blocks.encode(x, position), plainly(blocks.encode, x, position)
    assert all(map(np.array_equal, coded[1:], expected[1:]))

    options = {name: value for name, value in vars(settings).items() if name not in ("heads", "hd")}
    stream = tkv1.encode(x, **options)
    t0, t1 = sorted(rng.choices(range(x.shape[1] + 1), k=2))
    assert np.array_equal(tkv1.decode(stream, t0, t1), plainly(tkv1.decode, stream)[:, t0:t1])


@pytest.mark.parametrize("sink_div", [2, 98])
def test_ties_round_as_in_a_division(sink_div, path):
    x = 49 * torch.randint(-20, 21, (11, 60, 8))  # 49 times its rounded reciprocal is not 1.
    x, options = torch.cat([x, -x], 1), {"kind": "v", "gpu": True, "step": 98, "sink_div": sink_div}
    assert tkv1.encode(x, **options) == plainly(tkv1.encode, x, **options)


def test_the_costliest_values(device):
    x, options = surprising(12, 200), {"step": 1, "sink_div": 1, "prefill": 8, "block": 200}
    stream = plainly(tkv1.encode, x, kind="v", gpu=True, **options)
    assert tkv1.encode(x, kind="v", gpu=True, **options) == stream
    assert np.array_equal(tkv1.decode(stream), x)
    assert np.array_equal(through_a_batch(stream, x.shape, device), x)


@pytest.mark.parametrize("far", [2**24 - 1, 1 - 2**24, 2**24, -(2**24), 2**32, 1e30])
def test_the_limit_of_the_integers(far, device):
    x = np.zeros((11, 9, 4), np.float32)
    x[3, 6, 1] = far
    options = {"kind": "v", "gpu": True, "step": 1, "sink_div": 1, "prefill": 4}
    if abs(far) < 2**24:
        assert np.array_equal(through_a_batch(tkv1.encode(x, **options), x.shape, device), x)
    else:
        with pytest.raises(KVCodecError, match="too small"):
            tkv1.encode(x, **options)


@pytest.mark.parametrize("residual", [2**10, 2**18], ids=["beyond 24 bits", "wraps 32 bits"])
def test_an_integer_that_is_too_far_is_damage(residual, device):
    x = np.zeros((11, 9, 4), np.float32)
    x[3, 6, 1] = residual
    stream = tkv1.encode(x, kind="v", gpu=True, step=1, sink_div=1, prefill=4, ar=False)
    at = 24  # of `sink_div`, which becomes 2^14
    assert stream[at] == 1
    stream = stream[:at] + b"\x80\x80\x01" + stream[at + 1 :]
    for decode in (tkv1.decode, lambda data: through_a_batch(data, x.shape, device)):
        with pytest.raises(KVCodecError, match="inconsistent"):
            decode(stream)


@pytest.mark.parametrize("change", [-1, 1])
def test_a_substream_of_another_length_is_damage(change, device):
    x = real(11, 5, 8)
    stream = tkv1.encode(x, kind="v", gpu=True, step=0.3)
    for at, length in zip(parse(stream).offsets, parse(stream).lengths, strict=True):
        own = (stream[at : at + length] + b"\0")[: length + change]
        damaged = stream[: at - 1] + bytes([len(own)]) + own + stream[at + length :]
        with pytest.raises(KVCodecError, match="inconsistent"):
            through_a_batch(damaged, x.shape, device)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2], ids=str
)
@pytest.mark.parametrize(
    "rope",
    [Rope(1e4), Rope(1e4, interleaved=True), Rope(1e4, dim=32)],
    ids=["all", "pairs", "part"],
)
def test_whole_caches(rope, dtype, path):
    tiny = real(3, 200, 96, skip=7) * 2e-5  # whose f16 are subnormal
    cache = KVCache([real(3, 200, 96).to(dtype)], [tiny.to(dtype)], rope=rope, start=70_000)
    data = kvcodec.compress(cache, codec="tkv1", lane_ch=48)
    assert data == plainly(kvcodec.compress, cache, codec="tkv1", lane_ch=48)
    back, expected = kvcodec.decompress(data), plainly(kvcodec.decompress, data)
    assert same_bits(back.keys[0], expected.keys[0])
    assert same_bits(back.values[0], expected.values[0])
