"""Loads the C code, and gives NumPy the layouts of the structs that it shares with the kernels."""

from functools import cache
from typing import Any

import numpy as np

from kvcodec.runtime.arrays import Records

try:
    from kvcodec._c import ffi, lib
except ImportError as error:
    raise ImportError(
        "kvcodec's C extension is not built. In a checkout, run `make install` or "
        "`pip install -e .`; to use a copy installed elsewhere, run from another directory."
    ) from error

__all__ = ["checked", "copied", "ffi", "fill", "lib", "new_struct", "pointer", "struct_dtype"]

_SCALARS = {"float": "f4", "double": "f8"} | {
    f"{sign}int{bits}_t": f"{sign or 'i'}{bits // 8}"
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}


@cache
def struct_dtype(name: str) -> np.dtype[Any]:
    """Returns a C struct's layout as a NumPy record. Pointers become addresses."""
    fields = ffi.typeof(name).fields
    return np.dtype(
        {
            "names": [label for label, _ in fields],
            "formats": [_format_of(field.type) for _, field in fields],
            "offsets": [field.offset for _, field in fields],
            "itemsize": ffi.sizeof(name),
        }
    )


def _format_of(ctype: Any) -> Any:
    if ctype.kind == "struct":
        return struct_dtype(ctype.cname)
    if ctype.kind == "array":
        return (_format_of(ctype.item), ctype.length)
    return "u8" if ctype.kind == "pointer" else _SCALARS[ctype.cname]


def new_struct(name: str, /, **fields: object) -> Records:
    """Returns one C struct, as an array of length 1. The fields that are not given are zero."""
    return fill(np.zeros(1, struct_dtype(name)), **fields)


def copied(structs: Records) -> Records:
    """Copies them as bytes, which NumPy does many times as fast as field by field."""
    return np.frombuffer(bytearray(structs.view(np.uint8).data), structs.dtype)


def joined(parts: list[Records]) -> Records:
    """Joins them as bytes, because NumPy would copy records field by field."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def fill(structs: Records, /, **fields: object) -> Records:
    """Sets fields by name, and returns `structs`. A dict sets those of a nested struct."""
    for name, value in fields.items():
        if type(value) is dict:
            fill(structs[name], **value)
        else:
            structs[name] = value
    return structs


def pointer(array: Records) -> Any:
    """Returns a contiguous array's address as a `void*`. The caller keeps the array alive."""
    return ffi.cast("void*", ffi.from_buffer(array))


def checked(status: int) -> int:
    """Passes a C function's status on, unless it ran out of memory."""
    if status == lib.NO_MEMORY:
        raise MemoryError
    return status
