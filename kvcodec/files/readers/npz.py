"""Caches in NumPy's npz files, which are zip files of npy arrays."""

import json
import zipfile
from typing import IO

import numpy as np

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.files import tensor_dicts, zips
from kvcodec.files.contents import Contents, Hints
from kvcodec.files.readers import npy
from kvcodec.files.regions import FLOAT_TYPES, write_in_order
from kvcodec.layout import EXACT_ROWS, STATES, ExactLayout
from kvcodec.runtime.arrays import Bytes, as_tensor, dtype_name
from kvcodec.runtime.inputs import require_small_index
from kvcodec.runtime.json_limits import parse_json

_DESCRIPTION = "kvcodec.npy"  # the entry with the metadata and the true dtypes, as JSON bytes
# NumPy lacks these types, so states and exact rows of them are saved as their bits.
_BITS = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_EXACT_NAMES = (f"{STATES}.", f"{EXACT_ROWS}.")
_OTHER_ZIP = "it is a zip file, but of neither NumPy nor torch; unpack it first"


def check_headers(archive: zipfile.ZipFile) -> None:
    """Refuses what the entries' sizes and first bytes show to be wrong, before any is inflated."""
    dtypes = set()
    for member in archive.infolist():
        with archive.open(member) as entry:
            start = entry.read(npy.MAX_HEADER_BYTES)
        if member.filename == _DESCRIPTION:
            require_small_index("description", member.file_size)
        if member.filename.endswith(".npy"):
            dtypes.add(npy.parse_header(start, member.file_size).dtype)
    if not dtypes:
        raise KVCodecError(_OTHER_ZIP)
    if dtypes.isdisjoint(FLOAT_TYPES):
        raise KVCodecError("it holds no cache: none of its arrays is floating-point")


def read(data: Bytes, entries: list[zips.Entry], hints: Hints) -> Contents:
    tensors = {}
    metadata: dict[str, str] = {}
    dtypes: dict[str, str] = {}
    for entry in entries:
        if entry.name.endswith(".npy"):
            own = data[entry.offset :][: entry.size]
            header = npy.parse_header(own[: npy.MAX_HEADER_BYTES].tobytes(), len(own), entry.offset)
            if entry.name == _DESCRIPTION:
                require_small_index("description", entry.size)
                metadata, dtypes = _parse_description(own[header.nbytes :])
            else:
                tensors[entry.name.removesuffix(".npy")] = header.region
    if not tensors:
        raise KVCodecError(_OTHER_ZIP)
    for name, dtype in dtypes.items():
        region = tensors.get(name)
        if region and name.startswith(_EXACT_NAMES) and _BITS.get(str(dtype)) == region.dtype:
            tensors[name] = region._replace(dtype=dtype)
    contents = tensor_dicts.fill(Contents("npz", data), tensors, metadata, hints)
    for layer, match in enumerate(contents.tensor_names):
        for kind, name in match._asdict().items():
            if name in dtypes:
                contents.dtypes[layer, kind] = dtype_name(dtypes[name])
    return contents


def _parse_description(text: Bytes) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the metadata, and each array's true type by its name."""
    match parse_json(text.tobytes()):
        case {"metadata": dict(metadata), "dtypes": dict(dtypes)}:
            if all(isinstance(value, str) for value in metadata.values()):
                return metadata, dtypes
    raise KVCodecError(f"its entry {_DESCRIPTION} does not describe a cache")


def write(cache: KVCache, file: IO[bytes]) -> None:
    """Writes an entry for each array, and one that describes the cache."""
    import torch

    layout, named = cache.layout(), tensor_dicts.tensors_to_save(cache)
    dtypes = {name: array.dtype for name, (array, _) in named.items()}
    text = json.dumps({"metadata": tensor_dicts.metadata_of(layout), "dtypes": dtypes})
    require_small_index("description", len(text))
    with zipfile.ZipFile(file, "w") as archive:
        for name, (array, tensor) in named.items():
            if isinstance(array, ExactLayout):
                dtype = _BITS.get(array.dtype, array.dtype)
                tensor = as_tensor(tensor).view(getattr(torch, dtype))
            else:
                dtype = npy.type_for_numbers(array.dtype)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as entry:
                npy.write_header(entry, array.shape, dtype)
                write_in_order(entry, tensor, dtype)
        with archive.open(_DESCRIPTION, "w") as entry:
            np.save(entry, np.frombuffer(text.encode(), np.uint8))
