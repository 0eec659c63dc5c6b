"""Caches in NumPy's npz and npy files. NumPy has no bf16 or fp8, so those are written as f32."""

import io
import json
import math
import tokenize
import zipfile
from typing import IO, BinaryIO

import numpy as np

from kvcodec.arrays import Bytes, dtype_name
from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.files import named
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.reading import require_small_index
from kvcodec.files.regions import FLOAT_SIZES, Region, write_in_order
from kvcodec.files.zips import Entry
from kvcodec.layout import parse_json

_DESCRIPTION = "kvcodec.npy"  # the npz entry with the metadata and the true dtypes, as JSON bytes
_MAX_HEADER_BYTES = 10_016  # NumPy's own limit, with what precedes it


def read_npy(data: Bytes, hints: Hints) -> Contents:
    region, dtype, _ = _array(data, 0, len(data))
    if dtype.hasobject:
        raise KVCodecError("it holds pickled objects, which are never loaded")
    if not region:
        raise KVCodecError(f"its array is {brief(str(dtype))}, but a cache is floating-point")
    return named.read("npy", data, {"": region}, {}, hints)[0]


def read_npz(data: Bytes, entries: list[Entry], hints: Hints) -> Contents:
    tensors: dict[str, Region | None] = {}
    strings: dict[str, str] = {}
    dtypes: dict[str, str] = {}
    for name, offset, size, *_ in entries:
        if name == _DESCRIPTION:
            require_small_index("description", size)
            strings, dtypes = _description(data[_array(data, offset, size)[2] : offset + size])
        elif name.endswith(".npy"):
            tensors[name.removesuffix(".npy")] = _array(data, offset, size)[0]
    if not tensors:
        raise KVCodecError("it is a zip file, but of neither NumPy nor torch; unpack it first")
    contents, sources = named.read("npz", data, tensors, strings, hints)
    for layer, match in enumerate(sources):
        for kind, name in match._asdict().items():
            if name in dtypes:
                contents.dtypes[layer, kind] = dtype_name(dtypes[name])
    return contents


def _array(data: Bytes, offset: int, size: int) -> tuple[Region | None, np.dtype[np.generic], int]:
    """Its region, if it is floating-point; its type; and where its elements start."""
    file = io.BytesIO(data[offset : offset + min(size, _MAX_HEADER_BYTES)].data)
    malformed = (ValueError, EOFError, RecursionError, OverflowError, SyntaxError, TypeError)
    try:
        formats = np.lib.format
        old = formats.read_magic(file) == (1, 0)
        header = formats.read_array_header_1_0 if old else formats.read_array_header_2_0
        shape, fortran, dtype = header(file)
    except (*malformed, LookupError, MemoryError, Warning, tokenize.TokenError) as error:
        raise KVCodecError(f"not a valid npy array: {brief(str(error))}") from None
    start = offset + file.tell()
    if dtype.hasobject:
        return None, dtype, start
    sound = len(shape) <= 64 and all(type(n) is int and 0 <= n < 1 << 48 for n in shape)
    if not sound or math.prod(shape) * dtype.itemsize != offset + size - start:
        raise KVCodecError(f"an array of shape {brief(list(shape))} does not fit the bytes present")
    # Two bytes of no type are how MLX and ml_dtypes save bf16.
    name = "bfloat16" if dtype == np.dtype("V2") else dtype.name
    if name not in FLOAT_SIZES:
        return None, dtype, start
    region = Region.dense(start, shape[::-1] if fortran else shape, name)
    region = region.transposed(range(len(shape))[::-1]) if fortran else region
    return region._replace(big_endian=dtype.byteorder == ">"), dtype, start


def _description(text: Bytes) -> tuple[dict[str, str], dict[str, str]]:
    match parse_json(text.tobytes()):
        case {"metadata": dict(strings), "dtypes": dict(dtypes)}:
            if all(isinstance(value, str) for value in strings.values()):
                return strings, dtypes
    raise KVCodecError(f"its entry {_DESCRIPTION} does not describe a cache")


def write_npz(cache: KVCache, file: BinaryIO) -> None:
    layout = cache.layout()
    dtypes = {named.name_of(array): array.dtype for array in layout.arrays}
    text = json.dumps({"metadata": named.to_strings(layout), "dtypes": dtypes})
    require_small_index("description", len(text))
    with zipfile.ZipFile(file, "w") as archive:
        for array in layout.arrays:
            with archive.open(f"{named.name_of(array)}.npy", "w", force_zip64=True) as entry:
                dtype = _write_header(entry, array.shape, array.dtype)
                write_in_order(entry, cache.array(array), dtype)
        with archive.open(_DESCRIPTION, "w") as entry:
            np.save(entry, np.frombuffer(text.encode(), np.uint8))


def write_npy(cache: KVCache, file: BinaryIO) -> None:
    """One array `[layers, 2, ...]`, or `[layers, 1, ...]` without values. No attributes."""
    layout = cache.layout()
    forms = {(array.shape, array.dtype) for array in layout.arrays}
    kinds, uneven = divmod(len(layout.arrays), len(layout.keys))
    if len(forms) > 1 or uneven or any(array.scale for array in layout.arrays):
        raise KVCodecError(
            "an npy file holds one array, so the layers must be alike and have no scales; "
            "use .safetensors or .npz"
        )
    ((shape, dtype),) = forms
    dtype = _write_header(file, (len(layout.keys), kinds, *shape), dtype)
    for array in layout.arrays:
        write_in_order(file, cache.array(array), dtype)


def _write_header(file: IO[bytes], shape: tuple[int, ...], dtype: str) -> str:
    """Gives the type that it named."""
    dtype = "float16" if dtype == "float16" else "float32"
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
    return dtype
