"""Converts between `KVCache` and the cache of Hugging Face transformers."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError, brief
from kvcodec.integrations import hf_layers
from kvcodec.integrations.hf_recording import Recording
from kvcodec.layout import ArrayLayout
from kvcodec.rope import Rope
from kvcodec.rope.layers import each_layer, one_if_alike
from kvcodec.runtime.arrays import Array, as_tensor, is_tensor

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig, PreTrainedModel

__all__ = ["Recording", "cache_keyword", "from_transformers", "to_transformers"]

_PRUNED = "pruned_spans"  # the key in the metadata for each layer's first position and end


def from_transformers(
    past: "Cache",
    config: "PreTrainedConfig",
    *,
    metadata: Mapping[str, object] | None = None,
    recording: Recording | None = None,
) -> KVCache["Tensor"]:
    """Returns a view of a `DynamicCache` or `StaticCache`, with RoPE and positions filled in.

    The result's layers are the model's attention layers that have a cache of their own. Recurrent
    states go in its `states`, and an indexer's keys in its `exact_rows`. Only states are copied.

    Args:
        config: the model's.
        recording: has the tokens that have left the sliding windows, if they are wanted too.
    """
    if not hasattr(past, "layers"):
        raise KVCodecError(f"expected a transformers Cache, not {type(past).__name__}")
    layers = attention_layers(past)
    keys, values, starts, has_pruned_window = [], [], [], False
    for index, layer in layers.items():
        if not layer.is_initialized:
            has_run = any(other.is_initialized for other in layers.values())
            remedy = "the model keeps its state elsewhere" if has_run else "run the model first"
            raise KVCodecError(f"layer {index} of the cache is empty; {remedy}")
        seen, window = int(layer.get_seq_length()), hf_layers.window_of(layer)
        rows = (recording and recording.rows_of(layer)) or (layer.keys, layer.values)
        held = min(seen, rows[0].shape[-2])  # fewer once a sliding window has wrapped
        keys.append(rows[0][..., :held, :])
        values.append(rows[1][..., :held, :])
        starts.append(seen - held)
        has_pruned_window |= window is not None and held < min(seen, window - 1)
    others = [each for pair in enumerate(past.layers) for each in hf_layers.held_by(*pair)]
    if keys:
        rope = Rope.from_config(config, tokens=starts[0] + keys[0].shape[-2])
        # The config lists every layer. A list that is too short is refused.
        if isinstance(rope, list):
            rope = [own for index, own in enumerate(rope) if index in layers]
        start = starts if any(starts) else 0
        cache = KVCache(keys, values, rope=rope, start=start, metadata=metadata)
    elif others:
        cache = KVCache([_length_alone(past, others[0].tensor)], metadata=metadata)
    else:
        raise KVCodecError("the cache is empty; run the model first")
    cache.states = {each.name: each.tensor for each in others if not each.is_by_token}
    cache.exact_rows = {each.name: each.tensor for each in others if each.is_by_token}
    if has_pruned_window:
        # Without this mark, `to_transformers` would refuse it as a mere part of a cache. Its rows
        # are not the last tokens', so it declares no window.
        cache.metadata[_PRUNED] = _spans(cache)
    elif keys:
        if any(map(hf_layers.is_static, layers.values())):
            layers = attention_layers(import_transformers().DynamicCache(config=config))
        cache.window = one_if_alike(list(map(hf_layers.window_of, layers.values())))
    return cache


def _length_alone(past: "Cache", like: "Tensor") -> "Tensor":
    """Returns the one layer of zeros that gives the length of a cache without attention."""
    counts = [getattr(layer, "cumulative_length_linear", 0) for layer in past.layers]
    if not (tokens := max(map(int, counts))):
        raise KVCodecError(
            "the model has no attention layer, and its cache does not count its tokens; "
            "a newer transformers does"
        )
    return like.new_zeros(len(like), 1, tokens, 1).float()


def to_transformers(cache: KVCache, config: "PreTrainedConfig") -> "DynamicCache":
    """Returns a `DynamicCache` that the model can continue from, on the cache's device."""
    past, layout = import_transformers().DynamicCache(config=config), cache.layout()
    layers = list(attention_layers(past).values())
    if layers and (len(layers) != len(cache.keys) or len(layout.arrays) != 2 * len(layers)):
        raise KVCodecError(
            f"the model needs keys and values for {len(layers)} layers, but the cache has "
            f"{len(layout.arrays)} arrays in {len(cache.keys)} layers"
        )
    spans = _spans(cache)
    latest = max(end for _, end in spans)
    for index, (layer, (start, end)) in enumerate(zip(layers, spans, strict=False)):
        pair, window = layout.arrays[2 * index : 2 * index + 2], hf_layers.window_of(layer)
        if not window:  # it counts its own rows, so pruning may have left any number
            require_continuable(index, start, end - start, end, window=None)
        elif cache.metadata.get(_PRUNED) != spans:
            require_continuable(index, start, end - start, latest, window)
        # A window's earlier rows would stay in memory behind the view that the layer keeps.
        skipped = max(end - start - window, 0) if window else 0
        layer.update(*(_batched_tensor(cache, array)[..., skipped:, :] for array in pair))
        if window:  # or the next token would be taken for an earlier position
            layer.cumulative_length = end
    _fill_exact(past, cache, config, latest)
    return past


