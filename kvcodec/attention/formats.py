"""The quantisation formats, each one class. Their structs in gpu/attention/formats.cuh match them
bit for bit, and docs/formats/attention.md defines them.

A *block* is 32 consecutive channels of one token and head. A *row* is the bytes of one token and
head: its codes, and then any scales in fp16. Arithmetic is f32.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import pad

from kvcodec.errors import KVCodecError, brief
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.native import lib

BLOCK_CHANNELS: int = lib.BLOCK_CHANNELS
FRAGMENT_CHANNELS = 16
FP16_MAX = 65504.0


class Format(ABC):
    """Turns vectors into rows and back.

    Attributes:
        name: in capitals, also the name of the kernels' struct.
        width: the bits of a stored code: 4, 8 or 16.
        limit: the largest magnitude that the format accepts.
    """

    name: str
    width: int
    limit: float

    @abstractmethod
    def code_bytes(self, dim: int) -> int: ...

    @abstractmethod
    def row_bytes(self, dim: int) -> int: ...

    @abstractmethod
    def encode(self, x: Tensor) -> Tensor:
        """Quantises f32 `[..., dim]` to uint8 rows."""

    @abstractmethod
    def decode(self, rows: Tensor, dim: int) -> Tensor:
        """Dequantises uint8 rows to f32 `[..., dim]`."""

    @abstractmethod
    def pack(self, rows: Tensor, dim: int) -> dict[str, Tensor]:
        """Returns the rows as the tensors of an export, by the suffix of each tensor's name."""

    def unpack(self, parts: list[Tensor]) -> Tensor:
        """Returns the rows `[heads, tokens, bytes]` for one sequence of what `pack` made."""
        return torch.cat([part.flatten(2).contiguous().view(torch.uint8) for part in parts], -1)

    def nan_row(self, dim: int) -> Tensor:
        """Returns a row that decodes to NaN: its scales are NaN, or its codes if it has none."""
        row = torch.zeros(self.row_bytes(dim) // 2, dtype=torch.float16, device="cpu")
        row[self.code_bytes(dim) % self.row_bytes(dim) // 2 :] = torch.nan
        return row.view(torch.uint8)


class F16(Format):
    name, width, limit = "f16", 16, FP16_MAX

    def code_bytes(self, dim: int) -> int:
        return 2 * dim

    def row_bytes(self, dim: int) -> int:
        return 2 * dim

    def encode(self, x: Tensor) -> Tensor:
        return x.half().contiguous().view(torch.uint8)

    def decode(self, rows: Tensor, dim: int) -> Tensor:
        return rows.contiguous().view(torch.float16).float()

    def pack(self, rows: Tensor, dim: int) -> dict[str, Tensor]:
        return {"": rows.contiguous().view(torch.float16)}


class _Integers(Format):
    """Codes of `bits` bits that mean `(code - zero)·d`, plus `m` if there are two `scales`.

    Codes of 8 bits are signed. Smaller ones keep their low four bits two to a byte, with the even
    channel in the low nibble. Any higher bits follow as further nibbles: in each run of 64 channels
    (at 5 bits) or 32 (at 6), nibble `i` has those of the channels `i`, `i + 16`, and so on.
    """

    bits: int
    zero = 0
    scales = 1  # for each block: d, or d and m
    limit = lib.MAX_QUANTISED

    @abstractmethod
    def quantise(self, blocks: Tensor) -> tuple[Tensor, ...]:
        """Returns the codes of `[..., blocks, channels]`, and then each scale in fp16."""

    def block_channels(self, dim: int) -> int:
        """Returns how many channels share a scale."""
        return BLOCK_CHANNELS

    def code_bytes(self, dim: int) -> int:
        high_fragments = ceil_div(dim // FRAGMENT_CHANNELS * (self.bits - self.width), 4)
        return (dim + high_fragments * FRAGMENT_CHANNELS) * self.width // 8

    def row_bytes(self, dim: int) -> int:
        return self.code_bytes(dim) + 2 * self.scales * ceil_div(dim, self.block_channels(dim))

    def encode(self, x: Tensor) -> Tensor:
        dim, size = x.shape[-1], self.block_channels(x.shape[-1])
        if dim % size:  # Repeating a value leaves a short block's scales as they are.
            x = torch.cat([x, x[..., -1:].expand(*x.shape[:-1], -dim % size)], -1)
        codes, *scales = self.quantise(x.unflatten(-1, (-1, size)))
        codes = codes.flatten(-2)[..., :dim].to(torch.int8).view(torch.uint8)
        if self.bits > self.width:
            codes = torch.cat([codes & 15, self._join_high_bits(codes >> 4)], -1)
        if self.width == 4:
            codes = _pack_nibbles(codes)
        # The scales are joined as bytes, since `cat` refuses fp16 under autocast to bf16.
        scale_bytes = torch.cat([each.view(torch.uint8) for each in scales], -1)
        return torch.cat([codes, scale_bytes.flatten(-2)], -1)

    def decode(self, rows: Tensor, dim: int) -> Tensor:
        (codes, scales), size = self._split(rows, dim), self.block_channels(dim)
        codes = _unpack_nibbles(codes) if self.width == 4 else codes.view(torch.int8)
        if self.bits > self.width:
            codes = codes[..., :dim] | self._part_high_bits(codes[..., dim:])[..., :dim] << 4
        x = pad(codes.float(), (0, -dim % size)).unflatten(-1, (-1, size))
        x = (x - self.zero) * scales[..., :1]
        if self.scales == 2:  # The product is exact, so this equals a fused multiply-add.
            x += scales[..., 1:]
        return x.flatten(-2)[..., :dim]

    def pack(self, rows: Tensor, dim: int) -> dict[str, Tensor]:
        codes, scales = self._split(rows, dim)
        return {
            "": codes if self.width == 4 else codes.view(torch.int8),
            ".scales": scales.squeeze(-1),
        }

    def _split(self, rows: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """Returns the rows' code bytes, and their scales as fp16 `[..., blocks, scales]`."""
        size = self.code_bytes(dim)
        scales = rows[..., size:].clone(memory_format=torch.contiguous_format)
        return rows[..., :size], scales.view(torch.float16).unflatten(-1, (-1, self.scales))

    def _high_shifts(self, device: torch.device) -> Tensor:
        """Returns `[fragments, 1]`: where in a nibble each fragment's high bits lie."""
        return torch.arange(0, 4, self.bits - 4, dtype=torch.uint8, device=device)[:, None]

    def _join_high_bits(self, high: Tensor) -> Tensor:
        shifts = self._high_shifts(high.device)
        high = pad(high, (0, -high.shape[-1] % (len(shifts) * FRAGMENT_CHANNELS)))
        runs = high.unflatten(-1, (-1, len(shifts), FRAGMENT_CHANNELS))
        return (runs << shifts).sum(-2, dtype=torch.uint8).flatten(-2)

    def _part_high_bits(self, nibbles: Tensor) -> Tensor:
        runs = nibbles.unflatten(-1, (-1, 1, FRAGMENT_CHANNELS))
        mask = (1 << self.bits - 4) - 1
        return (runs >> self._high_shifts(nibbles.device) & mask).flatten(-3)


class Q8(_Integers):
    name, bits, width = "q8", 8, 8

    def quantise(self, blocks: Tensor) -> tuple[Tensor, ...]:
        d = _divide(blocks.abs().amax(-1, keepdim=True), 127).half()
        return _nearest_code(blocks, d, -127, 127), d


class Q4(_Integers):
    name, bits, width, scales = "q4", 4, 4, 2

    def quantise(self, blocks: Tensor) -> tuple[Tensor, ...]:
        # Adding 0 turns -0 into 0.
        low, high = (end + 0.0 for end in blocks.aminmax(dim=-1, keepdim=True))
        d, m = _divide(high - low, 15).half(), low.half()
        return _nearest_code(blocks - m, d, 0, 15), d, m


class Q4_0(_Integers):
    """ggml's format of that name, which multiplies by the scale's inverse before rounding that."""

    name, bits, width, zero = "q4_0", 4, 4, 8

    def quantise(self, blocks: Tensor) -> tuple[Tensor, ...]:
        d = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
        codes = blocks * (1 / d).where(d != 0, 0) + 8.5
        return codes.nan_to_num(0, 0, 0).trunc().clamp(max=15), d.half()

    def pack(self, rows: Tensor, dim: int) -> dict[str, Tensor]:
        """A block of ggml's is its scale, then its first half in the low nibbles."""
        (codes, scales), parts = self._split(rows, dim), []
        for index, block in enumerate(_unpack_nibbles(codes).split(BLOCK_CHANNELS, -1)):
            low, high = block.chunk(2, -1)
            parts += [scales[..., index, :].view(torch.uint8), low | high << 4]
        return {"": torch.cat(parts, -1)}

    def unpack(self, parts: list[Tensor]) -> Tensor:
        blocks = parts[0].split(2 + BLOCK_CHANNELS // 2, -1)
        codes = torch.cat([half for b in blocks for half in (b[..., 2:] & 15, b[..., 2:] >> 4)], -1)
        return torch.cat([_pack_nibbles(codes), *(b[..., :2] for b in blocks)], -1)


class HeadScaled(_Integers):
    """One scale to a head, which is enough once smoothing has made its channels alike.

    The scale's sign gives the lowest code, which is the farthest from `zero`, to the peak.
    """

    width = 4

    def __init__(self, bits: int) -> None:
        self.name, self.bits, self.zero = f"q{bits}_h", bits, 1 << bits - 1

    def block_channels(self, dim: int) -> int:
        return dim

    def quantise(self, blocks: Tensor) -> tuple[Tensor, ...]:
        low, high = blocks.aminmax(dim=-1, keepdim=True)
        d = (high.where(high > -low, low) / -self.zero + 0.0).half()  # Adding 0 turns -0 into 0.
        return _nearest_code(blocks, d, -self.zero, self.zero - 1) + self.zero, d


FORMATS: tuple[Format, ...] = (F16(), Q8(), Q4(), Q4_0(), HeadScaled(5), HeadScaled(6))


def format_index(name: object) -> int:
    """Returns the index in FORMATS of the format with this name."""
    names = [each.name for each in FORMATS]
    if name not in names:
        raise KVCodecError(f"format {brief(name)} is not known; use {', '.join(names)}")
    return names.index(name)


def kernel_defines(dim: int, formats: tuple[Format, Format]) -> tuple[str, ...]:
    """Returns the macros that compile the kernels for these formats of keys and of values."""
    keys, values = (each.name.upper() for each in formats)
    return f"DIM={dim}", f"KEY_FORMAT={keys}", f"VALUE_FORMAT={values}"


def _pack_nibbles(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def _unpack_nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def _divide(x: Tensor, divisor: float) -> Tensor:
    """Divides exactly. Given a plain number, torch on a GPU would multiply by its inverse."""
    return x / x.new_full((1,), divisor)


def _nearest_code(x: Tensor, d: Tensor, low: int, high: int) -> Tensor:
    return (x / d).round().clamp(low, high).where(d != 0, 0)
