"""A quantised cache for transformers, and the attention function that reads it.

Importing this registers the attention implementation "kvcodec". With any other cache, or none, it
is transformers' own "sdpa", except that it applies a soft cap and learned sinks.

transformers hands neither its mask function nor its attention function the cache, so the cache
marks what does reach them. In a forward pass:

1. `get_mask_sizes` returns a `KvLength`, for which `make_mask` makes a `PaddingMask`.
2. Each layer's `update` stores nothing. It notes the new keys and values, and returns them.
3. `_attention` finds the cache in the mask, and has that layer append and attend in one call.
   Where several layers share a cache, each attends as if the tokens were appended, and the last
   one appends them.

Python's time bounds a short decoding step, so only one layer waits to hear whether the GPU refused
its keys: the last that has any. A refused layer gives NaN, for which all later ones are refused.
"""

from collections import Counter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from kvcodec import attention
from kvcodec.attention import QuantizedCache
from kvcodec.attention.layer import MAX_TOKENS
from kvcodec.coding.profile_argument import ProfileArgument
from kvcodec.container.describe import info
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.integrations.hf import import_transformers, require_continuable
from kvcodec.integrations.hf_layers import EMPTY_LAYER, GROWING_LAYERS, window_of
from kvcodec.integrations.hf_masks import KvLength, PaddingMask, make_mask
from kvcodec.integrations.hf_plain_attention import plain_attention
from kvcodec.integrations.hf_quantized_layer import QuantizedLayer
from kvcodec.rope.layers import each_layer
from kvcodec.runtime.arrays import Buffer

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


NAME = "kvcodec"
# Models pass these options to an attention function.
_UNSUPPORTED = {"position_bias", "head_mask", "alibi", "output_attentions", "dropout"}
_UNSUPPORTED.add("return_shared_kv_states")  # Gemma 4's assistant would get only the new tokens.
_transformers: Any = import_transformers()


