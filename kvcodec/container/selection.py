"""Which layers and tokens of which chunks a decode is about, and the cache that they make.

Two types describe tokens. A `Selection` is the request, and its `Spans` say what that means for
each stored array. Take two chunks of 256 tokens, of a cache with keys and values in every layer.
`Selection(chunks, tokens=(200, 300), layers=[1])` then has these spans:

    chunk  array                place  t0   t1   row
    0      2 (layer 1's keys)   0      200  256  0
    0      3 (and its values)   1      200  256  0
    1      2                    0      0    44   256
    1      3                    1      0    44   256
"""

import copy
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from operator import ne
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import numpy as np

from kvcodec.container.header import Header
from kvcodec.container.reader import Container
from kvcodec.container.spans import Spans
from kvcodec.errors import KVCodecError, brief, token_range, whole_number
from kvcodec.layout import ArrayLayout, Attributes, Form, Layout
from kvcodec.rope.layers import of_layers
from kvcodec.runtime.arrays import ITEM_SIZES, Buffer

Compressed: TypeAlias = Buffer | Container | Sequence[Buffer | Container]  # a .kvc, or chunks
TokenRange: TypeAlias = tuple[int | None, int | None]  # `[t0, t1)`; None stands for either end
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def derived(
    compute: Callable[Concatenate["Selection", Arguments], Result],
) -> Callable[Concatenate["Selection", Arguments], Result]:
    """Keeps a result that follows from the selection's headers and range, and not from its pieces.

    The first chunk's header owns it, so an equal selection finds it there. It must not refer to a
    header, a container or a profile, which would then outlive their owners.
    """

    @wraps(compute)
    def kept(selection: "Selection", /, *args: Arguments.args, **named: Arguments.kwargs) -> Result:
        key = (compute, *args, *named.items()) if args or named else compute
        if key not in selection._derived:
            selection._derived[key] = compute(selection, *args, **named)
        return selection._derived[key]

    return kept


class Selection:
    """Tokens `[t0, t1)` of some layers of consecutive chunks.

    Attributes:
        containers: the chunks. A plan lets go of them once its decoder has what it needs.
        whole: the layout of all the chunks, joined.
        indices: the numbers of the selected arrays in `whole`, in the order of `layers`. An array's
            *place* is its position in this list.
        arrays: their layouts.
    """

    def __init__(
        self,
        data: Compressed,
        tokens: TokenRange | None = None,
        layers: Iterable[int] | None = None,
    ) -> None:
        chunks: Sequence[Any] = data if isinstance(data, list | tuple) else [data]
        if not chunks:
            raise KVCodecError("the list of chunks is empty")
        self.containers = [c if isinstance(c, Container) else Container(c) for c in chunks]
        self._join([stored.header for stored in self.containers], check=True)
        if tokens is not None and not (isinstance(tokens, list | tuple) and len(tokens) == 2):
            raise KVCodecError(f"tokens must be a pair (t0, t1), not {brief(tokens)}")
        self.t0, self.t1 = token_range(*(tokens or (None, None)), self.whole.tokens)
        self._choose(_checked_layers(layers, len(self.whole.keys)))

    def _join(self, headers: list[Header], *, check: bool) -> None:
        self.headers = headers
        self._chunks_key: Hashable = tuple(map(weakref.ref, headers))
        self._derived = headers[0].derived_for(self._chunks_key)
        self.whole: Layout = _joined(self, check)

    def _choose(self, layers: tuple[int, ...]) -> None:
        self.layers = layers
        self._derived = self.headers[0].derived_for((self._chunks_key, self.t0, self.t1, layers))
        self.indices, self.arrays = _chosen_arrays(self)

    def coded(self, layer_count: int) -> "Selection":
        """Selects the same tokens of the first layers, as the coder behind a transform has them."""
        coded = copy.copy(self)
        # Each chunk keeps as many coefficients as it needs, so these arrays may differ in width.
        coded._join([header.coded for header in self.headers], check=False)
        coded._choose(tuple(range(layer_count)))
        return coded

    @property
    def tokens(self) -> int:
        return self.t1 - self.t0

    def clip(self, array: ArrayLayout) -> tuple[int, int]:
        """Returns the selected tokens of an array of `whole`, counted from the array's first."""
        row = array.start - self.whole.start
        t0 = min(max(self.t0 - row, 0), array.tokens)
        return t0, min(max(self.t1 - row, t0), array.tokens)

    @derived
    def spans(self) -> Spans:
        """Returns those that hold a selected token, in the order in which they are stored."""
        table, ropes = Spans.stacked([header.spans for header in self.headers])
        places = np.full(table.shape[1], -1)
        places[self.indices] = np.arange(len(self.indices))
        table["place"], table["row"] = places, table["start"] - self.whole.start
        table["t0"] = (self.t0 - table["row"]).clip(0, table["tokens"])
        table["t1"] = (self.t1 - table["row"]).clip(table["t0"], table["tokens"])
        is_selected = (table["place"] >= 0) & (table["t0"] < table["t1"])
        rows = table.view(np.int64).reshape(table.size, -1)  # which copy faster than records
        return Spans(rows.compress(is_selected.ravel(), 0).view(table.dtype).ravel(), ropes)

    @derived
    def result(self, dtype: str | None) -> Layout:
        """Returns the decoded cache's layout. Scales are applied, and so dropped, outside fp8."""
        forms: dict[str, dict[int, Form]] = {"keys": {}, "values": {}}
        starts = {}
        for array in self.arrays:
            t0, t1 = self.clip(array)
            forms[array.kind][array.layer] = array.form(t1 - t0, dtype)
            starts[array.layer] = array.start + t0
        given, layers = self.whole.attributes, self.layers
        each_start = [starts[layer] for layer in layers]
        starts_differ = isinstance(given.start, list) or len(set(each_start)) > 1
        keeps_scales = dtype is None or ITEM_SIZES[dtype] == 1
        attributes = Attributes(
            rope=of_layers(given.rope, layers),
            start=each_start if starts_differ else each_start[0],
            key_scale=of_layers(given.key_scale, layers) if keeps_scales else None,
            value_scale=of_layers(given.value_scale, layers) if keeps_scales else None,
            metadata=given.metadata,
            window=of_layers(given.window, layers),
        )
        keys = tuple(forms["keys"][layer] for layer in layers)
        values = tuple(forms["values"].get(layer) for layer in layers)
        return Layout(keys, None if self.whole.values is None else values, attributes)


