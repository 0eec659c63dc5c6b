"""Measures what a sample of a tensor's numbers says about its axes.

Each channel of a head's keys has its own mean, which is large, and neighbouring tokens are alike
besides. So neighbours along the tokens, or along the batch, mostly have the same sign, and those
along any other axis do not. An axis's *likeness* is the share of neighbours with equal signs, less
the share with opposite ones. In the layers of GPT-2, Pythia-70M and SmolLM2-135M it is:

    keys, along the tokens        0.37 to 0.92
    values, along the tokens     -0.03 to 0.39
    keys, along heads or dim     -0.07 to 0.09
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvcodec.files.regions import Region
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Bytes, Floats
from kvcodec.runtime.host_arrays import as_doubles

KEY_LIKENESS = 0.3  # Along the tokens, keys have more than this, and most values less.
_MIN_LIKENESS = 0.04  # Heads have about this much by chance, however many tokens they have.
_STANDARD_ERRORS = 4  # by which a likeness must exceed that, to count
_MIN_SLICE = 128  # numbers, whose median is then good to about a tenth
_MAX_TENSORS = 3  # Larger samples would take longer.
_MAX_VALUES = 1 << 16  # from each tensor
_CHANNEL_PREFERENCE = 8  # The last axis stays this much longer, as RoPE makes its ends unlike.


class Sample(NamedTuple):
    """The leading corners of a few tensors that have the same axes."""

    corners: list[Floats]

    @staticmethod
    def of(regions: Sequence[Region], data: Bytes) -> "Sample":
        """Samples evenly spaced tensors. Numbers that are not finite count as zeros."""
        filled = [region for region in regions if region.nbytes]
        some = filled[:: max(ceil_div(len(filled), _MAX_TENSORS), 1)]
        with np.errstate(over="ignore"):  # f64 may be beyond the range of f32
            corners = [as_doubles(_corner(each).array(data)).astype(np.float32) for each in some]
        return Sample([np.where(np.isfinite(corner), corner, 0) for corner in corners])

    def at(self, axis: int, index: int) -> "Sample":
        """Picks one index of an axis, which stays with length 1."""
        return Sample([x.take([index], axis) for x in self.corners if index < x.shape[axis]])

    def likeness(self, axis: int) -> float:
        """Returns the likeness along an axis, or 0 where chance could explain it."""
        agreement = pairs = 0
        for corner in self.corners:
            x = np.moveaxis(corner, axis, 0)
            x = x[1:] if len(x) > 2 else x  # The first token is a sink, and unlike the others.
            signs = np.sign(x).astype(np.int8)
            # Copies, such as heads that were repeated for grouped queries, and zeros say nothing.
            products = (signs[1:] * signs[:-1])[x[1:] != x[:-1]]
            agreement += abs(int(products.sum()))  # A sink can be the next token's opposite.
            pairs += int(np.count_nonzero(products))
        if agreement <= _MIN_LIKENESS * pairs + _STANDARD_ERRORS * math.sqrt(pairs):
            return 0.0
        return agreement / pairs

    def magnitude(self) -> float:
        """Returns the median size of the numbers that are not zero, or 0 if there is none."""
        sizes = np.abs(np.concatenate([np.empty(0), *(x[x != 0] for x in self.corners)]))
        return float(np.median(sizes)) if sizes.size else 0.0

    def unevenness(self, axis: int) -> float:
        """Returns how many times larger the numbers are at one index of `axis` than at another."""
        ratios = [1.0]
        for corner in self.corners:
            slices = (np.abs(each[each != 0]) for each in np.moveaxis(corner, axis, 0))
            if sizes := [float(np.median(each)) for each in slices if each.size >= _MIN_SLICE]:
                ratios.append(max(sizes) / min(sizes))
        return max(ratios)


def _corner(region: Region) -> Region:
    """Halves the longest axis until few enough numbers are left."""
    shape = list(region.shape)
    while math.prod(shape) > _MAX_VALUES:
        lengths = [*shape[:-1], shape[-1] / _CHANNEL_PREFERENCE]
        longest = lengths.index(max(lengths))
        shape[longest] = ceil_div(shape[longest], 2)
    return region._replace(shape=tuple(shape))
