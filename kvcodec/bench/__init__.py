"""What `kvcodec bench` measures (docs/benchmarks.md). Each result is checked before it is timed."""

from collections.abc import Iterator, Sequence

from kvcodec.bench import cpu, gpu
from kvcodec.bench.timing import Result
from kvcodec.bench.workload import grown
from kvcodec.cache import KVCache

CPU_LAYERS, CPU_TOKENS = 8, 1024  # The CPU gets a smaller cache, to keep the run short.


def run(
    real: KVCache, device: str, layers: int, tokens: int, codecs: Sequence[str]
) -> Iterator[Result]:
    """Times the CPU, and then the GPU unless `device` is "cpu", on caches grown from `real`."""
    yield from cpu.run(grown(real, min(layers, CPU_LAYERS), min(tokens, CPU_TOKENS), "cpu"), codecs)
    if device != "cpu":
        yield from gpu.run(grown(real, layers, tokens, device), device, codecs)
