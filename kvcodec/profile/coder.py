"""A profile with mixing behind it, as one `Coder` (coding/protocols.py)."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import TYPE_CHECKING

from kvcodec.coding.decoder import Decoder
from kvcodec.coding.options import CodingOptions, DecodingOptions
from kvcodec.coding.rate import Knob
from kvcodec.coding.sources import Source
from kvcodec.container import Header, Run
from kvcodec.container.selection import Selection
from kvcodec.container.transforms import MAX_MIXED_FEATURES, MixRecord, ProfileRecord
from kvcodec.errors import whole_number
from kvcodec.layout import Layout
from kvcodec.mixing import batching
from kvcodec.mixing.encoding import Rate, Size
from kvcodec.mixing.stages import Stages
from kvcodec.mixing.tables import BLOCK, Layers, tile_strips_for
from kvcodec.profile import prediction, unmixed
from kvcodec.profile.decoding import ProfileDecoder
from kvcodec.profile.encoding import ProfileBlockEncoder
from kvcodec.runtime.threads import thread_count
from kvcodec.tkv2.encoding import Measurements

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

_KNOB = Knob(finest=2**-10, coarsest=2**10, usual=1, usual_bits=0.9, bits_per_doubling=0.5)
# For the choice of small rows, a profile's step of 1 counts as this step of TKV2: its default,
# which does about as much harm.
_STEP_IN_SPREADS = 0.25
# Less than without a profile, since a model feels shrunken values more than noise.
_DEAD_ZONE = 0.004
# Position 0 needs 16 bits a value: beside a large bias, as in pythia's keys, 8 give a KL of 0.03 by
# themselves. Only steps that do more harm than that get 8, so that a very low `bits` can be met.
_COARSE_STEP = 32
# The heap is sized for coefficients of this deviation at a step of 1, and these bits more. That is
# about a third more than SmolLM2's caches take, since a batch that outgrows it is coded again.
_LIKELY_DEVIATION, _MARGIN_BITS = 3.5, 0.3


def _rate(step: float) -> Rate:
    bits = min(math.log2(math.hypot(1, _LIKELY_DEVIATION / step)) + _MARGIN_BITS, 16)
    return Rate(
        step=step,
        step_per_spread=step * _STEP_IN_SPREADS,
        allowed_error=0,
        first_row_item=2 if step < _COARSE_STEP else 1,
        dead_zone=_DEAD_ZONE,
        likely_bits=bits,
    )


class ProfileEncoder:
    """Codes one cache at any step."""

    knob = _KNOB

    def __init__(self, header: Header, cache: batching.CacheBatches | None, step: float) -> None:
        """A cache without tokens has no pieces, and so needs no `cache`."""
        self._header, self._cache, self._step = header, cache, step

    def encode(self, coarseness: float | None) -> tuple[Header, Iterator[Run]]:
        rate = _rate(coarseness or self._step)
        return self._header, self._cache.runs(rate) if self._cache else iter(())


class ProfileCoder:
    has_profile = True
    gpu_blocks = 32  # With fewer at a time, its products are less efficient.

    def __init__(self, profile: "Profile") -> None:
        self._profile = profile

    def header(self, layout: Layout, options: CodingOptions) -> Header:
        self._profile.require_fits(layout)
        self._profile.warn_of_other_pairing(layout)
        whole_number("heads * dim of a layer", max(layout.features), 1, MAX_MIXED_FEATURES)
        record = MixRecord(tile_strips_for(layout), self._profile.hash)
        return Header("tkv2", dict([options.setting]), BLOCK, layout, record)

    def max_bytes(self, header: Header) -> int:
        return batching.max_bytes(header)

    def encoder(
        self, header: Header, sources: Sequence[Source], options: CodingOptions
    ) -> ProfileEncoder:
        cache = None
        if header.layout.tokens:
            threads = thread_count(options.threads)
            cache = batching.CacheBatches(header, self._with_own_rope(sources), self, threads)
        return ProfileEncoder(header, cache, self._step(options))

    def chunk_batches(
        self,
        header: Header,
        sources: Sequence[Source],
        starts: Sequence[int],
        options: CodingOptions,
        gpu_bytes: int,
    ) -> Generator[list[Run | None], None, None] | None:
        if options.setting.name == "bits":  # Each chunk needs a search of its own.
            return None
        own, rate = self._with_own_rope(sources), _rate(self._step(options))
        return batching.chunk_batches(header, own, starts, self, rate, gpu_bytes)

    def _step(self, options: CodingOptions) -> float:
        return min(self._profile.step_for(options.setting.value), _KNOB.coarsest)

    def _with_own_rope(self, sources: Sequence[Source]) -> list[Source]:
        """The matrices were made for rows that the profile's RoPE was taken off."""
        return [
            source._replace(layout=source.layout._replace(rope=own.rope))
            for source, own in zip(sources, self._profile.layout.arrays, strict=True)
        ]

    def matrices_held(self, group: int) -> float:
        return prediction.matrices_held(self._profile, group)

    def block_encoder(
        self, stages: Stages, measured: Measurements, layers: Layers, tile_strips: int, size: Size
    ) -> ProfileBlockEncoder:
        return ProfileBlockEncoder(self._profile, stages, measured, layers, tile_strips, size)

    def decoding_bytes(self, header: Header, size: int) -> int:
        if isinstance(header.transform, ProfileRecord):
            return size + unmixed.product_bytes(self._profile, header)
        return 2 * size  # Half the room is for its bytes, and half for the products.

    def decoder(self, selection: Selection, options: DecodingOptions) -> Decoder:
        self._profile.require_fits(selection.whole)
        if isinstance(selection.headers[0].transform, ProfileRecord):
            return unmixed.UnmixedDecoder(self._profile, selection, options)
        return ProfileDecoder(self._profile, selection, options)
