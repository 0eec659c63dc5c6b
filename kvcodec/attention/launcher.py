"""Queues kernels on torch's current stream, and learns of a refusal without draining that stream.

The tests' emulator takes the place of `launcher_for`, so all calls into CUDA belong here.
"""

import ctypes
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kvcodec.attention.structs import Struct
from kvcodec.runtime import cuda

_thread_flags = threading.local()  # Each thread has an ErrorFlag for each device, until it ends.


class ErrorFlag:
    """A word of pinned host memory that a kernel sets when it refuses a call."""

    def __init__(self, index: int) -> None:
        self._index = index
        word = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self.address, self._word, self._event = word.data_ptr(), word.numpy(), torch.cuda.Event()

    def record(self) -> None:
        """Marks the point in the stream after which no kernel of this call sets the flag."""
        self._event.record(torch.cuda.current_stream(self._index))

    def is_set(self) -> bool:
        """Waits only for the recorded point, so the kernels queued after it keep the GPU busy."""
        self._event.synchronize()
        return bool(self._word[0])

    def clear(self) -> None:
        self._word[0] = 0


class Launcher:
    """One GPU."""

    def __init__(self, index: int) -> None:
        self._index, self._device = index, f"cuda:{index}"
        self.gpu = cuda.gpu(self._device)

    def bind(self, launches: Sequence[cuda.Launch], *parameters: Struct) -> Callable[[], None]:
        """Returns a function that queues the kernels. The caller keeps the parameters alive."""
        bound = cuda.BoundLaunches(self._device, launches, list(map(ctypes.addressof, parameters)))
        index = self._index
        # torch's own compiled code gets its stream this way, since a `Stream` object is slow to
        # make.
        return lambda: bound(torch._C._cuda_getCurrentRawStream(index))

    def launch(self, launches: Sequence[cuda.Launch], *parameters: Struct) -> None:
        self.bind(launches, *parameters)()

    def error_flag(self) -> ErrorFlag | None:
        """Returns this thread's flag, or None while a graph is captured, when nothing may wait."""
        if torch.cuda.is_current_stream_capturing():
            return None
        if self._device not in _thread_flags.__dict__:
            _thread_flags.__dict__[self._device] = ErrorFlag(self._index)
        return _thread_flags.__dict__[self._device]


def launcher_for(tensor: Tensor) -> Launcher | None:
    """Returns a launcher for the tensor's GPU, or None for a tensor on the CPU."""
    return Launcher(tensor.get_device()) if tensor.is_cuda else None
