"""What the coders' decoders have in common: how they are run, and how they report faults."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from kvcodec.coding.placement import Slots
from kvcodec.errors import KVCodecError, damaged
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import Progress, in_order

Job = tuple[int, int]


class Decoder(ABC):
    """Everything that decoding needs, ready on one device."""

    @abstractmethod
    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None: ...

    @abstractmethod
    def take_status(self) -> list[int]:
        """Waits, then gives and clears the faults and the digest."""

    def check(self) -> int:
        """Raises if a run since the last check failed. Returns the decode-only digest."""
        faults, digest = self.take_status()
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

    def run_jobs(
        self, decode: Callable[[Job], list[int]], jobs: Sequence[Job], progress: Progress | None
    ) -> None:
        """`decode` gives a job's faults and digest."""
        for done, status in enumerate(in_order(decode, jobs, self.threads), 1):
            self.record(*status)
            if progress:
                progress(done, len(jobs))

    def take_status(self) -> list[int]:
        status, self._status = self._status, [0, 0]
        return status


class CudaDecoder(DeviceWork, Decoder):
    def take_status(self) -> list[int]:
        self.wait()
        status: list[int] = self.status.tolist()
        if any(status):
            with self._torch.inference_mode():  # in which the plan may have been made
                self.status.copy_(self.status.new_zeros(2, device="cpu"))  # and waits for that
        return status
