"""Codes a cache's arrays on the GPU that holds them, to the bytes that the CPU would write.

A kernel measures all arrays. The host then chooses each array's step and makes its header, with the
code that it uses on the CPU. The lanes are coded in batches (cuda_batch.py), which bounds the
memory, and lets the host prepare one batch, and the bus carry another, while the GPU codes a third.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import compress

import numpy as np

from kvcodec.coding.placement import pairs_of, slot_map
from kvcodec.coding.small_rows import SurveyedArray
from kvcodec.coding.sources import Source, source_places
from kvcodec.container import Run
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Bytes, Records
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import fill, joined, lib, new_struct, pointer, struct_dtype
from kvcodec.tkv1.blocks import TALLIES_PER_SQUARED_STEP, BlockEncoder
from kvcodec.tkv1.cuda_batch import (
    KERNELS,
    Batch,
    Job,
    MeasuredArrays,
    Part,
    PieceBuffer,
    warp_for_each,
)
from kvcodec.tkv1.layout import in_runs
from kvcodec.tkv1.prior import prior
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.steps import BLOCK, PIECE_BLOCKS, Request, StepChoice

# At the default lane width, so many values are about as many lanes as an H100 runs at once. Fewer
# would take no less time, since a lane is serial.
BATCH_VALUES = 1 << 27
_MEASURING_THREADS = 64  # as in the kernel's launch bounds
_ARRAY = struct_dtype("Tkv1Array")
_MOMENTS = ("mean", "c0", "c1", "peak")  # the fields of a Tkv1Moments


def batches_of(arrays: Sequence[ArrayLayout], max_values: int) -> list[list[Part]]:
    """Groups whole arrays. One that is too large for a batch is cut between its pieces."""
    batches: list[list[Part]] = []
    room = 0
    for index, array in enumerate(arrays):
        # A short block counts in full, since its lanes have as many models.
        blocks, block_values = ceil_div(array.tokens, BLOCK), array.heads * array.dim * BLOCK
        at_once = max(max_values // (block_values * PIECE_BLOCKS), 1) * PIECE_BLOCKS
        for first in range(0, blocks, at_once):
            count = min(at_once, blocks - first)
            if count * block_values > room:
                batches.append([])
                room = max_values
            batches[-1].append(Part(index, first, count))
            room -= count * block_values
    return batches


class CudaEncoding:
    """Arrays with tokens on one GPU. Measuring starts at once, and nothing waits for it yet."""

    def __init__(self, sources: Sequence[Source], device: str) -> None:
        self.sources, layouts = sources, [source.layout for source in sources]
        self._gpu = gpu = DeviceWork(device, len(sources))
        self._places, slots = source_places(sources), sources[0].slots
        self._arrays, pairs = _array_tables(layouts)
        arrays_at, pairs_at, self._prior = gpu.upload([self._arrays, pairs, prior()])
        self._fields = {"arrays": arrays_at, "pairs": pairs_at, "slots": slot_map(slots)}

        pair_counts = self._arrays["heads"] * self._arrays["pair_count"]
        size = 2 * int(pair_counts.sum()) * np.dtype(np.float64).itemsize
        moments = gpu.temporary(len(_MOMENTS) * size)
        addresses = {name: moments.data_ptr() + row * size for row, name in enumerate(_MOMENTS)}
        blocks = ceil_div(int(pair_counts.max()), _MEASURING_THREADS)
        launch = new_struct(
            "Tkv1MeasureLaunch", sources=self._fields, moments=addresses, blocks_per_array=blocks
        )
        kernel = cuda.kernel(device, KERNELS, "tkv1_measure", gpu.defines)
        grid = cuda.Grid(blocks * len(sources), _MEASURING_THREADS)
        gpu.launch_for(self._places, kernel, grid, gpu.enter_stream(), launch)
        self._moments = gpu.fetch(moments)
        self._batches = batches_of(layouts, BATCH_VALUES)

    def runs(
        self, request: Request, arrays: Sequence[SurveyedArray]
    ) -> Iterator[tuple[Run, list[float]]]:
        """Works like `CpuEncoding.runs`. A run's bytes last until the next run is asked for."""
        return _Pass(*self._measured, self._batches, request, arrays).runs()

    def read_small_rows(self, rows: Records) -> Bytes:
        """Works like `CpuEncoding.read_small_rows`."""
        gpu, size = DeviceWork(self._gpu.device, len(self._places)), int(rows["dim"].sum())
        (rows_at,), multiples = gpu.upload([rows]), gpu.temporary(size)
        launch = new_struct("Tkv1SmallRowsLaunch", small={"rows": rows_at, "count": len(rows)})
        fill(launch, multiples=multiples.data_ptr(), slots=self._fields["slots"])
        kernel = cuda.kernel(gpu.device, KERNELS, "tkv1_small_rows", gpu.defines)
        gpu.launch_for(self._places, kernel, warp_for_each(len(rows)), gpu.enter_stream(), launch)
        return gpu.fetch(multiples).result().view(np.uint8)[:size]

    @cached_property
    def _measured(self) -> tuple[MeasuredArrays, list[float]]:
        """What the measuring found, with each array's largest magnitude."""
        rows = self._moments.result().view(np.float64).reshape(len(_MOMENTS), -1)
        moments, arrays = dict(zip(_MOMENTS, rows, strict=True)), self._arrays
        variance, rho = np.empty(rows.shape[1]), np.empty(rows.shape[1], np.uint8)
        given = new_struct(
            "Tkv1Moments", **{name: row.ctypes.data for name, row in moments.items()}
        )
        lib.tkv1_fit_arrays(pointer(arrays), len(arrays), *map(pointer, (given, variance, rho)))
        peaks = np.maximum.reduceat(moments["peak"], arrays["first_channel"].astype(np.int64))
        addresses = {"sources": self._fields, "prior": self._prior}
        statistics = Statistics(moments["mean"], variance, rho)
        measured = MeasuredArrays(self._gpu.device, self._places, addresses, arrays, statistics)
        return measured, peaks.tolist()


