"""The stages of mixing on the CPU: hands ranges of tasks to the C code, in threads."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from kvcodec.container.writer import Payload
from kvcodec.mixing.stages import Batch, Matrix, Stages, out_of_memory
from kvcodec.mixing.tables import BLOCK, REFLECTORS, STRIP
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import Records, address_of
from kvcodec.runtime.native import checked, ffi, lib, new_struct, pointer
from kvcodec.runtime.threads import Crew, Job, split
from kvcodec.tkv2.cpu import chosen_path
from kvcodec.tkv2.jobs import LANES


class CpuStages(Stages):
    device, item, row_tasks = "cpu", 4, 1
    basis_elements = 2 * REFLECTORS * BLOCK

    def __init__(self, threads: int) -> None:
        self.threads, self._path = threads, chosen_path()
        self._crew = Crew(threads)
        self._tables: list[Records] = []
        self._faults = self._digest = 0

    def working(self) -> AbstractContextManager[object]:
        return self._crew

    def buffer(self, size: int) -> Matrix:
        try:  # Pages that are never written cost nothing, and zeros are no slow denormals.
            return np.zeros(ceil_div(size, 8) * 2, np.int32)
        except MemoryError:
            raise out_of_memory() from None

    def elements(self, count: int) -> Matrix:
        return self.floats(self.buffer(4 * count))

    def floats(self, buffer: Matrix) -> Matrix:
        return np.asarray(buffer).view(np.float32)

    def stride_for(self, columns: int) -> int:
        """Products take 32 columns at a time. Rows a power of two apart would share cache sets."""
        return round_up(columns, 2 * LANES) + LANES

    def upload(self, tables: Sequence[Records]) -> list[int]:
        self._tables += tables
        return list(map(address_of, tables))

    def overwrite(self, buffer: Matrix, table: Records) -> None:
        np.asarray(buffer)[: table.nbytes // 4] = table.view(np.int32)

    def fetch(self, buffer: Matrix) -> Callable[[], Records]:
        copy = np.array(buffer)
        return lambda: copy

    def payload(self, buffer: Matrix, size: int) -> Payload:
        return np.asarray(buffer).view(np.uint8)[:size].copy()

    def run(self, stage: int, launch: Records, tasks: int, places: Records | None = None) -> None:
        given = (
            self._path,
            stage,
            pointer(launch),
            ffi.NULL if places is None else pointer(places),
        )

        def run_tasks(job: Job) -> list[int]:
            checked(lib.mix_stage(*given, *job, pointer(status := np.zeros(2, np.uint32))))
            return status.tolist()

        values = tasks * launch["height"].item() * STRIP  # A task takes about as long as a strip.
        jobs = split(0, tasks, values, self.threads)
        for faults, digest in self._crew.run(run_tasks, jobs):
            self._faults, self._digest = self._faults | faults, self._digest + digest

    def build_bases(self, batch: Batch) -> None:
        target = {"data": address_of(batch.bases)}
        batch.run(lib.MIX_BUILD_BASIS, target=target)

    def mix(self, batch: Batch, source: Matrix, target: Matrix, *, inverse: bool) -> None:
        batch.run(
            lib.MIX_REFLECT,
            units=ceil_div(source.shape[1], LANES),
            source=batch.described(source),
            target=batch.described(target),
            scratch=address_of(batch.bases),
            inverse=inverse,
        )

    def add_to_gram(self, batch: Batch, rows: Matrix, gram: Matrix, share: float) -> None:
        layer = new_struct("MixLayer", width=rows.shape[1])
        matrices = {"source": batch.described(rows), "target": batch.described(gram)}
        units = ceil_div(batch.height, LANES)
        batch.run(lib.MIX_GRAM, range(1), units, None, address_of(layer), **matrices)

    def take_status(self) -> list[int]:
        status, self._faults, self._digest = [self._faults, self._digest], 0, 0
        return status
