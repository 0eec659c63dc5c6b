"""Checks the caller's tensors against what is to be decoded, and describes them to the decoders."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kvcodec.coding.placement import NOWHERE, PLACE, PlaceFields, Slots, check_destination, place_of
from kvcodec.container.selection import Extent
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout
from kvcodec.runtime.arrays import Array, Records, is_array, is_tensor


def unstored(extent: Extent) -> Records:
    return np.array([NOWHERE] * len(extent.arrays), PLACE)


@lru_cache(maxsize=64)
def _last_seen(extent: Extent) -> list[Any]:
    """Room for the last destinations' forms and places. An engine's are the same every time."""
    return [(None, None)]


def places_for(extent: Extent, device: str, keys: Any, values: Any, slots: Slots | None) -> Records:
    given = {"keys": _by_layer(extent, "keys", keys)}
    if len(extent.arrays) > len(extent.layers) or _is_given(values):
        given["values"] = _by_layer(extent, "values", values)
        if len(extent.arrays) < 2 * len(extent.layers):
            _refuse_unfilled(extent, given["values"])
    outs = [given[array.kind][array.layer] for array in extent.arrays]
    forms, seen = _forms(device, outs, slots), _last_seen(extent)
    last_forms, places = seen[0]
    if forms is None or forms != last_forms:
        described = (
            _place(extent, device, *each, slots) for each in zip(extent.arrays, outs, strict=True)
        )
        places = np.array(list(described), PLACE)
        seen[0] = forms, places
    if slots is not None and slots.highest is not None:
        smallest = int((places["pages"].astype(np.int64) * places["page_size"]).argmin())
        slots.check_within(outs[smallest], extent.arrays[smallest].name)
    if forms is None:
        return places
    places = places.view(np.uint8).copy().view(PLACE)
    places["data"] = [out.data_ptr() for out in outs]
    return places


def refuse_shared(extent: Extent, checksums: Sequence[Records], places: Records) -> None:
    """Refuses one tensor for two arrays that differ. `checksums` are each chunk's pieces'."""
    if len(set(places["data"].tolist())) == len(places):
        return

    def contents(index: int) -> object:
        if extent.headers[0].transform:  # its pieces do not tell
            return index
        return [
            own[header.first_pieces[index] : header.first_pieces[index + 1]].tolist()
            for header, own in zip(extent.headers, checksums, strict=True)
        ]

    first_at: dict[object, int] = {}
    for index, array, place in zip(extent.indices, extent.arrays, places, strict=True):
        t0, t1 = extent.clip(array)
        first = first_at.setdefault((place.tobytes(), array.shape, array.start), index)
        if t0 < t1 and contents(first) != contents(index):
            raise KVCodecError(
                f"{extent.whole.arrays[first].name} and {array.name} have one destination, so one "
                "would overwrite the other; give each a tensor of its own"
            )


def _is_given(values: Any) -> bool:
    if isinstance(values, Sequence):
        return any(array is not None for array in values)
    return values is not None


def _refuse_unfilled(extent: Extent, values: Any) -> None:
    """A caller who passes a tensor will take it for filled."""
    stored = {array.layer for array in extent.arrays if array.kind == "values"}
    for layer in extent.layers:
        if layer not in stored and values[layer] is not None:
            raise KVCodecError(
                f"the cache has no values in layer {layer}, so their destination would stay "
                "unfilled; pass None in its place"
            )


def _forms(device: str, outs: list[Array], slots: Slots | None) -> Any:
    """All that a place depends on but the address; None unless the destinations are tensors."""
    if not is_tensor(outs[0]):
        return None
    try:
        forms = [(out.shape, out.stride(), out.dtype, out.get_device()) for out in outs]
    except AttributeError:
        return None
    if device == "cpu" and not all(out.is_cpu for out in outs):  # a meta tensor has the same number
        return None
    return device, None if slots is None else len(slots.array), forms


def _by_layer(extent: Extent, kind: str, tensors: Any) -> Any:
    if isinstance(tensors, Sequence) or (is_array(tensors) and tensors.ndim > 3):
        if len(tensors) == len(extent.layers):
            return dict(zip(extent.layers, tensors, strict=True))
        if len(tensors) == len(extent.whole.keys):
            return tensors
    raise KVCodecError(f"{kind} must be a list of {len(extent.layers)} tensors, one for each layer")


def _place(
    extent: Extent, device: str, array: ArrayLayout, out: Array, slots: Slots | None
) -> PlaceFields:
    check_destination(out, device, f"the destination of {array.name}")
    return (
        _strided(extent, array, out)
        if slots is None
        else _paged(extent, array, out, len(slots.array))
    )


def _strided(extent: Extent, array: ArrayLayout, out: Array) -> PlaceFields:
    t0, t1 = extent.clip(array)
    shape = tuple(out.shape)
    fits = len(shape) in (3, 4) and (1, *shape)[-4:-2] == (1, *array.shape)[-4:-2]
    if not fits or shape[-1] != array.dim or shape[-2] not in (t1 - t0, array.tokens):
        raise KVCodecError(
            f"the destination of {array.name} is {list(shape)}, but must be "
            f"{[*array.shape[:-2], t1 - t0, array.dim]}; for pages, pass slots"
        )
    first_row = array.start - extent.whole.start + (0 if shape[-2] == array.tokens else t0)
    return place_of(out, shift=-first_row, scale=array.scale)


def _paged(extent: Extent, array: ArrayLayout, out: Array, slots: int) -> PlaceFields:
    if slots not in (extent.t1 - extent.t0, extent.whole.tokens):
        raise KVCodecError(f"there are {slots} slots for {extent.t1 - extent.t0} tokens")
    if array.heads != array.shape[-3]:
        raise KVCodecError("slots place one sequence, but this cache holds a batch of them")
    shape = out.shape
    if (
        len(shape) != 4
        or shape[1] != array.heads
        or shape[3] != array.dim
        or not shape[0] * shape[2]
    ):
        raise KVCodecError(
            f"with slots, the destination of {array.name} must be "
            f"[pages, {array.heads}, page_size, {array.dim}], not {list(shape)}"
        )
    shift = 0 if slots == extent.whole.tokens else -extent.t0
    return place_of(out, paged=True, shift=shift, scale=array.scale)
