"""Converts between `KVCache` and the cache of Hugging Face transformers."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer
from kvcodec.runtime.arrays import as_tensor, is_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig, PreTrainedModel

# Layers are told by their exact class, since subclasses hold other things, such as quantised rows.
GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_SHARING_LAYER = "DummyLayer"  # stands in for a layer that reads another's cache
_PRUNED = "pruned_spans"  # the key in the metadata for each layer's first position and end


def from_transformers(
    past: "Cache", config: "PreTrainedConfig", *, metadata: Mapping[str, object] | None = None
) -> KVCache["Tensor"]:
    """Returns a view of a `DynamicCache` or `StaticCache`, with RoPE and positions filled in.

    `config` is the model's. The tensors are not copied.
    """
    if not hasattr(past, "layers"):
        raise KVCodecError(f"expected a transformers Cache, not {type(past).__name__}")
    keys, values, starts, has_pruned_window = [], [], [], False
    for index, layer in enumerate(_own_layers(past)):
        kind = type(layer).__name__
        if kind not in (*GROWING_LAYERS, "StaticLayer", "StaticSlidingWindowLayer"):
            raise KVCodecError(f"layer {index} is a {kind}, which is not plain keys and values")
        if not layer.is_initialized:
            raise KVCodecError(f"layer {index} of the cache is empty; run the model first")
        seen = int(layer.get_seq_length())
        held = min(seen, layer.keys.shape[-2])  # fewer once a sliding window has wrapped
        keys.append(layer.keys[..., :held, :])
        values.append(layer.values[..., :held, :])
        starts.append(seen - held)
        if kind == "DynamicSlidingWindowLayer" and held < min(seen, layer.sliding_window - 1):
            has_pruned_window = True
    if not keys:
        raise KVCodecError("the cache is empty; run the model first")
    rope = Rope.from_config(config, tokens=starts[0] + keys[0].shape[-2])
    if isinstance(rope, list):
        rope = rope[: len(keys)]  # the config also lists the layers that share a cache
    cache = KVCache(keys, values, rope=rope, start=starts if any(starts) else 0, metadata=metadata)
    if has_pruned_window:
        # Without this mark, `to_transformers` would refuse it as a mere part of a cache.
        cache.metadata[_PRUNED] = _spans(cache)
    return cache


def to_transformers(cache: KVCache, config: "PreTrainedConfig") -> "DynamicCache":
    """Returns a `DynamicCache` that the model can continue from, on the cache's device."""
    past, layout = import_transformers().DynamicCache(config=config), cache.layout()
    layers = plain_layers(past)
    if len(layers) != len(cache.keys) or len(layout.arrays) != 2 * len(layers):
        raise KVCodecError(
            f"the model needs keys and values for {len(layers)} layers, but the cache has "
            f"{len(layout.arrays)} arrays in {len(cache.keys)} layers"
        )
    spans = _spans(cache)
    latest = max(end for _, end in spans)
    for index, (start, end) in enumerate(spans):
        layer, pair = layers[index], layout.arrays[2 * index : 2 * index + 2]
        if not layer.is_sliding:  # it counts its own rows, so pruning may have left any number
            require_continuable(index, start, end - start, end, window=None)
        elif cache.metadata.get(_PRUNED) != spans:
            require_continuable(index, start, end - start, latest, layer.sliding_window)
        layer.update(*(_batched_tensor(cache, array) for array in pair))
        if layer.is_sliding:  # or the next token would be taken for an earlier position
            layer.cumulative_length = end
    return past


def require_continuable(layer: int, start: int, tokens: int, end: int, window: int | None) -> None:
    """Raises unless `tokens` rows from `start` on are all that a query at position `end` sees."""
    needed = max(end - window + 1, 0) if window else 0
    if start > needed or start + tokens != end:
        raise KVCodecError(
            f"layer {layer} holds positions {start} to {start + tokens}, but to "
            f"continue the model needs {needed} to {end}"
        )


def import_transformers() -> ModuleType:
    """Imports transformers, or raises an error that says how to install it."""
    try:
        import transformers
    except ImportError:
        raise KVCodecError("transformers is missing; install the `transformers` extra") from None
    return transformers


def cache_keyword(model: "PreTrainedModel") -> str:
    """Returns the name of `forward`'s cache argument, which varies with transformers' version."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def plain_layers(past: "DynamicCache") -> list["DynamicLayer"]:
    """Returns the layers of a `DynamicCache`, or raises if a `KVCache` could not fill them."""
    layers = _own_layers(past)
    for index, layer in enumerate(layers):
        if type(layer).__name__ not in GROWING_LAYERS:
            raise KVCodecError(f"the model's layer {index} does not keep plain keys and values")
    return layers


def _own_layers(past: "Cache") -> list["DynamicLayer"]:
    """Returns the layers without those that read another layer's cache.

    Those come last, and some versions of transformers already leave them out.
    """
    layers = list(past.layers)
    while layers and type(layers[-1]).__name__ == _SHARING_LAYER:
        layers.pop()
    return layers


def _spans(cache: KVCache) -> list[list[int]]:
    """Returns each layer's `[start, end]`, as lists because they are compared with parsed JSON."""
    starts = each_layer(cache.start, len(cache.keys))
    return [[start, start + keys.shape[-2]] for start, keys in zip(starts, cache.keys, strict=True)]


def _batched_tensor(cache: KVCache, array: ArrayLayout) -> "Tensor":
    """Returns one of the cache's arrays as a tensor `[batch, heads, tokens, dim]`."""
    if array.scale is not None:
        raise KVCodecError("transformers takes no fp8 scales; decompress with the model's dtype")
    tensor = cache.array(array)
    # `as_tensor` would detach a tensor, and calibration needs its gradient.
    tensor = tensor if is_tensor(tensor) else as_tensor(tensor)
    return tensor if tensor.ndim == 4 else tensor[None]
