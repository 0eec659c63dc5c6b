"""A decode that is prepared once and can then run many times."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kvcodec.arrays import Array, Records, is_array
from kvcodec.decoder import Decoder
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout
from kvcodec.placement import PLACE, PlaceFields, Slots, check_destination, nowhere, place_of
from kvcodec.selection import Selection
from kvcodec.threads import Progress


class Plan:
    """Compressed bytes that are parsed, checked and on their device. `kvcodec.plan` makes one."""

    def __init__(self, selection: Selection, decoder: Decoder, device: str) -> None:
        self.device = device
        self._selection, self._decoder = selection, decoder
        self._arrays = [selection.whole.arrays[index] for index in selection.indices]

    @property
    def tokens(self) -> int:
        """How many tokens were selected."""
        return self._selection.t1 - self._selection.t0

    def run(
        self,
        keys: Sequence[Array] | None = None,
        values: Sequence[Array] | None = None,
        *,
        slots: Any = None,
        decode_only: bool = False,
        progress: Progress | None = None,
    ) -> None:
        """Decodes into the caller's tensors. Call `check` before trusting them.

        `keys` and `values` have a tensor for each selected layer, or for each of the cache's.
        A tensor holds just the selected tokens, or has room for all of the cache's, in which case
        the selected ones go to their own rows. The same goes for the length of `slots`.

        On a GPU this queues work on the current stream. It neither allocates nor waits, provided
        that `slots` is already there, so it can be captured in a CUDA graph.
        With `decode_only`, all the work is done but nothing is stored, and no tensors are needed.
        """
        if decode_only:
            places, slot_map = np.array([nowhere()] * len(self._arrays), PLACE), None
        else:
            slot_map = None if slots is None else Slots.on(self.device, slots, lowest=-1)
            places = self._places(keys, values, slot_map)
        self._decoder.run(places, slot_map, decode_only, progress)

    def check(self) -> int:
        """Waits for the runs so far, and raises if one met a bad stream or slot.

        Returns the sum, modulo 2^32, of the f32 bit patterns that decode-only runs produced.
        """
        return self._decoder.check()

    def _places(self, keys: Any, values: Any, slots: Slots | None) -> Records:
        given = {"keys": self._by_layer("keys", keys)}
        if any(array.kind == "values" for array in self._arrays):
            given["values"] = self._by_layer("values", values)
        places = []
        for array in self._arrays:
            out = given[array.kind][array.layer]
            check_destination(out, self.device, f"the destination of {array.name}")
            places.append(self._paged(array, out, slots) if slots else self._strided(array, out))
        return np.array(places, PLACE)

    def _by_layer(self, kind: str, tensors: Any) -> Any:
        selected, layers = self._selection.layers, len(self._selection.whole.keys)
        if isinstance(tensors, Sequence) or (is_array(tensors) and tensors.ndim > 3):
            if len(tensors) == len(selected):
                return dict(zip(selected, tensors, strict=True))
            if len(tensors) == layers:
                return tensors
        raise KVCodecError(f"{kind} must be a list of {len(selected)} tensors, one for each layer")

    def _strided(self, array: ArrayLayout, out: Array) -> PlaceFields:
        t0, t1 = self._selection.clip(array)
        shape = tuple(out.shape)
        fits = len(shape) in (3, 4) and (1, *shape)[-4:-2] == (1, *array.shape)[-4:-2]
        if not fits or shape[-1] != array.dim or shape[-2] not in (t1 - t0, array.tokens):
            raise KVCodecError(
                f"the destination of {array.name} is {list(shape)}, but must be "
                f"{[*array.shape[:-2], t1 - t0, array.dim]}; for pages, pass slots"
            )
        first_row = array.start - self._selection.whole.origin
        first_row += 0 if shape[-2] == array.tokens else t0
        return place_of(out, shift=-first_row, scale=array.scale)

    def _paged(self, array: ArrayLayout, out: Array, slots: Slots) -> PlaceFields:
        count, all_tokens = len(slots.array), self._selection.whole.tokens
        if count not in (self.tokens, all_tokens):
            raise KVCodecError(f"there are {count} slots for {self.tokens} tokens")
        if array.heads != array.shape[-3]:
            raise KVCodecError("slots place one sequence, but this cache holds a batch of them")
        shape = out.shape
        if len(shape) != 4 or shape[1] != array.heads or shape[3] != array.dim:
            raise KVCodecError(
                f"with slots, the destination of {array.name} must be "
                f"[pages, {array.heads}, page_size, {array.dim}], not {list(shape)}"
            )
        slots.check_within(out, array.name)
        shift = 0 if count == all_tokens else -self._selection.t0
        return place_of(out, paged=True, shift=shift, scale=array.scale)
