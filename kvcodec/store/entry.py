"""What a tier holds under a key: a .kvc, behind a header that ties it to that key and labels it.

docs/formats/store.md has the bytes.
"""

import struct
import threading
from typing import NamedTuple

import xxhash

from kvcodec import codec
from kvcodec.coding.options import require_codec
from kvcodec.container import Container
from kvcodec.errors import DamagedDataError, KVCodecError, UnknownFormatError, damaged
from kvcodec.runtime.arrays import Buffer, Bytes, as_bytes
from kvcodec.store.labels import LABEL_BYTES, Label

MAGIC = b"\x89KVS"
VERSION = 2
MAX_BYTES = 1 << 32
_HEADER = struct.Struct("<4sIQ32sQQ")  # magic, version, and the fields of EntryHeader
HEADER_BYTES = _HEADER.size + LABEL_BYTES
_KVC_AT = {1: _HEADER.size, 2: HEADER_BYTES}  # by version; the first has no label
_CHECKSUM_AT, _CHECKED_FROM = 8, 16  # The checksum covers all that follows it.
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
                f"it is of version {version}, and only those up to {VERSION} are known"
            )
        if len(data) < _KVC_AT.get(version, _HEADER.size):
            raise damaged(f"it is cut short, at {len(data)} bytes")
        magic, version, *fields = _HEADER.unpack_from(data)
        if magic != MAGIC or version not in _KVC_AT:
            raise damaged("it does not start with a store entry's magic bytes and version")
        return EntryHeader(*fields)


def label_in(key: bytes, start: bytes) -> Label | None:
    """Reads the label from an entry's first bytes, or returns None if its version has none.

    It raises as `Entry.checked` does.
    """
    if EntryHeader.parse(start).key != key:
        raise damaged("it belongs under another key")
    _, version, *_ = _HEADER.unpack_from(start)
    data = start[_HEADER.size : _KVC_AT[version]]
    return Label.parse(key, data) if data else None


class Entry:
    """An entry's bytes, which were made in this process or checked when they entered it.

    Attributes:
        container: the parsed .kvc, or None for a mark. It lives as long as the entry, so repeated
            hits from memory parse nothing.
        tokens, raw_bytes: as in its `EntryHeader`.
    """

    def __init__(self, data: Buffer, *, is_sealed: bool) -> None:
        self.data, self._is_sealed, self._sealing = as_bytes(data), is_sealed, threading.Lock()
        self.size = len(self.data)
        _, version, *_, self.tokens, self.raw_bytes = _HEADER.unpack_from(self.data.data)
        kvc = self.data[_KVC_AT[version] :]
        self.container = Container(kvc) if len(kvc) else None

    @property
    def header(self) -> EntryHeader:
        self.seal()
        return EntryHeader.parse(self.data.data)

    @property
    def profile(self) -> str | None:
        """The hash of the profile without which it cannot be decoded."""
        transform = self.container.header.transform if self.container else None
        return transform.hash if transform else None

    @staticmethod
    def made(key: bytes, buffer: Bytes, tokens: int = 0, raw_bytes: int = 0) -> "Entry":
        """Takes over a buffer with room for the header, and then the .kvc unless it is a mark."""
        if len(buffer) > MAX_BYTES:
            raise KVCodecError("a store entry may have at most 4 GiB; use a smaller chunk_tokens")
        _HEADER.pack_into(buffer.data, 0, MAGIC, VERSION, 0, key, tokens, raw_bytes)
        return Entry(buffer, is_sealed=False)

    def set_label(self, key: bytes, label: Label) -> None:
        """Completes an entry that was just `made`."""
        self.data.data[_HEADER.size : HEADER_BYTES] = label.to_bytes(key)

    def copied_to(self, buffer: Bytes) -> "Entry":
        is_sealed = self._is_sealed  # Another thread may seal it during the copy.
        buffer[:] = self.data
        return Entry(buffer, is_sealed=is_sealed)

    def seal(self) -> None:
        """Fills in the checksum. An entry needs none until it leaves this process's memory."""
        with self._sealing:
            if not self._is_sealed:
                struct.pack_into("<Q", self.data.data, _CHECKSUM_AT, _checksum(self.data.data))
                self._is_sealed = True

    @staticmethod
    def checked(key: bytes, data: bytes | memoryview) -> "Entry":
        """Checks bytes that a tier gave for `key`.

        Raises `UnknownFormatError` for a later kvcodec's entry. Any other `KVCodecError` is damage.
        """
        header = EntryHeader.parse(data)
        if _checksum(data) != header.checksum:
            raise damaged("it fails its checksum")
        if header.key != key:
            raise damaged("it belongs under another key")
        entry = Entry(data, is_sealed=True)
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


def _checksum(entry: bytes | memoryview) -> int:
    state = xxhash.xxh3_64()
    state.update(
        memoryview(entry)[_CHECKED_FROM:]
    )  # Unlike the one-shot call, it releases the GIL.
    return state.intdigest()
