"""One cache on its way into a container: its options, the search for a rate, and its pieces."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypedDict

from kvcodec import container
from kvcodec.cache import KVCache
from kvcodec.codec.coders import coder_named
from kvcodec.coding import small_rows
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.outputs import Output
from kvcodec.coding.rate import ERRORS, STEPS, Setting, TooFine, finest_within
from kvcodec.coding.sources import sources_of
from kvcodec.container import Header, Run
from kvcodec.container.origin import Origin
from kvcodec.runtime.threads import Progress, thread_count

if TYPE_CHECKING:
    from kvcodec.profile import Profile

Coding = tuple[Header, Iterator[Run]]
_STEP_DIGITS = 16  # that a header may need for its step, beyond those of 1.0


class Options(TypedDict, total=False):
    """See `compress`."""

    codec: str
    profile: "Profile | None"
    error: float | None
    bits: float | None
    max_error: float | None
    kl: float | None
    lossless: bool
    slots: Any
    lane_ch: int | None
    threads: int | None
    progress: Progress | None


class Compression:
    def __init__(
        self,
        cache: KVCache,
        options: CodingOptions | None = None,
        *,
        slots: Any = None,
        progress: Progress | None = None,
        **keywords: Any,
    ) -> None:
        options = CodingOptions.of(options, **keywords)
        codec, profile, lane_ch, threads = (
            options.codec,
            options.profile,
            options.lane_ch,
            options.threads,
        )
        self._coder, self._profile = coder_named(codec), profile
        self._setting = setting = options.setting
        layout, self._sources = sources_of(cache, slots)
        self._header = Header(
            codec,
            dict([setting]),
            self._coder.piece_tokens(layout),
            layout,
            small_rows=profile is not None or not self._coder.CARRIES_SMALL_ROWS,
        )
        if profile is not None:
            from kvcodec.profile.encoding import widest

            self._header = widest(profile, self._header)
        self._own_options = {} if lane_ch is None else {"lane_ch": lane_ch}
        self._threads, self._progress = thread_count(threads), progress

    def max_size(self) -> int:
        header = self._header
        most: int = header.front_bytes + sum(
            map(self._coder.most_bytes, header.coded.layout.arrays)
        )
        most += small_rows.most_bytes(header)
        if header.transform:
            most += 2 * _STEP_DIGITS + 2 * sum(
                array.heads * array.dim for array in header.layout.arrays
            )
        if self._setting.name == "bits" and header.layout.size:
            return min(most, int(self._setting.value * header.layout.size / 8))
        return most

    def write(self, out: Output) -> int:
        return container.write(out, *self.coding())

    def write_framed(self, out: Output, origin: Origin, frame: Any) -> None:
        """With the rest of the file that the cache came from."""
        self._header = replace(self._header, origin=origin)
        out.write(self.write(out), frame)
        out.finish()

    def coding(self) -> Coding:
        """The header, and the pieces on the device that codes them."""
        code, (name, value) = self._coding_at(), self._setting

        def size_at(coarseness: float) -> float:
            try:
                header, runs = code(coarseness)
            except TooFine:
                return math.inf
            pieces = sum(sum(run.sizes) for run in self._reported(header, runs))
            return header.front_bytes + pieces + (header.origin.frame_bytes if header.origin else 0)

        if name == "bits":
            value = finest_within(
                size_at, value, self._header.layout.size, STEPS if self._profile else ERRORS
            )
        elif self._profile:
            value = min(self._profile.step_for(value), STEPS.coarsest)
        header, runs = code(value)
        return header, self._reported(header, runs)

    def _coding_at(self) -> Callable[[float], Coding]:
        """For a profile's step, or else for the setting's value; `bits` is served by an error."""
        header, profile, setting = self._header, self._profile, self._setting
        if profile is not None:
            from kvcodec.profile.encoding import Encoder

            return Encoder(profile, header, self._sources, self._threads).coding
        encoder = self._coder.Encoder(
            header, self._sources, setting, self._threads, **self._own_options
        )
        name = "error" if setting.name == "bits" else setting.name
        return lambda value: (header, encoder.runs(Setting(name, value)))

    def _reported(self, header: Header, runs: Iterator[Run]) -> Iterator[Run]:
        done = 0
        for run in runs:
            yield run
            done += len(run.sizes)
            if self._progress:
                self._progress(done, header.piece_count)
