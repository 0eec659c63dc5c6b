"""Keeps vLLM from reusing the blocks that saves still read.

A hold is a reference on each block, like the one that a request has. It therefore outlasts whatever
makes the request let go: its end, an abort, a preemption, or a sliding window that moves on.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock

# A save that has lasted longer may be stuck, so vLLM should preempt rather than wait for it.
_USUAL_SECONDS = 1.0


@dataclass
class _Hold:
    blocks: Sequence["KVCacheBlock"]
    readers: int  # the workers that have not yet released it
    since: float  # by the monotonic clock


class Holds:
    """The holds on the blocks of vLLM's `pool`. It is true while there are any."""

    def __init__(self, pool: "BlockPool", workers: int) -> None:
        self._pool, self._workers = pool, workers
        self._holds: dict[int, _Hold] = {}
        self._numbers = itertools.count()
        self._counts: Counter[int] = Counter()  # of the holds on each block, by its id
        self._reserved: dict[str, Sequence[KVCacheBlock]] = {}  # by the id of their request

    @property
    def room(self) -> int:
        """How many more blocks may be held.

        Half of the pool is always left to requests, so that a store that falls behind loses saves.
        """
        return int(self._pool.num_gpu_blocks) // 2 - len(self._counts)

    def will_soon_free_blocks(self) -> bool:
        """Tells whether some block has no owner but saves, and those are not overdue."""
        oldest = next(iter(self._holds.values()), None)
        if oldest is None or time.monotonic() - oldest.since > _USUAL_SECONDS:
            return False
        blocks = (block for hold in self._holds.values() for block in hold.blocks)
        return any(block.ref_cnt == self._counts[block.block_id] for block in blocks)

    def __bool__(self) -> bool:
        return bool(self._holds)

    def block(self, block_id: int) -> "KVCacheBlock":
        return self._pool.blocks[block_id]

    def add(self, blocks: Sequence["KVCacheBlock"]) -> int:
        """Holds the blocks until every worker has released the number that is returned."""
        number = next(self._numbers)
        self._pool.touch(blocks)
        self._holds[number] = _Hold(blocks, self._workers, time.monotonic())
        self._counts.update(block.block_id for block in blocks)
        return number

    def reserve(self, request_id: str, blocks: Sequence["KVCacheBlock"]) -> None:
        """Keeps blocks that a request may save when it ends, in place of its earlier ones."""
        self._pool.touch(blocks)
        if earlier := self._reserved.pop(request_id, None):
            self._pool.free_blocks(earlier[::-1])
        if blocks:
            self._reserved[request_id] = blocks

    def release(self, numbers: Iterable[int]) -> None:
        """Counts one worker for each of the numbers."""
        free: list[KVCacheBlock] = []
        for number in numbers:
            hold = self._holds[number]
            hold.readers -= 1
            if not hold.readers:
                free += self._holds.pop(number).blocks
        if free:
            self._pool.free_blocks(free[::-1])  # vLLM then evicts a prompt's end before its start
            self._counts -= Counter(block.block_id for block in free)

    def reset_despite(self, reset_prefix_cache: Callable[[], bool]) -> bool:
        """Runs the pool's reset, which refuses if any block is in use, as if nothing were held.

        The reset only forgets what the blocks contain. All are held again before any is reused.
        """
        blocks = [block for hold in self._holds.values() for block in hold.blocks]
        blocks += itertools.chain.from_iterable(self._reserved.values())
        self._pool.free_blocks(blocks)
        try:
            return reset_prefix_cache()
        finally:
            self._pool.touch(blocks)
