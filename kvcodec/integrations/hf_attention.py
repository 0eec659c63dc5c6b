"""A quantised cache for transformers, and the attention function that reads it.

Importing this registers the attention implementation "kvcodec". With any other cache, or none, it
is transformers' own "sdpa".
"""

from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from kvcodec import attention
from kvcodec.attention import QuantizedCache
from kvcodec.container.describe import info
from kvcodec.errors import KVCodecError
from kvcodec.integrations.hf import GROWING_LAYERS, import_transformers, require_continuable
from kvcodec.rope.layers import each_layer

if TYPE_CHECKING:
    from kvcodec.profile import Profile

NAME = "kvcodec"
_GROWTH = 256  # tokens; a cache grows by this, or by an eighth if that is more
_UNSUPPORTED = ("s_aux", "position_bias", "head_mask", "alibi", "output_attentions", "dropout")
_transformers: Any = import_transformers()


class _Span(int):
    """A mask's length, whose type tells the mask function that the cache is ours."""

    cached: Tensor | None  # which of the cached tokens are real


class _MaskReadError(KVCodecError, AttributeError):
    """It is an AttributeError too, so that `hasattr` works on a mask."""

    def __init__(self) -> None:
        super().__init__("this cache cannot serve a model that reads or changes its own mask")


class _Padding:
    """Stands in for a mask: which tokens are real. One forward pass's layers share it."""

    def __init__(
        self, real: Tensor | None, tokens: int, window: int | None, is_causal: bool
    ) -> None:
        self.real = real  # bool [batch, all tokens so far]
        self._tokens, self.window, self.is_causal = tokens, window, is_causal

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskReadError

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _MaskReadError

    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        raise _MaskReadError

    @cached_property
    def packing(self) -> tuple[Tensor, Tensor] | None:
        """The order that puts the new real tokens first, and their counts; None if all are real."""
        if self.real is None or (new := self.real[:, -self._tokens :]).all():
            return None
        return (~new).argsort(dim=1, stable=True)[:, None, :, None], new.sum(1, dtype=torch.int32)


