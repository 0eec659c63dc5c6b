"""From the user's setting to a quantiser step: the rules that every coder follows."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kvcodec.errors import KVCodecError, positive_number

DEFAULT_ERROR = 0.07  # which moves a model's predictions less than an fp8 cache does
DEFAULT_KL = 0.004  # with a profile; about that of an fp8 cache
SINKS = 4  # these first positions draw most attention, so get a finer step and no say in the spread
SINK_DIV = 16  # how many times finer

_BUDGET_TOLERANCE = 0.004  # the search for `bits` ends once it leaves less than this share unused
_MAX_ATTEMPTS, _SECANT_ATTEMPTS = 40, 7  # after the latter, it bisects
_MIN_OCTAVES = 1e-3  # it also ends once a value that fits and one that does not are this close
# These caps keep one wild measurement from misleading it. A slope is in bits for each doubling.
_MAX_EXCESS_BITS, _MIN_SLOPE, _MAX_SLOPE = 8, 1e-3, 1.5


class Setting(NamedTuple):
    name: str  # "error", "bits", "max_error", "kl" or "lossless"
    value: float

    @staticmethod
    def one_of(lossless: bool = False, **values: float | None) -> "Setting | None":
        """Returns the setting that is given, if any, and refuses two."""
        given = [Setting(n, positive_number(n, v)) for n, v in values.items() if v is not None]
        if lossless:
            given.append(Setting("lossless", True))
        if len(given) > 1:
            raise KVCodecError(f"{given[0].name} and {given[1].name} exclude each other; give one")
        return given[0] if given else None

    def at(self, error: float | None) -> "Setting":
        """The setting to code with. `bits` is served by the `error` that its search is trying."""
        return self if error is None else Setting("error", error)


DEFAULT_SETTING = Setting("error", DEFAULT_ERROR)


def step_for_error(error: float, spread: float) -> float:
    """Rounding to a step makes errors whose RMS is the step over the root of 12."""
    return error * math.sqrt(12) * spread


def step_for_max_error(max_error: float, peak: float, rotated: bool) -> float:
    """Leaves room for f32's rounding of values up to `peak`, so the result can be negative.

    A value is off by half a step at most. RoPE mixes two, which can add up to √2 times that.
    """
    margin = peak * (2.0**-20 if rotated else 2.0**-22)
    return (max_error - margin) * (math.sqrt(2) if rotated else 2) * (1 - 2.0**-20)


def rounded_up(number: float) -> float:
    """Rounds up to four digits, so that a figure in a message works when it is typed back in."""
    unit = 10.0 ** (math.floor(math.log10(number)) - 3)
    return float(f"{(math.floor(number / unit) + 1) * unit:.4g}")


class Knob(NamedTuple):
    """A number that makes coding coarser as it grows, with rough figures to start a search from."""

    finest: float
    coarsest: float
    usual: float
    usual_bits: float  # per value, at `usual`
    bits_per_doubling: float  # that a doubling of the number saves


ERROR_KNOB = Knob(1e-7, 1e3, usual=DEFAULT_ERROR, usual_bits=3.9, bits_per_doubling=1)


class TooFine(KVCodecError):
    """An encoder's numbers would overflow at this value of its knob. A coarser one may do."""

    def __init__(self) -> None:
        super().__init__(
            "this setting is too fine for the profile, or the cache too unlike its model's"
        )


def finest_within(size_at: Callable[[float], float], bits: float, values: int, knob: Knob) -> float:
    """Returns about the finest value of a knob at which `size_at` is within `bits` per value.

    The rate is nearly linear in the knob's logarithm, so this is the secant method on that.
    """
    if not values:
        raise KVCodecError("a cache of zero tokens has no bits per value; use another setting")
    budget = bits * values / 8
    fits, too_big = math.inf, -math.inf  # the closest guesses so far on either side
    low, high = math.log2(knob.finest), math.log2(knob.coarsest)
    last_guess, last_rate, slope = 0.0, 0.0, knob.bits_per_doubling
    guess = math.log2(knob.usual) + (knob.usual_bits - bits) / slope
    for attempt in range(_MAX_ATTEMPTS):
        guess = min(max(guess, low), high)
        size = size_at(2**guess)
        if size <= budget:
            fits = guess
            if size >= budget * (1 - _BUDGET_TOLERANCE) or guess == low:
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
        if fits - too_big < _MIN_OCTAVES:
            break
        rate = min(8 * size / values, bits + _MAX_EXCESS_BITS)
        if attempt:
            slope = min(max((last_rate - rate) / (guess - last_guess), _MIN_SLOPE), _MAX_SLOPE)
        last_guess, last_rate = guess, rate
        guess += (rate - bits * (1 - _BUDGET_TOLERANCE / 2)) / slope
        is_slow = attempt >= _SECANT_ATTEMPTS
        if math.isfinite(fits - too_big) and (is_slow or not too_big < guess < fits):
            guess = (fits + too_big) / 2
        elif is_slow:
            guess = low if math.isfinite(fits) else high
    return float(2**fits)
