"""Fills in the structs of gpu/attention/call.h.

Python's time bounds a short decoding step, and ctypes sets a field faster than NumPy or cffi do.
"""

from typing import Any

import numpy as np
from torch import Tensor

from kvcodec.attention.layer import DTYPES
from kvcodec.runtime.native import struct_dtype

Struct = Any  # a `ctypes.Structure`, whose fields are known only at run time


def struct_type(name: str) -> Any:
    return np.ctypeslib.as_ctypes_type(struct_dtype(name))


def describe(field: Struct, x: Tensor) -> None:
    """Makes a `StridedTensor` field stand for `[batch, heads, tokens, dim]`."""
    field.data, field.strides[:], field.dtype = x.data_ptr(), x.stride(), DTYPES[x.dtype]


def describe_ragged(field: Struct, x: Tensor) -> None:
    """Makes it stand for `[tokens, heads, dim]`, as a batch of one."""
    token, head, channel = x.stride()
    field.data, field.strides[1:], field.dtype = (
        x.data_ptr(),
        (head, token, channel),
        DTYPES[x.dtype],
    )


def describe_sink_logits(field: Struct, x: Tensor) -> None:
    """Makes it stand for `[heads]`."""
    field.data, field.strides[1], field.dtype = x.data_ptr(), x.stride(0), DTYPES[x.dtype]
