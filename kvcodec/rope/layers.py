"""Attributes of a model's layers, given as one value for all or as a list with one for each."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)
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
