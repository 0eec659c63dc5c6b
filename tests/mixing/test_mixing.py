"""Coding across tokens without a profile: the format, the bound on the error, and the gain."""

import json
import math
import random
import struct
from functools import partial

import pytest
import torch
from support import mixing_reference
from support.caches import ROOT, arrays, assert_same, moved, pieces_of, real, resealed, rms, rotated
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, compress, decompress
from kvcodec.codec.quality import measure_errors
from kvcodec.container.selection import Selection
from kvcodec.errors import DamagedDataError
from kvcodec.mixing import batching, decoding
from kvcodec.mixing.encoding import sampled_layers
from kvcodec.mixing.selecting import selected, with_strips_in_use
from kvcodec.runtime.native import lib
from kvcodec.tkv2.cpu import PATHS

WRITERS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def is_mixed(data):
    return kvcodec.info(data).mixed


def with_small_rows(x):
    x[..., 1, 5::17, :] *= 0.03
    return x


def ragged():
    """Two sequences, a short last block, odd widths, several RoPEs and a layer without values."""
    keys = [real(2, 2, 270, 40), real(2, 3, 270, 45, skip=99) + 900 * (torch.arange(45) == 7)]
    ropes = [Rope(1e4, interleaved=True), Rope(frequencies=[1, 0.1, 0.01])]
    keys = [rotated(x, rope) for x, rope in zip(keys, ropes, strict=True)]
    values = [with_small_rows(real(2, 2, 270, 24, skip=500)).bfloat16(), None]
    return KVCache(keys, values, rope=ropes)


def wide():
    """Many tiles in a layer, heads of two strips, and the last two sinks."""
    keys = rotated(real(2, 41, 256), Rope(1e4), start=2).half()
    return KVCache([keys], [with_small_rows(real(5, 41, 136, skip=7))], rope=Rope(1e4), start=2)


def usual():
    """A GPU undoes the mix of such heads as it stores them. The keys end in half a strip."""
    keys = rotated(real(3, 290, 64) + 50 * (torch.arange(64) == 3), Rope(1e4)).bfloat16()
    return KVCache([keys], [with_small_rows(real(2, 290, 128, skip=300))], rope=Rope(1e4))


def scaled():
    keys, values = ((8 * real(2, 33, 32, skip=n)).to(torch.float8_e4m3fn) for n in (0, 64))
    return KVCache([keys], [values], key_scale=0.125, value_scale=0.5, start=10**6)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (ragged, {"mix": True}),
        (wide, {"mix": True, "error": 0.01}),
        (scaled, {"mix": True}),
        (usual, {"mix": True}),
        (usual, {"kl": 0.05}),
        (wide, {"kl": 0.1}),
        (scaled, {"kl": 1e-5}),
    ],
)
def test_any_device_decodes_like_the_reference(make, options, writer, device):
    cache = make()
    profile = random_profile(cache, weighing=True) if "kl" in options else None
    data = compress(moved(cache, writer), profile=profile, **options)
    assert is_mixed(data) and len(data) <= kvcodec.max_size(cache, profile=profile, **options)
    back = decompress(data, profile=profile, device=device, dtype="f32")
    for got, expected in zip(arrays(back), mixing_reference.decode(data, profile), strict=True):
        tolerance = 1e-5 * expected.std() if device == "cpu" else 1e-3 * max(3, expected.std())
        assert (got.cpu() - expected).abs().max() < 100 * tolerance
        assert rms(got, expected) < tolerance


def test_a_real_cache_is_smaller_at_the_same_error(sample, device):
    plain, mixed = (compress(moved(sample, device), mix=mix) for mix in (False, True))
    assert len(mixed) < 0.92 * len(plain) and is_mixed(mixed) and not is_mixed(plain)
    errors = measure_errors(moved(sample, device), mixed)
    assert 0.066 < errors.relative <= errors.worst_relative < 1.03 * 0.07


def test_chunks_are_hardly_larger_than_the_whole(sample):
    keys, values = (
        [torch.cat([x, x.flip(1)], 1) for x in xs[::3]] for xs in (sample.keys, sample.values)
    )
    halves = [
        KVCache([x[:, t : t + 256] for x in keys], [x[:, t : t + 256] for x in values], start=t)
        for t in (0, 256)
    ]
    whole = len(compress(KVCache(keys, values), mix=True))
    assert sum(len(compress(each, mix=True)) for each in halves) < 1.01 * whole


