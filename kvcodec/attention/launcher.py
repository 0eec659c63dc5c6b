"""Runs kernels on torch's current stream, and learns of a refusal without draining it."""

import threading
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcodec import _cuda
from kvcodec._native import struct_dtype
from kvcodec.arrays import Records

_local = threading.local()


class Alarm:
    """A word of host memory that a kernel sets when it refuses a call."""

    def __init__(self) -> None:
        self.word = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self._view, self._event = self.word.numpy(), torch.cuda.Event()

    def mark(self, stream: Any) -> None:
        """Notes the point after which no kernel sets it."""
        self._event.record(stream)

    def rang(self) -> bool:
        """Waits for that point only, so the kernels queued after it keep the GPU busy."""
        self._event.synchronize()
        rang, self._view[0] = bool(self._view[0]), 0
        return rang


class Launcher:
    def __init__(self, device: torch.device) -> None:
        self._device, self.stream = str(device), torch.cuda.current_stream(device)
        self.gpu = _cuda.gpu(self._device)

    def launch(
        self,
        kernel: tuple[str, str, tuple[str, ...]],
        shape: tuple[int, int, int],
        *parameters: Records,
    ) -> None:
        """Takes a file, name and defines; then blocks, threads and bytes of shared memory."""
        _cuda.kernel(self._device, *kernel).launch(*shape, self.stream.cuda_stream, *parameters)

    def alarm(self) -> Alarm | None:
        """None while a graph is captured, when nothing can be waited for."""
        if torch.cuda.is_current_stream_capturing():
            return None
        if self._device not in _local.__dict__:
            _local.__dict__[self._device] = Alarm()
        return _local.__dict__[self._device]


def launcher_for(tensor: Tensor) -> Launcher | None:
    """None for a tensor on the CPU."""
    return Launcher(tensor.device) if tensor.is_cuda else None


def record(name: str, fields: dict[str, Any]) -> Records:
    """A struct of gpu/attention_call.h. Fields that are not named are zero."""
    return np.array([tuple((_zeros(name) | fields).values())], struct_dtype(name))


@cache
def _zeros(name: str) -> dict[str, Any]:
    dtype = struct_dtype(name)
    return dict(zip(dtype.names or (), np.zeros(1, dtype)[0].item(), strict=True))
