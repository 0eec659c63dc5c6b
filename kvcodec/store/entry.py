"""What a tier holds under a key: a .kvc, behind a header that ties it to that key.

docs/formats/store.md has the bytes.
"""

import struct
from typing import NamedTuple

import numpy as np

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.codec.compression import Compression
from kvcodec.coding.options import CodingOptions, require_codec
from kvcodec.coding.outputs import BufferOutput
from kvcodec.container import Container, checksum, write
from kvcodec.errors import DamagedDataError, KVCodecError, UnknownFormatError, damaged
from kvcodec.runtime.arrays import Array, Buffer, as_bytes

MAGIC = b"\x89KVS"
VERSION = 1
MAX_BYTES = 1 << 32
_HEADER = struct.Struct("<4sIQ32sQQ")  # magic, version, and the fields of EntryHeader
HEADER_BYTES = _HEADER.size
_CHECKED_FROM = 16  # The checksum covers all that follows it.
_MAX_VERSION = 0xFFFF  # No checksum covers the version, so a higher one is taken for damage.


class EntryHeader(NamedTuple):
    """The start of an entry. `tokens` and `raw_bytes` describe its cache, for the statistics."""

    checksum: int
    key: bytes
    tokens: int
    raw_bytes: int

    @staticmethod
    def parse(data: bytes | memoryview) -> "EntryHeader":
        """Raises `UnknownFormatError` for a later version, whose header may also be shorter."""
        version = int.from_bytes(data[4:8], "little")
        if data[:4] == MAGIC and VERSION < version <= _MAX_VERSION:
            raise UnknownFormatError(
                f"it is of version {version}, and only version {VERSION} is known"
            )
        if len(data) < HEADER_BYTES:
            raise damaged(f"it is cut short, at {len(data)} bytes")
        magic, version, *fields = _HEADER.unpack_from(data)
        if (magic, version) != (MAGIC, VERSION):
            raise damaged("it does not start with a store entry's magic bytes and version")
        return EntryHeader(*fields)


class Entry:
    """An entry's bytes, which were made in this process or checked when they entered it.

    Attributes:
        container: the parsed .kvc, or None for a mark. It lives as long as the entry, so repeated
            hits from memory parse nothing.
    """

    def __init__(self, data: Buffer) -> None:
        self.data = as_bytes(data)
        self.size = len(self.data)
        self.container = Container(self.data[HEADER_BYTES:]) if self.size > HEADER_BYTES else None

    @property
    def header(self) -> EntryHeader:
        return EntryHeader.parse(self.data.data)

    @staticmethod
    def sealed(key: bytes, data: memoryview | None, tokens: int = 0, raw_bytes: int = 0) -> "Entry":
        """Writes the header into the first `HEADER_BYTES` of `data`. A mark has no data."""
        data = data or memoryview(bytearray(HEADER_BYTES))
        _HEADER.pack_into(data, 0, MAGIC, VERSION, 0, key, tokens, raw_bytes)
        digest = checksum(data[_CHECKED_FROM:])
        _HEADER.pack_into(data, 0, MAGIC, VERSION, digest, key, tokens, raw_bytes)
        return Entry(data)

    @staticmethod
    def encoded(
        key: bytes, cache: KVCache, options: CodingOptions, tokens: int, slots: Array | None = None
    ) -> "Entry":
        """Compresses a cache straight into a buffer of the largest size that it can need.

        The buffer's unused pages are never touched, and so cost no memory.
        """
        compression = Compression(cache, options, slots=slots)
        header, runs = compression.coding()
        data = np.empty(HEADER_BYTES + compression.max_size(), np.uint8)
        size = HEADER_BYTES + write(BufferOutput(data[HEADER_BYTES:]), header, runs)
        if size > MAX_BYTES:
            raise KVCodecError("a store entry may have at most 4 GiB; use a smaller chunk_tokens")
        data.resize(size, refcheck=False)
        return Entry.sealed(key, data.data, tokens=tokens, raw_bytes=header.layout.nbytes)

    @staticmethod
    def checked(key: bytes, data: bytes | memoryview) -> "Entry":
        """Checks bytes that a tier gave for `key`.

        Raises `UnknownFormatError` for a later kvcodec's entry. Any other `KVCodecError` is damage.
        """
        header = EntryHeader.parse(data)
        if checksum(data[_CHECKED_FROM:]) != header.checksum:
            raise damaged("it fails its checksum")
        if header.key != key:
            raise damaged("it belongs under another key")
        entry = Entry(data)
        if entry.container:
            require_codec(entry.container.header.codec)
        return entry

    def find_damage(self) -> DamagedDataError | None:
        """Decodes every stream, and returns the damage that this shows, if any.

        Other failures, such as a lack of memory, say nothing about the entry, and are raised.
        """
        try:
            if self.container:
                codec.verify(self.container)
        except DamagedDataError as error:
            return error
        return None

    def pin(self, device: str) -> None:
        """Readies the bytes for fast copies to a GPU. Only the memory tier's entries do so."""
