"""llama.cpp's session and slot files, and ggml's types in them (docs/files.md)."""

import contextlib
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.files.contents import Contents, Layer
from kvcodec.files.regions import FLOAT_SIZES, Region
from kvcodec.rope.layers import MAX_LAYERS, one_if_alike
from kvcodec.runtime.arrays import Bytes, Integers

SESSION, SLOT = b"nsgg", b"qsgg"
_VERSIONS = {SESSION: range(9, 12), SLOT: range(2, 5)}
_CHECKPOINTS, _DRAFT = b"SCKP\1\0\0\0", b"SDFT\1\0\0\0"  # a slot's appendices, of version 1
_STATE_MAGIC = struct.pack("<I", 0xAF143CD8)  # starts a state that was made in memory
_MAX_CHECKPOINTS = 1024  # as in llama.cpp
_SEARCH_BYTES = 1 << 20
_FLOATS = {0: "float32", 1: "float16", 30: "bfloat16"}
_GGML_TYPES = 256  # with room for those to come
_MAX_SEQUENCES = 256
_MAX_CACHES = 4  # a model with sliding windows has two
_MAX_RUNS = 16  # of cells, that are put in the order of their positions
_MAX_UNEVEN_CELLS = 1 << 18  # that differ in their number of sequences, and so are read one by one


class _Mismatch(Exception):
    """The bytes are not what was tried."""


class _Stream(NamedTuple):
    positions: Integers
    keys: list[Region | None]  # None where quantised
    values: list[Region | None]
    transposed: bool
    hadamard: bool


class _Cursor:
    def __init__(self, data: Bytes, at: int) -> None:
        self.data, self.at = data, at

    def skip(self, size: int) -> int:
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
        (number,) = struct.unpack_from(code, self.data.data, self.skip(struct.calcsize(code)))
        if not low <= number <= high:
            raise _Mismatch
        return int(number)


def read(data: Bytes) -> Contents:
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
    if _layers(streams) > MAX_LAYERS:
        raise _too_many_layers()
    appended = _appended(data, cursor.at, MAX_LAYERS - _layers(streams)) if magic == SLOT else []
    return _contents(Contents(format, data, [], ""), streams, appended, len(data) - cursor.at)


def _layers(streams: list[_Stream]) -> int:
    return sum(len(stream.keys) for stream in streams)


def _too_many_layers() -> KVCodecError:
    return KVCodecError(f"its sequences have more than {MAX_LAYERS:,} layers together")


def _caches(cursor: _Cursor) -> list[_Stream]:
    """One cache, and any that follow it directly. The cursor ends after the last."""
    streams = _cache(cursor)
    for _ in range(_MAX_CACHES - 1):
        end = cursor.at
        try:
            streams += _cache(cursor)
        except _Mismatch:
            cursor.at = end
            break
    return streams


def _appended(data: Bytes, start: int, room: int) -> list[_Stream]:
    """The caches in the states that the server appends to a slot, as far as `room` layers go.

    llama.cpp restores a slot without these states if they are damaged, so none is an error here.
    What is not understood, such as a recurrent model's state, is kept exactly.
    """
    found: list[_Stream] = []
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
    """Where they lie. A recurrent state, whose length only its model knows, may come first."""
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
    """The end of the file, if there is none."""
    for at in range(start, len(data), _SEARCH_BYTES):
        text = data[at : at + _SEARCH_BYTES + len(_CHECKPOINTS)].tobytes()
        if found := [place for tag in (_CHECKPOINTS, _DRAFT) if (place := text.find(tag)) >= 0]:
            return at + min(found)
    return len(data)


