"""What a worker makes of the pages that vLLM registers: views, a namespace, a fitting profile."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.integrations.vllm.channels import expanded_rope, family_in_vllm
from kvcodec.integrations.vllm.identity import family_in_keys, namespace_of
from kvcodec.integrations.vllm.pages import paged_cache
from kvcodec.integrations.vllm.settings import Settings
from kvcodec.profile import Profile
from kvcodec.profile.pairing import with_pairing
from kvcodec.rope import families as rope_families
from kvcodec.rope.config import Ropes, is_latent, rope_of_model, text_settings
from kvcodec.rope.families import Family, family_of


class Registration(NamedTuple):
    pages: KVCache
    namespace: str
    adapt: Callable[[Profile], Profile]  # see `Worker`


def register(
    config: Any, version: str, kv_caches: Mapping[str, torch.Tensor], settings: Settings
) -> Registration:
    """`config` is vLLM's `VllmConfig`, and `version` is vLLM's."""
    model = config.model_config
    described = text_settings(model.hf_text_config)
    family = (family_of if model.using_transformers_backend() else family_in_vllm)(described)
    attention = config.compilation_config.static_forward_context
    views = partial(paged_cache, kv_caches, settings.specs, attention)

    rope = _rope_hint(described, model.max_model_len, family)
    if is_latent(described) and not model.use_mla:
        expand = partial(expanded_rope, layer=described)
        rope = list(map(expand, rope)) if isinstance(rope, list) else expand(rope)
    keyed = views(_rope_hint(described, model.max_model_len, family_in_keys(described)))
    return Registration(
        views(rope, interleave_latents=False),
        namespace_of(config, version, keyed, settings.weights),
        partial(_adapted, described, family),
    )


def _rope_hint(described: rope_families.Settings, tokens: int, family: Family) -> Ropes:
    try:
        return rope_of_model(described, tokens, family)
    except KVCodecError:  # the lack of a hint only costs bits
        return None


def _adapted(described: rope_families.Settings, family: Family, profile: Profile) -> Profile:
    """The profile in the engine's order of channels."""
    if family.interleaved == family_of(described).interleaved:
        return profile
    if is_latent(described):
        arrays = [array for array in profile.layout.arrays if array.rope]
    else:
        arrays = [array for array in profile.layout.arrays if array.kind == "keys"]
    return with_pairing(profile, arrays, interleaved=family.interleaved)
