"""The values of attention sinks are tiny, and occur anywhere. No lossy path may ruin them."""

import struct

import pytest
import torch
from support.caches import CODECS, arrays, moved, pieces_of, real, resealed, same_bits
from support.profiles import random_profile
from support.tkv2_reference import small_rows_in

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, compress, decompress
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import python_source

LOSSY_PATHS = [*CODECS, "profile"]


@pytest.fixture(params=LOSSY_PATHS)
def path(request):
    return request.param


def options_for(path, cache):
    """For `compress`, and for decoding."""
    if path != "profile":
        return {"codec": path}, {}
    return ({"profile": random_profile(cache)},) * 2


def through(path, cache, device, **setting):
    coding, decoding = options_for(path, cache)
    data = compress(moved(cache, device), **coding, **setting)
    return moved(decompress(data, device=device, dtype="f32", **decoding), "cpu")


def row_errors(original, back):
    """Each row's, as a share of it."""
    return (back.double() - original.double()).norm(dim=-1) / original.double().norm(dim=-1)


def with_sinks(*shape, tokens, share=0.06):
    x = real(*shape) + 0.3
    x[..., tokens, :] *= share
    return x


@pytest.mark.parametrize(
    ("shape", "tokens", "share"),
    [
        ((3, 300, 64), [1, 4, 31, 32, 255, 256, 299], 0.06),
        ((2, 1025, 128), [1023, 1024], 0.06),  # the last one is alone in its tile
        ((2, 3, 70, 80), [20, 21, 22], 0.15),  # heads that straddle tiles, in a batch
        ((1, 70, 512), [9], 1e-9),  # a head of several tiles
        ((3, 200, 33), list(range(5, 200, 3)), 0.06),  # a third of all tokens
        ((2, 3, 64), [1], 0.06),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_sink_anywhere_is_as_accurate_as_any_token(shape, tokens, share, dtype, path, device):
    x = with_sinks(*shape, tokens=tokens, share=share).to(dtype)
    cache = KVCache([real(*shape).to(dtype)], [x], rope=Rope(1e4), start=512 * (shape[-2] < 9))
    assert row_errors(x, through(path, cache, device).values[0])[..., tokens].max() < 0.03


def test_a_sink_in_one_head_or_with_one_large_channel(path, device):
    x = real(4, 100, 64)
    x[2, 50] *= 0.05
    x[:, 70] *= 0.05
    x[:, 70, 11] = 2
    errors = row_errors(x, through(path, KVCache([x], [x]), device).values[0])
    assert errors[2, 50] < 0.02
    assert errors[:, 70].max() < 0.03


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn], ids=str)
def test_sinks_in_scaled_and_rotated_values(dtype, path, device):
    x = (with_sinks(2, 90, 64, tokens=[40]) * 16).to(dtype)
    scale = 1 / 16 if dtype.itemsize == 1 else None
    cache = KVCache([real(2, 90, 64)], [x], rope=Rope(1e4, on_values=True), value_scale=scale)
    back = through(path, cache, device).values[0]
    assert row_errors(x.float() * (scale or 1), back)[:, 40].max() < 0.02


@pytest.mark.parametrize(
    "setting", [{"error": 0.3}, {"error": 0.002}, {"bits": 2.5}, {"max_error": 0.2}], ids=str
)
def test_sinks_under_every_setting(setting, codec, device):
    x = with_sinks(3, 300, 64, tokens=[100, 280])
    assert (
        row_errors(x, through(codec, KVCache([x]), device, **setting).keys[0])[:, 100].max() < 0.02
    )


def test_a_small_row_never_breaks_max_error(codec, device):
    x = with_sinks(1, 200, 128, tokens=slice(9, 99, 10), share=0.01)
    x[0, 9:99:10, 5] = 3  # so that its own unit would be too coarse
    assert (through(codec, KVCache([x]), device, max_error=0.002).keys[0] - x).abs().max() <= 0.002


def test_what_is_no_sink_costs_nothing_more(codec):
    x = real(4, 256, 64)
    faint_head, padded = x.clone(), x.clone()
    faint_head[0] *= 0.05
    padded[:, 128:] = 0
    plain, *others = (len(compress(KVCache([y]), codec=codec)) for y in (x, faint_head, padded))
    assert max(others) < plain < 4.5 * x.numel() / 8


def test_any_size_can_still_be_reached(path):
    cache = KVCache([with_sinks(3, 1000, 64, tokens=slice(4, None, 4))])
    data = compress(cache, bits=0.3, **options_for(path, cache)[0])
    assert kvcodec.info(data).bits_per_value <= 0.3


