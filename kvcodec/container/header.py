"""The .kvc bytes: prefix, header, index and checksummed pieces (docs/formats/container.md)."""

import json
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import xxhash

from kvcodec.container.origin import Origin
from kvcodec.errors import (
    KVCodecError,
    UnknownFormatError,
    brief,
    positive_number,
    whole_number,
)
from kvcodec.layout import MAX_CHANNELS, MAX_TOKENS, Attributes, Form, Layout
from kvcodec.rope import MAX_DIM
from kvcodec.runtime.json_limits import parse_json

checksum = xxhash.xxh3_64_intdigest

MAGIC = b"\x89KVC"
VERSION = 2  # which only adds to version 1, so one reader serves both
COEFFICIENTS = "coefficients"  # as a codec: TKV2, on what a profile made of a cache
MAX_HEADER_BYTES = 16 << 20
MAX_PIECE_TOKENS = 1 << 16  # a reader checks a whole piece for any token of it
ALIGNMENT = 16  # of the first piece
EMPTY_TABLE = bytes(16)  # the table piece of an array that has nothing to be decoded with it
_PREFIX = struct.Struct("<4sIQQQ")  # magic, version, checksum, header bytes, pieces
_CHECKED_FROM = 16
_ENTRY_BYTES = 16  # size, checksum
_CACHED_HEADER_BYTES = 1 << 14
_MOST_VALUES_PER_BYTE = 11_400  # in TKV1, which packs them more densely than TKV2 can


class Transform(NamedTuple):
    """How a profile was applied."""

    profile: str  # its hash
    step: float
    axes: tuple[int, ...]  # how many coefficients each layer has

    @staticmethod
    def from_json(entries: Any, layout: Layout) -> "Transform":
        match entries:
            case {"profile": str(profile), "step": step, "axes": list(axes), **rest}:
                if (
                    not rest
                    and re.fullmatch("[0-9a-f]{32}", profile)
                    and len(axes) == len(layout.keys)
                ):
                    counts = (whole_number("a count of axes", n, 1, MAX_DIM) for n in axes)
                    return Transform(
                        profile, min(positive_number("the step", step), 1e30), tuple(counts)
                    )
        raise KVCodecError(f"{brief(entries)} does not describe the use of a profile")


@dataclass(frozen=True, eq=False)
class Header:
    """Each coded array has a piece with its tables, then one for every `piece_tokens` tokens.

    With `small_rows`, pieces of those follow; and with a transform, one of the first position.
    """

    codec: str
    setting: dict[str, Any]
    piece_tokens: int
    layout: Layout
    transform: Transform | None = None
    origin: Origin | None = None
    small_rows: bool = False

    def __post_init__(self) -> None:
        # Not a limit of KVCache, whose first axis may be a whole pool of pages.
        widest = max(array.heads * array.dim for array in self.layout.arrays)
        whole_number("batch * heads * dim", widest, 1, MAX_CHANNELS)

    @cached_property
    def coded(self) -> "Header":
        """What the coder sees. With a profile, each layer is one array of coefficients."""
        if self.transform is None:
            return self
        array = self.layout.arrays[0]
        forms = (
            Form((array.heads // array.shape[-3], array.tokens, n), "float16")
            for n in self.transform.axes
        )
        layout = Layout(tuple(forms), None, Attributes(None, array.start, None, None, {}))
        return Header(COEFFICIENTS, {}, self.piece_tokens, layout)

    @property
    def has_first_position(self) -> bool:
        """Whether a last piece holds position 0, which a profile leaves alone."""
        return self.transform is not None and not self.layout.start and self.layout.tokens > 0

    @property
    def piece_count(self) -> int:
        return self.small_row_pieces.stop + self.has_first_position

    @cached_property
    def small_row_pieces(self) -> range:
        """One for every `piece_tokens` tokens of the longest array, with the rows of all arrays."""
        first = self.first_pieces[-1]
        tokens = max(array.tokens for array in self.layout.arrays) if self.small_rows else 0
        return range(first, first + -(-tokens // self.piece_tokens))

    @cached_property
    def least_bytes(self) -> int:
        """That the pieces have under any codec: one a channel, or more if there are many tokens."""
        return sum(
            max(array.heads * array.dim, array.size // _MOST_VALUES_PER_BYTE)
            for array in self.coded.layout.arrays
            if array.tokens
        )

    @cached_property
    def first_pieces(self) -> list[int]:
        """Each coded array's first piece, and lastly the end of those."""
        firsts = [0]
        for array in self.coded.layout.arrays:
            firsts.append(firsts[-1] + 1 + -(-array.tokens // self.piece_tokens))
        return firsts

    @cached_property
    def text(self) -> bytes:
        entries: dict[str, Any] = {
            "codec": self.codec,
            "setting": self.setting,
            "piece_tokens": self.piece_tokens,
        }
        if self.transform:
            entries["transform"] = self.transform._asdict()
        if self.small_rows:
            entries["small_rows"] = True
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
        """The size of all that precedes the pieces."""
        return _PREFIX.size + len(self.text) + _ENTRY_BYTES * self.piece_count

    def front(self, sizes: Sequence[int], checksums: Sequence[int]) -> bytes:
        index = np.array([sizes, checksums], "<u8").T.tobytes()
        counts = (len(self.text), len(sizes))
        checked = struct.pack("<QQ", *counts) + self.text + index
        return _PREFIX.pack(MAGIC, VERSION, checksum(checked), *counts) + self.text + index


def _parse_header(text: bytes) -> Header:
    """`text` has passed its checksum, so JSON that is refused is taken for a later kvcodec's.

    That may have new fields, types or limits at any depth.
    """
    entries = parse_json(text)
    try:
        return _header_from(entries)
    except KVCodecError as error:
        raise UnknownFormatError(*error.args) from None


def _header_from(entries: Any) -> Header:
    match entries:
        case {
            "codec": str(codec),
            "setting": dict(setting),
            "piece_tokens": piece_tokens,
            "cache": cache,
            **rest,
        } if rest.keys() <= {"transform", "origin", "small_rows"} and len(setting) == 1:
            for name, value in setting.items():
                if (name, value) != ("lossless", True):
                    positive_number(f"the setting {brief(name)}", value)
            piece_tokens = whole_number("piece_tokens", piece_tokens, 1, MAX_TOKENS)
            layout = Layout.from_json(cache)
            transform = origin = None
            if "transform" in rest:
                transform = Transform.from_json(rest["transform"], layout)
            if "origin" in rest:
                origin = Origin.from_json(rest["origin"], layout.nbytes)
            if transform and codec != "tkv2":
                raise KVCodecError("a profile goes with codec tkv2 only")
            small_rows = "small_rows" in rest
            if small_rows and not (rest["small_rows"] is True and (transform or codec == "tkv1")):
                raise KVCodecError("small_rows is true or absent, and goes with tkv1 or a profile")
            return Header(codec, setting, piece_tokens, layout, transform, origin, small_rows)
    raise KVCodecError("its fields are not those of this version; a newer kvcodec may know them")


_parse_small_header = lru_cache(maxsize=512)(_parse_header)
