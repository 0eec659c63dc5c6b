"""The .kvc bytes: prefix, header, index and checksummed pieces (docs/formats/container.md)."""

from itertools import accumulate
from typing import Any

import numpy as np

from kvcodec.container.header import (
    _CACHED_HEADER_BYTES,
    _CHECKED_FROM,
    _ENTRY_BYTES,
    _PREFIX,
    ALIGNMENT,
    MAGIC,
    MAX_HEADER_BYTES,
    MAX_PIECE_TOKENS,
    VERSION,
    _parse_header,
    _parse_small_header,
    checksum,
)
from kvcodec.errors import (
    KVCodecError,
    UnknownFormatError,
    damaged,
)
from kvcodec.runtime.arrays import Bytes, as_bytes, check_byte_tensor, is_tensor


class Container:
    """A .kvc whose header and index have been checked. Pieces are read only when asked for.

    Attributes:
        version: of the format that it was written in.
        sizes, checksums: each piece's.
        frozen: whether the bytes can never change.
    """

    def __init__(self, data: Any) -> None:
        self._on_gpu = is_tensor(data) and not data.is_cpu
        self._data: Any = check_byte_tensor(data) if self._on_gpu else as_bytes(data)
        self.size, self.frozen = len(self._data), isinstance(data, bytes)
        prefix = self._read(0, _PREFIX.size).tobytes()
        if not MAGIC.startswith(prefix[:4]):
            raise KVCodecError("this is not .kvc data: it does not start with the .kvc magic bytes")
        if len(prefix) < _PREFIX.size:
            raise damaged(f"it is cut short, at {self.size} bytes")
        _, version, expected, header_bytes, count = _PREFIX.unpack(prefix)
        if not version:
            raise damaged("its version is 0")
        if version > VERSION:
            raise UnknownFormatError(
                f"this .kvc is of version {version}, and only those up to {VERSION} are known; "
                "it is damaged, or needs a newer kvcodec"
            )
        self.version: int = version
        index_at = _PREFIX.size + header_bytes
        front_bytes = index_at + _ENTRY_BYTES * count
        if header_bytes > MAX_HEADER_BYTES or header_bytes % ALIGNMENT or front_bytes > self.size:
            raise damaged("its header is cut short, or has an impossible size")
        front = self._read(0, front_bytes)
        if checksum(front[_CHECKED_FROM:].data) != expected:
            raise damaged("its header fails its checksum")
        parse = _parse_small_header if header_bytes <= _CACHED_HEADER_BYTES else _parse_header
        try:
            self.header = parse(front[_PREFIX.size : index_at].tobytes())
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
        if self.bounds[-1] - front_bytes < self.header.least_bytes:
            raise damaged("its pieces are too small for the values that it claims")
        if self.header.piece_tokens > MAX_PIECE_TOKENS:
            raise damaged(f"its pieces claim more than {MAX_PIECE_TOKENS:,} tokens each")
        self.sizes, self.checksums = index.view(np.int64)[::2], index[1::2]

    def pieces(self, first: int, end: int) -> Bytes:
        """Pieces `[first, end)`, which lie side by side, in host memory."""
        return self._read(self.bounds[first], self.bounds[end])

    def frame(self) -> Bytes:
        """That of the header's origin, checked."""
        frame, origin = self._read(self.bounds[-1], self.size), self.header.origin
        if origin and f"{checksum(frame.data):016x}" != origin.frame_checksum:
            raise damaged("what it keeps of the original file fails its checksum")
        return frame

    def address(self, piece: int) -> int:
        """On the host or on a GPU."""
        return self.bounds[piece] + int(
            self._data.data_ptr() if self._on_gpu else self._data.ctypes.data
        )

    def _read(self, start: int, end: int) -> Bytes:
        return self._data[start:end].cpu().numpy() if self._on_gpu else self._data[start:end]
