"""A cache without its numbers: shapes, types and attributes, their limits, and their JSON form."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

from kvcodec.errors import KVCodecError, brief, positive_number, whole_number
from kvcodec.rope.layers import MAX_LAYERS, each_layer
from kvcodec.rope.rotation import MAX_DIM, Rope, rope_from_json, rope_to_json, within_table_limit
from kvcodec.runtime.arrays import EXACT_ITEM_SIZES, ITEM_SIZES, dtype_name, is_array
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
STATES, EXACT_ROWS = "states", "exact_rows"  # the kinds of array that are stored without loss
_MAX_EXACT_AXES, _MAX_EXACT_NAME = 8, 256
# An exact array is coded in rows of its last axis if that is within these bounds, since a column's
# numbers are often alike. Otherwise its rows are as wide as one tile, or a divisor of that.
_MIN_OWN_WIDTH, _MAX_OWN_WIDTH, _TILE_WIDTH = 64, 1024, 128

Ropes: TypeAlias = Rope | list[Rope | None] | None
Scales: TypeAlias = float | list[float | None] | None
Windows: TypeAlias = int | list[int | None] | None
Checked = TypeVar("Checked")


class Form(NamedTuple):
    """An array's shape, `[heads, tokens, dim]` or with a batch axis in front, and its type."""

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


