"""Which layers and tokens of which containers a decode is about, and the cache they make."""

import copy
from bisect import bisect_right
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import ne
from typing import Any, NamedTuple

import numpy as np

from kvcodec.container.header import COEFFICIENTS, Header, checksum
from kvcodec.container.reader import Container
from kvcodec.errors import KVCodecError, brief, damaged, token_range, whole_number
from kvcodec.layout import ArrayLayout, Attributes, Form, Layout
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes, Integers, Records
from kvcodec.runtime.threads import in_order, split


class Part(NamedTuple):
    """Tokens `[t0, t1)` of one array in one chunk."""

    chunk: int
    array: ArrayLayout
    t0: int
    t1: int
    place: int  # which of the selected arrays it belongs to
    row: int  # of its token 0, counted from the origin of all the chunks
    table_piece: int
    pieces: range  # those that hold the tokens


class Spans(NamedTuple):
    """The columns of a table with a row for each `Part`, in the order in which they are stored."""

    chunk: Integers
    array: Integers  # its index in the chunk
    place: Integers
    t0: Integers
    t1: Integers
    row: Integers
    table_piece: Integers
    piece_tokens: Integers


class Extent:
    """A token range and some layers of consecutive chunks, as far as their headers tell.

    Servers ask for the same shapes again and again, so these are kept, with all derived from them.

    Attributes:
        whole: the layout of all the chunks, joined.
        indices: which of its arrays are selected.
    """

    def __init__(
        self, headers: tuple[Header, ...], t0: int, t1: int, layers: tuple[int, ...]
    ) -> None:
        self.headers, self.t0, self.t1, self.layers = headers, t0, t1, layers
        self.whole = _joined(headers)
        rank = {layer: i for i, layer in enumerate(layers)}
        owners = [array.layer for array in self.whole.arrays]
        chosen = (i for i, layer in enumerate(owners) if layer in rank)
        self.indices = sorted(chosen, key=lambda i: rank[owners[i]])
        self.arrays = [self.whole.arrays[index] for index in self.indices]
        self._results: dict[str | None, Layout] = {}
        self.first_pieces = [0, *accumulate(header.first_pieces[-1] for header in headers)]

    def clip(self, array: ArrayLayout) -> tuple[int, int]:
        """The selected tokens of an array, counted from its own first."""
        row = array.start - self.whole.start
        t0 = min(max(self.t0 - row, 0), array.tokens)
        return t0, min(max(self.t1 - row, t0), array.tokens)

    @cached_property
    def spans(self) -> Spans:
        stored = np.sort(self.indices)
        facts = np.array([_summary(header).facts for header in self.headers])[:, :, stored]
        starts, tokens, tables, piece_tokens = facts.swapaxes(0, 1)
        rows = starts - self.whole.start
        t0 = (self.t0 - rows).clip(0, tokens)
        t1 = (self.t1 - rows).clip(t0, tokens)
        chunks, which = taken = np.nonzero(t0 < t1)
        columns = (column[taken] for column in (t0, t1, rows, tables, piece_tokens))
        return Spans(chunks, stored[which], np.argsort(self.indices)[which], *columns)

    @cached_property
    def parts(self) -> list[Part]:
        """`spans`, one by one."""
        parts = []
        for chunk, index, place, t0, t1, row, table, span in np.array(self.spans).T.tolist():
            pieces = range(table + 1 + t0 // span, table + 1 + -(-t1 // span))
            array = self.headers[chunk].layout.arrays[index]
            parts.append(Part(chunk, array, t0, t1, place, row, table, pieces))
        return parts

    @cached_property
    def chunk_ranges(self) -> list[tuple[int, int, int]]:
        """Each needed chunk, and the widest range that its spans have, in their arrays' tokens."""
        spans = self.spans
        chunks, firsts = np.unique(spans.chunk, return_index=True)
        t0, t1 = np.minimum.reduceat(spans.t0, firsts), np.maximum.reduceat(spans.t1, firsts)
        return list(zip(chunks.tolist(), t0.tolist(), t1.tolist(), strict=True))

    @cached_property
    def table_pieces(self) -> Integers:
        """Each span's, counted through all chunks."""
        return np.array(self.first_pieces)[self.spans.chunk] + self.spans.table_piece

    @cached_property
    def pieces(self) -> Integers:
        """Those that are needed, counted through all chunks; every one, if all is selected."""
        if (self.t0, self.t1, len(self.layers)) == (0, self.whole.tokens, len(self.whole.keys)):
            return np.arange(self.first_pieces[-1])
        spans, tables = self.spans, self.table_pieces
        skipped = spans.t0 // spans.piece_tokens
        counts = 1 + -(-spans.t1 // spans.piece_tokens) - skipped
        firsts = counts.cumsum() - counts
        needed = np.arange(counts.sum()) + np.repeat(tables + skipped - firsts, counts)
        needed[firsts] = tables
        return needed

    @cached_property
    def run_starts(self) -> Integers:
        """Where in `pieces` a run of neighbours starts, and lastly their number."""
        breaks = (np.diff(self.pieces, prepend=-2) != 1) | np.isin(self.pieces, self.first_pieces)
        return np.append(np.flatnonzero(breaks), len(self.pieces))

    @cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """Each run's chunk, and its first and end piece there."""
        firsts = (self.locate(piece) for piece in self.pieces[self.run_starts[:-1]].tolist())
        counts = np.diff(self.run_starts).tolist()
        return [(chunk, first, first + n) for (chunk, first), n in zip(firsts, counts, strict=True)]

    def locate(self, piece: int) -> tuple[int, int]:
        """The chunk of a piece counted through all of them, and its number there."""
        chunk = bisect_right(self.first_pieces, piece) - 1
        return chunk, piece - self.first_pieces[chunk]

    @cached_property
    def nbytes(self) -> int:
        return self.result(None).nbytes

    def result(self, dtype: str | None) -> Layout:
        """The layout of the decoded cache. Scales are applied, and so dropped, outside fp8."""
        if dtype not in self._results:
            self._results[dtype] = self._result(dtype)
        return self._results[dtype]

    def _result(self, dtype: str | None) -> Layout:
        forms: dict[str, dict[int, Form]] = {"keys": {}, "values": {}}
        starts = {}
        for array in self.arrays:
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


_extent = lru_cache(maxsize=64)(Extent)


class Selection:
    """An `Extent`, and the containers that hold it."""

    def __init__(self, data: Any, tokens: Any, layers: Any) -> None:
        chunks = data if isinstance(data, list | tuple) else [data]
        if not chunks:
            raise KVCodecError("the list of chunks is empty")
        self.containers = [c if isinstance(c, Container) else Container(c) for c in chunks]
        headers = tuple([stored.header for stored in self.containers])
        self.codec, whole = headers[0].codec, _joined(headers)
        if tokens is not None and not (isinstance(tokens, list | tuple) and len(tokens) == 2):
            raise KVCodecError(f"tokens must be a pair (t0, t1), not {brief(tokens)}")
        t0, t1 = tokens or (None, None)
        t0, t1 = token_range(t0, t1, whole.tokens)
        self.extent = _extent(headers, t0, t1, _checked_layers(layers, len(whole.keys)))

    def coefficients(self, layers: int) -> "Selection":
        """The same tokens of the first `layers` layers, as the coder under a profile sees them."""
        coded, extent = copy.copy(self), self.extent
        headers = tuple([header.coded for header in extent.headers])
        coded.extent = _extent(headers, extent.t0, extent.t1, tuple(range(layers)))
        return coded

    def first_position(self, verify: bool) -> Bytes | None:
        """The piece in which a profile keeps position 0, if that is selected."""
        for stored in self.containers if not self.extent.t0 else ():
            if stored.header.has_first_position:
                piece = stored.pieces(-2, -1)
                if verify and checksum(piece.data) != stored.checksums[-1]:
                    raise damaged("the piece with its first position fails its checksum")
                return piece
        return None

    def sizes(self) -> Integers:
        """Of the needed pieces."""
        return np.concatenate(
            [stored.sizes[: stored.header.first_pieces[-1]] for stored in self.containers]
        )[self.extent.pieces]

    def verify(self, threads: int) -> None:
        """Checks the checksums of the needed pieces."""
        pieces = self.extent.pieces.tolist()

        def checksums(job: tuple[int, int]) -> list[int]:
            found = map(self.extent.locate, pieces[job[0] : job[1]])
            return [checksum(self.containers[c].pieces(i, i + 1).data) for c, i in found]

        threads = min(threads, 4)  # more only wait for memory and the GIL
        jobs = split(0, len(pieces), int(self.sizes().sum()) >> 7, threads)
        found = [value for values in in_order(checksums, jobs, threads) for value in values]
        self.require_checksums(np.array(found, np.uint64))

    def require_checksums(self, found: Records) -> None:
        """`found` has one for each needed piece."""
        expected = np.concatenate(
            [stored.checksums[: stored.header.first_pieces[-1]] for stored in self.containers]
        )
        for wrong in self.extent.pieces[found != expected[self.extent.pieces]][:1].tolist():
            chunk, piece = self.extent.locate(wrong)
            header = self.extent.headers[chunk]
            name = header.layout.arrays[bisect_right(header.first_pieces, piece) - 1].name
            where = f" in chunk {chunk}" * (len(self.containers) > 1)
            raise damaged(f"a piece of {name}{where} fails its checksum")


def _checked_layers(layers: Any, count: int) -> tuple[int, ...]:
    if layers is None:
        return tuple(range(count))
    if not isinstance(layers, Iterable):
        raise KVCodecError(f"layers must be a list of layer numbers, not {brief(layers)}")
    chosen = tuple(whole_number("a layer's number", layer, 0, count - 1) for layer in layers)
    if not chosen or len(set(chosen)) < len(chosen):
        raise KVCodecError("layers must name at least one layer, and none twice")
    return chosen


@lru_cache(maxsize=64)
def _joined(headers: tuple[Header, ...]) -> Layout:
    """The first layout, lengthened by the others."""
    first = headers[0].layout
    if len(headers) == 1:
        return first
    traits, ends = _summary(headers[0]).traits, _summary(headers[0]).starts
    for number, header in enumerate(headers):
        if _method(header) != _method(headers[0]):
            raise KVCodecError("the chunks differ in codec or profile; decode them separately")
        own = _summary(header)
        if own.traits != traits and header.codec != COEFFICIENTS:  # each keeps the axes it needs
            raise KVCodecError(f"chunk {number} differs from chunk 0 in shape, dtype or scale")
        if own.starts != ends:
            start, end = next(pair for pair in zip(own.starts, ends, strict=True) if ne(*pair))
            raise KVCodecError(
                f"the chunks are not consecutive: chunk {number} starts at position "
                f"{start}, not {end}; give each chunk's KVCache its `start`"
            )
        ends = own.ends
    forms: dict[str, list[Any]] = {kind: [None] * len(first.keys) for kind in ("keys", "values")}
    for array, end in zip(first.arrays, ends, strict=True):
        shape = (*array.shape[:-2], end - array.start, array.dim)
        forms[array.kind][array.layer] = Form(shape, array.dtype)
    values = None if first.values is None else tuple(forms["values"])
    return Layout(tuple(forms["keys"]), values, first.attributes)


def _method(header: Header) -> tuple[str, str | None]:
    return header.codec, header.transform.profile if header.transform else None


class _Summary(NamedTuple):
    """A header's arrays, in a form that joining many chunks need not loop over."""

    traits: list[tuple[Any, ...]]  # that all chunks must share
    starts: list[int]
    ends: list[int]
    facts: Integers  # rows of starts, tokens, table pieces and tokens in a piece


@lru_cache(maxsize=1024)
def _summary(header: Header) -> _Summary:
    arrays = header.layout.arrays
    traits = [(a.layer, a.kind, a.heads, a.shape[-3], a.dim, a.dtype, a.scale) for a in arrays]
    starts, tokens = [array.start for array in arrays], [array.tokens for array in arrays]
    # A profile's pieces are not by array; they are found through `Header.coded`.
    tables = [0] * len(arrays) if header.transform else header.first_pieces[:-1]
    facts = np.array([starts, tokens, tables, [header.piece_tokens] * len(arrays)])
    return _Summary(traits, starts, (facts[0] + facts[1]).tolist(), facts)
