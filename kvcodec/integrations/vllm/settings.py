"""Reads the connector's settings out of vLLM's config, and refuses engines that it cannot serve."""

import math
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from kvcodec.coding.options import CodingKeywords, CodingOptions
from kvcodec.errors import KVCodecError, brief, whole_number
from kvcodec.integrations.vllm.groups import groups_of
from kvcodec.layout import MAX_TOKENS
from kvcodec.profile import Profile
from kvcodec.runtime.arithmetic import round_up
from kvcodec.store import PrefixStore

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.kv_cache_interface import KVCacheConfig

_DEFAULT_CHUNK_TOKENS = 256  # as for a `PrefixStore`, but rounded up to whole blocks
_MAX_CHUNK_TOKENS = 1 << 16
_LAUNCHER = "external_launcher"
# The connector always codes with the default codec, so it does not take the options that pick one.
_NOT_TAKEN = ("codec", "lane_ch")
_CODING_NAMES = [name for name in CodingKeywords.__annotations__ if name not in _NOT_TAKEN]
_STORE_NAMES = ("url", "max_bytes", "timeout")
_KNOWN_NAMES = (
    *_STORE_NAMES,
    *_CODING_NAMES,
    "chunk_tokens",
    "state_interval",
    "weights",
    "any_weights",
    "explain",
)


class ConnectorSettings:
    """What the connector needs of vLLM's config and of the user's `kv_connector_extra_config`.

    Attributes:
        store_arguments: the URL, budget and timeout that the user gave for the `PrefixStore`.
        weights: the user's name for the weights, which replaces a hash of their files.
        any_weights: whether a profile is used even if it was calibrated on other weights.
        explains: whether a request may ask why it missed.
        groups: the groups of layers that a hit must fill.
        described: the names of all the layers that vLLM has in a group.
        alignment: a hit's length is a multiple of this, which every group's block size divides.
        is_plain: whether vLLM has one group, of all tokens. It can then go on from any block.
        state_interval: the user's number of tokens between states, rounded up to the alignment.
        speculates: whether the engine decodes speculatively.
        workers: how many workers each hold a shard of the cache.
        in_lockstep: whether each worker has a scheduler of its own, as under `external_launcher`.
        steps_when_idle: whether the engine may take steps of its own while it has no request.
        loads, saves: whether the engine's `kv_role` lets it load, and save.
    """

    def __init__(self, config: "VllmConfig", cache_config: "KVCacheConfig") -> None:
        transfer = config.kv_transfer_config
        given = transfer.kv_connector_extra_config
        _check_engine(config)
        _check_names_and_types(given)
        self._coding = {name: given[name] for name in _CODING_NAMES if name in given}
        self.store_arguments = {name: given[name] for name in _STORE_NAMES if name in given}
        self.weights: str | None = given.get("weights")
        self.any_weights: bool = given.get("any_weights", False)
        self.explains: bool = given.get("explain", True)
        self.groups = groups = groups_of(cache_config, config.cache_config.cache_dtype)
        self.described = {
            name for each in cache_config.kv_cache_groups for name in each.layer_names
        }
        self.alignment = math.lcm(*(group.block_size for group in groups))
        self.has_states = any(group.is_state for group in groups)
        self.is_plain = len(cache_config.kv_cache_groups) == 1 and not (
            groups[0].window or self.has_states
        )
        self.speculates = config.speculative_config is not None
        if any(g.is_recurrent for g in groups) and not config.cache_config.enable_prefix_caching:
            raise KVCodecError(
                "vLLM keeps this model's recurrent states only for its own prefix cache; "
                "pass --enable-prefix-caching, or leave the connector out"
            )
        # A chunk may cut a block of plain numbers, but not a packed one.
        by_token = [group for group in groups if not group.is_state] or groups
        packed = (group.block_size for group in by_token if group.is_packed)
        unit = math.lcm(min(group.block_size for group in by_token), *packed)
        tokens = given.get("chunk_tokens", round_up(_DEFAULT_CHUNK_TOKENS, unit))
        self.chunk_tokens = whole_number("chunk_tokens", tokens, 1, _MAX_CHUNK_TOKENS)
        if self.chunk_tokens % unit:
            raise KVCodecError(f"chunk_tokens must be a multiple of the block size, {unit}")
        self.state_interval: int = round_up(given.get("state_interval", 0), self.alignment)
        parallel = config.parallel_config
        self.workers: int = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
        self.steps_when_idle = parallel.distributed_executor_backend != _LAUNCHER
        self.in_lockstep = parallel.distributed_executor_backend == _LAUNCHER and self.workers > 1
        self.loads: bool = transfer.is_kv_consumer
        self.saves: bool = transfer.is_kv_producer

    def longest_hit(self, prompt_tokens: int) -> int:
        """Returns the most of a prompt that may be loaded.

        After a hit on all of it, vLLM computes the last token again. That would update a state
        twice, reach one token before the window that was loaded, or change a quantised page that
        other requests may be reading.
        """
        may_be_whole = self.is_plain and not self.groups[0].is_quantised
        tokens = prompt_tokens if may_be_whole else prompt_tokens - 1
        return tokens - tokens % self.alignment

    def useful_hit(self, prompt_tokens: int) -> int:
        """Returns the most of a prompt that may be both stored and loaded."""
        longest, in_chunks = self.longest_hit(prompt_tokens), prompt_tokens // self.chunk_tokens
        return longest if self.has_states else min(longest, in_chunks * self.chunk_tokens)

    def coding_options(self, rank: int, adapt: Callable[[Profile], Profile]) -> CodingOptions:
        """Returns the options with which a tensor-parallel rank compresses its shard.

        Each rank has a profile of its own heads, so `{rank}` in the profile's path is filled in.
        `adapt` turns that profile, which was made with transformers, into one for vLLM's pages.
        """
        return _coding_options(self._coding, rank, adapt)

    def shard(self, rank: int, ranks: int, stage: int, stages: int) -> str:
        """Names the shard that one tensor-parallel rank of one pipeline stage holds.

        Ranks that hold copies of the same heads, as with an MLA latent, get the same name.
        """
        specs = {name: spec for group in self.groups for name, spec in group.specs.items()}
        distinct = max(
            min(getattr(s, "max_tp_shards", None) or ranks, ranks) for s in specs.values()
        )
        if ranks % distinct:
            distinct = ranks
        layers = f"layers {min(specs)} ({stage}/{stages})"
        return f"heads {rank // (ranks // distinct)}/{distinct}, {layers}"


