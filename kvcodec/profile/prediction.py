"""A profile's products: each layer's rows, from the layers before it and from its coefficients.

A layer's *inputs* are a matrix whose columns are first the prediction's, and then the coefficients.
The products act on each row alone, so they are the same whether or not the tokens are mixed.
"""

from typing import TYPE_CHECKING

from kvcodec.mixing.products import ALL, assign, part_of, product
from kvcodec.mixing.stages import Matrix
from kvcodec.mixing.tables import STRIP
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Records

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

_ALIGNED_COLUMNS = 64


def rows_width(profile: "Profile", group: int, layers: int) -> int:
    """Counts the features of a group of layers, and of those that predict its first."""
    return min((group + profile.depth) * profile.widest, profile.columns[layers])


def matrices_held(profile: "Profile", group: int) -> float:
    """Counts, in layers, a group's rows twice, its inputs, and the rows that predict it."""
    return (3 + max(profile.ranks) / profile.widest) * group + profile.depth


class InputColumns:
    """Where the inputs of a group's layers lie in one matrix. It sets that in a table of layers."""

    def __init__(self, profile: "Profile", table: Records, groups: list[range]) -> None:
        """`table` starts with the basis, and says how many strips each layer needs."""
        strips, deep_strips, widths = (
            table[name][1:].tolist() for name in ("strips", "deep_strips", "width")
        )
        self.width = 0
        self.of_layer: list[slice] = []
        # How many of those columns the rows beyond the leading ones need.
        self.deep_widths: list[int] = []
        coefficient_columns = []
        for group in groups:
            column = 0
            for layer in range(group.start - 1, group.stop - 1):
                rank, axes = profile.ranks[layer], STRIP * strips[layer]
                column += round_up(rank, _ALIGNED_COLUMNS)
                coefficient_columns.append(column)
                self.of_layer.append(slice(column - rank, column + min(axes, widths[layer])))
                self.deep_widths.append(rank + STRIP * deep_strips[layer])
                column += axes
            self.width = max(self.width, column)
        table["coefficient_column"][1:] = coefficient_columns


class LayerRows:
    """The rows of the group of layers at hand, and in front of them those that predict them."""

    def __init__(self, profile: "Profile", device: str, matrix: Matrix) -> None:
        """`matrix` has `rows_width` columns."""
        self._columns, self._depth, self._matrix = profile.columns, profile.depth, matrix
        self._products = profile.products(device)
        self.first_column = 0  # the feature that the matrix starts at

    def begin(self, first_layer: int, *, layer_by_layer: bool = False) -> None:
        """Makes room for a group, by moving what it is predicted from to the front.

        Args:
            layer_by_layer: no layer is written before it has been predicted. If only the layer
                before predicts it, that one can then stay where it is.
        """
        kept = self._columns[max(first_layer - self._depth, 0)]
        if layer_by_layer and self._depth == 1 and first_layer:
            self._left_behind = self.of(first_layer - 1, first_layer)
            self.first_column = self._columns[first_layer]
        elif kept > self.first_column:
            self._shift_left(kept - self.first_column, self._columns[first_layer] - kept)
            self.first_column = kept

    def _shift_left(self, distance: int, count: int) -> None:
        """Moves `count` columns to the front, in parts: a copy must not overlap its source."""
        for first in range(0, count, distance):
            end = min(first + distance, count)
            assign(self._matrix[:, first:end], self._matrix[:, first + distance : end + distance])

    def of(self, first_layer: int, end_layer: int, rows: slice = ALL) -> Matrix:
        first, end = self._columns[first_layer], self._columns[end_layer]
        if first < self.first_column:
            return self._left_behind
        columns = slice(first - self.first_column, end - self.first_column)
        return part_of(self._matrix, rows, columns)

    def predict(self, layer: int, inputs: Matrix) -> None:
        """Fills in the leading columns of a layer's inputs."""
        reduce = self._products[layer].reduce
        if rank := reduce.shape[1]:
            earlier = self.of(max(layer - self._depth, 0), layer)
            product(earlier, reduce, part_of(inputs, columns=slice(rank)))

    def expand(self, layer: int, inputs: Matrix, rows: slice = ALL) -> None:
        """Makes a layer's rows. `inputs` may lack the last axes, which then count as zeros."""
        expand = part_of(self._products[layer].expand, slice(inputs.shape[1]))
        product(inputs, expand, self.of(layer, layer + 1, rows))
