"""One launch of the GPU's lane encoder, and the packing of its substreams into pieces."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kvcodec.container import Run, checksum
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.cuda import WARP_THREADS
from kvcodec.runtime.device import CHECKSUM_THREADS, DeviceBytes, DeviceWork
from kvcodec.runtime.native import checked, fill, lib, new_struct, pointer, struct_dtype
from kvcodec.tkv1.layout import CHAN, ENCODING_BLOCKS, HOT, HOT_DEPTHS, seated
from kvcodec.tkv1.settings import Settings
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.stream import MAX_CHANNEL_BYTES, settings_bytes

if TYPE_CHECKING:
    import torch

KERNELS = "tkv1/encode.cu"
_JOB, _WARP, _SUBSTREAM = map(struct_dtype, ("Tkv1Job", "Tkv1EncodingWarp", "Tkv1Substream"))
_TALLY, _PIECE = struct_dtype("Tkv1JobTally"), struct_dtype("Tkv1Piece")
_THREADS = 256  # as in the launch bounds of the kernels that give a warp to each item
_OVERREAD_BYTES = 16  # gpu/tkv1/checksum.cuh reads whole words


def warp_for_each(items: int) -> cuda.Grid:
    return cuda.Grid(ceil_div(items * WARP_THREADS, _THREADS), _THREADS)


class Part(NamedTuple):
    """Some whole pieces of one array."""

    array: int
    first_block: int
    blocks: int


class Job(NamedTuple):
    """A part, and how to code it."""

    part: Part
    settings: Settings
    runs: bool  # as in a Tkv1Entry
    max_length: int  # a substream gets room for so many bytes, or for what its classes suggest


class MeasuredArrays(NamedTuple):
    """What all of a cache's batches read."""

    device: str
    places: Records
    addresses: Mapping[str, object]  # the fields `sources` and `prior` of a Tkv1EncodeLaunch
    arrays: Records  # Tkv1Array structs, on the host
    statistics: Statistics  # of all arrays' channels, back to back


