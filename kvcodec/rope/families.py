"""What the code of a family of models does with RoPE, where its config does not say it plainly.

The facts are about the caches that transformers makes. tests/rope/test_families.py checks each of
them against the keys of a tiny model.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from kvcodec.errors import whole_number
from kvcodec.rope.layers import MAX_LAYERS

# Parsed JSON. One layer's settings also have its "layer_index" and "layer_type", and no None.
Settings = Mapping[str, Any]

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SYNONYMS = {
    "hidden_size": ("d_model",),
    "num_attention_heads": ("n_heads",),
    "head_dim": ("attention_head_dim", "kv_channels"),
}
# Settings that only one type of layer has, and the usual ones that they replace there.
_OVERRIDES_BY_LAYER_TYPE = {
    _FULL: {"global_head_dim": "head_dim", "num_global_key_value_heads": "num_key_value_heads"},
    _SLIDING: {
        "swa_head_dim": "head_dim",
        "swa_v_head_dim": "v_head_dim",
        "swa_num_key_value_heads": "num_key_value_heads",
    },
}


def in_usual_names(layer: Settings) -> Settings:
    """Returns a layer's settings, with Llama's names added for those that a family renames."""
    usual = dict(layer)
    for name, synonyms in _SYNONYMS.items():
        for synonym in synonyms:
            if synonym in layer:
                usual.setdefault(name, layer[synonym])
    if "layer_type" not in layer:
        usual["layer_type"] = _layer_type_by_pattern(layer)
    for own, name in _OVERRIDES_BY_LAYER_TYPE.get(usual["layer_type"], {}).items():
        if own in layer:
            usual[name] = layer[own]
    return usual


def _layer_type_by_pattern(layer: Settings) -> str | None:
    index, pattern = layer.get("layer_index", 0), layer.get("sliding_window_pattern")
    if isinstance(pattern, str):  # such as "LLLG", for local and global
        return _FULL if pattern[index % len(pattern)] == "G" else _SLIDING
    if period := layer.get("global_attn_every_n_layers"):
        return _SLIDING if (index + 1) % period else _FULL
    return None


class Family(NamedTuple):
    """How a family differs from Llama.

    Attributes:
        interleaved: it pairs neighbouring channels.
        backwards: it rotates the pairs the other way round.
        trailing: the rotated channels, which must be interleaved, are a head's last.
        has_rope: says from a layer's settings whether that layer rotates its keys at all.
        restate: gives a layer's settings as Llama's config would have to put them.
        cache_layers: gives, for each layer of the cache, its number in the config.
    """

    interleaved: bool = False
    backwards: bool = False
    trailing: bool = False
    has_rope: Callable[[Settings], bool] = lambda layer: True
    restate: Callable[[Settings], Settings] = in_usual_names
    cache_layers: Callable[[Settings], Sequence[int]] | None = None


def if_it_slides(layer: Settings) -> bool:
    return layer.get("layer_type") in (_SLIDING, None)


def _if_it_slides_or_none_does(layer: Settings) -> bool:
    return if_it_slides(layer) or "sliding_window" not in layer


def _if_it_slides_or_is_dense(layer: Settings) -> bool:
    """Cohere's leading dense layers keep RoPE, if none of them slides."""
    if "mlp_layer_types" in layer:
        dense = layer["mlp_layer_types"][layer["layer_index"]] == "dense"
    else:
        dense = layer["layer_index"] < layer.get("first_k_dense_replace", 0)
    none_slides = layer.get("prefix_dense_sliding_window_pattern", 1) == 1
    return if_it_slides(layer) or (dense and none_slides)


def _unless_its_theta_is_zero(layer: Settings) -> bool:
    return "layer_rope_theta" not in layer or bool(layer["layer_rope_theta"][layer["layer_index"]])


def with_its_own_theta(layer: Settings) -> Settings:
    """Takes theta from a list with one for each layer, where 0 stands for no RoPE."""
    thetas = layer.get("layer_rope_theta")
    own = {"rope_theta": thetas[layer["layer_index"]]} if thetas else {}
    return {**in_usual_names(layer), **own}


