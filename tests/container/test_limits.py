"""A small file must not ask for much work, and a large real one must still open."""

import io
import json
import struct
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import zstandard
from support.caches import arrays, assert_same, pieces_of, real, resealed

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, container, tkv1
from kvcodec.codec import sections
from kvcodec.container.origin import Origin
from kvcodec.files import compress_file, configs, decompress_file, frames, verify_file, zips
from kvcodec.runtime import json_limits
from kvcodec.runtime.json_limits import parse_json
from kvcodec.runtime.workspace import Workspace

X = real(2, 8, 16)


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_room(monkeypatch):
    """Fails the test if room is taken on the disk."""

    def reserve(*_, **__):
        pytest.fail("room was taken before the refusal")

    monkeypatch.setattr(Workspace, "reserve", reserve)
    monkeypatch.setattr(zips, "repack", reserve)


def forged(cache, pieces=(), **fields):
    """A .kvc of version 1, with any header and the right checksums."""
    entries = {"codec": "tkv2", "setting": {"error": 0.07}, "piece_tokens": 1024, "cache": cache}
    text = json.dumps(entries | fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 16)
    index = b"".join(struct.pack("<QQ", len(p), container.checksum(bytes(p))) for p in pieces)
    checked = struct.pack("<QQ", len(text), len(pieces)) + text + index
    prefix = container.MAGIC + struct.pack("<IQ", 1, container.checksum(checked))
    return prefix + checked + b"".join(pieces)


def layers(count, *shape):
    return [{"shape": shape, "dtype": "float16"}] + [0] * (count - 1)


def thetas(count):
    return [{"theta": 100 + layer} for layer in range(count)]


ONE = {"keys": layers(1, 1, 0, 4)}
HEADERS = {
    "sum of all arrays' dims": lambda: {"keys": layers(129, 1, 0, 65536)},
    "dims that differ in RoPE": lambda: {"keys": layers(17, 1, 0, 65536), "rope": thetas(17)},
    "1,048,576 RoPE frequencies": lambda: {
        "keys": layers(33, 1, 0, 4),
        "rope": [{"frequencies": [1] * 32768}] + [0] * 32,
    },
    "more than 1,048,576 RoPE": lambda: {
        "keys": layers(33, 1, 0, 4),
        "rope": {"frequencies": [1] * 32768},
    },
    "a RoPE frequency must be": lambda: ONE | {"rope": {"frequencies": [0.5, 10**400]}},
    "must be a finite number": lambda: ONE | {"rope": {"frequencies": [0.5, float("nan")]}},
    "too many commas": lambda: ONE | {"metadata": {"a": [0] * 4_200_000}},
    "and brackets": lambda: ONE | {"metadata": {"a": [""] * 530_000}},
    "at most 3,000,000 values": lambda: ONE | {"metadata": {"a": [0] * 3_000_000}},
    "400,000 strings": lambda: ONE | {"metadata": {"a": [""] * 400_000}},
    "heads . dim .* to 281474976710656": lambda: {"keys": layers(1, 2**31, 2**31, 0, 4)},
}


@pytest.mark.parametrize("cause", HEADERS)
def test_a_header_that_asks_for_too_much_is_refused(cause):
    with pytest.raises(KVCodecError, match=cause):
        kvcodec.info(forged(HEADERS[cause]()))


def test_the_largest_models_are_within_the_limits():
    """126 layers with a table each, and with all of a layer's heads in one row."""
    tables = [{"frequencies": [layer] * 256} for layer in range(126)]
    wide = layers(126, 1, 0, 16384)
    for cache in ({"keys": wide, "values": wide}, {"keys": layers(126, 8, 0, 512), "rope": tables}):
        count = 126 * (1 + ("values" in cache))
        assert kvcodec.info(forged(cache, [b""] * count)).layers == 126


@pytest.mark.parametrize("name", ["a.kvc", "a.safetensors"])
def test_a_prompt_of_a_million_tokens_fits_in_the_metadata(name):
    metadata = {"ids": list(range(1_050_000)), "prompt": '[{"a", \\' * 300_000}
    kvcodec.save(KVCache([X], metadata=metadata), name)
    assert kvcodec.load(name).metadata == metadata


def test_metadata_that_refers_to_itself_many_times_is_refused():
    shared = [0] * 1000
    for _ in range(30):
        shared = [shared] * 10
    with pytest.raises(KVCodecError, match="metadata may hold"):
        KVCache([X], metadata={"a": shared})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("text", ["", '"', "\\", '\\"', "[[[,,,{{{"])
def test_only_punctuation_outside_strings_counts(text, encoding, monkeypatch):
    monkeypatch.setattr(json_limits, "MAX_OBJECTS", 5)
    within = [text, [], {}, text]
    assert parse_json(json.dumps(within).encode(encoding)) == within
    with pytest.raises(KVCodecError, match="too many"):
        parse_json(json.dumps([text, [], [], {}, text]).encode(encoding))


