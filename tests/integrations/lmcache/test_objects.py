"""The serde's coding, on tensors in LMCache's layouts. tests/engines has the real LMCache."""

import json
from types import SimpleNamespace as Fields

import pytest
import torch
from support.caches import ROOT, real, rms, same_bits
from support.lmcache import decoded, encoded

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope
from kvcodec.errors import UnknownFormatError
from kvcodec.integrations.lmcache.heads import Heads
from kvcodec.integrations.lmcache.objects import ObjectCoder, name_of

LLAMA = {"model_type": "llama", "hidden_size": 576, "num_attention_heads": 9, "rope_theta": 1e5}
LOSSLESS = {"lossless": True, "pad": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    (directory / "config.json").write_text(json.dumps(LLAMA))
    return str(directory)


def as_object(cache, layout):
    keys, values = (torch.stack(arrays).transpose(1, 2) for arrays in (cache.keys, cache.values))
    if layout == "planes":
        return torch.stack([keys, values]).flatten(3)
    rows = torch.cat([keys, values], -1).flatten(2)
    return rows[None] if layout == "one plane" else rows


def values_of(group, layout):
    return group[1] if layout == "planes" else group.unflatten(-1, (3, 2, 64))[..., 1, :]


@pytest.mark.parametrize("layout", ["planes", "one plane", "no plane axis"])
def test_by_default_an_object_is_exactly_a_quarter(small, model, layout):
    group = as_object(small, layout)
    stored = encoded({"model": model}, group)
    assert len(stored) * 4 == group.nbytes
    end = 16 + int.from_bytes(stored[8:16].numpy().tobytes(), "little")
    assert end < len(stored) and not stored[end:].any()
    [back] = decoded({"model": model}, stored, group)
    values = values_of(group, layout)
    assert rms(values_of(back, layout), values) < 0.075 * rms(values, values * 0)
    assert rms(back, group) < 0.05 * rms(group, group * 0)


def test_rope_helps_at_any_position(small, model, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"alibi": True}))
    first = as_object(small, "planes")
    later = first.clone()
    keys = first[0].float().view(-1, 1, 64).numpy()
    later[0] = torch.from_numpy(small.rope.rotate(keys, start=9984)).view_as(first[0])

    def error(group, model):
        options = {"model": model}
        return rms(decoded(options, encoded(options, group), group)[0][0], group[0])

    assert error(later, model) == pytest.approx(error(first, model), rel=0.03)
    assert error(later, model) < 0.9 * error(later, str(tmp_path))


def test_without_padding_only_the_coded_bytes_are_stored(small, model):
    group, options = as_object(small, "planes"), {"model": model, "max_error": 0.25, "pad": False}
    stored = encoded(options, group.float())
    assert len(stored) < group.nbytes / 3
    assert (decoded(options, stored, group.float())[0] - group).abs().max() <= 0.25


def test_lossless_keeps_any_bits_of_several_groups(small):
    noise = torch.randint(0, 256, (1, 2, 256, 1320), dtype=torch.uint8)
    groups = [as_object(small, "planes"), noise, noise.view(torch.float16), noise.view(torch.int32)]
    for some in (groups, groups[1:2], [noise[:, :, :1].contiguous()]):
        assert all(map(same_bits, decoded(LOSSLESS, encoded(LOSSLESS, *some), *some), some))


def test_bytes_are_rounded_only_if_they_are_said_to_be_fp8(model):
    numbers = real(2, 2, 256, 192).to(torch.float8_e4m3fn)
    group, options = numbers.view(torch.uint8), {"model": model, "fp8": "e4m3"}
    with pytest.raises(KVCodecError, match='"fp8"'):
        encoded({"model": model}, group)
    with pytest.raises(KVCodecError, match="torch.int8"):
        encoded(options, group.view(torch.int8))
    [back] = decoded(options, encoded(options, group), group)
    assert rms(back.view(numbers.dtype).float(), numbers.float()) < 0.1


def test_an_mla_row_is_a_latent_and_a_key():
    config = LLAMA | {"model_type": "deepseek_v3", "kv_lora_rank": 512, "qk_rope_head_dim": 64}
    cache = Heads(config).cache_of([torch.zeros(1, 2, 256, 576)])
    assert cache.rope == Rope(1e5, interleaved=True, on_values=True)
    latent, key = torch.stack(cache.keys), torch.stack(cache.values)
    assert (latent.shape, key.shape) == ((2, 1, 256, 512), (2, 1, 256, 64))


