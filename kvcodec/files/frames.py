"""Writes and reads a file's frame, which is all of it but the cache's numbers.

A frame is compressed with Zstandard. It has a JSON map of where the arrays lie, and then the file's
other bytes, between the *holes* that the arrays leave. docs/formats/container.md has the format.
"""

import contextlib
import json
import math
import struct
from collections.abc import Iterator
from itertools import chain
from typing import BinaryIO

import numpy as np
import zstandard

from kvcodec.container import Container
from kvcodec.errors import KVCodecError, damaged
from kvcodec.files.contents import Contents
from kvcodec.files.regions import FLOAT_TYPES, Parts, Region
from kvcodec.layout import ArrayLayout, ExactLayout
from kvcodec.runtime.arrays import Integers
from kvcodec.runtime.inputs import require_small_index
from kvcodec.runtime.json_limits import parse_json
from kvcodec.runtime.mappings import slices

_RECORD = struct.Struct("<QQ")  # bytes that follow, then bytes of the file that are left out
# These limits are part of the format. They bound the work that a forged frame can ask for.
_MIN_HOLE_BYTES = 32
_MAX_HOLES = 1 << 22
_MAX_PARTS = 16  # of one array
_MAX_HISTORY_BYTES = 8 << 20  # how far back Zstandard may refer


def write(contents: Contents, file: BinaryIO) -> None:
    """Writes the frame of the file in which these contents were found."""
    arrays = [contents.parts(array) for array in contents.layout().arrays]
    places: list[object] = [[_to_json(part) for part in parts] for parts in arrays]
    places += [[r.offset, r.used_strides(), r.big_endian] for r in contents.exact.values()]
    text = json.dumps(places, separators=(",", ":")).encode()
    require_small_index("map of tensors", len(text))
    holes = _holes([*(contents.stacks or chain.from_iterable(arrays)), *contents.exact.values()])
    with zstandard.ZstdCompressor(level=3).stream_writer(file, closefd=False) as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        at, size = 0, len(contents.data)
        for hole in np.vstack([holes, [size, size]]):  # An empty hole ends the frame.
            first, end = hole.tolist()
            stream.write(_RECORD.pack(first - at, end - first))
            for start, stop in slices(at, first):
                stream.write(contents.kept(start, stop).data)
            at = end


def _to_json(part: Region) -> list[object]:
    if not part.nbytes:
        return [0, 0, [0] * len(part.shape), part.dtype, False]
    return [part.offset, part.tokens, part.used_strides(), part.dtype, part.big_endian]


def _holes(regions: list[Region]) -> Integers:
    """Returns `[holes, 2]`: sorted ranges of bytes that the regions fill.

    Runs that are too short or too many are left in the frame, and so are merely stored twice.
    """
    found, room = [np.empty((0, 2), np.int64)], _MAX_HOLES
    for region in regions:
        run, outer = region.runs()
        count = math.prod(region.shape[axis] for axis in outer)
        if region.nbytes and run >= _MIN_HOLE_BYTES and count <= room:
            firsts = region.run_offsets(outer)
            found.append(np.stack([firsts, firsts + run], 1))
            room -= len(firsts)
    ranges = np.concatenate(found)
    if not len(ranges):
        return ranges
    # Ranges that touch or overlap become one.
    firsts, ends = ranges[ranges[:, 0].argsort()].T
    ends = np.maximum.accumulate(ends)
    breaks = firsts[1:] > ends[:-1]
    return np.stack([firsts[np.append(True, breaks)], ends[np.append(breaks, True)]], 1)


class Frame:
    """The frame of a .kvc that was made from a file of `size` bytes. It can be read once.

    Attributes:
        places: where each of the cache's arrays goes, by its name.
        exact_places: where each state and each array of exact rows goes.
    """

    def __init__(self, stored: Container, size: int) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_MAX_HISTORY_BYTES)
        self._stream, self._size = decompressor.stream_reader(stored.frame().data), size
        (length,) = struct.unpack("<Q", self._read(8))
        require_small_index("map of tensors", length)
        places, arrays = parse_json(self._read(length)), stored.header.layout.arrays
        exact = stored.header.exact
        if not isinstance(places, list) or len(places) != len(arrays) + len(exact):
            raise _unsound()
        self.places = {a.name: self._parts(a, p) for a, p in zip(arrays, places, strict=False)}
        others = zip(exact, places[len(arrays) :], strict=True)
        self.exact_places = {array: self._exact_place(array, entry) for array, entry in others}
        self._cache_bytes = sum(part.nbytes for parts in self.places.values() for part in parts)
        self._cache_bytes += sum(array.nbytes for array in exact)

    def _exact_place(self, array: ExactLayout, entry: object) -> Region:
        match entry:
            case [int(offset), list(strides), bool(big_endian)] if len(strides) == len(array.shape):
                if all(type(n) is int for n in (offset, *strides)):
                    region = Region(offset, array.shape, tuple(strides), array.dtype, big_endian)
                    return region.within(self._size)
        raise _unsound()

    def _parts(self, array: ArrayLayout, entries: object) -> Parts:
        if not isinstance(entries, list) or not 1 <= len(entries) <= _MAX_PARTS:
            raise _unsound()
        parts = []
        for entry in entries:
            match entry:
                case [offset, tokens, [*strides], str(dtype), bool(big_endian)] if (
                    len(strides) == len(array.shape)
                    and all(type(n) is int for n in (offset, tokens, *strides))
                    and dtype in FLOAT_TYPES
                ):
                    shape = (*array.shape[:-2], tokens, array.dim)
                    region = Region(offset, shape, tuple(strides), dtype, big_endian)
                    parts.append(region.within(self._size))
                case _:
                    raise _unsound()
        if sum(part.tokens for part in parts) != array.tokens:
            raise _unsound()
        return tuple(parts)

    def kept_bytes(self) -> Iterator[tuple[int, bytes]]:
        """Yields the bytes that were kept, a few at a time, with their offsets in the file."""
        at = left_out = 0
        for _ in range(_MAX_HOLES + 1):
            kept, hole = _RECORD.unpack(self._read(_RECORD.size))
            left_out += hole
            if at + kept + hole > self._size or left_out > self._cache_bytes:
                break
            for start, stop in slices(at, at + kept):
                yield start, self._read(stop - start)
            at += kept + hole
            if not hole and at == self._size:
                return
            if hole < _MIN_HOLE_BYTES:
                break
        raise _unsound()

    def _read(self, size: int) -> bytes:
        with contextlib.suppress(zstandard.ZstdError):
            if len(data := self._stream.read(size)) == size:
                return data
        raise _unsound()


def _unsound() -> KVCodecError:
    return damaged("what it keeps of the original file is inconsistent")
