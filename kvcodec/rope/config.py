"""Reads a model's RoPE out of its config, without importing transformers.

What is particular to a family belongs in `families.py`. The vLLM connector's keys hold a RoPE
that this module reads, so a change to the rules here can turn stored entries into misses.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.rope.families import Family, Settings, family_of, in_usual_names
from kvcodec.rope.layers import MAX_LAYERS, one_if_alike
from kvcodec.rope.rotation import MAX_DIM, Rope, within_table_limit
from kvcodec.runtime.arrays import Doubles

Ropes = Rope | list[Rope | None] | None

# The keys under which multimodal configs nest their text model's config, the outermost first.
_NESTED_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
_MAX_SETTINGS = 1024  # Settings are copied for each layer, so their number is bounded.
_NO_ROPE = "none"  # as a layer's "rope_type"


def rope_of_model(config: object, tokens: int | None, family: Family | None = None) -> Ropes:
    """Returns the RoPE of all layers, as `Rope.from_config` does.

    `family` describes the code that runs the model. By default that is transformers' code.
    """
    settings = text_settings(config)
    family = family or family_of(settings)
    layers = layers_of(settings, family)
    return one_if_alike(within_table_limit(rope_of_layer(x, family, tokens or 0) for x in layers))


def key_width(config: object) -> int | None:
    """Returns a key head's channels, or None if the cache is latent or the config does not say."""
    layer = _without_none(text_settings(config))
    try:
        return None if layer.get("kv_lora_rank") else head_dim(in_usual_names(layer))
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def text_settings(config: object) -> Settings:
    """Returns the text model's settings, from a transformers config or a parsed `config.json`."""
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise KVCodecError(f"expected a transformers config or a dict, not {type(config).__name__}")
    for name in _NESTED_CONFIGS:
        if (inner := settings.get(name)) and isinstance(inner, Mapping):
            settings = {"model_type": settings.get("model_type"), **inner}
    # Some tools write every number with a point.
    return {k: int(v) if type(v) is float and v.is_integer() else v for k, v in settings.items()}


def layers_of(settings: Settings, family: Family) -> Iterator[Settings]:
    """Yields the settings of each layer of the cache, with its RoPE parameters among them."""
    with _reading_a_config():
        count = settings.get("num_hidden_layers") or settings.get("n_layer") or 1
        whole_number("the number of layers", count, 1, MAX_LAYERS)
        indices = family.cache_layers(settings) if family.cache_layers else range(count)
        whole_number("the number of layers", len(indices), 1, MAX_LAYERS)
        overrides = {int(i): own for i, own in (settings.get("per_layer_config") or {}).items()}
        for index in indices:
            yield family.restate(_layer_settings({**settings, **overrides.get(index, {})}, index))


def _layer_settings(settings: Settings, index: int) -> Settings:
    """Merges the RoPE parameters of one layer's type into the model's settings."""
    layer_type = settings["layer_types"][index] if settings.get("layer_types") else None
    if layer_type is None and type(period := settings.get("sliding_window_pattern")) is int:
        layer_type = "sliding_attention" if (index + 1) % period else "full_attention"
    given = settings.get("rope_parameters") or settings.get("rope_scaling") or {}
    given = given.get(layer_type, given)
    whole_number("the number of settings", len(settings) + len(given or ()), 0, _MAX_SETTINGS)
    left_out = settings.get("no_rope_layers") and not settings["no_rope_layers"][index]
    if given is None or left_out or settings.get("alibi"):
        given = {"rope_type": _NO_ROPE}
    elif layer_type == "sliding_attention" and settings.get("rope_local_base_freq"):
        given = {"rope_theta": settings["rope_local_base_freq"]}
    own = {
        "layer_index": index,
        "layer_type": layer_type,
        "rope_type": given.get("rope_type", given.get("type")),
    }
    return _without_none({**settings, **_without_none(given), **own})


def rope_of_layer(layer: Settings, family: Family, tokens: int) -> Rope | None:
    """Returns the RoPE for settings from `layers_of`, in a sequence of `tokens` tokens."""
    with _reading_a_config():
        theta = layer.get("rope_theta") or layer.get("rotary_emb_base")
        if not theta or layer.get("rope_type") == _NO_ROPE or not family.has_rope(layer):
            return None
        width = layer["qk_rope_head_dim"] if is_latent(layer) else head_dim(layer)
        rope = _plain_rope(layer, theta, width, tokens)
        if rope is None:
            return None
        rope = replace(rope, interleaved=family.interleaved, on_values=is_latent(layer))
        if family.backwards:
            rope = _with_table(rope, -rope.pairs(width)[2])
        return on_last_channels(rope, rope.pairs(width)[2], width) if family.trailing else rope


