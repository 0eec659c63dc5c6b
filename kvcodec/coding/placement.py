"""Where rows lie: strides, pages, slots and RoPE pairs, in the form that C and CUDA read."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.rope import Rope
from kvcodec.runtime.arrays import (
    ITEM_SIZES,
    Array,
    Records,
    device_of,
    dtype_name,
    is_tensor,
)
from kvcodec.runtime.native import ffi, struct_dtype

PLACE = struct_dtype("Place")
PAIR = struct_dtype("Pair")
MAX_SLOTS = 2**32 - 1
DTYPE_CODES = {name: code for code, name in enumerate(ITEM_SIZES)}

PlaceFields = tuple[Any, ...]  # one record of PLACE
NOWHERE = (0, 0, 0, 0, 0, 1, 1, 0, 0, 1.0, 0)  # for an array that is decoded but not stored


@lru_cache(maxsize=64)
def _element(dtype: object) -> tuple[int, int]:
    name = dtype_name(dtype)
    return DTYPE_CODES[name], ITEM_SIZES[name]


def place_of(
    array: Array, *, paged: bool = False, shift: int = 0, scale: float | None = None
) -> PlaceFields:
    """Describes an array of three or four axes. `scale` applies unless the array is fp8."""
    code, item = _element(array.dtype)
    shape = array.shape
    if isinstance(array, np.ndarray):
        address, strides, unit = array.ctypes.data, array.strides, 1
    elif array.is_neg() or array.is_sparse:
        raise KVCodecError("a tensor is sparse, or a negated view; pass a plain copy of it")
    else:
        address, strides, unit = array.data_ptr(), array.stride(), item
    outer = strides[0] * unit if len(shape) == 4 else 0
    head, token, channel = strides[-3] * unit, strides[-2] * unit, strides[-1] * unit
    pages, page_size = (shape[0], shape[2]) if paged else (0, 1)
    if pages * page_size > MAX_SLOTS:
        raise KVCodecError(f"a paged array may have at most {MAX_SLOTS:,} slots")
    gain = scale if scale and item > 1 else 1.0
    return (address, outer, head, token, channel, shape[-3], page_size, pages, shift, gain, code)


def check_destination(array: Array, device: str, name: str) -> None:
    if isinstance(array, np.ndarray):
        if not (array.flags.writeable and array.flags.aligned and array.dtype.isnative):
            raise KVCodecError(f"{name} must be writable, aligned and of native byte order")
        strides = array.strides
    elif is_tensor(array):
        strides = array.stride()
    else:
        raise KVCodecError(f"{name} must be a tensor or an array, not {type(array).__name__}")
    if device_of(array) != device:
        raise KVCodecError(f"{name} is on {device_of(array)}, but decoding is on {device}")
    if 0 in strides and math.prod(array.shape):
        if any(size > 1 and not stride for size, stride in zip(array.shape, strides, strict=True)):
            raise KVCodecError(f"{name} overlaps itself; pass a tensor that is not expanded")


class Slots(NamedTuple):
    """A slot map on the device that will read it."""

    array: Array  # contiguous int32 or int64
    highest: int | None  # None if it came on the GPU, where the kernel checks it

    @staticmethod
    def on(device: str, slots: Any, *, lowest: int) -> "Slots":
        if device != "cpu" and is_tensor(slots) and device_of(slots) == device:
            if slots.ndim != 1 or str(slots.dtype) not in ("torch.int32", "torch.int64"):
                raise KVCodecError("slots on the GPU must be a flat int32 or int64 tensor")
            return Slots(slots.contiguous(), None)
        try:
            host = np.asarray(slots.cpu() if is_tensor(slots) else slots)
        except (TypeError, ValueError):
            host = np.empty(())
        if host.ndim != 1 or (host.size and host.dtype.kind not in "iu"):
            raise KVCodecError("slots must be a flat array of integers")
        highest = int(host.max()) if host.size else -1
        if host.size and (host.min() < lowest or highest >= MAX_SLOTS):
            bad = highest if highest >= MAX_SLOTS else host.min()
            raise KVCodecError(f"slot {bad} does not exist; only decoding skips a slot of -1")
        host = np.ascontiguousarray(host, np.int64)
        if device == "cpu":
            return Slots(host, highest)
        import torch

        return Slots(torch.tensor(host, device=device), highest)

    def check_within(self, array: Array, name: str) -> None:
        if self.highest is not None and self.highest >= array.shape[0] * array.shape[2]:
            raise KVCodecError(
                f"slot {self.highest} is beyond the {array.shape[0]} pages of {array.shape[2]} "
                f"tokens that hold {name}"
            )


def slot_map(slots: Slots | None) -> tuple[int, int]:
    """The fields of a SlotMap."""
    if slots is None:
        return 0, 0
    array = slots.array
    return array.data_ptr() if is_tensor(array) else array.ctypes.data, array.itemsize


def c_slot_map(slots: Slots | None) -> Any:
    return ffi.new("SlotMap*", slot_map(slots))[0]


@lru_cache(maxsize=256)
def pairs_of(rope: Rope | None, dim: int) -> Records:
    """All `dim` channels in pairs: those that RoPE turns, then the rest with frequency 0."""
    pairs = np.zeros((dim + 1) // 2, PAIR)
    turned = 0
    if rope is not None:
        first, second, frequencies = rope.pairs(dim)
        turned = len(first)
        pairs["first"][:turned], pairs["second"][:turned] = first, second
        pairs["frequency"][:turned] = [
            round(math.fmod(frequency / math.tau, 1) * 2**64) % 2**64 for frequency in frequencies
        ]
    rest = np.arange(2 * turned, 2 * len(pairs))
    rest[rest == dim] = -1
    halves = rest.reshape(-1, 2).T if rope and rope.interleaved else rest.reshape(2, -1)
    pairs["first"][turned:], pairs["second"][turned:] = halves
    pairs.flags.writeable = False
    return pairs
