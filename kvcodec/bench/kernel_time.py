"""Times the kernels of a call that waits for the GPU in between, which CUDA events cannot."""

import statistics
from unittest import mock

import torch

from kvcodec.bench.timing import Call
from kvcodec.runtime import cuda
from kvcodec.runtime.arrays import Records

_LAUNCH_CYCLES = 400_000  # The GPU spins this long while the host launches a kernel.


def kernel_time(run: Call, repeats: int = 5) -> float:
    """Returns the median seconds that kvcodec's kernels take in a call, each timed by itself."""
    launch = cuda.Kernel.launch
    events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def timed(kernel: cuda.Kernel, grid: cuda.Grid, stream: int, *parameters: Records) -> None:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_LAUNCH_CYCLES)
        start.record()
        launch(kernel, grid, stream, *parameters)
        end.record()
        events.append((start, end))

    times = []
    with mock.patch.object(cuda.Kernel, "launch", timed):
        for _ in range(repeats):
            events.clear()
            run()
            torch.cuda.synchronize()
            times.append(sum(start.elapsed_time(end) for start, end in events) / 1e3)
    return statistics.median(times)
