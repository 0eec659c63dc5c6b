"""Adapts RoPE and profiles to the models whose keys vLLM orders differently from transformers.

RoPE rotates channels in pairs, which are either neighbours (interleaved) or lie in a head's two
halves. What follows holds for vLLM 0.32 and 0.35. A model that vLLM runs through its
Transformers backend has the keys that transformers gives it.
"""

from dataclasses import replace

from kvcodec.errors import KVCodecError, whole_number
from kvcodec.profile import Profile
from kvcodec.profile.pairing import with_pairing
from kvcodec.rope import Rope, families
from kvcodec.rope.config import Ropes, is_latent, on_last_channels, rope_of_model
from kvcodec.rope.families import Family, Settings, family_name, family_of
from kvcodec.rope.layers import MAX_LAYERS


def _flint_has_rope(layer: Settings) -> bool:
    if "no_rope_layer_indices" in layer:
        return layer["layer_index"] not in layer["no_rope_layer_indices"]
    return families.if_it_slides(layer)


def _every_layer_in_each_loop(settings: Settings) -> list[int]:
    loops = whole_number("n_recurrent_loops", settings["n_recurrent_loops"], 1, MAX_LAYERS)
    return list(range(settings["num_hidden_layers"])) * loops


_FAMILIES = {
    # As it loads these two, vLLM reorders the keys' weights, also in layers without RoPE.
    "llama4": Family(interleaved=False),
    "muse_spark": Family(interleaved=True, restate=families.with_its_own_theta),
    "dory": Family(cache_layers=_every_layer_in_each_loop),
    "flint": Family(has_rope=_flint_has_rope),
    "minicpm3": Family(),  # the one family with a latent that vLLM pairs in halves
    "phimoe": Family(),  # vLLM uses the long factors if the engine's length calls for them
}


def family_in_vllm(settings: Settings) -> Family:
    """Returns how vLLM's own code for this model applies RoPE."""
    if family_name(settings) in _FAMILIES:
        return _FAMILIES[family_name(settings)]
    family = family_of(settings)
    return family._replace(interleaved=True) if is_latent(settings) else family


def rope_hint(settings: Settings, tokens: int, family: Family) -> Ropes:
    """Returns the model's RoPE, or None if its config cannot be read, which only costs bits."""
    try:
        return rope_of_model(settings, tokens, family)
    except KVCodecError:
        return None


def reordered(settings: Settings, family: Family, profile: Profile) -> Profile:
    """Reorders a profile's channels if the engine's `family` pairs them unlike transformers."""
    if family.interleaved == family_of(settings).interleaved:
        return profile
    pairings = {array.rope.interleaved for array in profile.layout.arrays if array.rope}
    if pairings == {family.interleaved}:  # It is a store's copy, which was reordered before.
        return profile
    if is_latent(settings):
        arrays = [array for array in profile.layout.arrays if array.rope]
    else:
        arrays = [array for array in profile.layout.arrays if array.kind == "keys"]
    return with_pairing(profile, arrays, interleaved=family.interleaved)


def expanded_rope(rope: Rope | None, layer: Settings) -> Rope | None:
    """Returns the RoPE of an MLA layer that keeps whole keys, whose rotated channels come last.

    A `Rope` can describe such channels only if they are interleaved. Otherwise the result is None.
    """
    if rope is None or not rope.interleaved:
        return None
    rotated, unrotated = layer["qk_rope_head_dim"], layer.get("qk_nope_head_dim", 0)
    *_, frequencies = rope.pairs(rotated)
    return on_last_channels(replace(rope, on_values=False), frequencies, unrotated + rotated)
