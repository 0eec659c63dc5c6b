"""From the user's setting to a quantiser step: the rules that every coder follows."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kvcodec.errors import KVCodecError, positive_number

DEFAULT_ERROR = 0.07
DEFAULT_KL = 0.004  # with a profile; about fp8's
SINKS = 4  # positions that get a finer step, and no say in the spread
SINK_DIV = 16

_CLOSE_ENOUGH = 0.004


class Setting(NamedTuple):
    name: str  # "error", "bits", "max_error", "kl" or "lossless"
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


class Scale(NamedTuple):
    """A knob that makes coding coarser, with rough figures to start a search from."""

    finest: float
    coarsest: float
    usual: float
    usual_bits: float
    bits_per_doubling: float


ERRORS = Scale(1e-7, 1e3, DEFAULT_ERROR, 3.9, 1)
STEPS = Scale(2**-10, 2**10, 1, 1.1, 0.6)  # of a profile


class TooFine(KVCodecError):
    def __init__(self) -> None:
        super().__init__(
            "this setting is too fine for the profile, or the cache too unlike its model's"
        )


def finest_within(
    size_at: Callable[[float], float], bits: float, values: int, scale: Scale
) -> float:
    """About the finest value of a knob at which `size_at` is within `bits` per value."""
    if not values:
        raise KVCodecError("a cache of zero tokens has no bits per value; use another setting")
    budget = bits * values / 8
    fits, too_big = math.inf, -math.inf  # bounds on its log2
    low, high = math.log2(scale.finest), math.log2(scale.coarsest)
    last, slope = None, scale.bits_per_doubling
    guess = math.log2(scale.usual) + (scale.usual_bits - bits) / slope
    for attempt in range(40):
        guess = min(max(guess, low), high)
        size = size_at(2**guess)
        if size <= budget:
            fits = guess
            if size >= budget * (1 - _CLOSE_ENOUGH) or guess == low:
                break
        elif guess == high:
            if math.isinf(size):
                raise TooFine
            raise KVCodecError(
                f"{bits:g} bits per value cannot be met: with its tables, this cache needs at "
                f"least {rounded_up(8 * size / values):g}"
            )
        else:
            too_big = guess
        if fits - too_big < 1e-3:
            break
        rate = min(8 * size / values, bits + 8)
        if last is not None:
            slope = min(max((last[1] - rate) / (guess - last[0]), 1e-3), 1.5)
        last = guess, rate
        guess += (rate - bits * (1 - _CLOSE_ENOUGH / 2)) / slope
        if math.isfinite(fits - too_big) and (attempt > 6 or not too_big < guess < fits):
            guess = (fits + too_big) / 2
        elif attempt > 6:
            guess = low if math.isfinite(fits) else high
    return float(2**fits)
