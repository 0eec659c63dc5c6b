"""llama.cpp's session and slot files, whose layout is in docs/files.md.

The words here are llama.cpp's own: a *slot* is one of its server's conversations, a *cell* holds
one token, and a *stream* is the cells of one or more sequences with their keys and values.
"""

import contextlib
import struct
from collections.abc import Iterator
from itertools import pairwise, product, zip_longest
from typing import NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.files.contents import Contents, Hints, Layer
from kvcodec.files.regions import Region
from kvcodec.rope.layers import MAX_LAYERS
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes, Integers
from kvcodec.runtime.mappings import slices

SESSION, SLOT = b"nsgg", b"qsgg"  # the magics
_VERSIONS = {SESSION: range(9, 12), SLOT: range(2, 5)}
_CHECKPOINTS, _DRAFT = b"SCKP\1\0\0\0", b"SDFT\1\0\0\0"  # a slot's appendices, of version 1
_STATE_MAGIC = struct.pack("<I", 0xAF143CD8)  # starts a state that was made in memory
_MAX_CHECKPOINTS = 1024  # as in llama.cpp
_FLOATS = {0: "float32", 1: "float16", 30: "bfloat16"}  # by ggml's numbers for types
_GGML_TYPES = 256  # with room for those to come
_MAX_SEQUENCES = 256  # as in llama.cpp
_MAX_CACHES = 4  # A model with sliding windows has two.
_MAX_RUNS = 16  # This many runs of cells are put in the order of their positions.
_MAX_UNEVEN_CELLS = 1 << 18  # Cells of different sizes are read one by one, which is slow.


class _Mismatch(Exception):
    """The bytes do not fit the layout that was tried. The bounds on numbers serve to tell so."""


class _Stream(NamedTuple):
    """A stream's cells, and each layer's arrays as one wide head."""

    positions: Integers
    keys: list[Region | None]  # None where quantised
    values: list[Region | None]
    transposed: bool  # whether the values are `[heads * dim, tokens]`
    hadamard: bool  # whether the rows have been through a Hadamard transform


_Streams = list[_Stream]


class _Cursor:
    """Reads bytes in order, and raises `_Mismatch` at their end."""

    def __init__(self, data: Bytes, at: int) -> None:
        self.data, self.at = data, at

    def skip(self, size: int) -> int:
        """Skips `size` bytes, and returns where they start."""
        if self.at + size > len(self.data):
            raise _Mismatch
        self.at += size
        return self.at - size

    def accept(self, tag: bytes) -> bool:
        """Skips these bytes, if they come next."""
        if is_next := self.data[self.at : self.at + len(tag)].tobytes() == tag:
            self.at += len(tag)
        return is_next

    def number(self, low: int = 0, high: int = 2**64, code: str = "<I") -> int:
        """Reads a number of struct's type `code`, which must be from `low` to `high`."""
        (number,) = struct.unpack_from(code, self.data.data, self.skip(struct.calcsize(code)))
        if not low <= number <= high:
            raise _Mismatch
        return int(number)


def read(data: Bytes, hints: Hints) -> Contents:
    if hints != Hints():
        raise KVCodecError("llama.cpp fixes the layout, so --keys, --values and --axes are void")
    magic, cursor = data[:4].tobytes(), _Cursor(data, 4)
    format = "llama.cpp session" if magic == SESSION else "llama.cpp slot"
    try:
        if (version := cursor.number()) not in (known := _VERSIONS[magic]):
            raise KVCodecError(
                f"it is a {format} of version {version}; versions {known[0]} to {known[-1]} are "
                "known, so it needs another kvcodec, or llama.cpp"
            )
        cursor.skip(4 * cursor.number())  # the prompt
        if magic == SESSION:
            cursor.skip(cursor.number(1, 256))  # the architecture's name
        streams = _caches(cursor)
    except _Mismatch:
        raise KVCodecError(
            f"this {format} is cut short or damaged, or its model keeps no keys and values"
        ) from None
    room = MAX_LAYERS - _count_layers(streams)
    appended = _appended(data, cursor.at, room) if magic == SLOT else []
    return _fill(Contents(format, data), streams, appended, end=cursor.at)


