"""One launch of the GPU's lane encoder, and the packing of its substreams into pieces."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from kvcodec.coding.placement import pairs_of
from kvcodec.coding.sources import Source
from kvcodec.container import Run, checksum
from kvcodec.errors import KVCodecError
from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.cuda import WARP_THREADS
from kvcodec.runtime.device import CHECKSUM_THREADS, DeviceBytes, DeviceWork, Download
from kvcodec.runtime.native import fill, lib, new_struct, struct_dtype
from kvcodec.tkv1.blocks import TALLIES_PER_SQUARED_STEP, BlockEncoder
from kvcodec.tkv1.layout import SPARE_HOT, Groups, in_runs, joined, seated, shared_per_block
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.steps import BLOCK, PIECE_BLOCKS, StepChoice
from kvcodec.tkv1.stream import Header

KERNELS = "tkv1/encode.cu"
_JOB, _WARP = struct_dtype("Tkv1Job"), struct_dtype("Tkv1EncodingWarp")
_RESULT, _HEADER_COPY = struct_dtype("Tkv1LaneResult"), struct_dtype("Tkv1HeaderCopy")
_STATE_WORDS = 2  # for each channel, in gpu/tkv1/lane_encoder.h
_THREADS = 256  # as in the launch bounds of the kernels that give a warp to each item
_SHORT_PIECE_BYTES = 240  # XXH3 hashes up to this many in another way, which is left to the host
_OVERREAD_BYTES = 16  # gpu/tkv1/checksum.cuh reads whole words
# A first guess at a substream's size; a batch with one that outgrows it is coded again. A value of
# class 8 takes about two bits, and four classes add one. The margin is for blocks that spread more
# than their array, and the bytes are for a channel's sinks.
_BITS_AT_CLASS_8, _MARGIN_BITS, _SINK_BYTES = 2, 1, 8


def warp_for_each(items: int) -> cuda.Grid:
    return cuda.Grid(ceil_div(items * WARP_THREADS, _THREADS), _THREADS)


class Part(NamedTuple):
    """Some whole pieces of one array."""

    array: int
    first_block: int
    blocks: int


class DeviceSources(NamedTuple):
    """What all of a cache's batches read."""

    device: str
    places: Records
    fields: Mapping[str, object]  # of a Tkv1Sources struct
    prior: int  # its address


class ArrayStream:
    """The header and the tables of one array's stream, at the step that is being tried."""

    def __init__(self, source: Source, choice: StepChoice, statistics: Statistics) -> None:
        self.source, self._choice, self._statistics = source, choice, statistics
        self._lay_out()

    def is_all(self, part: Part) -> bool:
        return part.blocks == self.settings.blocks(self.source.layout.tokens)

    def refine(self, tally: int) -> bool:
        """Works like `StepChoice.refine`, on the sum of all lanes' `squared_error`."""
        if refined := self._choice.refine(tally / TALLIES_PER_SQUARED_STEP):
            self._lay_out()
        return refined

    def refuse_step(self) -> NoReturn:
        """The CPU's encoder finds the step that would work, and names it."""
        BlockEncoder(self.settings, self._statistics, threads=1).encode(self.source.unrotated())
        raise KVCodecError("the cache changed while it was being compressed")

    def _lay_out(self) -> None:
        self.settings = s = self._choice.settings
        if not self._statistics.base_reach(s) < 1:
            self.refuse_step()
        channels, tokens = self._statistics.channels(s), self.source.layout.tokens
        self.header = Header(s, tokens, channels).to_bytes()
        self.groups = Groups.of(s, channels, _STATE_WORDS)
        widest = int(self.groups.chans["cls"].reshape(-1, s.width).sum(1).max()) / s.width
        bits = max(widest - 8, 0) / 4 + _BITS_AT_CLASS_8 + _MARGIN_BITS
        self.max_length = int(s.width * (min(tokens, BLOCK) * bits / 8 + _SINK_BYTES))


class Packed(NamedTuple):
    """A batch's pieces, whose checksums are on their way."""

    data: DeviceBytes
    offsets: Integers
    sizes: Integers
    hashed: Download | None  # two u64 for each piece that is not short, the second its checksum
    steps: list[float]

    def result(self) -> tuple[Run, list[float]]:
        is_short, checksums = self.sizes <= _SHORT_PIECE_BYTES, np.empty(len(self.sizes), np.uint64)
        if self.hashed:
            checksums[~is_short] = self.hashed.result().view(np.uint64)[1::2]
        else:
            self.data.stream.synchronize()
        if not is_short.any():
            return Run(self.data, self.sizes.tolist(), checksums.tolist()), self.steps
        host = self.data.on_host()
        for piece in np.flatnonzero(is_short):
            checksums[piece] = checksum(host[self.offsets[piece] :][: self.sizes[piece]].data)
        return Run(host, self.sizes.tolist(), checksums.tolist()), self.steps


