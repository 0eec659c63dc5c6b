"""The quantisation formats and the Hadamard rotation, in f32. The kernels match these bits.

A *block* is 32 consecutive channels of one token and head, which share a scale `d` and, in q4, a
minimum `m`. docs/formats/attention.md defines each format.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.native import lib

BLOCK_CHANNELS: int = lib.BLOCK_CHANNELS
FP16_MAX = 65504.0


class Format(NamedTuple):
    """Quantises one head's vector to a *row* of bytes: its codes, and then its fp16 scales.

    Four-bit codes share a byte, with the even channel in the low nibble.
    """

    name: str
    code_bits: int
    scales: int  # for each block: none, d, or d and m

    @property
    def bits(self) -> float:
        """The bits that a value takes, with its share of the scales."""
        return self.code_bits + 16 * self.scales / BLOCK_CHANNELS

    @property
    def limit(self) -> float:
        """The largest magnitude that the format accepts."""
        return lib.MAX_QUANTISED if self.scales else FP16_MAX

    def code_bytes(self, dim: int) -> int:
        return dim * self.code_bits // 8

    def row_bytes(self, dim: int) -> int:
        return self.code_bytes(dim) + 2 * self.scales * ceil_div(dim, BLOCK_CHANNELS)

    def encode(self, x: Tensor) -> Tensor:
        """Quantises f32 `[..., dim]` to uint8 rows."""
        if not self.scales:
            return x.half().contiguous().view(torch.uint8)
        dim = x.shape[-1]
        if dim % BLOCK_CHANNELS:  # Repeating a value leaves a short block's scales as they are.
            x = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], -dim % BLOCK_CHANNELS)], -1)
        codes, *scales = _QUANTISERS[self.name](x.unflatten(-1, (-1, BLOCK_CHANNELS)))
        codes = codes.flatten(-2)[..., :dim].to(torch.int8).view(torch.uint8)
        if self.code_bits == 4:
            codes = pack_nibbles(codes)
        # The scales are joined as bytes, since `cat` refuses fp16 under autocast to bf16.
        scale_bytes = torch.cat([each.view(torch.uint8) for each in scales], -1)
        return torch.cat([codes, scale_bytes.flatten(-2)], -1)

    def decode(self, rows: Tensor, dim: int) -> Tensor:
        """Dequantises uint8 rows to f32 `[..., dim]`."""
        if not self.scales:
            return rows.contiguous().view(torch.float16).float()
        codes, scales = self.split(rows, dim)
        x = (unpack_nibbles(codes) if self.code_bits == 4 else codes.view(torch.int8)).float()
        x = torch.nn.functional.pad(x, (0, -dim % BLOCK_CHANNELS)).unflatten(
            -1, (-1, BLOCK_CHANNELS)
        )
        if self.name == "q4_0":
            x -= 8
        x *= scales[..., :1]
        if self.name == "q4":  # The product is exact, so this equals a fused multiply-add.
            x += scales[..., 1:]
        return x.flatten(-2)[..., :dim]

    def split(self, rows: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Returns the rows' code bytes, and their scales as fp16 `[..., blocks, scales]`."""
        size = self.code_bytes(dim)
        scales = rows[..., size:].clone(memory_format=torch.contiguous_format)
        return rows[..., :size], scales.view(torch.float16).unflatten(-1, (-1, self.scales))


# These are in the order of the enum in gpu/attention/call.h.
FORMATS = (
    Format("f16", code_bits=16, scales=0),
    Format("q8", code_bits=8, scales=1),
    Format("q4", code_bits=4, scales=2),
    Format("q4_0", code_bits=4, scales=1),
)


def format_index(name: object) -> int:
    """Returns the index in FORMATS of the format with this name."""
    names = [each.name for each in FORMATS]
    if name not in names:
        raise KVCodecError(f"format {brief(name)} is not known; use {', '.join(names)}")
    return names.index(name)


def pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def unpack_nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _divide(x: Tensor, divisor: float) -> Tensor:
    """Divides exactly. Given a plain number, torch on a GPU would multiply by its inverse."""
    return x / x.new_full((1,), divisor)


def _nearest_code(x: Tensor, d: Tensor, low: int, high: int) -> Tensor:
    return (x / d).round().clamp(low, high).where(d != 0, 0)


def _q8(x: Tensor) -> tuple[Tensor, ...]:
    d = _divide(x.abs().amax(-1, keepdim=True), 127).half()
    return _nearest_code(x, d, -127, 127), d


def _q4(x: Tensor) -> tuple[Tensor, ...]:
    low, high = (end + 0.0 for end in x.aminmax(dim=-1, keepdim=True))  # Adding 0 turns -0 into 0.
    d, m = _divide(high - low, 15).half(), low.half()
    return _nearest_code(x - m, d, 0, 15), d, m


def _q4_0(x: Tensor) -> tuple[Tensor, ...]:
    """Follows ggml's Q4_0, which multiplies by the inverse of the scale before rounding that."""
    d = x.gather(-1, x.abs().argmax(-1, keepdim=True)) / -8
    codes = x * (1 / d).where(d != 0, 0) + 8.5
    return codes.nan_to_num(0, 0, 0).trunc().clamp(max=15), d.half()


_QUANTISERS = {"q8": _q8, "q4": _q4, "q4_0": _q4_0}


def hadamard(x: Tensor) -> Tensor:
    """Applies the orthonormal Hadamard rotation, which is its own inverse, to the last axis.

    It covers runs of the largest power of two that divides that axis. Smoothing subtracts each
    channel's mean and then applies this, so that no outlier channel sets its block's scale.
    """
    dim = x.shape[-1]
    size = dim & -dim
    for level in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x * size**-0.5
