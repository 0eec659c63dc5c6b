"""The probabilities that every substream starts from."""

import math

import numpy as np

from kvcodec.runtime.arrays import Words
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import made_once

CLASSES: int = lib.TKV1_CLASSES
LEVELS: int = lib.TKV1_LEVELS
_ACTIVITY = (0.8, 1.0, 1.4)


def spread_of_class(cls: int) -> float:
    """In steps."""
    return math.pow(2, (cls - 8) / 4)


@made_once
def prior() -> Words:
    """`[class][act][zero, unary × 24, mant × 24]`, each `fast | slow << 16`."""
    # `math` rather than NumPy, whose vectorised exp and pow can differ from libm's last bit.
    chances = []
    for cls in range(CLASSES):
        for activity in _ACTIVITY:
            scale = max(spread_of_class(cls) * activity / math.sqrt(2), 0.05)
            unary = [math.pow(math.exp(-1 / scale), 2**i) for i in range(LEVELS)]
            mant = [odds / (1 + odds) for odds in (0.5, *unary[:-1])]
            chances += [1 - math.exp(-0.5 / scale), *unary, *mant]
    words = np.clip(np.array(chances) * 65536, 64, 65472).astype(np.uint32) * np.uint32(0x10001)
    words.flags.writeable = False
    return words
