"""TKV2 encoding on a GPU. Only finished pieces, with their checksums, leave it.

There are four kernels. `measure` and `tabulate` run over the whole cache. `encode` and `pack` run
in batches, which bounds the memory and lets one batch be copied out while the next is coded.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.coding.pieces import PIECE_ALIGNMENT
from kvcodec.coding.placement import slot_map
from kvcodec.coding.rate import Setting
from kvcodec.coding.sources import Source
from kvcodec.container import Run
from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Bytes, Records
from kvcodec.runtime.device import (
    CHECKSUM_THREADS,
    DeviceBytes,
    DeviceWork,
    Download,
    on_device,
    pinned,
    table_offsets,
)
from kvcodec.runtime.native import copied, fill, new_struct
from kvcodec.runtime.threads import Job, made_once
from kvcodec.tkv2 import family
from kvcodec.tkv2.batching import encoding_batches, encoding_grid, measuring_grid
from kvcodec.tkv2.encoding import SUMMARY, Encoding, EncodingWork, Mode, likely_room, setting_fields
from kvcodec.tkv2.jobs import TILE_VALUES

if TYPE_CHECKING:
    import torch

_STAGES = ("measure", "tabulate", "encode", "pack")
_TABULATE_THREADS = 1024
_MAX_ROOM = 32 * TILE_VALUES  # several times what any tile takes that stays as it was measured


@made_once
def _constants_on(device: str, lossless: bool) -> "dict[str, torch.Tensor]":
    tables = {"family": family.cuda_encoding_table(lossless), "class_bounds": family.class_bounds()}
    return {name: on_device(device, table) for name, table in tables.items()}


def _kernel(gpu: DeviceWork, stage: str) -> cuda.Kernel:
    name, starts_early = f"tkv2_{stage}", stage != _STAGES[0]
    return cuda.kernel(gpu.device, "tkv2/encode.cu", name, gpu.defines, starts_early)


class CudaStages(EncodingWork):
    """Owns the GPU's buffers, and launches the kernels."""

    def __init__(self, sources: Sequence[Source], mode: Mode, device: str) -> None:
        super().__init__(sources, mode)
        self._gpu = gpu = DeviceWork(device, len(sources))
        self._kernels = {stage: _kernel(gpu, stage) for stage in _STAGES}
        jobs, pairs = gpu.upload([self.jobs.table, self.jobs.pairs])
        *offsets, size = table_offsets(list(self.buffer_sizes.values()))
        self._memory = gpu.allocate(size)  # for all the buffers
        self._offsets = dict(zip(self.buffer_sizes, offsets, strict=True))
        self._constants, start = _constants_on(device, mode.lossless), self._memory.data_ptr()
        self.addresses = {name: table.data_ptr() for name, table in self._constants.items()}
        self.addresses |= {name: start + offset for name, offset in self._offsets.items()}
        work = {"jobs": jobs, "pairs": pairs, "slots": slot_map(self.slots), **self.addresses}
        self._launch = new_struct("Tkv2Launch", work=work, status=gpu.status_address)
        self._launch["array_tiles"] = self.jobs.first_tiles[self.jobs.spans.searchsorted(1)]

    def _batch_buffers(self, batches: Sequence[Job], room: int) -> "dict[str, torch.Tensor]":
        """Gives the launches what `encode` and `pack` need for any one of these batches."""
        first_tiles = self.jobs.first_tiles
        tiles = max(int(first_tiles[end] - first_tiles[first]) for first, end in batches)
        jobs = max(end - first for first, end in batches)
        sizes = {"scratch": tiles * room, "tile_bytes": 4 * tiles}
        sizes["packed"] = tiles * (room + PIECE_ALIGNMENT) + self.buffer_sizes["bytes"]
        buffers = {name: self._gpu.temporary(size) for name, size in sizes.items()}
        # `pack` writes each piece's size and checksum straight to the host. A copy between the
        # kernels would leave the GPU idle. So its work must be awaited before this is dropped.
        buffers["index"] = pinned(1 + 2 * jobs, sys.modules["torch"].int64)
        fill(self._launch, room=room, **{name: each.data_ptr() for name, each in buffers.items()})
        return buffers

    def _prepared(self, stage: str, first_job: int, end_job: int) -> Callable[[], None]:
        """Returns a call that queues one stage for these jobs, on the current stream."""
        launch, kernel, stream = self._launch, self._kernels[stage], self._gpu.enter_stream()
        first_tile, end_tile = (int(self.jobs.first_tiles[job]) for job in (first_job, end_job))
        fill(launch, first_job=first_job, end_job=end_job, first_tile=first_tile, end_tile=end_tile)
        if stage == "pack":  # it reads no rows, and so takes no places
            grid = cuda.Grid(end_job - first_job, CHECKSUM_THREADS)
            return partial(kernel.launch, grid, stream, copied(launch))
        tiles, card = end_tile - first_tile, cuda.gpu(self._gpu.device)
        if stage == "measure":
            grid = measuring_grid(tiles, card)
        elif stage == "tabulate":
            grid = cuda.Grid(int(self.jobs.spans[end_job - 1]) + 1, _TABULATE_THREADS)
        else:
            grid = encoding_grid(tiles, self._constants["family"].nbytes, card)
        return self._gpu.prepared_for(self.places, kernel, grid, stream, launch)

    def _start(self, stage: str, first_job: int, end_job: int) -> None:
        self._prepared(stage, first_job, end_job)()

    def _fetch(self, buffer: str) -> Download:
        first = self._offsets[buffer] // 4
        return self._gpu.fetch(self._memory[first : first + self.buffer_sizes[buffer] // 4])

    def require_slots(self, status: Records) -> None:
        if status[0]:
            raise KVCodecError("a slot does not exist; only decoding skips a slot of -1")


class CudaEncoding(CudaStages, Encoding):
    def __init__(self, sources: Sequence[Source], mode: Mode, device: str) -> None:
        super().__init__(sources, mode, device)
        self._start("measure", 0, len(self.jobs.table))

    def summarise(self, setting: Setting) -> Records:
        self._tabulate(setting)
        return self._summaries()

    def contents(self, buffer: str) -> Bytes:
        return self._fetch(buffer).result().view(np.uint8)

    def coded_runs(self, setting: Setting) -> Iterator[Run]:
        self._tabulate(setting)
        room, done = likely_room(setting, self.arrays), 0
        while done < len(self.jobs.table):
            for run in self._batches(done, room):
                done += len(run.sizes)
                yield run
            room *= 2
            if done < len(self.jobs.table) and room > _MAX_ROOM:
                raise KVCodecError("the cache changed while it was being compressed")

    def _tabulate(self, setting: Setting) -> None:
        fill(self._launch["work"], setting=setting_fields(setting))
        self._start("tabulate", 0, len(self.jobs.table))

    def _summaries(self) -> Records:
        status, summaries = self._gpu.fetch(self._gpu.status), self._fetch("summaries")
        self.require_slots(status.result())
        return self.checked(summaries.result().view(SUMMARY))

    def _batches(self, first_job: int, room: int) -> Iterator[Run]:
        """Stops early at a batch with a tile that needs more than `room` bytes."""
        first_tiles, gpu = self.jobs.first_tiles, self._gpu
        raw_size = sum(source.layout.nbytes for source in self.sources)
        batches = encoding_batches(first_tiles, first_job, room, raw_size)
        buffers = self._batch_buffers(batches, room)
        index, packed = buffers["index"].numpy().view(np.uint64), sys.modules["torch"].cuda.Event()
        try:
            self._start("encode", *batches[0])
            # A batch can be packed only once the one before has been taken, and the GPU then waits
            # for the host. So all launches are prepared now, while it has work to do.
            packs = [self._prepared("pack", *batch) for batch in batches]
            encodes = [self._prepared("encode", *batch) for batch in batches[1:]]
            for (first, end), pack, encode_next in zip_longest(batches, packs, encodes):
                pack()
                packed.record(gpu.stream)
                if encode_next:  # The next batch is coded while this one is copied out.
                    encode_next()
                packed.synchronize()
                words = index[: 1 + 2 * (end - first)].tolist()
                if words[0] and not first:  # A slot may be missing, or a value not finite.
                    self._summaries()
                sizes, checksums = self.checked_sizes(words[1::2]), words[2::2]
                if not all(sizes):
                    gpu.stream.synchronize()
                    return
                yield Run(DeviceBytes(buffers["packed"], sum(sizes), gpu.stream), sizes, checksums)
        except BaseException:
            gpu.stream.synchronize()  # The kernels must not outlast the cache, or `index`.
            raise
