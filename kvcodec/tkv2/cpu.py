"""TKV2 on the CPU: hands ranges of jobs to the C code, in threads."""

import os
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from kvcodec.coding.decoder import CpuDecoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.pieces import HostPieces
from kvcodec.coding.placement import slot_map
from kvcodec.coding.rate import Setting
from kvcodec.coding.sources import Source
from kvcodec.container import Run, checksum
from kvcodec.container.pieces import needed_pieces, piece_sizes
from kvcodec.container.selection import Selection
from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arrays import Bytes, Records, Words
from kvcodec.runtime.native import checked, ffi, fill, lib, new_struct, pointer, struct_dtype
from kvcodec.runtime.threads import Job, Progress, in_order, split
from kvcodec.tkv2 import family
from kvcodec.tkv2.batching import job_ranges
from kvcodec.tkv2.decoding import checked_offsets, decoding_jobs
from kvcodec.tkv2.encoding import SUMMARY, ArrayErrors, Encoding, Mode, likely_room, setting_fields
from kvcodec.tkv2.jobs import TILE_VALUES, Jobs
from kvcodec.tkv2.stored import outgrown

PATHS = ("portable", "avx2", "avx512")  # as in native/api.h
_ERRORS = struct_dtype("Tkv2Errors")


def chosen_path() -> int:
    """Returns the best instruction set, unless KVCODEC_CPU names a lesser one."""
    name, usable = os.environ.get("KVCODEC_CPU"), PATHS[: lib.best_path() + 1]
    if name and name not in usable:
        raise KVCodecError(f"KVCODEC_CPU is {brief(name)}; this processor has {', '.join(usable)}")
    return usable.index(name or usable[-1])


def _thread_ranges(jobs: Jobs, threads: int) -> list[Job]:
    tiles = int(jobs.first_tiles[-1])
    # TKV2 is faster than the coder that `split` reckons with, so its values count half.
    tile_ranges = split(0, tiles, tiles * TILE_VALUES // 2, threads)
    return job_ranges(jobs.first_tiles, [first for first, _ in tile_ranges[1:]])


class CpuEncoding(Encoding):
    def __init__(self, sources: Sequence[Source], mode: Mode, threads: int) -> None:
        super().__init__(sources, mode)
        self._threads, self._path = threads, chosen_path()
        self._ranges = _thread_ranges(self.jobs, threads)
        self._buffers: dict[str, Records] = {
            **{name: np.empty(size, np.uint8) for name, size in self.buffer_sizes.items()},
            "jobs": self.jobs.table,
            "pairs": self.jobs.pairs,
            "family": family.encoding_table(mode.lossless),
            "class_bounds": family.class_bounds(),
        }
        self.addresses = {name: buffer.ctypes.data for name, buffer in self._buffers.items()}
        self._work = new_struct("Tkv2Work", slots=slot_map(self.slots), **self.addresses)
        self._arguments = (pointer(self._work), pointer(self.places))
        self._errors: Records | None = None  # of each job's piece, if they are tracked
        list(in_order(self._measure, self._ranges, threads))

    def _measure(self, jobs: Job) -> None:
        lib.tkv2_measure(self._path, *self._arguments, *jobs)

    def summarise(self, setting: Setting) -> Records:
        fill(self._work, setting=setting_fields(setting))
        for job in self.table_jobs.tolist():
            lib.tkv2_tabulate(*self._arguments, job)
        return self.checked(self._buffers["summaries"].view(SUMMARY))

    def contents(self, buffer: str) -> Bytes:
        return self._buffers[buffer]

    def track_errors(self) -> None:
        """Makes the runs that follow measure their errors, which takes some more time."""
        self._errors = np.zeros(len(self.jobs.table), _ERRORS)

    def errors(self) -> list[ArrayErrors]:
        """Returns each array's, once all runs have been taken after `track_errors`."""
        assert self._errors is not None
        spreads = self.contents("summaries").view(SUMMARY)["spread"]
        squares = np.add.reduceat(self._errors["squares"], self.table_jobs)
        largest = np.maximum.reduceat(self._errors["largest"], self.table_jobs)
        return list(map(ArrayErrors, spreads.tolist(), squares.tolist(), largest.tolist()))

    def coded_runs(self, setting: Setting) -> Iterator[Run]:
        self.summarise(setting)
        yield from in_order(lambda jobs: self._encode(setting, *jobs), self._ranges, self._threads)

    def _encode(self, setting: Setting, first: int, end: int) -> Run:
        tiles = int(self.jobs.first_tiles[end] - self.jobs.first_tiles[first])
        sizes = np.empty(end - first, np.int64)
        room = likely_room(setting, self.arrays) * (tiles + 1)
        errors = ffi.NULL if self._errors is None else pointer(self._errors[first:end])
        while True:
            out = np.empty(room, np.uint8)
            status = lib.tkv2_encode(
                self._path, *self._arguments, first, end, pointer(out), room, pointer(sizes), errors
            )
            if checked(status) == lib.DONE:
                break
            if status != lib.NO_ROOM:
                raise KVCodecError("the cache changed while it was being compressed")
            room *= 4
        if self._errors is not None:
            # `runs` replaces these by stored pieces, which are exact.
            self._errors[first:end][outgrown(sizes, self.jobs, first)] = 0
        bounds = [0, *sizes.cumsum().tolist()]
        checksums = [checksum(out[start:stop].data) for start, stop in pairwise(bounds)]
        return Run(out[: bounds[-1]], self.checked_sizes(sizes.tolist()), checksums)


def decoding_work(jobs: Jobs, lossless: bool) -> Records:
    """Returns a decoder's Tkv2Work, without its `bytes`. It points into `jobs`."""
    return new_struct(
        "Tkv2Work",
        jobs=jobs.table.ctypes.data,
        pairs=jobs.pairs.ctypes.data,
        family=family.decoding_table(lossless).ctypes.data,
        setting={"lossless": lossless},
    )


class CpuTileDecoder(CpuDecoder):
    """Decodes the pieces where they lie, which jobs give as offsets from the first."""

    def __init__(self, selection: Selection, options: DecodingOptions) -> None:
        super().__init__(options.threads)
        decoding, needed = decoding_jobs(selection), needed_pieces(selection)
        sizes = piece_sizes(selection, needed)
        self._pieces = pieces = HostPieces(
            selection, needed, checked_offsets(sizes, decoding.min_sizes), options
        )
        self._jobs = decoding.jobs._replace(table=decoding.table_for(pieces.offsets, sizes))
        self._work = fill(decoding_work(self._jobs, decoding.lossless), bytes=pieces.base)

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        (places, slots, decode_only), path = destination, chosen_path()
        work = fill(self._work.copy(), slots=slot_map(slots), decode_only=decode_only)

        def decode(jobs: Job, status: Words) -> None:
            lib.tkv2_decode(path, pointer(work), pointer(places), *jobs, pointer(status))

        self.run_jobs(decode, _thread_ranges(self._jobs, self.threads), progress)

    def stages(self, destination: Destination) -> Iterator[int]:
        """Does what `CudaTileDecoder.stages` does, in one stage."""
        self.run(destination)
        yield len(destination.places)
