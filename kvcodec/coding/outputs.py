"""Where a container is written: a file, or the caller's buffer on the host or on a GPU."""

from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Bytes, as_bytes, check_byte_tensor, device_of, is_tensor
from kvcodec.runtime.device import copy_stream, pinned

_STAGING_BYTES = 16 << 20


class DeviceBytes(NamedTuple):
    """The first `size` bytes of a CUDA tensor. They are complete, but `stream` will reuse them."""

    tensor: Any
    size: int
    stream: Any

    def on_host(self) -> Bytes:
        data = np.empty(self.size, np.uint8)
        self.copy_to(data.ctypes.data, 0, self.size).synchronize()
        return data

    def copy_to(self, address: int, start: int, size: int) -> Any:
        """Queues a copy beside `stream`'s work, and gives the stream that it is on."""
        device = device_of(self.tensor)
        copying = copy_stream(device)
        cuda.copy(device, address, self.tensor.data_ptr() + start, size, copying.cuda_stream)
        return copying


class Output(Protocol):
    def write(self, offset: int, data: Any) -> None:
        """`data` is a host buffer or `DeviceBytes`."""

    def finish(self) -> None:
        """Returns once all has arrived."""


class FileOutput:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, offset: int, data: Any) -> None:
        self._file.seek(offset)
        if not isinstance(data, DeviceBytes):
            self._file.write(data)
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
    def __init__(self, buffer: Any) -> None:
        self._on_gpu = is_tensor(buffer) and device_of(buffer) != "cpu"
        self._buffer: Any = (
            check_byte_tensor(buffer) if self._on_gpu else as_bytes(buffer, writable=True)
        )
        self._streams: set[Any] = set()
        if self._on_gpu:  # queued work may still be reading it
            import torch

            self._free = torch.cuda.current_stream(buffer.device).record_event()

    def write(self, offset: int, data: Any) -> None:
        size = data.size if isinstance(data, DeviceBytes) else len(data)
        if offset + size > len(self._buffer):
            raise KVCodecError(
                f"the output buffer's {len(self._buffer):,} bytes are too few; see kvcodec.max_size"
            )
        if self._on_gpu:
            self._free.synchronize()
        if isinstance(data, DeviceBytes):
            address = self._buffer.data_ptr() if self._on_gpu else self._buffer.ctypes.data
            copying = data.copy_to(address + offset, 0, size)
            data.stream.wait_stream(copying)
            self._streams.add(copying)
        elif self._on_gpu:
            import torch

            source = torch.tensor(np.frombuffer(data, np.uint8), device="cpu")
            with torch.inference_mode():  # in which the buffer may have been made
                self._buffer[offset : offset + size].copy_(source)
        else:
            self._buffer[offset : offset + size] = np.frombuffer(data, np.uint8)

    def finish(self) -> None:
        for stream in self._streams:
            stream.synchronize()
