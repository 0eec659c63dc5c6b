"""A quantised cache for transformers, and the attention function that reads it.

Importing this registers the attention implementation "kvcodec". With any other cache, or none, it
is transformers' own "sdpa", except that it applies a soft cap.

transformers hands neither its mask function nor its attention function the cache, so the cache
marks what does reach them. In a forward pass:

1. `get_mask_sizes` returns a `KvLength`, for which `make_mask` makes a `PaddingMask`.
2. Each layer's `update` stores nothing, and returns the new keys and values tagged with itself.
3. `_attention` finds that tag, and has the layer append and attend in one call.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcodec import attention
from kvcodec.attention import QuantizedCache
from kvcodec.coding.profile_argument import ProfileArgument
from kvcodec.container.describe import info
from kvcodec.errors import KVCodecError
from kvcodec.integrations.hf import import_transformers, require_continuable
from kvcodec.integrations.hf_layers import GROWING_LAYERS
from kvcodec.integrations.hf_masks import KvLength, PaddingMask, make_mask
from kvcodec.rope.layers import each_layer
from kvcodec.runtime.arrays import Buffer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


NAME = "kvcodec"
_MIN_GROWTH = 256  # A cache grows by this many tokens, or by an eighth if that is more.
# Models pass these options to an attention function. `s_aux` has gpt-oss's learned sinks.
_UNSUPPORTED = ("s_aux", "position_bias", "head_mask", "alibi", "output_attentions", "dropout")
_transformers: Any = import_transformers()


class _QuantizedLayer(_transformers.cache_utils.CacheLayerMixin):  # type: ignore[misc]
    """A `QuantizedCache` as a layer of a transformers cache.

    `seen` counts tokens as transformers does, with padding. Padding is not stored, so `seen` may
    exceed the sequences' lengths. `real` is the mask that those tokens came with. While
    `unquantized` is a list, each step adds its keys and values to it, in host memory.
    """

    is_sliding, is_croppable, supports_early_init = False, True, False

    def __init__(self, window: int | None, capacity: int | None, settings: dict[str, Any]) -> None:
        super().__init__()
        self.window, self._capacity, self._settings = window, capacity, settings
        self.unquantized: list[tuple[Tensor, Tensor]] | None = None
        self.reset()

    def reset(self) -> None:
        self.quantized: QuantizedCache | None = None
        self.real: Tensor | None = None
        self.seen, self.is_initialized = 0, False
        self.awaits_attention = False

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, heads, _, dim = key_states.shape
        self.quantized = QuantizedCache(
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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: PaddingMask, **options: Any) -> Tensor:
        """Appends the real ones of the new tokens, and attends. Padding gives zeros."""
        seen, self.awaits_attention = self.seen + k.shape[2], False
        if min(self.window or seen, seen) != min(mask.window or seen, seen):
            raise KVCodecError(
                f"the config gives a layer the sliding window {self.window}, but the model's mask "
                f"has {mask.window}; correct the config's sliding_window"
            )
        quantized = self._with_room(k, v, seen)
        if self.unquantized is not None:
            self.unquantized.append((k.to("cpu", copy=True), v.to("cpu", copy=True)))
        if mask.packing is None:
            out = quantized.attend(q, k, v, window=self.window, **options)
        else:
            # `QuantizedCache` takes padding only after the real tokens, so it is moved there.
            order, counts = (x.to(q.device) for x in mask.packing)
            q, k, v = (x.take_along_dim(order, 2) for x in (q, k, v))
            out = quantized.attend(q, k, v, window=self.window, lengths=counts, **options)
            out = torch.empty_like(out).scatter_(2, order.expand_as(out), out)
        self.seen, self.real, self.is_initialized = seen, mask.real, True
        return out

    def fill(
        self,
        rows: Sequence[tuple[Tensor, Tensor] | None],
        real: Tensor,
        *,
        start: int,
        device: torch.device,
    ) -> None:
        """Gives an empty layer the tokens that the mask `real` covers, from position `start` on.

        `rows` has each sequence's keys and values as `[heads, tokens, dim]`, without padding, or
        None if it has no real token yet.
        """
        lengths = [row[0].shape[1] if row else 0 for row in rows]
        like = next(filter(None, rows))[0]
        k, v = like.new_zeros(2, len(rows), len(like), max(lengths), like.shape[2], device=device)
        for sequence, row in enumerate(rows):
            if row:
                k[sequence, :, : lengths[sequence]], v[sequence, :, : lengths[sequence]] = row
        quantized = self._with_room(k, v, real.shape[1])
        quantized.append(k, v, lengths=lengths)
        quantized.start, self.seen, self.real = start, real.shape[1], real

    def _with_room(self, k: Tensor, v: Tensor, tokens: int) -> QuantizedCache:
        """Returns the cache, made for such keys and values, and grown to `tokens` if it may."""
        if self.quantized is None:
            self.lazy_initialization(k, v)
        assert self.quantized is not None
        if self._capacity is None and tokens > self.quantized.capacity:
            self.quantized.reserve(tokens + max(_MIN_GROWTH, tokens // 8))
        return self.quantized

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        kv_length = KvLength(self.seen + query_length)
        kv_length.cached = self.real
        return kv_length, 0

    def get_seq_length(self) -> int:
        return self.seen

    def get_max_length(self) -> int:
        return self._capacity or -1

    def crop(self, tokens: int) -> None:
        """Removes the last `-tokens`. If positive, keeps that many, as in transformers 5.17."""
        tokens = int(tokens)
        keep = min(tokens, self.seen) if tokens > 0 else max(self.seen + tokens, 0)
        if self.quantized is None or keep == self.seen:
            return
        removed = [self.seen - keep] * self.quantized.batch
        if self.real is not None:
            removed, self.real = self.real[:, keep:].sum(1).tolist(), self.real[:, :keep]
        pairs = zip(self.quantized.lengths, removed, strict=True)
        self.quantized.truncate([length - count for length, count in pairs])
        self.seen = keep

    def batch_select_indices(self, indices: Tensor | Sequence[int]) -> None:
        if self.quantized is not None:
            sequences = torch.arange(self.quantized.batch, device="cpu")
            chosen = sequences[torch.as_tensor(indices, device="cpu")]
            self.quantized.select(chosen)
            self.real = None if self.real is None else self.real[chosen]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.quantized is not None:
            sequences = torch.arange(self.quantized.batch, device="cpu")
            self.batch_select_indices(sequences.repeat_interleave(repeats))


class QuantizedModelCache(_transformers.Cache):  # type: ignore[misc]
    """A cache for `generate`, after `model.set_attn_implementation("kvcodec")`.

    Args:
        config: the model's own `config`, not a copy.
        capacity: the longest tokens of a sequence; by default, the cache grows as needed.
        format, sinks, recent, smooth: as for `QuantizedCache`. Without smoothing and recent
            tokens, four bits do ten times the damage, so here they are on by default.
    """

    def __init__(
        self,
        config: "PreTrainedConfig",
        *,
        capacity: int | None = None,
        format: str | tuple[str, str] = "q4",
        sinks: int = 0,
        recent: int = 64,
        smooth: bool = True,
    ) -> None:
        self._config, self._capacity = config.get_text_config(decoder=True), capacity
        self._settings: dict[str, Any]
        self._settings = {"format": format, "sinks": sinks, "recent": recent, "smooth": smooth}
        # An empty cache refuses bad settings now, rather than in `generate`.
        QuantizedCache(batch=1, kv_heads=1, dim=16, capacity=0, **self._settings)
        stock = _transformers.DynamicCache(config=config).layers
        plain = all(type(layer).__name__ in GROWING_LAYERS for layer in stock)
        shared = getattr(self._config, "num_kv_shared_layers", 0)
        if not plain or shared or config.is_encoder_decoder:
            raise KVCodecError(
                "only decoders whose layers each keep plain keys and values can use this cache"
            )
        windows = [getattr(layer, "sliding_window", None) for layer in stock]
        super().__init__(
            layers=[_QuantizedLayer(window, capacity, self._settings) for window in windows]
        )

    @property
    def quantized(self) -> list[QuantizedCache]:
        """Each layer's cache, once the model has run. `attention.compress` takes this list."""
        return [layer.quantized for layer in self.layers if layer.quantized is not None]

    @property
    def settings(self) -> dict[str, Any]:
        """The `format`, `sinks`, `recent` and `smooth` that it was made with."""
        return dict(self._settings)

    def empty_copy(self) -> "QuantizedModelCache":
        """Returns an empty cache with the same settings."""
        return QuantizedModelCache(self._config, capacity=self._capacity, **self._settings)

    def restore(
        self, data: Buffer, *, device: torch.types.Device = "cpu", profile: ProfileArgument = None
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
        for layer, quantized in zip(self.layers, restored, strict=True):
            layer.quantized, layer.is_initialized = quantized, True
            layer.seen, layer.real = end, None

    def get_mask_sizes(self, *arguments: object, **options: object) -> tuple[int, int]:
        """Undoes a forward pass that stopped half-way, since every pass begins with this call."""
        seen = [layer.seen for layer in self.layers]
        for layer in self.layers:
            layer.awaits_attention = False
            layer.crop(min(seen) - layer.seen)
        if min(seen) < max(seen):
            raise KVCodecError(
                f"the last forward pass stopped half-way; the cache is back at {min(seen)} tokens, "
                "so go on from there"
            )
        return super().get_mask_sizes(*arguments, **options)

    def update(self, *arguments: object, **options: object) -> tuple[Tensor, Tensor]:
        """Refuses any other attention function, which would see only the new tokens."""
        # The config alone cannot tell, since a copied cache has a copy of it.
        bypassed = any(layer.awaits_attention for layer in self.layers)
        if bypassed or self._config._attn_implementation != NAME:
            raise KVCodecError(
                f'this cache needs model.set_attn_implementation("{NAME}") and that model\'s config'
            )
        return super().update(*arguments, **options)


def _attention(
    module: object, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Attends over the layer that tagged `k` and `v`, or runs "sdpa" if none did."""
    layer, mask = getattr(k, "kvcodec_layer", None), attention_mask
    if layer is None and not isinstance(mask, PaddingMask):
        if options.get("s_aux") is not None:  # "sdpa" would silently ignore them.
            raise KVCodecError(f'"{NAME}" attention does not support learned sinks; use "eager"')
        if options.get("softcap"):  # "sdpa" refuses it, or in older versions ignores it.
            return _capped_attention(module, q, k, v, mask, **options), None
        return _transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **options)
    as_cached = layer and layer.awaits_attention and getattr(v, "kvcodec_layer", None) is layer
    if layer is None or not as_cached or not isinstance(mask, PaddingMask):
        raise KVCodecError(
            "this cache serves neither a 4D mask nor a model that alters its cached keys or "
            "values, or attends to them twice"
        )
    if not mask.is_causal:  # It is refused only here, since some models make unused masks.
        raise KVCodecError("this cache serves causal and sliding-window masks only")
    for name in _UNSUPPORTED:
        if isinstance(value := options.get(name), Tensor) or value:
            raise KVCodecError(f"attention over this cache does not support {name}")
    out = layer.attend(q, k, v, mask, scale=options.get("scaling"), softcap=options.get("softcap"))
    return out.transpose(1, 2), None


def _capped_attention(
    module: object, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
) -> Tensor:
    """Attends as "sdpa" does and with its mask, but with a soft cap on the logits."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale, cap = options.get("scaling") or q.shape[-1] ** -0.5, options["softcap"]
    logits = cap * torch.tanh(q @ k.mT * scale / cap)
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None and is_causal and q.shape[2] > 1:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        lowest = torch.finfo(logits.dtype).min
        logits = logits.where(mask, lowest) if mask.dtype == torch.bool else logits + mask
    weights = logits.softmax(-1, dtype=torch.float32).to(q.dtype)
    return (torch.dropout(weights, options.get("dropout", 0.0), train=True) @ v).transpose(1, 2)


_transformers.AttentionInterface.register(NAME, _attention)
_transformers.AttentionMaskInterface.register(NAME, make_mask)
