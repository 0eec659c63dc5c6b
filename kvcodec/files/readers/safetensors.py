"""Caches in Hugging Face's safetensors format. Its library does not tell where tensors lie."""

import json
import struct
from typing import Any, BinaryIO

from kvcodec.cache import KVCache
from kvcodec.files import tensor_dicts
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.readers import mlx_lm
from kvcodec.files.regions import Region, write_in_order
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes
from kvcodec.runtime.inputs import require_small_index
from kvcodec.runtime.safetensors_index import DTYPES, read_index

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def read(data: Bytes, hints: Hints) -> Contents:
    stored, strings = read_index(data)
    tensors = {name: Region.dense(*each) if each else None for name, each in stored.items()}
    if hints[:3] == Hints()[:3] and (classes := mlx_lm.classes(strings)):
        return mlx_lm.read(data, tensors, strings, classes)
    return tensor_dicts.read("safetensors", data, tensors, strings, hints)[0]


def write(cache: KVCache, file: BinaryIO) -> None:
    layout, size = cache.layout(), 0
    arrays = sorted(layout.arrays, key=lambda array: -ITEM_SIZES[array.dtype])  # so all are aligned
    entries: dict[str, Any] = {"__metadata__": tensor_dicts.to_strings(layout)}
    for array in arrays:
        first, size = size, size + array.size * ITEM_SIZES[array.dtype]
        entries[tensor_dicts.name_of(array)] = {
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