def awkward(name):
    x = real(2, 300, 64)
    if name == "two tokens in turn":
        x[:, 20:] = x[:, 4:6].repeat(1, 140, 1)
    elif name == "noise":
        x = torch.randn(x.shape)
    elif name == "narrow channels":  # Rounding towards zero does the most harm to these.
        x[..., 8:] *= 0.1
        x[..., 40:] *= 10
    elif name == "a large bias":
        x += 3000 * (torch.arange(64) % 5 == 0)
    elif name == "a loud token":
        x[:, 100] *= 200
    elif name == "a loud channel":
        x[0, :, 3] *= 200
    elif name == "one token in its last block":
        x = x[:, :257]
    return x * {"tiny": 1e-20, "huge": 1e20}.get(name, 1)


@pytest.mark.parametrize(
    "name",
    [
        *("two tokens in turn", "noise", "narrow channels", "a large bias", "a loud token"),
        *("a loud channel", "one token in its last block", "tiny", "huge"),
    ],
)
def test_the_error_holds_whatever_the_values(name, device):
    cache = moved(KVCache([awkward(name)], [real(2, 300, 64)[:, : awkward(name).shape[1]]]), device)
    for error in (1e-4, 0.01, 0.07, 0.5):
        data = compress(cache, mix=True, error=error)
        assert measure_errors(cache, data).worst_relative < 1.03 * error
        assert is_mixed(data) == (error > 0.01) or error == 0.01


@pytest.mark.parametrize("loudness", [1e2, 1e4, 1e6])
def test_the_error_holds_however_loud_position_0_is(loudness, device):
    x = real(2, 64, 64)
    x[:, 0] *= loudness
    cache = moved(KVCache([x]), device)
    for error in (0.01, 0.07):
        data = compress(cache, mix=True, error=error)
        assert measure_errors(cache, data).worst_relative < 1.03 * error
    assert is_mixed(data) == (loudness == 1e2)


