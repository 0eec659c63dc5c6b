"""What one layer's cache holds, what a call asks of it, and why a call may be refused."""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.attention.formats import FORMATS, Format, rotate
from kvcodec.attention.pages import PAGE, read_rows
from kvcodec.errors import KVCodecError
from kvcodec.runtime.native import lib

WARMUP_TOKENS: int = lib.WARMUP_TOKENS
RING_SLACK = 32  # tokens that can be cut off, or attended for after `append`, with no loss
MOST_TOKENS = 1 << 29
KINDS = ("keys", "values")
DTYPES = (
    torch.float32,
    torch.float16,
    torch.bfloat16,
)  # in the order of the enum in gpu/common/place.h


class Layer(NamedTuple):
    """Tensors and then integers, as a custom op takes them. See `Layer` in gpu/attention/call.h."""

    key_pages: Tensor
    value_pages: Tensor
    exact: Tensor
    means: Tensor  # with no channels if there is no smoothing
    sequences: Tensor
    refusals: Tensor
    key_format: int
    value_format: int
    capacity: int
    sinks: int
    recent: int

    @staticmethod
    def allocate(
        shape: tuple[int, int, int, int],
        formats: tuple[Format, Format],
        sinks: int,
        recent: int,
        smooth: bool,
        device: str,
    ) -> "Layer":
        batch, heads, capacity, dim = shape

        def zeros(*shape: int, dtype: torch.dtype) -> Tensor:
            with torch.inference_mode(False):  # or they could be written in that mode only
                tensor = torch.zeros(shape, dtype=dtype, device=device)
            torch._dynamo.mark_static_address(tensor)  # lets torch.compile's graphs write to it
            return tensor

        pages = -(-capacity // PAGE)
        ring = recent + RING_SLACK if recent else 0
        return Layer(
            zeros(batch, heads, pages, PAGE * formats[0].row_bytes(dim), dtype=torch.uint8),
            zeros(batch, heads, pages, PAGE * formats[1].row_bytes(dim), dtype=torch.uint8),
            zeros(batch, heads, 2, sinks + ring, dim, dtype=torch.float16),
            zeros(batch, heads, 2, dim if smooth else 0, dtype=torch.float32),
            zeros(batch, 2, dtype=torch.int32),
            zeros(1, dtype=torch.int32),
            FORMATS.index(formats[0]),
            FORMATS.index(formats[1]),
            capacity,
            sinks,
            recent,
        )

    @property
    def batch(self) -> int:
        return self.exact.shape[0]

    @property
    def heads(self) -> int:
        return self.exact.shape[1]

    @property
    def dim(self) -> int:
        return self.exact.shape[4]

    @property
    def ring(self) -> int:
        return self.exact.shape[3] - self.sinks

    @property
    def smooth(self) -> bool:
        return self.means.shape[3] > 0

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self if isinstance(each, Tensor)]

    @property
    def pages(self) -> tuple[Tensor, Tensor]:
        return self.key_pages, self.value_pages

    @property
    def formats(self) -> tuple[Format, Format]:
        return FORMATS[self.key_format], FORMATS[self.value_format]

    def slots(self, positions: Tensor) -> Tensor:
        """Where in `exact` the copies of these tokens are."""
        return positions.where(positions < self.sinks, self.sinks + positions % max(self.ring, 1))

    def coded(self, sequence: int, kind: int, t0: int, t1: int) -> Tensor:
        """f32 `[heads, t1 - t0, dim]` from the blocks, still smoothed."""
        format = self.formats[kind]
        rows = read_rows(self.pages[kind][sequence], format, kind, self.dim, t0, t1)
        return format.decode(rows, self.dim)

    def unsmoothed(self, x: Tensor, sequence: int, kind: int, weight: Tensor | int = 1) -> Tensor:
        """For `[heads, tokens, dim]`, or sums of tokens whose weights add up to `weight`."""
        return rotate(x) + weight * self.means[sequence, :, kind, None] if self.smooth else x

    def refusal(self, causes: int) -> KVCodecError:
        longest, limit = int(self.sequences[:, 0].max()), min(each.limit for each in self.formats)
        rotated = ", after smoothing's rotation too" * self.smooth
        reasons = {
            lib.REFUSED_BAD_COUNT: "each of `lengths` must be from 0 to the number of tokens given",
            lib.REFUSED_FULL: f"the cache is full: the new tokens do not fit beside {longest} "
            f"in a capacity of {self.capacity}; call reserve",
            lib.REFUSED_BAD_VALUE: f"a key or value is NaN, or beyond the ±{limit:g} that fp16 "
            f"scales can hold{rotated}; keep this layer in bf16",
            lib.REFUSED_TOO_FEW_KEYS: "there are more queries than cached tokens; pass k and v too",
            lib.REFUSED_LEFT_RING: "the recent ring no longer covers these queries; "
            "use attend(q, k, v)",
        }
        return KVCodecError("; ".join(text for cause, text in reasons.items() if causes & cause))


TENSORS = Layer._fields.index("key_format")


class Sight(NamedTuple):
    """How a query weighs the keys."""

    scale: float
    softcap: float  # 0 for none
    window: int
    window_sinks: int


class Call(NamedTuple):
    """`[batch, heads, tokens, dim]` each. Either q, or k and v, may be None."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    counts: Tensor | None  # int32 [batch]: how many of the tokens are real

    @property
    def tokens(self) -> int:
        return next(x for x in self[:2] if x is not None).shape[2]

    def refusal(self, layer: Layer, causes: int) -> KVCodecError:
        """The layer's, with the place of the first value at fault."""
        error = layer.refusal(causes)
        if causes != lib.REFUSED_BAD_VALUE:
            return error
        for name, x, format in zip(KINDS, (self.k, self.v), layer.formats, strict=True):
            if x is not None:
                bad = ~(x.float().abs() <= format.limit).all(-1)
                if self.counts is not None:
                    bad &= torch.arange(self.tokens, device=x.device) < self.counts[:, None, None]
                for sequence, head, token in bad.nonzero()[:1].tolist():
                    place = f"sequence {sequence}, head {head}, new token {token}"
                    return KVCodecError(f"{name} of {place}: {error}")
        return error

    def result(self) -> Tensor:
        """Token-major underneath, which is how the output projection wants it."""
        assert self.q is not None
        batch, heads, tokens, dim = self.q.shape
        return self.q.new_empty(batch, tokens, heads, dim).transpose(1, 2)
