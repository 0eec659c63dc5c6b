"""Files that are damaged, or past the limits. KVCODEC_FUZZ_RUNS lengthens the fuzzing."""

import contextlib
import io
import json
import os
import random
import struct
import warnings
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import zstandard
from support.caches import ROOT, pieces_of, real, resealed

import kvcodec
from kvcodec import KVCodecError, container, load
from kvcodec.files import compress_file, decompress_file, verify_file

RUNS = int(os.environ.get("KVCODEC_FUZZ_RUNS", 60))
X = real(1, 2, 6, 16).half()
TENSORS = {"k_0": X, "v_0": -X, "ids": torch.arange(6)}


def written(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def pickled(tree, **options):
    return written(lambda file: torch.save(tree, file, **options))


def with_header(text):
    return struct.pack("<Q", len(text)) + text


def with_empty_tensor(shape):
    entry = {"dtype": "F16", "shape": shape, "data_offsets": [0, 0]}
    return with_header(json.dumps({"keys": entry}).encode())


def npy_with(fields, length=118):
    text = f"{{'descr': '<f2', 'fortran_order': False, {fields}}}".ljust(length)
    return b"\x93NUMPY\1\0" + struct.pack("<H", length) + text.encode()


def with_central_field(content, offset, format, *values):
    """A zip file with another value in the last record of its directory."""
    content = bytearray(content)
    struct.pack_into(format, content, content.rindex(b"PK\1\2") + offset, *values)
    return bytes(content)


def nested(inner, depth, width=1):
    for _ in range(depth):
        inner = [inner] * width
    return inner


NPY, NPZ = written(np.save, X.numpy()), written(np.savez, **TENSORS)
SAFETENSORS, TORCH = safetensors.torch.save(TENSORS, {"rope_theta": "1e4"}), pickled(TENSORS)
ZIP = zipped({"k.npy": NPY})
ENTRY = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
BAD = {
    "is empty": lambda: b"",
    "is not a .kvc": lambda: b"hello, world",
    "kvcodec decode": lambda: b"TKV1....",
    "GGUF model": lambda: b"GGUF\3\0\0\0\0\0",
    "git lfs pull": lambda: b"version https://git-lfs.github.com/spec/v1\n",
    "unpack it first": lambda: zstandard.compress(SAFETENSORS),
    "bare pickle": lambda: b"\x80\x04K\x01.",
    "old format": lambda: pickled(TENSORS, _use_new_zipfile_serialization=False),
    "header is cut short": lambda: b"\xff" * 8 + b"{}",
    "its header describes": lambda: SAFETENSORS[:-1],
    "overlap": lambda: SAFETENSORS.replace(b"[48,432]", b"[46,430]"),
    "does not describe its bytes": lambda: SAFETENSORS.replace(b"[1,2,6,16]", b"[1,2,7,16]"),
    "not JSON": lambda: with_header(b'{"a":' * 100_000),
    "limit is 16 MiB": lambda: with_header(b"{}".ljust(17 << 20)),
    "commas and brackets": lambda: with_header(b'{"a":[%s0]}' % (b"[]," * 10**6)),
    "more than 32,768 tensors": lambda: with_header(
        b"{%s}" % b",".join(ENTRY % i for i in range(33_000))
    ),
    "'keys' does not describe": lambda: with_empty_tensor([0] + [1] * 32),
    "entry of 'keys' does not": lambda: with_empty_tensor([2**48, 0, 4]),
    "holds no cache": lambda: safetensors.torch.save({"weight": torch.ones(4, 4)}),
    "layers must be": lambda: written(np.save, np.ones((5000, 2, 1, 1, 1), "f2")),
    "pickled": lambda: written(np.save, np.array([{}])),
    "bytes present": lambda: NPY[:-1],
    "does not fit": lambda: NPY.replace(b"16), }" + b" " * 12, b"16" + b"0" * 12 + b"), }"),
    "0, 4. does not fit": lambda: npy_with(f"'shape': ({2**48}, 0, 4)"),
    "its header is .{'descr": lambda: npy_with(f"'shape': {(0,) * 65}", 300),
    "or too long": lambda: npy_with("'shape': (1, 0, 4)", 10_100),
    "description has .* 16 MiB": lambda: written(np.savez, kvcodec=np.zeros(16 << 20, "u1")),
    "int64": lambda: written(np.save, np.ones((1, 2, 4), int)),
    "neither NumPy nor torch": lambda: zipped({"a.txt": b""}),
    "or cut short": lambda: NPZ[:-9],
    "fails its checksum": lambda: NPZ[:400] + bytes([NPZ[400] ^ 1]) + NPZ[401:],
    "32,768 tensors; split": lambda: zipped(dict.fromkeys(map(str, range(33_000)), b"")),
    "claims more bytes": lambda: zipped({"k.npy": NPY}, zipfile.ZIP_DEFLATED).replace(
        struct.pack("<IH", len(NPY), 5), struct.pack("<IH", 2**31, 5)
    ),
    "directory has .* 16 MiB": lambda: zipped({f"{i:60000}": b"" for i in range(300)}),
    "'k.npy' claims more": lambda: with_central_field(ZIP, 42, "<I", 2**31),
    "more bytes than it has": lambda: with_central_field(ZIP, 20, "<II", 2**20, 2**20),
    "not where it should be": lambda: with_central_field(ZIP, 20, "<II", *[len(NPY) + 9] * 2),
    "is encrypted": lambda: with_central_field(ZIP, 8, "<H", 1),
    "the same name": lambda: zipped({"k.npy": NPY, "v.npy": NPY}).replace(b"v.npy", b"k.npy"),
    "not deflated": lambda: zipped({"k.npy": NPY}, zipfile.ZIP_BZIP2),
    "limit is 4 MiB": lambda: pickled(["x" * (5 << 20), X]),
    "nests 32 deep": lambda: pickled(nested(X, 40)),
    "objects": lambda: pickled(nested([0] * 1000, 20, 1000)),
    "times the bytes": lambda: pickled({"k": X.expand(10**5, -1, -1, -1)}),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_by_name_and_cause(cause, tmp_path):
    (path := tmp_path / "bad").write_bytes(BAD[cause]())
    for read in (load, lambda path: compress_file(path, tmp_path / "out")):
        with pytest.raises(KVCodecError, match=f"bad: .*{cause}"):
            read(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_zip_file_may_not_inflate_past_the_limit_for_files(tmp_path, monkeypatch):
    monkeypatch.setattr("kvcodec.files.zips.MAX_FILE_BYTES", 2 * len(NPY) - 1)
    (tmp_path / "in").write_bytes(zipped({"k.npy": NPY, "v.npy": NPY}, zipfile.ZIP_DEFLATED))
    with pytest.raises(KVCodecError, match="its entries claim more than"):
        load(tmp_path / "in")


def test_a_disk_without_room_is_not_filled_first(tmp_path, monkeypatch):
    (tmp_path / "in").write_bytes(zipped({"k.npy": NPY, "v.npy": NPY}, zipfile.ZIP_DEFLATED))
    kvcodec.save(kvcodec.KVCache([X]), tmp_path / "a.kvc")
    monkeypatch.setattr(
        os, "fstatvfs", lambda _: SimpleNamespace(f_blocks=9, f_bfree=1, f_frsize=1)
    )
    with pytest.raises(KVCodecError, match="No space left on device for 1,024 bytes"):
        load(tmp_path / "in")
    with pytest.raises(KVCodecError, match="No space left on device for 384 bytes"):
        decompress_file(tmp_path / "a.kvc", tmp_path / "out.npy")


def mangled(content, rng, front):
    """Changed in a few places, mostly where its structure is."""
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.choice([rng.randrange(front), -rng.randrange(1, 200), rng.randrange(1 << 30)])
        at %= len(content)
        new = [rng.randbytes(1), bytes([content[at] ^ 1]), rng.choice([b"\0", b"\xff"]) * 4]
        new = rng.choice([*new, str(rng.randrange(10)).encode(), rng.choice([b"-", b"[", b"e9"])])
        content[at : at + rng.choice([len(new)] * 9 + [0, 9])] = new
    return bytes(content)


def with_mangled_pickle(_, rng, front):
    """A zip's CRCs would hide such damage from the code behind them."""
    with zipfile.ZipFile(io.BytesIO(TORCH)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = next(iter(members))
    return zipped(members | {name: mangled(members[name], rng, front)})


def saved(name):
    return (ROOT / "tests/data/saved" / name).read_bytes()


SEEDS = {
    "safetensors": (SAFETENSORS, 250, mangled),
    "npy": (NPY, 128, mangled),
    "npz": (NPZ, 200, mangled),
    "deflated": (written(np.savez_compressed, **TENSORS), 100, mangled),
    "torch": (TORCH, 600, mangled),
    "pickle": (TORCH, 400, with_mangled_pickle),
    "mlx-lm": (saved("mlx-lm/plain-0.32.2.safetensors"), 1800, mangled),
    "older mlx-lm": (saved("mlx-lm/mixed-0.31.3.safetensors"), 1100, mangled),
    "session": (saved("llama.cpp/session.bin"), 560, mangled),
    "slot": (saved("llama.cpp/sliding.bin"), 560, mangled),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_mangled_file_is_refused_or_comes_back_byte_for_byte(seed, tmp_path):
    (content, front, mangle), rng, refused = SEEDS[seed], random.Random(0), 0
    source, packed, back = (tmp_path / name for name in ("in", "in.kvc", "back"))
    options = {"lossless": True, "rope": None, "threads": 1}
    options |= {"heads": 3} if seed in ("session", "slot") else {}
    for _ in range(RUNS):
        source.unlink(missing_ok=True)
        source.write_bytes(changed := mangle(content, rng, front))
        try:
            deflated = compress_file(source, packed, **options).info.origin.deflated
        except KVCodecError:
            refused += 1
            continue
        decompress_file(packed, back, threads=1)
        assert deflated or back.read_bytes() == changed
    assert RUNS // 10 < refused < RUNS


@pytest.fixture
def forge(tmp_path):
    """Gives a .kvc's frame, and a function that decompresses it with another, rightly summed."""
    (tmp_path / "in").write_bytes(NPZ)
    compress_file(tmp_path / "in", path := tmp_path / "a.kvc")
    stored, (header, pieces) = container.Container(data := path.read_bytes()), pieces_of(data)

    def decompress_with(plain, **fields):
        frame = zstandard.compress(plain)
        sums = {"frame_bytes": len(frame), "frame_checksum": f"{container.checksum(frame):016x}"}
        entries = json.loads(header.text)
        entries["origin"] |= sums | fields
        forged = container.Header(header.codec, header.setting, header.piece_tokens, header.layout)
        vars(forged)["text"] = (text := json.dumps(entries).encode()) + b" " * (-len(text) % 16)
        path.unlink()
        path.write_bytes(resealed(forged, pieces) + frame)
        decompress_file(path, tmp_path / "out")
        verify_file(path)

    plain = zstandard.ZstdDecompressor().stream_reader(stored.frame().data).read()
    decompress_with(plain)
    return plain, decompress_with


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"size": 1 << 39}, "size of the original file"),
        ({"size": len(NPZ) + 1}, "inconsistent"),
        ({"size": 100}, "outside the file"),
        ({"size": "1"}, "does not describe a file"),
        ({"format": "../x"}, "a newer kvcodec"),
        ({"frame_checksum": "0" * 16}, "fails its checksum"),
        ({"frame_bytes": 1}, "follow its end"),
        ({"future": 1}, "does not describe a file"),
    ],
    ids=str,
)
def test_a_false_origin_is_refused(forge, fields, cause):
    plain, decompress_with = forge
    with pytest.raises(KVCodecError, match=cause):
        decompress_with(plain, **fields)


def test_a_frame_has_a_limited_number_of_holes(forge, monkeypatch):
    plain, decompress_with = forge
    monkeypatch.setattr("kvcodec.files.frames._MAX_HOLES", 1)  # it has two
    with pytest.raises(KVCodecError, match="inconsistent"):
        decompress_with(plain)


def test_a_mangled_frame_raises_nothing_but_refusals(forge):
    (plain, decompress_with), rng, accepted = forge, random.Random(0), 0
    for _ in range(2 * RUNS):
        with contextlib.suppress(KVCodecError), warnings.catch_warnings(action="error"):
            decompress_with(mangled(plain, rng, 130), deflated=rng.random() < 0.2)
            accepted += 1
    assert 0 < accepted < 1.5 * RUNS


def test_every_truncation_and_flipped_byte_of_a_frame_is_refused(tmp_path):
    (tmp_path / "in").write_bytes(SAFETENSORS)
    frame_bytes = compress_file(tmp_path / "in", tmp_path / "a.kvc").info.origin.frame_bytes
    data = (tmp_path / "a.kvc").read_bytes()
    for at in range(len(data) - frame_bytes, len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]):
            with pytest.raises(KVCodecError, match="damaged"):
                kvcodec.verify(damaged)
