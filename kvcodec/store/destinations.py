"""The caller's tensors that `get_into` fills."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.layout import Layout
from kvcodec.runtime.arrays import Array, device_of, is_array, resolve_device


class Destinations:
    """Token `t` belongs in row `t` of each tensor, or with `slots` in slot `slots[t]`."""

    def __init__(self, keys: Sequence[Array], values: Sequence[Array] | None, slots: Any) -> None:
        self._slots = None if slots is None else flat_slots(slots)
        self._keys = list(keys) if _is_iterable(keys) else []
        if not self._keys or not all(map(is_array, self._keys)):
            raise KVCodecError("keys must be a list of tensors, one for each layer")
        if values is not None and not _is_iterable(values):
            raise KVCodecError("values must be a list of tensors, one for each layer")
        self._values = None if values is None else list(values)
        self.device = resolve_device(device_of(self._keys[0]))

    def require_filled_by(self, layout: Layout) -> None:
        """Refuses a tensor for which nothing is stored. A hit would leave it as it was."""
        if len(self._keys) != len(layout.keys):
            raise KVCodecError(
                f"keys must be a list of {len(layout.keys)} tensors, one for each stored layer, "
                f"not of {len(self._keys)}"
            )
        with_values = {array.layer for array in layout.arrays if array.kind == "values"}
        for layer, values in enumerate(self._values or ()):
            if values is not None and layer not in with_values:
                raise KVCodecError(
                    f"no values are stored for layer {layer}, so their destination would not be "
                    "filled; pass None in its place"
                )

    def between(self, t0: int, t1: int) -> dict[str, Any]:
        """The `keys`, `values` and `slots` with which `decompress_into` fills these tokens."""
        if self._slots is None:
            values = None if self._values is None else _rows(self._values, t0, t1)
            return {"keys": _rows(self._keys, t0, t1), "values": values, "slots": None}
        if len(self._slots) < t1:
            raise KVCodecError(
                f"there are {len(self._slots)} slots, but {t1} tokens are stored; slots count "
                "from the first token, and end= takes fewer"
            )
        return {"keys": self._keys, "values": self._values, "slots": self._slots[t0:t1]}


def flat_slots(slots: Any) -> Any:
    try:
        slots = slots if is_array(slots) else np.asarray(slots)
    except (TypeError, ValueError):
        slots = np.empty(())
    if slots.ndim != 1:
        raise KVCodecError("slots must be a flat array of integers")
    return slots


def _is_iterable(layers: object) -> bool:
    return isinstance(layers, Iterable) and getattr(layers, "ndim", 1) > 0


def _rows(arrays: list[Array], t0: int, t1: int) -> list[Array]:
    for array in arrays:
        if array is not None and not (is_array(array) and array.ndim > 2 and array.shape[-2] >= t1):
            raise KVCodecError(
                f"destinations must be [heads, tokens, dim] with room for the {t1} tokens that "
                "are stored; pass end= to take fewer, or slots= for pages"
            )
    return [None if array is None else array[..., t0:t1, :] for array in arrays]