LLAMA = {"model_type": "llama", "num_hidden_layers": 4096, "head_dim": 65536, "rope_theta": 1e4}
CONFIGS = {
    "RoPE frequencies": lambda: {"rope_scaling": {"rope_type": "linear", "factor": 2}},
    "number of settings": lambda: dict.fromkeys(map(str, range(2000))),
    "settings must be": lambda: {"rope_scaling": dict.fromkeys(map(str, range(2000)))},
    "too many commas": lambda: {"a": [[]] * 530_000},
    "limit is 16 MiB": lambda: {"a": " " * (16 << 20)},
}


@pytest.mark.parametrize("cause", CONFIGS)
def test_a_config_that_asks_for_too_much_is_refused(cause):
    Path("config.json").write_text(json.dumps(LLAMA | CONFIGS[cause]()))
    with pytest.raises(KVCodecError, match=cause):
        configs.read_config("config.json")


def npy_header(shape, descr="<f2"):
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


LARGE = 17 << 20
DEFLATED = {
    "neither NumPy nor torch": ("notes.txt", b""),
    "not a valid npy array": ("keys.npy", b""),
    "does not fit the bytes": ("keys.npy", npy_header((1, 2, 4))),
    "none of its arrays": ("keys.npy", npy_header((1, LARGE, 1), "|u1")),
    "its description has": ("kvcodec.npy", npy_header((LARGE,), "|u1")),
}


