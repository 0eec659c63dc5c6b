"""What a tier holds under a key: a .kvc, behind a head that ties it to that key."""

import struct
from typing import Any, NamedTuple

import numpy as np

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.codec.coders import coder_named
from kvcodec.codec.compression import Compression
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.outputs import BufferOutput
from kvcodec.container import Container, checksum, write
from kvcodec.errors import DamagedDataError, KVCodecError, UnknownFormatError, damaged
from kvcodec.runtime.arrays import as_bytes

MAGIC = b"\x89KVS"
VERSION = 1
MAX_BYTES = 1 << 32
_HEAD = struct.Struct("<4sIQ32sQQ")  # magic, version, checksum, key, tokens, raw bytes
HEAD_BYTES = _HEAD.size
_CHECKED_FROM = 16
_LAST_VERSION = 0xFFFF  # no checksum covers the version, so a higher one is taken for damage


class Head(NamedTuple):
    checksum: int
    key: bytes
    tokens: int
    raw_bytes: int

    @staticmethod
    def of(data: Any) -> "Head":
        version = int.from_bytes(bytes(data[4:8]), "little")  # a later head may be shorter
        if bytes(data[:4]) == MAGIC and VERSION < version <= _LAST_VERSION:
            raise UnknownFormatError(
                f"it is of version {version}, and only version {VERSION} is known"
            )
        if len(data) < HEAD_BYTES:
            raise damaged(f"it is cut short, at {len(data)} bytes")
        magic, version, *fields = _HEAD.unpack_from(data)
        if (magic, version) != (MAGIC, VERSION):
            raise damaged("it does not start with a store entry's magic bytes and version")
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
    def sealed(key: bytes, data: Any = None, tokens: int = 0, raw_bytes: int = 0) -> "Entry":
        """Fills in the first `HEAD_BYTES` of `data`, which a .kvc follows. A mark has no data."""
        data = bytearray(HEAD_BYTES) if data is None else data
        _HEAD.pack_into(data, 0, MAGIC, VERSION, 0, key, tokens, raw_bytes)
        found = checksum(memoryview(data)[_CHECKED_FROM:])
        _HEAD.pack_into(data, 0, MAGIC, VERSION, found, key, tokens, raw_bytes)
        return Entry(data)

    @staticmethod
    def coded(
        key: bytes, cache: KVCache, tokens: int, options: CodingOptions, slots: Any = None
    ) -> "Entry":
        """Straight into its buffer, of which the unused pages are never touched."""
        compression = Compression(cache, options, slots=slots)
        header, runs = compression.coding()
        raw_bytes = header.layout.nbytes
        data = np.empty(HEAD_BYTES + compression.max_size(), np.uint8)
        size = HEAD_BYTES + write(BufferOutput(data[HEAD_BYTES:]), header, runs)
        if size > MAX_BYTES:
            raise KVCodecError("a store entry may have at most 4 GiB; use a smaller chunk_tokens")
        data.resize(size, refcheck=False)
        return Entry.sealed(key, data, tokens, raw_bytes)

    @staticmethod
    def checked(key: bytes, data: Any) -> "Entry":
        """Raises `UnknownFormatError` for a later kvcodec's entry, and otherwise for damage."""
        head = Head.of(data)
        if checksum(memoryview(data)[_CHECKED_FROM:]) != head.checksum:
            raise damaged("it fails its checksum")
        if head.key != key:
            raise damaged("it belongs under another key")
        entry = Entry(data)
        if entry.container:
            coder_named(entry.container.header.codec)
        return entry

    @property
    def head(self) -> Head:
        return Head.of(self.data)

    def decoding_fault(self) -> DamagedDataError | None:
        """Decodes every stream, and gives the damage that this shows, if any.

        Other failures, such as a lack of memory, say nothing about the entry, and are raised.
        """
        try:
            if self.container:
                codec.verify(self.container)
        except DamagedDataError as error:
            return error
        return None

    def pin(self, device: str) -> None:
        """Readies the bytes for fast copies to a GPU, if they are kept long enough to gain."""
