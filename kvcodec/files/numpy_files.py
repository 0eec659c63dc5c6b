"""Caches in npz and npy files. NumPy has no bf16 or fp8, so those are written as f32."""

import contextlib
import json
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from kvcodec.arrays import as_tensor, dtype_name
from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.files.names import from_named, to_strings, to_tensors
from kvcodec.layout import parse_json

_DESCRIPTION = "kvcodec"  # the npz entry with the metadata and the true dtypes, as JSON bytes
_DEFLATE_RATIO = 1032  # the most that deflate can expand


def write_npz(cache: KVCache, file: BinaryIO) -> None:
    tensors = to_tensors(cache)
    dtypes = {name: dtype_name(tensor.dtype) for name, tensor in tensors.items()}
    text = json.dumps({"metadata": to_strings(cache), "dtypes": dtypes})
    arrays: dict[str, Any] = {name: _to_numpy(tensor) for name, tensor in tensors.items()}
    arrays[_DESCRIPTION] = np.frombuffer(text.encode(), np.uint8)
    np.savez(file, **arrays)


def read_npz(path: Path) -> KVCache:
    import torch

    arrays = {}
    with _parsing("npz"), zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if sum(member.file_size for member in members) > _DEFLATE_RATIO * path.stat().st_size:
            raise KVCodecError("its entries claim more bytes than it can hold")
        for member in members:
            if not member.filename.endswith(".npy"):
                raise KVCodecError(f"it is a zip file, but {brief(member.filename)} is no array")
            with archive.open(member) as entry:
                arrays[member.filename.removesuffix(".npy")] = _read_array(entry, member.file_size)
    strings, dtypes = _description(arrays.pop(_DESCRIPTION, None))
    tensors = {
        name: _to_tensor(array).to(getattr(torch, dtype_name(dtypes.get(name, array.dtype))))
        for name, array in arrays.items()
    }
    return from_named(tensors, strings)


def _description(array: Any) -> tuple[dict[str, str], dict[str, str]]:
    if array is None:
        return {}, {}
    match parse_json(array.tobytes()):
        case {"metadata": dict(strings), "dtypes": dict(dtypes)}:
            if all(isinstance(value, str) for value in strings.values()):
                return strings, dtypes
    raise KVCodecError(f"its entry {_DESCRIPTION} does not describe a cache")


def write_npy(cache: KVCache, file: BinaryIO) -> None:
    """One array `[layers, 2, ...]`, or `[layers, 1, ...]` without values. No attributes."""
    layout = cache.layout()
    forms = {(array.shape, array.dtype) for array in layout.arrays}
    kinds = len(layout.arrays) / len(layout.keys)
    if len(forms) > 1 or not kinds.is_integer() or any(array.scale for array in layout.arrays):
        raise KVCodecError(
            "an npy file holds one array, so the layers must be alike and have no scales; "
            "use .safetensors or .npz"
        )
    arrays = [_to_numpy(tensor) for tensor in to_tensors(cache).values()]
    np.save(file, np.stack(arrays).reshape(len(layout.keys), int(kinds), *arrays[0].shape))


def read_npy(path: Path) -> KVCache:
    with _parsing("npy"), path.open("rb") as file:
        array = _read_array(file, path.stat().st_size)
    tensor = _to_tensor(array)
    if array.ndim == 3:
        return KVCache([tensor])
    if array.ndim not in (5, 6) or array.shape[1] not in (1, 2):
        raise KVCodecError(
            f"its array is {list(array.shape)}, but must be [layers, 2, heads, tokens, dim] "
            "(a batch axis may precede heads), or one layer's [heads, tokens, dim]"
        )
    return KVCache(tensor[:, 0], tensor[:, 1] if array.shape[1] == 2 else None)


def _read_array(file: IO[bytes], size: int) -> Any:
    """`numpy.load`, but holding the header's claim against `size` before it allocates."""
    formats = np.lib.format
    old = formats.read_magic(file) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        raise KVCodecError("it holds pickled objects, which are never loaded")
    if math.prod(shape) * dtype.itemsize != size - file.tell():
        raise KVCodecError(f"an array of shape {brief(list(shape))} does not fit the bytes present")
    file.seek(0)
    return formats.read_array(file, allow_pickle=False)


@contextlib.contextmanager
def _parsing(kind: str) -> Iterator[None]:
    malformed = (ValueError, EOFError, OSError, RuntimeError, OverflowError, SyntaxError, TypeError)
    try:
        yield
    except (*malformed, zipfile.BadZipFile, zlib.error, tokenize.TokenError) as error:
        raise KVCodecError(f"not a valid {kind} file ({str(error)[:200]})") from None


def _to_tensor(array: Any) -> Any:
    dtype_name(array.dtype)
    return as_tensor(array)


def _to_numpy(tensor: Any) -> Any:
    return (tensor if dtype_name(tensor.dtype) == "float16" else tensor.float()).numpy()
