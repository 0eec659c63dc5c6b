"""Measures the error that compression made, by decoding the bytes again."""

import math
from typing import NamedTuple

from kvcodec.cache import KVCache
from kvcodec.codec.sections import sections
from kvcodec.coding.protocols import ModelTransform
from kvcodec.coding.sources import sources_of
from kvcodec.container.describe import info
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Buffer, as_tensor, device_of
from kvcodec.runtime.threads import Progress, thread_count
from kvcodec.tkv2.coder import spreads

_VALUES_AT_A_TIME = 1 << 18  # their f64 copies stay in the processor's cache


class Errors(NamedTuple):
    """How far decoded values are from the cache's. Rounding to its own types is included."""

    relative: float  # RMS error as a share of the spread, like `error`; the RMS over all arrays
    worst_relative: float  # that of the worst array
    largest: float  # absolute, of any value


def measure_errors(
    cache: KVCache,
    data: Buffer,
    *,
    profile: ModelTransform | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Errors:
    """Decodes `data` and compares it with `cache`. Lossless bytes must match bit for bit."""
    import torch

    _, sources = sources_of(cache, None)
    lossless = "lossless" in info(data).setting
    scales = [0.0] * len(sources) if lossless else spreads(sources, thread_count(threads))
    squares, largest = dict.fromkeys((source.layout.name for source in sources), 0.0), 0.0
    device = device_of(sources[0].array)
    decoded_sections = sections(
        data, progress=progress, profile=profile, threads=threads, device=device
    )
    for array, first, rows in decoded_sections:
        originals = as_tensor(cache.array(array)[..., first : first + rows.shape[-2], :])
        step = max(_VALUES_AT_A_TIME // (array.heads * array.dim), 1)
        for decoded, original in zip(rows.split(step, -2), originals.split(step, -2), strict=True):
            decoded = decoded.to(original.device)
            if lossless:
                bits = getattr(torch, f"int{8 * decoded.itemsize}")
                if not torch.equal(decoded.view(bits), original.view(bits)):
                    raise KVCodecError(f"{array.name} did not come back bit for bit; this is a bug")
            else:
                difference = decoded.double().sub_(original.double()).abs_().flatten()
                largest = max(largest, difference.max().item() * (array.scale or 1))
                squares[array.name] += difference.dot(difference).item()
    shares = [
        math.sqrt(squares[source.layout.name] / source.layout.size) / spread
        for source, spread in zip(sources, scales, strict=True)
        if spread and source.layout.size
    ]
    relative = math.sqrt(sum(share**2 for share in shares) / max(len(shares), 1))
    return Errors(relative, max(shares, default=0.0), largest)
