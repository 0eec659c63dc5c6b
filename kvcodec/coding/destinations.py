"""Checks the caller's tensors against what is to be decoded, and describes them to the decoders."""

from collections.abc import Hashable, Sequence
from itertools import product
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from kvcodec.cache import keys_and_values
from kvcodec.coding.placement import PLACE, Place, Slots, check_destination, place_of
from kvcodec.container.selection import Selection, derived
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arrays import Array, Records, is_array, is_tensor

if TYPE_CHECKING:
    import torch

Layers: TypeAlias = Sequence[Array | None] | Array  # one for each layer, or all of them stacked
_FORM_AND_DEVICE = attrgetter("shape", "dtype", "device")
# A tensor without memory has just its offset for an address. Real ones are nearly always higher.
_MAX_VIEW_OFFSET = 1 << 40


def new_tensors(
    layout: Layout, device: str
) -> "tuple[list[torch.Tensor], list[torch.Tensor | None] | None]":
    """Returns empty keys and values to decode into."""
    return keys_and_values(layout, lambda array: new_tensor(array.shape, array.dtype, device))


def new_tensor(shape: tuple[int, ...], dtype: str, device: str) -> "torch.Tensor":
    import torch

    try:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
    except RuntimeError:
        raise KVCodecError(
            f"the cache's bytes do not fit on {device}, where an array {list(shape)} found no "
            "room; decode fewer tokens or layers"
        ) from None


def places_for(
    selection: Selection,
    device: str,
    keys: Layers | None,
    values: Layers | None,
    slots: Slots | None,
) -> Records:
    """Returns a Place struct for each selected array, if the caller's tensors suit them."""
    arrays, layers = selection.arrays, len(selection.layers)
    outs = _selected(selection, "keys", keys)
    if len(arrays) > layers or _is_given(values):
        keys, values = outs, _selected(selection, "values", values)
        outs = [None] * 2 * layers
        outs[::2], outs[1::2] = keys, values
        if len(arrays) < 2 * layers:
            outs = _without_unfilled(selection, outs)
    (addresses, description), accepted = _described(device, outs, slots), _last_accepted(selection)
    last_description, places = accepted[0]
    if description is None or description != last_description:
        pairs = zip(arrays, outs, strict=True)
        places = np.array([_place(selection, device, *pair, slots) for pair in pairs], PLACE)
        accepted[0] = description, places
    else:
        places = np.frombuffer(bytearray(places.tobytes()), PLACE)  # faster than copying records
        places["data"] = addresses
    if slots is not None and slots.layers:
        return _with_own_slots(selection, places, outs, slots)
    if slots is not None and slots.highest is not None:
        smallest = int((places["pages"].astype(np.int64) * places["page_size"]).argmin())
        slots.check_within(outs[smallest], arrays[smallest].name)
    return places


def _with_own_slots(
    selection: Selection, places: Records, outs: list[Any], slots: Slots
) -> Records:
    """Points each place at its layer's map. There is one for each selected layer, or for all."""
    slots.require_layers(len(selection.layers), len(selection.whole.keys))
    numbers = [array.layer for array in selection.arrays]
    if len(slots.layers) == len(selection.layers):
        rank = {layer: index for index, layer in enumerate(selection.layers)}
        numbers = [rank[layer] for layer in numbers]
    for array, out, number in zip(selection.arrays, outs, numbers, strict=True):
        slots.check_within(out, array.name, number)
    places = places.copy()  # The last accepted ones are kept, and must serve other slots too.
    places["shift"] += np.array([slots.shift(number) for number in numbers], np.int32)
    return places


@derived
def _last_accepted(selection: Selection) -> list[tuple[object, Records]]:
    """Holds the description and the places of the last destinations, which seldom change."""
    return [(None, np.empty(0, PLACE))]


def _described(device: str, outs: list[Any], slots: Slots | None) -> tuple[list[int], object]:
    """Returns the tensors' addresses, and all else that `_place` looks at.

    That is None unless all are dense tensors that surely have memory. Asking each tensor is a large
    part of the time for one chunk on a GPU, so `map` does the looping.
    """
    if not is_tensor(outs[0]):
        return [], None
    tensor = type(outs[0])
    try:
        addresses = list(map(tensor.data_ptr, outs))
        each = [list(map(ask, outs)) for ask in (_FORM_AND_DEVICE, tensor.stride, tensor.is_neg)]
    except (TypeError, RuntimeError):
        return [], None
    has_memory = min(addresses) > _MAX_VIEW_OFFSET
    return addresses, (device, slots and slots.tokens, each) if has_memory else None


