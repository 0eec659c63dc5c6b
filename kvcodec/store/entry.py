"""What a tier holds under a key: a .kvc, behind a head that ties it to that key."""

import struct
from typing import Any, NamedTuple

from kvcodec.arrays import as_bytes
from kvcodec.container import Container, checksum
from kvcodec.errors import KVCodecError, damaged

MAGIC = b"\x89KVS"
VERSION = 1
MAX_BYTES = 1 << 32
_HEAD = struct.Struct("<4sIQ32sQQ")  # magic, version, checksum, key, tokens, raw bytes
HEAD_BYTES = _HEAD.size
_CHECKED_FROM = 16


class Head(NamedTuple):
    checksum: int
    key: bytes
    tokens: int
    raw_bytes: int

    @staticmethod
    def of(data: Any) -> "Head":
        if len(data) < HEAD_BYTES:
            raise damaged(f"it is cut short, at {len(data)} bytes")
        magic, version, *fields = _HEAD.unpack_from(data)
        if magic != MAGIC:
            raise damaged("it does not start with a store entry's magic bytes")
        if version != VERSION:
            raise KVCodecError(f"it is of version {version}, and only version {VERSION} is known")
        return Head(*fields)


class Entry:
    """Bytes that were made in this process, or checked when they entered it.

    Attributes:
        container: the .kvc in them; a mark has none.
    """

    def __init__(self, data: Any) -> None:
        self.data = as_bytes(data)
        self.size = len(self.data)
        self.container = Container(self.data[HEAD_BYTES:]) if self.size > HEAD_BYTES else None

    @staticmethod
    def sealed(key: bytes, kvc: bytes = b"", tokens: int = 0, raw_bytes: int = 0) -> "Entry":
        if HEAD_BYTES + len(kvc) > MAX_BYTES:
            raise KVCodecError("a store entry may have at most 4 GiB; use a smaller chunk_tokens")
        data = bytearray(HEAD_BYTES) + kvc
        _HEAD.pack_into(data, 0, MAGIC, VERSION, 0, key, tokens, raw_bytes)
        found = checksum(memoryview(data)[_CHECKED_FROM:])
        _HEAD.pack_into(data, 0, MAGIC, VERSION, found, key, tokens, raw_bytes)
        return Entry(data)

    @staticmethod
    def checked(key: bytes, data: Any) -> "Entry":
        head = Head.of(data)
        if checksum(memoryview(data)[_CHECKED_FROM:]) != head.checksum:
            raise damaged("it fails its checksum")
        if head.key != key:
            raise damaged("it belongs under another key")
        return Entry(data)

    @property
    def head(self) -> Head:
        return Head.of(self.data)

    def pin(self, device: str) -> None:
        """Readies the bytes for fast copies to a GPU, if they are kept long enough to gain."""
