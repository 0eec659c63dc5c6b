"""The clocks of the benchmarks, and the form of a result."""

import gc
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

Call = Callable[[], object]

# Zeroing a gigabyte evicts L2. Doing so this often keeps the GPU busy until the host has queued the
# work to be timed, so that no launch overhead is counted.
_FILLER_BYTES, _FILLER_PASSES = 1 << 30, 24
_LAUNCH_CYCLES = 200_000  # The GPU spins this long while the host launches a graph.


class Result(NamedTuple):
    """One row of a report. `values` is the number of the cache's values that were processed."""

    section: str
    name: str
    seconds: float
    values: int
    size: int | None = None  # compressed, in bytes
    memory: float | None = None  # beyond input and output, as a share of the raw size

    def to_dict(self) -> dict[str, object]:
        return self._asdict() | {
            "gvalues_per_second": self.values / self.seconds / 1e9,
            "bits_per_value": None if self.size is None else 8 * self.size / self.values,
        }

    def __str__(self) -> str:
        rate = self.values / self.seconds / 1e9
        speed = f"{rate:8.1f} Gvalue/s" if rate >= 3 else f"{1 / rate:8.2f} ns/value"
        size = "" if self.size is None else f" {8 * self.size / self.values:7.3f} bits/value"
        size += "" if self.memory is None else f" {self.memory:7.1%} more memory"
        return f"{self.name:58} {1e3 * self.seconds:9.3f} ms {speed}{size}"


def wall_time(run: Call, repeats: int = 5) -> float:
    """Returns the median seconds of several calls, after one to warm up."""
    # timeit would turn the garbage collector off, which a real caller does not.
    return statistics.median(timeit.repeat(run, gc.enable, repeat=repeats + 1, number=1)[1:])


def gpu_memory(run: Call) -> int:
    """Returns the peak number of bytes that a call allocates on the GPU."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def gpu_time(run: Call, repeats: int = 9) -> float:
    """Returns the median seconds that a call takes on the current stream, with a cold L2 cache."""
    filler = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device="cuda")
    return _event_time(run, [filler.zero_] * _FILLER_PASSES, repeats)


def graph_time(runs: Sequence[Call], reset: Call = lambda: None, repeats: int = 9) -> float:
    """Returns the mean seconds of `runs` in one CUDA graph. Their data should far exceed L2."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        runs[0]()
        graph.capture_begin()
        for run in runs:
            run()
        graph.capture_end()
        prepare = [reset, lambda: torch.cuda._sleep(_LAUNCH_CYCLES)]
        seconds = _event_time(graph.replay, prepare, repeats)
        reset()
    torch.cuda.synchronize()
    return seconds / len(runs)


def _event_time(run: Call, prepare: Sequence[Call], repeats: int) -> float:
    """Returns the median seconds between CUDA events around `run`, after one call to warm up."""
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for step in prepare:
            step()
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[1:])
