"""The probabilities that every substream starts from. They are part of the format.

A residual is taken to follow a Laplace distribution, whose deviation is that of its channel's class
times a factor for the channel's activity. Each model starts at the probability that this gives to
its binary decision (gpu/tkv1/tables.h). All the constants here are the crate's.
"""

import math

import numpy as np

from kvcodec.runtime.arrays import Words
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import made_once

CLASSES: int = lib.TKV1_CLASSES
LEVELS: int = lib.TKV1_LEVELS
_ACTIVITY = (0.8, 1.0, 1.4)  # the factors after a residual of 0, of ±1, and of anything larger
_MIN_SCALE = 0.05  # in steps; narrower distributions are widened to this
_CLAMP = (64, 65472)  # in 65536ths; no model starts out surer than 1 in 1,024


def spread_of_class(cls: int) -> float:
    """Gives the deviation of a class's residuals, in steps. Four classes make an octave."""
    return math.pow(2, (cls - 8) / 4)


@made_once
def prior() -> Words:
    """Gives `[class][activity][zero, unary × 24, mant × 24]`, each as `fast | slow << 16`."""
    # This uses `math`, not NumPy, whose vectorised exp and pow can differ from libm's last bit.
    probabilities = []
    for cls in range(CLASSES):
        for activity in _ACTIVITY:
            scale = max(spread_of_class(cls) * activity / math.sqrt(2), _MIN_SCALE)
            unary = [math.pow(math.exp(-1 / scale), 2**i) for i in range(LEVELS)]
            mant = [odds / (1 + odds) for odds in (0.5, *unary[:-1])]
            probabilities += [1 - math.exp(-0.5 / scale), *unary, *mant]
    counters = np.clip(np.array(probabilities) * 65536, *_CLAMP).astype(np.uint32)
    words = counters | counters << np.uint32(16)
    words.flags.writeable = False
    return words
