"""Clocks, and the form of a result."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Result(NamedTuple):
    section: str
    name: str
    seconds: float
    values: int
    size: int | None = None  # compressed, in bytes
    memory: float | None = None  # beyond input and output, as a share of the raw size

    def to_dict(self) -> dict[str, Any]:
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


def wall_time(run: Callable[[], object], repeats: int = 5) -> float:
    """The median of several calls, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        run()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def gpu_memory(run: Callable[[], object]) -> int:
    """The most bytes that a call holds on the GPU."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return torch.cuda.max_memory_allocated() - before


def gpu_time(run: Callable[[], object], repeats: int = 9) -> float:
    """Likewise, between CUDA events on the current stream, each time with a cold L2 cache."""
    filler = torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(repeats + 1):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(24):  # long enough for the host to have queued the work by then
            filler.zero_()
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times[1:])


def graph_time(
    runs: Sequence[Callable[[], object]],
    reset: Callable[[], object] = lambda: None,
    repeats: int = 9,
) -> float:
    """The mean time of `runs` in one CUDA graph. Together, their data should far exceed L2."""
    graph, stream, times = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        runs[0]()
        graph.capture_begin()
        for run in runs:
            run()
        graph.capture_end()
        for _ in range(repeats + 1):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            reset()
            torch.cuda._sleep(200_000)  # covers the launch
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        reset()
    torch.cuda.synchronize()
    return statistics.median(times[1:]) / len(runs)
