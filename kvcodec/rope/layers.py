"""Attributes of a model's layers, given as one value for all or as a list with one for each."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)
Given = TypeVar("Given")
Made = TypeVar("Made")
MAX_LAYERS = 4096  # far beyond any model; it bounds the work that a header or a config can cause


def each_layer(value: Value | list[Value], layers: int) -> list[Value]:
    """Returns a list with one value for each layer."""
    return value if isinstance(value, list) else [value] * layers


def one_if_alike(values: list[Value]) -> Value | list[Value]:
    """Undoes `each_layer`: returns the one value if all layers share it, or else the list."""
    return values[0] if len(set(values)) == 1 else values


def of_layers(value: Value | list[Value], layers: Iterable[int]) -> Value | list[Value]:
    """Returns the attribute of a model that has only these layers."""
    return [value[layer] for layer in layers] if isinstance(value, list) else value


def map_shared(function: Callable[[Given], Made], values: Sequence[Given]) -> list[Made]:
    """Applies `function` once to each distinct object. Layers that shared one share its result."""
    distinct = {id(value): value for value in values}
    results = {key: function(value) for key, value in distinct.items()}
    return [results[id(value)] for value in values]
