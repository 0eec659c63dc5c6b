"""Copies between a GPU and any host memory, at close to the bus's speed.

A GPU reaches only pinned memory. The driver moves other, *pageable*, memory through a pinned buffer
of its own, but with one thread, which is several times slower than the bus. Here several threads do
that side by side, each with its own buffer (native/transfers.h).
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from kvcodec.runtime import cuda
from kvcodec.runtime.native import ffi, lib

PART_BYTES = 2 << 20  # what a thread copies at a time
_MIN_PARTS = 4  # With fewer, starting threads takes longer than they save.
_MAX_THREADS = 8


class Transfer(NamedTuple):
    target: int  # an address, like `source`
    source: int
    size: int


def copy(
    device: str, transfers: Sequence[Transfer], stream: int, threads: int, *, to_gpu: bool
) -> None:
    """Queues copies on a stream. Pageable memory has been read or written when it returns."""
    may_stage = threads > 1 and sum(each.size for each in transfers) >= _MIN_PARTS * PART_BYTES
    parts: list[Transfer] = []
    with cuda.Current(device):
        for each in transfers:
            if may_stage and cuda.is_pageable(device, each.source if to_gpu else each.target):
                parts += _parts_of(each)
            else:
                cuda.copy(device, *each, stream)
    if not parts:
        return
    torch, threads = sys.modules["torch"], min(threads, _MAX_THREADS)
    buffers = torch.empty(threads, PART_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)
    fields = {
        **cuda.driver_fields(device, ("push_context", "pop_context", "copy", "synchronize")),
        "stream": ffi.cast("void*", stream),
        "buffers": ffi.cast("void*", buffers.data_ptr()),
        "buffer_bytes": PART_BYTES,
        "threads": threads,
        "to_gpu": to_gpu,
    }
    status = lib.copy_staged(ffi.new("Staging*", fields), ffi.new("Transfer[]", parts), len(parts))
    cuda.require_success("cuMemcpyAsync", status)


def _parts_of(transfer: Transfer) -> list[Transfer]:
    target, source, size = transfer
    starts = range(0, size, PART_BYTES)
    return [Transfer(target + at, source + at, min(size - at, PART_BYTES)) for at in starts]
