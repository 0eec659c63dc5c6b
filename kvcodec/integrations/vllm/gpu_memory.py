"""Finds GPU memory for the connector, which vLLM starts after it has given the rest to its pages.

vLLM 0.35 caps torch's allocator so that 512 MiB stay free for allocations outside torch. All the
room below that cap is meant for the model, which fails if it finds too little. So the connector
raises the cap by its own needs, and takes its memory from those 512 MiB.
"""

import logging

import torch

from kvcodec.coding.options import CodingOptions

logger = logging.getLogger("kvcodec.vllm")

WORKING_BYTES = 256_000_000  # for one save, one load, and the allocator's rounding
_LEFT_OUTSIDE_TORCH = 128 << 20  # for kernels that are loaded late, and for NCCL
REMEDY = "set --gpu-memory-utilization to 0.95 or less, or lower --kv-cache-memory-bytes"


def bytes_per_transfer(options: CodingOptions) -> int:
    """Returns the store's `gpu_bytes`.

    With mixing it is less, since cuBLAS keeps a workspace of 34 MB for saves and one for loads.
    """
    return 64_000_000 if options.mixes else 125_000_000


class GPUAllowance:
    """The connector's share of a GPU. Make it before the connector allocates anything there.

    Args:
        fills_device: whether vLLM has sized its pages to leave the model no more than it needs.
    """

    def __init__(self, device: torch.device, *, fills_device: bool) -> None:
        self._device, self._fills_device = device, fills_device
        self._allocated_before = torch.cuda.memory_allocated(device)
        self._needed: int | None = None
        self._raised_fraction: float | None = None

    def claim(self) -> None:
        """Raises vLLM's cap, or warns. Call it after the warm-up, and after each wake-up."""
        device = self._device
        if self._needed is None:  # what the warm-up has left, such as a profile's matrices, stays
            kept = max(torch.cuda.memory_allocated(device) - self._allocated_before, 0)
            self._needed = WORKING_BYTES + kept
        fraction = torch.cuda.get_per_process_memory_fraction(device)
        if fraction == self._raised_fraction:
            return
        free, total = torch.cuda.mem_get_info(device)
        if fraction >= 1:
            missing = WORKING_BYTES - free
        else:
            above_cap = free + torch.cuda.memory_reserved(device) - int(fraction * total)
            granted = max(min(self._needed, above_cap - _LEFT_OUTSIDE_TORCH), 0)
            torch.cuda.set_per_process_memory_fraction(min(fraction + granted / total, 1.0), device)
            self._raised_fraction = torch.cuda.get_per_process_memory_fraction(device)
            missing = self._needed - granted if self._fills_device else 0
        if missing > 0:
            logger.warning(
                "kvcodec lacks %d MB of GPU memory, so a full batch may run out; %s",
                missing // 1_000_000 + 1,
                REMEDY,
            )
