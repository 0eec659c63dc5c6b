"""What a sample of a tensor's numbers says about its axes.

Each channel of a head's keys has its own mean, which is large, and neighbouring tokens are alike
besides. So a step along the tokens, or along the batch, mostly keeps a number's sign, and a step
along any other axis does not. An axis's *likeness* is the share of steps that keep the sign, less
the share that flip it. In the layers of GPT-2, Pythia-70M and SmolLM2-135M it is:

    keys, along the tokens        0.37 to 0.92
    values, along the tokens     -0.03 to 0.39
    keys, along heads or dim     -0.07 to 0.09
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvcodec.files.regions import Region
from kvcodec.runtime.arrays import Bytes, Floats

KEY_LIKENESS = 0.3  # along the tokens, keys have more than this, and most values less
_MIN_LIKENESS = 0.04  # heads have about this much by chance, however many tokens they have
_STANDARD_ERRORS = 4
_MIN_SLICE = 128  # numbers, whose median is then good to about a tenth
_MAX_TENSORS = 3
_MAX_VALUES = 1 << 16  # from each tensor
_CHANNEL_PREFERENCE = 8  # the last axis stays this much longer, as RoPE makes its ends unlike


class Sample(NamedTuple):
    """The leading corners of a few tensors that have the same axes."""

    blocks: list[Floats]

    @staticmethod
    def of(regions: Sequence[Region], data: Bytes) -> "Sample":
        filled = [region for region in regions if region.nbytes]
        some = filled[:: max(math.ceil(len(filled) / _MAX_TENSORS), 1)]
        blocks = (_corner(region).tensor(data).float().numpy() for region in some)
        return Sample([np.where(np.isfinite(block), block, 0) for block in blocks])

    def at(self, axis: int, index: int) -> "Sample":
        """The axis stays, with length 1."""
        return Sample([b.take([index], axis) for b in self.blocks if index < b.shape[axis]])

    def likeness(self, axis: int) -> float:
        """It is 0 where chance could explain it."""
        agreement = steps = 0
        for block in self.blocks:
            x = np.moveaxis(block, axis, 0)
            x = x[1:] if len(x) > 2 else x  # the first token is a sink, and unlike the others
            signs = np.sign(x).astype(np.int8)
            # Copies, such as heads that were repeated for grouped queries, and zeros say nothing.
            products = (signs[1:] * signs[:-1])[x[1:] != x[:-1]]
            agreement += abs(int(products.sum()))  # a sink can be the opposite of the next token
            steps += int(np.count_nonzero(products))
        if agreement <= _MIN_LIKENESS * steps + _STANDARD_ERRORS * math.sqrt(steps):
            return 0.0
        return agreement / steps

    def magnitude(self) -> float:
        """The median size of the numbers that are not zero; 0 if there is none."""
        sizes = np.abs(np.concatenate([np.empty(0), *(b[b != 0] for b in self.blocks)]))
        return float(np.median(sizes)) if sizes.size else 0.0

    def unevenness(self, axis: int) -> float:
        """How many times larger the numbers are at one index of the axis than at another."""
        ratios = [1.0]
        for block in self.blocks:
            slices = (np.abs(each[each != 0]) for each in np.moveaxis(block, axis, 0))
            if sizes := [float(np.median(each)) for each in slices if each.size >= _MIN_SLICE]:
                ratios.append(max(sizes) / min(sizes))
        return max(ratios)


def _corner(region: Region) -> Region:
    """The longest axis is halved until few enough numbers are left."""
    shape = list(region.shape)
    while math.prod(shape) > _MAX_VALUES:
        lengths = [*shape[:-1], shape[-1] / _CHANNEL_PREFERENCE]
        longest = lengths.index(max(lengths))
        shape[longest] = (shape[longest] + 1) // 2
    return region._replace(shape=tuple(shape))