def _fill_exact(past: "Cache", cache: KVCache, config: "PreTrainedConfig", tokens: int) -> None:
    """Gives the layers their states and exact rows, and refuses a cache that lacks them."""
    by_layer: list[dict[str, Tensor]] = [{} for _ in past.layers]
    for name, array in (cache.exact_rows | cache.states).items():
        if (index := hf_layers.layer_of(name)) is None or index >= len(by_layer):
            raise KVCodecError(
                f"the cache has {brief(name)}, which is of none of the model's layers"
            )
        if name in cache.exact_rows and array.shape[-2] != tokens:
            raise KVCodecError(f"{brief(name)} has {array.shape[-2]} rows for {tokens} tokens")
        by_layer[index][name] = _tensor(array)
    if (index := hf_layers.first_lacking(past.layers, by_layer, config)) is not None:
        raise KVCodecError(
            f"the model's layer {index} keeps a state or an index, which the cache lacks; "
            "a range of a cache's tokens or layers has none, and some models keep theirs elsewhere"
        )
    for layer, arrays in zip(past.layers, by_layer, strict=True):
        hf_layers.fill(layer, arrays, tokens)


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


def attention_layers(past: "Cache") -> dict[int, "DynamicLayer"]:
    """Returns the layers that hold keys and values, by number. Raises if any layer is unknown."""
    for index, layer in enumerate(past.layers):
        hf_layers.require_known(index, layer)
    return {index: layer for index, layer in enumerate(past.layers) if hf_layers.has_keys(layer)}


def _spans(cache: KVCache) -> list[list[int]]:
    """Returns each layer's `[start, end]`, as lists because they are compared with parsed JSON."""
    starts = each_layer(cache.start, len(cache.keys))
    return [[start, start + keys.shape[-2]] for start, keys in zip(starts, cache.keys, strict=True)]


def _batched_tensor(cache: KVCache, array: ArrayLayout) -> "Tensor":
    """Returns one of the cache's arrays as a tensor `[batch, heads, tokens, dim]`."""
    if array.scale is not None:
        raise KVCodecError("transformers takes no fp8 scales; decompress with the model's dtype")
    tensor = _tensor(cache.array(array))
    return tensor if tensor.ndim == 4 else tensor[None]


def _tensor(array: Array) -> "Tensor":
    """`as_tensor` would detach a tensor, and calibration needs its gradient."""
    return array if is_tensor(array) else as_tensor(array)
