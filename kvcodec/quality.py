"""Measures the error that compression made, by decoding the bytes again."""

import math
from typing import Any, NamedTuple

from kvcodec.arrays import as_tensor
from kvcodec.cache import KVCache
from kvcodec.codec import decompress
from kvcodec.describe import info
from kvcodec.errors import KVCodecError
from kvcodec.sources import sources_of
from kvcodec.threads import Progress, thread_count
from kvcodec.tkv2.coder import spreads


class Errors(NamedTuple):
    """Rounding to the cache's own types is included."""

    relative: float  # RMS error as a share of the spread, like `error`; the RMS over all arrays
    worst_relative: float  # that of the worst array
    largest: float  # absolute, of any value


def measure_errors(
    cache: KVCache,
    data: Any,
    *,
    profile: Any = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Errors:
    """For lossless bytes there is nothing to measure, so they are compared bit for bit."""
    import torch

    _, sources = sources_of(cache, None)
    lossless = "lossless" in info(data).setting
    scales = [0.0] * len(sources) if lossless else spreads(sources, thread_count(threads))
    shares, largest = [], 0.0
    for done, (source, spread) in enumerate(zip(sources, scales, strict=True), 1):
        array, original = source.layout, as_tensor(source.array)
        if array.kind == "keys":
            # With a profile each layer needs all before it, so they are decoded together.
            if profile is None or done == 1:
                layers = None if profile else [array.layer]
                back = decompress(
                    data, layers=layers, profile=profile, device=original.device, threads=threads
                )
        decoded = back.array(array if profile else array._replace(layer=0)).to(original.device)
        if lossless:
            if not torch.equal(*(x.contiguous().view(torch.uint8) for x in (decoded, original))):
                raise KVCodecError(f"{array.name} did not come back bit for bit; this is a bug")
        elif array.size:
            difference = decoded.double() - original.double()
            largest = max(largest, difference.abs().max().item() * (array.scale or 1))
            if spread:
                shares.append(math.sqrt(difference.square().mean().item()) / spread)
        if progress:
            progress(done, len(sources))
    relative = math.sqrt(sum(share**2 for share in shares) / max(len(shares), 1))
    return Errors(relative, max(shares, default=0.0), largest)
