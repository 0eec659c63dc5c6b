"""What a KV cache is."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

from typing_extensions import TypeVar

from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout, Attributes, Form, Layout, Ropes, Scales
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer
from kvcodec.runtime.arrays import Array, is_array

# `decompress` and `load` give a KVCache[torch.Tensor]. A bare KVCache may hold either kind.
ArrayT = TypeVar("ArrayT", bound=Array, default=Array, covariant=True)
Made = TypeVar("Made", bound=Array)
Layer = TypeVar("Layer")


@dataclass(init=False, repr=False, eq=False)
class KVCache(Generic[ArrayT]):
    """One array of keys and one of values for each layer.

    An array is `[heads, tokens, dim]`, or has a batch axis in front; NumPy or torch, with any
    strides; f32, f16, bf16 or fp8. Keys are as the model stores them, rotated. `values` may be
    None, for all layers or for some. The arrays are not copied.

    `rope`, `start`, `key_scale` and `value_scale` are one value, or a list with one per layer.

    Attributes:
        start: the position of the first token.
        key_scale, value_scale: what an fp8 array's numbers are to be multiplied by.
        metadata: anything that JSON can hold.
    """

    keys: list[ArrayT]
    values: list[ArrayT | None] | None
    rope: Ropes
    start: int | list[int]
    key_scale: Scales
    value_scale: Scales
    metadata: dict[str, Any]

    def __init__(
        self,
        keys: Iterable[ArrayT],
        values: Iterable[ArrayT | None] | None = None,
        *,
        rope: Rope | Sequence[Rope | None] | None = None,
        start: int | Sequence[int] = 0,
        metadata: Mapping[str, Any] | None = None,
        key_scale: float | Sequence[float | None] | None = None,
        value_scale: float | Sequence[float | None] | None = None,
    ) -> None:
        self.keys = _layers("keys", keys)
        self.values = None if values is None else _layers("values", values)
        given = Attributes.checked(len(self.keys), rope, start, key_scale, value_scale, metadata)
        self.rope, self.start, self.key_scale, self.value_scale, self.metadata = given
        self.layout()

    @classmethod
    def assemble(
        cls: "type[KVCache[Any]]", layout: Layout, make: Callable[[ArrayLayout], Made]
    ) -> "KVCache[Made]":
        """Returns a cache of this layout, whose arrays come from `make`."""
        return cls(*keys_and_values(layout, make), **layout.attributes._asdict())

    def layout(self, slots: int | None = None) -> Layout:
        """Checks and describes all but the numbers. With a count of `slots`, arrays are pages."""
        given = (self.rope, self.start, self.key_scale, self.value_scale, self.metadata)
        keys = tuple(_form(array, slots) for array in self.keys)
        values = None
        if self.values is not None:
            values = tuple(None if array is None else _form(array, slots) for array in self.values)
        attributes = Attributes.checked(len(keys), *given)
        if slots is not None and len(set(each_layer(attributes.start, 1))) > 1:
            raise KVCodecError(
                "with slots, all layers must have the same start; compress the others apart"
            )
        return Layout(keys, values, attributes)

    def array(self, which: ArrayLayout) -> ArrayT:
        array = (self.keys if which.kind == "keys" else self.values or [])[which.layer]
        if array is None:
            raise KVCodecError(f"the cache lacks {which.name}")
        return array

    @property
    def tokens(self) -> int:
        """How many positions the cache spans, from the earliest layer's start to the latest end."""
        return self.layout().tokens

    @property
    def nbytes(self) -> int:
        return self.layout().nbytes

    def __repr__(self) -> str:
        layout = self.layout()
        shape, dtype = layout.keys[0]
        return f"KVCache({len(layout.keys)} layers, {layout.tokens} tokens, {list(shape)} {dtype})"


def require_cache(cache: object) -> None:
    if not isinstance(cache, KVCache):
        raise KVCodecError(
            f"expected a KVCache, not {type(cache).__name__}; "
            "for a transformers cache, see kvcodec.integrations.hf"
        )


def keys_and_values(
    layout: Layout, make: Callable[[ArrayLayout], Made]
) -> tuple[list[Made], list[Made | None] | None]:
    made = {(array.kind, array.layer): make(array) for array in layout.arrays}
    keys = [made["keys", layer] for layer in range(len(layout.keys))]
    values = [made.get(("values", layer)) for layer in range(len(keys))]
    return keys, None if layout.values is None else values


def _layers(name: str, arrays: Iterable[Layer]) -> list[Layer]:
    if not isinstance(arrays, Iterable) or isinstance(arrays, str | bytes | Mapping):
        raise KVCodecError(f"{name} must be a list with one array per layer")
    if getattr(arrays, "ndim", 4) < 4:
        raise KVCodecError(
            f"{name} must be a list with one array per layer; for one, pass [{name}]"
        )
    return list(arrays)


def _form(array: Array, slots: int | None) -> Form:
    if not is_array(array):
        raise KVCodecError(
            f"a layer must be a NumPy array or a torch tensor, not {type(array).__name__}"
        )
    shape = tuple(array.shape)
    if slots is not None:
        if len(shape) != 4 or not math.prod(shape):
            raise KVCodecError(
                f"with slots, arrays are [pages, heads, page_size, dim], not {list(shape)}"
            )
        shape = (shape[1], slots, shape[3])
    return Form.checked(shape, array.dtype)
