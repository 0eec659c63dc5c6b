"""The fixed-width formats that users know, for comparison."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from kvcodec.attention.formats import BLOCK_CHANNELS, Q4, Q4_0, Q8, Format

_FP8_MAX = 448  # the largest finite e4m3 number


class Baseline(NamedTuple):
    bits_per_value: float
    round_trip: Callable[[torch.Tensor], torch.Tensor]  # quantises and dequantises, to f32


def _through_fp8(x: torch.Tensor) -> torch.Tensor:
    return x.float().clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).float()


def _through(format: Format, x: torch.Tensor) -> torch.Tensor:
    return format.decode(format.encode(x.float().contiguous()), x.shape[-1])


def _block_baseline(format: Format) -> Baseline:
    bits = 8 * format.row_bytes(BLOCK_CHANNELS) / BLOCK_CHANNELS
    return Baseline(bits, partial(_through, format))


BASELINES = {
    "fp8": Baseline(8, _through_fp8),
    **{each.name: _block_baseline(each) for each in (Q8(), Q4(), Q4_0())},
}
