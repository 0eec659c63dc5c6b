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
# While it races the GPU, the host looks up after each thread has taken about so many bytes.
_TURN_BYTES, _MAX_RACING_THREADS = 4 << 20, 8


class _GpuChecksums:
    """Launches the kernel for some pieces at a time. Leaving its `with` block waits for them.

    Attributes:
        found: gets each piece's checksum.
    """

    def __init__(self, gpu: DeviceWork, addresses: Integers, sizes: Integers) -> None:
        import torch

        self._gpu, self._stream = gpu, gpu.enter_stream()
        self._kernel = cuda.kernel(gpu.device, "common/checksums.cu", "checksums")
        # The kernel takes each piece's address and size, and puts its checksum over the size. It
        # reaches pinned memory directly, where a copy would queue up behind the pieces themselves.
        self._spans = pinned(2 * len(sizes), torch.int64).numpy().reshape(-1, 2)
        self._spans[:, 0], self._spans[:, 1] = addresses, sizes
        self.found: Records = self._spans.view(np.uint64)[:, 1]

    def __enter__(self) -> "_GpuChecksums":
        return self

    def __exit__(self, *_: object) -> None:
        self._gpu.stream.synchronize()

    def start(self, first: int, end: int) -> None:
        spans = np.array([self._spans[first:].ctypes.data], np.uint64)
        self._kernel.launch(cuda.Grid(end - first, CHECKSUM_THREADS), self._stream, spans)


def checksums_on_gpu(gpu: DeviceWork, address: int, offsets: Integers) -> Records:
    """Returns the checksums of the pieces between these offsets, once the work so far is done."""
    with _GpuChecksums(gpu, address + offsets[:-1], np.diff(offsets)) as checksums:
        checksums.start(0, len(offsets) - 1)
    return checksums.found.copy()


def checksums_on_host(addresses: Integers, sizes: Integers, threads: int) -> Records:
    found = np.empty(len(sizes), np.uint64)
    lib.checksum_pieces(pointer(addresses), pointer(sizes), len(sizes), threads, pointer(found))
    return found


def checksums_in_transit(
    gpu: DeviceWork,
    offsets: Integers,
    *,
    on_host: Integers,
    on_gpu: Integers,
    arrived: Callable[[], int],
    threads: int,
) -> Records:
    """Returns the checksums of pieces in host memory, of which the first are being uploaded.

    No row may be written before the last checksum is known. So the GPU takes pieces from the front
    as they arrive, and the host from the back, until they meet. Decoding can then start while the
    bus is still busy with the pieces that the host took.

    Args:
        offsets: where each piece would start if they lay back to back, and lastly their size.
        on_host: the address of each piece.
        on_gpu: the address that each of the first pieces is being copied to.
        arrived: tells how many of those are there.
    """
    sizes, front, back = np.diff(offsets), 0, len(on_gpu)
    found, racing = np.empty(len(sizes), np.uint64), min(threads, _MAX_RACING_THREADS)
    # The GPU has no room for these yet.
    found[back:] = checksums_on_host(on_host[back:], sizes[back:], min(threads, _MAX_THREADS))
    with _GpuChecksums(gpu, on_gpu, sizes[:back]) as checksums:
        while front < back:
            if front < (end := min(arrived(), back)):
                checksums.start(front, end)
                front = end
            after_first = int(offsets.searchsorted(offsets[back] - racing * _TURN_BYTES, "right"))
            turn = slice(max(after_first - 1, front), back)
            found[turn], back = checksums_on_host(on_host[turn], sizes[turn], racing), turn.start
    found[:front] = checksums.found[:front]
    return found
