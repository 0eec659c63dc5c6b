"""Where a container is written: a file, new bytes, or the caller's buffer on any device."""

import io
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from kvcodec.container.writer import Payload
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Buffer, address_of, as_bytes, flat_bytes, is_tensor
from kvcodec.runtime.device import DeviceBytes, pinned
from kvcodec.runtime.mappings import prefer_huge_pages

if TYPE_CHECKING:
    from torch.cuda import Stream

_STAGING_BYTES = 16 << 20  # of pinned memory, through which a GPU's bytes reach a file
_HEADROOM = 1.5  # New bytes get so many times the room that they seem to need.


class FileOutput:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, offset: int, data: Payload) -> None:
        self._file.seek(offset)
        if not isinstance(data, DeviceBytes):
            self._file.write(as_bytes(data).data)
            return
        import torch

        staging = pinned(min(data.size, _STAGING_BYTES), torch.uint8)
        for start in range(0, data.size, _STAGING_BYTES):
            size = min(data.size - start, _STAGING_BYTES)
            data.copy_to(staging.data_ptr(), start, size).synchronize()
            self._file.write(staging.numpy()[:size].data)

    def finish(self) -> None:
        self._file.flush()


class BytesOutput:
    """Fills a new `bytes` object in place. Room that is never written takes no memory.

    Attributes:
        expected: about the size of the whole, as far as that is known. It saves a copy.
    """

    def __init__(self, threads: int) -> None:
        self._threads, self.expected = threads, 0
        self._file, self._size = io.BytesIO(), 0

    def write(self, offset: int, data: Payload) -> None:
        end = offset + (data.size if isinstance(data, DeviceBytes) else len(data))
        if end > self._file.seek(0, io.SEEK_END):
            self._grow(int(_HEADROOM * max(end, self.expected)))
        if isinstance(data, DeviceBytes):
            with self._file.getbuffer() as view:
                address = address_of(as_bytes(view)) + offset
                data.copy_to(address, 0, data.size, self._threads).synchronize()
        else:
            FileOutput(self._file).write(offset, data)
        self._size = max(self._size, end)

    def finish(self) -> None:
        self._file.truncate(self._size)

    def result(self) -> bytes:
        return self._file.getvalue()

    def _grow(self, room: int) -> None:
        # A BytesIO takes over bytes that nobody else holds, and hands them back without a copy.
        smaller, self._file = self._file, io.BytesIO(bytes(room))
        with self._file.getbuffer() as view, smaller.getbuffer() as written:
            prefer_huge_pages(address_of(as_bytes(view)), room)
            view[: self._size] = written[: self._size]


class BufferOutput:
    def __init__(self, buffer: Buffer, threads: int = 1) -> None:
        self._buffer, self._threads = flat_bytes(buffer, writable=True), threads
        self._copying: set[Stream] = set()
        if is_tensor(self._buffer):  # it is on a GPU, where queued work may still be reading it
            import torch

            self._is_free = torch.cuda.current_stream(self._buffer.device).record_event()

    def write(self, offset: int, data: Payload) -> None:
        size = data.size if isinstance(data, DeviceBytes) else len(data)
        if offset + size > len(self._buffer):
            raise KVCodecError(
                f"the output buffer's {len(self._buffer):,} bytes are too few; see kvcodec.max_size"
            )
        if is_tensor(self._buffer):
            self._is_free.synchronize()
        if isinstance(data, DeviceBytes):
            copying = data.copy_to(address_of(self._buffer) + offset, 0, size, self._threads)
            data.stream.wait_stream(copying)
            self._copying.add(copying)
        elif is_tensor(self._buffer):
            import torch

            source = torch.tensor(np.frombuffer(data, np.uint8), device="cpu")
            with torch.inference_mode():  # in which the buffer may have been made
                self._buffer[offset : offset + size].copy_(source)
        else:
            self._buffer[offset : offset + size] = np.frombuffer(data, np.uint8)

    def finish(self) -> None:
        for stream in self._copying:
            stream.synchronize()