def test_wrong_objects_are_never_served(small, model):
    group, options = as_object(small, "planes"), {"model": model}
    stored = encoded(options, group)
    flipped, overlong = stored.clone(), stored.clone()
    flipped[len(stored) // 2] ^= 1
    overlong[8:16] = 255
    for bad, like, name, message in [
        (flipped, group, "key", "checksum"),
        (overlong, group, "key", "damaged"),
        (stored[:-20_000], group, "key", "cut short"),
        (stored[:5], group, "key", "cut short"),
        (group.view(torch.uint8).flatten(), group, "key", "did not write"),
        (stored, group, "another key", "another key or shape"),
        (stored, group.half(), "key", "another key or shape"),
        (stored, group[:, :, :-1], "key", "another key or shape"),
        (encoded(LOSSLESS, group), group, "key", "another key or shape"),
        (stored[:16].index_fill(0, torch.tensor(0), 0), group, "key", "did not write"),
        (stored.index_fill(0, torch.tensor(4), 0), group, "key", "did not write"),
    ]:
        with pytest.raises(KVCodecError, match=message):
            decoded(options, bad, like, name=name)


def test_an_objects_name_has_every_field_of_its_key():
    key = Fields(chunk_hash=b"\xab", model_name="m", kv_rank=1, object_group_id=2, cache_salt="s")
    assert name_of(key) == "('ab', 'm', 1, 2, 's')"  # stored objects hold its hash


def test_there_is_room_for_noise_that_coding_would_make_larger(model):
    noise = torch.randn(2, 4, 256, 192, generator=torch.Generator().manual_seed(0))
    noise, options = noise.to(torch.float8_e4m3fn), {"model": model, "error": 0.002, "pad": False}
    stored = encoded(options, noise)
    assert noise.nbytes < len(stored) < 1.01 * noise.nbytes
    assert torch.equal(decoded(options, stored, noise)[0].float(), noise.float())


@pytest.mark.parametrize("version_at", [4, 20], ids=["of the frame", "of the .kvc"])
def test_a_later_version_is_refused_as_such_and_nothing_is_written(small, version_at):
    group = as_object(small, "planes")
    stored, destination = encoded(LOSSLESS, group), torch.zeros_like(group)
    stored[version_at] = 99
    with pytest.raises(UnknownFormatError, match="version 99.*newer kvcodec"):
        ObjectCoder(LOSSLESS).decode(stored, [destination], "key")
    assert not destination.any()


@pytest.mark.parametrize("lossless", [True, False])
def test_a_destination_with_gaps_is_filled_itself(small, model, lossless):
    group, options = as_object(small, "planes"), LOSSLESS if lossless else {"model": model}
    destination = torch.zeros_like(group.repeat(1, 2, 1, 1))[:, : group.shape[1]]
    ObjectCoder(options).decode(encoded(options, group), [destination], "key")
    assert rms(destination, group) < 0.05 * rms(group, group * 0)


@pytest.mark.parametrize(
    "part",
    [
        lambda keys, values: (keys, None),
        lambda keys, values: (keys, [*values[:-1], None]),
        lambda keys, values: (keys[:-1], values[:-1]),
        lambda keys, values: ([x[:, :-1] for x in keys], [x[:, :-1] for x in values]),
    ],
    ids=["no values", "a layer without values", "a layer short", "a token short"],
)
def test_an_object_that_would_fill_only_a_part_is_no_hit(small, model, part):
    group, options = as_object(small, "planes"), {"model": model}
    stored = encoded(options | {"error": 0.07, "pad": False}, group)
    whole = kvcodec.decompress(stored[16:])
    data = kvcodec.compress(KVCache(*part(whole.keys, whole.values), metadata=whole.metadata))
    framed = stored[:8].numpy().tobytes() + len(data).to_bytes(8, "little") + data
    with pytest.raises(KVCodecError, match="damaged"):
        decoded(options, torch.frombuffer(bytearray(framed), dtype=torch.uint8), group)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((2, 1, 256, 100), "heads of 64"),
        ((256, 128), "not a known KV layout"),
        ((3, 1, 256, 128), "not a known KV layout"),
        ((2, 0, 256, 128), "not a known KV layout"),
    ],
)
def test_unknown_shapes_are_refused(model, shape, message):
    with pytest.raises(KVCodecError, match=message):
        encoded({"model": model}, torch.zeros(shape))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'needs "model"'),
        ({"model": "/no/such/model"}, "cannot read the config"),
        ({"lossless": True}, "sizes vary"),
        ({"error": 0.1}, "sizes vary"),
        ({"bits": 4, "error": 0.1}, "exclude each other"),
        ({"bits": "4"}, "finite number"),
        ({"pad": "false"}, "true or false"),
        ({"profile": "p"}, "unknown option 'profile'"),
        ({**LOSSLESS, "fp8": "e3m4"}, '"e4m3" or "e5m2"'),
        ({**LOSSLESS, "threads": 0}, "threads"),
        ({**LOSSLESS, "max_workers": 10**6}, "max_workers"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(KVCodecError, match=message):
        ObjectCoder(options)


@pytest.mark.parametrize("hybrid", [{"layer_types": ["linear_attention"]}, {"mamba_d_state": 16}])
def test_a_recurrent_state_is_not_rounded(hybrid):
    with pytest.raises(KVCodecError, match='use "lossless"'):
        Heads(LLAMA | hybrid)


def test_version_1_still_decodes():
    stored = bytearray((ROOT / "tests/data/golden/v1_lmcache_object.bin").read_bytes())
    group = torch.arange(256.0).view(2, 2, 8, 8).bfloat16()
    [back] = decoded(LOSSLESS, torch.frombuffer(stored, dtype=torch.uint8), group)
    assert same_bits(back, group)
