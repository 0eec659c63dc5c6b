"""Writes TKV1 streams: at once, token by token, or at a target rate."""

import math
from typing import Any

import numpy as np

from kvcodec.coding.rate import rounded_up
from kvcodec.errors import KVCodecError, positive_number, whole_number
from kvcodec.runtime.arrays import Array, Floats, is_tensor
from kvcodec.runtime.native import lib, pointer
from kvcodec.runtime.threads import thread_count
from kvcodec.tkv1.blocks import BlockEncoder
from kvcodec.tkv1.settings import MAX_TOKENS, Settings
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.stream import Header

# `step_for_bpv` bisects the step's logarithm as the crate does, so that both find the same step.
_FINEST_STEP, _COARSEST_STEP = 1e-5, 10  # as shares of the values' RMS
_BISECTIONS = 30


class Encoder:
    """Writes a stream that can grow. Blocks that are full never change again.

    The channel statistics come from `x`, which is `[heads, tokens, hd]`, or from its first
    `prefill` tokens. If there are none, they come from the first tokens appended. `kind` is "k" or
    "v", and `step` is the quantiser's step. The other settings are `theta`, `pre_rope`, `sink`,
    `sink_div`, `block`, `ar`, `gpu` and `lane_ch`, which docs/formats/tkv1.md describes.
    """

    def __init__(
        self,
        x: Array,
        *,
        kind: str,
        step: float,
        prefill: int | None = None,
        threads: int | None = None,
        **settings: Any,
    ) -> None:
        values = _as_values(x)
        heads, tokens, hd = values.shape
        counted = tokens if prefill is None else whole_number("prefill", prefill, 0, MAX_TOKENS)
        self._settings = Settings(kind=kind, heads=heads, hd=hd, step=step, **settings)
        self._threads = thread_count(threads)
        self._sealed: list[bytes] = []  # the coded bytes of the full blocks
        self._open = values[:, :0].copy()  # the tokens of the last block, while it is short
        self._open_bytes: bytes | None = b""  # None until they are next coded
        self._tokens = 0
        self._extend(values, self._blocks_for(values, min(counted, tokens) or tokens))

    @property
    def tokens(self) -> int:
        """The number of tokens in the stream so far."""
        return self._tokens

    def append(self, x: Array) -> None:
        """Adds `[heads, tokens, hd]`. If it is refused, the stream stays as it was."""
        values = _as_values(x, self._tokens)
        heads, tokens, hd = values.shape
        if (heads, hd) != (self._settings.heads, self._settings.hd):
            raise KVCodecError(
                f"this stream takes [{self._settings.heads}, tokens, {self._settings.hd}], "
                f"not {list(values.shape)}"
            )
        whole_number("the token count", self._tokens + tokens, 0, MAX_TOKENS)
        blocks = self._blocks if self._tokens else self._blocks_for(values, tokens)
        values = np.concatenate([self._open, values], 1)
        if self._tokens and values.shape[1] < self._settings.block:
            if self._settings.step >= blocks.safe_step(values):  # coding can wait: it cannot fail
                self._open, self._open_bytes = values, None
                self._tokens += tokens
                return
        self._extend(values, blocks)

    def to_bytes(self) -> bytes:
        """Gives the stream so far. More tokens may still be appended afterwards."""
        if self._open_bytes is None:
            self._extend(self._open, self._blocks)
        header = Header(self._settings, self._tokens, self._channels).to_bytes()
        return b"".join([header, *self._sealed, self._open_bytes or b""])

    def _blocks_for(self, values: Floats, counted: int) -> BlockEncoder:
        statistics = Statistics.of(values, counted, self._settings, self._threads)
        return BlockEncoder(self._settings, statistics, self._threads)

    def _extend(self, values: Floats, blocks: BlockEncoder) -> None:
        """Codes `values`, which start where the open block does, and seals their full blocks."""
        position = self._tokens - self._open.shape[1]
        coded = blocks.encode(values, position)
        full = values.shape[1] // self._settings.block
        if full:
            self._sealed.append(coded.data[: coded.ends[full]].tobytes())
        self._open = values[:, full * self._settings.block :].copy()
        self._open_bytes = coded.data[coded.ends[full] :].tobytes()
        self._tokens = position + values.shape[1]
        self._blocks, self._channels = blocks, coded.channels


def encode(x: Array, *, kind: str, step: float, **options: Any) -> bytes:
    """Encodes `x`, which is `[heads, tokens, hd]`, as one stream. It takes `Encoder`'s options."""
    return Encoder(x, kind=kind, step=step, **options).to_bytes()


def step_for_bpv(
    x: Array, bpv: float, *, kind: str, threads: int | None = None, **settings: Any
) -> float:
    """Finds the finest step at which `encode` takes at most `bpv` bits a value, header included."""
    values, bpv = _as_values(x), positive_number("bpv", bpv)
    heads, tokens, hd = values.shape
    template = Settings(kind=kind, heads=heads, hd=hd, step=1.0, **settings)
    if not tokens:
        raise KVCodecError("a stream of zero tokens has no rate; give a step instead")
    threads = thread_count(threads)
    blocks = BlockEncoder(template, Statistics.of(values, tokens, template, threads), threads)

    def rate(log_step: float) -> float:
        probe = blocks.at_step(math.exp(log_step))
        if (coded := probe.attempt(values)) is None:
            return math.inf
        header = Header(probe.settings, tokens, coded.channels).to_bytes()
        return 8 * (len(header) + len(coded.data)) / values.size

    rms = max(math.sqrt(lib.tkv1_sum_of_squares(pointer(values), values.size) / values.size), 1e-30)
    low, high = math.log(rms * _FINEST_STEP), math.log(rms * _COARSEST_STEP)
    coarsest = high
    for _ in range(_BISECTIONS):
        middle = 0.5 * (low + high)
        low, high = (middle, high) if rate(middle) > bpv else (low, middle)
    if high == coarsest and (nearest := rate(high)) > bpv:
        if math.isinf(nearest):
            blocks.at_step(math.exp(high)).encode(values)  # raises, naming a step that works
        raise KVCodecError(
            f"{bpv:g} bits per value cannot be met; the nearest rate is {rounded_up(nearest):g}"
        )
    return math.exp(high)


def _as_values(x: Array, first_token: int = 0) -> Floats:
    """Checks `x`, and gives it as contiguous f32. Errors number its tokens from `first_token`."""
    if is_tensor(x):
        x = x.detach().cpu().float().numpy()
    if not isinstance(x, np.ndarray) or x.ndim != 3 or not np.can_cast(x.dtype, np.float64):
        found = f"{x.dtype} {list(x.shape)}" if isinstance(x, np.ndarray) else type(x).__name__
        raise KVCodecError(f"expected an array of floats [heads, tokens, hd], not {found}")
    with np.errstate(over="ignore"):
        values: Floats = np.require(x, np.float32, ["C", "A"])
    if not (np.isfinite(values.max(initial=0)) and np.isfinite(values.min(initial=0))):
        head, token, channel = np.unravel_index(np.isfinite(values).argmin(), values.shape)
        raise KVCodecError(
            f"head {head}, token {first_token + token}, channel {channel} is "
            f"{values[head, token, channel]}; TKV1 codes finite values only"
        )
    return values
