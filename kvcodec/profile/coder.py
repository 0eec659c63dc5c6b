"""A profile in front of TKV2, as one `Coder` (coding/protocols.py)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

from kvcodec.coding import small_rows
from kvcodec.coding.options import CodingOptions, DecodingOptions
from kvcodec.coding.sources import Source
from kvcodec.container import Header
from kvcodec.container.selection import Selection
from kvcodec.container.transforms import ProfileRecord
from kvcodec.layout import Layout
from kvcodec.profile.decoding import ProfileDecoder, product_bytes
from kvcodec.profile.encoding import ProfileEncoder
from kvcodec.profile.quantising import AXES_AT_A_TIME
from kvcodec.runtime.arithmetic import round_up
from kvcodec.tkv2 import coder as tkv2

if TYPE_CHECKING:  # a profile makes its coder
    from kvcodec.profile.profile import Profile

_STEP_BYTES = 32  # that a header may need for its step's digits and its padding, beyond "1.0"


class ProfileCoder:
    def __init__(self, profile: "Profile") -> None:
        self._profile = profile

    def header(self, layout: Layout, options: CodingOptions) -> Header:
        """Returns the header of a stream that keeps every axis."""
        plain, profile = tkv2.header(layout, options), self._profile
        profile.require_fits(layout)
        axes = (round_up(end - first, AXES_AT_A_TIME) for first, end in pairwise(profile.columns))
        record = ProfileRecord(profile.hash, 1.0, tuple(axes))
        return Header("tkv2", plain.setting, plain.piece_tokens, layout, record, small_rows=True)

    def max_bytes(self, header: Header) -> int:
        first_position = 2 * sum(array.heads * array.dim for array in header.layout.arrays)
        side_pieces = small_rows.max_bytes(header) + first_position
        return _STEP_BYTES + tkv2.max_bytes(header.coded) + side_pieces

    def encoder(
        self, header: Header, sources: Sequence[Source], options: CodingOptions
    ) -> ProfileEncoder:
        return ProfileEncoder(self._profile, header, sources, options)

    def chunk_batches(self, *_: object) -> None:
        """Each chunk is coded alone, since it keeps axes of its own."""

    def decoding_bytes(self, header: Header, size: int) -> int:
        return size + product_bytes(self._profile, header)

    def decoder(self, selection: Selection, options: DecodingOptions) -> ProfileDecoder:
        return ProfileDecoder(self._profile, selection, options)
