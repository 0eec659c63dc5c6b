"""From the user's setting to a quantiser step: the rules that every coder follows."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kvcodec.errors import KVCodecError, positive_number

DEFAULT_ERROR = 0.07
SINKS = 4  # positions that get a finer step, and no say in the spread
SINK_DIV = 16

_COARSEST, _FINEST = 1e3, 1e-7
_CLOSE_ENOUGH = 0.004


class Setting(NamedTuple):
    name: str  # "error", "bits", "max_error" or "lossless"
    value: float

    @staticmethod
    def one_of(lossless: bool = False, **given: float | None) -> "Setting":
        named = [Setting(n, positive_number(n, v)) for n, v in given.items() if v is not None]
        named += [Setting("lossless", True)] * bool(lossless)
        if len(named) > 1:
            raise KVCodecError(f"{named[0].name} and {named[1].name} exclude each other; give one")
        return named[0] if named else Setting("error", DEFAULT_ERROR)


def step_for_error(error: float, spread: float) -> float:
    return error * math.sqrt(12) * spread


def step_for_max_error(max_error: float, peak: float, rotated: bool) -> float:
    """Leaves room for f32's rounding of values up to `peak`, so the result can be negative."""
    margin = peak * (2.0**-20 if rotated else 2.0**-22)
    return (max_error - margin) * (math.sqrt(2) if rotated else 2) * (1 - 2.0**-20)


def rounded_up(number: float) -> float:
    """To four digits, so that a figure in a message works when it is typed back in."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 3)
    return float(f"{(math.floor(number / unit) + 1) * unit:.4g}")


def error_for_bits(size_at: Callable[[float], int], bits: float, values: int) -> float:
    """About the finest `error` at which `size_at` is within `bits` per value."""
    if not values:
        raise KVCodecError("a cache of zero tokens has no bits per value; use error instead")
    budget = bits * values / 8
    fits, too_big = math.inf, -math.inf  # bounds on log2(error)
    low, high = math.log2(_FINEST), math.log2(_COARSEST)
    guess, last, slope = math.log2(DEFAULT_ERROR) + 3.9 - bits, None, 1.0
    for attempt in range(40):
        guess = min(max(guess, low), high)
        size = size_at(2**guess)
        if size <= budget:
            fits = guess
            if size >= budget * (1 - _CLOSE_ENOUGH) or guess == low:
                break
        elif guess == high:
            raise KVCodecError(
                f"{bits:g} bits per value cannot be met: with its tables, this cache needs at "
                f"least {rounded_up(8 * size / values):g}"
            )
        else:
            too_big = guess
        if fits - too_big < 1e-3:
            break
        # Doubling the error saves about a bit per value, and less at low rates.
        rate = 8 * size / values
        if last is not None:
            slope = min(max((last[1] - rate) / (guess - last[0]), 1e-3), 1.5)
        last = guess, rate
        guess += (rate - bits * (1 - _CLOSE_ENOUGH / 2)) / slope
        if math.isfinite(fits - too_big) and (attempt > 6 or not too_big < guess < fits):
            guess = (fits + too_big) / 2
        elif attempt > 6:
            guess = low if math.isfinite(fits) else high
    return float(2**fits)