def on_last_channels(rope: Rope, frequencies: Doubles, width: int) -> Rope:
    """Moves an interleaved RoPE to the last of `width` channels, by padding with frequency 0."""
    return _with_table(rope, np.pad(frequencies, (width // 2 - len(frequencies), 0)))


def is_latent(layer: Settings) -> bool:
    """Says whether the layer uses multi-head latent attention (MLA)."""
    return bool(layer.get("kv_lora_rank") and layer.get("qk_rope_head_dim"))


def head_dim(layer: Settings) -> int:
    if "head_dim" in layer:
        return int(layer["head_dim"])
    hidden = layer.get("hidden_size") or layer["n_embd"]
    return int(hidden // (layer.get("num_attention_heads") or layer["n_head"]))


@contextmanager
def _reading_a_config() -> Iterator[None]:
    """Turns whatever a malformed config causes into a `KVCodecError`."""
    try:
        yield
    except KVCodecError as error:
        raise KVCodecError(f"in the config, {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise KVCodecError(
            f"cannot read the config's RoPE settings ({brief(error)}); build a Rope by hand"
        ) from None


def _without_none(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value is not None}


def _with_table(rope: Rope, frequencies: Doubles) -> Rope:
    return replace(rope, theta=None, dim=None, frequencies=frequencies.tolist())


def _plain_rope(layer: Settings, theta: float, width: int, tokens: int) -> Rope | None:
    """Returns the layer's frequencies, on channels that are paired as Llama's are."""
    share = layer.get("partial_rotary_factor", layer.get("rotary_pct", 1))
    dim = (layer.get("rotary_dim") or int(width * (1 if is_latent(layer) else share))) // 2 * 2
    whole_number("the head dimension", max(width, dim), 1, MAX_DIM)
    kind = layer.get("rope_type")
    if kind == "proportional":
        table = _frequencies(theta, width) / layer.get("factor", 1)
        table[dim // 2 :] = 0
        return Rope(frequencies=table.tolist())
    if kind in _SCALED:
        table, scale = _SCALED[kind](layer, theta, dim, tokens)
        # Models hold the table in f32, whose last digits matter at large positions.
        return Rope(frequencies=table.astype(np.float32).tolist(), scale=scale)
    return Rope(theta, dim=dim if dim < width else None) if dim else None


def _frequencies(theta: float, dim: int) -> Doubles:
    return np.float64(theta) ** (-np.arange(0, dim, 2) / dim)


def _trained_length(layer: Settings) -> int:
    return int(layer.get("original_max_position_embeddings") or layer["max_position_embeddings"])


def _scaling_factor(layer: Settings) -> float:
    return float(layer.get("factor") or layer["max_position_embeddings"] / _trained_length(layer))


# Each function below is one `rope_type` of transformers' modeling_rope_utils.py, and its constants
# come from there. It returns the frequencies, and the scale of the rotated channels.


def _linear(layer: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    return _frequencies(theta, dim) / layer["factor"], 1.0


def _dynamic(layer: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    excess = max(tokens / layer["max_position_embeddings"] - 1, 0)
    return _frequencies(theta * (1 + layer["factor"] * excess) ** (dim / (dim - 2)), dim), 1.0


def _ntk_alpha(layer: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    return _frequencies(theta * layer["alpha"] ** (dim / (dim - 2)), dim), 1.0


def _llama3(layer: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    """Slows the pairs that complete few turns within the trained length, but not the others."""
    table = _frequencies(theta, dim)
    turns = table * _trained_length(layer) / math.tau
    between = [layer["low_freq_factor"], layer["high_freq_factor"]]
    return table * np.interp(turns, between, [1 / layer["factor"], 1]), 1.0


def _yarn(layer: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    """Works like llama3, but blends by the pair's index, and has a scale."""
    factor = _scaling_factor(layer)
    turns = np.array([layer.get("beta_fast") or 32, layer.get("beta_slow") or 1])
    low, high = dim / 2 * np.log(_trained_length(layer) / (math.tau * turns)) / math.log(theta)
    if layer.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    between = [max(low, 0), min(high, dim - 1)]
    table = _frequencies(theta, dim) * np.interp(np.arange(dim // 2), between, [1, 1 / factor])
    growth = 0.1 * math.log(max(factor, 1))
    if layer.get("mscale") and layer.get("mscale_all_dim"):
        scale = (1 + layer["mscale"] * growth) / (1 + layer["mscale_all_dim"] * growth)
    else:
        scale = 1 + growth
    return table, layer.get("attention_factor", scale)


def _longrope(layer: Settings, theta: float, dim: int, tokens: int) -> tuple[Doubles, float]:
    trained = _trained_length(layer)
    divisors = np.array(layer["long_factor" if tokens > trained else "short_factor"])
    scale = math.sqrt(1 + math.log(max(_scaling_factor(layer), 1), trained))
    return _frequencies(theta, dim) / divisors, layer.get("attention_factor", scale)


_SCALED = {
    "linear": _linear,
    "dynamic": _dynamic,
    "ntk_alpha": _ntk_alpha,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
