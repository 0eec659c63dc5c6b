"""Keeps the keys and values that leave a transformers cache's sliding windows."""

import copy
from typing import TYPE_CHECKING, Any, Self

from kvcodec.errors import KVCodecError

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import Cache


class Recording:
    """While it is entered, it keeps every row that a cache's sliding layers hold or are given.

    With it, `from_transformers` gives those layers' earlier tokens too. A store can then end a hit
    at any chunk, and a profile or `mix` can code all layers together:

        with Recording(past) as recording:
            model(ids, past_key_values=past)
        cache = from_transformers(past, model.config, recording=recording)

    The model sees no difference. The rows take as much memory as if the layers had no window.
    A recording is refused if the cache has gone on without it, or has been cropped or reordered.
    """

    def __init__(self, past: "Cache") -> None:
        self._layers = [layer for layer in past.layers if getattr(layer, "is_sliding", False)]
        self._rows: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by the layer's identity
        self._firsts: dict[int, int] = {}  # the position of each layer's first row here

    def __enter__(self) -> Self:
        for layer in self._layers:
            held, seen = [], 0
            if layer.is_initialized and (seen := int(layer.get_seq_length())):
                # A static layer overwrites its rows in place, and may not have filled them all.
                held = [(layer.keys[..., :seen, :].clone(), layer.values[..., :seen, :].clone())]
            self._rows[id(layer)] = held
            self._firsts[id(layer)] = seen - sum(keys.shape[-2] for keys, _ in held)
            layer.update = _RecordedUpdate(layer.update, held)
        return self

    def __exit__(self, *_: object) -> None:
        for layer in self._layers:
            del layer.update  # The class's own method shows again.

    def rows_of(self, layer: Any) -> "tuple[Tensor, Tensor] | None":
        """Returns all that was kept of a layer's keys and values, or None if it is not recorded."""
        import torch

        if not (rows := self._rows.get(id(layer))):
            return None
        keys, values = (torch.cat(each, -2) for each in zip(*rows, strict=True))
        rows[:] = [(keys, values)]
        seen = int(layer.get_seq_length())
        own = layer.keys[..., :seen, :]
        last = keys[..., keys.shape[-2] - own.shape[-2] :, :].to(own)
        if self._firsts[id(layer)] + keys.shape[-2] != seen or not torch.equal(last, own):
            raise KVCodecError(
                "the recording did not follow the cache to its present state; run the model "
                "only inside the `with` block, and do not crop or reorder the cache"
            )
        return keys, values


class _RecordedUpdate:
    """Stands in for one layer's `update`."""

    def __init__(self, update: Any, rows: "list[tuple[Tensor, Tensor]]") -> None:
        self._update, self._rows = update, rows

    def __call__(self, keys: "Tensor", values: "Tensor", *more: object, **named: object) -> object:
        self._rows.append((keys, values))
        return self._update(keys, values, *more, **named)

    def __deepcopy__(self, memo: dict[int, object]) -> object:
        """A copy of the cache gets its own plain method, or it would update the original."""
        return copy.deepcopy(self._update, memo)
