"""Which layers and tokens of which containers a decode is about, and the cache they make."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from kvcodec.arrays import ITEM_SIZES
from kvcodec.container import Container
from kvcodec.errors import KVCodecError, brief, token_range, whole_number
from kvcodec.layout import ArrayLayout, Attributes, Form, Layout


class Part(NamedTuple):
    """Tokens `[t0, t1)` of one array in one container."""

    container: Container
    array: ArrayLayout
    t0: int
    t1: int
    place: int  # which of the selected arrays it belongs to
    row: int  # of its token 0, counted from the origin of all the chunks
    table_piece: int
    pieces: range  # those that hold the tokens


class Selection:
    """A token range and some layers of consecutive chunks.

    Attributes:
        whole: the layout of all the chunks, joined.
        indices: which of its arrays are selected.
    """

    def __init__(self, data: Any, tokens: Any, layers: Any) -> None:
        chunks = data if isinstance(data, list | tuple) else [data]
        if not chunks:
            raise KVCodecError("the list of chunks is empty")
        self.containers = [Container(chunk) for chunk in chunks]
        self.codec = self.containers[0].header.codec
        if any(container.header.codec != self.codec for container in self.containers):
            raise KVCodecError("the chunks are of different codecs; decode them separately")
        self.whole = _joined([container.header.layout for container in self.containers])
        if tokens is not None and not (isinstance(tokens, list | tuple) and len(tokens) == 2):
            raise KVCodecError(f"tokens must be a pair (t0, t1), not {brief(tokens)}")
        t0, t1 = tokens or (None, None)
        self.t0, self.t1 = token_range(t0, t1, self.whole.tokens)
        self.layers = _checked_layers(layers, len(self.whole.keys))
        self.indices = list(range(len(self.whole.arrays)))
        if layers is not None:
            rank = {layer: i for i, layer in enumerate(self.layers)}
            owners = [array.layer for array in self.whole.arrays]
            chosen = (i for i, layer in enumerate(owners) if layer in rank)
            self.indices = sorted(chosen, key=lambda i: rank[owners[i]])

    def clip(self, array: ArrayLayout) -> tuple[int, int]:
        """The selected tokens of an array, counted from its own first."""
        row = array.start - self.whole.origin
        t0 = min(max(self.t0 - row, 0), array.tokens)
        return t0, min(max(self.t1 - row, t0), array.tokens)

    def parts(self) -> Iterator[Part]:
        for container in self.containers:
            header = container.header
            for place, index in enumerate(self.indices):
                array = header.layout.arrays[index]
                t0, t1 = self.clip(array)
                if t0 < t1:
                    table, span = header.first_pieces[index], header.piece_tokens
                    pieces = range(table + 1 + t0 // span, table + 1 + -(-t1 // span))
                    row = array.start - self.whole.origin
                    yield Part(container, array, t0, t1, place, row, table, pieces)

    def verify(self, threads: int) -> None:
        """Checks the checksums of the pieces that will be read; of all, if all is selected."""
        everything = (self.t0, self.t1, len(self.layers)) == (
            0,
            self.whole.tokens,
            len(self.whole.keys),
        )
        needed: dict[Container, list[int]] = {container: [] for container in self.containers}
        if everything:
            needed = {each: list(range(len(each.bounds) - 1)) for each in self.containers}
        else:
            for part in self.parts():
                needed[part.container] += (part.table_piece, *part.pieces)
        for container, pieces in needed.items():
            container.verify(pieces, threads)

    def result(self, dtype: str | None) -> Layout:
        """The layout of the decoded cache. Scales are applied, and so dropped, outside fp8."""
        forms: dict[str, dict[int, Form]] = {"keys": {}, "values": {}}
        starts = {}
        for array in (self.whole.arrays[index] for index in self.indices):
            t0, t1 = self.clip(array)
            shape = (*array.shape[:-2], t1 - t0, array.dim)
            forms[array.kind][array.layer] = Form(shape, dtype or array.dtype)
            starts[array.layer] = array.start + t0

        def chosen(value: Any) -> Any:
            return [value[layer] for layer in self.layers] if isinstance(value, list) else value

        rope, start, key_scale, value_scale, metadata = self.whole.attributes
        each_start = [starts[layer] for layer in self.layers]
        start = each_start if isinstance(start, list) or len(set(each_start)) > 1 else each_start[0]
        if dtype and ITEM_SIZES[dtype] > 1:
            key_scale = value_scale = None
        values = tuple(forms["values"].get(layer) for layer in self.layers)
        return Layout(
            tuple(forms["keys"][layer] for layer in self.layers),
            None if self.whole.values is None else values,
            Attributes(chosen(rope), start, chosen(key_scale), chosen(value_scale), metadata),
        )


def _checked_layers(layers: Any, count: int) -> list[int]:
    if layers is None:
        return list(range(count))
    if not isinstance(layers, Iterable):
        raise KVCodecError(f"layers must be a list of layer numbers, not {brief(layers)}")
    chosen = [whole_number("a layer's number", layer, 0, count - 1) for layer in layers]
    if not chosen or len(set(chosen)) < len(chosen):
        raise KVCodecError("layers must name at least one layer, and none twice")
    return chosen


def _joined(layouts: list[Layout]) -> Layout:
    """The first layout, lengthened by the others."""
    first = layouts[0]
    if len(layouts) == 1:
        return first
    ends = [array.start for array in first.arrays]
    traits = [_traits(array) for array in first.arrays]
    for number, layout in enumerate(layouts):
        if [_traits(array) for array in layout.arrays] != traits:
            raise KVCodecError(f"chunk {number} differs from chunk 0 in shape, dtype or scale")
        for index, array in enumerate(layout.arrays):
            if array.start != ends[index]:
                raise KVCodecError(
                    f"the chunks are not consecutive: chunk {number} starts at position "
                    f"{array.start}, not {ends[index]}; give each chunk's KVCache its `start`"
                )
            ends[index] += array.tokens
    forms: dict[str, list[Any]] = {kind: [None] * len(first.keys) for kind in ("keys", "values")}
    for array, end in zip(first.arrays, ends, strict=True):
        shape = (*array.shape[:-2], end - array.start, array.dim)
        forms[array.kind][array.layer] = Form(shape, array.dtype)
    values = None if first.values is None else tuple(forms["values"])
    return Layout(tuple(forms["keys"]), values, first.attributes)


def _traits(array: ArrayLayout) -> tuple[Any, ...]:
    return array.layer, array.kind, array.shape[:-2], array.dim, array.dtype, array.scale
