"""Reads the connector's options out of vLLM's config, and refuses engines that it cannot serve."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kvcodec.errors import KVCodecError, brief, whole_number

_CHUNK_TOKENS = 256
CODING_OPTIONS = ("error", "bits", "max_error", "kl", "lossless", "profile", "threads")
_STORE_OPTIONS = ("url", "max_bytes", "timeout", *CODING_OPTIONS)
_OPTIONS = (*_STORE_OPTIONS, "chunk_tokens", "weights")
# Caches with one row for each token, at its position. vLLM 0.32 tells the kinds apart by the class
# of the spec, and 0.35 by that of the manager.
_SPECS = (
    *("AttentionSpec", "MLAAttentionSpec"),
    *("FullAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec"),
)
_MANAGERS = ("FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager")


class Settings(NamedTuple):
    store: dict[str, Any]  # arguments of PrefixStore, though a profile is still a path
    weights: str | None
    specs: dict[str, Any]  # by layer
    block_size: int
    chunk_tokens: int
    workers: int
    loads: bool
    saves: bool

    @staticmethod
    def of(config: Any, cache_config: Any) -> "Settings":
        transfer = config.kv_transfer_config
        _check_engine(config)
        given = _checked_options(transfer.kv_connector_extra_config)
        specs = _specs_by_layer(cache_config.kv_cache_groups)
        block_size = next(iter(specs.values())).block_size
        usual = -(-_CHUNK_TOKENS // block_size) * block_size
        chunk_tokens = whole_number("chunk_tokens", given.get("chunk_tokens", usual), 1, 1 << 16)
        if chunk_tokens % block_size:
            raise KVCodecError(f"chunk_tokens must be a multiple of the block size, {block_size}")
        return Settings(
            {name: given[name] for name in _STORE_OPTIONS if name in given},
            given.get("weights"),
            specs,
            block_size,
            chunk_tokens,
            config.parallel_config.world_size,
            transfer.is_kv_consumer,
            transfer.is_kv_producer,
        )

    def for_rank(self, rank: int) -> "Settings":
        """Each tensor-parallel rank has a profile of its own heads."""
        if "profile" not in self.store:
            return self
        own = self.store["profile"].replace("{rank}", str(rank))
        return self._replace(store=self.store | {"profile": own})

    def shard(self, rank: int, ranks: int, stage: int, stages: int) -> str:
        """Names what a tensor-parallel rank of a pipeline stage holds. Replicas share a name."""
        distinct = max(min(spec.max_tp_shards or ranks, ranks) for spec in self.specs.values())
        if ranks % distinct:
            distinct = ranks
        layers = f"layers {min(self.specs)} ({stage}/{stages})"
        return f"heads {rank // (ranks // distinct)}/{distinct}, {layers}"


def _checked_options(given: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in given.keys() - _OPTIONS:
        raise KVCodecError(
            f"kv_connector_extra_config has {brief(name)}; known are {', '.join(_OPTIONS)}"
        )
    if not given.get("url"):
        raise KVCodecError('kv_connector_extra_config needs a "url", such as "file:///var/kv"')
    for name in ("weights", "profile"):
        if not isinstance(given.get(name, ""), str):
            raise KVCodecError(f'"{name}" must be a string, not {brief(given[name])}')
    if not isinstance(given.get("lossless", False), bool):
        raise KVCodecError(f'"lossless" must be true or false, not {brief(given["lossless"])}')
    return given


def _check_engine(config: Any) -> None:
    transfer, parallel = config.kv_transfer_config, config.parallel_config
    if transfer.is_kv_consumer and transfer.kv_load_failure_policy != "recompute":
        raise KVCodecError(
            'set "kv_load_failure_policy": "recompute" in --kv-transfer-config; '
            "without it, a chunk that was just evicted would fail a request"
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


def _specs_by_layer(groups: Any) -> dict[str, Any]:
    if len(groups) != 1:
        raise KVCodecError(
            f"kvcodec needs one group of attention layers, and this model has {len(groups)}"
        )
    [group] = groups
    if hasattr(group, "kv_cache_specs"):
        specs, manager = dict(group.kv_cache_specs), group.manager_cls.__name__
    else:
        spec, manager = group.kv_cache_spec, None
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
    for name, spec in specs.items():
        kind = type(spec).__name__
        if kind not in _SPECS or manager not in (None, *_MANAGERS) or spec.tokens_per_state != 1:
            raise KVCodecError(
                f"kvcodec does not know the cache of {name} ({manager or kind}); "
                "it needs one row of keys and values for each token"
            )
    return specs
