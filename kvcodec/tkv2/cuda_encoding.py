"""TKV2 encoding on a GPU. Only finished pieces, with their checksums, leave it."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from kvcodec.coding.outputs import DeviceBytes
from kvcodec.coding.placement import slot_map
from kvcodec.coding.rate import Setting
from kvcodec.coding.sources import Source
from kvcodec.container import Run
from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import ITEM_SIZES, Bytes, Records
from kvcodec.runtime.device import CHECKSUM_THREADS, DeviceWork, on_device
from kvcodec.runtime.threads import made_once
from kvcodec.tkv2 import family
from kvcodec.tkv2.encoding import SUMMARY, Encoding, setting_fields
from kvcodec.tkv2.jobs import LAUNCH, TILE_VALUES, job_ranges

_STAGES = ("measure", "tabulate", "encode", "pack")
_THREADS, _BLOCKS_PER_PROCESSOR = 256, 4  # as in the kernels' launch bounds
_TABULATE_THREADS = 1024
_WORKING_SHARE = 0.21  # of the raw size, for coded tiles and for the pieces made of them
_LEAST_WORKING_BYTES = 32 << 20


@made_once
def _constants_on(device: str, lossless: bool) -> tuple[Any, Any]:
    return on_device(device, family.encoding_table(lossless)), on_device(
        device, family.class_bounds()
    )


class CudaEncoding(Encoding):
    def __init__(
        self,
        sources: Sequence[Source],
        span: int,
        lossless: bool,
        device: str,
        tables: Sequence[bytes] = (),
    ) -> None:
        super().__init__(sources, span, lossless, tables)
        self._gpu = gpu = DeviceWork(device, len(sources))
        self._kernels = {
            stage: cuda.kernel(device, "tkv2/encode.cu", f"tkv2_{stage}", gpu.defines)
            for stage in _STAGES
        }
        self._windows = list(gpu.windows(self.places))
        self._launch = np.zeros(1, LAUNCH)
        work = self._launch["work"]
        work["jobs"], work["pairs"] = gpu.upload([self.jobs.table, self.jobs.pairs])
        work["family"], work["class_bounds"] = (
            t.data_ptr() for t in _constants_on(device, lossless)
        )
        self._buffers = {name: gpu.allocate(size) for name, size in self.sizes.items()}
        self._buffers |= {name: on_device(device, table) for name, table in self.given.items()}
        for name, buffer in self._buffers.items():
            work[name] = buffer.data_ptr()
        work["slots"], self._launch["status"] = slot_map(self.slots), gpu.status_address
        if not self.given:
            self._start("measure", 0, len(self.jobs.table))

    def summarise(self, setting: Setting) -> Records:
        self._tabulate(setting)
        return self._summaries(*self._fetch_summaries())

    def contents(self, buffer: str) -> Bytes:
        return self._gpu.fetch(self._buffers[buffer]).result().view(np.uint8)

    def coded_runs(self, setting: Setting) -> Iterator[Run]:
        self._tabulate(setting)
        room, done = self.likely_room(setting), 0
        while done < len(self.jobs.table):
            for run in self._batches(done, room):
                done += len(run.sizes)
                yield run
            room *= 2
            if done < len(self.jobs.table) and room > 32 * TILE_VALUES:
                raise KVCodecError("the cache changed while it was being compressed")

    def _tabulate(self, setting: Setting) -> None:
        self._launch["work"]["setting"] = setting_fields(setting)
        if not self.given:
            self._start("tabulate", 0, len(self.jobs.table))

    def _fetch_summaries(self) -> list[Any]:
        return [self._gpu.fetch(words) for words in (self._gpu.status, self._buffers["summaries"])]

    def _summaries(self, status: Any, summaries: Any) -> Records:
        if status.result()[0]:
            raise KVCodecError("a slot does not exist; only decoding skips a slot of -1")
        return self.checked(summaries.result().view(SUMMARY))

    def _batches(self, first_job: int, room: int) -> Iterator[Run]:
        """Stops early at a batch with a tile that needs more room."""
        batches = self._cut(first_job, room)
        first_tiles, gpu = self.jobs.first_tiles, self._gpu
        tiles = max(int(first_tiles[end] - first_tiles[first]) for first, end in batches)
        jobs = max(end - first for first, end in batches)
        sizes = {"scratch": tiles * room, "tile_bytes": 4 * tiles, "index": 16 * jobs}
        sizes["packed"] = tiles * (room + 8) + self.sizes["bytes"]
        buffers = {name: gpu.temporary(size) for name, size in sizes.items()}
        for name, buffer in buffers.items():
            self._launch[name] = buffer.data_ptr()
        self._launch["room"] = room
        self._start("encode", *batches[0])
        summaries = self._fetch_summaries()
        for (first, end), following in zip(batches, [*batches[1:], None], strict=True):
            self._start("pack", first, end)
            index = gpu.fetch(buffers["index"][: 4 * (end - first)])
            if following:  # runs while this batch is copied out
                self._start("encode", *following)
            if not first:  # looked at only now, so that the GPU has not been kept waiting
                self._summaries(*summaries)
            piece_sizes, checksums = index.result().view(np.uint64).reshape(-1, 2).T
            if not self.checked_sizes(piece_sizes).all():
                return
            data = DeviceBytes(buffers["packed"], int(piece_sizes.sum()), gpu.stream)
            yield Run(data, piece_sizes.tolist(), checksums.tolist())

    def _cut(self, first_job: int, room: int) -> list[tuple[int, int]]:
        raw = sum(source.layout.size * ITEM_SIZES[source.layout.dtype] for source in self.sources)
        first, end = (int(self.jobs.first_tiles[job]) for job in (first_job, -1))
        count = int(2 * room * (end - first) // max(raw * _WORKING_SHARE, _LEAST_WORKING_BYTES)) + 1
        cuts = [first + (end - first) * batch // count for batch in range(count + 1)]
        ranges = job_ranges(self.jobs, list(pairwise(cuts)))
        return [(max(first, first_job), end) for first, end in ranges if end > first_job]

    def _start(self, stage: str, first_job: int, end_job: int) -> None:
        launch, kernel, stream = self._launch, self._kernels[stage], self._gpu.enter_stream()
        first_tile, end_tile = (int(self.jobs.first_tiles[job]) for job in (first_job, end_job))
        launch["first_job"], launch["end_job"] = first_job, end_job
        launch["first_tile"], launch["end_tile"] = first_tile, end_tile
        if stage == "pack":
            kernel.launch(end_job - first_job, CHECKSUM_THREADS, 0, stream, launch)
            return
        most_blocks = _BLOCKS_PER_PROCESSOR * cuda.gpu(self._gpu.device).processors
        blocks, threads = min(end_tile - first_tile, most_blocks), _THREADS
        if stage == "tabulate":
            blocks, threads = end_job - first_job, _TABULATE_THREADS
        for launch["first_place"], window in self._windows if blocks else ():
            kernel.launch(blocks, threads, 0, stream, launch, window)