def check_extra_config(given: Mapping[str, Any]) -> None:
    """Checks all of `kv_connector_extra_config` that does not depend on the model."""
    _check_names_and_types(given)
    if "chunk_tokens" in given:
        whole_number("chunk_tokens", given["chunk_tokens"], 1, _MAX_CHUNK_TOKENS)
    coding = {name: given[name] for name in _CODING_NAMES if name in given}
    options = _coding_options(coding, rank=0, adapt=lambda profile: profile)
    arguments = {name: given[name] for name in _STORE_NAMES if name in given}
    urls = given["url"] if isinstance(given["url"], list | tuple) else [given["url"]]
    arguments["url"] = [_without_directory(url) for url in urls]
    PrefixStore(namespace="check", options=options, **arguments).close()


def check_failure_policy(own: "KVTransferConfig", outermost: "KVTransferConfig") -> None:
    """Checks the policy that vLLM follows, which under a `MultiConnector` is not the child's."""
    if own.is_kv_consumer and outermost.kv_load_failure_policy != "recompute":
        raise KVCodecError(
            'set "kv_load_failure_policy": "recompute" at the top level of --kv-transfer-config; '
            "without it, a chunk that was just evicted would fail a request"
        )


def _without_directory(url: object) -> object:
    """Turns a directory's URL into a memory tier's, which takes the same options.

    The directory may exist only on the workers' machines. A malformed URL is left to be refused.
    """
    if isinstance(url, os.PathLike):
        return "memory://"
    if isinstance(url, str) and url.startswith("file://"):
        path, _, options = url.removeprefix("file://").partition("?")
        if unquote(path).startswith("/"):
            return f"memory://?{options}"
    return url


def _coding_options(
    coding: Mapping[str, Any], rank: int, adapt: Callable[[Profile], Profile]
) -> CodingOptions:
    given = dict(coding)
    if "profile" in given:
        given["profile"] = adapt(Profile.load(given["profile"].replace("{rank}", str(rank))))
    return CodingOptions(**given)


def _check_names_and_types(given: Mapping[str, object]) -> None:
    """Checks the names, and the values that neither `CodingOptions` nor the store will check."""
    if unknown := given.keys() - _KNOWN_NAMES:
        name, known = brief(unknown.pop()), ", ".join(_KNOWN_NAMES)
        raise KVCodecError(f"kv_connector_extra_config has {name}; known are {known}")
    if not given.get("url"):
        raise KVCodecError('kv_connector_extra_config needs a "url", such as "file:///var/kv"')
    if "state_interval" in given:
        whole_number("state_interval", given["state_interval"], 1, MAX_TOKENS)
    for name in ("weights", "profile"):
        if not isinstance(given.get(name, ""), str):
            raise KVCodecError(f'"{name}" must be a string, not {brief(given[name])}')
    for name in ("lossless", "any_weights", "explain"):
        if not isinstance(given.get(name, False), bool):  # the string "false" would count as true
            raise KVCodecError(f'"{name}" must be true or false, not {brief(given[name])}')


def _check_engine(config: "VllmConfig") -> None:
    parallel = config.parallel_config
    if parallel.distributed_executor_backend == _LAUNCHER and parallel.pipeline_parallel_size > 1:
        raise KVCodecError(
            f"kvcodec does not work with pipeline parallelism under {_LAUNCHER}; "
            "set --distributed-executor-backend to mp or ray"
        )
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise KVCodecError("kvcodec does not work with context parallelism; turn one of them off")
    if config.weight_transfer_config is not None:
        raise KVCodecError(
            "kvcodec cannot follow weights that change while vLLM runs; "
            "leave out --weight-transfer-config, or the connector"
        )
    if not config.model_config.is_prefix_caching_supported:
        raise KVCodecError("this model cannot reuse a prefix's cache; leave the connector out")
