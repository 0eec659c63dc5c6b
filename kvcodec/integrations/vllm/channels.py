"""Where vLLM's code for a model orders or turns a key's channels unlike transformers' code.

This is so for vLLM 0.32 and 0.35. A model that vLLM runs through its Transformers backend has the
keys that transformers gives it.
"""

from dataclasses import replace

from kvcodec.errors import whole_number
from kvcodec.rope import Rope
from kvcodec.rope.config import is_latent, on_last_channels
from kvcodec.rope.families import (
    Family,
    Settings,
    family_name,
    family_of,
    if_it_slides,
    with_its_own_theta,
)
from kvcodec.rope.layers import MAX_LAYERS


def _flint_has_rope(layer: Settings) -> bool:
    if "no_rope_layer_indices" in layer:
        return layer["layer_index"] not in layer["no_rope_layer_indices"]
    return if_it_slides(layer)


def _every_layer_in_each_loop(settings: Settings) -> list[int]:
    loops = whole_number("n_recurrent_loops", settings["n_recurrent_loops"], 1, MAX_LAYERS)
    return list(range(settings["num_hidden_layers"])) * loops


_FAMILIES = {
    # As it loads these two, vLLM reorders the keys' weights, also in layers without RoPE.
    "llama4": Family(interleaved=False),
    "muse_spark": Family(interleaved=True, restate=with_its_own_theta),
    "dory": Family(cache_layers=_every_layer_in_each_loop),
    "flint": Family(has_rope=_flint_has_rope),
    "minicpm3": Family(),  # the one family with a latent that vLLM turns in halves
    "phimoe": Family(),  # with the long factors, if the engine's length calls for them
}


def family_in_vllm(settings: Settings) -> Family:
    """What vLLM's own code for this model does."""
    if family_name(settings) in _FAMILIES:
        return _FAMILIES[family_name(settings)]
    family = family_of(settings)
    return family._replace(interleaved=True) if is_latent(settings) else family


def expanded_rope(rope: Rope | None, layer: Settings) -> Rope | None:
    """The RoPE of an MLA layer that keeps whole keys, in which the turned channels come last.

    A `Rope` cannot describe halves that lie there, so those get none.
    """
    if rope is None or not rope.interleaved:
        return None
    turned, still = layer["qk_rope_head_dim"], layer.get("qk_nope_head_dim", 0)
    return on_last_channels(replace(rope, on_values=False), rope.pairs(turned)[2], still + turned)
