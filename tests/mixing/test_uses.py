"""Mixing wherever caches are compressed: chunks in batches, the store, the CLI and the plug-ins."""

import json

import pytest
import torch
from support.caches import SAMPLE, arrays, moved, pieces_of, real, resealed, rms, rotated
from support.calibration import sliced
from support.lmcache import decoded, encoded
from support.profiles import random_profile
from support.vllm import engine_config, settings

import kvcodec
from kvcodec import (
    CodingOptions,
    KVCache,
    KVCodecError,
    PrefixStore,
    Rope,
    compress,
    decompress,
    files,
)
from kvcodec.cli import main
from kvcodec.codec.chunks import ChunkCompression, Room
from kvcodec.container import Container
from kvcodec.errors import DamagedDataError
from kvcodec.store.tiers.protocol import unpooled


def cache_of(tokens, device):
    keys = [rotated(real(1, 2, tokens, 64, skip=300 * n), Rope(1e4)) for n in range(3)]
    values = [real(1, 2, tokens, 64, skip=300 * n + 128) for n in range(3)]
    return moved(KVCache(keys, values, rope=Rope(1e4)), device)


def options_for(method, cache):
    if method == "mix":
        return CodingOptions(mix=True)
    return CodingOptions(profile=random_profile(cache, weighing=True))


def together(cache, starts, size, options, gpu_bytes=1 << 30, slots=None, known=None):
    chunks = ChunkCompression(cache, slots, size, options, known or {})
    return [each.tobytes() for each in chunks.buffers(starts, Room(unpooled, 0, gpu_bytes))]


@pytest.mark.parametrize("method", ["mix", "profile"])
@pytest.mark.parametrize("size", [256, 48, 600])
def test_chunks_in_a_batch_are_like_those_coded_alone(method, size, device):
    count = 3 if device == "cpu" else 40
    cache = cache_of(count * size + 5, device)
    options, starts = options_for(method, cache), [size * n for n in range(count) if n != 1]
    # These allow the largest batches, a few chunks in each, and not even one chunk.
    for gpu_bytes in (1 << 30, 30_000 * size, 0) if device == "cuda" else (0,):
        for start, data in zip(
            starts, together(cache, starts, size, options, gpu_bytes), strict=True
        ):
            own = sliced(cache, start, start + size)
            alone = compress(own, options)
            errors = [
                rms(
                    *(
                        torch.stack(arrays(x))
                        for x in (decompress(each, profile=options.profile), own)
                    )
                )
                for each in (data, alone)
            ]
            assert kvcodec.info(data).mixed and len(data) == pytest.approx(len(alone), rel=0.02)
            assert errors[0] == pytest.approx(errors[1], rel=0.03)


def test_a_chunk_that_mixing_does_not_suit_leaves_its_neighbours_mixed(device):
    cache, ids = cache_of(4 * 64, device), list(range(4 * 64))
    cache.values[1][0, 1, 70] = 0
    chunks = together(cache, range(0, 256, 64), 64, CodingOptions(mix=True))
    assert [kvcodec.info(each).mixed for each in chunks] == [True, False, True, True]
    assert kvcodec.verify(chunks) is None
    known = {64 * n: Container(each).header for n, each in enumerate(chunks)}
    (again,) = together(cache_of(256, device), [64], 64, CodingOptions(mix=True), known=known)
    assert kvcodec.verify(again) is None and kvcodec.info(again).mixed

    with PrefixStore("memory://", "model", chunk_tokens=64, mix=True) as store:
        assert store.put(ids, cache) == 256
        back = store.get(ids, device=device)
    assert not back.values[1][0, 1, 70].any()
    assert all(0.05 < rms(a, b) < 0.073 for a, b in zip(arrays(back), arrays(cache), strict=True))


def test_damage_in_a_mixed_chunk_is_noticed_before_an_unmixed_one(device):
    cache = cache_of(128, "cpu")
    header, pieces = pieces_of(compress(sliced(cache, 0, 64), mix=True))
    pieces[1][-64:] = bytes(64)
    with pytest.raises(DamagedDataError):
        decompress([resealed(header, pieces), compress(sliced(cache, 64, 128))], device=device)