class Batch:
    """The lanes of some parts. Making one only fills in tables, and takes no GPU memory."""

    def __init__(
        self, sources: DeviceSources, parts: Sequence[Part], streams: Sequence[ArrayStream]
    ) -> None:
        self._sources, self.parts, self.streams = sources, parts, streams
        self._jobs, self._lanes = _jobs(parts, streams)
        self._first_lanes = self._lanes.cumsum() - self._lanes
        gpu = cuda.gpu(sources.device)
        warps, hot_words = _warps(parts, streams, self._lanes)
        self._warps, self._grid = seated(warps, hot_words, gpu.processors, shared_per_block(gpu))
        self._chans = joined([stream.groups.chans for stream in streams])
        self._hot = joined([*(stream.groups.hot for stream in streams), SPARE_HOT])

    def started(self) -> "Batch":
        """Queues the coding."""
        sources, jobs = self._sources, self._jobs
        self._gpu = gpu = DeviceWork(sources.device, len(sources.places))
        tables = {"jobs": jobs, "warps": self._warps, "chans": self._chans, "hot": self._hot}
        self._addresses = dict(zip(tables, gpu.upload(list(tables.values())), strict=True))
        self._addresses["coded"] = gpu.allocate(4 * int(self._lanes @ jobs["room"])).data_ptr()
        results = gpu.allocate(int(self._lanes.sum()) * _RESULT.itemsize)
        self._addresses["results"] = results.data_ptr()
        scratch = gpu.temporary(4 * int(self._lanes @ jobs["scratch_words"]))
        launch = new_struct("Tkv1EncodeLaunch", sources=sources.fields, **self._addresses)
        fill(launch, prior=sources.prior, scratch=scratch.data_ptr())
        gpu.launch_for(
            sources.places, self._kernel("tkv1_encode"), self._grid, gpu.enter_stream(), launch
        )
        self._download = gpu.fetch(results)
        return self

    def again(self) -> "Batch":
        """Starts the same parts, as their streams now are. This batch gives up its memory."""
        del self._gpu
        return Batch(self._sources, self.parts, self.streams).started()

    def squared_errors(self) -> list[int]:
        """Waits for the coding, and returns the sum of each part's tallies."""
        results = self._download.result().view(_RESULT)
        self._lengths = results["length"].astype(np.int64)
        if not self._lengths.all():
            self.streams[results["job"][self._lengths.argmin()]].refuse_step()
        return np.add.reduceat(results["squared_error"], self._first_lanes).tolist()

    def widen_rooms(self) -> bool:
        """Tells whether a substream outgrew its room, and makes enough for the next attempt."""
        longest = np.maximum.reduceat(self._lengths, self._first_lanes)
        outgrown = np.flatnonzero(_room(longest) > self._jobs["room"])
        for job in outgrown:
            self.streams[job].max_length = max(self.streams[job].max_length, int(longest[job]))
        return bool(len(outgrown))

    def packed(self) -> Packed:
        """Queues the packing and the checksums. This batch then gives up its memory."""
        gpu, lengths = self._gpu, self._lengths
        starting = [job for job, part in enumerate(self.parts) if not part.first_block]
        headers = [self.streams[job].header for job in starting]
        header_sizes = np.array(list(map(len, headers)), np.int64)
        # A substream's length comes before it, seven bits to a byte, and so may a header.
        framed = lengths + 1 + sum(lengths >> 7 * n > 0 for n in (1, 2))
        with_headers = framed.copy()
        with_headers[self._first_lanes[starting]] += header_sizes
        ends = with_headers.cumsum()
        targets, size = ends - framed, int(ends[-1])
        copies = np.empty(len(headers), _HEADER_COPY)
        header_targets = targets[self._first_lanes[starting]] - header_sizes
        fill(copies, source=header_sizes.cumsum() - header_sizes, size=header_sizes)
        fill(copies, target=header_targets)
        piece_starts = [
            targets[first : first + lanes : PIECE_BLOCKS * stream.settings.substreams_per_block]
            for first, lanes, stream in zip(self._first_lanes, self._lanes, self.streams, strict=True)
        ]
        offsets = np.sort(np.concatenate([header_targets, *piece_starts]))
        sizes = np.diff(offsets, append=size)

        header_bytes = np.frombuffer(b"".join(headers), np.uint8)
        tables = {"targets": targets, "headers": copies, "header_bytes": header_bytes}
        addresses = dict(zip(tables, gpu.upload(list(tables.values())), strict=True))
        addresses |= {name: self._addresses[name] for name in ("jobs", "results", "coded")}
        packed = gpu.temporary(size + _OVERREAD_BYTES)
        launch = new_struct("Tkv1PackLaunch", packed=packed.data_ptr(), **addresses)
        fill(launch, lanes=len(lengths), header_count=len(headers))
        grid = warp_for_each(len(lengths) + len(headers))
        self._kernel("tkv1_pack").launch(grid, gpu.enter_stream(), launch)
        spans = np.stack([offsets, sizes], 1)[sizes > _SHORT_PIECE_BYTES]
        hashed = self._hashed(packed.data_ptr(), spans) if len(spans) else None
        steps = [self.streams[job].settings.step for job in starting]
        del self._gpu
        return Packed(DeviceBytes(packed, size, gpu.stream), offsets, sizes, hashed, steps)

    def _hashed(self, address: int, spans: Integers) -> Download:
        gpu = self._gpu
        gpu.overwrite(table := gpu.temporary(spans.nbytes), spans.reshape(-1))
        pointers = (np.array([each], np.uint64) for each in (address, table.data_ptr()))
        grid = cuda.Grid(len(spans), CHECKSUM_THREADS)
        self._kernel("tkv1_checksums").launch(grid, gpu.enter_stream(), *pointers)
        return gpu.fetch(table)

    def _kernel(self, name: str) -> cuda.Kernel:
        return cuda.kernel(self._sources.device, KERNELS, name, self._gpu.defines)


