"""The fixed-width formats that users know, for comparison."""

from collections.abc import Callable
from typing import Any

import torch

from kvcodec.attention.formats import FORMATS, Format


def _fp8(x: Any) -> Any:
    return x.float().clamp(-448, 448).to(torch.float8_e4m3fn).float()


def _through(format: Format) -> Callable[[Any], Any]:
    return lambda x: format.decode(format.encode(x.float().contiguous()), x.shape[-1])


# Bits per value, and what comes back.
BASELINES: dict[str, tuple[float, Callable[[Any], Any]]] = {
    "fp8": (8, _fp8),
    **{format.name: (format.bits, _through(format)) for format in FORMATS if format.scales},
}
