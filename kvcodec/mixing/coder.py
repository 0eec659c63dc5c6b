"""Mixing without a profile, as a `Transform` and its `Coder` (coding/protocols.py).

A cache that mixing does not suit is left to TKV2 alone, so `mix=True` accepts whatever TKV2 does.
"""

import math
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from kvcodec.coding.options import CodingOptions, DecodingOptions
from kvcodec.coding.protocols import Encoder
from kvcodec.coding.rate import DEFAULT_ERROR, ERROR_KNOB, TooFine, step_for_error
from kvcodec.coding.sources import Source
from kvcodec.container import Header, Run
from kvcodec.container.selection import Selection
from kvcodec.container.transforms import MixRecord, can_be_mixed
from kvcodec.layout import Layout
from kvcodec.mixing import batching, decoding
from kvcodec.mixing.encoding import BlockEncoder, Rate
from kvcodec.mixing.tables import BLOCK, tile_strips_for
from kvcodec.runtime.threads import thread_count
from kvcodec.tkv2 import coder as tkv2

# Below these sizes, a block's fixed costs outweigh what mixing saves.
_MIN_TOKENS, _MIN_FEATURES = 32, 64
# A value rounds towards zero by this much, times the square of its class's distance from 10. That
# is where a bit is worth 0.12 squared steps, which gives the smallest size at the same error.
_DEAD_ZONE = 0.006
# Rounding towards zero adds to the error, so the step is this share of the usual one.
_STEP_SHARE = 0.96
_ALLOWED_EXCESS = 1.015  # of a tile's RMS error, as in TKV2
_MARGIN_BITS = 0.5  # beyond what Gaussian values would take without mixing, log2(1.2 / error)
# While no value is over so many steps, f16's rounding leaves room for the bound on the error.
_SAFE_PEAK = 200
_SAFE_STEPS = (2.0**-99, 2.0**99)  # just within those of gpu/mixing/write_notes.h


def suits(layout: Layout) -> bool:
    """Tells whether a cache of these shapes is mixed."""
    is_large = layout.tokens >= _MIN_TOKENS and min(layout.features) >= _MIN_FEATURES
    return is_large and can_be_mixed(layout)


def _rate(error: float) -> Rate:
    return Rate(
        step=0,
        step_per_spread=min(step_for_error(error, _STEP_SHARE), 2.0**100),
        allowed_error=(_ALLOWED_EXCESS / _STEP_SHARE) ** 2 / 12,
        first_row_item=2,
        dead_zone=_DEAD_ZONE,
        likely_bits=min(max(math.log2(1.2 / error), 0) + _MARGIN_BITS, 16),
    )


class MixEncoder:
    knob = ERROR_KNOB._replace(usual=DEFAULT_ERROR, usual_bits=3.1, bits_per_doubling=0.95)

    def __init__(self, header: Header, sources: Sequence[Source], options: CodingOptions) -> None:
        self._header, self._sources, self._options = header, sources, options
        self._cache = batching.CacheBatches(header, sources, MIXING, thread_count(options.threads))
        self._has_zero_rows = self._cache.measuring.has_zero_rows()

    def encode(self, coarseness: float | None) -> tuple[Header, Iterator[Run]]:
        rate = _rate(self._options.setting.at(coarseness).value)
        if self._is_fit(rate):
            return self._header, self._cache.runs(rate)
        return self._plain.encode(coarseness)

    def _is_fit(self, rate: Rate) -> bool:
        """The header comes before the pieces, so this must be known before any is written."""
        summaries = self._cache.summaries
        steps = summaries["spread"].astype(np.float64) * rate.step_per_spread
        if self._has_zero_rows or not _SAFE_STEPS[0] < steps.min() <= steps.max() < _SAFE_STEPS[1]:
            return False
        try:
            if (summaries["peak"] > _SAFE_PEAK * steps).any():
                deque(self._cache.runs(rate), maxlen=0)  # Only a trial can tell.
        except TooFine:
            return False
        return True

    @cached_property
    def _plain(self) -> Encoder:
        plain = replace(tkv2.header(self._header.layout, self._options), origin=self._header.origin)
        return tkv2.encoder(plain, self._sources, self._options)


class Mixing:
    """The transform of `mix=True`."""

    couples_arrays: ClassVar[bool] = False
    has_profile = False
    gpu_blocks = 16  # With more at a time, less of the copying out would overlap the coding.
    block_encoder = BlockEncoder

    def coder(self) -> "Mixing":
        return self

    def matrices_held(self, group: int) -> float:
        return 2 * group

    def header(self, layout: Layout, options: CodingOptions) -> Header:
        plain = tkv2.header(layout, options)
        if not suits(layout):
            return plain
        return replace(plain, piece_tokens=BLOCK, transform=MixRecord(tile_strips_for(layout)))

    def max_bytes(self, header: Header) -> int:
        if not header.transform:
            return tkv2.max_bytes(header)
        # Pieces of one block make a longer index than TKV2's own would.
        plain = replace(header, transform=None)
        return max(batching.max_bytes(header), plain.front_bytes + tkv2.max_bytes(plain))

    def encoder(self, header: Header, sources: Sequence[Source], options: CodingOptions) -> Encoder:
        return (MixEncoder if header.transform else tkv2.encoder)(header, sources, options)

    def chunk_batches(
        self,
        header: Header,
        sources: Sequence[Source],
        starts: Sequence[int],
        options: CodingOptions,
        gpu_bytes: int,
    ) -> Generator[list[Run | None], None, None] | None:
        if not header.transform:
            return tkv2.chunk_batches(header, sources, starts, options, gpu_bytes)
        if options.setting.name == "bits":  # Each chunk needs a search of its own.
            return None
        rate = _rate(options.setting.value)
        return batching.chunk_batches(header, sources, starts, self, rate, gpu_bytes)

    def decoding_bytes(self, header: Header, size: int) -> int:
        return size  # Part of that holds its bytes, and the rest its matrices.

    def decoder(self, selection: Selection, options: DecodingOptions) -> decoding.BlockDecoder:
        return decoding.BlockDecoder(selection, options)


MIXING = Mixing()