def _contents(
    contents: Contents, streams: list[_Stream], appended: list[_Stream], unread: int
) -> Contents:
    starts, caveats = [], []
    for stream in streams + appended:
        order = np.argsort(stream.positions, kind="stable")
        cuts = [0, *(np.flatnonzero(np.diff(order) != 1)[:_MAX_RUNS] + 1).tolist(), len(order)]
        runs = [(int(order[first]), int(order[end - 1]) + 1) for first, end in pairwise(cuts)]
        if len(runs) > _MAX_RUNS or (np.diff(stream.positions[order]) != 1).any():
            runs = [(0, len(order))]
            caveats.append("its cells are not one run of positions")
        if stream.hadamard:
            caveats.append("its rows have been through a Hadamard transform")
        if None in stream.keys + stream.values:
            caveats.insert(0, "llama.cpp has quantised it already")
        for keys, values in zip(stream.keys, stream.values or [None] * MAX_LAYERS, strict=False):
            if keys:
                each = (x and tuple(x.rows(*run) for run in runs) for x in (keys, values))
                contents.layers.append(Layer(*each))  # type: ignore[arg-type]
                starts.append(max(int(stream.positions.min()), 0))
    if len(streams) > 1:
        caveats.append("it holds several sequences, or keeps sliding-window layers apart")
    if appended:
        caveats.append("it holds checkpoints, or a draft model's cache, as well")
    if unread:
        caveats.append(f"{unread:,} bytes of other state follow the keys and values")
    contents.caveat = caveats[0] if caveats else ""
    if not starts:
        return contents.without_cache(contents.caveat or "its cache is empty")
    start = one_if_alike(starts)
    contents.attributes, contents.merged_heads = contents.attributes._replace(start=start), True
    contents.reading = "keys as [tokens, heads * dim]"
    if (first := (streams + appended)[0]).values:
        across = first.transposed
        contents.reading += ", values as [heads * dim, tokens]" if across else ", values likewise"
    return contents


def _cache(cursor: _Cursor) -> list[_Stream]:
    streams: list[_Stream] = []
    for _ in range(cursor.number(1, _MAX_SEQUENCES)):
        if cells := cursor.number():
            streams.append(_stream(cursor, cells))
            if _layers(streams) > MAX_LAYERS:
                raise _too_many_layers()
    return streams


def _stream(cursor: _Cursor, cells: int) -> _Stream:
    """The file does not say how long a cell is, which depends on the model, so each is tried."""
    start = cursor.at
    for extra_words in (0, 2, 3):
        for has_hadamard in (False, True):
            cursor.at = start
            try:
                positions = _positions(cursor, cells, extra_words)
                return _arrays(cursor, positions, has_hadamard)
            except _Mismatch:
                continue
    raise _Mismatch


def _positions(cursor: _Cursor, cells: int, extra_words: int) -> Integers:
    """A cell is its position, its number of sequences, the model's extras and those sequences."""
    start = cursor.at
    cursor.skip(4)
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
    transposed, layers = bool(cursor.number(0, 1)), cursor.number(0, MAX_LAYERS)
    hadamard = has_hadamard and cursor.number(0, 1 << 16) + cursor.number(0, 1 << 16) > 0
    keys = [_array(cursor, len(positions), False) for _ in range(layers)]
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
    """Whether an array of the keys' type, with an even row or element size, starts here."""
    try:
        dtype, size = _FLOATS.get(cursor.number()), cursor.number(2)
    except _Mismatch:
        return cursor.at < len(cursor.data)
    return keys is not None and dtype == keys.dtype and not size % 2


def _array(cursor: _Cursor, cells: int, transposed: bool) -> Region | None:
    dtype = _FLOATS.get(cursor.number(0, _GGML_TYPES))
    item = FLOAT_SIZES[dtype] if dtype else 1
    if transposed:
        element = cursor.number(item, item if dtype else 256)
        row = element * cursor.number(1)
    else:
        row = cursor.number(16 * item, 1 << 32, "<Q")
    offset = cursor.skip(row * cells)
    if row % item:
        raise _Mismatch
    if not dtype:
        return None
    if transposed:
        return Region.dense(offset, (1, row // item, cells), dtype).transposed([0, 2, 1])
    return Region.dense(offset, (1, cells, row // item), dtype)
