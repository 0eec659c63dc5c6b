"""Measures the error that compression made, by decoding the bytes again."""

import math
from typing import Any, NamedTuple

from kvcodec.arrays import as_tensor, device_of
from kvcodec.cache import KVCache
from kvcodec.codec import decompress
from kvcodec.sources import sources_of
from kvcodec.threads import Progress


class Errors(NamedTuple):
    """Rounding to the cache's own types is included."""

    relative: float  # RMS error as a share of the spread, like `error`; the RMS over all arrays
    worst_relative: float  # that of the worst array
    largest: float  # absolute, of any value


def measure_errors(
    cache: KVCache, data: Any, *, threads: int | None = None, progress: Progress | None = None
) -> Errors:
    layout, sources = sources_of(cache, None)
    shares, largest = [], 0.0
    for done, source in enumerate(sources, 1):
        array = source.layout
        if array.kind == "keys":
            device = device_of(source.array)
            layer = decompress(data, layers=[array.layer], device=device, threads=threads)
        if array.size:
            decoded = layer.array(array._replace(layer=0))
            difference = decoded.double() - as_tensor(source.array).to(decoded.device).double()
            largest = max(largest, difference.abs().max().item() * (array.scale or 1))
            if spread := source.spread(source.unrotated()[0]):
                shares.append(math.sqrt(difference.square().mean().item()) / spread)
        if progress:
            progress(done, len(layout.arrays))
    relative = math.sqrt(sum(share**2 for share in shares) / max(len(shares), 1))
    return Errors(relative, max(shares, default=0.0), largest)
