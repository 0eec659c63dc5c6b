"""The .kvc bytes: prefix, header, index and checksummed pieces (docs/container.md)."""

import json
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np
from xxhash import xxh3_64_intdigest as checksum

from kvcodec.arrays import Bytes, Integers, as_bytes
from kvcodec.errors import KVCodecError, brief, damaged, positive_number, whole_number
from kvcodec.layout import MAX_CHANNELS, MAX_TOKENS, Layout, parse_json
from kvcodec.threads import in_order, split

MAGIC = b"\x89KVC"
VERSION = 1
MAX_HEADER_BYTES = 16 << 20
ALIGNMENT = 16  # of the first piece
_PREFIX = struct.Struct("<4sIQQQ")  # magic, version, checksum, header bytes, pieces
_CHECKED_FROM = 16
_ENTRY_BYTES = 16  # size, checksum
_CACHED_HEADER_BYTES = 1 << 14


@dataclass(frozen=True, eq=False)
class Header:
    """Each array has a piece with its tables, then one for every `piece_tokens` tokens."""

    codec: str
    setting: dict[str, Any]
    piece_tokens: int
    layout: Layout

    def __post_init__(self) -> None:
        # Not a limit of KVCache, whose first axis may be a whole pool of pages.
        widest = max(array.heads * array.dim for array in self.layout.arrays)
        whole_number("batch * heads * dim", widest, 1, MAX_CHANNELS)

    @cached_property
    def first_pieces(self) -> list[int]:
        """Each array's first piece, and lastly the number of pieces."""
        firsts = [0]
        for array in self.layout.arrays:
            firsts.append(firsts[-1] + 1 + -(-array.tokens // self.piece_tokens))
        return firsts

    @cached_property
    def text(self) -> bytes:
        entries = {"codec": self.codec, "setting": self.setting, "piece_tokens": self.piece_tokens}
        text = json.dumps(entries | {"cache": self.layout.to_json()}, separators=(",", ":"))
        if len(text) > MAX_HEADER_BYTES:
            raise KVCodecError(
                f"the header is over {MAX_HEADER_BYTES >> 20} MiB; trim the metadata"
            )
        return text.encode() + b" " * (-len(text) % ALIGNMENT)

    @property
    def front_bytes(self) -> int:
        """The size of all that precedes the pieces."""
        return _PREFIX.size + len(self.text) + _ENTRY_BYTES * self.first_pieces[-1]

    def front(self, sizes: Sequence[int], checksums: Sequence[int]) -> bytes:
        index = np.array([sizes, checksums], "<u8").T.tobytes()
        counts = (len(self.text), len(sizes))
        checked = struct.pack("<QQ", *counts) + self.text + index
        return _PREFIX.pack(MAGIC, VERSION, checksum(checked), *counts) + self.text + index


def _parse_header(text: bytes) -> Header:
    match parse_json(text):
        case {
            "codec": str(codec),
            "setting": dict(setting),
            "piece_tokens": piece_tokens,
            "cache": cache,
            **rest,
        } if not rest and len(setting) == 1:
            for name, value in setting.items():
                positive_number(f"the setting {brief(name)}", value)
            piece_tokens = whole_number("piece_tokens", piece_tokens, 1, MAX_TOKENS)
            return Header(codec, setting, piece_tokens, Layout.from_json(cache))
    raise KVCodecError("its fields are not those of this version; a newer kvcodec may know them")


_parse_small_header = lru_cache(maxsize=512)(_parse_header)


class Writable(Protocol):
    def write(self, data: Any, /) -> int: ...
    def seek(self, offset: int, /) -> int: ...


def write(out: Writable, header: Header, pieces: Iterable[Any]) -> int:
    """Writes the pieces as they come, then what precedes them. Returns the size."""
    out.seek(header.front_bytes)
    sizes, checksums = [], []
    for piece in pieces:
        out.write(piece)
        sizes.append(len(piece))
        checksums.append(checksum(piece))
    out.seek(0)
    out.write(header.front(sizes, checksums))
    return header.front_bytes + sum(sizes)


class Container:
    """A .kvc whose header and index have been checked. Pieces are read only when asked for."""

    def __init__(self, data: Any) -> None:
        self.data = view = as_bytes(data)
        if not MAGIC.startswith(view[:4].tobytes()):
            raise KVCodecError("this is not .kvc data: it does not start with the .kvc magic bytes")
        if len(view) < _PREFIX.size:
            raise damaged(f"it is cut short, at {len(view)} bytes")
        _, version, expected, header_bytes, count = _PREFIX.unpack_from(view.data)
        if version != VERSION:
            raise KVCodecError(
                f"this .kvc is of version {version}, and only version {VERSION} is known; "
                "it is damaged, or needs a newer kvcodec"
            )
        index_at = _PREFIX.size + header_bytes
        front_bytes = index_at + _ENTRY_BYTES * count
        if header_bytes > MAX_HEADER_BYTES or header_bytes % ALIGNMENT or front_bytes > len(view):
            raise damaged("its header is cut short, or has an impossible size")
        if checksum(view[_CHECKED_FROM:front_bytes].data) != expected:
            raise damaged("its header fails its checksum")
        parse = _parse_small_header if header_bytes <= _CACHED_HEADER_BYTES else _parse_header
        try:
            self.header = parse(view[_PREFIX.size : index_at].tobytes())
        except KVCodecError as error:
            raise KVCodecError(f"the .kvc header is not valid: {error}") from None
        if count != self.header.first_pieces[-1]:
            raise damaged("its index does not fit its shapes")

        index = view[index_at:front_bytes].view("<u8")
        self._checksums = index[1::2].copy()
        self.bounds: Integers = np.empty(count + 1, np.int64)  # piece i is between i and i + 1
        self.bounds[0] = front_bytes
        self.bounds[1:] = np.minimum(index[::2], len(view))
        self.bounds.cumsum(out=self.bounds)
        if self.bounds.max() > len(
            view
        ):  # sizes are at most that, so a sum passes it before it wraps
            raise damaged(f"it is cut short, at {len(view):,} bytes")
        if self.bounds[-1] < len(view):
            raise damaged(f"{len(view) - self.bounds[-1]:,} bytes follow its end")

    def pieces(self, first: int, end: int) -> Bytes:
        """Pieces `[first, end)`, which lie side by side."""
        return self.data[self.bounds[first] : self.bounds[end]]

    def verify(self, pieces: Sequence[int], threads: int) -> None:
        def check(job: tuple[int, int]) -> None:
            for piece in pieces[job[0] : job[1]]:
                if checksum(self.pieces(piece, piece + 1).data) != self._checksums[piece]:
                    owner = np.searchsorted(self.header.first_pieces, piece, "right") - 1
                    name = self.header.layout.arrays[owner].name
                    raise damaged(f"a piece of {name} fails its checksum")

        work = len(self.data) * len(pieces) // len(self._checksums) >> 8
        list(in_order(check, split(0, len(pieces), work, threads), threads))


class BufferWriter:
    """`Writable` over a buffer of fixed size."""

    def __init__(self, buffer: Bytes) -> None:
        self._buffer, self._at = buffer, 0

    def seek(self, offset: int) -> int:
        self._at = offset
        return offset

    def write(self, data: Any) -> int:
        end = self._at + len(data)
        check_room(len(self._buffer), end)
        self._buffer[self._at : end] = np.frombuffer(data, np.uint8)
        self._at = end
        return len(data)


def check_room(room: int, needed: int) -> None:
    if needed > room:
        raise KVCodecError(f"the output buffer's {room:,} bytes are too few; see kvcodec.max_size")
