"""What the coders' decoders have in common: how they are run, and how they report faults."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvcodec._native import lib
from kvcodec.arrays import Records
from kvcodec.errors import KVCodecError, damaged
from kvcodec.placement import PLACE, Slots
from kvcodec.threads import Progress

# How many destinations a launch can carry. The first fits the parameter space that is cheap to
# fill; the second takes nearly all 32 KB.
PLACE_CAPACITIES = (64, 496)


class Decoder(ABC):
    """Everything that decoding needs, ready on one device."""

    @abstractmethod
    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None: ...

    @abstractmethod
    def _take_status(self) -> list[int]:
        """Waits, then gives and clears the faults and the digest."""

    def check(self) -> int:
        """Raises if a run since the last check failed. Returns the decode-only digest."""
        faults, digest = self._take_status()
        if faults & lib.FAULT_STREAM:
            raise damaged("a coded stream is inconsistent, so its output must not be used")
        if faults & lib.FAULT_SLOT:
            raise KVCodecError(
                "a slot lies beyond the destination's pages; its row was not written"
            )
        if faults & lib.FAULT_OVERFLOW:
            raise KVCodecError(
                "decoded values are beyond the range of the output type; use bfloat16 or float32"
            )
        return digest % 2**32


class CpuDecoder(Decoder):
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._status = [0, 0]

    def record(self, faults: int, digest: int) -> None:
        self._status = [self._status[0] | faults, self._status[1] + digest]

    def _take_status(self) -> list[int]:
        status, self._status = self._status, [0, 0]
        return status


class CudaDecoder(Decoder):
    """Owns device memory, and keeps it safe whichever streams the caller works on."""

    def __init__(self, device: str, places: int) -> None:
        import torch

        self.device = device
        self.capacity = PLACE_CAPACITIES[places > PLACE_CAPACITIES[0]]
        self._cuda = torch.cuda
        self._stream = torch.cuda.current_stream(device)
        self._captured = False
        self.status = torch.zeros(2, dtype=torch.int32, device=device)
        self._buffers = [self.status]

    def allocate(self, size: int) -> Any:
        self._buffers.append(self.status.new_empty(-(-size // 4) or 1))
        return self._buffers[-1]

    def upload(self, tables: Sequence[Records]) -> list[int]:
        """Copies small tables in one transfer, and gives their addresses."""
        import torch

        offsets = np.cumsum([0] + [-(-table.nbytes // 256) * 256 for table in tables]).tolist()
        staged = torch.empty(offsets[-1] // 4 or 1, dtype=torch.int32, pin_memory=True)
        view = staged.numpy().view(np.uint8)
        for table, offset in zip(tables, offsets, strict=False):
            view[offset : offset + table.nbytes] = table.reshape(-1).view(np.uint8)
        address = self.allocate(offsets[-1]).copy_(staged, non_blocking=True).data_ptr()
        return [address + offset for offset in offsets[:-1]]

    def enter_stream(self) -> int:
        """The caller's current stream, ordered after this decoder's earlier work."""
        stream = self._cuda.current_stream(self.device)
        if self._cuda.is_current_stream_capturing():
            self._captured = True
        elif stream != self._stream:
            stream.wait_stream(self._stream)
            for buffer in self._buffers:
                buffer.record_stream(stream)
            self._stream = stream
        return int(stream.cuda_stream)

    def wait(self) -> None:
        self._stream.synchronize()

    def windows(self, places: Records) -> Iterator[tuple[int, Records]]:
        """The `Places` parameter of each launch. There is one unless the model is very deep."""
        for first in range(0, len(places), self.capacity):
            window = np.zeros(self.capacity, PLACE)
            window[: len(places) - first] = places[first : first + self.capacity]
            yield first, window

    def _take_status(self) -> list[int]:
        if self._captured:  # a graph may have been replayed on any stream
            self._cuda.synchronize(self.device)
        with self._cuda.stream(self._stream):
            status: list[int] = self.status.tolist()
            if any(status):
                self.status.zero_()
                self.wait()
        return status
