"""Caches in NumPy's npz and npy files. NumPy has no bf16 or fp8, so those are written as f32."""

import json
import math
import re
import zipfile
from collections.abc import Iterable
from typing import IO, BinaryIO, NamedTuple

import numpy as np

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.files import tensor_dicts
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.regions import FLOAT_SIZES, Region, write_in_order
from kvcodec.files.zips import Entry, Preview
from kvcodec.runtime.arrays import Bytes, dtype_name
from kvcodec.runtime.inputs import require_small_index
from kvcodec.runtime.json_limits import parse_json

_DESCRIPTION = "kvcodec.npy"  # the npz entry with the metadata and the true dtypes, as JSON bytes
MAX_HEADER_BYTES = 10_016  # NumPy's own limit, with what precedes it
_RECORDS = re.compile(r"""['"]descr['"]\s*:\s*[\[(]""")
_DESCR = re.compile(r"""['"]descr['"]\s*:\s*['"]([<>=|]?[\w?\[\]]{1,32})['"]""", re.ASCII)
_ORDER = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)\b""")
# At most 64 sizes, which Python 2 wrote with an L.
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(\s*+((?:[0-9]{1,20}+L?\s*+,?\s*+){0,64}+)\)""")


class _Header(NamedTuple):
    """What precedes an npy array's elements."""

    nbytes: int
    dtype: str  # NumPy's name for it, such as "float32" or "object"
    shape: tuple[int, ...] = ()
    fortran_order: bool = False
    big_endian: bool = False

    def region(self, offset: int) -> Region | None:
        """Where the elements are, if they are floating-point. `offset` is the header's own."""
        if self.dtype not in FLOAT_SIZES:
            return None
        shape, order = self.shape, range(len(self.shape))
        if self.fortran_order:
            shape, order = shape[::-1], order[::-1]
        region = Region.dense(offset + self.nbytes, shape, self.dtype).transposed(order)
        return region._replace(big_endian=self.big_endian)


def read_npy(data: Bytes, hints: Hints) -> Contents:
    header = _header(data[:MAX_HEADER_BYTES].tobytes(), len(data))
    if header.dtype == "object":
        raise KVCodecError("it holds pickled objects, which are never loaded")
    if not (region := header.region(0)):
        raise KVCodecError(f"its array is {brief(header.dtype)}, but a cache is floating-point")
    return tensor_dicts.read("npy", data, {"": region}, {}, hints)[0]


def check_npz(previews: Iterable[Preview]) -> None:
    """Refuses what the entries' sizes and first bytes show to be wrong, before any is inflated."""
    dtypes = set()
    for name, size, start in previews:
        if name == _DESCRIPTION:
            require_small_index("description", size)
        if name.endswith(".npy"):
            dtypes.add(_header(start, size).dtype)
    if not dtypes:
        raise _other_zip()
    if dtypes.isdisjoint(FLOAT_SIZES):
        raise KVCodecError("it holds no cache: none of its arrays is floating-point")


def _other_zip() -> KVCodecError:
    return KVCodecError("it is a zip file, but of neither NumPy nor torch; unpack it first")


def read_npz(data: Bytes, entries: list[Entry], hints: Hints) -> Contents:
    tensors: dict[str, Region | None] = {}
    strings: dict[str, str] = {}
    dtypes: dict[str, str] = {}
    for name, offset, size, *_ in entries:
        if not name.endswith(".npy"):
            continue
        entry = data[offset : offset + size]
        header = _header(entry[:MAX_HEADER_BYTES].tobytes(), size)
        if name == _DESCRIPTION:
            require_small_index("description", size)
            strings, dtypes = _description(entry[header.nbytes :])
        else:
            tensors[name.removesuffix(".npy")] = header.region(offset)
    if not tensors:
        raise _other_zip()
    contents, sources = tensor_dicts.read("npz", data, tensors, strings, hints)
    for layer, match in enumerate(sources):
        for kind, name in match._asdict().items():
            if name in dtypes:
                contents.dtypes[layer, kind] = dtype_name(dtypes[name])
    return contents


def _header(start: bytes, size: int) -> _Header:
    """Of an array that has `size` bytes with its header, and starts like this.

    The header is a Python literal. NumPy's reader compiles it, which can take milliseconds for
    each of thousands of arrays, and warns of old spellings. So its three fields are picked out.
    """
    text_at = 10 if start[6:7] == b"\1" else 12  # version 1 has two bytes for the length
    nbytes = text_at + int.from_bytes(start[8:text_at], "little")
    if not start.startswith(b"\x93NUMPY") or nbytes > len(start):
        raise KVCodecError("not a valid npy array: its header is missing, cut short or too long")
    text = start[text_at:nbytes].decode("latin-1")
    if _RECORDS.search(text):
        return _Header(nbytes, "structured")
    descr, order, sizes = (pattern.search(text) for pattern in (_DESCR, _ORDER, _SHAPE))
    try:
        dtype = np.dtype(descr[1]) if descr else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not order or not sizes:
        raise KVCodecError(f"not a valid npy array: its header is {brief(text)}")
    if dtype.hasobject:
        return _Header(nbytes, "object")
    shape = tuple(map(int, re.findall("[0-9]+", sizes[1])))
    if max(shape, default=0) >= 1 << 48 or math.prod(shape) * dtype.itemsize != size - nbytes:
        raise KVCodecError(f"an array of shape {brief(list(shape))} does not fit the bytes present")
    # Two bytes of no type are how MLX and ml_dtypes save bf16.
    name = "bfloat16" if dtype == np.dtype("V2") else dtype.name
    return _Header(nbytes, name, shape, order[1] == "True", dtype.byteorder == ">")


def _description(text: Bytes) -> tuple[dict[str, str], dict[str, str]]:
    match parse_json(text.tobytes()):
        case {"metadata": dict(strings), "dtypes": dict(dtypes)}:
            if all(isinstance(value, str) for value in strings.values()):
                return strings, dtypes
    raise KVCodecError(f"its entry {_DESCRIPTION} does not describe a cache")


def write_npz(cache: KVCache, file: BinaryIO) -> None:
    layout = cache.layout()
    dtypes = {tensor_dicts.name_of(array): array.dtype for array in layout.arrays}
    text = json.dumps({"metadata": tensor_dicts.to_strings(layout), "dtypes": dtypes})
    require_small_index("description", len(text))
    with zipfile.ZipFile(file, "w") as archive:
        for array in layout.arrays:
            with archive.open(f"{tensor_dicts.name_of(array)}.npy", "w", force_zip64=True) as entry:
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
