"""Decompressing with a profile: the tiles give coefficients, and its products give mixed rows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.pieces import PieceUploads
from kvcodec.coding.uploads import Upload
from kvcodec.container.selection import Selection
from kvcodec.mixing.cpu import CpuStages
from kvcodec.mixing.decoding import BlockDecoder
from kvcodec.mixing.selecting import with_strips_in_use
from kvcodec.mixing.stages import Batch
from kvcodec.mixing.tables import BLOCK, LEADING_ROWS, groups_of
from kvcodec.profile.prediction import InputColumns, LayerRows, matrices_held, rows_width
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, Records, address_of
from kvcodec.runtime.device import DeviceWork
from kvcodec.runtime.native import fill, lib

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

# The products are efficient from so many rows on, and a group's launches from so many layers.
_CPU_ROWS, _GPU_ROWS = 1024, 8192
_CPU_GROUP, _GPU_GROUP = 2, 8


class ProfileDecoder(BlockDecoder):
    """The products are in fp16 on a GPU, and in f32 on the CPU."""

    by_row = True  # So the blocks' leading rows, which need more axes, make one matrix.

    def __init__(self, profile: "Profile", selection: Selection, options: DecodingOptions) -> None:
        self._profile = profile
        super().__init__(selection, options, profile.layout)
        self.launch["mean"] = address_of(profile.mean(options.device))
        profile.products(options.device)  # A run must not allocate.

    def _upload(
        self, gpu: DeviceWork, selection: Selection, offsets: Integers, options: DecodingOptions
    ) -> Integers:
        """All blocks' first layers make one upload, and the others hide behind their products."""
        chosen, size = self.chosen, int(offsets[-1])
        middle = int(offsets[len(chosen.blocks) * chosen.early])

        def cut() -> list[Upload]:
            return [Upload(0, 1, 0, middle), Upload(1, 2, middle, size)][: 1 + (middle < size)]

        self._pieces = pieces = PieceUploads(
            gpu, selection, chosen.needed, offsets, cut, 2, options
        )
        return pieces.addresses()

    def _arrived(self, launch: Records) -> Iterator[range]:
        self._arrivals = self._pieces.arrivals()
        base = next(self._arrivals)
        fill(launch, work={"bytes": 0 if self._gpu else base})
        yield range(len(self.chosen.blocks))

    def _make_room(self, selection: Selection, most_blocks: int, budget: int) -> int:
        profile, stages, height = self._profile, self.stages, self.chosen.height
        self.layers = layers = with_strips_in_use(selection, self.chosen)
        widest = int(layers.table["width"][1:].max())
        if isinstance(stages, CpuStages):
            blocks, group = min(most_blocks, _CPU_ROWS // BLOCK), _CPU_GROUP
        else:

            def held(group: int) -> float:
                return matrices_held(profile, group) - group * self.is_fused

            planes = budget // (stages.item * height * widest)  # of one block and layer
            blocks = min(most_blocks, _GPU_ROWS // BLOCK, int(planes / held(2)))
            blocks = ceil_div(most_blocks, ceil_div(most_blocks, max(blocks, 1)))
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
        if not first:
            matrix = batch.matrix(self._rows, self._rows_width)
            self._held = LayerRows(self._profile, self.stages.device, matrix)
        held, inputs = self._held, batch.matrix(self._inputs, self._columns.width)
        held.begin(first)
        if group.stop > self.chosen.early:
            next(self._arrivals, None)
        self.decode_tiles(batch, group, batch.described(inputs))
        leading = batch.count * LEADING_ROWS
        for layer in range(first, end):
            own = inputs[:, self._columns.of_layer[layer]]
            held.predict(layer, own)
            deep = self._columns.deep_widths[layer]
            if deep < own.shape[1] and leading < batch.rows:
                held.expand(layer, own[:leading], slice(leading))
                held.expand(layer, own[leading:, :deep], slice(leading, None))
            else:
                held.expand(layer, own)
        places_here = self.layers.table["arrays"]["place"][group.start : group.stop, 0]
        if (places_here != lib.MIX_NO_PLACE).any():
            self.store(batch, group, held.of(first, end), places)
