"""What a KV cache is."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias

from typing_extensions import TypeVar

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.layout import (
    EXACT_ROWS,
    STATES,
    ArrayLayout,
    Attributes,
    ExactLayout,
    Form,
    Layout,
    Ropes,
    Scales,
    Windows,
)
from kvcodec.rope import Rope
from kvcodec.rope.layers import MAX_LAYERS, each_layer
from kvcodec.runtime.arrays import Array, is_array
from kvcodec.runtime.picked import PickedRows

# `decompress` and `load` give a KVCache[torch.Tensor]. A bare KVCache may hold either kind.
ArrayT = TypeVar("ArrayT", bound=Array, default=Array, covariant=True)
Made = TypeVar("Made", bound=Array)
Layer = TypeVar("Layer")
ExactArray: TypeAlias = Array | PickedRows  # Only an engine's connector passes the latter.


@dataclass(init=False, repr=False, eq=False)
class KVCache(Generic[ArrayT]):
    """One array of keys and one of values for each attention layer, and any recurrent states.

    An array is `[heads, tokens, dim]`, or has a batch axis in front; NumPy or torch, with any
    strides; f32, f16, bf16 or fp8. Keys are as the model stores them, rotated. `values` may be
    None, for all layers or for some. The arrays are not copied.

    `rope`, `start`, `window` and the scales are one value, or a list with one per layer.

    Attributes:
        start: the position of the first token.
        key_scale, value_scale: what an fp8 array's numbers are to be multiplied by.
        metadata: anything that JSON can hold.
        window: the size of a layer's sliding window, counting the query's own token, or None if the
            layer attends to all tokens. Such a layer may hold all tokens, or only the last.
        states: arrays of any shape, by name, that describe the sequence after its last token.
        exact_rows: arrays `[..., rows, width]`, by name, with a row for each token that the cache
            spans, or for each equally long run of them. They suit what is not plain keys and
            values, such as an indexer's keys or packed bytes.

    `states` and `exact_rows` may also hold integers, and are always stored without loss.
    """

    keys: list[ArrayT]
    values: list[ArrayT | None] | None
    rope: Ropes
    start: int | list[int]
    key_scale: Scales
    value_scale: Scales
    metadata: dict[str, Any]
    window: Windows
    states: dict[str, Any]
    exact_rows: dict[str, Any]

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
        window: int | Sequence[int | None] | None = None,
        states: Mapping[str, ExactArray] | None = None,
        exact_rows: Mapping[str, ExactArray] | None = None,
    ) -> None:
        self.keys = _layers("keys", keys)
        self.values = None if values is None else _layers("values", values)
        given = (rope, start, key_scale, value_scale, metadata, window)
        checked = Attributes.checked(len(self.keys), *given)
        self.rope, self.start, self.key_scale, self.value_scale, self.metadata, self.window = (
            checked
        )
        self.states, self.exact_rows = (
            named_arrays(STATES, states),
            named_arrays(EXACT_ROWS, exact_rows),
        )
        self.layout()
        self.exact_layouts()

    @classmethod
    def assemble(
        cls: "type[KVCache[Any]]", layout: Layout, make: Callable[[ArrayLayout], Made]
    ) -> "KVCache[Made]":
        """Returns a cache of this layout, whose keys and values come from `make`."""
        return cls(*keys_and_values(layout, make), **layout.attributes._asdict())

    def converted(self, convert: Callable[[ArrayLayout], Made]) -> "KVCache[Made]":
        """Returns a cache like this one, but with keys and values that come from `convert`."""
        cache = KVCache.assemble(self.layout(), convert)
        cache.states, cache.exact_rows = dict(self.states), dict(self.exact_rows)
        return cache

    def layout(self, slots: int | None = None) -> Layout:
        """Checks and describes all but the numbers. With a count of `slots`, arrays are pages."""
        given = (
            self.rope,
            self.start,
            self.key_scale,
            self.value_scale,
            self.metadata,
            self.window,
        )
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

    def exact_layouts(self) -> tuple[ExactLayout, ...]:
        """Checks and describes the exact rows, and then the states."""
        layouts = tuple(
            ExactLayout.checked(kind, name, array.shape, array.dtype)
            for kind in (EXACT_ROWS, STATES)
            for name, array in named_arrays(kind, getattr(self, kind)).items()
        )
        whole_number("the number of states and exact arrays", len(layouts), 0, MAX_LAYERS)
        return layouts

    def exact_array(self, which: ExactLayout) -> ExactArray:
        return getattr(self, which.kind)[which.name]

    def exact_rows_within(self, t0: int, t1: int, tokens: int) -> dict[str, ExactArray]:
        """Returns views of the exact rows for tokens `[t0, t1)` of the `tokens` that it spans."""
        return {
            array.name: exact_rows_of(self.exact_array(array), *array.rows_for(t0, t1, tokens))
            for array in self.exact_layouts()
            if array.kind == EXACT_ROWS
        }

    @property
    def tokens(self) -> int:
        """How many positions the cache spans, from the earliest layer's start to the latest end."""
        return self.layout().tokens

    @property
    def nbytes(self) -> int:
        return self.layout().nbytes + sum(array.nbytes for array in self.exact_layouts())

    def __repr__(self) -> str:
        layout = self.layout()
        shape, dtype = layout.keys[0]
        parts = [f"{len(layout.keys)} layers", f"{layout.tokens} tokens", f"{list(shape)} {dtype}"]
        if self.states:
            parts.append(f"{len(self.states)} states")
        if self.exact_rows:
            parts.append(f"{len(self.exact_rows)} arrays of exact rows")
        return f"KVCache({', '.join(parts)})"


def require_cache(cache: object) -> None:
    if not isinstance(cache, KVCache):
        raise KVCodecError(
            f"expected a KVCache, not {type(cache).__name__}; "
            "for a transformers cache, see kvcodec.integrations.hf"
        )


def named_arrays(kind: str, arrays: Mapping[str, ExactArray] | None) -> dict[str, ExactArray]:
    """Checks a caller's `states` or `exact_rows`, and returns a dict of the same arrays."""
    if not isinstance(arrays, Mapping | None):
        raise KVCodecError(f"{kind} must be a dict of arrays by name, not {type(arrays).__name__}")
    for name, array in (arrays or {}).items():
        if not (is_array(array) or isinstance(array, PickedRows)):
            raise KVCodecError(f"{kind}[{brief(name)}] is a {type(array).__name__}, not an array")
    return dict(arrays or {})


def exact_rows_of(array: ExactArray, first: int, end: int) -> ExactArray:
    """Returns a view of the rows `[first, end)` of an array of exact rows."""
    return array.cut(first, end) if isinstance(array, PickedRows) else array[..., first:end, :]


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