@pytest.mark.parametrize(("heads", "dim"), [(3, 64), (2, 45)])
def test_lanes_without_a_channel_cannot_overflow(heads, dim, device):
    """They read channel 0, which RoPE could turn into more than the type holds."""
    x = 40 * real(heads, 256, dim)
    x[0, :, 0], x[0, 100, 0] = -300 * (dim == 45), 448
    rope = Rope(frequencies=[0.0] + [0.3] * (dim // 2 - 1))
    cache = KVCache([x.clamp(-448, 448).to(torch.float8_e4m3fn)], rope=rope)
    assert is_mixed(data := compress(cache, mix=True))
    assert rms(decompress(data, device=device).keys[0], cache.keys[0]) < 0.1 * x.std()


def test_what_mixing_does_not_suit_is_left_to_tkv2(device):
    x = real(2, 64, 64)
    for cache in [
        KVCache([x[:, :31]], [x[:, :31]]),
        KVCache([x[:1, :, :63]]),
        KVCache([x, x[:, :40]], start=[0, 24]),
        KVCache([x, torch.full_like(x, 3.3)]),
        KVCache([x * (torch.arange(64) < 50)[:, None]]),
        KVCache([x * torch.where(torch.arange(64) == 9, 1e5, 1)[:, None]]),
        KVCache([x[:, :0]]),
    ]:
        cache = moved(cache, device)
        assert compress(cache, mix=True) == compress(cache)
    x[1, 7, 0] = torch.nan
    with pytest.raises(KVCodecError, match="head 1, token 7"):
        compress(moved(KVCache([x]), device), mix=True)


def test_sinks_stay_out_of_the_mix(device):
    x = with_small_rows(real(2, 300, 64))
    data = compress(moved(KVCache([x]), device), mix=True, error=0.2)
    errors = (decompress(data, device=device).keys[0].cpu() - x).square().mean(2).sqrt()
    small = {(0, "keys", 0, 1, token) for token in range(5, 300, 17)}
    assert mixing_reference.rows_apart(data) >= small | {(0, "keys", 0, h, 0) for h in (0, 1)}
    assert errors[:, 0].max() < 1e-4 and errors[1, 5::17].max() < 1e-3
    assert errors[:, 1:4].max() < 0.07 and errors[0, 4:].mean() > 0.15


@pytest.mark.parametrize("first", [0, 100, 200])
def test_a_small_row_is_found_behind_more_records_than_lanes(first, device):
    x = real(40, 256, 16)
    x[39, 200] /= 1000
    data = compress(KVCache([x]), mix=True, error=0.2)
    assert len(mixing_reference.rows_apart(data)) > 40
    back = decompress(data, device=device, tokens=(first, 256)).keys[0].cpu()
    assert rms(back[39, 200 - first], x[39, 200]) < 0.02 * x[39, 200].std()


def test_a_basis_is_found_from_a_few_layers_however_many_there_are():
    for count in range(1, 200):
        assert min(count, 4) <= len(sampled_layers(count)) <= 8


def test_bits_are_met(small, device):
    for bits in (0.5, 3, 12):
        data = compress(moved(small, device), mix=True, bits=bits)
        assert 0.98 * bits < kvcodec.info(data).bits_per_value <= bits
        assert is_mixed(data) == (bits < 12)


def test_wrong_options_are_refused(small):
    for options in ({"lossless": True}, {"max_error": 0.1}, {"codec": "tkv1"}):
        with pytest.raises(KVCodecError, match="mix goes with"):
            compress(small, mix=True, **options)
    with pytest.raises(KVCodecError, match="true or false"):
        compress(small, mix="false")


def test_threads_and_instruction_sets_give_the_same_bits(monkeypatch):
    cache, results = ragged(), []
    cache = KVCache(cache.keys * 3, cache.values * 3, rope=cache.rope * 3)
    monkeypatch.setattr(batching, "_THREAD_VALUES", 1 << 18)  # So groups differ with the threads.
    for path, threads in zip(PATHS[: lib.best_path() + 1], (1, 5, 3), strict=False):
        monkeypatch.setenv("KVCODEC_CPU", path)
        data = compress(cache, mix=True, threads=threads)
        results.append((data, decompress(data, threads=threads)))
    for data, back in results:
        assert data == results[0][0]
        assert_same(back, results[0][1])


@pytest.mark.parametrize("heap_share", [1, 0.3, 0.01])
def test_small_batches_groups_and_heaps_give_the_same_cache(heap_share, device, monkeypatch):
    """A heap that runs out makes the encoder take fewer blocks, or else a larger heap."""
    cache = moved(KVCache([real(2, 2, 900, 48, skip=99 * n) for n in range(5)]), device)
    expected = compress(cache, mix=True)
    make = batching._Shape.encoder

    def small(shape, measured, size):
        heap = int(heap_share * len(expected) / 2)
        return make(shape, measured, size._replace(group=2, heap_bytes=heap))

    monkeypatch.setattr(batching._Shape, "encoder", small)
    monkeypatch.setattr(decoding, "_THREAD_VALUES", 1)
    data = compress(cache, mix=True)
    assert abs(len(data) / len(expected) - 1) < 0.002
    out = [torch.full_like(x, torch.nan) for x in cache.keys]
    kvcodec.decompress_into(data, out, gpu_bytes=0)
    assert all(0.06 < rms(a, b) < 0.073 for a, b in zip(out, cache.keys, strict=True))


def test_damage_behind_right_checksums_is_refused_or_harmless(device):
    cache = KVCache([with_small_rows(real(2, 40, 40))], [real(2, 40, 40, skip=80)], rope=Rope(1e4))
    header, sound = pieces_of(compress(cache, mix=True))
    rng, refused = random.Random(0), 0
    for _ in range(300):
        pieces = [bytearray(piece) for piece in sound]
        piece = rng.choice(pieces)
        piece[rng.randrange(rng.choice([32, len(piece)]))] ^= 1 << rng.randrange(8)
        if rng.random() < 0.1:
            del piece[8 * rng.randrange(len(piece) // 8) :]
        data, guarded = resealed(header, pieces), torch.zeros(2, 2, 42, 40, device=device)
        try:
            kvcodec.decompress_into(data, *([x[:, 1:-1]] for x in guarded))
        except DamagedDataError:
            refused += 1
            with pytest.raises(DamagedDataError):
                kvcodec.verify(data)
        except KVCodecError as error:
            assert "beyond the range" in str(error)
        else:
            assert guarded.isfinite().all()
        assert not guarded[:, :, [0, -1]].any()
    assert refused > 150


def test_each_field_that_the_format_bounds_is_checked(device):
    header, sound = pieces_of(compress(KVCache([real(2, 100, 64)]), mix=True))
    notes, tile = struct.unpack_from("<2I", sound[1])
    first_row = notes + 8
    for piece, at, wrong in [
        (1, notes, struct.pack("<f", -1)),  # the step
        (1, notes, struct.pack("<f", math.inf)),
        (1, first_row, struct.pack("<I", 256 * 2)),  # a third head
        (1, first_row, struct.pack("<I", 100)),  # a token beyond the block
        (1, first_row + 4, struct.pack("<f", math.nan)),  # the row's unit
        (1, tile, bytes([33])),  # the shrink
        (0, 8, struct.pack("<2H", 0, 0)),  # the layer's strips
        (0, 8, struct.pack("<2H", 1, 0)),  # and its deep ones
    ]:
        pieces = [bytearray(each) for each in sound]
        pieces[piece][at : at + len(wrong)] = wrong
        for read in (kvcodec.verify, partial(decompress, device=device)):
            with pytest.raises(DamagedDataError):
                read(resealed(header, pieces))
    with pytest.raises(DamagedDataError, match="size cannot be"):
        decompress(resealed(header, [sound[0][:8], sound[1]]), device=device)


def test_a_tile_whose_last_word_is_wrong_is_refused(device):
    """All words are still read, so only the final states tell."""
    header, pieces = pieces_of(compress(KVCache([real(2, 100, 64)]), mix=True))
    pieces[1][-2] ^= 1
    with pytest.raises(DamagedDataError):
        decompress(resealed(header, pieces), device=device)


def test_strips_that_a_layer_lacks_get_no_room():
    cache = KVCache([real(2, 100, 64)])
    data = compress(cache, profile=(profile := random_profile(cache)))
    header, pieces = pieces_of(data)
    struct.pack_into("<2H", pieces[0], 8, 65_535, 65_535)
    forged = Selection(resealed(header, pieces))
    layers = with_strips_in_use(forged, selected(forged, profile.layout))
    assert layers.table[["strips", "deep_strips"]][1].item() == (1, 1)


def test_values_beyond_the_output_type_are_refused(device):
    data = compress(KVCache([3e4 * torch.randn(2, 40, 64)], start=8), mix=True)
    assert is_mixed(data)
    with pytest.raises(KVCodecError, match="beyond the range"):
        decompress(data, dtype="f16", device=device)


def test_a_header_cannot_claim_what_its_pieces_lack():
    header, pieces = pieces_of(compress(KVCache([real(2, 40, 64)] * 2), mix=True))
    for old, new, cause in [
        ('"tile_strips":3', '"tile_strips":4', "tile_strips"),
        ('"kind":"mix"', '"kind":"max"', "does not describe"),
        ('"piece_tokens":256', '"piece_tokens":512', "256 tokens"),
        ("[2,40,64]", "[999,40,64]", "too small"),
        ("[2,40,64]", "[9999,40,64]", "does not describe"),
        ("[2,40,64]", "[2,400,64]", "index"),
    ]:
        text = header.text.replace(old.encode(), new.encode()).rstrip()
        assert text != header.text.rstrip()
        forged = type(header)(**{name: getattr(header, name) for name in header.__annotations__})
        vars(forged)["text"] = text + b" " * (-len(text) % 16)
        with pytest.raises(KVCodecError, match=cause):
            decompress(resealed(forged, [piece[:16] for piece in pieces]))


def test_the_golden_file_still_opens(device):
    golden = ROOT / "tests/data/golden/mix_v2"
    back = decompress((golden / "cache.kvc").read_bytes(), device=device, dtype="f32")
    expected = json.loads((golden / "samples.json").read_text())["samples"]
    for got, values in zip(arrays(back), expected, strict=True):
        assert rms(got.flatten()[::101], torch.tensor(values)) < (1e-4 if device == "cpu" else 3e-3)
