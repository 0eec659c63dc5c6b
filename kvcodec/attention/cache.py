"""`QuantizedCache`: checks what it is given, and keeps one layer's state."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from kvcodec.attention import cuda, editing, ops, packed
from kvcodec.attention.formats import format_named
from kvcodec.attention.layer import DTYPES, MOST_TOKENS, WARMUP_TOKENS, Call, Layer, Sight
from kvcodec.attention.tiling import Tiling, check_tiling
from kvcodec.errors import (
    KVCodecError,
    brief,
    finite_number,
    positive_number,
    token_range,
    whole_number,
)
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.native import lib

Integers = Sequence[int] | Tensor
_MOST_HEADS = 1 << 20  # of all sequences


class QuantizedCache:
    """One layer's keys and values, in blocks that attention reads directly.

    Tensors are `[batch, heads, tokens, dim]` in f32, f16 or bf16, with any strides. A call that is
    refused changes nothing.

    Args:
        dim: a multiple of 16, up to 256.
        capacity: the most tokens of a sequence. `reserve` raises it.
        format: "f16", "q8", "q4" or "q4_0"; or a pair, for keys and for values.
        sinks: how many first tokens are read from fp16 copies.
        recent: how many latest tokens each query reads from fp16 copies, its own included.
        smooth: centre and rotate the channels before coding, which more than halves the damage
            of four bits. The means are those of the first 32 tokens, which become sinks.

    Attributes:
        start: the position of its first token. `restore` sets it, and `compress` passes it on.
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        dim: int,
        capacity: int,
        *,
        format: str | tuple[str, str] = "q4",
        sinks: int = 0,
        recent: int = 0,
        smooth: bool = False,
        device: object = "cpu",
    ) -> None:
        batch = whole_number("batch", batch, 1, _MOST_HEADS)
        kv_heads = whole_number("kv_heads", kv_heads, 1, _MOST_HEADS // batch)
        dim = whole_number("dim", dim, 16, lib.MAX_HEAD_DIM)
        if dim % 16:
            raise KVCodecError(f"dim must be a multiple of 16, not {dim}; pad the heads with zeros")
        capacity = whole_number("capacity", capacity, 0, MOST_TOKENS)
        sinks = max(whole_number("sinks", sinks, 0, MOST_TOKENS), WARMUP_TOKENS if smooth else 0)
        recent = whole_number("recent", recent, 0, MOST_TOKENS)
        names = (
            format if isinstance(format, tuple | list) and len(format) == 2 else (format, format)
        )
        formats = format_named(names[0]), format_named(names[1])
        shape = batch, kv_heads, capacity, dim
        self._layer = Layer.allocate(shape, formats, sinks, recent, smooth, resolve_device(device))
        self.start = 0

    @property
    def batch(self) -> int:
        return self._layer.batch

    @property
    def kv_heads(self) -> int:
        return self._layer.heads

    @property
    def dim(self) -> int:
        return self._layer.dim

    @property
    def capacity(self) -> int:
        return self._layer.capacity

    @property
    def device(self) -> torch.device:
        return self._layer.exact.device

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""
        return sum(tensor.nbytes for tensor in self._layer.tensors)

    @property
    def lengths(self) -> list[int]:
        """Each sequence's tokens. They are counted on the device, so this waits for it."""
        self.check()
        return self._layer.sequences[:, 0].tolist()

    def append(self, k: Tensor, v: Tensor, *, lengths: Integers | None = None) -> None:
        """Adds tokens to each sequence. See `attend` for `lengths`."""
        if k is None:
            raise KVCodecError("append needs both k and v")
        ops.step(self._layer, self._call(None, k, v, lengths), Sight(0.0, 0.0, 0, 0), Tiling())

    def attend(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        *,
        scale: float | None = None,
        window: int | None = None,
        window_sinks: int = 0,
        softcap: float | None = None,
        lengths: Integers | None = None,
        tiling: Tiling | None = None,
    ) -> Tensor:
        """Causal attention for the newest tokens, after appending `k` and `v` if they are given.

        Args:
            q: with a multiple of `kv_heads` heads. The result has its shape and dtype.
            scale: multiplies q·k; by default 1/√dim.
            window, window_sinks: the query at `p` sees only the keys `j > p - window`, and
                `j < window_sinks`.
            softcap: a logit `x` becomes `softcap · tanh(x / softcap)`.
            lengths: for each sequence, how many of these tokens are real. The rest are padding:
                they may hold anything, are not stored, and give zeros.
        """
        if q is None:
            raise KVCodecError("attend needs q; append stores keys and values without it")
        sight = Sight(
            self.dim**-0.5 if scale is None else finite_number("scale", scale),
            0.0 if softcap is None else positive_number("softcap", softcap),
            MOST_TOKENS if window is None else _reach("window", window, 1),
            _reach("window_sinks", window_sinks, 0),
        )
        if tiling is not None:
            check_tiling(tiling)
        return ops.step(self._layer, self._call(q, k, v, lengths), sight, tiling or Tiling())

    def check(self) -> None:
        """Raises if a step was refused in a CUDA graph, where it could not raise.

        That step and all later ones changed nothing and gave NaN. After this, they work again.
        """
        if causes := cuda.take_refusals(self._layer):
            raise self._layer.refusal(causes)

    def dequantize(
        self,
        *,
        dtype: torch.dtype = torch.float32,
        tokens: tuple[int | None, int | None] | None = None,
        exact: bool = True,
    ) -> tuple[Tensor, Tensor]:
        """Keys and values as the newest query reads them, with zeros beyond a sequence's length.

        Args:
            tokens: `(t0, t1)`; by default, up to the longest sequence's end.
            exact: take sinks and recent tokens from their copies. Without, only smoothing's 32
                tokens are, since they have no blocks.
        """
        if dtype not in DTYPES:
            raise KVCodecError(
                f"dtype must be torch's float32, float16 or bfloat16, not {brief(dtype)}"
            )
        if tokens is not None and not (isinstance(tokens, tuple | list) and len(tokens) == 2):
            raise KVCodecError(f"tokens must be a pair (t0, t1), not {brief(tokens)}")
        t0, t1 = tokens or (None, None)
        t0, t1 = token_range(t0, max(self.lengths) if t1 is None else t1, self.capacity)
        layer = self._layer
        if not exact:
            layer = layer._replace(sinks=WARMUP_TOKENS if layer.smooth else 0, recent=0)
        return ops.dequantize(layer, t0, t1, dtype)

    def export_packed(self) -> dict[str, Tensor]:
        """Everything that it holds, in each format's usual packing. safetensors can save it."""
        return packed.export(self._layer, self.lengths)

    def import_packed(self, tensors: Mapping[str, Tensor]) -> None:
        """Replaces the contents with what `export_packed`, or another program, packed."""
        self.check()
        packed.load(self._layer, tensors)

    def truncate(self, lengths: int | Integers) -> None:
        """Keeps the first `lengths` tokens, of all sequences or of each.

        Recent tokens whose copies have left the ring come back from their blocks. That takes a cut
        of more than 32 tokens.
        """
        held = self.lengths
        if isinstance(lengths, int):
            lengths = [
                min(length, whole_number("lengths", lengths, 0, max(held))) for length in held
            ]
        wanted = self._integers("lengths", lengths, self.batch).tolist()
        for length, most in zip(wanted, held, strict=True):
            whole_number("a sequence's new length", length, 0, most)
        editing.truncate(self._layer, wanted)

    def select(self, indices: Integers) -> None:
        """Makes sequence `i` a copy of sequence `indices[i]`; in place, at the same batch."""
        chosen = self._integers("indices", indices, None)
        whole_number("the number of indices", len(chosen), 1, _MOST_HEADS // self.kv_heads)
        for index in chosen.tolist():
            whole_number("an index", index, 0, self.batch - 1)
        self._layer = editing.selected(self._layer, chosen.long())

    def reserve(self, capacity: int) -> None:
        """Makes room for `capacity` tokens. If the cache has to move, capture graphs again."""
        if whole_number("capacity", capacity, 0, MOST_TOKENS) > self.capacity:
            self._layer = editing.grown(self._layer, capacity)

    def __repr__(self) -> str:
        formats = "/".join(dict.fromkeys(each.name for each in self._layer.formats))
        shape = [self.batch, self.kv_heads, self.capacity, self.dim]
        return f"QuantizedCache({shape} {formats} on {self.device})"

    def _call(self, q: Any, k: Any, v: Any, lengths: Integers | None) -> Call:
        if (k is None) != (v is None):
            raise KVCodecError("give both k and v, or neither")
        batch, heads, _, _, dim = self._layer.exact.shape
        tokens = None
        for name, x in (("k", k), ("v", v), ("q", q)):
            if x is None:
                continue
            if not isinstance(x, Tensor) or x.dtype not in DTYPES or x.layout != torch.strided:
                found = x.dtype if isinstance(x, Tensor) else type(x).__name__
                raise KVCodecError(f"{name} must be a dense f32, f16 or bf16 tensor, not {found}")
            if x.device != self.device:
                raise KVCodecError(f"{name} is on {x.device}, but the cache is on {self.device}")
            shape = x.shape
            if len(shape) == 4:
                tokens = shape[2] if tokens is None else tokens
                group = max(shape[1] // heads, 1) if name == "q" else 1
                if shape == (batch, group * heads, tokens, dim) and tokens <= MOST_TOKENS:
                    continue
            wanted = f"a multiple of {heads}" if name == "q" else heads
            form = f"[{batch}, {wanted}, {'tokens' if tokens is None else tokens}, {dim}]"
            raise KVCodecError(f"{name} must be {form}, not {list(shape)}")
        return Call(q, k, v, None if lengths is None else self._integers("lengths", lengths, batch))

    def _integers(self, name: str, given: Any, count: int | None) -> Tensor:
        """int32 on the cache's device."""
        try:
            tensor = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            tensor = torch.empty((), device="cpu")
        if (
            tensor.dtype not in (torch.int32, torch.int64)
            or tensor.ndim != 1
            or count not in (None, tensor.shape[0])
        ):
            size = "" if count is None else f"{count} "
            raise KVCodecError(
                f"{name} must be a list or tensor of {size}integers, not {brief(given)}"
            )
        if tensor.dtype == torch.int64:  # what is out of range stays so
            tensor = tensor.clamp(-1, MOST_TOKENS + 1)
        return tensor.to(self.device, torch.int32).contiguous()


def _reach(name: str, tokens: int, least: int) -> int:
    return min(whole_number(name, tokens, least, (1 << 63) - 1), MOST_TOKENS)
