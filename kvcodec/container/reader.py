"""Opens a .kvc. Its bytes are untrusted, so every size is checked before it is used."""

import copy
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from kvcodec.container import header as headers
from kvcodec.container.header import MAGIC, PREFIX, VERSION, checksum
from kvcodec.errors import KVCodecError, UnknownFormatError, damaged
from kvcodec.runtime.arrays import Buffer, Bytes, address_of, as_bytes, flat_bytes

MAX_PIECE_TOKENS = 1 << 16  # a reader checks a whole piece for any token of it


class Container:
    """A .kvc whose header and index have been checked. Pieces are read only when asked for.

    Attributes:
        version: the format version that it was written in.
        sizes, checksums: one for each piece.
        bounds: the offset at which each piece starts, and lastly the one at which the last ends.
        frozen: whether the bytes can never change.
        is_on_host: whether they are in host memory, and not on a GPU.
    """

    def __init__(self, data: Buffer) -> None:
        self._data = flat_bytes(data)
        self.size, self.frozen = len(self._data), isinstance(data, bytes)
        self.is_on_host = isinstance(self._data, np.ndarray)
        prefix = self._read(0, PREFIX.size).tobytes()
        if not MAGIC.startswith(prefix[:4]):
            raise KVCodecError("this is not .kvc data: it does not start with the .kvc magic bytes")
        if len(prefix) < PREFIX.size:
            raise damaged(f"it is cut short, at {self.size} bytes")
        _, version, expected, header_bytes, count = PREFIX.unpack(prefix)
        if not version:
            raise damaged("its version is 0")
        if version > VERSION:
            raise UnknownFormatError(
                f"this .kvc is of version {version}, and only those up to {VERSION} are known; "
                "it is damaged, or needs a newer kvcodec"
            )
        self.version: int = version
        index_at = PREFIX.size + header_bytes
        front_bytes = index_at + headers.INDEX_ENTRY_BYTES * count
        is_possible = header_bytes <= headers.MAX_HEADER_BYTES and front_bytes <= self.size
        if not is_possible or header_bytes % headers.ALIGNMENT:
            raise damaged("its header is cut short, or has an impossible size")
        front = self._read(0, front_bytes)
        if checksum(front[headers.CHECKED_FROM :].data) != expected:
            raise damaged("its header fails its checksum")
        try:
            self.header = headers.parse_header(front[PREFIX.size : index_at].tobytes())
        except KVCodecError as error:
            raise type(error)(f"the .kvc header is not valid: {error}") from None
        if count != self.header.piece_count:
            raise damaged("its index does not fit its shapes")

        index = front[index_at:].copy().view(np.uint64)
        self.bounds = list(accumulate(index[::2].tolist(), initial=front_bytes))
        origin = self.header.origin
        end = self.bounds[-1] + origin.frame_bytes if origin else self.bounds[-1]
        if end > self.size:
            raise damaged(f"it is cut short, at {self.size:,} of {end:,} bytes")
        if end < self.size:
            raise damaged(f"{self.size - end:,} bytes follow its end")
        if self.bounds[-1] - front_bytes < self.header.min_piece_bytes:
            raise damaged("its pieces are too small for the values that it claims")
        if self.header.piece_tokens > MAX_PIECE_TOKENS:
            raise damaged(f"its pieces claim more than {MAX_PIECE_TOKENS:,} tokens each")
        self.sizes, self.checksums = index.view(np.int64)[::2], index[1::2]

    def pieces(self, first: int, end: int) -> Bytes:
        """Returns pieces `[first, end)`, back to back, in host memory."""
        return self._read(self.bounds[first], self.bounds[end])

    def parts_of(self, pieces: Iterable[int], offset: int, size: int) -> bytes:
        """Returns the same part of several pieces that are known to have it, back to back."""
        starts = [self.bounds[piece] + offset for piece in pieces]
        if isinstance(self._data, np.ndarray):
            view = self._data.data
            return b"".join([view[start : start + size] for start in starts])
        # One gather brings them all from a GPU.
        return as_bytes(self._data[np.add.outer(starts, np.arange(size)).ravel()]).tobytes()

    def side_piece(self, name: str, index: int, *, verify: bool) -> Bytes:
        """Returns one of the side pieces of this name, in host memory."""
        number = self.header.side_pieces[name][index]
        piece = self.pieces(number, number + 1)
        if verify and checksum(piece.data) != self.checksums[number]:
            raise damaged(f"a piece of {self.header.piece_name(number)} fails its checksum")
        return piece

    def exact(self) -> "Container":
        """Returns a view of the pieces of the states and exact rows, as a cache of their own."""
        assert self.header.exact_header is not None
        inner, numbers = copy.copy(self), self.header.side_pieces[headers.EXACT]
        own = slice(numbers.start, numbers.stop)
        inner.header, inner.bounds = self.header.exact_header, self.bounds[own.start : own.stop + 1]
        inner.sizes, inner.checksums = self.sizes[own], self.checksums[own]
        return inner

    def frame(self) -> Bytes:
        """Checks and returns what is kept of the original file, beside the cache's numbers."""
        frame, origin = self._read(self.bounds[-1], self.size), self.header.origin
        if origin and f"{checksum(frame.data):016x}" != origin.frame_checksum:
            raise damaged("what it keeps of the original file fails its checksum")
        return frame

    def address(self, piece: int) -> int:
        """Returns where a piece lies, in whichever memory the caller's bytes are."""
        return address_of(self._data) + self.bounds[piece]

    def _read(self, start: int, end: int) -> Bytes:
        part = self._data[start:end]
        return part if isinstance(part, np.ndarray) else as_bytes(part)
