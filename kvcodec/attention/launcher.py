"""Runs kernels on torch's current stream, and learns of a refusal without draining it."""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.cuda import Launch

_local = threading.local()


class Alarm:
    """A word of host memory that a kernel sets when it refuses a call."""

    def __init__(self) -> None:
        word = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.address, self._word, self._event = word.data_ptr(), word.numpy(), torch.cuda.Event()

    def mark(self, stream: Any) -> None:
        """Notes the point by which it is set, if it will be."""
        self._event.record(stream)

    def rang(self) -> bool:
        """Waits for that point only, so the kernels queued after it keep the GPU busy."""
        self._event.synchronize()
        return bool(self._word[0])

    def clear(self) -> None:
        self._word[0] = 0


class Launcher:
    def __init__(self, index: int) -> None:
        self._device, self.stream = f"cuda:{index}", torch.cuda.current_stream(index)
        self.gpu = cuda.gpu(self._device)

    def launch(self, launches: Sequence[Launch], *parameters: Records) -> None:
        cuda.launch_all(self._device, self.stream.cuda_stream, launches, parameters)

    def alarm(self) -> Alarm | None:
        """None while a graph is captured, when nothing can be waited for."""
        if torch.cuda.is_current_stream_capturing():
            return None
        if self._device not in _local.__dict__:
            _local.__dict__[self._device] = Alarm()
        return _local.__dict__[self._device]


def launcher_for(tensor: Tensor) -> Launcher | None:
    """None for a tensor on the CPU."""
    return Launcher(tensor.get_device()) if tensor.is_cuda else None