def _count_layers(streams: _Streams) -> int:
    """Counts the layers of all streams, and refuses too many."""
    if (layers := _layers(streams)) > MAX_LAYERS:
        raise KVCodecError(f"its sequences have more than {MAX_LAYERS:,} layers together")
    return layers


def _layers(streams: _Streams) -> int:
    return sum(len(stream.keys) for stream in streams)


def _caches(cursor: _Cursor) -> _Streams:
    """Reads one cache, and any that follow it directly. The cursor ends after the last."""
    streams = _cache(cursor)
    for _ in range(_MAX_CACHES - 1):
        end = cursor.at
        try:
            streams += _cache(cursor)
        except _Mismatch:
            cursor.at = end
            break
    return streams


def _appended(data: Bytes, start: int, room: int) -> _Streams:
    """Reads the caches in the states that the server appends to a slot, up to `room` layers.

    llama.cpp restores a slot without these states if they are damaged, so none is an error here.
    What is not understood, such as a recurrent model's state, is kept exactly.
    """
    found: _Streams = []
    for first, end in _appended_states(data, start):
        cursor = _Cursor(data[:end], first)
        try:
            if cursor.accept(_STATE_MAGIC):
                cursor.skip(4)  # the sequence's id
            streams = _caches(cursor)
        except (_Mismatch, KVCodecError):
            continue
        if (room := room - _layers(streams)) < 0:
            break
        found += streams
    return found


def _appended_states(data: Bytes, start: int) -> Iterator[tuple[int, int]]:
    """Yields where each state lies. A recurrent state of unknown length may come before them."""
    cursor = _Cursor(data, _next_appendix(data, start))

    def states(count: int) -> Iterator[tuple[int, int]]:
        for _ in range(count):
            yield cursor.skip(cursor.number(code="<Q")), cursor.at

    with contextlib.suppress(_Mismatch):
        if cursor.accept(_CHECKPOINTS):
            for _ in range(cursor.number(0, _MAX_CHECKPOINTS)):
                cursor.skip(16)  # its number of tokens, and its first and last position
                yield from states(3)  # the model's, the draft model's and the speculator's
        if cursor.accept(_DRAFT):
            yield from states(2)  # the draft model's and the speculator's


def _next_appendix(data: Bytes, start: int) -> int:
    """Finds the next appendix's tag, or else the end of the file."""
    for at, stop in slices(start, len(data)):
        text = data[at : stop + len(_CHECKPOINTS)].tobytes()
        if found := [place for tag in (_CHECKPOINTS, _DRAFT) if (place := text.find(tag)) >= 0]:
            return at + min(found)
    return len(data)


def _fill(contents: Contents, streams: _Streams, appended: _Streams, end: int) -> Contents:
    """Adds the layers, with their cells in the order of their positions. `streams` end at `end`."""
    starts, caveats = [], []
    for stream in streams + appended:
        order = np.argsort(stream.positions, kind="stable")
        cuts = [0, *(np.flatnonzero(np.diff(order) != 1)[:_MAX_RUNS] + 1).tolist(), len(order)]
        runs = [(int(order[first]), int(order[stop - 1]) + 1) for first, stop in pairwise(cuts)]
        if len(runs) > _MAX_RUNS or (np.diff(stream.positions[order]) != 1).any():
            runs = [(0, len(order))]
            caveats.append("its cells are not one run of positions")
        if stream.hadamard:
            caveats.append("its rows have been through a Hadamard transform")
        if None in stream.keys + stream.values:
            caveats.insert(0, "llama.cpp has quantised it already")
        for keys, values in zip_longest(stream.keys, stream.values):
            if keys:
                contents.layers.append(Layer.of(keys, values).rows(runs))
                starts.append(max(int(stream.positions.min()), 0))
    if len(streams) > 1:
        caveats.append("it holds several sequences, or keeps sliding-window layers apart")
    if appended:
        caveats.append("it holds checkpoints, or a draft model's cache, as well")
    if unread := len(contents.data) - end:
        caveats.append(f"{unread:,} bytes of other state follow the keys and values")
    contents.caveat = caveats[0] if caveats else ""
    if not starts:
        return contents.without_cache(contents.caveat or "its cache is empty")
    contents.set_starts(starts)
    contents.reading, contents.merged_heads = "keys as [tokens, heads * dim]", True
    if (first := (streams + appended)[0]).values:
        how = "as [heads * dim, tokens]" if first.transposed else "likewise"
        contents.reading += f", values {how}"
    return contents


