import hashlib
import random

import numpy as np
import pytest
import torch
from support.caches import INDEX, real, same_bits, vector

from kvcodec import KVCodecError, Rope, tkv1
from kvcodec.runtime import cuda
from kvcodec.tkv1 import Batch, Placement, lanes
from kvcodec.tkv1.stream import parse

GPU_STREAMS = [case["stream"] for case in INDEX["streams"] if case["settings"].get("gpu")]


def strided(head_stride, token_stride, base=0):
    return lambda head, token: base + head * head_stride + token * token_stride


def batch_of(stream, shape, t0=0, t1=None, **placement):
    batch = Batch()
    batch.add(stream, Placement(strided(shape[1] * shape[2], shape[2]), **placement), t0, t1)
    return batch


def decoded(batch, shape, device, dtype=torch.float32):
    out = torch.full(shape, torch.nan, dtype=dtype, device=device)
    batch.decode(out.view(-1))
    return out.cpu()


def build(case):
    batch = Batch()
    for add in case["adds"]:
        row = strided(add["head_stride"], add["token_stride"], add["base"])
        placement = Placement(row, add["rope_theta"], add["decode_only"])
        batch.add(vector(add["stream"]), placement, add["t0"], add["t1"])
    return batch


@pytest.mark.parametrize("case", INDEX["batches"], ids=lambda case: case["tables"])
def test_tables_match_the_crate(case):
    batch, expected = build(case), vector(case["tables"])
    for name in ("stream", "lanes", "chans"):
        assert getattr(batch, name).dtype == np.uint32
        assert np.array_equal(getattr(batch, name), expected[name])
    assert batch.scratch_words == case["scratch_words"]
    assert batch.n_lanes * tkv1.LANE_WORDS == len(expected["lanes"])
    assert hashlib.sha256(Batch.prior().tobytes()).hexdigest() == INDEX["prior_sha256"]


def test_a_mixed_batch_writes_its_rows_and_nothing_else(device):
    case = INDEX["batches"][1]
    expected = np.full(90_000, np.nan)
    for add in (add for add in case["adds"] if not add["decode_only"]):
        x = tkv1.decode(vector(add["stream"]), add["t0"], add["t1"])
        if add["rope_theta"]:
            x = Rope(add["rope_theta"]).rotate(x, start=add["t0"])
        head, token, channel = np.indices(x.shape)
        row = strided(add["head_stride"], add["token_stride"], add["base"])
        expected[row(head, token + add["t0"]) + channel] = x
    np.testing.assert_allclose(decoded(build(case), [90_000], device), expected, atol=1e-5)


