"""GPU memory and streams, borrowed from torch and kept safe whichever streams the caller uses."""

import sys
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda, staging
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import Bytes, Records, device_of
from kvcodec.runtime.native import copied, fill
from kvcodec.runtime.threads import made_once

if TYPE_CHECKING:
    import torch

# How many arrays a launch can carry. The first is cheap to pass; the second takes nearly all of
# the 32 KB that parameters may have.
PLACE_CAPACITIES = (64, 496)
CHECKSUM_THREADS = 1024  # as in gpu/common/xxh3.cuh
_SMALL_COPY_BYTES = 1 << 16  # the driver takes so much over at once, even from pageable memory
_TABLE_ALIGNMENT = 256  # as that of an allocation
_STATUS_BYTES = 8


def on_device(device: str, table: Records) -> "torch.Tensor":
    """Returns a table's bytes as an int32 tensor, ready for use on any stream."""
    import torch

    return torch.tensor(table.reshape(-1).view(np.int32), device=device)


def pinned(count: int, dtype: "torch.dtype") -> "torch.Tensor":
    """Returns host memory that a GPU copies to and from without waiting."""
    import torch

    return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


@made_once
def copy_stream(device: str, direction: Literal["upload", "download"]) -> "torch.cuda.Stream":
    """Returns a stream for transfers that overlap kernels, and those in the other direction."""
    return sys.modules["torch"].cuda.Stream(device)


def table_offsets(sizes: Sequence[int]) -> list[int]:
    """Returns where each table lies in an upload that starts with a status, and then its end."""
    return list(accumulate(round_up(size, _TABLE_ALIGNMENT) for size in (_STATUS_BYTES, *sizes)))


def place_groups(places: Records, capacity: int) -> dict[int, Bytes]:
    """Returns the `Places` parameter of each launch, by the number of its first place."""
    size, firsts = capacity * places.itemsize, range(0, len(places), capacity)
    groups = {first: places[first : first + capacity].tobytes() for first in firsts}
    return {
        first: np.frombuffer(data.ljust(size, b"\0"), np.uint8) for first, data in groups.items()
    }


class Download(NamedTuple):
    """Words on their way to the host."""

    words: "torch.Tensor"
    arrived: "torch.cuda.Event"

    def result(self) -> Records:
        self.arrived.synchronize()
        return self.words.numpy()


class DeviceBytes(NamedTuple):
    """Some bytes of a CUDA tensor. They are complete, but `stream` will reuse them."""

    tensor: "torch.Tensor"
    size: int
    stream: "torch.cuda.Stream"
    offset: int = 0

    def kept(self) -> "DeviceBytes":
        """Returns a copy on the GPU that nothing will reuse."""
        data = self.tensor.view(sys.modules["torch"].uint8)[self.offset :][: self.size].clone()
        self.stream.synchronize()
        return DeviceBytes(data, self.size, self.stream)

    def on_host(self) -> Bytes:
        data = np.empty(self.size, np.uint8)
        self.copy_to(data.ctypes.data, 0, self.size).synchronize()
        return data

    def copy_to(self, address: int, start: int, size: int, threads: int = 1) -> "torch.cuda.Stream":
        """Queues a copy beside `stream`'s work, and returns the stream that it is on.

        Several `threads` speed up a large copy to pageable memory.
        """
        device = device_of(self.tensor)
        copying, source = copy_stream(device, "download"), self.tensor.data_ptr() + self.offset
        transfer = staging.Transfer(address, source + start, size)
        staging.copy(device, [transfer], copying.cuda_stream, threads, to_gpu=False)
        return copying


