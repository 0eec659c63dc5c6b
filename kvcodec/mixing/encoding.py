"""Takes a batch of blocks through the encoder's stages, from a cache's rows to packed pieces.

Nothing here waits for the device. The stages are:

1. Gather a few layers, and find each block's basis from their Gram matrix.
2. For each group of layers: gather the rows, mix them, quantise them, and code the tiles.
3. Write the notes, and pack the pieces.

A profile changes the first two in a subclass.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvcodec.coding.placement import slot_map
from kvcodec.container import Run, checksum
from kvcodec.mixing.stages import Batch, BatchRoom, Matrix, Stages, described
from kvcodec.mixing.tables import BLOCK, REFLECTORS, STRIP, Layers, groups_of, starts_of
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, Records, address_of, as_bytes
from kvcodec.runtime.device import DeviceBytes
from kvcodec.runtime.native import fill, lib, new_struct, struct_dtype
from kvcodec.tkv2.encoding import Measurements

SAMPLED_LAYERS = 6  # All layers would make a cache 1.4% smaller, and take five times as long.
_FEATURES_PER_REFLECTOR = 64  # With fewer, a reflector costs more bits than it saves.
_TILE_OVERHEAD_BYTES = 2048  # for a tile's header, its states and its classes
_PART_BYTES = sum(struct_dtype(name).itemsize for name in ("MixClasses", "MixPart"))


class Rate(NamedTuple):
    """How finely to code. All but the last are fields of MixLaunch."""

    step: float
    step_per_spread: float
    allowed_error: float
    first_row_item: int
    dead_zone: float
    likely_bits: float  # for each value; a batch that needs more is coded again


class Size(NamedTuple):
    """What an encoder makes room for."""

    blocks: int  # in a batch
    height: int
    group: int  # layers that are coded together
    heap_bytes: int


class Packed(NamedTuple):
    """What a batch came to. Its pieces are valid only if they did not outgrow the heap."""

    heap_bytes: int  # that were needed
    is_unfit: Records  # for each block
    sizes: Integers  # [blocks, pieces]
    checksums: Records  # likewise, if a GPU has computed them


def sampled_layers(count: int) -> range:
    """Returns a few layers that are spread evenly."""
    # Taking all of eight to eleven layers would add a fifth to the CPU's time.
    stride = max(count // SAMPLED_LAYERS, 2 if count >= SAMPLED_LAYERS + 2 else 1)
    return range(stride // 2, count, stride)


def tile_room(height: int, tile_strips: int) -> int:
    """A tile may take 16 bits a value. Finer steps would be lost in a GPU's f16."""
    return 2 * STRIP * max(tile_strips * height, 2 * REFLECTORS) + _TILE_OVERHEAD_BYTES


def bytes_for_block(stages: Stages, layers: Layers) -> int:
    """Returns what a block takes in a batch, without the heap and the matrices of its layers."""
    matrices = (REFLECTORS + BLOCK) * stages.stride_for(BLOCK) + stages.basis_elements
    return stages.item * matrices + _PART_BYTES * int((1 + layers.tiles).sum())


