"""A cache without its numbers: shapes, types and attributes, their limits, and their JSON form."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from kvcodec.errors import KVCodecError, brief, positive_number, whole_number
from kvcodec.rope.layers import MAX_LAYERS, each_layer
from kvcodec.rope.rotation import MAX_DIM, Rope, rope_from_json, rope_to_json, within_table_limit
from kvcodec.runtime.arrays import ITEM_SIZES, dtype_name, is_array
from kvcodec.runtime.json_limits import copy_metadata

MAX_TOKENS = 2**31 - 1
MAX_CHANNELS = 1 << 22  # batch * heads * dim, in one stored array
_MAX_ADDRESSABLE = 1 << 48  # the same in any array, even an empty one, whose strides could overflow
# The coders make a table of channel pairs for each array, even before they read its bytes. Its
# frequencies, which take far longer, are computed once for the arrays with the same RoPE and dim.
MAX_TOTAL_DIM = 1 << 23
MAX_DISTINCT_DIM = 1 << 20
MAX_START = 1 << 48
MAX_NESTING = 32  # of metadata


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    @lru_cache(maxsize=256)
    def checked(shape: tuple[int, ...], dtype: object) -> "Form":
        if len(shape) not in (3, 4):
            raise KVCodecError(
                f"arrays are [heads, tokens, dim] or [batch, heads, tokens, dim]: {list(shape)}"
            )
        whole_number("an array's token count", shape[-2], 0, MAX_TOKENS)
        whole_number("an array's dim", shape[-1], 1, MAX_DIM)
        for size in shape[:-2]:
            whole_number("an array's batch size and head count", size, 1, 2**32 - 1)
        whole_number("batch * heads * dim", math.prod(shape[:-2]) * shape[-1], 1, _MAX_ADDRESSABLE)
        return Form(shape, dtype_name(dtype))


class Attributes(NamedTuple):
    """As in `KVCache`: each of the first four is one value, or a list with one per layer."""

    rope: Any
    start: Any
    key_scale: Any
    value_scale: Any
    metadata: dict[str, Any]

    @staticmethod
    def checked(
        layers: int, rope: Any, start: Any, key_scale: Any, value_scale: Any, metadata: Any
    ) -> "Attributes":
        if not isinstance(metadata, Mapping | None):
            raise KVCodecError(f"metadata must be a dict, not {type(metadata).__name__}")
        rope = _check_each("rope", rope, layers, _check_rope)
        within_table_limit(each_layer(rope, layers))
        return Attributes(
            rope,
            _check_each("start", start, layers, lambda n, v: whole_number(n, v, 0, MAX_START)),
            _check_each("key_scale", key_scale, layers, _check_scale),
            _check_each("value_scale", value_scale, layers, _check_scale),
            copy_metadata(metadata or {}, MAX_NESTING),
        )

    def to_json(self) -> dict[str, Any]:
        """Leaves out what has its default."""
        entries = self._asdict() | {"rope": _pack(self.rope, rope_to_json)}
        return {name: value for name, value in entries.items() if value}

    @staticmethod
    def from_json(entries: Any, layers: int) -> "Attributes":
        if not isinstance(entries, dict) or not entries.keys() <= set(Attributes._fields):
            raise KVCodecError(f"{brief(entries)} does not describe a cache")
        rope = _unpack(entries.get("rope"), rope_from_json)
        rest = (entries.get(name) for name in ("key_scale", "value_scale", "metadata"))
        return Attributes.checked(layers, rope, entries.get("start", 0), *rest)


class ArrayLayout(NamedTuple):
    """One layer's keys, or its values."""

    layer: int
    kind: str  # "keys" or "values"
    shape: tuple[int, ...]
    dtype: str
    heads: int  # of all sequences together
    tokens: int
    dim: int
    start: int
    rope: Rope | None
    scale: float | None

    @property
    def name(self) -> str:
        return f"layer {self.layer}'s {self.kind}"

    @property
    def size(self) -> int:
        return self.heads * self.tokens * self.dim


