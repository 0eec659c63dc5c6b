"""The fixed-width formats that users know, simulated for comparison."""

from collections.abc import Callable
from typing import Any

import torch

BLOCK = 32  # channels that share a scale


def _blockwise(quantise: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: torch.cat([quantise(block) for block in x.float().split(BLOCK, -1)], -1)


def _codes(x: Any, scale: Any, low: int, high: int) -> Any:
    """Times the scale, which is kept as fp16."""
    scale = scale.half().float()
    return (x / scale).nan_to_num().round().clamp(low, high) * scale


def _fp8(x: Any) -> Any:
    return x.float().clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _q8(x: Any) -> Any:
    return _codes(x, x.abs().amax(-1, keepdim=True) / 127, -127, 127)


def _q4(x: Any) -> Any:
    low, high = x.aminmax(dim=-1, keepdim=True)
    return _codes(x - low.half().float(), (high - low) / 15, 0, 15) + low.half().float()


def _q4_0(x: Any) -> Any:
    return _codes(x, x.gather(-1, x.abs().argmax(-1, keepdim=True)) / -8, -8, 7)


# Bits per value, and what comes back.
BASELINES: dict[str, tuple[float, Callable[[Any], Any]]] = {
    "fp8": (8, _fp8),
    "q8": (8.5, _blockwise(_q8)),
    "q4": (5, _blockwise(_q4)),
    "q4_0": (4.5, _blockwise(_q4_0)),
}
