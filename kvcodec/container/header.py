"""The front of a .kvc, and the pieces that its header implies (docs/formats/container.md)."""

import json
import struct
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import xxhash

from kvcodec.container.origin import Origin
from kvcodec.container.spans import Spans
from kvcodec.container.transforms import (
    MIXED_TOKENS,
    MixRecord,
    TransformRecord,
    record_from_json,
)
from kvcodec.errors import KVCodecError, UnknownFormatError, brief, positive_number, whole_number
from kvcodec.layout import (
    EXACT_ROWS,
    MAX_CHANNELS,
    MAX_TOKENS,
    ArrayLayout,
    Attributes,
    ExactLayout,
    Layout,
)
from kvcodec.rope.layers import MAX_LAYERS
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.json_limits import parse_json

checksum = xxhash.xxh3_64_intdigest

MAGIC = b"\x89KVC"
VERSION = 2  # which only adds to version 1, so one reader serves both
MAX_HEADER_BYTES = 16 << 20
ALIGNMENT = 16  # of the first piece
PREFIX = struct.Struct("<4sIQQQ")  # magic, version, checksum, header bytes, pieces
CHECKED_FROM = 16  # the prefix's checksum covers the front from this byte on
INDEX_ENTRY_BYTES = 16  # a piece's size and checksum
EMPTY_TABLE = bytes(16)  # the table piece of an array that has nothing to be decoded with it
SMALL_ROWS = "small_rows"  # the name of the side pieces that hold those
EXACT = "exact_arrays"  # the name of the side pieces that hold the states and the exact rows
_EXACT_PIECE_TOKENS = 1024
_MAX_VALUES_PER_BYTE = 11_400  # in TKV1, which packs them more densely than TKV2 can
_KEPT_SELECTIONS = 8  # a server asks for the same few ranges again and again


