"""Reads and fills what the layers of a transformers cache hold beside their keys and values.

An array is named by its path in the cache, such as "layers.3.conv_states.0". Layers are told by
their exact class, since subclasses hold other things, such as quantised rows.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kvcodec.errors import KVCodecError, brief

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig

GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")
_STATIC_LAYERS = ("StaticLayer", "StaticSlidingWindowLayer")
_STATE_LAYER = "LinearAttentionLayer"
_HYBRID_LAYERS = tuple(
    f"LinearAttentionAnd{kind}AttentionLayer"
    for kind in ("Full", "SlidingWindow", "StaticFull", "StaticSlidingWindow")
)
_COMPRESSED_LAYERS = ("DynamicCompressedLayer", "DynamicSlidingWindowCompressedLayer")
# transformers 5.17 has these in place of the two above.
_INDEXED_LAYER, _DEEPSEEK_V4_LAYERS = (
    "DynamicIndexedLayer",
    ("DeepseekV4HCACache", "DeepseekV4CSACache"),
)
EMPTY_LAYER = "DummyLayer"  # stands in for a layer that reads another's cache, or needs none
_WITHOUT_CACHE = ("moe", "mlp")  # types of layer, for which transformers 5.17 has empty states

_RECURRENT = ("conv_states", "recurrent_states")
_DEEPSEEK_V4 = ("buffer_kv", "buffer_gate", "compressed_kv", "overlap_kv", "overlap_gate")
# For each class, its attributes that are dicts of such arrays.
_DICTS = {
    **dict.fromkeys((*GROWING_LAYERS, *_STATIC_LAYERS, _INDEXED_LAYER, EMPTY_LAYER), ()),
    **dict.fromkeys((_STATE_LAYER, *_HYBRID_LAYERS), _RECURRENT),
    **dict.fromkeys(_COMPRESSED_LAYERS, ("compressed_states", "compression_tails")),
    **dict.fromkeys(_DEEPSEEK_V4_LAYERS, _DEEPSEEK_V4),
}


class Held(NamedTuple):
    """One of a layer's arrays that are neither keys nor values."""

    name: str
    tensor: "Tensor"
    is_by_token: bool  # whether it has a row for each token, and so can be cut at any length


def require_known(index: int, layer: object) -> None:
    if (kind := type(layer).__name__) not in _DICTS:
        raise KVCodecError(
            f"layer {index} is a {kind}, which is not plain keys and values, nor a known state"
        )


def has_keys(layer: object) -> bool:
    return type(layer).__name__ not in (_STATE_LAYER, EMPTY_LAYER)


def has_recurrent_states(layer: object) -> bool:
    return _DICTS[type(layer).__name__] == _RECURRENT


def holds_more_than_keys(layer: object) -> bool:
    return bool(_DICTS[type(layer).__name__]) or type(layer).__name__ == _INDEXED_LAYER


def is_recurrent(name: str) -> bool:
    """Tells whether a state has the same shape at every length, as a compressed history has not."""
    return name.split(".")[2] in _RECURRENT


def skips_padding(name: str) -> bool:
    """Tells whether a padded sequence's rows begin at row 0, and not at its first real column."""
    return name.split(".")[2] == "compressed_states"


def window_of(layer: object) -> int | None:
    """Returns the size of a growing layer's window. A static layer does not know its own."""
    return getattr(layer, "sliding_window", None)


def is_static(layer: object) -> bool:
    return "Static" in type(layer).__name__


def held_by(index: int, layer: Any) -> Iterator[Held]:
    """Yields a layer's arrays. States are copied, since the model overwrites them in place."""
    if getattr(layer, "is_indexer_initialized", False):
        yield Held(f"layers.{index}.indexer_keys", layer.indexer_keys, is_by_token=True)
    for attribute in _DICTS[type(layer).__name__]:
        for key, tensor in getattr(layer, attribute, {}).items():
            if tensor is None:
                continue
            if attribute == "conv_states":  # A layer that records its past has earlier columns too.
                tensor = tensor[..., -layer.conv_kernel_size[key] :]
            # Tokens that are compressed in groups leave a tail, without which the rows are no use.
            is_by_token = attribute == "compressed_states" and key not in layer.compression_tails
            is_by_token = (
                is_by_token
                and not window_of(layer)
                and tensor.shape[1:-1] == (layer.get_seq_length(),)
            )
            name = f"layers.{index}.{attribute}.{key}"
            yield Held(name, tensor if is_by_token else tensor.clone(), is_by_token)


def layer_of(name: str) -> int | None:
    """Returns the number of the layer that an array belongs to, or None if its name has none."""
    match name.split("."):
        case ["layers", number, *_] if number.isascii() and number.isdigit():
            return int(number)
    return None


def first_lacking(
    layers: Sequence[object], arrays: Sequence[Mapping[str, "Tensor"]], config: "PreTrainedConfig"
) -> int | None:
    """Returns the number of a layer that needs more than its `arrays`, as far as can be told.

    Nothing declares what a layer will hold, but layers of one type hold the same kinds of array.
    """
    text = config.get_text_config(decoder=True)
    types, indexers = (
        dict(enumerate(getattr(text, name, None) or []))
        for name in ("layer_types", "indexer_types")
    )
    own = [{name.split(".")[2] for name in names if name.count(".") > 1} for names in arrays]
    of_type: dict[object, set[str]] = defaultdict(set)
    for index, attributes in enumerate(own):
        of_type[types.get(index), indexers.get(index)] |= attributes
    for index, layer in enumerate(layers):
        if types.get(index) in _WITHOUT_CACHE or not holds_more_than_keys(layer):
            continue
        has_states = has_recurrent_states(layer)
        # Some layers of sparse attention share another's indexer, and so hold nothing themselves.
        if not (own[index] if has_states else any(own)):
            return index
        is_comparable = has_states or not window_of(layer)  # Windows may share compressed tokens.
        if is_comparable and own[index] != of_type[types.get(index), indexers.get(index)]:
            return index
    return None


def fill(layer: Any, arrays: Mapping[str, "Tensor"], tokens: int) -> None:
    """Gives an empty layer copies of its arrays, as it had them after so many tokens."""
    for name, tensor in arrays.items():
        match name.split(".")[2:], _DICTS[type(layer).__name__]:
            case ["indexer_keys"], _ if hasattr(layer, "update_indexer"):
                layer.update_indexer(tensor)
            case [attribute, key], known if (
                attribute in known and known == _RECURRENT and key in map(str, layer.conv_states)
            ):
                is_conv = attribute == "conv_states"
                update = layer.update_conv_state if is_conv else layer.update_recurrent_state
                update(tensor, int(key))
                layer.has_previous_state[int(key)] = True
            case [attribute, key], known if attribute in known and known != _RECURRENT:
                getattr(layer, attribute)[key] = tensor.clone()
                if attribute == "compressed_kv":
                    layer.entry_count[key] = tensor.shape[1]
            case _:
                raise KVCodecError(
                    f"the cache has {brief(name)}, for which a {type(layer).__name__} has no "
                    "place; it is another model's, or another version of transformers made it"
                )
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(tokens)
