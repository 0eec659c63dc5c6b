"""The zip files around npz and torch.save: where entries lie, their CRCs, and deflating.

`zipfile` does not tell where an entry's bytes or its CRCs lie, so `entries` reads that from the
records themselves, as PKWARE's APPNOTE.TXT (4.3) lays them out.
"""

import contextlib
import io
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import Bytes
from kvcodec.runtime.inputs import MAX_FILE_BYTES, require_few_tensors, require_small_index
from kvcodec.runtime.mappings import release_mapped_memory, slices
from kvcodec.runtime.workspace import require_room

_LOCAL, _CENTRAL, _DESCRIPTOR = b"PK\x03\x04", b"PK\x01\x02", b"PK\x07\x08"  # records' signatures
MAGICS = (_LOCAL, b"PK\x05\x06")  # An empty zip file has only its end record.
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")  # signature, flags, lengths of name and extra field
_CENTRAL_HEADER = struct.Struct("<28xHHH12x")  # lengths of name, extra field and comment
_LOCAL_CRC_AT, _CENTRAL_CRC_AT = 14, 16
_ENCRYPTED, _HAS_DESCRIPTOR = 1, 8  # flags; a descriptor follows the entry, and has its CRC
_MAX_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}  # the most that each can expand
_MALFORMED = (ValueError, EOFError, RuntimeError, OverflowError, struct.error, zlib.error)


class Entry(NamedTuple):
    """A member of a zip file that is stored as it is."""

    name: str
    offset: int
    size: int
    crc: int
    crc_offsets: tuple[int, int]  # The file has it twice: by the entry, and in the directory.


class _File(io.RawIOBase):
    """Bytes as a file. It refuses a directory past the limits, which zipfile reads in one go."""

    def __init__(self, data: Bytes) -> None:
        self._data, self._at, self.in_directory = data, 0, True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        base = {io.SEEK_SET: 0, io.SEEK_CUR: self._at, io.SEEK_END: len(self._data)}[whence]
        if base + offset < 0:
            raise OSError("an offset is negative")
        self._at = base + offset
        return self._at

    def read(self, size: int = -1) -> bytes:
        release_mapped_memory()
        part = self._data[self._at :][: None if size < 0 else size]
        self._at += len(part)
        if self.in_directory:
            require_small_index("directory", len(part))
            require_few_tensors(part.tobytes().count(_CENTRAL))
        return part.tobytes()


@contextlib.contextmanager
def opened(data: Bytes) -> Iterator[zipfile.ZipFile]:
    """Yields a zip file whose directory has been checked. zipfile's errors become refusals."""
    try:
        try:
            archive = zipfile.ZipFile(file := _File(data))
        except OSError as error:
            raise zipfile.BadZipFile(error) from None
        file.in_directory = False
        _check(archive.infolist(), len(data))
        yield archive
    except KVCodecError:
        raise
    except (*_MALFORMED, zipfile.BadZipFile) as error:
        raise KVCodecError(f"not a valid zip file, or cut short: {brief(str(error))}") from None


def _check(members: list[zipfile.ZipInfo], size: int) -> None:
    for member in members:
        ratio = _MAX_RATIOS.get(member.compress_type)
        if member.flag_bits & _ENCRYPTED or not ratio:
            raise KVCodecError(f"{brief(member.filename)} is encrypted, or packed but not deflated")
        if member.file_size > member.compress_size * ratio or not 0 <= member.header_offset < size:
            raise KVCodecError(f"{brief(member.filename)} claims more bytes than it can hold")
    if len({member.filename for member in members}) < len(members):
        raise KVCodecError("two of its entries have the same name")
    if sum(member.compress_size for member in members) > size:
        raise KVCodecError("its entries claim more bytes than it has")
    if sum(member.file_size for member in members) > MAX_FILE_BYTES:
        raise KVCodecError(f"its entries claim more than {MAX_FILE_BYTES >> 40} TiB")


def repack(data: Bytes, file: BinaryIO, *, deflate: bool) -> None:
    """Copies a zip file, with all its entries either deflated or stored."""
    with opened(data) as archive, zipfile.ZipFile(file, "w") as copy:
        if not deflate:
            require_room(file, sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            entry = zipfile.ZipInfo(member.filename, member.date_time)
            entry.external_attr = member.external_attr
            entry.compress_type = zipfile.ZIP_DEFLATED if deflate else zipfile.ZIP_STORED
            with archive.open(member) as source, copy.open(entry, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)


def entries(data: Bytes) -> list[Entry]:
    """Finds the entries of a zip file in which none is deflated."""
    found = []
    with opened(data) as archive:
        central = archive.start_dir
        for member in archive.infolist():
            magic, flags, *lengths = _LOCAL_HEADER.unpack_from(data.data, member.header_offset)
            offset = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
            end = offset + member.file_size
            if magic != _LOCAL or member.compress_type or end > archive.start_dir:
                raise zipfile.BadZipFile(f"{member.filename} is not where it should be")
            crc_at = member.header_offset + _LOCAL_CRC_AT
            if flags & _HAS_DESCRIPTOR:  # Its signature is optional.
                crc_at = end + 4 if data[end : end + 4].tobytes() == _DESCRIPTOR else end
            crc_offsets = (crc_at, central + _CENTRAL_CRC_AT)
            found.append(Entry(member.filename, offset, member.file_size, member.CRC, crc_offsets))
            central += _CENTRAL_HEADER.size + sum(_CENTRAL_HEADER.unpack_from(data.data, central))
    return found


def check_crcs(data: Bytes, found: list[Entry]) -> None:
    for entry in found:
        if entry.crc not in (0, _crc(data, entry)):  # torch can be told to leave them 0.
            raise KVCodecError(f"{brief(entry.name)} fails its checksum: the file is damaged")


def renew_crcs(data: Bytes) -> None:
    """Patches the CRCs of a restored zip file in place, since its numbers may have changed."""
    for entry in entries(data):
        if entry.crc and (crc := _crc(data, entry)) != entry.crc:
            for offset in entry.crc_offsets:
                struct.pack_into("<I", data.data, offset, crc)


def _crc(data: Bytes, entry: Entry) -> int:
    crc = 0
    for start, stop in slices(entry.offset, entry.offset + entry.size):
        crc = zlib.crc32(data[start:stop].data, crc)
    return crc
