"""Where rows lie: strides, pages, slots and RoPE pairs, in the form that C and CUDA read."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeGuard, cast

import numpy as np

from kvcodec.errors import KVCodecError, whole_number
from kvcodec.layout import MAX_TOKENS
from kvcodec.rope import Rope
from kvcodec.rope.layers import map_shared
from kvcodec.runtime import arrays
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Array, Records, SlotMap, address_of, device_of, is_tensor
from kvcodec.runtime.native import struct_dtype

PLACE, PAIR = struct_dtype("Place"), struct_dtype("Pair")
MAX_SLOTS = 2**32 - 1


class Place(NamedTuple):
    """A Place struct (gpu/common/place.h), field for field. By default, nothing is stored."""

    data: int = 0
    outer_stride: int = 0
    head_stride: int = 0
    token_stride: int = 0
    channel_stride: int = 0
    heads: int = 1
    page_size: int = 1
    pages: int = 0
    shift: int = 0
    gain: float = 1.0
    dtype: int = 0


def nowhere(count: int) -> Records:
    """Returns the places of arrays that are decoded but not stored."""
    return np.array([Place()], PLACE).repeat(count)


def place_of(
    array: Array, *, paged: bool = False, shift: int = 0, scale: float | None = None
) -> Place:
    """Describes an array of three or four axes. `scale` applies unless the array is fp8."""
    dtype, shape, item = arrays.dtype_code(array.dtype), array.shape, array.itemsize
    if isinstance(array, np.ndarray):
        strides, unit = array.strides, 1
    elif array.is_neg() or array.is_sparse:
        raise KVCodecError("a tensor is sparse, or a negated view; pass a plain copy of it")
    elif not array.untyped_storage().data_ptr() and array.numel():
        raise KVCodecError("a tensor has no memory behind it; its storage may have been freed")
    else:
        strides, unit = array.stride(), item
    if paged and shape[0] * shape[2] > MAX_SLOTS:
        raise KVCodecError(f"a paged array may have at most {MAX_SLOTS:,} slots")
    return Place(
        data=address_of(array),
        outer_stride=strides[0] * unit if len(shape) == 4 else 0,
        head_stride=strides[-3] * unit,
        token_stride=strides[-2] * unit,
        channel_stride=strides[-1] * unit,
        heads=shape[-3],
        page_size=shape[2] if paged else 1,
        pages=shape[0] if paged else 0,
        shift=shift,
        gain=scale if scale and item > 1 else 1.0,
        dtype=dtype,
    )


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
    if 0 in strides and 0 not in array.shape:
        if any(size > 1 and not stride for size, stride in zip(array.shape, strides, strict=True)):
            raise KVCodecError(f"{name} overlaps itself; pass a tensor that is not expanded")


def is_for_each_layer(slots: object) -> "TypeGuard[Sequence[Array | Sequence[int]]]":
    """Tells a list of slot maps from a list of slots."""
    if not isinstance(slots, list | tuple) or not slots:
        return False
    return isinstance(slots[0], list | tuple | range) or getattr(slots[0], "ndim", 0) > 0


def each_layers_slots(slots: SlotMap, layers: int) -> Sequence[Array | Sequence[int]]:
    return slots if is_for_each_layer(slots) else [cast("Array | Sequence[int]", slots)] * layers


def cut_slots(slots: SlotMap, t0: int, t1: int) -> SlotMap:
    """Returns the slots of tokens `[t0, t1)`. Layers that shared a map still do."""
    if not is_for_each_layer(slots):
        return slots[t0:t1]
    return map_shared(lambda each: each[t0:t1], slots)


class LayerSlots(NamedTuple):
    """Where one layer's map lies among all, and its highest slot."""

    first: int
    end: int
    highest: int | None


class Slots(NamedTuple):
    """A slot map on the device that will read it.

    If layers have maps of their own, the distinct ones lie back to back. A kernel finds a layer's
    through the `shift` of its places.
    """

    array: Array  # contiguous int32 or int64
    highest: int | None  # None if it came on the GPU, where the kernel checks it
    layers: tuple[LayerSlots, ...] = ()  # empty if all layers share the whole map

    @property
    def tokens(self) -> int:
        return self.layers[0].end - self.layers[0].first if self.layers else len(self.array)

    def shift(self, layer: int) -> int:
        return self.layers[layer].first if self.layers else 0

    def of_layer(self, layer: int) -> "Slots":
        if not self.layers:
            return self
        first, end, highest = self.layers[layer]
        return Slots(self.array[first:end], highest)

    def require_layers(self, *counts: int) -> None:
        if self.layers and len(self.layers) not in counts:
            raise KVCodecError(f"there are {len(self.layers)} slot maps for {counts[0]} layers")

    @staticmethod
    def on(device: str, slots: SlotMap, *, lowest: int) -> "Slots":
        """Checks a caller's slots. `lowest` is -1 where that may stand for a row to skip."""
        if not is_for_each_layer(slots):
            return Slots._flat(device, slots, lowest)
        distinct = {id(each): each for each in slots}
        maps = [Slots._flat("cpu", each, lowest) for each in distinct.values()]
        if len(lengths := {len(each.array) for each in maps}) > 1:
            raise KVCodecError("the layers' slot maps differ in length")
        tokens = lengths.pop()
        whole_number("the length of all distinct slot maps", tokens * len(maps), 0, MAX_TOKENS)
        placed = {
            key: LayerSlots(number * tokens, (number + 1) * tokens, each.highest)
            for number, (key, each) in enumerate(zip(distinct, maps, strict=True))
        }
        joined = Slots._flat(device, np.concatenate([each.array for each in maps]), lowest)
        return joined._replace(layers=tuple(placed[id(each)] for each in slots))

    @staticmethod
    def _flat(device: str, slots: object, lowest: int) -> "Slots":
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

    def check_within(self, array: Array, name: str, layer: int = 0) -> None:
        highest = self.layers[layer].highest if self.layers else self.highest
        if highest is not None and highest >= array.shape[0] * array.shape[2]:
            raise KVCodecError(
                f"slot {highest} is beyond the {array.shape[0]} pages of {array.shape[2]} "
                f"tokens that hold {name}"
            )


def slot_map(slots: Slots | None) -> dict[str, int]:
    """Returns the fields of a SlotMap struct."""
    if slots is None:
        return {"data": 0, "width": 0}
    return {"data": address_of(slots.array), "width": slots.array.itemsize}


@lru_cache(maxsize=256)
def pairs_of(rope: Rope | None, dim: int) -> Records:
    """Returns all `dim` channels in pairs: those that RoPE turns, then the rest at frequency 0."""
    pairs = np.zeros(ceil_div(dim, 2), PAIR)
    turned = 0
    if rope is not None:
        first, second, frequencies = rope.pairs(dim)
        turned = len(first)
        pairs["first"][:turned], pairs["second"][:turned] = first, second
        pairs["frequency"][:turned] = [
            round(math.fmod(frequency / math.tau, 1) * 2**64) % 2**64 for frequency in frequencies
        ]
    rest = np.arange(2 * turned, 2 * len(pairs))
    rest[rest == dim] = -1  # an odd dim leaves half a pair of padding
    halves = rest.reshape(-1, 2).T if rope and rope.interleaved else rest.reshape(2, -1)
    pairs["first"][turned:], pairs["second"][turned:] = halves
    pairs.flags.writeable = False
    return pairs
