"""Smoothing, in f32. gpu/attention/smoothing.cuh matches these bits.

A few large channels would set the scale of all the others. So vectors are rotated, which spreads
those over the whole head, and keys lose an offset first. Attention undoes both on the query and the
result, not on each key: for the rotation H, q·k = Hq·(Hk - anchor) + Hq·anchor.

The large channels of keys are mostly constants that RoPE turns slowly. They hardly change within a
*page* of 64 tokens, so the page's first key foretells them, and its *anchor* is made from that key
alone. A page can thus be filled a token at a time and shared between sequences, and its bytes do
not depend on how the tokens were cut into calls.

Values lose no offset. It would save little, and would swamp the tiny values of attention sinks.
"""

import torch
from torch import Tensor

from kvcodec.attention.formats import FP16_MAX
from kvcodec.runtime.native import lib

PAGE_TOKENS: int = lib.PAGE_TOKENS


def hadamard(x: Tensor) -> Tensor:
    """Applies the orthonormal Hadamard rotation, which is its own inverse, to the last axis.

    It covers runs of the largest power of two that divides that axis.
    """
    dim = x.shape[-1]
    size = dim & -dim
    for level in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x * size**-0.5


def anchors_of(keys: Tensor) -> Tensor:
    """Returns the fp16 anchors, rotated, of pages that begin with these keys `[..., dim]`.

    Subtracting a whole key would double the variance of the channels that are mere noise. So a
    channel `x` counts only beyond a threshold `t`, and then as `x - t²/x`. The threshold is a
    multiple of the geometric mean of the nonzero magnitudes, which a few large ones hardly move. An
    anchor that fp16 cannot hold is 0.
    """
    upper = keys.abs().view(torch.int32) >> 16  # A float's upper bits grow with its logarithm.
    count = (upper != 0).sum(-1, keepdim=True).clamp(min=1)
    mean = (upper.sum(-1, keepdim=True) // count).int()
    threshold = lib.ANCHOR_THRESHOLD * (mean << 16).view(torch.float32)
    anchors = hadamard((keys - threshold * threshold / keys).where(keys.abs() > threshold, 0))
    fits = (keys.abs() <= FP16_MAX) & (anchors.abs() <= FP16_MAX)
    return anchors.where(fits.all(-1, keepdim=True), 0).half()
