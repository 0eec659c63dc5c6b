"""Tells a file's type from its content, and hands it to its reader.

A format needs only a `Reader`, since a file is restored through the regions that it was read from.
To add one, write its module in readers/, and list its magic bytes in `_READERS` and its name in
`SUFFIXES`. `_read_zip` picks among the formats inside a zip file, which are also in `ZIPPED`.
"""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

from kvcodec.container import MAGIC
from kvcodec.errors import KVCodecError
from kvcodec.files import zips
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.readers import llama_cpp, npy, npz, safetensors, torch_save
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.paths import StrPath
from kvcodec.runtime.workspace import START_BYTES, Workspace

# It says where the cache's arrays lie in a file's bytes, or raises KVCodecError. It copies nothing.
Reader: TypeAlias = Callable[[Bytes, Hints], Contents]
_Magic: TypeAlias = bytes | tuple[bytes, ...]  # what a file starts with

# The types in which a cache alone can be saved, by suffix.
WRITERS = {"safetensors": safetensors.write, "npz": npz.write, "npy": npy.write}
# The usual suffix of every format that can be restored, by the name that a .kvc stores.
SUFFIXES = {
    "safetensors": "safetensors",
    "mlx-lm": "safetensors",
    "npz": "npz",
    "npy": "npy",
    "torch.save": "pt",
    "llama.cpp session": "bin",
    "llama.cpp slot": "bin",
}
ZIPPED = ("npz", "torch.save")  # Their CRCs are renewed when they are restored.

_INFLATED_UNSEEN = 16 << 20  # Up to this, inflating a zip file costs no more than looking into it.


def _read_zip(data: Bytes, hints: Hints) -> Contents:
    entries = zips.entries(data)
    contents = torch_save.read(data, entries, hints) or npz.read(data, entries, hints)
    zips.check_crcs(data, entries)
    return contents


_READERS: dict[_Magic, Reader] = {
    npy.MAGIC: npy.read,
    zips.MAGICS: _read_zip,
    (llama_cpp.SESSION, llama_cpp.SLOT): llama_cpp.read,
}
_REFUSED: dict[_Magic, str] = {
    MAGIC: "compressed already; `kvcodec decompress` expands it",
    b"TKV1": "a bare TKV1 stream; `kvcodec decode` reads those",
    b"GGUF": "a GGUF model, not a cache",
    b"\x80\x02\x8a\x0al\xfc": "in torch's old format; load it with torch and save it again",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a bare pickle, which is never loaded; save the cache with torch.save"
    ),
    (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh"): (  # gzip, zstd, xz and bzip2
        "packed by another program; unpack it first, or pipe it in"
    ),
    b"\x89HDF": "an HDF5 file; save the cache as safetensors or npz",
    b"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
}


def reader_for(start: bytes) -> Reader:
    """Picks the reader by a file's first `START_BYTES`, or says why there is none."""
    # safetensors has no magic: its JSON follows a length of 8 bytes, whose low half can look like
    # any magic. So a plausible length is tried first, and any other last.
    if is_safetensors(start):
        return safetensors.read
    for magic, reader in _READERS.items():
        if start.startswith(magic):
            return reader
    for magic, what in _REFUSED.items():
        if start.startswith(magic):
            raise KVCodecError(f"it is {what}")
    if start[8:9] == b"{":
        return safetensors.read
    known = "a .kvc, safetensors, npz, npy, torch.save or llama.cpp file"
    raise KVCodecError(f"it is not {known}" if start else "it is empty")


def is_safetensors(start: bytes) -> bool:
    """Tells whether a file starts with a length under 4 GiB, and then a JSON object."""
    return start[4:9] == b"\0\0\0\0{"


def is_supported(start: bytes) -> bool:
    """Tells whether a file is clearly of a type that we read."""
    return is_safetensors(start) or any(start.startswith(magic) for magic in _READERS)


def is_known(start: bytes) -> bool:
    """Tells whether a file is of a type that may hold a cache, be it one that we read or not."""
    return start[8:9] == b"{" or any(start.startswith(magic) for magic in [*_READERS, *_REFUSED])


def suffix_of(path: StrPath) -> str:
    """Returns a name's suffix in lower case, without its dot."""
    return Path(path).suffix.lower().removeprefix(".")


def read(data: Bytes, workspace: Workspace, hints: Hints, heads: int | None) -> Contents:
    """Finds the cache in a file of any known type, and splits it into `heads` if that is given."""
    reader = reader_for(data[:START_BYTES].tobytes())
    stored = _inflated(data, workspace) if reader is _read_zip else data
    contents = reader(stored, hints)
    contents.deflated = stored is not data
    return contents.with_heads(heads) if contents.reading and heads is not None else contents


def _inflated(data: Bytes, workspace: Workspace) -> Bytes:
    """Returns a zip file itself if no entry is deflated, and else a copy in which none is."""
    with zips.opened(data) as archive:
        members = archive.infolist()
        if not any(member.compress_type for member in members):
            return data
        is_torch = any(member.filename.endswith(f"/{torch_save.PICKLE}") for member in members)
        if not is_torch and sum(member.file_size for member in members) > _INFLATED_UNSEEN:
            npz.check_headers(archive)
    with workspace.temporary() as file:
        zips.repack(data, file, deflate=False)
    return workspace.map(file)
