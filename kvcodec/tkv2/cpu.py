"""TKV2 on the CPU: hands ranges of jobs to the C code, in threads."""

import os
from collections.abc import Iterator, Sequence

import numpy as np

from kvcodec.coding.decoder import CpuDecoder
from kvcodec.coding.placement import Slots, slot_map
from kvcodec.coding.rate import Setting
from kvcodec.coding.sources import Source
from kvcodec.container import Run, checksum
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import Bytes, Records
from kvcodec.runtime.native import checked, ffi, lib, pointer
from kvcodec.runtime.threads import Progress, in_order, split
from kvcodec.tkv2 import family
from kvcodec.tkv2.encoding import SUMMARY, Encoding, setting_fields
from kvcodec.tkv2.jobs import TILE_VALUES, WORK, Jobs, job_ranges
from kvcodec.tkv2.reading import Reading

PATHS = ("portable", "avx2", "avx512")  # as in native/api.h


def chosen_path() -> int:
    """The best instruction set, unless KVCODEC_CPU names a lesser one."""
    name, usable = os.environ.get("KVCODEC_CPU"), PATHS[: lib.best_path() + 1]
    if name and name not in usable:
        raise KVCodecError(f"KVCODEC_CPU is {brief(name)}; this processor has {', '.join(usable)}")
    return usable.index(name or usable[-1])


def _ranges(jobs: Jobs, threads: int) -> list[tuple[int, int]]:
    tiles = int(jobs.first_tiles[-1])
    # These values take a twentieth of the time that `split` reckons with.
    return job_ranges(jobs, split(0, tiles, tiles * TILE_VALUES // 2, threads))


class CpuEncoding(Encoding):
    def __init__(
        self,
        sources: Sequence[Source],
        span: int,
        lossless: bool,
        threads: int,
        tables: Sequence[bytes] = (),
    ) -> None:
        super().__init__(sources, span, lossless, tables)
        self._threads, self._path = threads, chosen_path()
        self._ranges = _ranges(self.jobs, threads)
        self._arrays: dict[str, Records] = {
            name: np.empty(size, np.uint8) for name, size in self.sizes.items()
        }
        self._arrays |= self.given | {"jobs": self.jobs.table, "pairs": self.jobs.pairs}
        self._arrays["family"] = family.encoding_table(lossless)
        self._arrays["class_bounds"] = family.class_bounds()
        self._work = np.zeros(1, WORK)
        for name, array in self._arrays.items():
            self._work[name] = array.ctypes.data
        self._work["slots"] = slot_map(self.slots)
        self._given = (pointer(self._work), pointer(self.places))
        measuring = lambda jobs: lib.tkv2_measure(self._path, *self._given, *jobs)  # noqa: E731
        if not self.given:
            list(in_order(measuring, self._ranges, threads))

    def summarise(self, setting: Setting) -> Records:
        self._work["setting"] = setting_fields(setting)
        for job in self.table_jobs.tolist():
            lib.tkv2_tabulate(*self._given, job)
        return self.checked(self._arrays["summaries"].view(SUMMARY))

    def contents(self, buffer: str) -> Bytes:
        return self._arrays[buffer]

    def coded_runs(self, setting: Setting) -> Iterator[Run]:
        if not self.given:
            self.summarise(setting)
        yield from in_order(lambda jobs: self._encode(setting, *jobs), self._ranges, self._threads)

    def _encode(self, setting: Setting, first: int, end: int) -> Run:
        tiles = int(self.jobs.first_tiles[end] - self.jobs.first_tiles[first])
        sizes, room = np.empty(end - first, np.int64), self.likely_room(setting) * (tiles + 1)
        while True:
            out = np.empty(room, np.uint8)
            status = lib.tkv2_encode(
                self._path, *self._given, first, end, pointer(out), room, pointer(sizes)
            )
            if checked(status) == lib.DONE:
                break
            if status != lib.NO_ROOM:
                raise KVCodecError("the cache changed while it was being compressed")
            room *= 4
        ends = self.checked_sizes(sizes).cumsum().tolist()
        checksums = [checksum(out[a:b].data) for a, b in zip([0, *ends], ends, strict=False)]
        return Run(out[: ends[-1]], sizes.tolist(), checksums)


class CpuTiles(CpuDecoder):
    def __init__(self, selection: Selection, threads: int, lasting: bool) -> None:
        super().__init__(threads)
        reading = Reading(selection)
        self._runs = [_own(selection, *run, lasting) for run in reading.runs]
        starts = np.array([run.ctypes.data for run in self._runs] or [0])
        shifts = starts - starts[0] - reading.offsets[reading.run_starts[: len(starts)]]
        offsets = reading.offsets[:-1] + np.repeat(
            shifts[: len(self._runs)], np.diff(reading.run_starts)
        )
        self._jobs = reading.jobs._replace(table=reading.job_table(offsets))
        self._work = np.zeros(1, WORK)
        self._work["bytes"], self._work["setting"]["lossless"] = starts[0], reading.lossless
        self._work["jobs"], self._work["pairs"] = (
            self._jobs.table.ctypes.data,
            self._jobs.pairs.ctypes.data,
        )
        self._work["family"] = family.decoding_table(reading.lossless).ctypes.data

    def run(
        self, places: Records, slots: Slots | None, decode_only: bool, progress: Progress | None
    ) -> None:
        work, path = self._work.copy(), chosen_path()
        work["slots"], work["decode_only"] = slot_map(slots), decode_only

        def decode(jobs: tuple[int, int]) -> list[int]:
            status = ffi.new("uint32_t[2]")
            lib.tkv2_decode(path, pointer(work), pointer(places), *jobs, status)
            return list(status)

        self.run_jobs(decode, _ranges(self._jobs, self.threads), progress)

    def stages(self, places: Records, slots: Slots | None, decode_only: bool) -> Iterator[int]:
        """As on a GPU, but in one stage."""
        self.run(places, slots, decode_only, None)
        yield len(places)


def _own(selection: Selection, chunk: int, first: int, end: int, lasting: bool) -> Bytes:
    """Pieces that are aligned, and that the caller cannot change while a plan still needs them."""
    stored = selection.containers[chunk]
    pieces = stored.pieces(first, end)
    return pieces.copy() if pieces.ctypes.data % 8 or (lasting and not stored.frozen) else pieces
