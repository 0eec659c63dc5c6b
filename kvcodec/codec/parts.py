"""Decodes a list of chunks in which some were mixed and some were not.

That happens where mixing did not suit a chunk, and where a store has entries of two releases.
"""

from collections.abc import Hashable
from itertools import groupby
from typing import NamedTuple

from kvcodec.codec.coders import coder_for_reading
from kvcodec.coding.decoder import Decoder, Destination
from kvcodec.coding.options import DecodingOptions
from kvcodec.coding.protocols import ModelTransform
from kvcodec.container import Container
from kvcodec.container.selection import Selection
from kvcodec.container.transforms import MixRecord
from kvcodec.runtime.threads import Progress


class Part(NamedTuple):
    """Consecutive chunks that one decoder takes."""

    selection: Selection
    row: int  # where its token 0 lies, counted from the first chunk's


def parts_of(selection: Selection) -> list[Part]:
    def kind(stored: Container) -> Hashable:
        record = stored.header.transform
        return record if isinstance(record, MixRecord) else None

    runs = [list(chunks) for _, chunks in groupby(selection.containers, kind)]
    if len(runs) == 1:
        return [Part(selection, 0)]
    parts = []
    for chunks in runs:
        whole = Selection(chunks).whole
        row = whole.start - selection.whole.start
        t0, t1 = (min(max(t - row, 0), whole.tokens) for t in (selection.t0, selection.t1))
        parts.append(Part(Selection(chunks, (t0, t1), selection.layers), row))
    return parts


def decoder_for(
    selection: Selection, profile: ModelTransform | None, options: DecodingOptions
) -> Decoder:
    decoders = [
        (coder_for_reading(own.headers[0], profile).decoder(own, options), row)
        for own, row in parts_of(selection)
    ]
    return decoders[0][0] if len(decoders) == 1 else _Joined(decoders)


class _Joined(Decoder):
    def __init__(self, decoders: list[tuple[Decoder, int]]) -> None:
        self._decoders = decoders

    def run(self, destination: Destination, progress: Progress | None = None) -> None:
        for done, (decoder, row) in enumerate(self._decoders, 1):
            places = destination.places.copy()
            places["shift"] += row
            decoder.run(destination._replace(places=places))
            if progress:
                progress(done, len(self._decoders))

    def take_status(self) -> list[int]:
        faults = digest = 0
        for decoder, _ in self._decoders:
            own_faults, own_digest = decoder.take_status()
            faults, digest = faults | own_faults, digest + own_digest
        return [faults, digest]