def _with_theta_10000(layer: Settings) -> Settings:
    return {"rope_theta": 1e4, **in_usual_names(layer)}


def _with_ntk_alpha(layer: Settings) -> Settings:
    """Hunyuan calls a fixed stretch of the base "dynamic"."""
    fixed = layer.get("rope_type") == "dynamic" and layer.get("alpha")
    return {**in_usual_names(layer), **({"rope_type": "ntk_alpha"} if fixed else {})}


def _without_rotary_dim(layer: Settings) -> Settings:
    return {**in_usual_names(layer), "rotary_dim": None}


def _with_short_factors_at_any_length(layer: Settings) -> Settings:
    return {**in_usual_names(layer), "long_factor": layer.get("short_factor")}


def _with_deepseek_v4_parameters(layer: Settings) -> Settings:
    """DeepSeek-V4's two sets of RoPE parameters are not named after its layer types."""
    name = "main" if layer.get("layer_type") == _SLIDING else "compress"
    return {**in_usual_names(layer), **layer.get(name, {})}


def _dory_cache_layers(settings: Settings) -> Sequence[int]:
    """Dory's config lists MLPs as layers, and each further loop appends layers to the cache."""
    count = settings["num_hidden_layers"]
    layers = [index for index in range(count) if settings["layer_types"][index] != "mlp"]
    loop = range(settings["n_input_layers"], count - settings["n_output_layers"])
    loops = whole_number("n_recurrent_loops", settings["n_recurrent_loops"], 1, MAX_LAYERS)
    return layers + [index for index in layers if index in loop] * (loops - 1)


# The model types that differ from Llama, grouped by how they differ.
_MODEL_TYPES = {
    # Which channels are paired, and in which direction they rotate
    Family(interleaved=True): [
        *("blt", "cohere", "deepseek_v2", "ergo", "helium", "llama4"),
        *("ernie4_5", "ernie4_5_moe", "ernie4_5_vl_moe"),
        *("glm", "glm4", "glm4v", "glm_ocr"),
    ],
    Family(interleaved=True, restate=_with_theta_10000): ["codegen", "gptj", "roformer"],
    Family(interleaved=True, trailing=True, restate=_with_deepseek_v4_parameters): ["deepseek_v4"],
    Family(backwards=True): ["nanochat"],
    Family(restate=_without_rotary_dim): ["minimax_m3_vl"],
    # Which layers have RoPE
    Family(has_rope=if_it_slides): ["afmoe", "flint", "kolibri1_1", "lara_mini"],
    Family(has_rope=if_it_slides, interleaved=True): ["cohere2"],
    Family(has_rope=_if_it_slides_or_is_dense, interleaved=True): ["cohere2_moe"],
    Family(has_rope=_if_it_slides_or_none_does): ["exaone4", "exaone4_5", "exaone_moe", "kolibri1"],
    Family(has_rope=_unless_its_theta_is_zero): ["muse_glimmer", "muse_spark"],
    Family(has_rope=lambda x: x.get("position_embedding_type") == "rope"): ["granitemoehybrid"],
    Family(has_rope=lambda x: bool(x.get("use_mem_rope"))): ["zamba2"],
    Family(cache_layers=_dory_cache_layers): ["dory"],
    # Which frequencies they use
    Family(restate=with_its_own_theta): ["granite_swa", "granitemoe_swa"],
    Family(restate=_with_ntk_alpha): ["hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl"],
    Family(restate=_with_short_factors_at_any_length): ["phimoe"],
}
FAMILIES = {name: family for family, names in _MODEL_TYPES.items() for name in names}


def family_name(settings: Settings) -> str:
    """Returns the model type, which here is the same for a multimodal model and its text model."""
    return str(settings.get("model_type")).removesuffix("_text")


def family_of(settings: Settings) -> Family:
    return FAMILIES.get(family_name(settings), Family())