@dataclass(frozen=True, eq=False)
class Layout:
    keys: tuple[Form, ...]
    values: tuple[Form | None, ...] | None
    attributes: Attributes

    def __post_init__(self) -> None:
        whole_number("the number of layers", len(self.keys), 1, MAX_LAYERS)
        if self.values is not None and len(self.values) != len(self.keys):
            raise KVCodecError(f"{len(self.keys)} layers have keys but {len(self.values)} values")
        for layer, (keys, values) in enumerate(zip(self.keys, self.values or (), strict=False)):
            if values and values.shape[-2] != keys.shape[-2]:
                raise KVCodecError(
                    f"layer {layer} has {keys.shape[-2]} tokens of keys but {values.shape[-2]} of "
                    "values; arrays are [heads, tokens, dim]"
                )
        for array in self.arrays:
            if array.scale is not None and ITEM_SIZES[array.dtype] != 1:
                raise KVCodecError(f"{array.name} are {array.dtype}, but only fp8 takes a scale")
        whole_number("the span of the layers' positions", self.tokens, 0, MAX_TOKENS)
        if (total := sum(array.dim for array in self.arrays)) > MAX_DISTINCT_DIM:
            whole_number("the sum of all arrays' dims", total, 1, MAX_TOTAL_DIM)
            distinct = sum(dim for _, dim in {(id(a.rope), a.dim) for a in self.arrays})
            whole_number("the sum of the dims that differ in RoPE", distinct, 1, MAX_DISTINCT_DIM)

    @cached_property
    def arrays(self) -> tuple[ArrayLayout, ...]:
        """In the order in which they are stored: by layer, keys first."""
        count = len(self.keys)
        ropes, starts, *scales = (each_layer(value, count) for value in self.attributes[:4])
        kinds = (("keys", self.keys, scales[0]), ("values", self.values, scales[1]))
        arrays = []
        for layer, (rope, start) in enumerate(zip(ropes, starts, strict=True)):
            for kind, forms, scale in kinds:
                if forms and (form := forms[layer]):
                    shape = form.shape
                    turned = rope if rope and rope.on_values == (kind == "values") else None
                    sizes = (math.prod(shape[:-2]), shape[-2], shape[-1])
                    arrays.append(
                        ArrayLayout(layer, kind, *form, *sizes, start, turned, scale[layer])
                    )
        return tuple(arrays)

    @cached_property
    def start(self) -> int:
        """The position from which token ranges and slots count."""
        return min(array.start for array in self.arrays)

    @cached_property
    def tokens(self) -> int:
        return max(array.start + array.tokens for array in self.arrays) - self.start

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.size * ITEM_SIZES[array.dtype] for array in self.arrays)

    def to_json(self) -> dict[str, Any]:
        forms = {"keys": self.keys, "values": self.values}
        packed = {name: _pack(list(each), Form._asdict) for name, each in forms.items() if each}
        return packed | self.attributes.to_json()

    @staticmethod
    def from_json(entries: Any) -> "Layout":
        if not isinstance(entries, dict):
            raise KVCodecError(f"{brief(entries)} does not describe a cache")
        rest = dict(entries)
        keys, values = (_unpack(rest.pop(name, None), _form_from) for name in ("keys", "values"))
        if not isinstance(keys, list) or None in keys or not isinstance(values, list | None):
            raise KVCodecError("the shapes of the layers are missing")
        attributes = Attributes.from_json(rest, len(keys))
        return Layout(tuple(keys), None if values is None else tuple(values), attributes)


def _check_each(name: str, value: Any, layers: int, check: Callable[[str, Any], Any]) -> Any:
    value = value.tolist() if is_array(value) else value
    if not isinstance(value, list | tuple):
        return check(name, value)
    if len(value) != layers:
        raise KVCodecError(f"{name} has {len(value)} entries for {layers} layers")
    return [check(name, entry) for entry in value]


def _check_rope(name: str, rope: Any) -> Rope | None:
    if not isinstance(rope, Rope | None):
        raise KVCodecError(f"{name} must be a Rope, such as Rope(theta=1e4), not {brief(rope)}")
    return rope


def _check_scale(name: str, scale: Any) -> float | None:
    if scale is None:
        return None
    number = positive_number(name, scale.item() if is_array(scale) and not scale.ndim else scale)
    if not 1e-30 <= number <= 1e30:
        raise KVCodecError(f"{name} must be from 1e-30 to 1e30, not {number:g}")
    return number


def _form_from(entry: Any) -> Form:
    match entry:
        case {"shape": [*shape], "dtype": str(dtype), **rest} if not rest and len(shape) <= 4:
            if all(type(size) is int for size in shape):
                return Form.checked(tuple(shape), dtype)
    raise KVCodecError(f"{brief(entry)} does not describe an array")


def _pack(value: Any, convert: Callable[[Any], Any]) -> Any:
    """In a list, an entry that repeats an earlier one becomes that one's index."""
    if not isinstance(value, list):
        return None if value is None else convert(value)
    seen: dict[Any, int] = {}
    firsts = [seen.setdefault(entry, layer) for layer, entry in enumerate(value)]
    return [
        first if first < layer else _pack(value[layer], convert)
        for layer, first in enumerate(firsts)
    ]


def _unpack(value: Any, convert: Callable[[Any], Any]) -> Any:
    if not isinstance(value, Sequence):
        return None if value is None else convert(value)
    whole_number("the number of layers", len(value), 1, MAX_LAYERS)
    entries: list[Any] = []
    for entry in value:
        if type(entry) is int and 0 <= entry < len(entries):
            entries.append(entries[entry])
        else:
            entries.append(None if entry is None else convert(entry))
    return entries
