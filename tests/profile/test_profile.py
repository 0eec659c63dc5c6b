"""Coding with a profile, on a small random model."""

import json
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from support import mixing_reference
from support.caches import (
    ROOT,
    arrays,
    assert_same,
    moved,
    pieces_of,
    real,
    resealed,
    rms,
)
from support.calibration import PROSE, by_bytes, error_between, sliced, tiny_cache, tiny_model
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError, Profile, calibrate, compress, decompress
from kvcodec.coding import uploads
from kvcodec.evaluation.texts import python_source
from kvcodec.files import compress_file
from kvcodec.mixing import batching
from kvcodec.profile import decoding


@pytest.fixture(scope="module")
def profile():
    return calibrate(
        tiny_model(), by_bytes, [python_source("heapq.py")], preset="small", windows=12
    )


@pytest.fixture(scope="module")
def cache():
    return tiny_cache()


@pytest.mark.parametrize("writer", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_any_device_decodes_like_the_reference(cache, profile, writer, device):
    data = compress(moved(cache, writer), profile=profile, bits=4)
    back = decompress(data, profile=profile, device=device, dtype="f32")
    tolerance = 1e-5 if device == "cpu" else 2e-3  # the same in the last layer as in the first
    for got, expected in zip(arrays(back), mixing_reference.decode(data, profile), strict=True):
        assert rms(got, expected) < tolerance * expected.std()
    assert error_between(back, cache) < 0.15
    assert rms(back.values[3][:, :, 0], cache.values[3][:, :, 0]) < 1e-4 * cache.values[3].std()


@pytest.mark.parametrize("group", [1, 3, 7])
def test_layers_are_coded_alike_in_groups_of_any_size(cache, profile, group, device, monkeypatch):
    expected = decompress(compress(cache, profile=profile, kl=0.01), profile=profile, dtype="f32")
    make = batching._Shape.encoder
    monkeypatch.setattr(
        batching._Shape,
        "encoder",
        lambda own, measured, size: make(own, measured, size._replace(group=group)),
    )
    for name in ("_CPU_GROUP", "_GPU_GROUP"):
        monkeypatch.setattr(decoding, name, group)
    data = compress(moved(cache, device), profile=profile, kl=0.01)
    back = decompress(data, profile=profile, device=device, dtype="f32")
    assert error_between(back, cache) == pytest.approx(error_between(expected, cache), rel=0.03)
    assert error_between(back, decompress(data, profile=profile, dtype="f32")) < 2e-3


@pytest.mark.parametrize("group", [1, 2, 8])
def test_uploads_batches_and_groups_decode_like_the_reference(group, device, monkeypatch):
    """With a depth of 1, a group is predicted from a layer that it is about to overwrite."""
    cache = KVCache([real(3, 2, 700, 32, skip=99 * n) for n in range(5)])
    profile = random_profile(cache, depth=1, weighing=True)
    data = compress(cache, profile=profile)
    monkeypatch.setattr(uploads, "MIN_UPLOAD_BYTES", 8)
    for kind in ("CPU", "GPU"):
        monkeypatch.setattr(decoding, f"_{kind}_GROUP", group)
        monkeypatch.setattr(decoding, f"_{kind}_BLOCKS", 2)
    back = decompress(data, profile=profile, device=device, verify=False)
    for got, expected in zip(back.keys, mixing_reference.decode(data, profile), strict=True):
        assert rms(got, expected) < 2e-3 * expected.std()


@pytest.mark.parametrize(
    ("tokens", "strip", "spikes", "steps", "is_kept"),
    [
        (256, 1, 100, 2, False),
        (256, 1, 150, 2, True),
        (256, 1, 1, 30, True),
        (72, 1, 7, 2, True),
        (256, 0, 1, 2, True),
    ],
)
def test_trailing_rows_are_dropped_only_if_late_axes_hold_little(
    tokens, strip, spikes, steps, is_kept, device
):
    """The basis follows some early tokens, so the late ones' spikes stay in their own rows."""
    rows = torch.full((1, tokens, 256), 6.0)
    early = 3 * torch.randn(8, 256, generator=torch.Generator().manual_seed(0))
    rows[0, 8:24] += torch.cat([early, -early])  # which leaves the mean as it is
    profile = random_profile(KVCache([rows]))
    step, features = profile.matrices("cpu", torch.float32)[0].axes.max(1)
    late = tokens - 1 - torch.arange(spikes)
    spiked = (0, late, features[128 * strip + late % 128])
    rows[spiked] += steps * step[0]
    data = compress(KVCache([rows.to(device)]), profile=profile)
    errors = (decompress(data, profile=profile).keys[0] - rows)[spiked].abs() / step[0]
    assert errors.max() < 1 if is_kept else errors.min() > 1


def test_one_profile_serves_every_rate(cache, profile, device):
    errors = []
    for bits in (0.6, 1.5, 6):
        data = compress(moved(cache, device), profile=profile, bits=bits)
        assert 0.97 * bits < kvcodec.info(data).bits_per_value <= bits
        back = decompress(data, profile=profile, device=device)
        assert back.layout().to_json() == cache.layout().to_json()
        errors.append(error_between(back, cache))
    assert errors[0] > 1.1 * errors[1] > 5 * errors[2]
    fine = {"profile": profile, "kl": 1e-6}
    assert (
        len(compress(cache, profile=profile))
        < len(compress(cache, **fine))
        <= kvcodec.max_size(cache, **fine)
    )


def test_ranges_layers_pages_and_chunks(cache, profile, device):
    one = sliced(cache, 0, 300, 0)
    spans = [(0, 100, 0.001), (100, 100, 0.01), (100, 101, 0.01), (101, 300, 0.3)]
    chunks = [compress(sliced(cache, a, b, 0), profile=profile, kl=kl) for a, b, kl in spans]
    apart = [arrays(decompress(chunk, profile=profile, dtype="f32")) for chunk in chunks]
    expected = torch.stack([torch.cat(parts, 1) for parts in zip(*apart, strict=True)])
    for t0, t1 in [(0, 300), (0, 1), (37, 290), (5, 5)]:
        part = decompress(
            chunks, profile=profile, tokens=(t0, t1), layers=[5, 2], device=device, dtype="f32"
        )
        got = torch.stack(arrays(part)).cpu()
        torch.testing.assert_close(got, expected[[10, 11, 4, 5], :, t0:t1], rtol=0, atol=0.02)

    pages = torch.full((2, 7, 40, 2, 16, 18), torch.nan, dtype=torch.bfloat16, device=device)
    slots = torch.randperm(640, device=device)[:300]
    kvcodec.decompress_into(chunks, *pages, slots=slots, profile=profile)
    rows = pages[:, :, slots // 16, :, slots % 16].movedim(0, 3)
    assert rms(rows.transpose(0, 1).flatten(0, 1), expected) < 0.005
    assert pages.isfinite().sum() == one.layout().size
    from_pages = compress(KVCache(*pages), slots=slots, profile=profile)
    assert from_pages == compress(KVCache(*rows), profile=profile)


def test_each_token_gets_the_step_that_its_weight_says(device):
    cache = KVCache([real(2, 256, 64, skip=200 * n) for n in range(3)], start=256)
    profile = random_profile(cache, weighing=True)
    first, bias, last = map(torch.from_numpy, profile.importance("cpu"))
    rows = cache.keys[1].transpose(0, 1).flatten(1) - profile.mean("cpu")[128:256]
    weights = 2 ** (((rows @ first + bias).relu() @ last)[:, 0].clamp(-2, 3).round() / 2)
    back = decompress(compress(moved(cache, device), profile=profile, kl=0.001), profile=profile)
    errors = (torch.stack(back.keys) - torch.stack(cache.keys)).square().mean((0, 1, 3)).sqrt()
    assert weights.max() >= 2 * weights.min()
    assert (errors * weights).std() < 0.1 * (errors * weights).mean()


@pytest.mark.parametrize("kl", [0.004, 0.2])
def test_position_0_stays_precise_beside_a_large_bias(kl, device):
    """The keys of pythia and Qwen2 have such channels."""
    bias = 300.0 * (torch.arange(64) == 5)
    cache = KVCache([real(1, 64, 64) + bias])
    unbiased = random_profile(cache)
    profile = Profile(json.loads(unbiased._description.text), unbiased._tensors | {"mean": bias})
    back = decompress(compress(moved(cache, device), profile=profile, kl=kl), profile=profile)
    got, keys = back.keys[0], cache.keys[0]
    assert rms(got[:, 0], keys[:, 0]) < 0.1 * rms(got[:, 4:], keys[:, 4:])


def test_the_golden_profile_of_version_2_still_opens(device):
    golden = ROOT / "tests/data/golden/profile_v2"
    profile = Profile.load(golden / "profile.safetensors")
    back = kvcodec.load(golden / "cache.kvc", profile=profile, device=device)
    assert profile.info().version == 2
    assert error_between(back, kvcodec.load(golden / "decoded.safetensors")) < 2e-3


def test_fp8_scales(cache, profile, device):
    keys, values = (
        [(x.float() * 8).to(torch.float8_e4m3fn) for x in xs] for xs in (cache.keys, cache.values)
    )
    scaled = KVCache(keys, values, key_scale=1 / 8, value_scale=1 / 8)
    data = compress(moved(scaled, device), profile=profile, bits=7)
    assert error_between(decompress(data, profile=profile, device=device), scaled) < 0.05
    assert (
        error_between(decompress(data, profile=profile, device=device, dtype="f32"), cache) < 0.05
    )


def test_decode_only_and_verify(cache, profile, device):
    data = compress(cache, profile=profile)
    ready = kvcodec.plan(data, profile=profile, device=device)
    ready.run(decode_only=True)
    decoded = torch.stack(arrays(decompress(data, profile=profile, device=device, dtype="f32")))
    assert ready.check() == decoded.view(torch.int32).sum().item() % 2**32
    kvcodec.verify(data)
    for at in (len(data) - 1, len(data) // 2):
        flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        for check in (kvcodec.verify, lambda d: decompress(d, profile=profile, device=device)):
            with pytest.raises(KVCodecError, match="checksum"):
                check(flipped)
    header, pieces = pieces_of(data)
    with pytest.raises(KVCodecError, match="size cannot be"):
        decompress(resealed(header, [*pieces[:-1], pieces[-1][2:]]), profile=profile, device=device)


@pytest.mark.gpu
def test_a_graph_captures_the_products_too(cache, profile):
    data = compress(cache, profile=profile)
    ready, out = (
        kvcodec.plan(data, profile=profile),
        decompress(data, profile=profile, device="cuda"),
    )
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ready.run(out.keys, out.values)
    torch._foreach_zero_(arrays(out))
    graph.replay()
    ready.check()
    assert_same(out, decompress(data, profile=profile, device="cuda"))


def test_refusals(cache, profile):
    other = calibrate(tiny_model(1), by_bytes, PROSE, windows=1)
    data = compress(cache, profile=profile)
    assert kvcodec.info(data).profile == profile.hash != other.hash
    spoilt = KVCache([*cache.keys[:6], cache.keys[6] * torch.nan], cache.values)
    for call, cause in [
        (lambda: decompress(data), f"profile {profile.hash}; pass it"),
        (lambda: decompress(data, profile=other), f"this one is {other.hash}"),
        (lambda: decompress([data, compress(sliced(cache, 300, 300))], profile=profile), "differ"),
        (lambda: compress(cache, profile="file"), "cannot read file"),
        (lambda: compress(cache, kl=0.01), "only a profile"),
        (lambda: compress(cache, profile=profile, error=0.1), "kl or bits"),
        (lambda: compress(cache, profile=profile, lossless=True), "kl or bits"),
        (lambda: compress(cache, profile=profile, kl=1e-30), "too fine"),
        (lambda: compress(cache, profile=profile, kl=1e-320), "too fine"),
        (lambda: compress(KVCache(cache.keys[1:], cache.values[1:]), profile=profile), "14 arrays"),
        (
            lambda: compress(
                KVCache(cache.keys, [v[:, :1] for v in cache.values]), profile=profile
            ),
            "0's values",
        ),
        (
            lambda: compress(
                KVCache(cache.keys, cache.values, start=[1] + [0] * 6), profile=profile
            ),
            "same tokens",
        ),
        (lambda: compress(spoilt, profile=profile), "layer 6"),
    ]:
        with pytest.raises(KVCodecError, match=cause):
            call()


def with_a_tensor_of_no_known_type(content):
    end = 8 + int.from_bytes(content[:8], "little")
    offsets = [len(content) - end, len(content) - end + 8]
    extra = {"extra": {"dtype": "ZZ", "shape": [8], "data_offsets": offsets}}
    header = json.dumps(json.loads(content[8:end]) | extra).encode()
    return len(header).to_bytes(8, "little") + header + content[end:] + bytes(8)


def test_keys_that_are_paired_unlike_the_profiles_get_one_warning(cache, caplog):
    profile = random_profile(cache)
    for rope in (cache.rope, None):
        compress(KVCache(cache.keys, cache.values, rope=rope), profile=profile)
    assert not caplog.records
    other = KVCache(cache.keys, cache.values, rope=replace(cache.rope, interleaved=True))
    for t0 in (0, 100):
        compress(sliced(other, t0, t0 + 100), profile=profile)
    (record,) = caplog.records
    assert record.name == "kvcodec" and "RoPE is interleaved, but" in record.message


def test_a_file_whose_keys_are_paired_unlike_the_profiles_is_refused(small, tmp_path):
    neighbours = torch.arange(64).view(2, 32).T.flatten()
    other = KVCache([keys[..., neighbours] for keys in small.keys], small.values)
    kvcodec.save(other, source := tmp_path / "a.safetensors")
    with pytest.raises(KVCodecError, match="compress this file without the profile"):
        compress_file(source, tmp_path / "a.kvc", profile=random_profile(small))


def test_the_file_is_safetensors_with_a_hash(profile, cache, tmp_path):
    profile.save(path := tmp_path / "profile")
    assert "mean" in safetensors.torch.load_file(path)
    assert compress(cache, profile=Profile.load(path)) == compress(cache, profile=profile)
    content = path.read_bytes()
    for bad, cause in [
        (content[:-2] + bytes([content[-2] ^ 1]) + content[-1:], "hash"),
        (content[:-1], "damaged"),
        (content.replace(b'depth\\": 4', b'depth\\": 3'), "do not fit"),
        (content.replace(b'version\\": 2', b'version\\": 1'), "of version 1"),
        (content.replace(b'version\\": 2', b'version\\": 3'), "needs a newer kvcodec"),
        (with_a_tensor_of_no_known_type(content), "do not fit"),
        (safetensors.torch.save({"x": torch.ones(1)}), "no profile"),
    ]:
        path.write_bytes(bad)
        with pytest.raises(KVCodecError, match=cause):
            Profile.load(path)