def test_a_file_that_mixing_does_not_suit_keeps_its_origin(tmp_path):
    cache = cache_of(64, "cpu")
    cache.values[1][0, 1, 20] = 0
    kvcodec.save(cache, source := tmp_path / "a.safetensors")
    for name, mix in [("plain.kvc", False), ("mix.kvc", True)]:
        files.compress_file(source, tmp_path / name, mix=mix)
    data = (tmp_path / "mix.kvc").read_bytes()
    assert kvcodec.info(data).origin and data == (tmp_path / "plain.kvc").read_bytes()


@pytest.mark.parametrize("method", ["mix", "profile"])
def test_nan_and_bad_slots_are_refused_in_a_batch(method, device):
    cache = cache_of(256, device)
    options, slots = options_for(method, cache), torch.arange(256, device=device)
    slots[200] = 256
    with pytest.raises(KVCodecError, match="slot"):
        together(cache, range(0, 256, 64), 64, options, slots=slots)
    cache.keys[2][0, 1, 130, 5] = torch.inf
    with pytest.raises(KVCodecError, match="infinity in layer 2, sequence 0, head 1, token 2"):
        together(cache, range(0, 256, 64), 64, options)


def test_a_store_keeps_mixed_entries_apart_from_others(tmp_path, small):
    ids, sizes = list(range(256)), []
    for mix in (False, True):
        with PrefixStore(tmp_path.as_uri(), "model", mix=mix) as store:
            assert store.lookup(ids) == 0 and store.put(ids, small) == 256
            store.flush()
            sizes.append(store.stats().bytes_stored)
    assert sizes[1] < 0.95 * sizes[0]


def test_a_profiles_entries_hit_with_and_without_mix(tmp_path):
    cache, ids = cache_of(64, "cpu"), list(range(64))
    options = {"chunk_tokens": 64, "profile": random_profile(cache)}
    with PrefixStore(tmp_path, "model", **options) as store:
        store.put(ids, cache)
    with PrefixStore(tmp_path, "model", mix=True, **options) as store:
        assert store.lookup(ids) == 64


def test_the_cli(tmp_path, capsys):
    kvc, out = str(tmp_path / "a.kvc"), str(tmp_path / "a.safetensors")
    assert main(["compress", str(SAMPLE), kvc, "--mix", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["bits_per_value"] < 3.8 and report["worst_relative_error"] < 0.0721
    assert main(["info", kvc]) == 0 and "tokens mixed" in capsys.readouterr().out
    assert main(["verify", kvc]) == 0 and main(["decompress", kvc, out]) == 0
    assert kvcodec.load(out).tokens == 256
    assert main(["compress", str(SAMPLE), kvc, "-f", "--mix", "--lossless"]) == 1
    assert "mix goes with" in capsys.readouterr().err


@pytest.mark.parametrize(("tokens", "mixed"), [(16, False), (64, True)])
def test_the_cli_says_when_it_did_not_mix(tokens, mixed, small, tmp_path, capsys):
    short = kvcodec.KVCache(*([x[:, :tokens] for x in xs] for xs in (small.keys, small.values)))
    kvcodec.save(short, source := tmp_path / "a.safetensors")
    for flags, is_said in [([], False), (["--mix"], not mixed)]:
        assert main(["compress", str(source), "-f", *flags]) == 0
        assert ("not mixed" in capsys.readouterr().out) == is_said
    assert main(["compress", str(source), "-f", "--mix", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["mixed"] == mixed


def test_the_serde_has_less_error_in_the_same_bytes(tmp_path, sample):
    config = {
        "model_type": "llama",
        "hidden_size": 576,
        "num_attention_heads": 9,
        "rope_theta": 1e5,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    group = torch.stack([torch.stack(x[::3]) for x in (sample.keys, sample.values)])
    group, errors = group.transpose(2, 3).flatten(3), []
    for mix in (False, True):
        stored = encoded(given := {"model": str(tmp_path), "mix": mix}, group)
        assert 4 * len(stored) == group.nbytes
        errors.append(rms(decoded(given, stored, group)[0], group))
    assert errors[1] < 0.85 * errors[0]


def test_the_connector_takes_it():
    chosen = settings(engine_config(url="memory://", mix=True, error=0.1))
    assert chosen.coding_options(0, lambda profile: profile) == CodingOptions(mix=True, error=0.1)
