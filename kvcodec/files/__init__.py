"""Caches in files: .kvc, safetensors, npz and npy (docs/cli.md)."""

from pathlib import Path
from typing import Any, Unpack

from kvcodec.atomic import StrPath, atomic_file
from kvcodec.cache import KVCache
from kvcodec.codec import decompress
from kvcodec.compression import Compression, Options
from kvcodec.container import MAGIC
from kvcodec.errors import KVCodecError
from kvcodec.files import numpy_files, safetensors_files
from kvcodec.files.reading import mapped, naming
from kvcodec.outputs import FileOutput

__all__ = ["file_type", "load", "save", "type_for_suffix"]

_WRITERS = {
    "safetensors": safetensors_files.write,
    "npz": numpy_files.write_npz,
    "npy": numpy_files.write_npy,
}
_READERS = {
    "safetensors": safetensors_files.read,
    "npz": numpy_files.read_npz,
    "npy": numpy_files.read_npy,
}


def file_type(path: StrPath) -> str:
    """What a file holds, going by its first bytes."""
    start = mapped(path)[:16].tobytes()
    magics = {MAGIC: "kvc", b"\x93NUMPY": "npy", b"PK\x03\x04": "npz", b"PK\x05\x06": "npz"}
    for magic, name in magics.items():
        if start.startswith(magic):
            return name
    if start.startswith(b"TKV1"):
        raise KVCodecError(f"{path} is a bare TKV1 stream; `kvcodec decode` reads those")
    if start[8:9] == b"{":
        return "safetensors"
    found = "is not a .kvc, safetensors, npz or npy file" if start else "is empty"
    raise KVCodecError(f"{path} {found}")


def type_for_suffix(path: StrPath) -> str:
    name = Path(path).suffix.lower().removeprefix(".")
    if name not in ("kvc", *_WRITERS):
        raise KVCodecError(f"the name {path} must end in .kvc, .safetensors, .npz or .npy")
    return name


def load(path: StrPath, **options: Any) -> KVCache:
    """Reads a cache of torch tensors from any known type of file, whatever its name.

    A .kvc takes the options of `decompress`.
    """
    kind = file_type(path)
    data = mapped(path)
    with naming(path):
        if kind == "kvc":
            return decompress(data, **options)
        _refuse_options(options, kind)
        return _READERS[kind](Path(path))


def save(
    cache: KVCache, path: StrPath, *, overwrite: bool = True, **options: Unpack[Options]
) -> None:
    """Writes a cache in the type that the name ends in. The file appears whole or not at all.

    A .kvc is compressed, by default with loss, and takes the options of `compress`.
    """
    kind = type_for_suffix(path)
    if kind != "kvc":
        _refuse_options(options, kind)
    if not isinstance(cache, KVCache):
        raise KVCodecError(f"expected a KVCache, not {type(cache).__name__}")
    with atomic_file(path, overwrite=overwrite) as file:
        if kind == "kvc":
            Compression(cache, **options).write(FileOutput(file))
        else:
            _WRITERS[kind](cache, file)


def _refuse_options(options: Any, kind: str) -> None:
    if options:
        raise KVCodecError(f"{next(iter(options))} applies to .kvc files only, not to {kind}")
