"""GPU memory and streams, borrowed from torch and kept safe whichever streams the caller uses."""

import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.threads import made_once

if TYPE_CHECKING:
    import torch

# How many arrays a launch can carry. The first is cheap to pass; the second takes nearly all of
# the 32 KB that parameters may have.
PLACE_CAPACITIES = (64, 496)
_SMALL_COPY_BYTES = 1 << 16
CHECKSUM_THREADS = 1024  # as in gpu/common/xxh3.cuh


def on_device(device: str, table: Records) -> Any:
    """A table's bytes as an int32 tensor, ready for use on any stream."""
    import torch

    return torch.tensor(table.reshape(-1).view(np.int32), device=device)


def pinned(count: int, dtype: "torch.dtype") -> "torch.Tensor":
    """Host memory that a GPU copies to and from without waiting."""
    import torch

    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


@made_once
def copy_stream(device: str) -> Any:
    """For transfers that overlap the kernels on the caller's stream."""
    return sys.modules["torch"].cuda.Stream(device)


class Fetched(NamedTuple):
    """Words on their way to the host."""

    words: Any
    arrived: Any

    def result(self) -> Records:
        self.arrived.synchronize()
        return self.words.numpy()


class DeviceWork:
    """The memory of one encode or decode, of `places` arrays."""

    def __init__(self, device: str, places: int) -> None:
        self._torch = sys.modules["torch"]
        self.device = device
        self._index = int(device.removeprefix("cuda:"))
        self._capacity = PLACE_CAPACITIES[places > PLACE_CAPACITIES[0]]
        self.defines = (f"PLACES={self._capacity}",)
        self.stream = self._torch.cuda.current_stream(self._index)
        self._captured = False
        self._buffers: list[Any] = []

    def temporary(self, size: int) -> Any:
        try:
            return self._torch.empty(
                -(-size // 4) or 1, dtype=self._torch.int32, device=self._index
            )
        except self._torch.OutOfMemoryError:
            raise KVCodecError(
                f"{self.device} has no room for {size:,} more bytes; take fewer tokens"
            ) from None

    def allocate(self, size: int) -> Any:
        self._buffers.append(self.temporary(size))
        return self._buffers[-1]

    def upload(self, tables: Sequence[Records]) -> list[int]:
        """Copies small tables, and a clear status, in one transfer. Gives their addresses."""
        offsets = [256]
        for table in tables:
            offsets.append(offsets[-1] + -(-table.nbytes // 256) * 256)
        size = offsets[-1]
        # The driver takes a small copy over at once. A large one needs pinned memory not to wait.
        small = size <= _SMALL_COPY_BYTES
        staging = None if small else pinned(size // 4, self._torch.int32)
        view = np.empty(size, np.uint8) if staging is None else staging.numpy().view(np.uint8)
        view[:8] = 0
        for table, offset in zip(tables, offsets, strict=False):
            view[offset : offset + table.nbytes] = table.reshape(-1).view(np.uint8)
        self._tables = self.allocate(size)
        self.status_address = address = self._tables.data_ptr()
        if staging is None:
            cuda.copy(self.device, address, view.ctypes.data, size, self.stream.cuda_stream)
        else:
            self._tables.copy_(staging, non_blocking=True)
        return [address + offset for offset in offsets[:-1]]

    @property
    def status(self) -> Any:
        """Two words, made by the last `upload`: faults, and the decode-only digest."""
        return self._tables[:2]

    def fetch(self, words: Any) -> Fetched:
        host = pinned(len(words), words.dtype)
        return Fetched(host.copy_(words, non_blocking=True), self.stream.record_event())

    def lend_to(self, stream: Any) -> None:
        """Keeps the memory from being reused before `stream` is done with it."""
        for buffer in self._buffers:
            buffer.record_stream(stream)

    def enter_stream(self) -> int:
        """The caller's current stream, ordered after the work so far."""
        stream = self._torch.cuda.current_stream(self._index)
        if self._torch.cuda.is_current_stream_capturing():
            self._captured = True
        elif stream != self.stream:
            stream.wait_stream(self.stream)
            self.lend_to(stream)
            self.stream = stream
        return int(stream.cuda_stream)

    def wait(self) -> None:
        if self._captured:  # a graph may have been replayed on any stream
            self._torch.cuda.synchronize(self._index)
        self.stream.synchronize()

    def windows(self, places: Records) -> Iterator[tuple[int, Records]]:
        """The `Places` parameter of each launch. There is one unless the model is very deep."""
        size = self._capacity * places.itemsize
        for first in range(0, len(places), self._capacity):
            given = places[first : first + self._capacity].tobytes()
            yield first, np.frombuffer(given.ljust(size, b"\0"), np.uint8)
