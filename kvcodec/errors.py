"""The exceptions that kvcodec raises on purpose, and the checks that several modules share."""

import math
import numbers


class KVCodecError(ValueError):
    """A refusal. Its message names the cause and, where there is one, the remedy."""


class DamagedDataError(KVCodecError):
    """The fault is in the data itself, and not in the call or the machine."""


class UnknownFormatError(KVCodecError):
    """The data may well be sound, but it takes a newer kvcodec to read it. It must be kept."""


def damaged(what: str) -> KVCodecError:
    return DamagedDataError(f"damaged data: {what}; fetch or compress it again")


def brief(value: object) -> str:
    """Returns `repr(value)`, cut short, since the value may come from a file."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def whole_number(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool):
        if low <= (number := int(value)) <= high:
            return number
    raise KVCodecError(f"{name} must be a whole number from {low} to {high}, not {brief(value)}")


def finite_number(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        try:
            if math.isfinite(value):
                return float(value)
        except OverflowError:  # an integer too large for a float
            pass
    raise KVCodecError(f"{name} must be a finite number, not {brief(value)}")


def positive_number(name: str, value: object) -> float:
    number = finite_number(name, value)
    if number <= 0:
        raise KVCodecError(f"{name} must be positive, not {number:g}")
    return number


def token_range(t0: object, t1: object, tokens: int) -> tuple[int, int]:
    """Checks `[t0, t1)` against `tokens`; None stands for either end."""
    first = whole_number("the token range's start", 0 if t0 is None else t0, 0, tokens)
    return first, whole_number("the token range's end", tokens if t1 is None else t1, first, tokens)
