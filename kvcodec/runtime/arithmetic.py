"""Integer arithmetic that works alike on Python numbers and on NumPy arrays."""

from typing import TypeVar

import numpy as np
import numpy.typing as npt

Whole = TypeVar("Whole", int, npt.NDArray[np.int64])


def ceil_div(dividend: Whole, divisor: Whole | int) -> Whole:
    return -(-dividend // divisor)


def round_up(number: Whole, multiple: int) -> Whole:
    return ceil_div(number, multiple) * multiple


def even_share(total: int, most: int) -> int:
    """Returns the size that cuts `total` into the fewest parts of at most `most`, evenly."""
    return ceil_div(total, ceil_div(total, most))