class PieceBuffer:
    """Holds one batch's pieces at a time."""

    def __init__(self) -> None:
        self._words: torch.Tensor | None = None

    def with_room(self, gpu: DeviceWork, size: int) -> "torch.Tensor":
        if self._words is None or self._words.nbytes < size:
            self._words = gpu.temporary(size + size // 16)  # The next may be a little larger.
        return self._words


class Batch:
    """Some jobs on their way through the GPU. Making one queues the coding of its lanes."""

    def __init__(self, measured: MeasuredArrays, jobs: Sequence[Job]) -> None:
        self.jobs, self._measured = jobs, measured
        self._gpu = gpu = DeviceWork(measured.device, len(measured.places))
        plan, tables = _planned(measured, jobs)
        self._table, hot_words = tables["jobs"], tables.pop("hot_words")
        tables["warps"], grid = seated(
            tables["warps"], hot_words, cuda.gpu(measured.device), ENCODING_BLOCKS
        )
        addresses = dict(zip(tables, gpu.upload(list(tables.values())), strict=True))
        count, self._pieces = plan["substream_count"], plan["piece_count"]
        self._tally_bytes = len(jobs) * _TALLY.itemsize
        self._index = gpu.temporary(
            self._tally_bytes + (self._pieces + 1) * _PIECE.itemsize
        ).zero_()
        # A substream's room has a word to spare, which holds its length once it is packed.
        self._max_packed = 4 * plan["coded_words"] + plan["header_bytes"] + _OVERREAD_BYTES
        sizes = {"coded": 4 * plan["coded_words"], "substreams": count * _SUBSTREAM.itemsize}
        sizes |= {"sizes": 8 * count, "scratch": 4 * plan["scratch_words"]}
        self._buffers = {name: gpu.temporary(size) for name, size in sizes.items()}
        self._launch = new_struct(
            "Tkv1EncodeLaunch",
            **measured.addresses,
            **addresses,
            **{name: buffer.data_ptr() for name, buffer in self._buffers.items()},
            tallies=self._index.data_ptr(),
            pieces=self._index.data_ptr() + self._tally_bytes,
            substream_count=count,
            piece_count=self._pieces,
        )
        kernel = self._kernel("tkv1_encode")
        gpu.launch_for(measured.places, kernel, grid, gpu.enter_stream(), self._launch)
        del self._buffers["scratch"]

    def pack(self, buffer: PieceBuffer) -> "Batch":
        """Queues the packing and the checksums, and gives the lanes' memory up."""
        import torch

        gpu, stream = self._gpu, self._gpu.enter_stream()
        sizes = self._buffers["sizes"].view(torch.int64)
        torch.cumsum(sizes, 0, out=sizes)
        self._packed = buffer.with_room(gpu, self._max_packed)
        launch = fill(self._launch, packed=self._packed.data_ptr())
        self._kernel("tkv1_pack").launch(warp_for_each(len(sizes)), stream, launch)
        grid = cuda.Grid(self._pieces, CHECKSUM_THREADS)
        self._kernel("tkv1_checksums").launch(grid, stream, launch)
        self._download = gpu.fetch(self._index)
        self._buffers.clear()
        return self

    @cached_property
    def tallies(self) -> Records:
        """Each job's Tkv1JobTally, once the packing is done."""
        return self._download.result().view(np.uint8)[: self._tally_bytes].view(_TALLY)

    def had_room(self) -> bool:
        return bool((self.tallies["max_length"] <= self._table["max_length"]).all())

    def run(self) -> Run:
        pieces = self._download.result().view(np.uint8)[self._tally_bytes :].view(_PIECE)
        starts, checksums = pieces["start"].tolist(), pieces["checksum"][:-1].tolist()
        sizes = np.diff(starts).tolist()
        data = DeviceBytes(self._packed, starts[-1], self._gpu.stream)
        short = [piece for piece, size in enumerate(sizes) if size <= lib.TKV1_SHORT_PIECE_BYTES]
        if not short:
            return Run(data, sizes, checksums)
        host = data.on_host()
        for piece in short:
            checksums[piece] = checksum(host[starts[piece] : starts[piece + 1]].data)
        return Run(host, sizes, checksums)

    def _kernel(self, name: str) -> cuda.Kernel:
        return cuda.kernel(self._measured.device, KERNELS, name, self._gpu.defines)


def _planned(
    measured: MeasuredArrays, jobs: Sequence[Job]
) -> tuple[dict[str, int], dict[str, Records]]:
    """Returns the fields of the batch's Tkv1Plan, and the tables that it filled in."""
    parts, settings, runs, max_lengths = zip(*jobs, strict=True)
    arrays, first_blocks, blocks = np.array(parts).T
    tokens = measured.arrays["tokens"][arrays].tolist()
    fronts = [
        b"" if first_block else settings_bytes(*stream)
        for first_block, *stream in zip(first_blocks.tolist(), settings, tokens, strict=True)
    ]
    front_sizes, joined_fronts = (
        np.array(list(map(len, fronts))),
        np.array(bytearray().join(fronts)),
    )
    names = ("step", "unit", "width", "sink", "sink_div")
    table = fill(
        np.zeros(len(jobs), _JOB),
        **{name: [getattr(s, name) for s in settings] for name in names},
        array=arrays,
        first_block=first_blocks,
        blocks=blocks,
        runs=runs,
        max_length=max_lengths,
        header=front_sizes.cumsum() - front_sizes,
        header_size=front_sizes,
    )
    channels = np.array([s.heads * s.hd for s in settings])
    count, lanes = int(channels.sum()), blocks * channels // table["width"]
    warps = int(((lanes - 1) // WARP_THREADS + 1).sum())
    tables = {
        "jobs": table,
        "chans": np.empty(count, CHAN),
        "hot": np.zeros(count + lib.TKV1_SPARE_HOT, HOT),
        "warps": np.empty(warps, _WARP),
        "hot_words": np.empty(warps, np.int64),
        "headers": np.empty(len(joined_fronts) + MAX_CHANNEL_BYTES * count, np.uint8),
    }
    given = {"arrays": measured.arrays, "settings": joined_fronts, "depths": HOT_DEPTHS}
    given |= measured.statistics._asdict() | tables
    plan = new_struct("Tkv1Plan", **{name: array.ctypes.data for name, array in given.items()})
    checked(lib.tkv1_plan_batch(pointer(plan), len(jobs)))
    fields = dict(zip(plan.dtype.names or (), plan.item(), strict=True))
    return fields, tables | {"headers": tables["headers"][: fields["header_bytes"]]}
