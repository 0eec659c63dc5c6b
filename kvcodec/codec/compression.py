"""One cache on its way into a container: its coder, the search for a rate, and its pieces."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Unpack

from kvcodec import container
from kvcodec.cache import KVCache
from kvcodec.codec.coders import coder_for_writing
from kvcodec.codec.exact import exact_runs
from kvcodec.codec.quality import Errors
from kvcodec.codec.round_trip import RoundTrip
from kvcodec.coding.options import CodingKeywords, CodingOptions
from kvcodec.coding.outputs import BufferOutput, BytesOutput
from kvcodec.coding.protocols import Encoder
from kvcodec.coding.rate import TooFine, finest_within
from kvcodec.coding.sources import sources_of
from kvcodec.container import Header, Run
from kvcodec.container.header import ALIGNMENT
from kvcodec.container.origin import Origin
from kvcodec.container.writer import Output
from kvcodec.runtime.arrays import Buffer, HostBytes, SlotMap
from kvcodec.runtime.threads import Progress, thread_count
from kvcodec.tkv2 import coder as tkv2


class Options(CodingKeywords, total=False):
    """All the keywords of `compress`, for calls that pass them on."""

    slots: SlotMap | None
    progress: Progress | None


class Compression:
    """Takes the arguments of `compress`, and checks them. Nothing is coded until it is written."""

    def __init__(
        self,
        cache: KVCache,
        options: CodingOptions | None = None,
        *,
        slots: SlotMap | None = None,
        progress: Progress | None = None,
        **keywords: Unpack[CodingKeywords],
    ) -> None:
        self._options, self._progress = CodingOptions.of(options, **keywords), progress
        self._coder = coder_for_writing(self._options)
        layout, self._sources = sources_of(cache, slots)
        self._header = self._coder.header(layout, self._options)
        self._cache, self._exact = cache, cache.exact_layouts()

    def max_size(self) -> int:
        header, setting = self._header, self._options.setting
        size = header.front_bytes + self._coder.max_bytes(header)
        if setting.name == "bits" and header.layout.size:
            size = min(size, int(setting.value * header.layout.size / 8))
        whole = self._with_exact(header)
        if whole.exact_header:
            # The padding of a header that comes out shorter may hide less of the added text.
            size += whole.front_bytes - header.front_bytes + ALIGNMENT
            size += tkv2.max_bytes(whole.exact_header)
        return size

    def write(self, out: Output) -> int:
        return container.write(out, *self.coding())

    def write_into(self, buffer: Buffer) -> int:
        return self.write(BufferOutput(buffer, thread_count(self._options.threads)))

    def to_bytes(self) -> bytes:
        header, runs = self.coding()
        out = BytesOutput(thread_count(self._options.threads))

        def extrapolated() -> Iterator[Run]:
            size = pieces = 0
            for run in runs:
                size, pieces = size + sum(run.sizes), pieces + len(run.sizes)
                # The first pieces may be far larger than the rest.
                out.expected = min(size * header.piece_count // max(pieces, 1), header.raw_bytes)
                yield run

        container.write(out, header, extrapolated())
        return out.result()

    def write_framed(self, out: Output, origin: Origin, frame: HostBytes) -> None:
        """Writes the cache, and behind it the rest of the file that it came from."""
        self._header = replace(self._header, origin=origin)
        _write_with_frame(out, *self.coding(), frame)

    def write_measured(self, out: Output, origin: Origin, frame: HostBytes) -> Errors:
        """Does what `write_framed` does, and returns what `measure_errors` would.

        It serves only plain TKV2, for a cache whose arrays are on the host, aligned and not paged.
        Lossless pieces are decoded and compared before they are written.
        """
        self._header = replace(self._header, origin=origin)
        if self._options.setting.name == "lossless":
            header, runs = self.coding()
            round_trip = RoundTrip(self._cache, thread_count(self._options.threads))
            _write_with_frame(out, header, round_trip.watch(header, runs), frame)
            return Errors(relative=0.0, worst_relative=0.0, largest=0.0)
        encoder = tkv2.encoder(self._header, self._sources, self._options)
        coarseness = self._coarseness(encoder)
        encoder.track_errors()  # only now, to keep the search for a rate fast
        _write_with_frame(out, *self._coded(encoder, coarseness), frame)
        return Errors.of(self._header.layout.arrays, encoder.errors())

    def coding(self) -> tuple[Header, Iterator[Run]]:
        """Returns the header, and the pieces on the device that codes them."""
        encoder = self._coder.encoder(self._header, self._sources, self._options)
        return self._coded(encoder, self._coarseness(encoder))

    def _coarseness(self, encoder: Encoder) -> float | None:
        """Searches for the one that `bits` asks for. Other settings need none."""
        setting = self._options.setting
        if setting.name != "bits":
            return None
        size_at, values = partial(self._size_at, encoder), self._header.layout.size
        return finest_within(size_at, setting.value, values, encoder.knob)

    def _coded(self, encoder: Encoder, coarseness: float | None) -> tuple[Header, Iterator[Run]]:
        header, runs = encoder.encode(coarseness)
        header = self._with_exact(header)
        runs = chain(runs, exact_runs(self._cache, header, self._options.threads))
        return header, self._reported(header, runs)

    def _with_exact(self, header: Header) -> Header:
        """Adds the states and exact rows, which no coder or transform of keys and values sees."""
        return replace(header, exact=self._exact) if self._exact else header

    def _size_at(self, encoder: Encoder, coarseness: float) -> float:
        try:
            header, runs = encoder.encode(coarseness)
            pieces = sum(sum(run.sizes) for run in self._reported(header, runs))
        except TooFine:
            return math.inf
        return header.front_bytes + pieces + (header.origin.frame_bytes if header.origin else 0)

    def _reported(self, header: Header, runs: Iterator[Run]) -> Iterator[Run]:
        done = 0
        for run in runs:
            yield run
            done += len(run.sizes)
            if self._progress:
                self._progress(done, header.piece_count)


def _write_with_frame(out: Output, header: Header, runs: Iterator[Run], frame: HostBytes) -> None:
    out.write(container.write(out, header, runs), frame)
    out.finish()
