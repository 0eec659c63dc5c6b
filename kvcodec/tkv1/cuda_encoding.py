"""Codes a cache's arrays on the GPU that holds them, to the bytes that the CPU would write.

A kernel measures all arrays. The host then chooses each array's step and makes its header, with the
code that it uses on the CPU. The lanes are coded in batches (cuda_batch.py), which bounds the
memory, and lets the host prepare one batch, and the bus carry another, while the GPU codes a third.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from kvcodec.coding.placement import PLACE, pairs_of, place_of, slot_map
from kvcodec.coding.small_rows import SurveyedArray
from kvcodec.coding.sources import Source
from kvcodec.container import Run
from kvcodec.layout import ArrayLayout
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.arrays import Bytes, Doubles, Records
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import fill, new_struct, struct_dtype
from kvcodec.tkv1.cuda_batch import KERNELS, ArrayStream, Batch, DeviceSources, Part, warp_for_each
from kvcodec.tkv1.layout import joined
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
        slots = sources[0].slots
        paged = slots is not None
        places = np.array([place_of(source.array, paged=paged) for source in sources], PLACE)
        if slots is not None:
            places["shift"] = [slots.shift(layout.layer) for layout in layouts]
        arrays, pairs = _array_tables(layouts)
        arrays_at, pairs_at, prior_at = gpu.upload([arrays, pairs, prior()])
        fields = {"arrays": arrays_at, "pairs": pairs_at, "slots": slot_map(slots)}
        self._on_device = DeviceSources(device, places, fields, prior_at)
        self._batches = batches_of(layouts, BATCH_VALUES)

        channels = [layout.heads * round_up(layout.dim, 2) for layout in layouts]
        self._first_channels = arrays["first_channel"].tolist()
        size = sum(channels) * np.dtype(np.float64).itemsize
        moments = gpu.temporary(len(_MOMENTS) * size)
        addresses = {name: moments.data_ptr() + row * size for row, name in enumerate(_MOMENTS)}
        blocks = ceil_div(max(channels) // 2, _MEASURING_THREADS)
        launch = new_struct(
            "Tkv1MeasureLaunch", sources=fields, moments=addresses, blocks_per_array=blocks
        )
        kernel = cuda.kernel(device, KERNELS, "tkv1_measure", gpu.defines)
        grid = cuda.Grid(blocks * len(sources), _MEASURING_THREADS)
        gpu.launch_for(places, kernel, grid, gpu.enter_stream(), launch)
        self._measured = gpu.fetch(moments)

    @cached_property
    def _moments(self) -> list[Doubles]:
        """Each array's, as `[moments, channels]`."""
        joined = self._measured.result().view(np.float64).reshape(len(_MOMENTS), -1)
        return np.split(joined, self._first_channels[1:], axis=1)

    def runs(
        self, request: Request, arrays: Sequence[SurveyedArray]
    ) -> Iterator[tuple[Run, list[float]]]:
        """Works like `CpuEncoding.runs`. A run's bytes last until the next run is asked for."""
        streams: dict[int, ArrayStream] = {}

        def prepared(parts: list[Part]) -> Batch:
            for part in parts:
                if not part.first_block:
                    streams[part.array] = self._stream(request, part.array, arrays[part.array])
            return Batch(self._on_device, parts, [streams[part.array] for part in parts])

        batch = prepared(self._batches[0]).started()
        for parts in self._batches[1:]:
            following = prepared(parts)
            packed = _settled(batch).packed()
            batch = following.started()
            yield packed.result()
        yield _settled(batch).packed().result()

    def read_small_rows(self, rows: Records) -> Bytes:
        """Works like `CpuEncoding.read_small_rows`."""
        device, places, fields, _ = self._on_device
        gpu, size = DeviceWork(device, len(places)), int(rows["dim"].sum())
        (rows_at,), multiples = gpu.upload([rows]), gpu.temporary(size)
        launch = new_struct("Tkv1SmallRowsLaunch", small={"rows": rows_at, "count": len(rows)})
        fill(launch, multiples=multiples.data_ptr(), slots=fields["slots"])
        kernel = cuda.kernel(device, KERNELS, "tkv1_small_rows", gpu.defines)
        gpu.launch_for(places, kernel, warp_for_each(len(rows)), gpu.enter_stream(), launch)
        return gpu.fetch(multiples).result().view(np.uint8)[:size]

    def _stream(self, request: Request, index: int, array: SurveyedArray) -> ArrayStream:
        source, (mean, c0, c1, peak) = array.source, self._moments[index]
        choice = StepChoice(request, array, float(peak.max()))
        statistics = Statistics.from_sums(mean, c0, c1, source.layout.tokens, choice.settings)
        stream = ArrayStream(source, choice, statistics)
        parts = [part for batch in self._batches for part in batch if part.array == index]
        # An array that takes several batches needs its final step before the first is handed on.
        while len(parts) > 1 and choice.can_refine:
            trials = (Batch(self._on_device, [part], [stream]).started() for part in parts)
            if not stream.refine(sum(trial.squared_errors()[0] for trial in trials)):
                break
        return stream


def _settled(batch: Batch) -> Batch:
    """Codes the batch again until every substream has had room, and every error is small enough."""
    while True:
        tallies = zip(batch.parts, batch.streams, batch.squared_errors(), strict=True)
        refined = [stream.refine(error) for part, stream, error in tallies if stream.is_all(part)]
        if not any(refined) and not batch.widen_rooms():
            return batch
        batch = batch.again()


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
    )
    return arrays, joined(list(distinct.values()))
