"""From the user's setting to the settings of an array's stream, alike on the CPU and on a GPU."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from kvcodec.coding import rate
from kvcodec.coding.options import MAX_LANE_CH
from kvcodec.coding.rate import Setting, step_for_error, step_for_max_error
from kvcodec.coding.small_rows import SurveyedArray
from kvcodec.coding.sources import Source
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.native import lib, pointer
from kvcodec.tkv1.settings import Settings

BLOCK: int = lib.TKV1_BLOCK
PIECE_BLOCKS: int = lib.TKV1_PIECE_BLOCKS
LANE_CH = 32  # a trade of decoding speed against size (docs/benchmarks.md)
_ALLOWED_EXCESS = 1.015  # of the RMS error over `error`, as in gpu/tkv2/encode_tile.h
_F32_ROUNDING = 0.7 * 2**-23  # bounds the RMS error of decoding and RoPE, as a share of the values
_STEP_MARGIN = 0.98  # a retry aims a little under the allowed error, so that one mostly suffices
_PEAK_MARGIN = 1.001  # rounding may carry a value this far past the peak


class Request(NamedTuple):
    """What one pass over a cache is to meet."""

    setting: Setting
    bounded: bool  # else a step may be coarser than the setting asks, as in the search for `bits`
    lane_ch: int | None


class StepChoice:
    """The settings for one array, whose step gets finer until its error is small enough.

    `peak` is the array's largest magnitude once RoPE is undone.
    """

    def __init__(self, request: Request, array: SurveyedArray, peak: float) -> None:
        source, survey = array.source, array.survey
        self._array, self._peak = array, peak
        (setting, bounded, lane_ch), layout, spread = request, source.layout, survey.spread
        if not math.isfinite(peak):
            raise KVCodecError(f"{layout.name} leave f32's range when un-rotated; use tkv2")
        self._error = setting.value if bounded and setting.name == "error" and spread else None
        if not spread and not bounded:
            # Constant but for a few tokens: `bits` needs a step to turn, while `error` allows none.
            x = source.unrotated()
            if (x != x[:, :1]).any():
                spread = math.sqrt(np.square(x, dtype=np.float64).mean())
        step, sink_div = _step(source, setting, bounded, spread, peak)
        template = _template(layout.kind, layout.heads, layout.dim, source.sinks, lane_ch)
        self.settings = template.with_step(step, sink_div)

    @cached_property
    def allowed(self) -> float:
        """The most that the sum of the squared errors may be."""
        return math.inf if self._error is None else _allowed(self._array, self._error, self._peak)

    def refine(self, squared_error: float) -> bool:
        """Takes the sum of the squared errors, in squared steps, that the settings gave.

        If that is too much, it makes the step finer and returns True. The first step suits errors
        that are spread evenly. Those of a repeated token are not.
        """
        step, finest = self.settings.step, _finest_step(self._peak)
        if (made := squared_error * step**2) <= self.allowed:
            return False
        if step <= finest or self.allowed <= 0:
            raise KVCodecError(
                f"{self._array.source.layout.name} reach {self._peak:.3g}, too far for TKV1's f32 "
                "arithmetic at this error; use a larger error, or codec tkv2"
            )
        step = max(step * _STEP_MARGIN * math.sqrt(self.allowed / made), finest)
        self.settings = self.settings.with_step(step, _sink_div(step, finest))
        return True


def _allowed(array: SurveyedArray, error: float, peak: float) -> float:
    """Returns the most that the sum of an array's squared errors may be."""
    layout = array.source.layout
    # Zero rows have no say in the spread, so they add nothing to what is allowed.
    allowed = (_ALLOWED_EXCESS * error * array.survey.spread) ** 2 * (
        array.nonzero_rows * layout.dim
    )
    size = layout.heads * layout.tokens * round_up(layout.dim, 2)
    if (_F32_ROUNDING * peak) ** 2 * size > allowed / 1000:  # else it is not worth adding up
        x = array.source.unrotated()
        allowed -= _F32_ROUNDING**2 * lib.tkv1_sum_of_squares(pointer(x), size)
    return allowed


@lru_cache
def _template(kind: str, heads: int, dim: int, sinks: int, lane_ch: int | None) -> Settings:
    """Returns the settings that a cache's arrays have in common, with a step of 1."""
    hd = round_up(dim, 2)
    return Settings(
        kind="k" if kind == "keys" else "v",
        heads=heads,
        hd=hd,
        step=1,
        pre_rope=False,
        sink=sinks,
        block=BLOCK,
        gpu=True,
        lane_ch=lane_ch or _lane_width(hd),
    )


def _lane_width(hd: int) -> int:
    """Returns a divisor near LANE_CH; a multiple of 16 if possible, for 16-byte stores."""
    widths = [width for width in range(2, MAX_LANE_CH + 1, 2) if hd % width == 0]
    return min(widths, key=lambda width: (width % 16 != 0, abs(math.log(width / LANE_CH))))


def _finest_step(peak: float) -> float:
    """Returns the finest step at which residuals, which span two peaks, fit TKV1's 24 bits.

    It is a power of two, so that constants of 16 bits come back exactly, and f32 can hold it.
    """
    return float(2.0 ** max(math.frexp(peak * _PEAK_MARGIN)[1] - 23, -149))


def _sink_div(step: float, finest: float) -> int:
    return min(int(step / finest), rate.SINK_DIV)


def _step(
    source: Source, setting: Setting, bounded: bool, spread: float, peak: float
) -> tuple[float, int]:
    """Returns the step and `sink_div`. Integers have 24 bits, so a far peak coarsens sinks."""
    layout, scale = source.layout, source.layout.scale or 1.0
    finest = _finest_step(peak)
    if setting.name == "max_error":
        step = step_for_max_error(setting.value / scale, peak, layout.rope is not None)
        lowest = (finest + peak * 2.0**-19) * scale  # with twice `step_for_max_error`'s margin
    elif spread:
        step, lowest = step_for_error(setting.value, spread), finest / step_for_error(1, spread)
    else:
        return finest, 1
    if step < finest and bounded and peak:
        raise KVCodecError(
            f"{layout.name} reach {peak * scale:.3g}, too far for TKV1's 24-bit integers at "
            f"{setting.name} {setting.value:g}; use {setting.name} {rate.rounded_up(lowest):g} or "
            "more, or codec tkv2"
        )
    step = min(max(step, finest), finest * 2.0**30, 2.0**127)  # within 32-bit integers and f32
    return step, _sink_div(step, finest)
