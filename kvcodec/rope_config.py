"""Reads a model's RoPE out of its config, without importing transformers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from kvcodec.arrays import Doubles
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.layout import MAX_LAYERS, one_if_alike
from kvcodec.rope import MAX_DIM, Rope

# Only the model's code knows its pairing. These turn neighbouring channels.
_INTERLEAVED = frozenset(
    {"blt", "codegen", "cohere", "cohere2", "cohere2_moe", "deepseek_v2", "ernie4_5"}
    | {"ernie4_5_moe", "glm", "glm4", "glm4v_text", "gptj", "helium", "llama4_text"}
)
_FIXED_BASE = {"gptj": 1e4, "codegen": 1e4}
_NO_ROPE_ON_FULL_ATTENTION = frozenset({"cohere2", "cohere2_moe"})

Settings = Mapping[str, Any]


def rope_of_model(config: Any, tokens: int | None) -> Rope | list[Rope | None] | None:
    settings = _text_settings(config)
    try:
        layers = settings.get("num_hidden_layers") or settings.get("n_layer") or 1
        whole_number("the number of layers", layers, 1, MAX_LAYERS)
        ropes = [_rope_of_layer(settings, layer, tokens or 0) for layer in range(layers)]
    except KVCodecError as error:
        raise KVCodecError(f"in the config, {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise KVCodecError(
            f"cannot read the config's RoPE settings ({brief(error)}); build a Rope by hand"
        ) from None
    return one_if_alike(ropes)


def key_width(config: Any) -> int | None:
    """The channels in a head of keys, unless the model keeps a latent or does not say."""
    found = {name: value for name, value in _text_settings(config).items() if value is not None}
    try:
        return None if found.get("kv_lora_rank") else _head_dim(found)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _text_settings(config: Any) -> Settings:
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise KVCodecError(f"expected a transformers config or a dict, not {type(config).__name__}")
    text = settings.get("text_config")
    settings = text if text and isinstance(text, Mapping) else settings
    # Some tools write every number with a point.
    return {k: int(v) if type(v) is float and v.is_integer() else v for k, v in settings.items()}


def _rope_of_layer(settings: Settings, layer: int, tokens: int) -> Rope | None:
    model = settings.get("model_type", "")
    layer_type = settings["layer_types"][layer] if settings.get("layer_types") else None
    if layer_type is None and type(period := settings.get("sliding_window_pattern")) is int:
        layer_type = "sliding_attention" if (layer + 1) % period else "full_attention"
    if settings.get("no_rope_layers") and not settings["no_rope_layers"][layer]:
        return None
    if model in _NO_ROPE_ON_FULL_ATTENTION and layer_type == "full_attention":
        return None
    overrides = settings.get("per_layer_config") or {}
    settings = {**settings, **{int(i): own for i, own in overrides.items()}.get(layer, {})}
    given = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    given = given.get(layer_type, given)
    if given is None or settings.get("alibi"):
        return None
    if layer_type == "sliding_attention" and settings.get("rope_local_base_freq"):
        given = {"rope_theta": settings["rope_local_base_freq"]}
    found = {
        name: value for name, value in (*settings.items(), *given.items()) if value is not None
    }
    theta = found.get("rope_theta") or found.get("rotary_emb_base") or _FIXED_BASE.get(model)
    if theta is None:
        return None

    latent = bool(found.get("kv_lora_rank") and found.get("qk_rope_head_dim"))
    width = found["qk_rope_head_dim"] if latent else _head_dim(found)
    share = 1 if latent else found.get("partial_rotary_factor", found.get("rotary_pct", 1))
    dim = (found.get("rotary_dim") or int(width * share)) // 2 * 2
    whole_number("the head dimension", max(width, dim), 1, MAX_DIM)
    common: dict[str, Any] = {"interleaved": model in _INTERLEAVED, "on_values": latent}
    kind = given.get("rope_type", given.get("type"))
    if kind == "proportional":
        table = _powers(theta, width) / found.get("factor", 1)
        table[dim // 2 :] = 0
        return Rope(frequencies=table.tolist(), **common)
    if kind in _SCALED:
        table, scale = _SCALED[kind](found, theta, dim, tokens)
        # Models hold the table in f32, whose last digits matter at large positions.
        return Rope(frequencies=table.astype(np.float32).tolist(), scale=scale, **common)
    return Rope(theta, dim=dim if dim < width else None, **common) if dim else None


def _head_dim(found: Settings) -> int:
    if "head_dim" in found:
        return int(found["head_dim"])
    hidden = found.get("hidden_size") or found["n_embd"]
    return int(hidden // (found.get("num_attention_heads") or found["n_head"]))


def _powers(theta: float, dim: int) -> Doubles:
    return np.float64(theta) ** (-np.arange(0, dim, 2) / dim)


def _trained_length(found: Settings) -> int:
    return int(found.get("original_max_position_embeddings") or found["max_position_embeddings"])


def _stretch(found: Settings) -> float:
    return float(found.get("factor") or found["max_position_embeddings"] / _trained_length(found))


def _linear(found: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    return _powers(theta, dim) / found["factor"], 1.0


def _dynamic(found: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    excess = max(tokens / found["max_position_embeddings"] - 1, 0)
    return _powers(theta * (1 + found["factor"] * excess) ** (dim / (dim - 2)), dim), 1.0


def _llama3(found: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    """Pairs that turn seldom within the trained length slow down; those that turn often do not."""
    table = _powers(theta, dim)
    turns = table * _trained_length(found) / math.tau
    between = [found["low_freq_factor"], found["high_freq_factor"]]
    return table * np.interp(turns, between, [1 / found["factor"], 1]), 1.0


def _yarn(found: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    """Like llama3, but blended by the pair's index, and with a scale."""
    stretch = _stretch(found)
    turns = np.array([found.get("beta_fast") or 32, found.get("beta_slow") or 1])
    low, high = dim / 2 * np.log(_trained_length(found) / (math.tau * turns)) / math.log(theta)
    if found.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    between = [max(low, 0), min(high, dim - 1)]
    table = _powers(theta, dim) * np.interp(np.arange(dim // 2), between, [1, 1 / stretch])
    growth = 0.1 * math.log(max(stretch, 1))
    if found.get("mscale") and found.get("mscale_all_dim"):
        scale = (1 + found["mscale"] * growth) / (1 + found["mscale_all_dim"] * growth)
    else:
        scale = 1 + growth
    return table, found.get("attention_factor", scale)


def _longrope(found: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    trained = _trained_length(found)
    divisors = np.array(found["long_factor" if tokens > trained else "short_factor"])
    scale = math.sqrt(1 + math.log(max(_stretch(found), 1), trained))
    return _powers(theta, dim) / divisors, found.get("attention_factor", scale)


_SCALED = {
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
