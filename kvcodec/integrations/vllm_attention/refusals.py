"""What the backend cannot serve, beyond the features that vLLM itself asks a backend about.

A page's bytes are not laid out token by token, although vLLM sees a tensor with an axis of 64.
So whatever reads or writes a cache without the backend must be kept away from it.
"""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from kvcodec.attention import PagedCache
from kvcodec.errors import KVCodecError

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_OWN_CONNECTOR = "KVCodecConnector"
# vLLM makes variants of attention by subclassing a backend's builder. These only cut up a batch.
_BUILDER_WRAPPERS = {"ChunkedLocalAttentionBuilder", "FastPrefillAttentionBuilder"}


def refuse(reasons: Iterable[str]) -> None:
    """Raises an error that gives all the reasons, if there are any."""
    if text := "; ".join(reasons):
        raise KVCodecError(f"--kv-cache-dtype kvcodec cannot serve this engine: {text}")


def _connectors(name: str | None, extra_config: Mapping[str, object]) -> list[str]:
    """Returns a connector's name, or the names of those within a MultiConnector."""
    children = extra_config.get("connectors")
    if name != "MultiConnector" or not isinstance(children, list):
        return [name] if name else []
    return [
        found
        for child in children
        for found in _connectors(
            child.get("kv_connector"), child.get("kv_connector_extra_config", {})
        )
    ]


def engine_reasons(config: "VllmConfig") -> list[str]:
    """Returns the reasons against an engine's settings."""
    reasons = []
    cache, model, page = config.cache_config, config.model_config, PagedCache.PAGE_TOKENS
    if cache.user_specified_block_size and cache.block_size % page:
        reasons.append(f"--block-size must be a multiple of {page}, not {cache.block_size}")
    if cache.prefix_match_unit and cache.prefix_match_unit % page:
        reasons.append(
            f"--prefix-match-unit must be a multiple of {page}, not {cache.prefix_match_unit}"
        )
    # vLLM's own backends would take the engine's cache dtype for that of their layers, and for fp8.
    if cache.kv_cache_dtype_skip_layers:
        reasons.append("--kv-cache-dtype-skip-layers is not supported")
    if model.is_mm_prefix_lm:
        reasons.append(
            "the model's image tokens attend in both directions "
            "(--language-model-only serves its text)"
        )
    if model.is_diffusion:
        reasons.append("a diffusion model's attention is not causal")
    if transfer := config.kv_transfer_config:
        reasons += [
            f"{name} may cut pages up by token (only {_OWN_CONNECTOR} knows their layout)"
            for name in _connectors(transfer.kv_connector, transfer.kv_connector_extra_config)
            if name != _OWN_CONNECTOR
        ]
    speculation = config.speculative_config
    if speculation and speculation.speculator_config.projects_context_kv:
        reasons.append(f"the {speculation.method} drafter writes to the cache by itself")
    return reasons


def layer_reasons(alibi_slopes: object, options: Mapping[str, object]) -> list[str]:
    """Returns the reasons against a layer. `options` are the arguments that we do not know."""
    reasons = ["ALiBi is not supported"] if alibi_slopes is not None else []
    return reasons + [
        f"the attention option {name} is not supported"
        for name, value in options.items()
        if value is not None
    ]


def wrapper_reasons(builder: type, own: type) -> list[str]:
    """Returns the reasons against the subclasses that vLLM has put around our builder."""
    return [
        f"this kind of attention is not supported ({wrapper.__name__})"
        for wrapper in builder.__mro__[: builder.__mro__.index(own)]
        if wrapper.__name__ not in _BUILDER_WRAPPERS
    ]
