"""Decompressing with a profile: the tiles give coefficients, and its products give mixed rows."""

from typing import TYPE_CHECKING

from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.uploads import Upload, uploads_from
from kvcodec.container.selection import Selection
from kvcodec.mixing.cpu import CpuStages
from kvcodec.mixing.decoding import BlockDecoder
from kvcodec.mixing.products import part_of
from kvcodec.mixing.selecting import with_strips_in_use
from kvcodec.mixing.stages import Batch
from kvcodec.mixing.tables import LEADING_ROWS, groups_of
from kvcodec.profile.prediction import InputColumns, LayerRows, matrices_held, rows_width
from kvcodec.runtime.arithmetic import even_share
from kvcodec.runtime.arrays import Integers, Records, address_of
from kvcodec.runtime.native import lib

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

# The products are efficient from so many blocks on, and a group's launches from so many layers.
_CPU_BLOCKS, _GPU_BLOCKS = 4, 32
_CPU_GROUP, _GPU_GROUP = 2, 8


class ProfileDecoder(BlockDecoder):
    """The products are in fp16 on a GPU, and in f32 on the CPU."""

    by_row = True  # So the blocks' leading rows, which need more axes, make one matrix.

    def __init__(self, profile: "Profile", selection: Selection, options: DecodingOptions) -> None:
        self._profile = profile
        super().__init__(selection, options, profile.layout)
        self.launch["mean"] = address_of(profile.mean(options.device))
        profile.products(options.device)  # A run must not allocate.

    def _cut(self, block_offsets: Integers, size: int) -> list[Upload]:
        """An upload has a whole batch, since the products need many rows at once."""
        blocks = len(block_offsets)
        return uploads_from(range(0, blocks, even_share(blocks, _GPU_BLOCKS)), block_offsets, size)

    def _make_room(self, selection: Selection, most_blocks: int, budget: int) -> int:
        profile, stages, height = self._profile, self.stages, self.chosen.height
        self.layers = layers = with_strips_in_use(selection, self.chosen)
        widest = int(layers.table["width"][1:].max())
        if isinstance(stages, CpuStages):
            blocks, group = min(most_blocks, _CPU_BLOCKS), _CPU_GROUP
        else:

            def held(group: int) -> float:
                return matrices_held(profile, group) - group * self.is_fused

            planes = budget // (stages.item * height * widest)  # of one block and layer
            blocks = even_share(most_blocks, max(min(_GPU_BLOCKS, int(planes / held(2))), 1))
            fitting = (n for n in range(_GPU_GROUP, 1, -1) if blocks * held(n) <= planes)
            group = next(fitting, 1)
        self.groups = groups_of(layers.count, group)
        self._columns = InputColumns(profile, layers.table, self.groups)
        self._rows_width = rows_width(profile, len(self.groups[0]), layers.count)
        rows = blocks * height
        self._rows = stages.elements(rows * stages.stride_for(self._rows_width))
        self._inputs = stages.elements(rows * stages.stride_for(self._columns.width))
        if not self.is_fused:
            self.unmixed = stages.elements(rows * stages.stride_for(len(self.groups[0]) * widest))
        return blocks

    def _restore(self, batch: Batch, group: range, places: Records) -> None:
        first, end = group.start - 1, group.stop - 1
        inputs = batch.matrix(self._inputs, self._columns.width)
        self.decode_tiles(batch, group, batch.described(inputs))
        if not first:
            matrix = batch.matrix(self._rows, self._rows_width)
            self._held = LayerRows(self._profile, self.stages.device, matrix)
        held = self._held
        held.begin(first, layer_by_layer=True)
        leading = batch.count * LEADING_ROWS
        for layer in range(first, end):
            own = part_of(inputs, columns=self._columns.of_layer[layer])
            held.predict(layer, own)
            deep = self._columns.deep_widths[layer]
            if deep < own.shape[1] and leading < batch.rows:
                held.expand(layer, part_of(own, slice(leading)), slice(leading))
                rest = slice(leading, None)
                held.expand(layer, part_of(own, rest, slice(deep)), rest)
            else:
                held.expand(layer, own)
        places_here = self.layers.table["arrays"]["place"][group.start : group.stop, 0]
        if (places_here != lib.MIX_NO_PLACE).any():
            self.store(batch, group, held.of(first, end), places)
