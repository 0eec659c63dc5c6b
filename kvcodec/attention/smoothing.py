"""Smoothing, in f32. gpu/attention/smoothing.cuh matches these bits.

A few large channels would set the scale of all the others. So vectors are rotated, which spreads
those over the whole head, and keys lose an offset first. Attention undoes both on the query and the
result, not on each key: for the rotation H, q·k = Hq·(Hk - gain·anchor) + gain·(Hq·anchor).

What is large in keys is mostly constants, which RoPE turns slowly or not at all. They hardly change
within a *page* of 64 tokens, so its *anchor* is made from its first key alone. A page can thus be
filled a token at a time and shared between sequences, and its bytes do not depend on how the tokens
were cut into calls. Each key has the *gain* that leaves the least of it, so an unusual first key
does no harm. A page's *header* is its anchor in fp16, and then a byte for each key's gain.

Values lose no offset. It would save little, and would swamp the tiny values of attention sinks.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvcodec.attention.formats import BLOCK_CHANNELS, FP16_MAX
from kvcodec.runtime.native import lib

PAGE_TOKENS: int = lib.PAGE_TOKENS
_UNIT_GAIN: int = lib.UNIT_GAIN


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


def header_bytes(dim: int) -> int:
    return 2 * dim + PAGE_TOKENS


def split_headers(headers: Tensor) -> tuple[Tensor, Tensor]:
    """Returns views of the anchors `[..., dim]` and of the gains `[..., 64]`."""
    return headers[..., :-PAGE_TOKENS].view(torch.float16), headers[..., -PAGE_TOKENS:]


def large_channels(x: Tensor) -> Tensor:
    """Keeps the channels that stand out from the rest, and sets the others to 0.

    This is for keys that have lost their means. They are mostly noise, which would only blur an
    anchor. A channel counts beyond a threshold `t`, and then as `x - t²/x`. The threshold is a
    multiple of the geometric mean of the nonzero magnitudes, which a few large ones hardly move.
    """
    upper = x.abs().view(torch.int32) >> 16  # A float's upper bits grow with its logarithm.
    count = (upper != 0).sum(-1, keepdim=True).clamp(min=1)
    mean = (upper.sum(-1, keepdim=True) // count).int()
    threshold = lib.LARGE_CHANNEL * (mean << 16).view(torch.float32)
    return (x - threshold * threshold / x).where(x.abs() > threshold, 0)


def anchors_of(x: Tensor) -> Tensor:
    """Returns vectors as anchors: rotated, and in fp16. One that fp16 cannot hold is 0."""
    x = hadamard(x)
    return x.where((x.abs() <= FP16_MAX).all(-1, keepdim=True), 0).half()


def gains_of(keys: Tensor, anchors: Tensor) -> Tensor:
    """Returns the uint8 gain of each rotated key `[..., dim]`."""
    anchors = anchors.float()
    gains = _sum_as_a_warp(keys * anchors) / _sum_as_a_warp(anchors * anchors) * _UNIT_GAIN
    return gains.round().nan_to_num(0).clamp(0, 255).to(torch.uint8)


def offsets_of(anchors: Tensor, gains: Tensor) -> Tensor:
    """Returns what rotated keys with these gains have lost."""
    return gains[..., None].float() / _UNIT_GAIN * anchors.float()


def _sum_as_a_warp(x: Tensor) -> Tensor:
    """Sums the last axis in the kernels' order: each lane's channels, then the lanes in pairs."""
    first, *rest = pad(x, (0, -x.shape[-1] % BLOCK_CHANNELS)).split(BLOCK_CHANNELS, -1)
    x = sum(rest, first)
    while x.shape[-1] > 1:
        x = x[..., ::2] + x[..., 1::2]
    return x[..., 0]