class _Pass:
    """Codes all arrays once, at one setting."""

    def __init__(
        self,
        measured: MeasuredArrays,
        peaks: Sequence[float],
        batches: Sequence[Sequence[Part]],
        request: Request,
        arrays: Sequence[SurveyedArray],
    ) -> None:
        self._measured, self._peaks, self._batches = measured, peaks, batches
        self._request, self._arrays = request, arrays
        self._choices: dict[int, StepChoice] = {}
        self._max_lengths = [0] * len(arrays)  # of the substreams, once one has outgrown its room
        self._runs = cache(lambda rope, dim, width: in_runs(pairs_of(rope, dim), width))
        self._buffer = PieceBuffer()

    def runs(self) -> Iterator[tuple[Run, list[float]]]:
        batch = self._started(self._batches[0])
        for parts in self._batches[1:]:
            batch.pack(self._buffer)
            following = self._started(parts)
            yield self._settled(batch)
            batch = following
        yield self._settled(batch.pack(self._buffer))

    def _started(self, parts: Sequence[Part]) -> Batch:
        jobs = []
        for part in parts:
            if part.array not in self._choices:
                self._choose_step(part)
            settings, layout = self._choices[part.array].settings, self._layout(part)
            runs = self._runs(layout.rope, layout.dim, settings.width)
            jobs.append(Job(part, settings, runs, self._max_lengths[part.array]))
        return Batch(self._measured, jobs)

    def _choose_step(self, first_part: Part) -> None:
        index = first_part.array
        choice = StepChoice(self._request, self._arrays[index], self._peaks[index])
        self._choices[index] = choice
        if self._is_whole(first_part) or choice.allowed == math.inf:
            return
        # An array that takes several batches needs its final step before the first is handed on.
        parts = [part for batch in self._batches for part in batch if part.array == index]
        buffer = PieceBuffer()
        while choice.refine(sum(self._errors(self._started([p]).pack(buffer))[0] for p in parts)):
            pass

    def _settled(self, batch: Batch) -> tuple[Run, list[float]]:
        """Codes a batch again until every error is small enough, and every substream had room."""
        parts = [job.part for job in batch.jobs]
        # A choice that is asked for the first time scans its rows, so that is done before waiting.
        held = [self._is_whole(p) and self._choices[p.array].allowed < math.inf for p in parts]
        while True:
            errors = zip(parts, self._errors(batch), strict=True)
            refined = [self._choices[part.array].refine(e) for part, e in compress(errors, held)]
            if not any(refined) and batch.had_room():
                steps = [job.settings.step for job in batch.jobs if not job.part.first_block]
                return batch.run(), steps
            for part, length in zip(parts, batch.tallies["max_length"].tolist(), strict=True):
                self._max_lengths[part.array] = max(self._max_lengths[part.array], length)
            batch = self._started(parts).pack(self._buffer)

    def _errors(self, batch: Batch) -> list[float]:
        """Waits for a batch, and returns each job's sum of squared errors, in squared steps."""
        for job in compress(batch.jobs, batch.tallies["max_length"] == lib.TKV1_TOO_FAR):
            x = self._arrays[job.part.array].source.unrotated()
            statistics = Statistics.of(x, x.shape[1], job.settings, threads=1)
            BlockEncoder(job.settings, statistics, threads=1).encode(x)  # names a step that works
            raise KVCodecError("the cache changed while it was being compressed")
        return (batch.tallies["squared_error"] / TALLIES_PER_SQUARED_STEP).tolist()

    def _layout(self, part: Part) -> ArrayLayout:
        return self._arrays[part.array].source.layout

    def _is_whole(self, part: Part) -> bool:
        return part.blocks * BLOCK >= self._layout(part).tokens


def _array_tables(layouts: Sequence[ArrayLayout]) -> tuple[Records, Records]:
    """Returns the Tkv1Array structs, and the pairs that they point to."""
    own = [pairs_of(layout.rope, layout.dim) for layout in layouts]
    distinct = {id(pairs): pairs for pairs in own}
    firsts = dict(zip(distinct, np.cumsum([0, *map(len, distinct.values())]), strict=False))
    heads, counts = np.array([layout.heads for layout in layouts]), np.array(list(map(len, own)))
    arrays = fill(
        np.zeros(len(layouts), _ARRAY),
        start=[layout.start for layout in layouts],
        first_channel=2 * ((heads * counts).cumsum() - heads * counts),
        pairs=[firsts[id(pairs)] for pairs in own],
        pair_count=counts,
        heads=heads,
        tokens=[layout.tokens for layout in layouts],
        rope=[layout.rope is not None for layout in layouts],
        is_keys=[layout.kind == "keys" for layout in layouts],
    )
    return arrays, joined(list(distinct.values()))
