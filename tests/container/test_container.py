import json
import random
import struct

import numpy as np
import pytest
import torch
from support.caches import ROOT, arrays, assert_same, pieces_of, real, resealed, same_bits

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, compress, container, decompress
from kvcodec.files import decompress_file
from kvcodec.rope.layers import each_layer

GOLDEN = ROOT / "tests/data/golden"


@pytest.fixture
def tiny(codec):
    return compress(KVCache([real(1, 9, 4)], [real(1, 9, 4)], rope=Rope(1e4)), codec=codec)


def test_every_truncation_extension_and_flipped_bit_is_refused(tiny):
    damaged = [tiny[:size] for size in range(len(tiny))] + [tiny + b"\0"]
    for bit in range(8 * len(tiny)):
        damaged.append(bytearray(tiny))
        damaged[-1][bit // 8] ^= 1 << bit % 8
    for data in damaged:
        with pytest.raises(KVCodecError):
            decompress(data)


def test_checksums_come_before_any_write(small, codec, device):
    data = bytearray(compress(small, codec=codec))
    stored = container.Container(bytes(data))
    data[stored.bounds[stored.header.first_pieces[-1]] - 20] ^= 1
    out = torch.zeros(2, 3, 3, 256, 64, device=device)
    with pytest.raises(KVCodecError, match="layer 2's values fails its checksum"):
        kvcodec.decompress_into(data, *out)
    assert not out.any()


def test_a_range_or_a_layer_reads_only_its_own_pieces(codec, device):
    data = compress(KVCache([real(1, 2500, 8), real(1, 2500, 8, skip=8)]), codec=codec)
    stored = container.Container(data)
    table, span = stored.header.first_pieces[1], stored.header.piece_tokens
    holed = bytearray(data)
    own = {table, table + 2, *stored.header.side_pieces["small_rows"][1:2]}
    for piece in set(range(len(stored.bounds) - 1)) - own:
        start, end = stored.bounds[piece : piece + 2]
        holed[start:end] = b"\xff" * (end - start)
    wanted = {"layers": [1], "tokens": (span + 5, 2 * span)}
    assert_same(decompress(holed, device=device, **wanted), decompress(data, **wanted))


def with_header(data, change):
    header, pieces = pieces_of(data)
    entries = json.loads(header.text)
    text = (change(entries) or json.dumps(entries)).encode()
    forged = container.Header(header.codec, header.setting, header.piece_tokens, header.layout)
    vars(forged)["text"] = text + b" " * (-len(text) % 16)
    return resealed(forged, pieces)


@pytest.mark.parametrize(
    "change",
    [
        lambda h: "[" * 100_000,
        lambda h: "null",
        lambda h: h.update(codec="tkv9"),
        lambda h: h.update(future=1),
        lambda h: h.update(piece_tokens=0),
        lambda h: h.update(piece_tokens=100),
        lambda h: h.update(piece_tokens=2**17),
        lambda h: h.update(small_rows=1),
        lambda h: h.update(setting={"error": "x"}),
        lambda h: h["cache"].update(keys=[0]),
        lambda h: h["cache"].update(keys=h["cache"]["keys"] + [0] * 5000),
        lambda h: h["cache"].update(start=-1),
        lambda h: h["cache"].update(rope={"theta": "x"}),
        lambda h: h["cache"].update(rope=[[]]),
        lambda h: h["cache"].update(metadata=[1]),
        lambda h: h["cache"]["keys"][0].update(dtype="object"),
        lambda h: h["cache"]["keys"][0].update(shape=[1, 9, [4]]),
        lambda h: h["cache"]["keys"][0].update(shape=[2**40, 9, 4]),
        lambda h: h["cache"]["keys"][0].update(shape=[2**10, 9, 2**12]),
        lambda h: h["cache"]["keys"][0].update(shape=[1, 9, 64]),
    ],
)
def test_false_headers_with_right_checksums(tiny, change):
    assert_same(decompress(with_header(tiny, lambda h: None)), decompress(tiny))
    with pytest.raises(KVCodecError):
        decompress(with_header(tiny, change))


def test_a_newer_version_says_so(tiny):
    with pytest.raises(KVCodecError, match="newer kvcodec"):
        kvcodec.info(tiny[:4] + struct.pack("<I", container.VERSION + 1) + tiny[8:])


def test_damaged_pieces_with_right_checksums_stay_in_bounds(small, codec, device):
    header, pieces = pieces_of(compress(KVCache(small.keys[:1], rope=small.rope), codec=codec))
    rng, refused = random.Random(0), 0
    for _ in range(150):
        changed = [bytearray(piece) for piece in pieces]
        piece = rng.choice(changed[: header.first_pieces[-1]])
        at = rng.randrange(len(piece)) >> rng.choice([0, 0, 5])
        piece[at : at + rng.choice([1, 1, 4, 9999])] = rng.randbytes(rng.choice([1, 1, 4]))
        out = torch.zeros(3, 3, 256, 64, device=device)
        try:
            kvcodec.decompress_into(resealed(header, changed), out[1:2])
        except KVCodecError:
            refused += 1
        assert not out[::2].any()
    assert refused > 100  # a changed mean or step is another sound stream


def test_a_fault_is_reported_by_check_once(small, codec, device):
    header, pieces = pieces_of(compress(small, codec=codec))
    pieces[1][-40] ^= 1
    data = resealed(header, pieces)
    with pytest.raises(KVCodecError, match="inconsistent"):
        kvcodec.verify(data)
    ready = kvcodec.plan(data, device=device)
    ready.run(decode_only=True)
    with pytest.raises(KVCodecError, match="inconsistent"):
        ready.check()
    assert ready.check() == 0


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("*.kvc")), ids=lambda path: path.name)
def test_golden_files_still_open(path, device):
    """These files are never rewritten: what a release stored must open in every later one."""
    expected = json.loads(path.with_suffix(".json").read_text())
    assert path.name.startswith(f"v{kvcodec.info(path.read_bytes()).version}_")
    cache = kvcodec.load(path, device=device)
    assert json.loads(json.dumps(cache.layout().to_json())) == expected["cache"]
    contents = (array.cpu().view(torch.uint8).numpy().tobytes() for array in arrays(cache))
    assert [f"{container.checksum(content):016x}" for content in contents] == expected["xxh3"]