class BlockEncoder:
    """Owns the buffers for batches of one size."""

    def __init__(
        self,
        stages: Stages,
        measured: Measurements,
        layers: Layers,
        tile_strips: int,
        size: Size,
        sampled: Sequence[int] | None = None,
    ) -> None:
        """The basis is found from the `sampled` layers, or by default from `sampled_layers`."""
        self.stages, self.size, self.layers = stages, size, layers
        self.groups = groups_of(layers.count, size.group)
        self._room, self._tile_room = (
            BatchRoom(stages, size.blocks),
            tile_room(size.height, tile_strips),
        )
        arrays = layers.table["arrays"]
        present = arrays["heads"] > 0
        for name in ("first_row_size", "first_channel", "row_parts", "summary"):
            arrays[name][present] = measured.jobs[name]
        self._sample = self._side_by_side(sampled or sampled_layers(layers.count))

        blocks, parts = size.blocks, int((1 + layers.tiles).sum())
        columns = len(self.groups[0]) * STRIP * int(layers.table["strips"][1:].max())
        tiles = len(self.groups[0]) * int(layers.tiles.max())
        # Such a matrix also serves as the tiles' scratch, between its other uses.
        scratch = tiles * self._tile_room // stages.item
        self.group_elements = blocks * max(size.height * stages.stride_for(columns), scratch)
        self.spare = stages.elements(self.group_elements)
        self._make_matrices()
        self._gram = stages.elements(blocks * BLOCK * stages.stride_for(BLOCK))
        self._blocks = stages.buffer(blocks * struct_dtype("MixBlock").itemsize)
        # The heap's counter and each block's flag, and then two u64 for each piece.
        self._flags = 2 * ceil_div(1 + blocks, 2)
        self._results = stages.buffer(4 * self._flags + 16 * blocks * len(layers.table))
        self._buffers = {
            name: stages.buffer(blocks * parts * struct_dtype(struct).itemsize)
            for name, struct in [("classes", "MixClasses"), ("parts", "MixPart")]
        }
        tables = [layers.table, layers.pairs, measured.places, self._sample]
        table, pairs, places, self._sample_address = stages.upload(tables)
        results = address_of(self._results)
        self.launch = new_struct(
            "MixLaunch",
            work={"pairs": pairs, "slots": slot_map(measured.slots), **measured.addresses},
            blocks=address_of(self._blocks),
            layers=table,
            places=places,
            height=size.height,
            tile_strips=tile_strips,
            reflectors=1 + int(layers.table["width"][1:].sum()) // _FEATURES_PER_REFLECTOR,
            block_parts=parts,
            scratch=address_of(self.spare),
            room=self._tile_room,
            heap_used=results,
            unfit=results + 4,
            index=results + 4 * self._flags,
            **measured.chunk_strides,
            **{name: address_of(buffer) for name, buffer in self._buffers.items()},
        )
        self.make_heap(size.heap_bytes)

    def _make_matrices(self) -> None:
        """Makes what `_code_layers` needs besides `spare`. It may change the layers' table."""
        self._mixed = self.stages.elements(self.group_elements)

    def _side_by_side(self, chosen: Sequence[int]) -> Records:
        """Returns a table of these layers alone, whose rows have no gaps between them."""
        table = self.layers.table[np.array(chosen) + 1]
        return fill(table, row_column=starts_of(table["width"].astype(np.int64)))

    def make_heap(self, size: int) -> None:
        self.heap_bytes = size // 8 * 8
        for name in ("heap", "packed"):
            self._buffers.pop(name, None)  # before the new one comes
            self._buffers[name] = self.stages.buffer(size)
            self.launch[name] = address_of(self._buffers[name])
        self.launch["heap_words"] = size // 8

    def encode(self, blocks: Records, rate: Rate) -> None:
        """Queues all stages but the last, which overwrites the pieces of the batch before."""
        with self.stages.working():
            self._encode(blocks, rate)

    def _encode(self, blocks: Records, rate: Rate) -> None:
        self.stages.overwrite(self._blocks, blocks)
        self._results[: self._flags] = 0
        fill(self.launch, **dict(zip(rate._fields[:-1], rate, strict=False)))
        self._batch = batch = Batch(
            self.stages, self._room, self.layers, self.launch, range(len(blocks))
        )
        self._code_bases(batch)
        for group in self.groups:
            self._code_layers(batch, group)
        batch.run(lib.MIX_WRITE_NOTES, range(len(self.layers.table)))

    def pack(self) -> Callable[[], Packed]:
        """Queues the last stage. Calling the result waits for it."""
        count, pieces = self._batch.count, len(self.layers.table)
        self._batch.run(lib.MIX_PACK, range(pieces))
        download = self.stages.fetch(self._results[: self._flags + 4 * count * pieces])

        def packed() -> Packed:
            words = download().view(np.uint32)
            index = words[self._flags :].view(np.uint64).reshape(count, pieces, 2)
            sizes = index[..., 0].astype(np.int64)
            return Packed(8 * int(words[0]), words[1 : 1 + count] > 0, sizes, index[..., 1])

        return packed

    def run_of(self, packed: Packed, blocks: slice) -> Run:
        """Returns the pieces of some of the last batch's blocks."""
        sizes, offset = packed.sizes[blocks].ravel(), int(packed.sizes[: blocks.start].sum())
        data = self.stages.payload(self._buffers["packed"], offset + int(sizes.sum()))
        if isinstance(data, DeviceBytes):
            own = data._replace(size=data.size - offset, offset=offset)
            return Run(own, sizes.tolist(), packed.checksums[blocks].ravel().tolist())
        view = as_bytes(data).data[offset:]
        bounds = zip(starts_of(sizes).tolist(), sizes.cumsum().tolist(), strict=True)
        return Run(view, sizes.tolist(), [checksum(view[start:end]) for start, end in bounds])

    def _code_bases(self, batch: Batch) -> None:
        stages = self.stages
        gram = batch.matrix(self._gram, BLOCK)
        gram[:] = 0
        share = 1 / int(self._sample["width"].sum())
        for _, rows in self.samples(batch, normalise=True):
            stages.add_to_gram(batch, rows, gram, share)
        weights = address_of(batch.weights) if self._weigh(batch) else 0
        batch.run(lib.MIX_FIND_BASIS, weights=weights, source=batch.described(gram))
        stages.build_bases(batch)
        integers = described(batch.integers, REFLECTORS)
        copy = described(stages.matrix(self._gram, len(batch.integers), BLOCK), REFLECTORS)
        batch.run(lib.MIX_QUANTISE, source=integers, target=copy)  # which chooses their classes
        batch.run(lib.MIX_ENCODE_TILES, source=integers)

    def samples(self, batch: Batch, **fields: object) -> Iterator[tuple[int, Matrix]]:
        """Gathers the sampled layers, a group at a time. Yields its first column, and its rows."""
        table = self._sample
        # On the CPU a group's size follows the threads, which must not change the order of a sum.
        size = 1 if self.stages.device == "cpu" else len(self.groups[0])
        for first in range(0, len(table), size):
            layers = range(first, min(first + size, len(table)))
            column = int(table["row_column"][first])
            rows = batch.matrix(self.spare, int(table["width"][first : layers.stop].sum()))
            own = {"target": batch.described(rows, column), "weights": 0, **fields}
            batch.run_on_rows(lib.MIX_GATHER, layers, None, self._sample_address, **own)
            yield column, rows

    def _weigh(self, batch: Batch) -> bool:
        """May put each token's wanted code in the batch's `weights`, and says whether it did."""
        return False

    def mix_into(self, batch: Batch, group: range, target: Matrix) -> None:
        """Gathers the rows of a group of layers, and mixes them."""
        rows = batch.matrix(self.spare, target.shape[1])
        column = self.layers.table["row_column"][group.start]
        batch.run_on_rows(lib.MIX_GATHER, group, target=batch.described(rows, column))
        self.stages.mix(batch, rows, target, inverse=False)

    def _code_layers(self, batch: Batch, group: range) -> None:
        columns, first = self.layers.columns(group), self.layers.table["row_column"][group.start]
        mixed, quantised = (batch.matrix(each, columns) for each in (self._mixed, self.spare))
        self.mix_into(batch, group, mixed)
        source, target = batch.described(mixed, first), batch.described(quantised, first)
        batch.run(lib.MIX_QUANTISE, group, batch.tiles(group), source=source, target=target)
        scratch = address_of(self._mixed)
        batch.run(lib.MIX_ENCODE_TILES, group, batch.tiles(group), source=target, scratch=scratch)
