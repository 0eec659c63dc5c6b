"""`QuantizedCache`, the public face of one layer. It checks arguments and owns the memory."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from kvcodec.attention import arguments, cuda, editing, ops, packed
from kvcodec.attention.formats import format_index
from kvcodec.attention.layer import MAX_TOKENS, Call, Layer, LayerSpec
from kvcodec.attention.recent_calls import RecentCalls
from kvcodec.attention.smoothing import PAGE_TOKENS
from kvcodec.attention.tiling import Tiling
from kvcodec.errors import KVCodecError, brief, token_range, whole_number
from kvcodec.runtime.arrays import resolve_device
from kvcodec.runtime.native import lib

Integers = Sequence[int] | Tensor
_MAX_HEADS = 1 << 20  # KV heads of all sequences together
# The ring holds this many tokens beyond `recent`. That many can be cut off, or attended for after
# `append`, with no loss.
_RING_SLACK = 32


class QuantizedCache:
    """One layer's keys and values, quantised in a form that attention reads directly.

    Tensors are `[batch, heads, tokens, dim]` in f32, f16 or bf16, with any strides. A call that is
    refused changes nothing.

    Args:
        dim: the head dimension, a multiple of 16, up to 256.
        capacity: the most tokens of a sequence. `reserve` raises it.
        format: "f16", "q8", "q6_h", "q5_h", "q4" or "q4_0"; or a pair, for keys and for values.
        sinks: how many first tokens are read from fp16 copies.
        recent: how many latest tokens each query reads from fp16 copies, its own included.
        smooth: subtract each key channel's mean and apply a Hadamard rotation before quantising,
            which more than halves the damage of four bits. The means come from the first 32
            tokens, which become sinks, and are corrected every 64 tokens.

    Attributes:
        start: the position of the first token. `restore` sets it, `keep_last` advances it, and
            `compress` passes it on.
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
        device: torch.types.Device = "cpu",
    ) -> None:
        batch = whole_number("batch", batch, 1, _MAX_HEADS)
        kv_heads = whole_number("kv_heads", kv_heads, 1, _MAX_HEADS // batch)
        dim = arguments.head_dim(dim)
        capacity = whole_number("capacity", capacity, 0, MAX_TOKENS)
        warmup = lib.WARMUP_TOKENS if smooth else 0
        sinks = max(whole_number("sinks", sinks, 0, MAX_TOKENS), warmup)
        recent = whole_number("recent", recent, 0, MAX_TOKENS)
        is_pair = isinstance(format, tuple | list) and len(format) == 2
        spec = LayerSpec(
            batch=batch,
            heads=kv_heads,
            dim=dim,
            capacity=capacity,
            key_format=format_index(format[0] if is_pair else format),
            value_format=format_index(format[1] if is_pair else format),
            sinks=sinks,
            recent=recent,
            exact_tokens=sinks + (recent + _RING_SLACK if recent else 0),
            warmup=warmup,
        )
        self._move_to(Layer.allocate(spec, resolve_device(device)))
        self.start = 0
        self._start_offsets = [0] * batch  # Sequences of different lengths drop different numbers.

    @property
    def batch(self) -> int:
        return self._layer.spec.batch

    @property
    def kv_heads(self) -> int:
        return self._layer.spec.heads

    @property
    def dim(self) -> int:
        return self._layer.spec.dim

    @property
    def capacity(self) -> int:
        return self._layer.spec.capacity

    @property
    def device(self) -> torch.device:
        return self._layer.exact.device

    @property
    def nbytes(self) -> int:
        """The bytes of all the memory that the cache holds."""
        return sum(tensor.nbytes for tensor in self._layer.tensors)

    @property
    def lengths(self) -> list[int]:
        """The number of tokens in each sequence. The device counts them, so this waits for it."""
        self.check()
        return self._layer.sequences[:, 0].tolist()

    @property
    def starts(self) -> list[int]:
        """The position of each sequence's first token. `start` is the least of them."""
        return [self.start + offset for offset in self._start_offsets]

    def append(self, k: Tensor, v: Tensor, *, lengths: Integers | None = None) -> None:
        """Adds tokens to each sequence. See `attend` for `lengths`."""
        if k is None:
            raise KVCodecError("append needs both k and v")
        ops.step(self._layer, self._checked_call(None, k, v, lengths, None), arguments.APPENDING)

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
        sink_logits: Tensor | None = None,
        keep: bool = True,
        check: bool = True,
    ) -> Tensor:
        """Appends `k` and `v`, if given, and returns causal attention for the newest tokens.

        Args:
            q: the queries, with a multiple of `kv_heads` heads (GQA). The result has their shape
                and dtype.
            scale: multiplies q·k; by default 1/√dim.
            window, window_sinks: the query at `p` sees only the keys `j > p - window`, and
                `j < window_sinks`.
            softcap: a logit `x` becomes `softcap · tanh(x / softcap)`.
            lengths: for each sequence, how many of these tokens are real. The rest are padding:
                they may hold anything, are not stored, and give zeros.
            tiling: overrides how the GPU cuts up the work.
            sink_logits: learned sinks, as gpt-oss has. Each query head's logit takes a share of
                the softmax, and has no value.
            keep: if False, `k` and `v` are attended to but do not stay in the cache. Layers that
                share a cache pass the same ones, and only the last keeps them.
            check: if False, a call on the GPU does not wait to learn whether it is refused. A
                refusal then acts as it does in a CUDA graph; see `check`.
        """
        if q is None:
            raise KVCodecError("attend needs q; append stores keys and values without it")
        key = None
        if lengths is None and not torch.compiler.is_compiling():
            options = scale, softcap, window, window_sinks, tiling, keep, check
            key, out = self._recent_calls.run(Call(q, k, v, None, sink_logits), options)
            if out is not None:
                return out
        params = arguments.attention_params(
            self.dim,
            scale=scale,
            softcap=softcap,
            window=window,
            window_sinks=window_sinks,
            tiling=tiling,
            keep=keep,
            check=check,
        )
        call = self._checked_call(q, k, v, lengths, sink_logits)
        return ops.step(
            self._layer, call, params, partial(self._recent_calls.add, key) if key else None
        )

    def check(self) -> None:
        """Raises if a step was refused in a CUDA graph, or in a call with `check=False`.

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
        """Returns keys and values as the newest query reads them, with zeros beyond each length.

        Args:
            tokens: `(t0, t1)`; by default, up to the longest sequence's end.
            exact: take sinks and recent tokens from their fp16 copies. If False, only smoothing's
                first 32 tokens come from those, since they are never quantised.
        """
        arguments.check_dtype(dtype)
        if tokens is not None and not (isinstance(tokens, tuple | list) and len(tokens) == 2):
            raise KVCodecError(f"tokens must be a pair (t0, t1), not {brief(tokens)}")
        t0, t1 = tokens or (None, None)
        t0, t1 = token_range(t0, max(self.lengths) if t1 is None else t1, self.capacity)
        layer = self._layer
        if not exact:
            layer = layer._replace(spec=layer.spec._replace(sinks=layer.spec.warmup, recent=0))
        return ops.dequantize(layer, t0, t1, dtype)

    def export_packed(self) -> dict[str, Tensor]:
        """Returns the contents in each format's usual packing, which safetensors can save."""
        tensors = packed.export(self._layer, self.lengths)
        if any(self._start_offsets):
            tensors["start_offsets"] = torch.tensor(self._start_offsets, device=self.device)
        return tensors

    def import_packed(self, tensors: Mapping[str, Tensor]) -> None:
        """Replaces the contents with what `export_packed`, or another program, packed."""
        self.check()
        offsets = [0] * self.batch
        if isinstance(tensors, Mapping) and "start_offsets" in tensors:
            tensors = dict(tensors)
            given = self._int32_tensor("start_offsets", tensors.pop("start_offsets"), self.batch)
            offsets = [whole_number("a start's offset", n, 0, MAX_TOKENS) for n in given.tolist()]
        packed.load(self._layer, tensors)
        self._start_offsets = offsets

    def truncate(self, lengths: int | Integers) -> None:
        """Keeps the first `lengths` tokens, of all sequences or of each.

        Recent tokens whose copies have left the ring are dequantised back into it. That happens
        only after a cut of more than 32 tokens.
        """
        held = self.lengths
        if isinstance(lengths, int):
            keep = whole_number("lengths", lengths, 0, max(held))
            lengths = [min(length, keep) for length in held]
        wanted = self._int32_tensor("lengths", lengths, self.batch).tolist()
        for length, old_length in zip(wanted, held, strict=True):
            whole_number("a sequence's new length", length, 0, old_length)
        editing.truncate(self._layer, wanted)

    def keep_last(self, tokens: int, *, capacity: int | None = None) -> None:
        """Drops each sequence's oldest tokens, in multiples of 64, but keeps at least `tokens`.

        This lets a layer with a sliding window hold little more than that window. The sinks go too,
        and the tokens that then come first take their place.

        Args:
            capacity: a new capacity, which is raised if the remaining tokens need more. The cache
                moves if it changes; capture graphs again after that.
        """
        tokens, lengths = whole_number("tokens", tokens, 0, MAX_TOKENS), self.lengths
        if capacity is not None:
            capacity = whole_number("capacity", capacity, 0, MAX_TOKENS)
        counts = [max(length - tokens, 0) // PAGE_TOKENS * PAGE_TOKENS for length in lengths]
        editing.drop_first(self._layer, lengths, counts)
        self._set_starts([start + count for start, count in zip(self.starts, counts, strict=True)])
        if capacity is not None:
            self._resize(max(capacity, *self.lengths))

    def select(self, indices: Integers) -> None:
        """Makes sequence `i` a copy of sequence `indices[i]`.

        The cache moves only if the batch size changes; capture graphs again after that.
        """
        chosen = self._int32_tensor("indices", indices, count=None)
        whole_number("the number of indices", len(chosen), 1, _MAX_HEADS // self.kv_heads)
        for index in (indices := chosen.tolist()):
            whole_number("an index", index, 0, self.batch - 1)
        self._move_to(editing.select(self._layer, chosen.long()))
        starts = self.starts
        self._set_starts([starts[index] for index in indices])

    def reserve(self, capacity: int) -> None:
        """Makes room for `capacity` tokens. If the cache has to move, capture graphs again."""
        self._resize(max(whole_number("capacity", capacity, 0, MAX_TOKENS), self.capacity))

    def __repr__(self) -> str:
        formats = "/".join(dict.fromkeys(each.name for each in self._layer.spec.formats))
        shape = [self.batch, self.kv_heads, self.capacity, self.dim]
        return f"QuantizedCache({shape} {formats} on {self.device})"

    def _move_to(self, layer: Layer) -> None:
        self._layer, self._recent_calls = layer, RecentCalls()

    def _resize(self, capacity: int) -> None:
        if capacity != self.capacity:
            resized = editing.empty_like(self._layer, capacity=capacity)
            self._move_to(editing.copy_into(resized, self._layer))

    def _set_starts(self, starts: list[int]) -> None:
        self.start = min(starts)
        self._start_offsets = [start - self.start for start in starts]

    def _checked_call(
        self,
        q: Tensor | None,
        k: Tensor | None,
        v: Tensor | None,
        lengths: Integers | None,
        sink_logits: Tensor | None,
    ) -> Call:
        """Checks types, devices and shapes. The values are checked as the call runs."""
        if (k is None) != (v is None):
            raise KVCodecError("give both k and v, or neither")
        spec, device, tokens = self._layer.spec, self.device, None
        batch, heads, dim = spec.batch, spec.heads, spec.dim
        for name, x in (("k", k), ("v", v), ("q", q)):
            if x is None:
                continue
            arguments.check_floats(name, x, device)
            shape = x.shape
            if len(shape) == 4:
                tokens = shape[2] if tokens is None else tokens
                group = max(shape[1] // heads, 1) if name == "q" else 1
                if shape == (batch, group * heads, tokens, dim) and tokens <= MAX_TOKENS:
                    continue
            wanted = f"a multiple of {heads}" if name == "q" else heads
            form = f"[{batch}, {wanted}, {'tokens' if tokens is None else tokens}, {dim}]"
            raise KVCodecError(f"{name} must be {form}, not {list(shape)}")
        counts = None if lengths is None else self._int32_tensor("lengths", lengths, batch)
        if q is not None and sink_logits is not None:
            sink_logits = arguments.checked_sink_logits(sink_logits, q.shape[1], device)
        return Call(q, k, v, counts, sink_logits)

    def _int32_tensor(self, name: str, given: object, count: int | None) -> Tensor:
        """Checks a list or tensor of `count` integers, and returns it on the cache's device."""
        try:
            tensor = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            tensor = torch.empty((), device="cpu")  # The check below refuses this.
        is_integer = tensor.dtype in (torch.int32, torch.int64)
        if not is_integer or tensor.ndim != 1 or count not in (None, tensor.shape[0]):
            size = "" if count is None else f"{count} "
            raise KVCodecError(
                f"{name} must be a list or tensor of {size}integers, not {brief(given)}"
            )
        if tensor.dtype == torch.int64:  # What is out of range must stay so in int32.
            tensor = tensor.clamp(-1, MAX_TOKENS + 1)
        return tensor.to(self.device, torch.int32).contiguous()