class QuantizedModelCache(_transformers.Cache):  # type: ignore[misc]
    """A cache for `generate`, after `model.set_attn_implementation("kvcodec")`.

    Args:
        config: the model's own `config`, not a copy.
        capacity: the most tokens of a sequence; by default, the cache grows as needed.
        format, sinks, recent, smooth: as for `QuantizedCache`. Without smoothing and recent
            tokens, four bits do ten times the damage, so here they are on by default.
        windows_only: sliding layers drop the tokens that have left their window, and are never
            full. They then cannot be cropped far back, or compressed with `mix` or a profile.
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
        windows_only: bool = False,
    ) -> None:
        if capacity is not None:
            capacity = whole_number("capacity", capacity, 0, MAX_TOKENS)
        self._config, self._capacity = config.get_text_config(decoder=True), capacity
        self._windows_only = windows_only
        self._settings: dict[str, Any]
        self._settings = {"format": format, "sinks": sinks, "recent": recent, "smooth": smooth}
        # An empty cache refuses bad settings now, rather than in `generate`.
        QuantizedCache(batch=1, kv_heads=1, dim=16, capacity=0, **self._settings)
        stock = _transformers.DynamicCache(config=config).layers
        kinds = [type(layer).__name__ for layer in stock]
        owners = [index for index, kind in enumerate(kinds) if kind in GROWING_LAYERS]
        if not owners or set(kinds) - {*GROWING_LAYERS, EMPTY_LAYER} or config.is_encoder_decoder:
            raise KVCodecError(
                "only decoders whose layers each keep plain keys and values can use this cache"
            )
        self._sources = _shared_sources(self._config)
        sharers = Counter(self._sources.values())
        for index in owners:
            stock[index] = QuantizedLayer(
                index,
                window=window_of(stock[index]),
                windows_only=windows_only,
                readers=1 + sharers[index],
                capacity=capacity,
                settings=self._settings,
            )
        super().__init__(layers=stock)
        self._empty_layers = len(stock) - len(owners)
        self._updated: list[QuantizedLayer] = []  # in this pass, in the order in which they ran
        self._unattended: QuantizedLayer | None = None  # between its `update` and its attention

    @property
    def own_layers(self) -> list[QuantizedLayer]:
        """Those of `layers` that hold keys and values. A model with loops may add more."""
        return [layer for layer in self.layers if type(layer) is QuantizedLayer]

    @property
    def quantized(self) -> list[QuantizedCache]:
        """Each layer's cache, once the model has run. `attention.compress` takes this list.

        A layer that reads another's cache has none here.
        """
        return [layer.quantized for layer in self.own_layers if layer.quantized is not None]

    @property
    def windows(self) -> list[int | None]:
        """The sliding window of each layer in `quantized`, or None for full attention."""
        return [layer.window for layer in self.own_layers]

    @property
    def settings(self) -> dict[str, Any]:
        """The `format`, `sinks`, `recent` and `smooth` that it was made with."""
        return dict(self._settings)

    def empty_copy(self) -> "QuantizedModelCache":
        """Returns an empty cache with the same settings."""
        return QuantizedModelCache(
            self._config, capacity=self._capacity, windows_only=self._windows_only, **self._settings
        )

    def restore(
        self, data: Buffer, *, device: torch.types.Device = "cpu", profile: ProfileArgument = None
    ) -> None:
        """Replaces the contents with those of compressed bytes."""
        stored, layers = info(data), self.own_layers
        if stored.layers != len(layers):
            raise KVCodecError(f"the model caches {len(layers)} layers, not {stored.layers}")
        starts = each_layer(stored.start, stored.layers)
        end = min(starts) + stored.tokens
        for index, (layer, keys) in enumerate(zip(layers, stored.keys, strict=True)):
            require_continuable(index, starts[index], keys.shape[-2], end, layer.window)
        restored = attention.restore(
            data,
            capacity=self._capacity,
            device=device,
            profile=profile,
            keep_last=[layer.tokens_to_keep for layer in layers],
            **self._settings,
        )
        for layer, quantized in zip(layers, restored, strict=True):
            layer.hold(quantized, seen=end)

    def crop(self, tokens_to_remove: int) -> None:
        """Crops all layers, or none if a sliding one has dropped tokens that it would need."""
        for layer in self.own_layers:
            layer.require_croppable(tokens_to_remove)
        super().crop(tokens_to_remove)

    def get_mask_sizes(self, query_length: int, *_: object, **__: object) -> tuple[int, int]:
        """Undoes a forward pass that stopped half-way, since every pass begins with this call."""
        self._updated, self._unattended, layers = [], None, self.own_layers
        seen = layers[0].seen
        if any(layer.awaited or layer.seen != seen for layer in layers):
            seen = min(layer.settled for layer in layers)
            has_attended = any(x.seen > seen or 0 < x.awaited < x.readers for x in layers)
            for layer in layers:
                layer.undo(seen)
            if has_attended:
                raise KVCodecError(
                    f"the last forward pass stopped half-way; the cache is back at {seen} tokens, "
                    "so go on from there"
                )
        kv_length = KvLength(seen + query_length)
        kv_length.cache = self
        return kv_length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        """Refuses any other attention function, which would see only the new tokens."""
        # The config alone cannot tell, since a copied cache has a copy of it.
        if self._unattended is not None or (
            not self._updated and self._config._attn_implementation != NAME
        ):
            raise KVCodecError(
                f'this cache needs model.set_attn_implementation("{NAME}") and that model\'s config'
            )
        if type(layer := self.layers[layer_idx]) is QuantizedLayer:
            self._unattended = layer
            self._updated.append(layer)
        return layer.update(key_states, value_states)

    def _attend(
        self, module: object, q: Tensor, k: Tensor, v: Tensor, mask: PaddingMask, **options: Any
    ) -> Tensor:
        """Attends over the layer whose new keys and values are `k` and `v`."""
        layer, self._unattended = self._unattended, None
        is_owner = layer is not None
        if layer is None:
            layer = self._shared_layer(module, k, v)
        elif layer.new is None or k is not layer.new[0] or v is not layer.new[1]:
            raise _unserved()
        all_have_keys = len(self._updated) >= len(self.layers) - self._empty_layers
        try:
            if is_owner:
                out = layer.attend(q, mask, check=all_have_keys, **options)
            else:
                out = _attend_from_afar(layer, q, mask, **options)
        except KVCodecError as error:
            raise self._first_refusal(layer, error, mask.seen) from None
        if all_have_keys and not any(each.awaited for each in self._updated):
            while self._updated:
                self._updated.pop().finish_pass()
        return out

    def _shared_layer(self, module: object, k: Tensor, v: Tensor) -> QuantizedLayer:
        """Returns the layer whose cache a module without one of its own reads."""
        source = self._sources.get(getattr(module, "layer_idx", -1))
        if source is None or (layer := self.layers[source]).new is None:
            raise _unserved()
        for given, own in zip((k, v), layer.new, strict=True):
            # A module on another device is given copies.
            if given is not own and not (
                given.shape == own.shape
                and torch.allclose(given.to(own), own, rtol=0, atol=0, equal_nan=True)
            ):
                raise _unserved()
        return layer

    def _first_refusal(
        self, raiser: QuantizedLayer, error: KVCodecError, seen: int
    ) -> KVCodecError:
        """Undoes the refused layers, and returns the error of the first, which caused the rest."""
        errors = []
        for layer in self._updated:
            if refusal := layer.take_refusal() or (error if layer is raiser else None):
                errors.append(KVCodecError(f"layer {self.layers.index(layer)}: {refusal}"))
                layer.undo(seen)
        return errors[0]


def _shared_sources(config: "PreTrainedConfig") -> dict[int, int]:
    """Returns, for each layer that shares a cache, the number of the layer that owns it.

    As in Gemma 3n and Gemma 4, the last layers each read the latest cache of their own type.
    """
    if not (shared := getattr(config, "num_kv_shared_layers", 0)):
        return {}
    types = config.layer_types
    latest = {kind: index for index, kind in enumerate(types[:-shared])}
    sharers = range(len(types) - shared, len(types))
    return {index: latest[types[index]] for index in sharers if types[index] in latest}


def _attend_from_afar(
    layer: QuantizedLayer, q: Tensor, mask: PaddingMask, sink_logits: Tensor | None, **options: Any
) -> Tensor:
    """Attends for a module that shares `layer`'s cache, and may be on another device."""
    assert layer.quantized is not None
    device = layer.quantized.device
    sink_logits = None if sink_logits is None else sink_logits.to(device)
    # The owner's call has had the same keys and values checked.
    out = layer.attend(q.to(device), mask, check=False, sink_logits=sink_logits, **options)
    return out.to(q.device)


def _unserved() -> KVCodecError:
    return KVCodecError(
        "this cache serves neither a 4D mask nor a model that alters its cached keys or "
        "values, or attends to them twice"
    )


def _attention(
    module: object, q: Tensor, k: Tensor, v: Tensor, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    """Attends over the cache that made the mask, or as "sdpa" does if ours did not."""
    if not isinstance(mask := attention_mask, PaddingMask):
        if hasattr(k, "kvcodec_is_cached"):
            raise _unserved()
        return plain_attention(module, q, k, v, mask, **options)
    if not mask.is_causal:  # It is refused only here, since some models make unused masks.
        raise KVCodecError("this cache serves causal and sliding-window masks only")
    for name in _UNSUPPORTED.intersection(options):
        if isinstance(value := options[name], Tensor) or value:
            raise KVCodecError(f"attention over this cache does not support {name}")
    out = mask.cache._attend(
        module,
        q,
        k,
        v,
        mask,
        scale=options.get("scaling"),
        softcap=options.get("softcap"),
        sink_logits=options.get("s_aux"),
    )
    return out.transpose(1, 2), None


_transformers.AttentionInterface.register(NAME, _attention)
_transformers.AttentionMaskInterface.register(NAME, make_mask)
