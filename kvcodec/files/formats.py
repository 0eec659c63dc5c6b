"""Tells a file's type from its content, and hands it to its reader."""

from pathlib import Path

from kvcodec.container import MAGIC
from kvcodec.errors import KVCodecError
from kvcodec.files import zips
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.readers import llama_cpp, numpy, safetensors, torch_save
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.paths import StrPath
from kvcodec.runtime.workspace import START_BYTES, Workspace

WRITERS = {
    "safetensors": safetensors.write,
    "npz": numpy.write_npz,
    "npy": numpy.write_npy,
}
SUFFIXES = {
    "safetensors": "safetensors",
    "mlx-lm": "safetensors",
    "npz": "npz",
    "npy": "npy",
    "torch.save": "pt",
    "llama.cpp session": "bin",
    "llama.cpp slot": "bin",
}
ZIPPED = ("npz", "torch.save")

_INFLATED_UNSEEN = 16 << 20  # up to this, inflating a zip file costs no more than looking into it
_MAGICS = {
    MAGIC: "kvc",
    b"\x93NUMPY": "npy",
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
    llama_cpp.SESSION: "llama.cpp",
    llama_cpp.SLOT: "llama.cpp",
}
_OTHERS = {
    b"TKV1": "a bare TKV1 stream; `kvcodec decode` reads those",
    b"GGUF": "a GGUF model, not a cache",
    b"\x80\x02\x8a\x0al\xfc": "in torch's old format; load it with torch and save it again",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a bare pickle, which is never loaded; save the cache with torch.save"
    ),
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh"): (
        "packed by another program; unpack it first, or pipe it in"
    ),
    b"\x89HDF": "an HDF5 file; save the cache as safetensors or npz",
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
}


def family_of(start: bytes) -> str:
    """Going by a file's first 32 bytes or more."""
    if start[4:9] == b"\0\0\0\0{":  # first, since the header's size can look like a magic
        return "safetensors"
    for magic, name in _MAGICS.items():
        if start.startswith(magic):
            return name
    for magics, what in _OTHERS.items():
        if start.startswith(magics):  # type: ignore[arg-type]
            raise KVCodecError(f"it is {what}")
    if start[8:9] == b"{":
        return "safetensors"
    known = "a .kvc, safetensors, npz, npy, torch.save or llama.cpp file"
    raise KVCodecError(f"it is not {known}" if start else "it is empty")


def is_known(start: bytes) -> bool:
    """Whether a file is of a type that may hold a cache, be it one that we read or not."""
    return start[8:9] == b"{" or any(map(start.startswith, [*_MAGICS, *_OTHERS]))  # type: ignore[arg-type]


def suffix_of(path: StrPath) -> str:
    return Path(path).suffix.lower().removeprefix(".")


def require_uncompressed(start: bytes) -> str:
    """Gives the family of a file that starts like this."""
    if (family := family_of(start)) == "kvc":
        raise KVCodecError("it is compressed already; `kvcodec decompress` expands it")
    return family


def read(data: Bytes, workspace: Workspace, hints: Hints) -> Contents:
    family = require_uncompressed(data[:START_BYTES].tobytes())
    if family == "zip":
        contents = _read_zip(data, workspace, hints)
    elif family == "llama.cpp":
        if hints[:3] != Hints()[:3]:
            raise KVCodecError(
                "llama.cpp fixes the layout, so --keys, --values and --axes are void"
            )
        contents = llama_cpp.read(data)
    else:
        contents = (numpy.read_npy if family == "npy" else safetensors.read)(data, hints)
    has_cache = bool(contents.reading)
    return contents.with_heads(hints.heads) if has_cache and hints.heads is not None else contents


def _read_zip(data: Bytes, workspace: Workspace, hints: Hints) -> Contents:
    members = zips.members(data)
    if deflated := any(member.compress_type for member in members):
        is_torch = any(member.filename.endswith("/data.pkl") for member in members)
        if not is_torch and sum(member.file_size for member in members) > _INFLATED_UNSEEN:
            numpy.check_npz(zips.previews(data, numpy.MAX_HEADER_BYTES))
        with workspace.temporary() as file:
            zips.repack(data, file, deflate=False)
        data = workspace.map(file)
    entries = zips.entries(data)
    if pickle := torch_save.pickle_of(entries):
        contents = torch_save.read(data, entries, pickle, hints)
    else:
        contents = numpy.read_npz(data, entries, hints)
    zips.check_crcs(data, entries)
    contents.deflated = deflated
    return contents