class ExactLayout(NamedTuple):
    """A state, or an array of exact rows."""

    kind: str  # STATES or EXACT_ROWS
    name: str
    shape: tuple[int, ...]
    dtype: str

    @staticmethod
    def checked(kind: str, name: object, shape: Sequence[object], dtype: object) -> "ExactLayout":
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= _MAX_EXACT_NAME):
            raise KVCodecError(
                f"a name in {kind} has 1 to {_MAX_EXACT_NAME} printable characters, "
                f"not {brief(name)}"
            )
        fewest = 2 if kind == EXACT_ROWS else 0
        whole_number(f"the number of axes of {brief(name)}", len(shape), fewest, _MAX_EXACT_AXES)
        sizes = tuple(whole_number("an axis's length", size, 0, MAX_TOKENS) for size in shape)
        count = math.prod(filter(None, sizes))
        whole_number(f"the size of {brief(name)}", count, 1, _MAX_ADDRESSABLE)
        return ExactLayout(kind, name, sizes, dtype_name(dtype, EXACT_ITEM_SIZES))

    @property
    def title(self) -> str:
        return f"{self.kind}[{brief(self.name)}]"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * EXACT_ITEM_SIZES[self.dtype]

    @property
    def coded_form(self) -> Form:
        """The array of keys that the coder takes it for. Integers go as fp8, a byte at a time."""
        dtype = self.dtype if self.dtype in ITEM_SIZES else "float8_e4m3fn"
        count = self.nbytes // ITEM_SIZES[dtype]
        width = (
            self.shape[-1] * EXACT_ITEM_SIZES[self.dtype] // ITEM_SIZES[dtype] if self.shape else 0
        )
        if not _MIN_OWN_WIDTH <= width <= _MAX_OWN_WIDTH:
            width = math.gcd(count, _TILE_WIDTH)
        return Form.checked((1, count // width, width), dtype)

    @property
    def row_traits(self) -> "ExactLayout":
        """What the chunks of one cache must have in common in an array of exact rows."""
        return self.with_rows(0)

    def with_rows(self, rows: int) -> "ExactLayout":
        return self._replace(shape=(*self.shape[:-2], rows, self.shape[-1]))

    def tokens_per_row(self, tokens: int) -> int:
        """Returns how many of a cache's `tokens` each of these exact rows stands for."""
        rows = self.shape[-2]
        if (rows or tokens) and (not rows or not tokens or tokens % rows):
            raise KVCodecError(
                f"{self.title} has {rows} rows for {tokens} tokens; it must be [..., rows, width], "
                "with a row for each token, or for each equally long run of them"
            )
        return tokens // rows if rows else 1

    def rows_for(self, t0: int, t1: int, tokens: int) -> tuple[int, int]:
        """Returns the exact rows that stand for tokens `[t0, t1)`, of `tokens` in all."""
        each = self.tokens_per_row(tokens)
        if t0 % each or t1 % each:
            raise KVCodecError(
                f"a row of {self.title} stands for {each} tokens, so the cache can be cut only at "
                "multiples of that"
            )
        return t0 // each, t1 // each

    def to_json(self) -> dict[str, object]:
        return self._asdict() | {"shape": list(self.shape)}

    @staticmethod
    def from_json(entries: object) -> "ExactLayout":
        match entries:
            case {"kind": kind, "name": name, "shape": [*shape], "dtype": str(dtype), **rest} if (
                not rest and kind in (STATES, EXACT_ROWS)
            ):
                return ExactLayout.checked(str(kind), name, shape, dtype)
        raise KVCodecError(f"{brief(entries)} does not describe a state or exact rows")


class Attributes(NamedTuple):
    """A `KVCache`'s attributes. All but `metadata` are one value, or a list with one per layer."""

    rope: Ropes
    start: int | list[int]
    key_scale: Scales
    value_scale: Scales
    metadata: dict[str, Any]
    window: Windows = None

    @staticmethod
    def checked(
        layers: int,
        rope: object,
        start: object,
        key_scale: object,
        value_scale: object,
        metadata: object,
        window: object = None,
    ) -> "Attributes":
        if not isinstance(metadata, Mapping | None):
            raise KVCodecError(f"metadata must be a dict, not {type(metadata).__name__}")
        ropes = _check_each("rope", rope, layers, _check_rope)
        within_table_limit(each_layer(ropes, layers))
        return Attributes(
            ropes,
            _check_each("start", start, layers, lambda n, v: whole_number(n, v, 0, MAX_START)),
            _check_each("key_scale", key_scale, layers, _check_scale),
            _check_each("value_scale", value_scale, layers, _check_scale),
            copy_metadata(metadata or {}, MAX_NESTING),
            _check_each("window", window, layers, _check_window),
        )

    def to_json(self) -> dict[str, object]:
        """Leaves out what has its default."""
        entries = self._asdict() | {"rope": _pack(self.rope, rope_to_json)}
        return {name: value for name, value in entries.items() if value}

    @staticmethod
    def from_json(entries: object, layers: int) -> "Attributes":
        if not isinstance(entries, dict) or not entries.keys() <= set(Attributes._fields):
            raise KVCodecError(f"{brief(entries)} does not describe a cache")
        rope = _unpack(entries.get("rope"), rope_from_json)
        rest = (entries.get(name) for name in ("key_scale", "value_scale", "metadata", "window"))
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
    start: int  # the position of its first token
    rope: Rope | None  # None if this is not the layer's array that RoPE turns
    scale: float | None

    @property
    def name(self) -> str:
        return f"layer {self.layer}'s {self.kind}"

    @property
    def size(self) -> int:
        return self.heads * self.tokens * self.dim

    @property
    def nbytes(self) -> int:
        return self.size * ITEM_SIZES[self.dtype]

    @property
    def sequences(self) -> int:
        return self.heads // self.shape[-3]

    def form(self, tokens: int, dtype: str | None = None) -> Form:
        """Returns the form that it would have with another length, and perhaps another type."""
        return Form((*self.shape[:-2], tokens, self.dim), dtype or self.dtype)


@dataclass(frozen=True, eq=False)
class Layout:
    """Describes a whole cache. Making one checks that its arrays fit together."""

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
        """All arrays, in the order in which they are stored: by layer, keys first."""
        count, given = len(self.keys), self.attributes
        ropes, starts = each_layer(given.rope, count), each_layer(given.start, count)
        kinds = (
            ("keys", self.keys, each_layer(given.key_scale, count)),
            ("values", self.values, each_layer(given.value_scale, count)),
        )
        arrays = []
        for layer, (rope, start) in enumerate(zip(ropes, starts, strict=True)):
            for kind, forms, scales in kinds:
                if forms and (form := forms[layer]):
                    shape, scale = form.shape, scales[layer]
                    turned = rope if rope and rope.on_values == (kind == "values") else None
                    sizes = (math.prod(shape[:-2]), shape[-2], shape[-1])
                    arrays.append(ArrayLayout(layer, kind, *form, *sizes, start, turned, scale))
        return tuple(arrays)

    @cached_property
    def features(self) -> list[int]:
        """For each layer, the channels of its keys and values in all heads of one sequence."""
        counts = [0] * len(self.keys)
        for array in self.arrays:
            counts[array.layer] += array.shape[-3] * array.dim
        return counts

    @cached_property
    def head_shapes(self) -> list[tuple[str, int, int]]:
        """Each array's name, its heads in one sequence, and its `dim`."""
        return [(array.name, array.shape[-3], array.dim) for array in self.arrays]

    @cached_property
    def is_aligned(self) -> bool:
        """Whether all arrays hold the same tokens of equally many sequences."""
        return len({(array.start, array.tokens, array.sequences) for array in self.arrays}) == 1

    @cached_property
    def starts(self) -> list[int]:
        """The position of each array's first token."""
        return [array.start for array in self.arrays]

    @cached_property
    def ends(self) -> list[int]:
        """The position after each array's last token."""
        return [array.start + array.tokens for array in self.arrays]

    @cached_property
    def start(self) -> int:
        """The earliest position, from which token ranges and slots count."""
        return min(self.starts)

    @cached_property
    def tokens(self) -> int:
        return max(self.ends) - self.start

    @cached_property
    def traits(self) -> list[tuple[object, ...]]:
        """What the chunks of one cache must have in common, for each array."""
        arrays = self.arrays
        return [(a.layer, a.kind, a.heads, a.shape[-3], a.dim, a.dtype, a.scale) for a in arrays]

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    @cached_property
    def nbytes(self) -> int:
        return sum(a.heads * a.tokens * a.dim * ITEM_SIZES[a.dtype] for a in self.arrays)

    def to_json(self) -> dict[str, object]:
        forms = {"keys": self.keys, "values": self.values}
        packed = {name: _pack(list(each), Form._asdict) for name, each in forms.items() if each}
        return packed | self.attributes.to_json()

    @staticmethod
    def from_json(entries: object) -> "Layout":
        if not isinstance(entries, dict):
            raise KVCodecError(f"{brief(entries)} does not describe a cache")
        rest = dict(entries)
        keys, values = (_unpack(rest.pop(name, None), _form_from) for name in ("keys", "values"))
        if not isinstance(keys, list) or None in keys or not isinstance(values, list | None):
            raise KVCodecError("the shapes of the layers are missing")
        attributes = Attributes.from_json(rest, len(keys))
        return Layout(tuple(keys), None if values is None else tuple(values), attributes)


def _check_each(
    name: str, value: object, layers: int, check: Callable[[str, object], Checked]
) -> Checked | list[Checked]:
    """Checks one value for all layers, or a list with one for each."""
    value = value.tolist() if is_array(value) else value
    if not isinstance(value, list | tuple):
        return check(name, value)
    if len(value) != layers:
        raise KVCodecError(f"{name} has {len(value)} entries for {layers} layers")
    return [check(name, entry) for entry in value]


def _check_rope(name: str, rope: object) -> Rope | None:
    if not isinstance(rope, Rope | None):
        raise KVCodecError(f"{name} must be a Rope, such as Rope(theta=1e4), not {brief(rope)}")
    return rope


def _check_window(name: str, window: object) -> int | None:
    return None if window is None else whole_number(name, window, 1, MAX_TOKENS)


def _check_scale(name: str, scale: object) -> float | None:
    if scale is None:
        return None
    number = positive_number(name, scale.item() if is_array(scale) and not scale.ndim else scale)
    if not 1e-30 <= number <= 1e30:
        raise KVCodecError(f"{name} must be from 1e-30 to 1e30, not {number:g}")
    return number


def _form_from(entry: object) -> Form:
    match entry:
        case {"shape": [*shape], "dtype": str(dtype), **rest} if not rest and len(shape) <= 4:
            if all(type(size) is int for size in shape):
                return Form.checked(tuple(shape), dtype)
    raise KVCodecError(f"{brief(entry)} does not describe an array")


def _pack(value: object, convert: Callable[[Any], object]) -> object:
    """Converts to JSON. In a list, an entry that repeats an earlier one becomes its index."""
    if not isinstance(value, list):
        return None if value is None else convert(value)
    seen: dict[object, int] = {}
    firsts = [seen.setdefault(entry, layer) for layer, entry in enumerate(value)]
    return [
        first if first < layer else _pack(value[layer], convert)
        for layer, first in enumerate(firsts)
    ]


def _unpack(value: object, convert: Callable[[object], object]) -> Any:
    """Undoes `_pack`."""
    if not isinstance(value, Sequence):
        return None if value is None else convert(value)
    whole_number("the number of layers", len(value), 1, MAX_LAYERS)
    entries: list[object] = []
    for entry in value:
        if type(entry) is int and 0 <= entry < len(entries):
            entries.append(entries[entry])
        else:
            entries.append(None if entry is None else convert(entry))
    return entries
