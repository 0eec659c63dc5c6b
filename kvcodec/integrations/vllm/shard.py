"""Presents all the pages of one worker as a `KVCache`, and a request's blocks as its slots."""

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.coding.options import CodingOptions
from kvcodec.errors import KVCodecError
from kvcodec.integrations.vllm import pages as layouts
from kvcodec.integrations.vllm.groups import Group
from kvcodec.integrations.vllm.pages import NULL_BLOCK, Layer, UnknownPagesError, slots_of
from kvcodec.rope import Rope
from kvcodec.rope.config import Ropes
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, SlotMap
from kvcodec.runtime.picked import PickedRows
from kvcodec.tkv2.cuda_stored import Incompressible

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.kv_cache_interface import KVCacheSpec

Blocks = Sequence[Sequence[int]]  # some blocks' ids for each group


class _Exact(NamedTuple):
    group: int  # its index among the groups
    pool: Tensor  # `[..., blocks, width]`


class Shard:
    """Views of a worker's pages. `pages` and `modules` are keyed by the layers' names.

    vLLM's own MLA models pair neighbouring channels, so a latent's `rope` is made to do the same,
    unless `interleave_latents` is false.

    Attributes:
        cache: the attention layers whose pages kvcodec understands, as pools of pages.
        has_attention: whether there are any. If not, `cache` has one layer that holds nothing.
        is_quantised: whether some of those have kvcodec's own pages, which must not lose a bit.
        exact_layers: the names of those and of the layers that are not in `cache`, by the reason
            why they are stored as they are.
        exact_facts: all that decides the bytes of those layers' pages, beside the model.
    """

    def __init__(
        self,
        pages: Mapping[str, Tensor],
        groups: Sequence[Group],
        modules: Mapping[str, "Attention"],
        rope: Ropes,
        *,
        interleave_latents: bool = True,
    ) -> None:
        self._groups = groups
        self._rows: dict[str, _Exact] = {}
        self._states: dict[str, _Exact] = {}
        self.exact_layers: dict[str, list[str]] = defaultdict(list)
        self.exact_facts: list[object] = []
        self.is_quantised = False
        layers: list[tuple[int | None, Layer]] = []
        for name, index in _distinct_layers(pages, groups).items():
            group, given = groups[index], (pages[name], groups[index].specs[name], modules[name])
            if format := layouts.quantised_format(modules[name]):
                self.exact_facts.append([name, *format])
            if format and group.is_quantised:
                self.is_quantised = True
                self.exact_layers["they are quantised already"].append(name)
                layers.append((index, layouts.quantised_layer(name, pages[name])))
                continue
            if group.is_state:
                reason = "they hold states" if group.is_recurrent else "they are a packed window"
                self._add_exact(name, index, reason, *given)
                continue
            try:
                layer = layouts.attention_layer(*given, _rope_of(name, rope), interleave_latents)
                layers.append((index, layer))
            except UnknownPagesError as error:
                self._add_exact(name, index, str(error), *given)
                self.exact_facts.append(error.fingerprint)
        self.has_attention = bool(layers)
        if not layers or (self._rows and all(groups[index or 0].window for index, _ in layers)):
            # A store's entries have their positions from a layer without a window.
            nothing = torch.zeros(1, 1, 1, 1, device=next(iter(pages.values())).device)
            layers.append((None, Layer(nothing, nothing.clone())))
        self._layer_groups = [index for index, _ in layers]
        keys, values, key_scales, value_scales, ropes = map(
            list, zip(*(x for _, x in layers), strict=True)
        )
        self.cache: KVCache[Tensor] = KVCache(
            keys, values, rope=ropes, key_scale=key_scales, value_scale=value_scales
        )

    @property
    def has_states(self) -> bool:
        return bool(self._states)

    @property
    def row_block_sizes(self) -> set[int]:
        """The sizes of the blocks that are stored as they are, and so cannot be cut."""
        return {self._groups[each.group].block_size for each in self._rows.values()}

    def fitting(self, options: CodingOptions) -> CodingOptions:
        """Returns lossless options if these would spoil the pages, or have nothing to act on."""
        if self.is_quantised:
            return Incompressible(threads=options.threads)
        if not self.has_attention:
            return CodingOptions(lossless=True, threads=options.threads)
        return options

    def _add_exact(
        self,
        name: str,
        index: int,
        reason: str,
        pages: Tensor,
        spec: "KVCacheSpec",
        module: "Attention",
    ) -> None:
        group = self._groups[index]
        try:
            pools = (
                layouts.state_pools(pages, spec)
                if group.is_recurrent
                else [layouts.block_pool(pages, spec)]
            )
        except KVCodecError as error:
            raise KVCodecError(f"kvcodec cannot find the blocks of {name}: {error}") from None
        for number, pool in enumerate(pools):
            (self._states if group.is_state else self._rows)[f"{name}.{number}"] = _Exact(
                index, pool
            )
        self.exact_layers[reason].append(name)
        self.exact_facts.append([name, group.window, *layouts.facts_of(pages, spec, module)])

    def view(
        self, blocks: Blocks, start: int, end: int, held: int = 0
    ) -> tuple[KVCache[Tensor], SlotMap]:
        """Returns positions `[start, end)` of a request as a cache, and its slots.

        Args:
            blocks: for each group, those from the one that has `start` on. For a group of states,
                they are those of the state at `end`, or none if the cache is to have no states.
            held: for a load, the tokens whose blocks other requests may share.
        """
        cache, slots = copy.copy(self.cache), {}
        for index in set(self._layer_groups):
            slots[index] = np.zeros(end - start, np.int64)
            if index is not None:
                size = self._groups[index].block_size
                slots[index] = slots_of(blocks[index], size)[start % size :][: end - start]
        windows = [
            None if index is None else self._groups[index].window for index in self._layer_groups
        ]
        cache.start, cache.window = start, windows if any(windows) else None
        numbers = [_numbers(each) for each in blocks]
        for group, own in zip(self._groups, numbers, strict=True):
            if group.is_state and len(own):
                own[: max(held // group.block_size - group.state_blocks(end).start, 0)] = -1
        cache.exact_rows, cache.states = (
            {
                name: PickedRows(pool, numbers[i])
                for name, (i, pool) in named.items()
                if len(numbers[i])
            }
            for named in (self._rows, self._states)
        )
        if len(slots) == 1:
            return cache, slots.popitem()[1]
        return cache, [slots[index] for index in self._layer_groups]

    def sample(self, tokens: int) -> KVCache[Tensor]:
        """Returns a cache with the shapes of a chunk of so many tokens, and of a whole state."""
        counts = [
            group.blocks_in_state if group.is_state else ceil_div(tokens, group.block_size)
            for group in self._groups
        ]
        return self.view([[NULL_BLOCK] * count for count in counts], 0, tokens)[0]


def require_described(pages: Mapping[str, Tensor], described: Collection[str]) -> None:
    """Refuses pages that are in none of vLLM's groups, unless they are another layer's."""
    addresses = {pages[name].data_ptr() for name in described if name in pages}
    for name, tensor in pages.items():
        if tensor.data_ptr() not in addresses:
            raise KVCodecError(
                f"vLLM has pages for {name} but does not describe them, so a hit would leave them "
                "empty; leave the connector out"
            )


def _distinct_layers(pages: Mapping[str, Tensor], groups: Sequence[Group]) -> dict[str, int]:
    """Maps the layers that have pages of their own, in the model's order, to their groups.

    Groups overlay the same memory, so equal addresses mean the same pages only within a group.
    """
    named = [(name, index) for index, group in enumerate(groups) for name in group.specs]
    firsts: dict[tuple[int, int], str] = {}
    for name, index in sorted(named, key=lambda each: (_indices_in(each[0]), each[0])):
        firsts.setdefault((index, pages[name].data_ptr()), name)
    return {name: index for (index, _), name in firsts.items()}


def _numbers(blocks: Sequence[int]) -> Integers:
    """Returns the blocks' ids, with -1 for those that do not exist."""
    ids = np.array(blocks, np.int64)
    return np.where(ids == NULL_BLOCK, -1, ids)


def _indices_in(name: str) -> list[int]:
    """Returns the numbers in a name such as "model.layers.12.self_attn.attn"."""
    return [int(number) for number in re.findall(r"\d+", name)]


def _rope_of(name: str, rope: Ropes) -> Rope | None:
    if not isinstance(rope, list):
        return rope
    indices = _indices_in(name)  # a draft model's layers come after those that the config lists
    return rope[indices[0]] if indices and indices[0] < len(rope) else None