@pytest.mark.parametrize("cause", DEFLATED)
def test_a_deflated_file_is_refused_before_it_is_inflated(cause, no_room):
    name, start = DEFLATED[cause]
    with zipfile.ZipFile("in", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(name, start + bytes(LARGE))
    with pytest.raises(KVCodecError, match=cause):
        kvcodec.load("in")


def test_a_large_deflated_file_opens():
    np.savez_compressed("in.npz", keys=X, values=X, other=np.zeros(LARGE, np.uint8))
    assert all(torch.equal(array, X) for array in arrays(kvcodec.load("in.npz")))


def test_a_file_cannot_claim_more_channels_than_it_has_bytes(no_room):
    one_token = torch.ones(64, 1, 1024, dtype=torch.float64).expand(48, -1, -1, -1)
    torch.save({"keys": one_token, "values": one_token}, "in")
    with pytest.raises(KVCodecError, match="6,291,456 channels together"):
        compress_file("in", "out", axes="batch,heads,tokens,dim")


@pytest.mark.parametrize("shape", [(1, 2, 2**31, 0, 65536), (1, 2, 2**31, 2**31, 0, 64)])
def test_an_array_of_no_tokens_has_its_limits_too(shape):
    Path("in").write_bytes(npy_header(shape))
    with pytest.raises(KVCodecError, match=r"batch \* heads \* dim"):
        compress_file("in", "out", axes="layers,kv," + "batch," * (len(shape) - 5) + "h,t,d")


@pytest.mark.parametrize("codec", ["tkv2", "tkv1"])
@pytest.mark.parametrize("tokens", [None, (2**30, None)])
def test_shapes_are_held_against_the_bytes_before_room_is_taken(codec, tokens, no_room):
    cache, span = {"keys": layers(64, 8, 2**31 - 1024, 128)}, 2**31 - 1024
    Path("in").write_bytes(forged(cache, [bytes(16)] * 128, codec=codec, piece_tokens=span))
    with pytest.raises(KVCodecError, match=r"damaged|not a TKV1"):
        decompress_file("in", "out.npy", tokens=tokens)


def test_so_are_those_of_the_last_window(small, no_room, monkeypatch):
    monkeypatch.setattr(sections, "_SECTION_BYTES", 1 << 16)
    header, pieces = pieces_of(kvcodec.compress(small))
    pieces[-1] = b""
    Path("in").write_bytes(resealed(header, pieces))
    with pytest.raises(KVCodecError, match="damaged"):
        decompress_file("in", "out.npy")


def with_frame(plain, size):
    """Writes a .kvc of `X`, with this frame for a file of this size."""
    header, pieces = pieces_of(kvcodec.compress(KVCache([X])))
    frame = zstandard.compress(plain) if isinstance(plain, bytes) else plain.getvalue()
    origin = Origin("npy", size, len(frame), f"{container.checksum(frame):016x}")
    Path("in").write_bytes(resealed(replace(header, origin=origin), pieces) + frame)


def plain_frame(records, parts=None):
    text = json.dumps([parts or [[0, 8, [512, 64, 4], "float32", False]]]).encode()
    body = b"".join(struct.pack("<QQ", kept, hole) + bytes(kept) for kept, hole in records)
    return struct.pack("<Q", len(text)) + text + body


def with_large_window(plain):
    parameters = zstandard.ZstdCompressionParameters(window_log=24)
    compressor = zstandard.ZstdCompressor(compression_params=parameters)
    with compressor.stream_writer(file := io.BytesIO(), closefd=False) as stream:
        stream.write(plain)
    return file


SOUND = [(0, 1024), (0, 0)]
EMPTY_PART = [0, 0, [0, 0, 0], "float32", False]
FRAMES = {
    "more than its frame could expand to": (plain_frame(SOUND), 1 << 30, "size of the original"),
    "more than its frame holds": (plain_frame(SOUND), 1 << 20, "inconsistent"),
    "more than the size": (plain_frame([(2048, 0)]), 1024, "inconsistent"),
    "holes that no array fills": (plain_frame([(0, 2048), (0, 0)]), 2048, "inconsistent"),
    "short holes": (plain_frame([(0, 8)] * 128 + [(0, 0)]), 1024, "inconsistent"),
    "a part outside the file": (plain_frame([(0, 512), (0, 0)]), 512, "outside the file"),
    "many parts": (
        plain_frame(SOUND, [[0, 8, [512, 64, 4], "float32", False]] + [EMPTY_PART] * 16),
        1024,
        "inconsistent",
    ),
    "a large map": (struct.pack("<Q", 17 << 20), 1024, "limit is 16 MiB"),
    "a large window": (with_large_window(plain_frame(SOUND)), 1024, "inconsistent"),
}


def test_the_frame_that_the_next_test_spoils_is_sound():
    with_frame(plain_frame(SOUND), 1024)
    assert decompress_file("in", "out").size == 1024


@pytest.mark.parametrize("claim", FRAMES)
def test_a_frame_is_read_before_room_is_taken(claim, no_room):
    plain, size, cause = FRAMES[claim]
    with_frame(plain, size)
    for read in (verify_file, lambda path: decompress_file(path, "out")):
        with pytest.raises(KVCodecError, match=cause):
            read("in")


def test_a_record_beyond_the_files_end_is_not_even_read():
    with_frame(plain_frame([(2048, 0)]), 1024)
    frame = frames.Frame(container.Container(Path("in").read_bytes()), 1024)
    with pytest.raises(KVCodecError, match="inconsistent"):
        next(frame.kept_bytes())


def test_a_file_over_a_tebibyte_is_refused_unread():
    with Path("in").open("wb") as file:
        file.write(npy_header((1, 2**33, 64)))
        file.truncate(file.tell() + (1 << 40))
    with pytest.raises(KVCodecError, match="larger than 1 TiB"):
        kvcodec.load("in")


@pytest.mark.parametrize("tokens", [None, (290, 700)])
@pytest.mark.parametrize(("window_bytes", "most_windows"), [(32 << 20, 1), (20_000, 12)])
def test_layers_with_different_tokens_share_windows(
    tokens, window_bytes, most_windows, monkeypatch
):
    monkeypatch.setattr(sections, "_SECTION_BYTES", window_bytes)
    lengths = [*range(40), 900]
    cache = KVCache(
        [real(1, length, 16, skip=length) for length in lengths],
        start=[10 * layer for layer in range(40)] + [0],
        metadata={"kept": "in the output"},
    )
    kvcodec.save(cache, "in.kvc")
    totals = set()
    decompress_file("in.kvc", "out.npz", tokens=tokens, progress=lambda _, n: totals.add(n))
    assert max(totals) <= most_windows
    assert_same(kvcodec.load("out.npz"), kvcodec.load("in.kvc", tokens=tokens))


def test_windows_carry_no_metadata(monkeypatch):
    made, plan = [], sections.Plan
    monkeypatch.setattr(
        sections, "Plan", lambda own, *rest: made.append(own.whole) or plan(own, *rest)
    )
    data = kvcodec.compress(KVCache([X], rope=Rope(1e4), metadata={"a": 1}))
    sections.decode_sections(data, take=lambda _: None)
    assert [(each.arrays[0].rope, each.attributes.metadata) for each in made] == [(Rope(1e4), {})]


def test_a_batch_refuses_a_stream_of_far_more_rows_than_bytes():
    zeros = np.zeros((1, 2**22 + 1, 2), np.float32)
    stream = tkv1.encode(zeros, kind="v", step=1, gpu=True, block=2**20)
    placement, batch = tkv1.Placement(lambda head, token: 2 * token), tkv1.Batch()
    with pytest.raises(KVCodecError, match="256 rows for each byte"):
        batch.add(stream, placement)
    batch.add(stream, placement, 0, 10)
    assert batch.n_lanes == 1
