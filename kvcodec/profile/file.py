"""The safetensors file that holds a profile (docs/formats/profile.md). It needs no torch."""

import hashlib
import json
import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from kvcodec.errors import DamagedDataError, KVCodecError
from kvcodec.layout import Form
from kvcodec.profile.description import Description
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.json_limits import parse_json
from kvcodec.runtime.safetensors_index import DTYPES, LENGTH_BYTES, read_index

DESCRIPTION, HASH = "kvcodec.profile", "kvcodec.hash"  # keys of the file's metadata
HASH_PATTERN = "[0-9a-f]{32}"
_CODES = {dtype: code for code, dtype in DTYPES.items()}

Arrays = Mapping[str, NDArray[np.generic]]


class NoProfileError(KVCodecError):
    """The file is of some other kind."""


class ProfileFile:
    """A profile's bytes, whose header has been checked. The tensors need not have been read yet.

    Attributes:
        hash: the one that the header claims. `require_sound` holds it against the contents.
        arrays: views of the tensors.
    """

    def __init__(self, data: Bytes) -> None:
        try:
            stored, metadata = read_index(data)
        except KVCodecError as error:
            raise KVCodecError(f"this is no profile, or a damaged one ({error})") from None
        if DESCRIPTION not in metadata:
            raise NoProfileError("this is no profile; `kvcodec calibrate` makes one")
        fields = parse_json(metadata[DESCRIPTION], "the profile's description")
        self.data, self.description = data, Description.from_json(fields)
        self.hash = metadata.get(HASH, "")
        if not re.fullmatch(HASH_PATTERN, self.hash):
            raise DamagedDataError("the profile is damaged: it has no hash")
        tensors = {name: each for name, each in stored.items() if each}
        if len(tensors) < len(stored):
            raise KVCodecError("its tensors do not fit its description: one is of an unknown type")
        self.description.require_tensors(
            {name: Form(tuple(each.shape), each.dtype) for name, each in tensors.items()}
        )
        self.arrays: Arrays = {
            name: np.ndarray(each.shape, each.dtype, buffer=data, offset=each.offset)
            for name, each in tensors.items()
        }

    def require_sound(self) -> None:
        self.require_hash(hash_of(self.description, self.arrays))

    def require_hash(self, actual: str) -> None:
        if actual != self.hash:
            raise DamagedDataError("the profile is damaged: its contents do not have its hash")


def hash_of(description: Description, arrays: Arrays) -> str:
    digest = hashlib.sha256(description.text.encode())
    for name in sorted(arrays):
        digest.update(_bytes_of(arrays[name]))
    return digest.hexdigest()[:32]


def file_buffers(description: Description, arrays: Arrays, digest: str) -> list[memoryview]:
    """Returns a file as its header and views of its tensors, so that nothing large is copied.

    Unlike the safetensors library, this gives the same bytes each time. That lets several stores
    write the parts of one copy at once.
    """
    index: dict[str, object] = {"__metadata__": {DESCRIPTION: description.text, HASH: digest}}
    buffers, offset = [], 0
    for name in sorted(arrays, key=lambda name: (-arrays[name].itemsize, name)):  # all are aligned
        array, end = arrays[name], offset + arrays[name].nbytes
        code = _CODES[array.dtype.name]
        index[name] = {"dtype": code, "shape": array.shape, "data_offsets": [offset, end]}
        buffers.append(_bytes_of(array))
        offset = end
    text = json.dumps(index, separators=(",", ":")).encode()
    text = text.ljust(round_up(len(text), LENGTH_BYTES))
    return [memoryview(len(text).to_bytes(LENGTH_BYTES, "little") + text), *buffers]


def _bytes_of(array: NDArray[np.generic]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
