"""Codes a cache, or many chunks of one, in batches of blocks that fit a bound on memory."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from kvcodec.coding.rate import DEFAULT_SETTING, TooFine
from kvcodec.coding.sources import Source
from kvcodec.container import Header, Run
from kvcodec.container.transforms import MixRecord
from kvcodec.mixing.cpu import CpuStages
from kvcodec.mixing.encoding import BlockEncoder, Packed, Rate, Size, bytes_for_block, tile_room
from kvcodec.mixing.stages import Stages, height_for
from kvcodec.mixing.tables import BLOCK, STRIP, Layers, blocks_of, layers_of
from kvcodec.runtime.arithmetic import ceil_div, even_share
from kvcodec.runtime.arrays import Records, device_of, resolve_device
from kvcodec.runtime.device import DeviceWork, Download
from kvcodec.tkv2.coder import chunk_measuring, measuring
from kvcodec.tkv2.encoding import Measurements

_MAX_GROUP_VALUES = 1 << 27  # More in one launch would gain nothing.
# Unless told otherwise, a call on a GPU takes this share of the cache's size, within these bounds.
_GPU_SHARE, _MIN_GPU_BYTES, _MAX_GPU_BYTES = 0.75, 64 << 20, 1 << 30
# On the CPU, each thread gets so many values of a group, which then stays near the processor.
_CPU_BLOCKS, _THREAD_VALUES = 4, 1 << 20
_NOTES_BYTES = 64  # of a layer, without its rows and means
_HEAP_MARGIN = 1.1


class Method(Protocol):
    """What differs between mixing alone, and mixing with a profile."""

    has_profile: bool
    gpu_blocks: int  # the most in a batch

    def matrices_held(self, group: int) -> float:
        """Counts the matrices of one layer's size that coding a group of layers holds."""

    def block_encoder(
        self, stages: Stages, measured: Measurements, layers: Layers, tile_strips: int, size: Size
    ) -> BlockEncoder: ...


def max_block_bytes(layers: Layers, height: int, tile_strips: int) -> int:
    """Returns the most that a block's pieces can take: full tiles, and every row stored apart."""
    arrays = layers.table["arrays"]
    heads, dims = arrays["heads"].astype(np.int64), arrays["dim"].astype(np.int64)
    notes = (heads * (height + 3) * (dims + 12)).sum() + _NOTES_BYTES * len(layers.table)
    tiles = tile_room(height, tile_strips) * layers.tiles.sum()
    return int(notes + tiles + layers.directory_bytes.sum() + 4 * layers.count)


def max_bytes(header: Header) -> int:
    """Returns the most that all pieces of a .kvc can take."""
    layout, tile_strips = header.layout, MixRecord.of(header.transform).tile_strips
    layers = layers_of(layout.arrays, range(len(layout.arrays)), tile_strips, scaled=False)
    blocks = layout.arrays[0].sequences * ceil_div(layout.tokens, BLOCK)
    return blocks * max_block_bytes(layers, height_for(layout.tokens), tile_strips)


