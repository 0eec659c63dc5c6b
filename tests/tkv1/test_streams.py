import hashlib
import math
import random
import re
import struct

import numpy as np
import pytest
from support.caches import INDEX, vector

from kvcodec import KVCodecError, tkv1
from kvcodec.tkv1.stream import parse

each_stream = pytest.mark.parametrize("case", INDEX["streams"], ids=lambda case: case["stream"])
each_layout = pytest.mark.parametrize("gpu", [False, True])


@each_stream
@pytest.mark.parametrize("threads", [1, 3])
def test_matches_the_crate_both_ways(case, threads, path):
    stream = vector(case["stream"])
    assert tkv1.encode(vector(case["input"]), threads=threads, **case["settings"]) == stream
    decoded = tkv1.decode(stream, threads=threads)
    assert hashlib.sha256(decoded.tobytes()).hexdigest() == case["decoded_sha256"]


@each_layout
def test_threads_do_not_change_a_long_stream(gpu):
    x = np.tile(vector("values.npy"), (2, 9, 1))
    one, many = (tkv1.encode(x, kind="v", step=0.2, gpu=gpu, threads=n) for n in (1, 5))
    assert one == many
    assert np.array_equal(tkv1.decode(one, threads=1), tkv1.decode(one, threads=5))


@pytest.mark.parametrize("case", INDEX["rates"])
def test_rate_targets_match_the_crate(case):
    assert tkv1.step_for_bpv(vector(case["input"]), case["bpv"], **case["settings"]) == case["step"]


@pytest.mark.parametrize("case", [c for c in INDEX["streams"] if "prefill" in c["settings"]])
@pytest.mark.parametrize("stride", [1, 7, 200])
def test_appending_gives_the_same_stream(case, stride):
    x, settings = vector(case["input"]), dict(case["settings"])
    prefill = settings.pop("prefill")
    encoder = tkv1.Encoder(x[:, :prefill], **settings)
    for at in range(prefill, x.shape[1], stride):
        encoder.append(x[:, at : at + stride])
        if at % 3 == 0:
            assert tkv1.decode(encoder.to_bytes()).shape[1] == encoder.tokens
    assert encoder.to_bytes() == vector(case["stream"])


@pytest.mark.parametrize("bad", [np.nan, 1e9])
def test_a_refused_append_changes_nothing(bad):
    x = vector("values.npy")
    encoder = tkv1.Encoder(x[:, :10], kind="v", step=0.2)
    with pytest.raises(KVCodecError, match="token 10|too small"):
        encoder.append(np.full_like(x[:, :1], bad))
    with pytest.raises(KVCodecError, match="takes"):
        encoder.append(x[:1, :1])
    encoder.append(x[:, 10:])
    assert encoder.to_bytes() == tkv1.encode(x, kind="v", step=0.2, prefill=10)


@each_stream
def test_token_ranges(case):
    stream = vector(case["stream"])
    whole, rng = tkv1.decode(stream), random.Random(0)
    tokens = whole.shape[1]
    ranges = [sorted(rng.choices(range(tokens + 1), k=2)) for _ in range(6)]
    for t0, t1 in [(0, 0), (tokens, tokens), (tokens - 1, tokens), *ranges]:
        assert np.array_equal(tkv1.decode(stream, t0, t1), whole[:, t0:t1])


@pytest.mark.parametrize("wanted", [(-1, 3), (5, 4), (0, 130), (0.5, 3)])
def test_bad_ranges(wanted):
    with pytest.raises(KVCodecError, match="token range"):
        tkv1.decode(vector("gpu_v.tkv"), *wanted)


@pytest.mark.parametrize("seed", range(40))
def test_the_error_is_at_most_half_a_step(seed):
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    hd, step = rng.choice([2, 6, 64, 256]), 10 ** rng.uniform(-3, 1)
    x = noise.standard_t(3, (rng.randint(1, 3), rng.randint(1, 70), hd)).astype(np.float32)
    settings = {
        "gpu": rng.random() < 0.5,
        "ar": rng.random() < 0.5,
        "block": rng.choice([1, 5, 128, 2**63]),
        "sink": rng.choice([0, 4, 2**40]),
        "sink_div": rng.choice([1, 3, 16]),
        "lane_ch": rng.choice([0, 2, hd]),
    }
    back = tkv1.decode(tkv1.encode(x, kind="v", step=step, **settings))
    assert np.abs(back - x).max() <= step / 2 + 1e-6 * (step + np.abs(x).max())


@each_layout
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_names_the_place_of_a_value_that_is_not_finite(gpu, bad):
    x = vector("values.npy").copy()
    x[1, 77, 5] = bad
    with pytest.raises(KVCodecError, match="head 1, token 77, channel 5"):
        tkv1.encode(x, kind="v", step=0.2, gpu=gpu)


