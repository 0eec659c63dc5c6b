"""The arithmetic of the block formats, and of smoothing, in f32. The kernels match its bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.native import lib

BLOCK: int = lib.BLOCK_CHANNELS
HALF_MAX = 65504.0


class Format(NamedTuple):
    """A token's *row* is its codes (of four bits: even channels low), then its fp16 scales."""

    name: str
    code_bits: int
    scales: int  # for each block: none, d, or d and m

    @property
    def bits(self) -> float:
        return self.code_bits + 16 * self.scales / BLOCK

    @property
    def limit(self) -> float:
        """The largest magnitude that it takes."""
        return lib.MAX_QUANTISED if self.scales else HALF_MAX

    def code_bytes(self, dim: int) -> int:
        return dim * self.code_bits // 8

    def row_bytes(self, dim: int) -> int:
        return self.code_bytes(dim) + 2 * self.scales * -(-dim // BLOCK)

    def encode(self, x: Tensor) -> Tensor:
        """uint8 rows for f32 `[..., dim]`."""
        if not self.scales:
            return x.half().contiguous().view(torch.uint8)
        dim = x.shape[-1]
        if dim % BLOCK:  # repeating a value leaves a short block's scales as they are
            x = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], -dim % BLOCK)], -1)
        codes, *scales = _CODERS[self.name](x.unflatten(-1, (-1, BLOCK)))
        codes = codes.flatten(-2)[..., :dim].to(torch.int8).view(torch.uint8)
        if self.code_bits == 4:
            codes = codes[..., ::2] | codes[..., 1::2] << 4
        # Joined as bytes, since `cat` refuses fp16 under autocast to bf16.
        scale_bytes = torch.cat([each.view(torch.uint8) for each in scales], -1)
        return torch.cat([codes, scale_bytes.flatten(-2)], -1)

    def decode(self, rows: Tensor, dim: int) -> Tensor:
        if not self.scales:
            return rows.contiguous().view(torch.float16).float()
        codes, scales = self.split(rows, dim)
        x = nibbles(codes).float() if self.code_bits == 4 else codes.view(torch.int8).float()
        x = torch.nn.functional.pad(x, (0, -dim % BLOCK)).unflatten(-1, (-1, BLOCK))
        if self.name == "q4_0":
            x -= 8
        x *= scales[..., :1]
        if self.name == "q4":  # the product is exact, so this is a fused multiply-add
            x += scales[..., 1:]
        return x.flatten(-2)[..., :dim]

    def split(self, rows: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The codes' bytes, and fp16 `[..., blocks, scales]`."""
        size = self.code_bytes(dim)
        scales = rows[..., size:].clone(memory_format=torch.contiguous_format)
        return rows[..., :size], scales.view(torch.float16).unflatten(-1, (-1, self.scales))


# In the order of the enum in gpu/attention/call.h.
FORMATS = (Format("f16", 16, 0), Format("q8", 8, 1), Format("q4", 4, 2), Format("q4_0", 4, 1))


def format_named(name: object) -> Format:
    for each in FORMATS:
        if each.name == name:
            return each
    names = ", ".join(each.name for each in FORMATS)
    raise KVCodecError(f"format {brief(name)} is not known; use {names}")


def nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _divided(x: Tensor, divisor: float) -> Tensor:
    """On a GPU, torch would multiply by a plain number's inverse."""
    return x / x.new_full((1,), divisor)


def _nearest(x: Tensor, d: Tensor, low: int, high: int) -> Tensor:
    return (x / d).round().clamp(low, high).where(d != 0, 0)


def _q8(x: Tensor) -> tuple[Tensor, ...]:
    d = _divided(x.abs().amax(-1, keepdim=True), 127).half()
    return _nearest(x, d, -127, 127), d


def _q4(x: Tensor) -> tuple[Tensor, ...]:
    low, high = (end + 0.0 for end in x.aminmax(dim=-1, keepdim=True))  # never -0
    d, m = _divided(high - low, 15).half(), low.half()
    return _nearest(x - m, d, 0, 15), d, m


def _q4_0(x: Tensor) -> tuple[Tensor, ...]:
    """ggml's Q4_0, which multiplies by the inverse of the scale before that is rounded."""
    d = x.gather(-1, x.abs().argmax(-1, keepdim=True)) / -8
    codes = x * (1 / d).where(d != 0, 0) + 8.5
    return codes.nan_to_num(0, 0, 0).trunc().clamp(max=15), d.half()


_CODERS = {"q8": _q8, "q4": _q4, "q4_0": _q4_0}


def rotate(x: Tensor) -> Tensor:
    """The orthonormal Hadamard transform, over runs of the largest power of two dividing dim.

    It is its own inverse. Smoothing takes away each channel's mean and then applies this, so that
    no channel's size sets its block's step.
    """
    dim = x.shape[-1]
    size = dim & -dim
    for level in range(size.bit_length() - 1):
        a, b = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x * size**-0.5
