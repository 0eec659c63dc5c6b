"""The zip files around npz and torch.save: where entries lie, their CRCs, and deflating."""

import contextlib
import io
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.inputs import MAX_FILE_BYTES, require_few_tensors, require_small_index
from kvcodec.runtime.workspace import require_room

_DEFLATE_RATIO = 1032  # the most that deflate can expand
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8
_LOCAL, _CENTRAL, _DESCRIPTOR = b"PK\x03\x04", b"PK\x01\x02", b"PK\x07\x08"


class Entry(NamedTuple):
    name: str
    offset: int
    size: int
    crc: int
    crc_offsets: tuple[int, int]


class Preview(NamedTuple):
    name: str
    size: int  # once it is inflated
    start: bytes


class _Reader(io.RawIOBase):
    """Bytes as a file. It refuses a directory past the limits, which zipfile reads in one go."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._at, self.in_directory = data, 0, True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, len(self._data))[whence]) < 0:
            raise OSError("an offset is negative")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        part = self._data[self._at :][: None if size < 0 else size]
        self._at += len(part)
        if self.in_directory:
            require_small_index("directory", len(part))
            require_few_tensors(part.tobytes().count(_CENTRAL))
        return part.tobytes()


@contextlib.contextmanager
def _archive(data: Bytes) -> Iterator[zipfile.ZipFile]:
    malformed = (ValueError, EOFError, RuntimeError, OverflowError, struct.error, zlib.error)
    reader: Any = _Reader(data)
    try:
        try:
            archive = zipfile.ZipFile(reader)
        except OSError as error:
            raise zipfile.BadZipFile(error) from None
        reader.in_directory = False
        _check(archive.infolist(), len(data))
        yield archive
    except KVCodecError:
        raise
    except (*malformed, zipfile.BadZipFile) as error:
        raise KVCodecError(f"not a valid zip file, or cut short: {brief(str(error))}") from None


def _check(members: list[zipfile.ZipInfo], size: int) -> None:
    for member in members:
        stored = member.compress_type == zipfile.ZIP_STORED
        if member.flag_bits & _ENCRYPTED or not (
            stored or member.compress_type == zipfile.ZIP_DEFLATED
        ):
            raise KVCodecError(f"{brief(member.filename)} is encrypted, or packed but not deflated")
        most = member.compress_size * (1 if stored else _DEFLATE_RATIO)
        if member.file_size > most or not 0 <= member.header_offset < size:
            raise KVCodecError(f"{brief(member.filename)} claims more bytes than it can hold")
    if len({member.filename for member in members}) < len(members):
        raise KVCodecError("two of its entries have the same name")
    if sum(member.compress_size for member in members) > size:
        raise KVCodecError("its entries claim more bytes than it has")
    if sum(member.file_size for member in members) > MAX_FILE_BYTES:
        raise KVCodecError(f"its entries claim more than {MAX_FILE_BYTES >> 40} TiB")


def members(data: Bytes) -> list[zipfile.ZipInfo]:
    with _archive(data) as archive:
        return archive.infolist()


def previews(data: Bytes, count: int) -> Iterator[Preview]:
    """Inflates just the first `count` bytes of each entry."""
    with _archive(data) as archive:
        for member in archive.infolist():
            with archive.open(member) as entry:
                yield Preview(member.filename, member.file_size, entry.read(count))


def repack(data: Bytes, file: BinaryIO, *, deflate: bool) -> None:
    with _archive(data) as archive, zipfile.ZipFile(file, "w") as copy:
        if not deflate:
            require_room(file, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            entry = zipfile.ZipInfo(member.filename, member.date_time)
            entry.external_attr = member.external_attr
            entry.compress_type = zipfile.ZIP_DEFLATED if deflate else zipfile.ZIP_STORED
            with archive.open(member) as source, copy.open(entry, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)


def entries(data: Bytes) -> list[Entry]:
    """Of a file that is not deflated."""
    found = []
    with _archive(data) as archive:
        central = archive.start_dir
        for member in archive.infolist():
            local = member.header_offset
            magic, flags, *lengths = struct.unpack_from("<4s2xH18xHH", data.data, local)
            end = (offset := local + 30 + sum(lengths)) + member.file_size
            if magic != _LOCAL or member.compress_type or end > archive.start_dir:
                raise zipfile.BadZipFile(f"{member.filename} is not where it should be")
            own = local + 14
            if flags & _HAS_DESCRIPTOR:
                own = end + 4 * (data[end : end + 4].tobytes() == _DESCRIPTOR)
            places = (own, central + 16)
            found.append(Entry(member.filename, offset, member.file_size, member.CRC, places))
            central += 46 + sum(struct.unpack_from("<HHH", data.data, central + 28))
    return found


def check_crcs(data: Bytes, found: list[Entry]) -> None:
    for entry in found:
        if entry.crc not in (0, _crc(data, entry)):  # torch can be told to leave them 0
            raise KVCodecError(f"{brief(entry.name)} fails its checksum: the file is damaged")


def renew_crcs(data: Bytes) -> None:
    for entry in entries(data):
        if entry.crc and (crc := _crc(data, entry)) != entry.crc:
            for offset in entry.crc_offsets:
                struct.pack_into("<I", data.data, offset, crc)


def _crc(data: Bytes, entry: Entry) -> int:
    return zlib.crc32(data[entry.offset : entry.offset + entry.size].data)
