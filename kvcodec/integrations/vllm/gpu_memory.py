"""Finds GPU memory for the connector, which vLLM starts after it has given the rest to its pages.

vLLM 0.35 caps torch's allocator so that 512 MiB stay free for allocations outside torch. All the
room below that cap is meant for the model, which fails if it finds too little. So the connector
raises the cap by its own needs, and takes its memory from those 512 MiB.
"""

import logging

import torch

from kvcodec.coding.options import CodingOptions
from kvcodec.profile import Profile

logger = logging.getLogger("kvcodec.vllm")

_PLAIN_TRANSFER_BYTES = 125_000_000
# Mixing is slow with few chunks at a time. This is the most that fits into those 512 MiB.
_MIXED_TRANSFER_BYTES = 135_000_000
# A large profile does not fit there anyway, and its products need more room to be efficient.
_MIN_PROFILE_TRANSFER_BYTES, _MAX_PROFILE_TRANSFER_BYTES = 64_000_000, 500_000_000
_ROUNDING_BYTES = 6_000_000  # of the allocator
# cuBLAS keeps 34 MB for the stream of the saves, and matrices of many sizes leave larger gaps.
_MIXING_BYTES = 88_000_000
_LEFT_OUTSIDE_TORCH = 128 << 20  # for kernels that are loaded late, and for NCCL
REMEDY = "set --gpu-memory-utilization to 0.95 or less, or lower --kv-cache-memory-bytes"


def bytes_per_transfer(options: CodingOptions) -> int:
    """Returns the store's `gpu_bytes`."""
    if isinstance(profile := options.profile, Profile):
        return min(max(profile.nbytes, _MIN_PROFILE_TRANSFER_BYTES), _MAX_PROFILE_TRANSFER_BYTES)
    return _MIXED_TRANSFER_BYTES if options.mixes else _PLAIN_TRANSFER_BYTES


def working_bytes(options: CodingOptions, exact_bytes: int = 0) -> int:
    """Returns what one save and one load take together, beside what the warm-up leaves.

    `exact_bytes` is the size of one state and one chunk's packed pages, which are coded whole.
    """
    return (
        2 * (bytes_per_transfer(options) + exact_bytes)
        + _ROUNDING_BYTES
        + _MIXING_BYTES * options.mixes
    )


class GPUAllowance:
    """The connector's share of a GPU. Make it before the connector allocates anything there.

    Args:
        fills_device: whether vLLM has sized its pages to leave the model no more than it needs.
    """

    def __init__(
        self,
        device: torch.device,
        options: CodingOptions,
        exact_bytes: int = 0,
        *,
        fills_device: bool,
    ) -> None:
        self._device, self._fills_device = device, fills_device
        self._working_bytes = working_bytes(options, exact_bytes)
        self._allocated_before = torch.cuda.memory_allocated(device)
        self._needed: int | None = None
        self._raised_fraction: float | None = None

    def claim(self) -> None:
        """Raises vLLM's cap, or warns. Call it after the warm-up, and after each wake-up."""
        device = self._device
        if self._needed is None:  # what the warm-up has left, such as a profile's matrices, stays
            kept = max(torch.cuda.memory_allocated(device) - self._allocated_before, 0)
            self._needed = self._working_bytes + kept
        fraction = torch.cuda.get_per_process_memory_fraction(device)
        if fraction == self._raised_fraction:
            return
        free, total = torch.cuda.mem_get_info(device)
        if fraction >= 1:
            missing = self._working_bytes - free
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
