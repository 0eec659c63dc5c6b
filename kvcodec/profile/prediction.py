"""A profile's products: each layer's rows, from the layers before it and from its coefficients.

A layer's *inputs* are a matrix whose columns are first the prediction's, and then the coefficients.
The products act on each row alone, so they are the same whether or not the tokens are mixed.
"""

from typing import TYPE_CHECKING

import numpy as np

from kvcodec.mixing.products import assign, product
from kvcodec.mixing.stages import Matrix
from kvcodec.mixing.tables import STRIP, starts_of
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Integers, Records

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

_ALIGNED_COLUMNS = 64
_ALL = slice(None)


def rows_width(profile: "Profile", group: int, layers: int) -> int:
    """Counts the features of a group of layers, and of those that predict its first."""
    widest = int(np.diff(profile.columns).max())
    return min((group + profile.depth) * widest, profile.columns[layers])


def matrices_held(profile: "Profile", group: int) -> float:
    """Counts, in layers, a group's rows twice, its inputs, and the rows that predict it."""
    rank_share = max(profile.ranks) / int(np.diff(profile.columns).max())
    return (3 + rank_share) * group + profile.depth


class InputColumns:
    """Where the inputs of a group's layers lie in one matrix. It sets that in a table of layers."""

    def __init__(self, profile: "Profile", table: Records, groups: list[range]) -> None:
        """`table` starts with the basis, and says how many strips each layer needs."""
        ranks = np.array(profile.ranks[: len(table) - 1])
        axes = STRIP * table["strips"][1:].astype(np.int64)
        reserved = round_up(ranks, _ALIGNED_COLUMNS)
        columns: Integers = np.zeros_like(ranks)
        self.width = 0
        for group in groups:
            own = slice(group.start - 1, group.stop - 1)
            columns[own] = starts_of(reserved[own] + axes[own]) + reserved[own]
            self.width = max(self.width, int((reserved[own] + axes[own]).sum()))
        table["coefficient_column"][1:] = columns
        ends = columns + np.minimum(axes, table["width"][1:])
        self.of_layer = list(map(slice, (columns - ranks).tolist(), ends.tolist()))
        # How many of those columns the rows beyond the leading ones need.
        self.deep_widths: list[int] = (ranks + STRIP * table["deep_strips"][1:]).tolist()


class LayerRows:
    """The rows of the group of layers at hand, and in front of them those that predict them."""

    def __init__(self, profile: "Profile", device: str, matrix: Matrix) -> None:
        """`matrix` has `rows_width` columns."""
        self._columns, self._depth, self._matrix = profile.columns, profile.depth, matrix
        self._products = profile.products(device)
        self.first_column = 0  # the feature that the matrix starts at

    def begin(self, first_layer: int) -> None:
        """Makes room for a group, by moving what it is predicted from to the front."""
        kept = self._columns[max(first_layer - self._depth, 0)]
        if kept > self.first_column:
            self._shift_left(kept - self.first_column, self._columns[first_layer] - kept)
            self.first_column = kept

    def _shift_left(self, distance: int, count: int) -> None:
        """Moves `count` columns to the front, in parts: a copy must not overlap its source."""
        for first in range(0, count, distance):
            end = min(first + distance, count)
            assign(self._matrix[:, first:end], self._matrix[:, first + distance : end + distance])

    def of(self, first_layer: int, end_layer: int, rows: slice = _ALL) -> Matrix:
        first, end = self._columns[first_layer], self._columns[end_layer]
        return self._matrix[rows, first - self.first_column : end - self.first_column]

    def predict(self, layer: int, inputs: Matrix) -> None:
        """Fills in the leading columns of a layer's inputs."""
        reduce = self._products[layer].reduce
        if rank := reduce.shape[1]:
            product(self.of(max(layer - self._depth, 0), layer), reduce, inputs[:, :rank])

    def expand(self, layer: int, inputs: Matrix, rows: slice = _ALL) -> None:
        """Makes a layer's rows. `inputs` may lack the last axes, which then count as zeros."""
        expand = self._products[layer].expand[: inputs.shape[1]]
        product(inputs, expand, self.of(layer, layer + 1, rows))