@pytest.mark.parametrize("name", GPU_STREAMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_equals_the_plain_decoder_bit_for_bit(name, dtype, device):
    expected = torch.from_numpy(tkv1.decode(vector(name)))
    batch = batch_of(vector(name), expected.shape)
    if expected.to(dtype).isinf().any():
        with pytest.raises(KVCodecError, match="range of the output type"):
            decoded(batch, expected.shape, device, dtype)
    else:
        assert same_bits(decoded(batch, expected.shape, device, dtype), expected.to(dtype))


@pytest.mark.parametrize("width", [2, 16, 128])
def test_every_class_and_residuals_of_every_size(width, device):
    x = real(2, 150, 128) * 2 ** (torch.arange(128) % 64 / 4 - 4)
    x[:, 5::17] *= 2 ** torch.arange(9.0)[:, None]
    stream = tkv1.encode(x, kind="v", step=1, sink_div=1, gpu=True, lane_ch=width, prefill=5)
    expected = torch.from_numpy(tkv1.decode(stream))
    assert same_bits(decoded(batch_of(stream, x.shape), x.shape, device), expected)


@pytest.mark.parametrize("start", [0, 1_000_000, 2**31 + 5])
def test_rope_stays_accurate_at_far_positions(start, device):
    stream = vector("gpu_k_hd128.tkv")
    x = tkv1.decode(stream)
    out = decoded(batch_of(stream, x.shape, rope_theta=5e5, start=start), x.shape, device)
    assert np.abs(out.numpy() - Rope(5e5).rotate(x, start=start)).max() < 1e-6 * np.abs(x).max()


def test_rows_from_a_slot_map(device):
    stream = vector("gpu_k_lane16.tkv")
    x = torch.from_numpy(tkv1.decode(stream))
    slots = np.random.default_rng(0).permutation(200)[:150]
    slots[100] = -1
    batch = Batch()
    row = lambda head, t: np.where(slots[t] < 0, -1, (slots[t] * 2 + head) * 64)  # noqa: E731
    batch.add(stream, Placement(row), 70, 140)
    expected = torch.full((200, 2, 64), torch.nan)
    for token in set(range(70, 140)) - {100}:
        expected[slots[token]] = x[:, token]
    assert same_bits(decoded(batch, expected.shape, device), expected)


@pytest.mark.parametrize("offset", [0, 1, 4])
def test_a_range_fits_a_destination_of_just_its_size(offset, device):
    stream = vector("gpu_v.tkv")
    batch = Batch()
    batch.add(stream, Placement(strided(30 * 64, 64, offset - 99 * 64)), 99, 129)
    out = decoded(batch, [offset + 2 * 30 * 64], device)
    assert np.array_equal(out[offset:].view(2, 30, 64), tkv1.decode(stream, 99, 129))
    with pytest.raises(KVCodecError, match="rows need"):
        decoded(batch, [len(out) - 1], device)


def test_offsets_beyond_32_bits_do_not_wrap(device):
    stream, base = vector("gpu_one_token.tkv"), 2**32 + 64
    x = torch.from_numpy(tkv1.decode(stream))
    batch = Batch()
    batch.add(stream, Placement(strided(x.shape[2], 0, base)))
    assert (batch.lanes[5], batch.upper_words[1]) == (64, 1)
    out = torch.empty(base + x.numel(), dtype=torch.float16, device=device)  # never touched whole
    out[:256] = 7
    batch.decode(out)
    assert same_bits(out[base:], x.half().view(-1))
    assert (out[:256] == 7).all()


def test_empty_batches_and_ranges(device):
    assert decoded(Batch(), [4], device).isnan().all()
    for t in (0, 5, 129):
        batch = batch_of(vector("gpu_v.tkv"), (2, 129, 64), t, t)
        assert batch.n_lanes == 2 * (t == 5)
        assert decoded(batch, [4], device).isnan().all()


def test_a_failed_add_changes_nothing():
    stream = vector("gpu_v.tkv")
    batch = batch_of(stream, (2, 129, 64))
    before = [batch.stream, batch.lanes, batch.chans, batch.scratch_words]
    wide = tkv1.encode(real(1, 3, 256), kind="v", step=1, gpu=True)
    even = Placement(strided(0, 64))
    for arguments in [
        (stream[:-1], even),
        (vector("cpu_v.tkv"), even),
        (wide, even),
        (stream, even, 0, 130),
        (stream, Placement(strided(0, 64, -5))),
        (stream, Placement(strided(0, 0.5))),
        (stream, Placement(lambda head, token: np.arange(3))),
        (stream, Placement(strided(0, 64), rope_theta=-1)),
    ]:
        with pytest.raises(KVCodecError):
            batch.add(*arguments)
    after = [batch.stream, batch.lanes, batch.chans, batch.scratch_words]
    assert all(map(np.array_equal, before, after))


@pytest.mark.parametrize("decode_only", [False, True])
def test_damaged_lanes_are_noticed_and_stay_in_their_rows(decode_only, device):
    stream, rng = vector("gpu_k_lane16.tkv"), random.Random(0)
    offsets, lengths = parse(stream).offsets, parse(stream).lengths
    for trial in range(40):
        damaged, lane = bytearray(stream), rng.randrange(len(offsets))
        at, length = int(offsets[lane]), int(lengths[lane])
        if trial < 3:
            fills = [b"\0" * length, b"\xff" * length, rng.randbytes(length)]
            damaged[at : at + length] = fills[trial]
        else:
            damaged[at + rng.randrange(length)] ^= 1 << rng.randrange(8)
        out = torch.zeros(3, 2 * 150 * 64, device=device)
        with pytest.raises(KVCodecError, match="damaged"):
            batch_of(damaged, (2, 150, 64), rope_theta=1e5, decode_only=decode_only).decode(out[1])
        assert not out[::2].any()
        assert not (decode_only and out.any())


@pytest.mark.parametrize(("processors", "shared"), [(1, 50_176), (132, 115_712), (4, 1024)])
def test_the_gpu_schedule_covers_each_lane_once_in_disjoint_memory(processors, shared):
    batch = Batch()
    for name in GPU_STREAMS * 9:
        batch.add(vector(name), Placement(strided(0, 0)))
    packed = batch._pack()
    gpu = cuda.Gpu(None, 90, processors, shared + 1024, shared)
    order, warps, grid = lanes.schedule(packed, gpu)
    seen = []
    for block in warps:
        free = 0
        for first, count, offset in (warp for warp in block.tolist() if warp[1]):
            members = order[first : first + count]
            assert offset >= free
            free = offset + 32 * int(packed.sides["hot_words"][members].max())
            seen += members.tolist()
        assert 4 * free <= grid.shared <= max(shared, 99 * 1024)
    assert sorted(seen) == list(range(batch.n_lanes))
