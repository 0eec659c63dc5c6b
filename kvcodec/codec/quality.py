"""Measures the error that compression made, by decoding the bytes again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvcodec.cache import KVCache
from kvcodec.codec.sections import Section, decode_sections
from kvcodec.coding.protocols import ModelTransform
from kvcodec.coding.sources import sources_of
from kvcodec.container.describe import info
from kvcodec.errors import KVCodecError
from kvcodec.layout import ArrayLayout
from kvcodec.runtime.arrays import Buffer, as_tensor, device_of
from kvcodec.runtime.threads import Progress, thread_count
from kvcodec.tkv2.coder import spreads
from kvcodec.tkv2.encoding import ArrayErrors

_VALUES_AT_A_TIME = 1 << 18  # their f64 copies stay in the processor's cache


class Errors(NamedTuple):
    """How far decoded values are from the cache's. Rounding to its own types is included."""

    relative: float  # RMS error as a share of the spread, like `error`; the RMS over all arrays
    worst_relative: float  # that of the worst array
    largest: float  # absolute, of any value

    @staticmethod
    def of(arrays: Sequence[ArrayLayout], errors: Sequence[ArrayErrors]) -> "Errors":
        """Sums up the errors of all arrays."""
        pairs = list(zip(arrays, errors, strict=True))
        shares = [
            math.sqrt(own.squares / array.size) / own.spread
            for array, own in pairs
            if own.spread and array.size
        ]
        relative = math.sqrt(sum(share**2 for share in shares) / max(len(shares), 1))
        largest = max(own.largest * (array.scale or 1) for array, own in pairs)
        return Errors(relative, max(shares, default=0.0), largest)


def not_exact(array: ArrayLayout) -> KVCodecError:
    return KVCodecError(f"{array.name} did not come back bit for bit; this is a bug")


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

    layout, sources = sources_of(cache, None)
    lossless = "lossless" in info(data).setting
    scales = [0.0] * len(sources) if lossless else spreads(sources, thread_count(threads))
    # Threads add to these lists in any order, which changes neither an exact sum nor a maximum.
    squares: dict[str, list[float]] = {array.name: [] for array in layout.arrays}
    largest = {array.name: [0.0] for array in layout.arrays}

    def compare(section: Section) -> None:
        array, first, rows = section.array, section.first, as_tensor(section.rows)
        originals = as_tensor(cache.array(array)[..., first : first + rows.shape[-2], :])
        step = max(_VALUES_AT_A_TIME // (array.heads * array.dim), 1)
        for decoded, original in zip(rows.split(step, -2), originals.split(step, -2), strict=True):
            decoded = decoded.to(original.device)
            if lossless:
                bits = getattr(torch, f"int{8 * decoded.itemsize}")
                if not torch.equal(decoded.view(bits), original.view(bits)):
                    raise not_exact(array)
            else:
                difference = decoded.double().sub_(original.double()).abs_().flatten()
                largest[array.name].append(difference.max().item())
                squares[array.name].append(difference.dot(difference).item())

    device = device_of(sources[0].array)
    decode_sections(
        data, compare, profile=profile, device=device, threads=threads, progress=progress
    )
    sums, maxima = map(math.fsum, squares.values()), map(max, largest.values())
    return Errors.of(layout.arrays, list(map(ArrayErrors, scales, sums, maxima)))
