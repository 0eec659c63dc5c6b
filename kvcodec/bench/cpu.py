"""The whole public calls on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from kvcodec.bench.timing import Result, wall_time
from kvcodec.bench.workload import require_default_error
from kvcodec.cache import KVCache
from kvcodec.codec import compress, decompress_into
from kvcodec.quality import measure_errors


def run(cache: KVCache) -> Iterator[Result]:
    layout = cache.layout()
    section = f"CPU: {layout.size / 1e6:.1f}M values, {cache!r}"
    out = KVCache.assemble(layout, lambda array: torch.empty_like(cache.array(array)))
    data = compress(cache, codec="tkv1")
    require_default_error(measure_errors(cache, data))
    calls: dict[str, Callable[..., object]] = {
        "compress": partial(compress, cache, codec="tkv1"),
        "decompress_into": partial(decompress_into, data, out.keys, out.values),
    }
    for name, call in calls.items():
        for threads, label in ((1, "1 thread"), (2, "2 threads")):
            seconds = wall_time(partial(call, threads=threads), 3)
            yield Result(section, f"tkv1 {name}, {label}", seconds, layout.size, len(data))
