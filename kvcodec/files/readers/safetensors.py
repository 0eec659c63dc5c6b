"""Caches in Hugging Face's safetensors format."""

import json
from typing import IO

from kvcodec.cache import KVCache
from kvcodec.files import tensor_dicts
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.readers import mlx_lm
from kvcodec.files.regions import Region, write_in_order
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.inputs import require_small_index
from kvcodec.runtime.safetensors_index import DTYPE_SIZES, DTYPES, LENGTH_BYTES, read_index

_CODES = {dtype: code for code, dtype in DTYPES.items()}


def read(data: Bytes, hints: Hints) -> Contents:
    stored, metadata = read_index(data)
    tensors = {name: Region.dense(*each) if each else None for name, each in stored.items()}
    if hints == Hints() and (contents := mlx_lm.read(data, tensors, metadata)):
        return contents
    return tensor_dicts.fill(Contents("safetensors", data), tensors, metadata, hints)


def write(cache: KVCache, file: IO[bytes]) -> None:
    """Writes a cache a part at a time, where the library would hold all of it in memory."""
    layout, size = cache.layout(), 0
    # The widest types come first, and the header is padded, so that every array is aligned.
    named = tensor_dicts.tensors_to_save(cache)
    names = sorted(named, key=lambda name: -DTYPE_SIZES[named[name][0].dtype])
    header: dict[str, object] = {"__metadata__": tensor_dicts.metadata_of(layout)}
    for name in names:
        array, _ = named[name]
        first, size = size, size + array.nbytes
        entry = {"dtype": _CODES[array.dtype], "shape": array.shape, "data_offsets": [first, size]}
        header[name] = entry
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    require_small_index("header", len(text))
    file.write(len(text).to_bytes(LENGTH_BYTES, "little") + text)
    for array, tensor in map(named.__getitem__, names):
        write_in_order(file, tensor, array.dtype)