def test_sinks_survive_pages_chunks_and_the_store(path, device):
    late, slots = [100, 127, 128, 250], torch.randperm(320)[:256]
    x = with_sinks(2, 256, 64, tokens=late).bfloat16()
    pages = torch.full((2, 20, 2, 16, 64), torch.nan, dtype=torch.bfloat16, device=device)
    pages[:, slots // 16, :, slots % 16] = x.transpose(0, 1)[:, None].to(device)
    coding, _ = options_for(path, KVCache([x], [x]))
    with kvcodec.PrefixStore("memory://", "model", chunk_tokens=64, **coding) as store:
        store.put(range(256), KVCache(pages[:1], pages[1:]), slots=slots)
        pages.zero_()
        assert store.get_into(range(256), pages[:1], pages[1:], slots=slots) == 256
    back = pages[1, slots // 16, :, slots % 16].transpose(0, 1).cpu()
    assert row_errors(x, back)[:, late].max() < 0.02


@pytest.mark.model
def test_the_sinks_of_a_real_model():
    model = Model.load("EleutherAI/pythia-160m", "cpu")
    cache = model.prefill(model.tokens(python_source("heapq.py"))[:, :400])
    values = torch.stack(cache.values)
    norms = values.float().norm(dim=-1)
    sinks = (norms < 0.15 * norms.median(-1, keepdim=True).values)[..., 4:]
    assert sinks.any()
    for codec in CODECS:
        back = torch.stack(through(codec, cache, "cpu").values)
        assert row_errors(values, back)[..., 4:][sinks].max() < 0.1


@pytest.fixture
def carried():
    """Bytes whose container carries small rows in two pieces, and the options for decoding them."""
    x = with_sinks(2, 1100, 16, tokens=[7, 500, 1050])
    cache = KVCache([real(2, 1100, 8)], [x])
    coding, decoding = options_for("tkv1", cache)
    return compress(cache, **coding), decoding


def test_the_container_holds_them_as_specified(carried, device):
    data, options = carried
    back = arrays(decompress(data, device=device, **options))
    rows = list(small_rows_in(*pieces_of(data)))
    assert {(1, head, token) for head in (0, 1) for token in (7, 500, 1050)} <= {
        row[:3] for row in rows
    }
    for index, head, token, values in rows:
        assert same_bits(back[index][head, token], torch.from_numpy(values))
    ready = kvcodec.plan(data, device=device, **options)
    ready.run(decode_only=True)
    assert ready.check() == sum(x.view(torch.int32).sum().item() for x in back) % 2**32


def test_their_checksums_come_before_any_write(carried, device):
    data, options = carried
    header, pieces = pieces_of(data)
    flipped = bytearray(data)
    flipped[data.rindex(pieces[header.side_pieces["small_rows"][1]]) + 20] ^= 1
    keys, values = (torch.zeros(1, 2, 1100, dim, device=device) for dim in (8, 16))
    with pytest.raises(KVCodecError, match="small rows fails its checksum"):
        kvcodec.decompress_into(flipped, keys, values, **options)
    with pytest.raises(KVCodecError, match="small rows fails its checksum"):
        kvcodec.verify(flipped)
    assert not keys.any()
    kvcodec.decompress_into(flipped, keys, values, tokens=(0, 1024), **options)


def piece_of(*rows, count=None, dim=16):
    """Each row is (array, token, head, peak)."""
    records = b"".join(struct.pack("<HHIH", *row) for row in rows)
    return struct.pack("<I", count or len(rows)) + records + bytes(dim * len(rows))


@pytest.mark.parametrize(
    "forged",
    [
        b"\1",
        piece_of(),
        piece_of((1, 7, 0, 1), count=2**32 - 1),
        piece_of((2, 7, 0, 1)),
        piece_of((1, 7, 2, 1)),
        piece_of((1, 7, 0, 0x7F80)),
        piece_of((1, 7, 0, 1), dim=15),
        piece_of((1, 7, 0, 1), (1, 7, 0, 1)),
        piece_of((1, 1024, 0, 1)),
    ],
    ids=["short", "empty", "count", "array", "head", "peak", "size", "twice", "token"],
)
def test_false_pieces_with_right_checksums(forged, carried, device):
    data, options = carried
    header, pieces = pieces_of(data)
    pieces[header.side_pieces["small_rows"][0]] = piece_of((1, 7, 0, 1))
    decompress(resealed(header, pieces), device=device, **options)
    pieces[header.side_pieces["small_rows"][0]] = forged
    with pytest.raises(KVCodecError, match="damaged data: .*small rows"):
        decompress(resealed(header, pieces), device=device, **options)
    with pytest.raises(KVCodecError, match="damaged data: .*small rows"):
        kvcodec.verify(resealed(header, pieces))
