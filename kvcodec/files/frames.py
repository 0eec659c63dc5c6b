"""A file's frame: all but the cache's numbers, and where those go (docs/formats/container.md)."""

import json
import math
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
import zstandard

from kvcodec.container import Container
from kvcodec.errors import KVCodecError, damaged
from kvcodec.files.contents import Contents
from kvcodec.files.regions import FLOAT_SIZES, Parts, Region
from kvcodec.layout import ArrayLayout
from kvcodec.runtime.arrays import Bytes, Integers
from kvcodec.runtime.inputs import MAX_INDEX_BYTES, require_small_index
from kvcodec.runtime.json_limits import parse_json

_RECORD = struct.Struct("<QQ")  # bytes that follow, then bytes of the file that are left out
_SHORTEST_HOLE = 32
_MAX_HOLES = 1 << 22
_MAX_PARTS = 16
_WINDOW_BYTES = 8 << 20
_CHUNK_BYTES = 1 << 20


def write(contents: Contents, file: BinaryIO) -> None:
    arrays = [contents.parts(array) for array in contents.layout().arrays]
    places = [[_to_json(part) for part in parts] for parts in arrays]
    text = json.dumps(places, separators=(",", ":")).encode()
    require_small_index("map of tensors", len(text))
    holes = _holes(contents.stacks or [part for parts in arrays for part in parts])
    with zstandard.ZstdCompressor(level=3).stream_writer(file, closefd=False) as stream:
        stream.write(struct.pack("<Q", len(text)) + text)
        at, size = 0, len(contents.data)
        for hole in np.vstack([holes, [size, size]]):
            first, end = hole.tolist()
            stream.write(_RECORD.pack(first - at, end - first))
            for start in range(at, first, _CHUNK_BYTES):
                stream.write(contents.kept(start, min(start + _CHUNK_BYTES, first)).data)
            at = end


def _to_json(part: Region) -> list[Any]:
    strides = [stride * (n > 1) for n, stride in zip(part.shape, part.strides, strict=True)]
    if not part.nbytes:
        return [0, 0, [0] * len(strides), part.dtype, False]
    return [part.offset, part.tokens, strides, part.dtype, part.big_endian]


def _holes(regions: list[Region]) -> Integers:
    """Sorted ranges of bytes that the regions fill. What they miss is merely stored twice."""
    found, room = [np.empty((0, 2), np.int64)], _MAX_HOLES
    for region in regions:
        axes = sorted((s, n) for s, n in zip(region.strides, region.shape, strict=True) if s)
        run, outer = region.item, []
        for stride, count in axes:
            if stride == run:
                run *= count
            elif count > 1:
                outer.append((stride, count))
        if region.nbytes and run >= _SHORTEST_HOLE and math.prod(n for _, n in outer) <= room:
            firsts = np.array([region.offset], np.int64)
            for stride, count in outer:
                firsts = np.add.outer(stride * np.arange(count), firsts).ravel()
            found.append(np.stack([firsts, firsts + run], 1))
            room -= len(firsts)
    ranges = np.concatenate(found)
    if not len(ranges):
        return ranges
    firsts, ends = ranges[ranges[:, 0].argsort()].T
    ends = np.maximum.accumulate(ends)
    breaks = firsts[1:] > ends[:-1]
    return np.stack([firsts[np.append(True, breaks)], ends[np.append(breaks, True)]], 1)


class Frame:
    """A stored frame, to be read once.

    Attributes:
        places: where each of the cache's arrays goes, by its name.
    """

    def __init__(self, stored: Container, size: int) -> None:
        decompressor = zstandard.ZstdDecompressor(max_window_size=_WINDOW_BYTES)
        self._stream, self._size = decompressor.stream_reader(stored.frame().data), size
        (length,) = struct.unpack("<Q", self._read(8))
        require_small_index("map of tensors", length, MAX_INDEX_BYTES)
        places, arrays = parse_json(self._read(length)), stored.header.layout.arrays
        if not isinstance(places, list) or len(places) != len(arrays):
            raise _unsound()
        self.places = {a.name: self._parts(a, p) for a, p in zip(arrays, places, strict=True)}
        self._cache_bytes = sum(part.nbytes for parts in self.places.values() for part in parts)

    def _parts(self, array: ArrayLayout, entries: Any) -> Parts:
        parts = []
        for entry in entries if isinstance(entries, list) and len(entries) <= _MAX_PARTS else ():
            match entry:
                case [offset, tokens, [*strides], str(dtype), bool(big_endian)] if (
                    len(strides) == len(array.shape)
                    and all(type(n) is int for n in (offset, tokens, *strides))
                    and dtype in FLOAT_SIZES
                ):
                    shape = (*array.shape[:-2], tokens, array.dim)
                    region = Region(offset, shape, tuple(strides), dtype, big_endian)
                    parts.append(region.within(self._size))
                case _:
                    raise _unsound()
        if not parts or sum(part.tokens for part in parts) != array.tokens:
            raise _unsound()
        return tuple(parts)

    def chunks(self) -> Iterator[tuple[int, bytes]]:
        """The bytes that were kept, with their offsets in the file."""
        at = left_out = 0
        for _ in range(_MAX_HOLES + 1):
            kept, hole = _RECORD.unpack(self._read(_RECORD.size))
            left_out += hole
            if at + kept + hole > self._size or left_out > self._cache_bytes:
                break
            for start in range(0, kept, _CHUNK_BYTES):
                yield at + start, self._read(min(kept - start, _CHUNK_BYTES))
            at += kept + hole
            if not hole and at == self._size:
                return
            if hole < _SHORTEST_HOLE:
                break
        raise _unsound()

    def restore(self, out: Bytes) -> None:
        for offset, chunk in self.chunks():
            out[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)

    def _read(self, size: int) -> bytes:
        try:
            if len(chunk := self._stream.read(size)) == size:
                return chunk
        except zstandard.ZstdError:
            pass
        raise _unsound()


def _unsound() -> KVCodecError:
    return damaged("what it keeps of the original file is inconsistent")