def _checked_layers(layers: object, count: int) -> tuple[int, ...]:
    if layers is None:
        return tuple(range(count))
    if not isinstance(layers, Iterable):
        raise KVCodecError(f"layers must be a list of layer numbers, not {brief(layers)}")
    chosen = tuple(whole_number("a layer's number", layer, 0, count - 1) for layer in layers)
    if not chosen or len(set(chosen)) < len(chosen):
        raise KVCodecError("layers must name at least one layer, and none twice")
    return chosen


@derived
def _chosen_arrays(selection: Selection) -> tuple[list[int], list[ArrayLayout]]:
    arrays, rank = selection.whole.arrays, {layer: i for i, layer in enumerate(selection.layers)}
    chosen = (index for index, array in enumerate(arrays) if array.layer in rank)
    indices = sorted(chosen, key=lambda index: rank[arrays[index].layer])
    return indices, [arrays[index] for index in indices]


@derived
def _joined(selection: Selection, check: bool) -> Layout:
    """Returns the first chunk's layout, lengthened by the others."""
    first, last = selection.headers[0].layout, selection.headers[-1].layout
    if len(selection.headers) == 1:
        return first
    if check:
        require_consecutive(selection.headers)
    keys, values = list(first.keys), list(first.values or ())
    for array, end in zip(first.arrays, last.ends, strict=True):
        (keys if array.kind == "keys" else values)[array.layer] = array.form(end - array.start)
    return Layout(tuple(keys), None if first.values is None else tuple(values), first.attributes)


def require_consecutive(headers: Sequence[Header]) -> None:
    """Refuses chunks that do not make one cache."""

    def method(header: Header) -> tuple[str, str | None]:
        return header.codec, header.transform.hash if header.transform else None

    for number in range(1, len(headers)):
        before, own = headers[number - 1].layout, headers[number].layout
        if method(headers[number]) != method(headers[0]):
            raise KVCodecError("the chunks differ in codec or profile; decode them separately")
        if own.traits != before.traits or headers[number].row_traits != headers[0].row_traits:
            raise KVCodecError(f"chunk {number} differs from chunk 0 in shape, dtype or scale")
        if own.starts != before.ends:
            start, end = next(p for p in zip(own.starts, before.ends, strict=True) if ne(*p))
            raise KVCodecError(
                f"the chunks are not consecutive: chunk {number} starts at position "
                f"{start}, not {end}; give each chunk's KVCache its `start`"
            )
