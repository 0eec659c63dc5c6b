"""Reads where the tensors of a safetensors file lie, which its own library does not tell."""

import math
from typing import BinaryIO, NamedTuple

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import EXACT_ITEM_SIZES, Bytes
from kvcodec.runtime.inputs import (
    MAX_AXES,
    MAX_INDEX_BYTES,
    front_only,
    is_size,
    read_errors,
    require_few_tensors,
    require_small_index,
)
from kvcodec.runtime.json_limits import parse_json

DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I32": "int32",
    "I64": "int64",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
DTYPE_SIZES = EXACT_ITEM_SIZES
LENGTH_BYTES = 8  # A file starts with the length of its JSON header.


class StoredTensor(NamedTuple):
    """A dense, little-endian tensor, `offset` bytes from the start of the file."""

    offset: int
    shape: list[int]
    dtype: str


def header_end(start: bytes | memoryview) -> int:
    """Returns how much of a file that starts like this `read_index` will look at."""
    size = int.from_bytes(start[:LENGTH_BYTES], "little")
    return LENGTH_BYTES + (size if size <= MAX_INDEX_BYTES else 0)


def header_only(file: BinaryIO) -> Bytes:
    """Returns a file that has just been opened, with zeros in place of its tensors."""
    with read_errors():
        return front_only(file, header_end(file.read(LENGTH_BYTES)))


def read_index(data: Bytes) -> tuple[dict[str, StoredTensor | None], dict[str, str]]:
    """Returns the tensors by name, and the metadata. A tensor of any other type is None."""
    size = int.from_bytes(data[:LENGTH_BYTES].tobytes(), "little")
    if (start := LENGTH_BYTES + size) > len(data):
        raise _invalid("its header is cut short")
    require_small_index("header", size)
    header = parse_json(data[LENGTH_BYTES:start].tobytes(), f"{_invalid('its header')}")
    if not isinstance(header, dict):
        raise _invalid("its header is not a JSON object")
    metadata = header.pop("__metadata__", None) or {}
    if not isinstance(metadata, dict) or not all(type(text) is str for text in metadata.values()):
        raise _invalid("its metadata is not all text")
    require_few_tensors(len(header))
    tensors = {name: _tensor(name, entry, start) for name, entry in header.items()}
    end = 0
    for first, stop in sorted(entry["data_offsets"] for entry in header.values()):
        if first != end:
            raise _invalid("its tensors overlap, or leave a gap")
        end = stop
    if start + end != len(data):
        raise _invalid(f"it has {len(data):,} bytes, but its header describes {start + end:,}")
    return tensors, metadata


def _tensor(name: str, entry: object, start: int) -> StoredTensor | None:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [first, end]} if (
            len(shape) <= MAX_AXES and all(map(is_size, (*shape, first, end))) and first <= end
        ):
            if code not in DTYPES:
                return None
            if math.prod(shape) * DTYPE_SIZES[DTYPES[code]] == end - first:
                return StoredTensor(start + first, shape, DTYPES[code])
    raise _invalid(f"the entry of {brief(name)} does not describe its bytes")


def _invalid(why: str) -> KVCodecError:
    return KVCodecError(f"not a valid safetensors file: {why}")
