"""Finds the blocks that hold some positions of a request, in every group of layers."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from kvcodec.integrations.vllm.groups import Group
from kvcodec.integrations.vllm.pages import NULL_BLOCK
from kvcodec.runtime.arithmetic import ceil_div

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

# A request's blocks in each of vLLM's groups.
Tables: TypeAlias = Sequence[Sequence["KVCacheBlock"]]


class BlockRange(NamedTuple):
    """Positions `[start, end)` of a request, and their blocks as `Shard.view` takes them."""

    start: int
    end: int
    blocks: Tables

    @staticmethod
    def of(
        groups: Sequence[Group],
        tables: Tables,
        start: int,
        end: int,
        offered: Mapping[int, "KVCacheBlock"] | None,
    ) -> "BlockRange":
        """Returns the range with the states at its end, unless `offered` is None.

        `offered` has a state's block by its group's number. Other states are in the tables.
        """
        blocks: list[Sequence[KVCacheBlock]] = []
        for group in groups:
            table, size = tables[group.number], group.block_size
            if not group.is_state:
                blocks.append(table[start // size : ceil_div(end, size)])
            elif offered is None:
                blocks.append([])
            elif group.number in offered:
                blocks.append([offered[group.number]])
            else:
                blocks.append(table[group.state_blocks(end)])
        return BlockRange(start, end, blocks)

    @property
    def ids(self) -> list[list[int]]:
        return [[block.block_id for block in own] for own in self.blocks]

    @property
    def existing(self) -> list["KVCacheBlock"]:
        """All its blocks but those that have left a window."""
        return [block for own in self.blocks for block in own if block.block_id != NULL_BLOCK]
