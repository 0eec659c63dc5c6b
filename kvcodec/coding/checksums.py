"""Computes the checksums of pieces that are on a GPU, or on their way there.

A piece's size must be a multiple of 8, and at least 16, which a decoder has checked.
"""

from collections.abc import Callable

import numpy as np

from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.device import CHECKSUM_THREADS, DeviceWork, pinned
from kvcodec.runtime.native import lib, pointer

_MAX_THREADS = 16
# The host looks how far the bus has come after each thread has taken about so many bytes. Each
# such turn starts its threads anew, so shorter ones are slower.
_TURN_BYTES, _MAX_TURN_THREADS = 16 << 20, 8


def checksums_on_gpu(gpu: DeviceWork, addresses: Integers, sizes: Integers) -> Records:
    """Returns the checksums of pieces on the GPU, once the work so far is done."""
    import torch

    stream = gpu.enter_stream()
    kernel = cuda.kernel(gpu.device, "common/checksums.cu", "checksums")
    # The kernel takes each piece's address and size, and puts its checksum over the size. It
    # reaches pinned memory directly, where a copy would queue up behind the pieces themselves.
    spans = pinned(2 * len(sizes), torch.int64).numpy().reshape(-1, 2)
    spans[:, 0], spans[:, 1] = addresses, sizes
    try:
        grid = cuda.Grid(len(sizes), CHECKSUM_THREADS)
        kernel.launch(grid, stream, np.array([spans.ctypes.data], np.uint64))
    finally:
        gpu.stream.synchronize()  # The kernel must not outlast its buffer.
    return spans[:, 1].astype(np.uint64)


def checksums_on_host(addresses: Integers, sizes: Integers, threads: int) -> Records:
    found = np.empty(len(sizes), np.uint64)
    lib.checksum_pieces(pointer(addresses), pointer(sizes), len(sizes), threads, pointer(found))
    return found


def last_checksums(
    addresses: Integers, offsets: Integers, held: int, for_gpu: Callable[[], int], threads: int
) -> Records:
    """Has the host check the last of some pieces that are being uploaded. The rest are the GPU's.

    No row may be written before every checksum is known. With the host's help, that is before the
    upload ends, so decoding overlaps it.

    Args:
        addresses: of all pieces, in host memory.
        offsets: where each would start if they lay back to back, and lastly their size.
        held: how many of the first pieces the GPU has room for.
        for_gpu: tells how many the host is to leave to it, which grows as they arrive.
    """
    sizes, turn_threads = np.diff(offsets), min(threads, _MAX_TURN_THREADS)
    found = [checksums_on_host(addresses[held:], sizes[held:], min(threads, _MAX_THREADS))]
    end = held
    while end > (lowest := for_gpu()):
        after_first = int(offsets.searchsorted(offsets[end] - turn_threads * _TURN_BYTES, "right"))
        turn = slice(max(after_first - 1, lowest), end)
        found.append(checksums_on_host(addresses[turn], sizes[turn], turn_threads))
        end = turn.start
    return np.concatenate(found[::-1])