@dataclass(frozen=True, eq=False)
class Header:
    """Describes a cache and how it was coded, and owns all that is derived from that.

    The coder's pieces come first: for each coded array, one with its tables, and then one for every
    `piece_tokens` tokens. Named *side pieces* follow, which hold what the coder's streams cannot.
    """

    codec: str
    setting: dict[str, float]
    piece_tokens: int
    layout: Layout
    transform: TransformRecord | None = None
    origin: Origin | None = None
    small_rows: bool = False
    exact: tuple[ExactLayout, ...] = ()

    def __post_init__(self) -> None:
        # This is no limit of KVCache, whose first axis may be a whole pool of pages.
        widest = max(array.heads * array.dim for array in self.layout.arrays)
        whole_number("batch * heads * dim", widest, 1, MAX_CHANNELS)
        if len({(array.kind, array.name) for array in self.exact}) < len(self.exact):
            raise KVCodecError("two states, or two arrays of exact rows, have the same name")
        for array in self.exact:
            if array.kind == EXACT_ROWS:
                array.tokens_per_row(self.layout.tokens)

    @cached_property
    def exact_header(self) -> "Header | None":
        """Describes the states and exact rows as the coder sees them: as a cache of their own."""
        if not self.exact:
            return None
        forms = tuple(array.coded_form for array in self.exact)
        layout = Layout(forms, None, Attributes.from_json({}, len(forms)))
        return Header("tkv2", {"lossless": True}, _EXACT_PIECE_TOKENS, layout)

    @cached_property
    def row_traits(self) -> list[ExactLayout]:
        """What the chunks of one cache must have in common in their exact rows."""
        return [array.row_traits for array in self.exact if array.kind == EXACT_ROWS]

    @property
    def raw_bytes(self) -> int:
        """The size of the cache, uncompressed."""
        return self.layout.nbytes + sum(array.nbytes for array in self.exact)

    @property
    def coded(self) -> "Header":
        """The header as the coder sees it, with the arrays that a transform hands to it."""
        return self._transformed or self

    @cached_property
    def _transformed(self) -> "Header | None":
        layout = self.transform.coded_layout(self.layout) if self.transform else None
        return Header(self.codec, {}, self.piece_tokens, layout) if layout else None

    @property
    def _coded_arrays(self) -> Sequence[ArrayLayout]:
        """There are none if a transform keeps everything in pieces of its own."""
        return () if self.transform and not self._transformed else self.coded.layout.arrays

    @property
    def couples_arrays(self) -> bool:
        """Whether an array's rows depend on more than its own pieces."""
        return self.transform is not None and self.transform.couples_arrays

    @cached_property
    def first_pieces(self) -> list[int]:
        """The number of each coded array's first piece, and lastly the count of all theirs."""
        arrays = self._coded_arrays
        return [0, *accumulate(1 + ceil_div(array.tokens, self.piece_tokens) for array in arrays)]

    @cached_property
    def side_pieces(self) -> dict[str, range]:
        """The numbers of the side pieces of each name."""
        tokens = max(array.tokens for array in self.layout.arrays) if self.small_rows else 0
        counts = {SMALL_ROWS: ceil_div(tokens, self.piece_tokens)}
        if self.transform:
            counts |= self.transform.side_pieces(self.layout)
        if self.exact_header:
            counts[EXACT] = self.exact_header.piece_count
        bounds = list(accumulate(counts.values(), initial=self.first_pieces[-1]))
        return dict(zip(counts, map(range, bounds, bounds[1:]), strict=True))

    @cached_property
    def piece_count(self) -> int:
        return self.first_pieces[-1] + sum(map(len, self.side_pieces.values()))

    def piece_name(self, piece: int) -> str:
        """Says what a piece belongs to, for a message."""
        if piece < self.first_pieces[-1]:
            return self.layout.arrays[bisect_right(self.first_pieces, piece) - 1].name
        name = next(name for name, numbers in self.side_pieces.items() if piece in numbers)
        return f"its {name.replace('_', ' ')}"

    @cached_property
    def min_piece_bytes(self) -> int:
        """No codec needs less for all pieces: a byte a channel, or more for very many tokens."""
        own = self.transform.min_side_bytes(self.layout) if self.transform else 0
        own += self.exact_header.min_piece_bytes if self.exact_header else 0
        return own + sum(
            max(array.heads * array.dim, array.size // _MAX_VALUES_PER_BYTE)
            for array in self._coded_arrays
            if array.tokens
        )

    @cached_property
    def spans(self) -> Spans:
        return Spans.whole(self.layout.arrays, self.piece_tokens)

    @cached_property
    def derived_for(self) -> Callable[[Hashable], dict[Hashable, Any]]:
        """Gives the room in which a `Selection` that starts in this chunk keeps its tables."""
        return lru_cache(_KEPT_SELECTIONS)(lambda selection: {})

    @cached_property
    def text(self) -> bytes:
        entries: dict[str, object] = {
            "codec": self.codec,
            "setting": self.setting,
            "piece_tokens": self.piece_tokens,
        }
        if self.transform:
            entries["transform"] = self.transform.to_json()
        if self.small_rows:
            entries["small_rows"] = True
        if self.exact:
            entries["exact"] = [array.to_json() for array in self.exact]
        if self.origin:
            entries["origin"] = self.origin.to_json()
        text = json.dumps(entries | {"cache": self.layout.to_json()}, separators=(",", ":"))
        if len(text) > MAX_HEADER_BYTES:
            raise KVCodecError(
                f"the header is over {MAX_HEADER_BYTES >> 20} MiB; trim the metadata"
            )
        return text.encode() + b" " * (-len(text) % ALIGNMENT)

    @property
    def front_bytes(self) -> int:
        return PREFIX.size + len(self.text) + INDEX_ENTRY_BYTES * self.piece_count

    def front(self, sizes: Sequence[int], checksums: Sequence[int]) -> bytes:
        """Returns all that precedes the pieces: the prefix, this header, and the index."""
        index = np.array([sizes, checksums], "<u8").T.tobytes()
        counts = (len(self.text), len(sizes))
        checked = struct.pack("<QQ", *counts) + self.text + index
        return PREFIX.pack(MAGIC, VERSION, checksum(checked), *counts)[:CHECKED_FROM] + checked


# Chunks at the same position of different prompts have the same header, so they share one object
# and its tables. This keeps none alive: a header goes with the last plan or store that holds it.
_in_use: WeakValueDictionary[bytes, Header] = WeakValueDictionary()
# Bare bytes have no such owner, and parsing a header and deriving its tables takes longer than a
# GPU needs for a chunk. So the latest headers are held here if they are small: some 40 kB each.
_latest: deque[Header] = deque(maxlen=64)
_MAX_HELD_FRONT_BYTES = 1 << 14


def shared(header: Header) -> Header:
    """Returns the header in use that equals a new one, so that its text need never be parsed."""
    return _in_use.setdefault(header.text, header)


def parse_header(text: bytes) -> Header:
    """`text` has passed its checksum, so JSON that is refused is taken for a later kvcodec's.

    A later one may have new fields, types or limits at any depth.
    """
    if header := _in_use.get(text):
        return header
    entries = parse_json(text)
    try:
        header = _in_use.setdefault(text, _header_from(entries))
    except KVCodecError as error:
        raise UnknownFormatError(*error.args) from None
    # The tables for a transform's own piece take a quarter of those for one of a coder's.
    pieces = header.first_pieces[-1] + (header.piece_count - header.first_pieces[-1]) // 4
    if len(text) + INDEX_ENTRY_BYTES * pieces <= _MAX_HELD_FRONT_BYTES:
        _latest.append(header)
    return header


def _header_from(entries: object) -> Header:
    match entries:
        case {
            "codec": str(codec),
            "setting": dict(setting),
            "piece_tokens": piece_tokens,
            "cache": cache,
            **rest,
        } if rest.keys() <= {"transform", "origin", "small_rows", "exact"} and len(setting) == 1:
            for name, value in setting.items():
                if (name, value) != ("lossless", True):
                    positive_number(f"the setting {brief(name)}", value)
            piece_tokens = whole_number("piece_tokens", piece_tokens, 1, MAX_TOKENS)
            layout = Layout.from_json(cache)
            transform = record_from_json(rest["transform"], layout) if "transform" in rest else None
            exact = _exact_from(rest["exact"]) if "exact" in rest else ()
            raw_bytes = layout.nbytes + sum(array.nbytes for array in exact)
            origin = Origin.from_json(rest["origin"], raw_bytes) if "origin" in rest else None
            if transform and codec != "tkv2":
                raise KVCodecError(f"a {transform.kind} goes with codec tkv2 only")
            if isinstance(transform, MixRecord) and piece_tokens != MIXED_TOKENS:
                raise KVCodecError(f"mixed pieces have {MIXED_TOKENS} tokens")
            small_rows = "small_rows" in rest
            if small_rows and not (rest["small_rows"] is True and codec == "tkv1"):
                raise KVCodecError("small_rows is true or absent, and goes with tkv1")
            fields = (codec, setting, piece_tokens, layout, transform, origin, small_rows, exact)
            header = Header(*fields)
            _ = header.exact_header  # This refuses exact arrays that are too large for the coder.
            return header
    raise KVCodecError("its fields are not those of this version; a newer kvcodec may know them")


def _exact_from(entries: object) -> tuple[ExactLayout, ...]:
    if not isinstance(entries, list):
        raise KVCodecError(f"{brief(entries)} does not list states and exact rows")
    whole_number("the number of states and exact arrays", len(entries), 1, MAX_LAYERS)
    return tuple(map(ExactLayout.from_json, entries))