class DeviceWork:
    """Owns the GPU memory of one encode or decode of `places` arrays, and orders its launches."""

    def __init__(self, device: str, places: int) -> None:
        self._torch = sys.modules["torch"]
        self.device = device
        self.index = int(device.removeprefix("cuda:"))
        few, many = PLACE_CAPACITIES
        self._capacity = few if places <= few else many
        self.defines = (f"PLACES={self._capacity}",)
        self.stream: torch.cuda.Stream = self._torch.cuda.current_stream(self.index)
        self._captured = False
        self._buffers: list[torch.Tensor] = []

    def temporary(self, size: int) -> "torch.Tensor":
        """Returns at least `size` bytes as int32, for use on the current stream alone."""
        try:
            words = max(ceil_div(size, 4), 1)
            return self._torch.empty(words, dtype=self._torch.int32, device=self.index)
        except self._torch.OutOfMemoryError:
            raise KVCodecError(
                f"{self.device} has no room for {size:,} more bytes; take fewer tokens"
            ) from None

    def allocate(self, size: int) -> "torch.Tensor":
        """Returns memory that lasts as long as this object, on whichever streams it then runs."""
        self._buffers.append(self.temporary(size))
        return self._buffers[-1]

    def upload(self, tables: Sequence[Records]) -> list[int]:
        """Copies small tables, and a clear status, in one transfer. Returns their addresses."""
        *offsets, size = table_offsets([table.nbytes for table in tables])
        host = None if size <= _SMALL_COPY_BYTES else pinned(size // 4, self._torch.int32)
        view = np.empty(size, np.uint8) if host is None else host.numpy().view(np.uint8)
        view[:_STATUS_BYTES] = 0
        for table, offset in zip(tables, offsets, strict=True):
            view[offset : offset + table.nbytes] = table.reshape(-1).view(np.uint8)
        self._tables = self.allocate(size)
        self.status_address = address = self._tables.data_ptr()
        if host is None:
            cuda.copy(self.device, address, view.ctypes.data, size, self.stream.cuda_stream)
        else:
            self._tables.copy_(host, non_blocking=True)
        return [address + offset for offset in offsets]

    def overwrite(self, buffer: "torch.Tensor", table: Records) -> None:
        """Queues a copy of a table into the start of a buffer, without waiting for the stream."""
        host = pinned(table.nbytes // 4, self._torch.int32)
        host.numpy()[:] = table.view(np.int32)
        buffer[: len(host)].copy_(host, non_blocking=True)

    @property
    def status(self) -> "torch.Tensor":
        """Two words, made by the last `upload`: faults, and the decode-only digest."""
        return self._tables[:2]

    def fetch(self, words: "torch.Tensor") -> Download:
        host = pinned(len(words), words.dtype)
        return Download(host.copy_(words, non_blocking=True), self.stream.record_event())

    def lend_to(self, stream: "torch.cuda.Stream") -> None:
        """Keeps the memory from being reused before `stream` is done with it."""
        for buffer in self._buffers:
            buffer.record_stream(stream)

    def enter_stream(self) -> int:
        """Orders the caller's current stream after the work so far, and returns its handle."""
        stream = self._torch.cuda.current_stream(self.index)
        if self._torch.cuda.is_current_stream_capturing():
            self._captured = True
        elif stream != self.stream:
            stream.wait_stream(self.stream)
            self.lend_to(stream)
            self.stream = stream
        return int(stream.cuda_stream)

    def wait(self) -> None:
        if self._captured:  # a graph may have been replayed on any stream
            self._torch.cuda.synchronize(self.index)
        self.stream.synchronize()

    def take_status(self) -> list[int]:
        """Waits for the work so far, and then returns and clears its status."""
        if self._captured:
            self.wait()
        # The copy queues up behind the work, so that one wait serves for both.
        words, stream = pinned(2, self._torch.int32), self.stream
        try:
            cuda.copy(
                self.device, words.data_ptr(), self.status_address, words.nbytes, stream.cuda_stream
            )
        finally:
            stream.synchronize()  # The copy must not outlast its buffer.
        status = [word % 2**32 for word in words.tolist()]
        if any(status):
            with self._torch.inference_mode():  # in which the plan may have been made
                self.status.copy_(self.status.new_zeros(2, device="cpu"))  # and waits for that
        return status

    def launch_for(
        self, places: Records, kernel: cuda.Kernel, grid: cuda.Grid, stream: int, *structs: Records
    ) -> None:
        """Queues a kernel whose parameters are `structs` and then the `Places`."""
        self.prepared_for(places, kernel, grid, stream, *structs)()

    def prepared_for(
        self, places: Records, kernel: cuda.Kernel, grid: cuda.Grid, stream: int, *structs: Records
    ) -> Callable[[], None]:
        """Returns a call that does what `launch_for` would, with the first struct as it is now.

        A model with more arrays than one launch can carry takes several. The first struct's
        `first_place` tells each which arrays are its own.
        """
        groups = place_groups(places, self._capacity) if grid.blocks else {}
        launches = [
            (fill(copied(structs[0]), first_place=first_place), *structs[1:], group)
            for first_place, group in groups.items()
        ]

        def queue() -> None:
            for parameters in launches:
                kernel.launch(grid, stream, *parameters)

        return queue
