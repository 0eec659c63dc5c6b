"""Caches in NumPy's npy files. NumPy has no bf16 or fp8, so those are written as f32."""

import math
import re
from typing import IO, NamedTuple

import numpy as np

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.files import tensor_dicts
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.regions import FLOAT_TYPES, Region, write_in_order
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.inputs import is_size
from kvcodec.runtime.safetensors_index import DTYPE_SIZES

MAGIC = b"\x93NUMPY"  # The version follows in two bytes, and then the header's length.
MAX_HEADER_BYTES = 10_016  # NumPy's own limit, with what precedes it
_RECORDS = re.compile(r"""['"]descr['"]\s*:\s*[\[(]""")
_DESCR = re.compile(r"""['"]descr['"]\s*:\s*['"]([<>=|]?[\w?\[\]]{1,32})['"]""", re.ASCII)
_ORDER = re.compile(r"""['"]fortran_order['"]\s*:\s*(True|False)\b""")
# A shape has at most 64 sizes, which Python 2 wrote with an L.
_SHAPE = re.compile(r"""['"]shape['"]\s*:\s*\(\s*+((?:[0-9]{1,20}+L?\s*+,?\s*+){0,64}+)\)""")


class Header(NamedTuple):
    """What precedes an npy array's elements."""

    nbytes: int
    dtype: str  # NumPy's name for it, such as "float32" or "object"
    region: Region | None = None  # where the elements lie, if they are of a type that is known


def read(data: Bytes, hints: Hints) -> Contents:
    header = parse_header(data[:MAX_HEADER_BYTES].tobytes(), len(data))
    if header.dtype == "object":
        raise KVCodecError("it holds pickled objects, which are never loaded")
    if header.dtype not in FLOAT_TYPES:
        raise KVCodecError(f"its array is {brief(header.dtype)}, but a cache is floating-point")
    return tensor_dicts.fill(Contents("npy", data), {"": header.region}, {}, hints)


def parse_header(start: bytes, size: int, offset: int = 0) -> Header:
    """Parses the `start` of an array that lies at `offset`, and has `size` bytes with its header.

    The header is a Python literal. NumPy's reader compiles it, which can take milliseconds for
    each of thousands of arrays, and warns of old spellings. So its three fields are picked out.
    """
    text_at = 10 if start[6:7] == b"\1" else 12  # The length has two bytes in version 1, else four.
    nbytes = text_at + int.from_bytes(start[8:text_at], "little")
    if not start.startswith(MAGIC) or nbytes > len(start):
        raise KVCodecError("not a valid npy array: its header is missing, cut short or too long")
    text = start[text_at:nbytes].decode("latin-1")
    if _RECORDS.search(text):
        return Header(nbytes, "structured")
    descr, order, sizes = (pattern.search(text) for pattern in (_DESCR, _ORDER, _SHAPE))
    try:
        dtype = np.dtype(descr[1]) if descr else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or not order or not sizes:
        raise KVCodecError(f"not a valid npy array: its header is {brief(text)}")
    if dtype.hasobject:
        return Header(nbytes, "object")
    shape = list(map(int, re.findall("[0-9]+", sizes[1])))
    if not all(map(is_size, shape)) or math.prod(shape) * dtype.itemsize != size - nbytes:
        raise KVCodecError(f"an array of shape {brief(shape)} does not fit the bytes present")
    # MLX and ml_dtypes save bf16 as two bytes of no type.
    name = "bfloat16" if dtype == np.dtype("V2") else dtype.name
    if name not in DTYPE_SIZES:
        return Header(nbytes, name)
    axes = range(len(shape))[::-1] if order[1] == "True" else range(len(shape))  # slowest first
    region = Region.dense(offset + nbytes, [shape[axis] for axis in axes], name).transposed(axes)
    return Header(nbytes, name, region._replace(big_endian=dtype.byteorder == ">"))


def write(cache: KVCache, file: IO[bytes]) -> None:
    """Writes one array `[layers, 2, ...]`, or `[layers, 1, ...]` without values. RoPE is lost."""
    layout = cache.layout()
    forms = {(array.shape, array.dtype) for array in layout.arrays}
    kinds, uneven = divmod(len(layout.arrays), len(layout.keys))
    if (
        len(forms) > 1
        or uneven
        or any(array.scale for array in layout.arrays)
        or cache.exact_layouts()
    ):
        raise KVCodecError(
            "an npy file holds one array, so the layers must be alike and have no scales, "
            "states or exact rows; use .safetensors or .npz"
        )
    ((shape, dtype),) = forms
    write_header(file, (len(layout.keys), kinds, *shape), dtype := type_for_numbers(dtype))
    for array in layout.arrays:
        write_in_order(file, cache.array(array), dtype)


def type_for_numbers(dtype: str) -> str:
    """Returns the narrowest of NumPy's types that holds keys or values of this type."""
    return "float16" if dtype == "float16" else "float32"


def write_header(file: IO[bytes], shape: tuple[int, ...], dtype: str) -> None:
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