@each_layout
@pytest.mark.parametrize("token", [0, 50])
@pytest.mark.parametrize("step", [1e-3, 1e-60])
def test_a_far_value_gives_the_smallest_step_that_works(gpu, token, step):
    x = vector("values.npy").copy()
    x[0, token, 3] = 1e7
    with pytest.raises(KVCodecError, match="smallest step") as refusal:
        tkv1.encode(x, kind="v", step=step, gpu=gpu)
    smallest = float(re.search(r"works is (\S+)", str(refusal.value))[1])
    back = tkv1.decode(tkv1.encode(x, kind="v", step=smallest, gpu=gpu))
    assert np.abs(back - x).max() <= smallest / 2 + 1
    with pytest.raises(KVCodecError):
        tkv1.encode(x, kind="v", step=0.99 * smallest, gpu=gpu)


def test_a_rate_that_cannot_be_met_names_the_nearest():
    x = vector("values.npy")
    with pytest.raises(KVCodecError, match="nearest rate") as refusal:
        tkv1.step_for_bpv(x, 0.01, kind="v")
    nearest = float(str(refusal.value).split()[-1])
    step = tkv1.step_for_bpv(x, nearest, kind="v")
    assert 0.01 < 8 * len(tkv1.encode(x, kind="v", step=step)) / x.size <= nearest


@each_layout
def test_zero_tokens(gpu):
    x = vector("values.npy")
    encoder = tkv1.Encoder(x[:, :0], kind="v", step=0.2, gpu=gpu)
    assert tkv1.decode(encoder.to_bytes()).shape == (2, 0, 64)
    assert not any(table.any() for table in parse(encoder.to_bytes()).header.channels)
    encoder.append(x)
    assert encoder.to_bytes() == tkv1.encode(x, kind="v", step=0.2, gpu=gpu)


@pytest.mark.parametrize(
    "settings",
    [
        *({"step": step} for step in (0, -1, math.nan, math.inf, "1")),
        *({"theta": theta} for theta in (0, math.nan)),
        *({"lane_ch": width, "gpu": True} for width in (1, 24, 128, -2)),
        {"block": 0},
        {"sink": -1},
        {"sink_div": 0},
        {"kind": "q"},
        {"kind": "k", "gpu": True},
        {"prefill": -1},
        {"step": 1e60, "gpu": True},
    ],
    ids=str,
)
def test_bad_settings(settings):
    with pytest.raises(KVCodecError):
        tkv1.encode(vector("values.npy"), **{"kind": "v", "step": 0.2} | settings)


@pytest.mark.parametrize("shape", [(2, 3, 5), (3, 4), (0, 3, 4), (1, 3, 0)])
def test_bad_shapes(shape):
    with pytest.raises(KVCodecError):
        tkv1.encode(np.zeros(shape, np.float32), kind="v", step=1)


@pytest.mark.parametrize("name", ["cpu_ties.tkv", "gpu_spiky.tkv"])
def test_every_truncation_and_any_extension_is_refused(name):
    stream = vector(name)
    for damaged in [stream[:size] for size in range(len(stream))] + [stream + b"\0"]:
        with pytest.raises(KVCodecError):
            tkv1.decode(damaged)


@pytest.mark.parametrize("name", ["cpu_v.tkv", "gpu_k.tkv", "gpu_k_lane16.tkv"])
def test_flipped_bits_in_substreams_are_noticed(name, path):
    stream, rng = vector(name), random.Random(0)
    for _ in range(200):
        damaged = bytearray(stream)
        damaged[rng.randrange(parse(stream).offsets[0], len(stream))] ^= 1 << rng.randrange(8)
        with pytest.raises(KVCodecError):
            tkv1.decode(damaged)


def test_a_shortened_substream_is_refused():
    stream = vector("gpu_v.tkv")
    at, length = int(parse(stream).offsets[-1]), int(parse(stream).lengths[-1])
    with pytest.raises(KVCodecError, match="inconsistent"):
        tkv1.decode(stream[: at - 1] + bytes([length - 1]) + stream[at:-1])


@pytest.mark.parametrize(
    ("name", "flag"), [("cpu_v.tkv", 32), ("cpu_v.tkv", 16), ("gpu_k.tkv", 2), ("gpu_v.tkv", 128)]
)
def test_unknown_and_contradictory_flags(name, flag):
    stream = bytearray(vector(name))
    stream[4] |= flag
    with pytest.raises(KVCodecError, match="damaged"):
        tkv1.decode(stream)


@pytest.mark.parametrize(
    ("heads", "block", "tokens"),
    [
        (b"\xff\xff\x3f", b"\x01", b"\x01"),
        (b"\x01", b"\x01", b"\xff\xff\xff\xff\x07"),
        (b"\x01", b"\xff\xff\xff\xff\x07", b"\xff\xff\xff\xff\x07"),
        (b"\x01", b"\x01", b"\xff" * 11),
    ],
)
def test_claims_are_held_against_the_bytes_present(heads, block, tokens):
    start = b"TKV1\x01" + heads + b"\x02" + struct.pack("<dd", 1e5, 1) + b"\x04\x10"
    with pytest.raises(KVCodecError, match="claims|64 bits"):
        tkv1.decode(start + block + tokens + b"\0\x80" * 2 + b"\x04\0\0\0\0")


def test_the_cheapest_stream_is_within_that_bound():
    x = np.zeros((1, 40_000, 64), np.float32)
    stream = tkv1.encode(x, kind="v", step=1, block=2**20)
    assert len(stream) < 800
    assert np.array_equal(tkv1.decode(stream), x)
