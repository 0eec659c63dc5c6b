"""Reads vLLM's groups of layers. Those of a group share a block table, and need the same tokens.

vLLM 0.32 tells a group's kind by the class of its spec, and 0.35 by the class of its manager.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

from kvcodec.errors import KVCodecError
from kvcodec.integrations.vllm_attention.dtypes import CACHE_DTYPES
from kvcodec.runtime.arithmetic import round_up

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

_ALL, _WINDOW, _CHUNKED, _STATE = "all", "window", "chunked", "state"
_KINDS = {
    **dict.fromkeys(("FullAttentionManager", "FullAttentionSpec", "AttentionSpec"), _ALL),
    **dict.fromkeys(("MLAAttentionSpec", "HiddenStateCacheSpec"), _ALL),
    **dict.fromkeys(("SlidingWindowManager", "SlidingWindowSpec", "SlidingWindowMLASpec"), _WINDOW),
    **dict.fromkeys(("ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec"), _CHUNKED),
    **dict.fromkeys(("MambaManager", "MambaSpec"), _STATE),
}
# Unless they are quantised, these specs have one row of keys and values for each token.
_PLAIN_SPECS = (
    *("AttentionSpec", "MLAAttentionSpec"),
    *("FullAttentionSpec", "SlidingWindowSpec", "ChunkedLocalAttentionSpec"),
)
_PLAIN_QUANTISATION = ("NONE", "FP8_PER_TENSOR")


class Group(NamedTuple):
    """One of the groups that a hit must fill.

    Attributes:
        number: its place in vLLM's list, and so among a request's block tables.
        specs: vLLM's description of each layer's cache, by the layer's name.
        window: how many tokens a query needs, with its own, in whole blocks; or None for all.
        is_recurrent: whether a block holds a state, which exists only where vLLM has kept one.
        is_quantised: whether its pages are those of kvcodec's own cache types.
    """

    number: int
    block_size: int
    specs: dict[str, "KVCacheSpec"]
    window: int | None = None
    is_recurrent: bool = False
    is_quantised: bool = False

    @property
    def is_packed(self) -> bool:
        return not self.is_recurrent and any(map(is_packed, self.specs.values()))

    @property
    def is_state(self) -> bool:
        """Whether it is stored only at some lengths.

        A window of packed pages counts as a state too. It cannot be shrunk, and over all tokens it
        would be many times the size of the other layers. kvcodec's own pages are no larger than
        the other layers', so they are stored for every token, and a hit may end at any chunk.
        """
        if self.is_quantised:
            return False
        has_latents = any(type(spec).__name__ == "MLAAttentionSpec" for spec in self.specs.values())
        return self.is_recurrent or (self.window is not None and (self.is_packed or has_latents))

    @property
    def blocks_in_state(self) -> int:
        return max((self.window or 0) // self.block_size, 1)

    def state_blocks(self, length: int) -> slice:
        """Returns the part of a block table that holds its state after so many tokens."""
        end = length // self.block_size
        return slice(max(end - self.blocks_in_state, 0), end)


def is_packed(spec: "KVCacheSpec") -> bool:
    """Tells whether a spec alone shows that its pages are not rows of plain numbers."""
    is_plain = type(spec).__name__ in _PLAIN_SPECS and _quantisation(spec) in _PLAIN_QUANTISATION
    return not is_plain or spec.tokens_per_state != 1


def _quantisation(spec: "KVCacheSpec") -> str:
    return getattr(getattr(spec, "kv_quant_mode", None), "name", "NONE")


def groups_of(cache_config: "KVCacheConfig", cache_dtype: str = "auto") -> list[Group]:
    """Returns the groups that vLLM's own prefix cache restores. It makes the others anew.

    `cache_dtype` is the engine's `--kv-cache-dtype`. A spec says only that a plug-in has made it.
    """
    numbers = cache_config.prefix_cacheable_group_ids
    listed = ((number, cache_config.kv_cache_groups[number]) for number in numbers)
    # A worker lists its encoder's layers too, which have no pages.
    groups = [_group(n, each, cache_dtype) for n, each in listed if not _is_encoders(each)]
    if not groups:
        raise KVCodecError(
            "this model has no cache that a prefix could fill; leave the connector out"
        )
    return groups


def _is_encoders(group: Any) -> bool:
    return type(getattr(group, "kv_cache_spec", None)).__name__ == "EncoderOnlyAttentionSpec"


def _group(number: int, group: Any, cache_dtype: str) -> Group:
    if hasattr(group, "kv_cache_specs"):  # vLLM 0.35
        specs, block_size = dict(group.kv_cache_specs), group.block_size
        name, parameters = group.manager_cls.__name__, group.manager_config.params
    else:
        spec = group.kv_cache_spec
        specs = getattr(spec, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, spec)
        parameters = next(iter(specs.values()), spec)
        name, block_size = type(parameters).__name__, spec.block_size
    if (kind := _KINDS.get(name)) is None:
        raise KVCodecError(
            f"kvcodec does not know which tokens a hit needs in {next(iter(specs), 'some layers')} "
            f"({name}); leave the connector out"
        )
    window = None
    if kind == _WINDOW:
        earlier = parameters.sliding_window - 1 + getattr(parameters, "extra_retained_tokens", 0)
        window = round_up(earlier, block_size) + 1
    elif kind == _CHUNKED:  # A query sees its own chunk, which a window of that size includes.
        window = round_up(parameters.attention_chunk_size - 1, block_size) + 1
    is_custom = any(_quantisation(spec) == "CUSTOM" for spec in specs.values())
    return Group(
        number,
        int(block_size),
        specs,
        window,
        is_recurrent=kind == _STATE,
        is_quantised=is_custom and cache_dtype in CACHE_DTYPES,
    )