class _Layer(_transformers.cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """Padding is not stored, so `seen` may exceed the sequences' lengths."""

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, window: int | None, capacity: int | None, settings: dict[str, Any]) -> None:
        super().__init__()
        self.window, self._capacity, self._settings = window, capacity, settings
        self.reset()

    def reset(self) -> None:
        self.blocks: QuantizedCache | None = None
        self.real: Tensor | None = None
        self.seen, self.is_initialized = 0, False
        self.awaits_attention = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        self.blocks = QuantizedCache(
            batch, heads, dim, self._capacity or 0, device=key_states.device, **self._settings
        )
        self.is_initialized = True

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Stores nothing yet: the tensors carry this layer on to the attention function."""
        k: Any = keys.view_as(keys)
        v: Any = values.view_as(values)
        k.kvcodec_layer = v.kvcodec_layer = self
        self.awaits_attention = True
        return k, v

    def attend(self, q: Tensor, k: Tensor, v: Tensor, padding: _Padding, **options: Any) -> Tensor:
        seen, self.awaits_attention = self.seen + k.shape[2], False
        if min(self.window or seen, seen) != min(padding.window or seen, seen):
            raise KVCodecError(
                f"the config gives a layer the sliding window {self.window}, but the model's mask "
                f"has {padding.window}; correct the config's sliding_window"
            )
        if self.blocks is None:
            self.lazy_initialization(k, v)
        assert self.blocks is not None
        if self._capacity is None and seen > self.blocks.capacity:
            self.blocks.reserve(seen + max(_GROWTH, seen // 8))
        if padding.packing is None:
            out = self.blocks.attend(q, k, v, window=self.window, **options)
        else:
            order, counts = (x.to(q.device) for x in padding.packing)
            q, k, v = (x.take_along_dim(order, 2) for x in (q, k, v))
            out = self.blocks.attend(q, k, v, window=self.window, lengths=counts, **options)
            out = torch.empty_like(out).scatter_(2, order.expand_as(out), out)
        self.seen, self.real, self.is_initialized = seen, padding.real, True
        return out

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        span = _Span(self.seen + query_length)
        span.cached = self.real
        return span, 0

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self._capacity or -1

    def crop(self, tokens: int) -> None:
        """Removes `-tokens`; or, as transformers 5.17 does, keeps a positive number."""
        tokens = int(tokens)
        keep = min(tokens, self.seen) if tokens > 0 else max(self.seen + tokens, 0)
        if self.blocks is None or keep == self.seen:
            return
        removed = [self.seen - keep] * self.blocks.batch
        if self.real is not None:
            removed, self.real = self.real[:, keep:].sum(1).tolist(), self.real[:, :keep]
        pairs = zip(self.blocks.lengths, removed, strict=True)
        self.blocks.truncate([length - count for length, count in pairs])
        self.seen = keep

    def batch_select_indices(self, indices: Any) -> None:
        if self.blocks is not None:
            sequences = torch.arange(self.blocks.batch, device="cpu")
            chosen = sequences[torch.as_tensor(indices, device="cpu")]
            self.blocks.select(chosen)
            self.real = None if self.real is None else self.real[chosen]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.blocks is not None:
            sequences = torch.arange(self.blocks.batch, device="cpu")
            self.batch_select_indices(sequences.repeat_interleave(repeats))


class QuantizedModelCache(_transformers.Cache):  # type: ignore[misc]
    """A cache for `generate`, after `model.set_attn_implementation("kvcodec")`.

    Args:
        config: the model's own `config`, not a copy.
        capacity: the most tokens of a sequence; by default, the cache grows as needed.
        format, sinks, recent, smooth: as for `QuantizedCache`. Without smoothing and recent
            tokens, four bits do ten times the damage, so here they are on by default.
    """

    def __init__(
        self,
        config: Any,
        *,
        capacity: int | None = None,
        format: str | tuple[str, str] = "q4",
        sinks: int = 0,
        recent: int = 64,
        smooth: bool = True,
    ) -> None:
        self._config, self._capacity = config.get_text_config(decoder=True), capacity
        settings: dict[str, Any] = {
            "format": format,
            "sinks": sinks,
            "recent": recent,
            "smooth": smooth,
        }
        self._settings = settings
        QuantizedCache(1, 1, 16, 0, **settings)  # refuses bad settings now, not in `generate`
        stock = _transformers.DynamicCache(config=config).layers
        plain = all(type(layer).__name__ in GROWING_LAYERS for layer in stock)
        shared = getattr(self._config, "num_kv_shared_layers", 0)
        if not plain or shared or config.is_encoder_decoder:
            raise KVCodecError(
                "only decoders whose layers each keep plain keys and values can use this cache"
            )
        windows = [getattr(layer, "sliding_window", None) for layer in stock]
        super().__init__(layers=[_Layer(window, capacity, settings) for window in windows])

    @property
    def quantized(self) -> list[QuantizedCache]:
        """Each layer's, once the model has run; `attention.compress` takes this list."""
        return [layer.blocks for layer in self.layers if layer.blocks is not None]

    def restore(
        self, data: Any, *, device: object = "cpu", profile: "Profile | None" = None
    ) -> None:
        """Replaces the contents with those of compressed bytes."""
        stored = info(data)
        if stored.layers != len(self.layers):
            raise KVCodecError(f"the model has {len(self.layers)} layers, not {stored.layers}")
        starts = each_layer(stored.start, stored.layers)
        end = min(starts) + stored.tokens
        for index, (layer, keys) in enumerate(zip(self.layers, stored.keys, strict=True)):
            require_continuable(index, starts[index], keys.shape[-2], end, layer.window)
        restored = attention.restore(
            data, capacity=self._capacity, device=device, profile=profile, **self._settings
        )
        for layer, blocks in zip(self.layers, restored, strict=True):
            layer.blocks, layer.real, layer.seen, layer.is_initialized = blocks, None, end, True

    def get_mask_sizes(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """Every forward pass begins with this."""
        least, most = (pick(layer.seen for layer in self.layers) for pick in (min, max))
        for layer in self.layers:
            layer.awaits_attention = False
            layer.crop(least - layer.seen)
        if least < most:
            raise KVCodecError(
                f"the last forward pass stopped half-way; the cache is back at {least} tokens, "
                "so go on from there"
            )
        return super().get_mask_sizes(*arguments, **options)

    def update(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        # Other attention would see the new tokens only. A copied cache has a copy of the config.
        passed_over = any(layer.awaits_attention for layer in self.layers)
        if passed_over or self._config._attn_implementation != NAME:
            raise KVCodecError(
                f'this cache needs model.set_attn_implementation("{NAME}") and that model\'s config'
            )
        return super().update(*arguments, **options)


def _mask(**given: Any) -> Any:
    if not isinstance(span := given["kv_length"], _Span):
        return _transformers.AttentionMaskInterface()["sdpa"](**given)
    real, new = given.get("attention_mask"), given["q_length"]
    if real is not None and tuple(real.shape) != (given["batch_size"], span):
        raise KVCodecError(f"attention_mask must cover all {span} tokens, the cached ones too")
    if not _agree(span.cached, None if real is None else real[:, : span - new]):
        raise KVCodecError(
            "attention_mask differs from the one that the cached tokens came with, or pads a "
            "restored cache; padding is not stored, so it cannot change afterwards"
        )
    is_causal = not given.get("use_vmap") and _is_causal(**given)
    return _Padding(real, new, given.get("local_size"), is_causal)


def _agree(old: Tensor | None, new: Tensor | None) -> bool:
    """None stands for a mask without padding."""
    if old is not None and new is not None:
        return torch.equal(old, new)
    return all(mask is None or mask.all() for mask in (old, new))


def _is_causal(
    mask_function: Any,
    batch_size: int,
    q_length: int,
    kv_length: int,
    local_size: int | None = None,
    device: Any = "cpu",
    **_: Any,
) -> bool:
    """Probes each query's next key, which images would show, and its first, which chunks hide."""
    if mask_function is _transformers.masking_utils.causal_mask_function:
        return True
    sequences = torch.arange(batch_size, device=device)[:, None]
    queries = torch.arange(kv_length - q_length, kv_length, device=device)[None]
    first = (queries - (local_size or kv_length) + 1).clamp(min=0)
    ahead = mask_function(sequences, 0, queries[:, :-1], queries[:, 1:])
    return bool(mask_function(sequences, 0, queries, first).all() & ~ahead.any())


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> Any:
    layer, mask = getattr(k, "kvcodec_layer", None), attention_mask
    if layer is None and not isinstance(mask, _Padding):
        if options.get("s_aux") is not None:  # "sdpa" would drop them without a word
            raise KVCodecError(f'"{NAME}" attention does not support learned sinks; use "eager"')
        return _transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **options)
    as_cached = layer and layer.awaits_attention and getattr(v, "kvcodec_layer", None) is layer
    if layer is None or not as_cached or not isinstance(mask, _Padding):
        raise KVCodecError(
            "this cache serves neither a 4D mask nor a model that alters its cached keys or "
            "values, or attends to them twice"
        )
    if not mask.is_causal:  # refused only here, since some models make masks that no layer uses
        raise KVCodecError("this cache serves causal and sliding-window masks only")
    for name in _UNSUPPORTED:
        if isinstance(value := options.get(name), Tensor) or value:
            raise KVCodecError(f"attention over this cache does not support {name}")
    out = layer.attend(q, k, v, mask, scale=options.get("scaling"), softcap=options.get("softcap"))
    return out.transpose(1, 2), None


_transformers.AttentionInterface.register(NAME, _attention)
_transformers.AttentionMaskInterface.register(NAME, _mask)