def _cache(cursor: _Cursor) -> _Streams:
    """Reads one cache, and returns those of its streams that have cells."""
    streams: _Streams = []
    for _ in range(cursor.number(1, _MAX_SEQUENCES)):
        if cells := cursor.number():
            streams.append(_stream(cursor, cells))
            _count_layers(streams)
    return streams


def _stream(cursor: _Cursor, cells: int) -> _Stream:
    """Reads a stream by trying each layout, since the file does not say which it has.

    Some models add two or three words to each cell, and newer versions have two Hadamard sizes.
    """
    start = cursor.at
    for extra_words, has_hadamard in product((0, 2, 3), (False, True)):
        cursor.at = start
        with contextlib.suppress(_Mismatch):
            return _arrays(cursor, _positions(cursor, cells, extra_words), has_hadamard)
    raise _Mismatch


def _positions(cursor: _Cursor, cells: int, extra_words: int) -> Integers:
    """Reads the cells, and returns their positions.

    A cell has a word for its position, one for its number of sequences, the model's extra words,
    and one for each sequence. Cells that are all as long as the first are read as one table.
    """
    start = cursor.skip(4)
    words = 2 + extra_words + cursor.number(0, _MAX_SEQUENCES)
    cursor.at = start
    table = cursor.data[start : start + 4 * words * cells]
    if len(table) == 4 * words * cells:
        positions, counts = table.view("<i4").reshape(cells, words).T[:2]
        if counts.min() == counts.max():
            cursor.skip(len(table))
            return positions.astype(np.int64)
    if cells > _MAX_UNEVEN_CELLS:
        raise _Mismatch
    each = []
    for _ in range(cells):
        each.append(cursor.number(code="<i"))
        cursor.skip(4 * (extra_words + cursor.number(1, _MAX_SEQUENCES)))
    return np.array(each, np.int64)


def _arrays(cursor: _Cursor, positions: Integers, has_hadamard: bool) -> _Stream:
    """Reads what follows the cells: every layer's keys, and then every layer's values."""
    transposed, layers = bool(cursor.number(0, 1)), cursor.number(0, MAX_LAYERS)
    hadamard = has_hadamard and cursor.number(0, 1 << 16) + cursor.number(0, 1 << 16) > 0
    keys = [_array(cursor, len(positions), transposed=False) for _ in range(layers)]
    values: list[Region | None] = []
    end_of_keys = cursor.at
    try:
        while len(values) < layers:
            values.append(_array(cursor, len(positions), transposed))
    except _Mismatch:
        # A latent cache has no values. Otherwise the file ends among them.
        if values or _starts_like(_Cursor(cursor.data, end_of_keys), keys[0]):
            raise
        cursor.at = end_of_keys
    return _Stream(positions, keys, values, transposed, hadamard)


def _starts_like(cursor: _Cursor, keys: Region | None) -> bool:
    """Tells whether an array of the keys' type, with an even row or element size, starts here."""
    try:
        dtype, size = _FLOATS.get(cursor.number()), cursor.number(2)
    except _Mismatch:
        return cursor.at < len(cursor.data)
    return keys is not None and dtype == keys.dtype and not size % 2


def _array(cursor: _Cursor, cells: int, transposed: bool) -> Region | None:
    """Reads an array's type and size, and skips its rows. It returns None if it is quantised."""
    dtype = _FLOATS.get(cursor.number(0, _GGML_TYPES))
    item = ITEM_SIZES[dtype] if dtype else 1
    if transposed:
        element = cursor.number(item, item if dtype else 256)
        row = element * cursor.number(1)
    else:
        # No model has fewer than 16 channels.
        row = cursor.number(16 * item, 1 << 32, "<Q")
    offset = cursor.skip(row * cells)
    if row % item:
        raise _Mismatch
    if not dtype:
        return None
    if transposed:
        return Region.dense(offset, (1, row // item, cells), dtype).transposed([0, 2, 1])
    return Region.dense(offset, (1, cells, row // item), dtype)
