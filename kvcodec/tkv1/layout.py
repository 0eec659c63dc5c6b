"""Decides which models of a lane are hot (gpu/tkv1/contexts.h), and where a GPU keeps them."""

from typing import NamedTuple

import numpy as np

from kvcodec.runtime import cuda
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.cuda import WARP_THREADS
from kvcodec.runtime.native import lib, pointer, struct_dtype
from kvcodec.tkv1.prior import CLASSES, LEVELS, spread_of_class
from kvcodec.tkv1.settings import Channels, Settings

CHAN, HOT, _SEAT = struct_dtype("Tkv1Chan"), struct_dtype("Tkv1Hot"), struct_dtype("Tkv1Seat")
SPARE_HOT = np.zeros(lib.TKV1_SPARE_HOT, HOT)  # The coders load ahead, so their table ends with this.

# A class's "depth" is how many levels of its models are hot. Residuals of up to this many times
# its spread, plus 2, need no others. More would save loads from global memory, but fewer lanes
# would fit in shared memory at once.
HOT_SPREADS = 3.0
_HOT_REACH = [HOT_SPREADS * spread_of_class(cls) + 2 for cls in range(CLASSES)]
_HOT_DEPTHS = np.minimum(np.ceil(np.log2(_HOT_REACH)), LEVELS - 1).astype(np.uint8)
# A lane has at most this many hot words, so that a warp's fit the 99 KB that the smallest supported
# GPUs give a thread block.
MAX_HOT_WORDS = 768
BLOCKS_PER_PROCESSOR, WARPS_PER_BLOCK = 2, 8  # as in the kernels' launch bounds
_RESERVED_BYTES = 1024  # of shared memory, which the driver takes from each thread block


class Groups(NamedTuple):
    """The channels of a stream in the GPU layout, by head and group.

    A group is a run of channels from the first half of a head, and then their RoPE partners. Its
    channels share their models by class. For example, classes 9, 4, 9, 7 have the dense classes
    0, 1, 0, 2.
    """

    chans: Records
    hot: Records
    classes: Integers  # how many each group has
    hot_words: Integers  # what a lane of each group needs, for its models and its channels' state

    @staticmethod
    def of(settings: Settings, channels: Channels, state_words: int) -> "Groups":
        """The coder keeps `state_words` for each channel beside the models."""
        count, state = settings.heads * settings.hd, state_words * settings.width
        chans, hot = np.empty(count, CHAN), np.empty(count, HOT)
        classes, words = np.empty((2, settings.substreams_per_block), np.int64)
        given = (settings.for_c(channels), pointer(_HOT_DEPTHS), MAX_HOT_WORDS - state)
        lib.tkv1_lay_out(*given, *map(pointer, (chans, hot, classes, words)))
        return Groups(chans, hot, classes, words + state)


def joined(parts: list[Records]) -> Records:
    """Joins them as bytes, because NumPy would copy records field by field."""
    return np.concatenate([part.view(np.uint8) for part in parts]).view(parts[0].dtype)


def shared_per_block(gpu: cuda.Gpu) -> int:
    return gpu.shared_per_processor // BLOCKS_PER_PROCESSOR - _RESERVED_BYTES


def seated(
    warps: Records, hot_words: Integers, processors: int, shared_bytes: int
) -> tuple[Records, cuda.Grid]:
    """Deals warps out to thread blocks of about `shared_bytes`, and sets their field `shared`.

    `hot_words` is the most that a lane of each warp needs. The result is [thread blocks, warps of
    each], with zeros where there is no warp.
    """
    order = np.argsort(-hot_words, kind="stable")
    needs, seats = WARP_THREADS * hot_words[order], np.empty(len(order), _SEAT)
    room = max(shared_bytes // 4, int(needs.max(initial=0)))
    max_warps = min(ceil_div(len(needs), processors), WARPS_PER_BLOCK)  # a small batch spreads out
    lib.tkv1_seat_warps(pointer(needs), len(needs), room, max_warps, pointer(seats))
    blocks, members = int(seats["block"].max(initial=-1)), int(seats["member"].max(initial=0))
    table, at = np.zeros((blocks + 1, members + 1), warps.dtype), (seats["block"], seats["member"])
    table[at] = warps[order]
    table["shared"][at] = seats["shared"]
    shared = 4 * int((seats["shared"] + needs).max(initial=0))
    return table, cuda.Grid(len(table), WARP_THREADS * table.shape[1], shared)


def in_runs(pairs: Records, width: int) -> bool:
    """Tells whether each lane's pairs make aligned runs of 8 channels, for 16-byte accesses."""
    if width % 16:
        return False
    runs = np.concatenate([pairs["first"], pairs["second"]]).reshape(-1, 8)
    return bool((runs == runs[:, :1] // 8 * 8 + np.arange(8)).all())
