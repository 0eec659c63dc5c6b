"""Keeps the keys and values that leave a transformers cache's sliding windows."""

from typing import TYPE_CHECKING, Any, Self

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
    Reordering or cropping the cache meanwhile, as beam search does, is not followed.
    """

    def __init__(self, past: "Cache") -> None:
        self._layers = [layer for layer in past.layers if getattr(layer, "is_sliding", False)]
        self._rows: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by the layer's identity

    def __enter__(self) -> Self:
        for layer in self._layers:
            held = []
            if layer.is_initialized and (seen := int(layer.get_seq_length())):
                # A static layer overwrites its rows in place, and may not have filled them all.
                held = [(layer.keys[..., :seen, :].clone(), layer.values[..., :seen, :].clone())]
            self._rows[id(layer)] = held
            layer.update = _recorded(layer.update, held)
        return self

    def __exit__(self, *_: object) -> None:
        for layer in self._layers:
            del layer.update  # The class's own method shows again.

    def rows_of(self, layer: object) -> "tuple[Tensor, Tensor] | None":
        """Returns all that was kept of a layer's keys and values, or None if it is not recorded."""
        import torch

        if not (rows := self._rows.get(id(layer))):
            return None
        keys, values = (torch.cat(each, -2) for each in zip(*rows, strict=True))
        rows[:] = [(keys, values)]
        return keys, values


def _recorded(update: Any, rows: "list[tuple[Tensor, Tensor]]") -> Any:
    def record(keys: "Tensor", values: "Tensor", *arguments: object, **keywords: object) -> object:
        rows.append((keys, values))
        return update(keys, values, *arguments, **keywords)

    return record
