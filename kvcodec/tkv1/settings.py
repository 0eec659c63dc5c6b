"""Checks a stream's settings, and hands them to the C code together with its channel tables."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvcodec.errors import KVCodecError, brief, positive_number, whole_number
from kvcodec.layout import MAX_CHANNELS
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Bytes, Integers
from kvcodec.runtime.native import ffi, pointer
from kvcodec.tkv1.prior import prior

MAX_TOKENS = 2**32 - 1
LIMIT = 1 << 24  # residuals, and the GPU layout's integers, must have magnitudes below this


class Channels(NamedTuple):
    """The model of each channel of a stream, as arrays of `heads * hd`."""

    mu: Integers  # the mean, in steps, or in units in the GPU layout
    rho: Bytes  # the AR(1) coefficient, in sixteenths
    cls: Bytes  # the class, which says how wide the residuals are


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings in a stream's header. Their names are the crate's (docs/formats/tkv1.md)."""

    kind: str
    heads: int
    hd: int
    step: float
    theta: float = 1e5
    pre_rope: bool = True
    sink: int = 4
    sink_div: int = 16
    block: int = 128
    ar: bool = True
    gpu: bool = False
    lane_ch: int = 0

    def __post_init__(self) -> None:
        if self.kind not in ("k", "v"):
            raise KVCodecError(f"kind must be 'k' or 'v', not {brief(self.kind)}")
        ranges = {
            "hd": (2, MAX_CHANNELS),
            "heads": (1, MAX_CHANNELS),
            "sink": (0, 2**64 - 1),
            "sink_div": (1, 2**31 - 1),
            "block": (1, 2**64 - 1),
            "lane_ch": (0, MAX_CHANNELS),
        }
        for name, (low, high) in ranges.items():
            object.__setattr__(self, name, whole_number(name, getattr(self, name), low, high))
        for name in ("step", "theta"):
            object.__setattr__(self, name, positive_number(name, getattr(self, name)))
        whole_number("heads * hd", self.heads * self.hd, 1, MAX_CHANNELS)
        if self.hd % 2:
            raise KVCodecError(f"the head dimension must be even, not {self.hd}")
        if self.lane_ch % 2 or self.hd % (self.lane_ch or self.hd):
            raise KVCodecError(f"lane_ch must be even and divide {self.hd}, not {self.lane_ch}")
        if self.gpu and self.kind == "k" and self.pre_rope:
            raise KVCodecError(
                "the GPU layout takes keys that are already un-rotated; turn pre_rope off"
            )
        if self.gpu and self.step / self.sink_div > float(np.finfo(np.float32).max):
            raise KVCodecError(f"step {self.step:g} is too large: step / sink_div must fit f32")

    def with_step(self, step: float, sink_div: int) -> "Settings":
        """Works like `replace` for two values that are known to be valid, in far less time."""
        changed = object.__new__(Settings)
        vars(changed).update(vars(self), step=step, sink_div=sink_div)
        return changed

    @property
    def width(self) -> int:
        """The number of channels in a group, which the GPU layout codes as one substream."""
        return self.lane_ch if self.gpu and self.lane_ch else self.hd

    @property
    def unit(self) -> float:
        """The value of an integer 1 in the GPU layout, which is the step of a sink."""
        return float(np.float32(self.step / self.sink_div))

    @property
    def block_tokens(self) -> int:
        """The tokens in a block, capped so that products with it fit 64-bit arithmetic."""
        return min(self.block, MAX_TOKENS)

    @property
    def substreams_per_block(self) -> int:
        return self.heads * self.hd // self.width if self.gpu else 1

    def blocks(self, tokens: int) -> int:
        return ceil_div(tokens, self.block)

    def for_c(self, channels: Channels | None = None) -> Any:
        """Makes a `Tkv1Format*`. It points into `channels`, which the caller must keep alive."""
        c = ffi.new("Tkv1Format*")
        c.heads, c.hd, c.width, c.block = self.heads, self.hd, self.width, self.block_tokens
        c.sink, c.sink_div = min(self.sink, MAX_TOKENS), self.sink_div
        c.step, c.theta = self.step, self.theta
        c.gpu, c.rotated = bool(self.gpu), self.kind == "k" and bool(self.pre_rope)
        if channels is not None:
            c.mu, c.rho, c.cls = pointer(channels.mu), pointer(channels.rho), pointer(channels.cls)
            c.prior = pointer(prior())
        return c