def refuse_shared(selection: Selection, checksums: Sequence[Records], places: Records) -> None:
    """Refuses one tensor for two arrays that differ. `checksums` are those of each chunk."""
    if len(set(places["data"].tolist())) == len(places):
        return

    def contents(index: int) -> object:
        if any(header.transform for header in selection.headers):
            return index  # The pieces do not tell, so all count as different.
        return [
            own[header.first_pieces[index] : header.first_pieces[index + 1]].tolist()
            for header, own in zip(selection.headers, checksums, strict=True)
        ]

    first_at: dict[Hashable, int] = {}
    for index, array, place in zip(selection.indices, selection.arrays, places, strict=True):
        t0, t1 = selection.clip(array)
        first = first_at.setdefault((place.tobytes(), array.shape, array.start), index)
        if t0 < t1 and contents(first) != contents(index):
            raise KVCodecError(
                f"{selection.whole.arrays[first].name} and {array.name} have one destination, so "
                "one would overwrite the other; give each a tensor of its own"
            )


def _is_given(values: Layers | None) -> bool:
    if isinstance(values, Sequence):
        return any(array is not None for array in values)
    return values is not None


def _without_unfilled(selection: Selection, outs: list[Any]) -> list[Any]:
    """Drops the values of layers that have none. A caller would take a tensor there for filled."""
    stored = {(array.layer, array.kind) for array in selection.arrays}
    given = dict(zip(product(selection.layers, ("keys", "values")), outs, strict=True))
    for (layer, kind), out in given.items():
        if out is not None and (layer, kind) not in stored:
            raise KVCodecError(
                f"the cache has no values in layer {layer}, so their destination would stay "
                "unfilled; pass None in its place"
            )
    return [out for name, out in given.items() if name in stored]


def _selected(selection: Selection, kind: str, tensors: Layers | None) -> list[Any]:
    """Takes a tensor for each selected layer, or one for each of the whole cache."""
    count = len(selection.layers)
    if isinstance(tensors, (list, Sequence)) or (is_array(tensors) and tensors.ndim > 3):
        if len(tensors) == count:
            return list(tensors)
        if len(tensors) == len(selection.whole.keys):
            return [tensors[layer] for layer in selection.layers]
    raise KVCodecError(f"{kind} must be a list of {count} tensors, one for each layer")


def _place(
    selection: Selection, device: str, array: ArrayLayout, out: Array, slots: Slots | None
) -> Place:
    check_destination(out, device, f"the destination of {array.name}")
    if slots is None:
        return _strided(selection, array, out)
    return _paged(selection, array, out, slots.tokens)


def _strided(selection: Selection, array: ArrayLayout, out: Array) -> Place:
    t0, t1 = selection.clip(array)
    shape = tuple(out.shape)
    # A batch axis of length 1 may be there or not.
    heads_fit = len(shape) in (3, 4) and (1, *shape)[-4:-2] == (1, *array.shape)[-4:-2]
    if not heads_fit or shape[-1] != array.dim or shape[-2] not in (t1 - t0, array.tokens):
        raise KVCodecError(
            f"the destination of {array.name} is {list(shape)}, but must be "
            f"{list(array.form(t1 - t0).shape)}; for pages, pass slots"
        )
    first_row = array.start - selection.whole.start + (0 if shape[-2] == array.tokens else t0)
    return place_of(out, shift=-first_row, scale=array.scale)


def _paged(selection: Selection, array: ArrayLayout, out: Array, slot_count: int) -> Place:
    if slot_count not in (selection.tokens, selection.whole.tokens):
        raise KVCodecError(f"there are {slot_count} slots for {selection.tokens} tokens")
    if array.sequences > 1:
        raise KVCodecError("slots place one sequence, but this cache holds a batch of them")
    shape = out.shape
    if len(shape) != 4 or (shape[1], shape[3]) != (array.heads, array.dim) or 0 in shape:
        raise KVCodecError(
            f"with slots, the destination of {array.name} must be "
            f"[pages, {array.heads}, page_size, {array.dim}], not {list(shape)}"
        )
    shift = 0 if slot_count == selection.whole.tokens else -selection.t0
    return place_of(out, paged=True, shift=shift, scale=array.scale)
