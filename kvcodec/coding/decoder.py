"""What the coders' decoders have in common: how they are run, and how they report faults."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from kvcodec.coding.placement import Slots
from kvcodec.errors import KVCodecError, damaged
from kvcodec.runtime.arrays import Records, Words
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import Job, Progress, in_order

Decode: TypeAlias = Callable[[Job, Words], object]


class Destination(NamedTuple):
    """Where one run of a decoder puts its rows."""

    places: Records  # a Place struct for each selected array
    slots: Slots | None = None
    decode_only: bool = False  # store nothing, but add the values to the digest


class Decoder(ABC):
    """Everything that decoding needs, ready on one device.

    Runs report through a *status* of two words: the `FAULT_` flags, and the decode-only digest.
    """

    @abstractmethod
    def run(self, destination: Destination, progress: Progress | None = None) -> None: ...

    @abstractmethod
    def take_status(self) -> list[int]:
        """Waits for the runs so far, and then returns and clears their status."""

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
        self._faults = self._digest = 0

    def run_jobs(self, decode: Decode, jobs: Sequence[Job], progress: Progress | None) -> None:
        """Calls `decode` in threads, with each job and a clear status for C to fill in."""

        def status_of(job: Job) -> list[int]:
            decode(job, status := np.zeros(2, np.uint32))
            return status.tolist()

        for done, (faults, digest) in enumerate(in_order(status_of, jobs, self.threads), 1):
            self._faults, self._digest = self._faults | faults, self._digest + digest
            if progress:
                progress(done, len(jobs))

    def run_once(self, decode: Callable[[Words], object]) -> None:
        self.run_jobs(lambda _, status: decode(status), [(0, 1)], progress=None)

    def take_status(self) -> list[int]:
        status, self._faults, self._digest = [self._faults, self._digest], 0, 0
        return status


class CudaDecoder(DeviceWork, Decoder):
    """A decoder that owns its memory on a GPU."""
