"""Turns the pages that vLLM registers with a worker into what the worker's store needs."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvcodec.errors import KVCodecError
from kvcodec.integrations.vllm.channels import expanded_rope, family_in_vllm, reordered, rope_hint
from kvcodec.integrations.vllm.identity import (
    checkpoint_of,
    family_in_namespace,
    name_of,
    namespace_of,
)
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.shard import Shard, require_described
from kvcodec.profile import Profile
from kvcodec.profile.weights import unchecked
from kvcodec.rope.config import is_latent, text_settings
from kvcodec.rope.families import family_of

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger("kvcodec.vllm")


class Registration:
    """Describes `kv_caches`, the pages of the worker with this tensor-parallel `rank`.

    Attributes:
        pages: views of them, with the RoPE that the engine's code for the model applies.
        namespace: the namespace of the worker's store.
        model_name: the name under which vLLM serves the model, for the entries' labels.
        options: how the worker compresses, with any profile in the engine's order of channels.
    """

    def __init__(
        self,
        config: "VllmConfig",
        vllm_version: str,
        kv_caches: Mapping[str, Tensor],
        settings: ConnectorSettings,
        rank: int = 0,
    ) -> None:
        model = config.model_config
        self.model_name = name_of(model)
        text = text_settings(model.hf_text_config)
        family = family_of(text) if model.using_transformers_backend() else family_in_vllm(text)
        attention = config.compilation_config.static_forward_context
        if torch.version.hip or any(
            x.device.type not in ("cpu", "cuda") for x in kv_caches.values()
        ):
            raise KVCodecError("vLLM's pages are neither on an NVIDIA GPU nor on the CPU")
        require_described(kv_caches, settings.described)
        views = partial(Shard, kv_caches, settings.groups, attention)

        rope = rope_hint(text, model.max_model_len, family)
        if is_latent(text) and not model.use_mla:  # vLLM then keeps whole keys, and no latents
            expand = partial(expanded_rope, layer=text)
            rope = list(map(expand, rope)) if isinstance(rope, list) else expand(rope)
        self.pages = views(rope, interleave_latents=False)
        # The namespace hashes a second view, whose RoPE is read in a way that must never change.
        hashed = views(rope_hint(text, model.max_model_len, family_in_namespace(text)))
        self.namespace = namespace_of(
            config, vllm_version, hashed.cache, settings.weights, hashed.exact_facts
        )
        if any(settings.chunk_tokens % size for size in self.pages.row_block_sizes):
            sizes = sorted(self.pages.row_block_sizes)
            raise KVCodecError(f"chunk_tokens must be a multiple of the block sizes, {sizes}")
        options = settings.coding_options(rank, partial(reordered, text, family))
        self.options = self.pages.fitting(options)
        if isinstance(self.options.profile, Profile):
            _check_shard(self.options.profile, rank, settings.workers)
            _check_weights(self.options.profile, config, any_weights=settings.any_weights)


def _check_shard(profile: Profile, rank: int, ranks: int) -> None:
    """Another rank's profile has the right shapes, so nothing else would notice it."""
    own_rank, own_ranks = profile.info().shard or (rank, ranks)
    if own_ranks == ranks and own_rank != rank:
        raise KVCodecError(
            f"rank {rank} was given the profile of rank {own_rank}; write {{rank}} in its path"
        )


def _check_weights(profile: Profile, config: "VllmConfig", *, any_weights: bool) -> None:
    """Refuses another model's profile.

    It reads the model's files, since vLLM has by now fused, sharded, reordered and perhaps
    quantised the weights that are in memory.
    """
    try:
        checkpoint = checkpoint_of(config.model_config, config.load_config)
    except (KVCodecError, OSError) as error:
        warning: str | None = unchecked(profile.model, str(error))
    else:
        warning = profile.check_weights(checkpoint, any_weights=any_weights)
    if warning:
        logger.warning("%s", warning)
