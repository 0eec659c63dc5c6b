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

# A class's "depth" is how many levels of its models are hot. Residuals of up to this many times
# its spread, plus 2, need no others. More would save loads from global memory, but fewer lanes
# would fit in shared memory at once.
HOT_SPREADS = 3.7
_HOT_REACH = [HOT_SPREADS * spread_of_class(cls) + 2 for cls in range(CLASSES)]
HOT_DEPTHS = np.minimum(np.ceil(np.log2(_HOT_REACH)), LEVELS - 1).astype(np.uint8)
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
    def for_decoding(settings: Settings, channels: Channels) -> "Groups":
        count = settings.heads * settings.hd
        chans, hot = np.empty(count, CHAN), np.empty(count, HOT)
        groups = Groups(chans, hot, *np.empty((2, settings.substreams_per_block), np.int64))
        given = (settings.for_c(channels), pointer(HOT_DEPTHS), lib.TKV1_DECODER_STATE_WORDS)
        lib.tkv1_lay_out(*given, *map(pointer, groups))
        return groups


class ThreadBlocks(NamedTuple):
    """How a kernel shares a processor out."""

    per_processor: int  # Each gets this share of the shared memory.
    max_warps: int  # as in the kernel's launch bounds


# The decoder's thread blocks come in several waves, and each lasts as long as the busiest of its
# processor's four schedulers. The encoder's come in one, which small ones fill best.
DECODING_BLOCKS, ENCODING_BLOCKS = ThreadBlocks(1, 12), ThreadBlocks(4, 2)


def seated(
    warps: Records, hot_words: Integers, gpu: cuda.Gpu, shape: ThreadBlocks
) -> tuple[Records, cuda.Grid]:
    """Deals warps out to thread blocks, and sets their field `shared`.

    `hot_words` is the most that a lane of each warp needs. The result is [thread blocks, warps of
    each], with zeros where there is no warp.
    """
    order = np.argsort(-hot_words, kind="stable")
    needs, seats = WARP_THREADS * hot_words[order], np.empty(len(order), _SEAT)
    shared_bytes = gpu.shared_per_processor // shape.per_processor - _RESERVED_BYTES
    room = max(shared_bytes // 4, int(needs.max(initial=0)))
    # A small batch spreads out.
    max_warps = min(ceil_div(len(needs), gpu.processors), shape.max_warps)
    lib.tkv1_seat_warps(pointer(needs), len(needs), room, max_warps, pointer(seats))
    blocks, members = int(seats["block"].max(initial=-1)), int(seats["member"].max(initial=0))
    table, at = np.zeros((blocks + 1, members + 1), warps.dtype), (seats["block"], seats["member"])
    opaque = np.dtype((np.void, warps.itemsize))  # NumPy would copy records field by field.
    table.view(opaque)[at] = warps.view(opaque)[order]
    table["shared"][at] = seats["shared"]
    shared = 4 * int((seats["shared"] + needs).max(initial=0))
    return table, cuda.Grid(len(table), WARP_THREADS * table.shape[1], shared)


def in_runs(pairs: Records, width: int) -> bool:
    """Tells whether each lane's pairs make aligned runs of 8 channels, for 16-byte accesses."""
    if width % 16:
        return False
    runs = np.concatenate([pairs["first"], pairs["second"]]).reshape(-1, 8)
    return bool((runs == runs[:, :1] // 8 * 8 + np.arange(8)).all())