def _room(lengths: Integers) -> Integers:
    """Returns the words that the range encoder writes for substreams of these lengths."""
    return 1 + (lengths + 3) // 4


def _jobs(parts: Sequence[Part], streams: Sequence[ArrayStream]) -> tuple[Records, Integers]:
    """Returns a Tkv1Job for each part, and the number of its lanes."""
    arrays, first_blocks, blocks = np.array(parts).T
    settings = [stream.settings for stream in streams]
    layouts = [stream.source.layout for stream in streams]
    lanes = blocks * [s.substreams_per_block for s in settings]
    room = _room(np.array([stream.max_length for stream in streams]))
    scratch = lib.TKV1_CLASS_WORDS * np.array([stream.groups.classes.max() for stream in streams])
    channels = np.array([s.heads * s.hd for s in settings])
    amounts = {"first_result": lanes, "coded": lanes * room, "scratch": lanes * scratch}
    amounts["chan"] = channels
    jobs = fill(
        np.zeros(len(parts), _JOB),
        **{name: amount.cumsum() - amount for name, amount in amounts.items()},
        room=room,
        scratch_words=scratch,
        array=arrays,
        first_block=first_blocks,
        blocks=blocks,
        block_tokens=BLOCK,
        width=[s.width for s in settings],
        sink=[s.sink for s in settings],
        sink_div=[s.sink_div for s in settings],
        unit=[s.unit for s in settings],
        runs=[
            in_runs(pairs_of(layout.rope, layout.dim), s.width)
            for layout, s in zip(layouts, settings, strict=True)
        ],
    )
    return jobs, lanes


def _warps(
    parts: Sequence[Part], streams: Sequence[ArrayStream], lanes: Integers
) -> tuple[Records, Integers]:
    """Returns a Tkv1EncodingWarp for every 32 lanes of each part, and the hot words they need."""
    counts = (lanes + WARP_THREADS - 1) // WARP_THREADS
    job = np.repeat(np.arange(len(parts)), counts)
    first = WARP_THREADS * (np.arange(len(job)) - (counts.cumsum() - counts)[job])
    count = np.minimum(lanes[job] - first, WARP_THREADS)
    of_lanes = [
        stream.groups.hot_words.repeat(part.blocks)
        for part, stream in zip(parts, streams, strict=True)
    ]
    hot_words = np.maximum.reduceat(np.concatenate(of_lanes), count.cumsum() - count)
    return fill(np.zeros(len(job), _WARP), job=job, first=first, count=count), hot_words
