"""The state of one layer's cache, the arguments of a call, and the errors that refuse a call.

Every token is quantised into slabs (slabs.py). The first tokens, the *sinks*, and a *ring* of the
latest ones also have *exact* copies in fp16. With smoothing (smoothing.py), keys lose their
sequence's means before their page's anchor. gpu/attention/call.h has the tensors' shapes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.attention.formats import FORMATS, Format
from kvcodec.attention.slabs import SLAB_TOKENS, read_rows
from kvcodec.attention.smoothing import (
    PAGE_TOKENS,
    hadamard,
    header_bytes,
    offsets_of,
    split_headers,
)
from kvcodec.attention.tiling import Tiling
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.native import lib

MAX_TOKENS = 1 << 29  # This leaves the kernels room to add positions and windows in int32.
KINDS = ("keys", "values")
DTYPES = {torch.float32: lib.FLOAT32, torch.float16: lib.FLOAT16, torch.bfloat16: lib.BFLOAT16}


class LayerSpec(NamedTuple):
    """A layer's sizes and settings. All are integers, so that a custom op takes them as a list."""

    batch: int
    heads: int  # KV heads
    dim: int
    capacity: int
    key_format: int  # an index into FORMATS
    value_format: int
    sinks: int
    recent: int
    exact_tokens: int  # the room for exact copies: the sinks, and then the ring
    warmup: int  # the first tokens, from which smoothing takes its means; 0 without smoothing

    @property
    def ring(self) -> int:
        return self.exact_tokens - self.sinks

    @property
    def formats(self) -> tuple[Format, Format]:
        return FORMATS[self.key_format], FORMATS[self.value_format]


class Layer(NamedTuple):
    """The tensors of one layer's cache, as `Layer` in gpu/attention/call.h describes them."""

    key_slabs: Tensor
    value_slabs: Tensor
    exact: Tensor
    means: Tensor  # This and `headers` have an empty last axis if there is no smoothing.
    headers: Tensor
    sequences: Tensor  # [batch, (length, ring_start)]
    refusals: Tensor
    spec: LayerSpec

    @staticmethod
    def allocate(spec: LayerSpec, device: str | torch.device) -> "Layer":
        """Returns an empty layer."""

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            with torch.inference_mode(False):  # An inference tensor is read-only outside that mode.
                tensor = torch.zeros(shape, dtype=dtype, device=device)
            torch._dynamo.mark_static_address(
                tensor
            )  # torch.compile's graphs may then write to it.
            return tensor

        heads, slabs = (spec.batch, spec.heads), ceil_div(spec.capacity, SLAB_TOKENS)
        key_bytes, value_bytes = (SLAB_TOKENS * each.row_bytes(spec.dim) for each in spec.formats)
        pages, smoothed = ceil_div(spec.capacity, PAGE_TOKENS), spec.dim if spec.warmup else 0
        return Layer(
            key_slabs=zeros(*heads, slabs, key_bytes, dtype=torch.uint8),
            value_slabs=zeros(*heads, slabs, value_bytes, dtype=torch.uint8),
            exact=zeros(*heads, 2, spec.exact_tokens, spec.dim, dtype=torch.float16),
            means=zeros(*heads, 2, smoothed, dtype=torch.float32),
            headers=zeros(*heads, pages, smoothed and header_bytes(spec.dim), dtype=torch.uint8),
            sequences=zeros(spec.batch, 2, dtype=torch.int32),
            refusals=zeros(1, dtype=torch.int32),
            spec=spec,
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self if isinstance(each, Tensor)]

    @property
    def slabs(self) -> tuple[Tensor, Tensor]:
        return self.key_slabs, self.value_slabs

    def exact_index(self, positions: Tensor) -> Tensor:
        """Returns where the copies of these tokens lie along the token axis of `exact`."""
        sinks, ring = self.spec.sinks, self.spec.ring
        return positions.where(positions < sinks, sinks + positions % max(ring, 1))

    def read(self, sequence: int, kind: int, t0: int, t1: int) -> Tensor:
        """Dequantises tokens to f32 `[heads, t1 - t0, dim]`, still rotated and without means."""
        format, dim = self.spec.formats[kind], self.spec.dim
        x = format.decode(read_rows(self.slabs[kind][sequence], format, kind, dim, t0, t1), dim)
        if self.spec.warmup and kind == lib.KEYS:
            anchors, gains = split_headers(self.headers[sequence])
            pages = torch.arange(t0, t1, device=x.device) // PAGE_TOKENS
            x += offsets_of(anchors[:, pages], gains.flatten(1)[:, t0:t1])
        return x

    def unsmooth(self, x: Tensor, sequence: int, kind: int, weight: Tensor | int = 1) -> Tensor:
        """Undoes smoothing for `[heads, tokens, dim]`, or for sums whose weights total `weight`."""
        return hadamard(x) + weight * self.means[sequence, :, kind, None] if self.spec.warmup else x

    def refusal(self, causes: int) -> KVCodecError:
        """Returns the error for a set of the kernels' REFUSED_ bits."""
        longest = int(self.sequences[:, 0].max())
        limit = min(each.limit for each in self.spec.formats)
        rotated = ", after smoothing's rotation too" if self.spec.warmup else ""
        reasons = {
            lib.REFUSED_BAD_COUNT: "each of `lengths` must be from 0 to the number of tokens given",
            lib.REFUSED_FULL: f"the cache is full: the new tokens do not fit beside {longest} "
            f"in a capacity of {self.spec.capacity}; give it more, or call QuantizedCache.reserve",
            lib.REFUSED_BAD_VALUE: f"a key or value is NaN, or beyond the ±{limit:g} that fp16 "
            f"scales can hold{rotated}; keep this layer in bf16",
            lib.REFUSED_TOO_FEW_KEYS: "there are more queries than cached tokens; pass k and v too",
            lib.REFUSED_LEFT_RING: "the recent ring no longer covers these queries; "
            "use attend(q, k, v)",
        }
        return KVCodecError("; ".join(text for cause, text in reasons.items() if causes & cause))


class AttentionParams(NamedTuple):
    """The options of `QuantizedCache.attend`, checked and with their defaults filled in."""

    scale: float
    softcap: float  # 0 for none
    window: int
    window_sinks: int
    keep: bool
    check: bool
    tiling: Tiling


class Call(NamedTuple):
    """A call's tensors, each `[batch, heads, tokens, dim]`. Either q, or k and v, may be None."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    counts: Tensor | None  # int32 [batch]: how many of the tokens are real
    sink_logits: Tensor | None  # [query heads]

    @property
    def tokens(self) -> int:
        given = self.k if self.q is None else self.q
        return 0 if given is None else given.shape[2]

    def refusal(self, layer: Layer, causes: int) -> KVCodecError:
        """Returns the layer's error for these causes, with the place of the first bad value."""
        error = layer.refusal(causes)
        for name, x, format in zip(KINDS, (self.k, self.v), layer.spec.formats, strict=True):
            if causes == lib.REFUSED_BAD_VALUE and x is not None:
                bad = ~(x.float().abs() <= format.limit).all(-1)
                if self.counts is not None:
                    bad &= torch.arange(self.tokens, device=x.device) < self.counts[:, None, None]
                if bad.any():
                    sequence, head, token = bad.nonzero()[0].tolist()
                    place = f"sequence {sequence}, head {head}, new token {token}"
                    return KVCodecError(f"{name} of {place}: {error}")
        return error
