"""Where a container is written: a file, or the caller's buffer on the host or on a GPU."""

from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from kvcodec.container.writer import Payload
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Buffer, address_of, as_bytes, flat_bytes, is_tensor
from kvcodec.runtime.device import DeviceBytes, pinned

if TYPE_CHECKING:
    from torch.cuda import Stream

_STAGING_BYTES = 16 << 20  # of pinned memory, through which a GPU's bytes reach a file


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


class BufferOutput:
    def __init__(self, buffer: Buffer) -> None:
        self._buffer = flat_bytes(buffer, writable=True)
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
            copying = data.copy_to(address_of(self._buffer) + offset, 0, size)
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