class _Shape(NamedTuple):
    """What the size of a batch follows from."""

    stages: Stages
    method: Method
    layers: Layers
    tile_strips: int
    height: int

    @staticmethod
    def of(header: Header, sources: Sequence[Source], method: Method, threads: int) -> "_Shape":
        stages: Stages = CpuStages(threads)
        if (device := device_of(sources[0].array)) != "cpu":
            from kvcodec.mixing.cuda import CudaStages

            stages = CudaStages(DeviceWork(resolve_device(device), 1), lasting=False)
        arrays, strips = (
            [each.layout for each in sources],
            MixRecord.of(header.transform).tile_strips,
        )
        layers = layers_of(arrays, range(len(arrays)), strips, scaled=method.has_profile)
        return _Shape(stages, method, layers, strips, height_for(header.layout.tokens))

    @property
    def layer_values(self) -> int:
        return self.height * STRIP * int(self.layers.table["strips"][1:].max())

    def on_cpu(self, blocks: int, threads: int) -> Size:
        """The heap has room for anything, since memory that is not written costs nothing."""
        blocks = min(blocks, _CPU_BLOCKS * BLOCK // self.height)
        group = max(threads * _THREAD_VALUES // (blocks * self.layer_values), 1)
        heap = blocks * max_block_bytes(self.layers, self.height, self.tile_strips)
        return Size(blocks, self.height, min(group, self.layers.count), heap)

    def on_gpu(self, units: int, unit: int, rate: Rate, budget: int, besides: int = 0) -> Size:
        """Takes as many whole units of `unit` blocks as fit, which may be none.

        Args:
            besides: the bytes that each unit takes elsewhere.
        """
        values = self.height * int(self.layers.table["width"][1:].sum())
        heap = int(values * rate.likely_bits / 8) + 2 * tile_room(self.height, self.tile_strips)
        fixed = unit * (2 * heap + bytes_for_block(self.stages, self.layers)) + besides

        def needed(group: int) -> int:
            return fixed + int(unit * 2 * self.layer_values * self.method.matrices_held(group))

        most = max(self.method.gpu_blocks * BLOCK // self.height // unit, 1)
        # A launch's time hardly depends on its size, so a few layers at once are worth their room.
        fitting = min(
            units, most, budget // needed(min(2, self.layers.count)) or budget // needed(1)
        )
        count = even_share(units, fitting) if fitting else 0
        largest = min(
            _MAX_GROUP_VALUES // (max(count, 1) * unit * self.layer_values), self.layers.count
        )
        group = next((n for n in range(largest, 1, -1) if max(count, 1) * needed(n) <= budget), 1)
        return Size(count * unit, self.height, group, max(count, 1) * unit * heap)

    def encoder(self, measured: Measurements, size: Size) -> BlockEncoder:
        return self.method.block_encoder(self.stages, measured, self.layers, self.tile_strips, size)


def _batches(
    encoder: BlockEncoder, units: int, count: int, encode: Callable[[range], None]
) -> Iterator[tuple[range, Packed]]:
    """Has `encode` queue up to `count` units at a time, and yields each batch once it is packed.

    The next batch runs while the caller copies this one out.
    """
    batch = range(min(count, units))
    encode(batch)
    while batch:
        result = encoder.pack()
        if following := range(batch.stop, min(batch.stop + count, units)):
            encode(following)
        packed = result()
        if (excess := packed.heap_bytes / encoder.heap_bytes) <= 1:
            yield batch, packed
            batch = following
            continue
        if len(batch) == 1:
            encoder.make_heap(int(packed.heap_bytes * _HEAP_MARGIN))
        count = max(int(len(batch) / excess / _HEAP_MARGIN), 1)
        encode(batch := batch[:count])


class CacheBatches:
    """One whole cache with tokens, measured once, which can then be coded at any rate."""

    def __init__(
        self, header: Header, sources: Sequence[Source], method: Method, threads: int
    ) -> None:
        device = device_of(sources[0].array)  # Blocks take all layers, so those must be together.
        sources = [source.on(device) for source in sources]
        self.measuring = measuring(sources, threads)
        self.summaries = self.measuring.summarise(
            DEFAULT_SETTING
        )  # This refuses NaN and bad slots.
        self._shape, self._threads = _Shape.of(header, sources, method, threads), threads
        layout = header.layout
        extent = (np.array([layout.start]), np.array([layout.tokens]), layout.start)
        self._blocks: Records = blocks_of(*extent, layout.arrays[0].sequences)
        self._budget = min(max(int(_GPU_SHARE * layout.nbytes), _MIN_GPU_BYTES), _MAX_GPU_BYTES)

    def runs(self, rate: Rate) -> Iterator[Run]:
        """Yields all pieces in order, or raises `TooFine` at the first block that is unfit."""
        shape, blocks = self._shape, self._blocks
        if shape.stages.device == "cpu":
            size = shape.on_cpu(len(blocks), self._threads)
        else:
            size = shape.on_gpu(len(blocks), 1, rate, self._budget)
            size = size._replace(blocks=max(size.blocks, 1))
        encoder = shape.encoder(self.measuring.measurements(), size)

        def encode(batch: range) -> None:
            encoder.encode(blocks[batch.start : batch.stop], rate)

        for batch, packed in _batches(encoder, len(blocks), size.blocks, encode):
            if packed.is_unfit.any():
                raise TooFine
            yield encoder.run_of(packed, slice(0, len(batch)))


def chunk_batches(
    header: Header,
    sources: Sequence[Source],
    starts: Sequence[int],
    method: Method,
    rate: Rate,
    gpu_bytes: int,
) -> Generator[list[Run | None], None, None] | None:
    """Does what `Coder.chunk_batches` describes, for a cache on one GPU."""
    if len({source.array.device for source in sources}) > 1:
        return None
    origin, layout = sources[0].layout.start, header.layout
    pairs = zip(layout.arrays, sources, strict=True)
    cut = [Source(array._replace(rope=own.layout.rope), *own[1:]) for array, own in pairs]
    shape, sequences = _Shape.of(header, cut, method, threads=1), layout.arrays[0].sequences
    unit = sequences * ceil_div(layout.tokens, BLOCK)
    size = shape.on_gpu(len(starts), unit, rate, gpu_bytes, Measurements.likely_bytes(layout))
    if not size.blocks:
        return None
    chunks = chunk_measuring(cut, size.blocks // unit, origin)
    encoder = shape.encoder(chunks.measurements(), size)

    def encode(batch: range) -> None:
        own = np.array(starts[batch.start : batch.stop])
        chunks.measure(own.tolist())
        encoder.encode(blocks_of(own, np.full(len(own), layout.tokens), origin, sequences), rate)
        statuses[batch.start] = chunks.fetch_status()

    def batches() -> Generator[list[Run | None], None, None]:
        try:
            for batch, packed in _batches(encoder, len(starts), size.blocks // unit, encode):
                chunks.require_slots(statuses.pop(batch.start).result())
                each = [slice(n * unit, (n + 1) * unit) for n in range(len(batch))]
                yield [
                    None if packed.is_unfit[n].any() else encoder.run_of(packed, n) for n in each
                ]
        finally:
            chunks.wait()  # The caller may reuse the cache, even after an early end.

    statuses: dict[int, Download] = {}
    return batches()