@pytest.mark.parametrize("name", ["v1_tkv1", "v1_tkv2", "v1_tkv2_lossless"])
def test_chunks_of_both_versions_join(name, device):
    """A store that an earlier release began is continued by this one."""
    old = (GOLDEN / f"{name}.kvc").read_bytes()
    first, described = decompress(old), kvcodec.info(old)
    second = KVCache.assemble(first.layout(), first.array)
    starts = each_layer(first.start, described.layers)
    second.start = [start + x.shape[-2] for start, x in zip(starts, first.keys, strict=True)]
    new = compress(second, codec=described.codec, **described.setting)
    joined = arrays(decompress([old, new], device=device))
    for got, *parts in zip(joined, arrays(first), arrays(decompress(new)), strict=True):
        assert same_bits(got, torch.cat(parts, -2))


def test_golden_files_with_a_frame_still_give_their_originals(tmp_path):
    decompress_file(GOLDEN / "origin_v1/mlx-lm.kvc", tmp_path / "a")
    original = ROOT / "tests/data/saved/mlx-lm/plain-0.32.2.safetensors"
    assert (tmp_path / "a").read_bytes() == original.read_bytes()

    decompress_file(GOLDEN / "origin_v1/deflated-npz.kvc", tmp_path / "b")
    with np.load(tmp_path / "b") as entries:
        assert list(entries) == ["note", "cache"]
        assert (entries["note"], entries["cache"].dtype) == ("kept", ">f8")
        assert entries["cache"].flags.f_contiguous
        expected = np.sin(np.arange(480)).reshape(3, 2, 1, 10, 8)
        assert np.abs(entries["cache"] - expected).max() <= 0.01


def test_a_header_that_claims_more_than_its_pieces_can_hold_is_refused_on_opening(tiny):
    wide = with_header(tiny, lambda h: h["cache"]["keys"][0].update(shape=[2**10, 9, 64]))
    with pytest.raises(KVCodecError, match="too small for the values that it claims"):
        kvcodec.info(wide)
