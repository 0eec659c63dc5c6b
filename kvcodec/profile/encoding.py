"""Compressing with a profile: it weighs a block's tokens, and codes what its prediction misses."""

from typing import TYPE_CHECKING

import numpy as np

from kvcodec.coding.rate import TooFine
from kvcodec.mixing.encoding import BlockEncoder, Size
from kvcodec.mixing.products import add_product, assign, product
from kvcodec.mixing.stages import Batch, Stages
from kvcodec.mixing.tables import BLOCK, UNIT, Layers
from kvcodec.profile.prediction import InputColumns, LayerRows, rows_width
from kvcodec.runtime.arrays import address_of
from kvcodec.runtime.native import lib
from kvcodec.tkv2.encoding import Measurements

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

# A token's step is divided by 2^(code / 2). The floor keeps a wrong guess of "unimportant" from
# costing answers, and the ceiling keeps one of "important" from costing many bits.
MIN_WEIGHT_CODE, MAX_WEIGHT_CODE = -2, 3
_FP16_RANGE = 60_000  # a GPU decodes in fp16


class ProfileBlockEncoder(BlockEncoder):
    def __init__(
        self,
        profile: "Profile",
        stages: Stages,
        measured: Measurements,
        layers: Layers,
        tile_strips: int,
        size: Size,
    ) -> None:
        self._profile, device = profile, stages.device
        self._products, self._analysis = profile.products(device), profile.analysis(device)
        self._importance = profile.importance(device)
        super().__init__(stages, measured, layers, tile_strips, size, profile.sampled_layers)
        self.launch["mean"] = address_of(profile.mean(device))

    def _make_matrices(self) -> None:
        stages, rows = self.stages, self.size.blocks * self.size.height
        self._columns = InputColumns(self._profile, self.layers.table, self.groups)
        self._rows_width = rows_width(self._profile, len(self.groups[0]), self.layers.count)
        hidden = len(self._importance.bias) if self._importance else 0
        self._rows = stages.elements(rows * stages.stride_for(max(self._rows_width, hidden)))
        self._inputs = stages.elements(rows * stages.stride_for(self._columns.width))

    def _weigh(self, batch: Batch) -> bool:
        if (network := self._importance) is None:
            return False
        hidden, codes = batch.matrix(self._rows, len(network.bias)), batch.matrix(self._inputs, 1)
        assign(hidden, network.bias)
        for column, rows in self.samples(batch, step=1):
            add_product(rows, network.first[column : column + rows.shape[1]], hidden, UNIT)
        product(hidden.clip(0, None), network.last, codes)
        weights = batch.weights[: batch.count * BLOCK].reshape(-1, BLOCK)
        codes = codes.clip(MIN_WEIGHT_CODE, MAX_WEIGHT_CODE)
        assign(weights[:, : batch.height], codes.reshape(-1, batch.height))
        return True

    def _code_layers(self, batch: Batch, group: range) -> None:
        """Each layer is predicted from what the decoder will hold of the layers before it."""
        first, end, table = group.start - 1, group.stop - 1, self.layers.table
        if not first:
            matrix = batch.matrix(self._rows, self._rows_width)
            self._held = LayerRows(self._profile, self.stages.device, matrix)
        held, inputs = self._held, batch.matrix(self._inputs, self._columns.width)
        held.begin(first)
        self.mix_into(batch, group, held.of(first, end))
        target = batch.described(inputs)
        for layer in range(first, end):
            rows, own = held.of(layer, layer + 1), inputs[:, self._columns.of_layer[layer]]
            if rank := self._profile.ranks[layer]:
                held.predict(layer, own)
                prediction = own[:, :rank]
                if isinstance(prediction, np.ndarray) and not abs(prediction).max() < _FP16_RANGE:
                    raise TooFine  # On a GPU it would overflow, and MIX_QUANTISE would notice.
                add_product(prediction, self._products[layer].expand[:rank], rows, -1)
            entry = range(layer + 1, layer + 2)
            missed = batch.matrix(self.spare, self.layers.columns(entry))[:, : rows.shape[1]]
            product(rows, self._analysis[layer], missed)
            source = batch.described(missed, table["coefficient_column"][layer + 1])
            batch.run(lib.MIX_QUANTISE, entry, batch.tiles(entry), source=source, target=target)
            if layer + 1 < self.layers.count:
                held.expand(layer, own)
        batch.run(lib.MIX_ENCODE_TILES, group, batch.tiles(group), source=target)
