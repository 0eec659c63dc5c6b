"""Caches in Hugging Face's safetensors format. Its library does not tell where tensors lie."""

import json
import struct
from typing import Any, BinaryIO

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.files import mlx_files, named
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.regions import Region, write_in_order
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes
from kvcodec.runtime.json_limits import parse_json
from kvcodec.runtime.paths import require_few_tensors, require_small_index

_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "I32": "int32",
    "I64": "int64",
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_MAX_AXES = 32


def read(data: Bytes, hints: Hints) -> Contents:
    tensors, strings = index(data)
    if hints[:3] == Hints()[:3] and (classes := mlx_files.classes(strings)):
        return mlx_files.read(data, tensors, strings, classes)
    return named.read("safetensors", data, tensors, strings, hints)[0]


def index(data: Bytes) -> tuple[named.Tensors, dict[str, str]]:
    """Where the tensors lie, and the metadata."""
    size = int.from_bytes(data[:8].tobytes(), "little")
    if (start := 8 + size) > len(data):
        raise _invalid("its header is cut short")
    require_small_index("header", size)
    entries = parse_json(data[8:start].tobytes(), "not a valid safetensors file: its header")
    if not isinstance(entries, dict):
        raise _invalid("its header is not a JSON object")
    strings = entries.pop("__metadata__", None) or {}
    if not isinstance(strings, dict) or not all(type(text) is str for text in strings.values()):
        raise _invalid("its metadata is not all text")
    require_few_tensors(len(entries))
    tensors = {name: _region(name, entry, start) for name, entry in entries.items()}
    end = 0
    for first, stop in sorted(entry["data_offsets"] for entry in entries.values()):
        if first != end:
            raise _invalid("its tensors overlap, or leave a gap")
        end = stop
    if start + end != len(data):
        raise _invalid(f"it has {len(data):,} bytes, but its header describes {start + end:,}")
    return tensors, strings


def _region(name: str, entry: Any, start: int) -> Region | None:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [first, end]} if (
            len(shape) <= _MAX_AXES
            and all(type(n) is int and 0 <= n < 1 << 48 for n in (*shape, first, end))
            and first <= end
        ):
            if code not in _DTYPES:
                return None
            if (region := Region.dense(start + first, shape, _DTYPES[code])).nbytes == end - first:
                return region
    raise _invalid(f"the entry of {brief(name)} does not describe its bytes")


def _invalid(why: str) -> KVCodecError:
    return KVCodecError(f"not a valid safetensors file: {why}")


def write(cache: KVCache, file: BinaryIO) -> None:
    layout, size = cache.layout(), 0
    arrays = sorted(layout.arrays, key=lambda array: -ITEM_SIZES[array.dtype])  # so all are aligned
    entries: dict[str, Any] = {"__metadata__": named.to_strings(layout)}
    for array in arrays:
        first, size = size, size + array.size * ITEM_SIZES[array.dtype]
        entries[named.name_of(array)] = {
            "dtype": _CODES[array.dtype],
            "shape": array.shape,
            "data_offsets": [first, size],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    require_small_index("header", len(text))
    file.write(struct.pack("<Q", len(text)) + text)
    for array in arrays:
        write_in_order(file, cache.array(array), array.dtype)
