"""Channel statistics: measured once, then turned into tables for any step."""

from typing import NamedTuple

import numpy as np

from kvcodec.runtime.arrays import Bytes, Doubles, Floats
from kvcodec.runtime.native import checked, lib, pointer
from kvcodec.runtime.threads import in_order, split
from kvcodec.tkv1.settings import LIMIT, Channels, Settings

_MOST_REAL_MU = 2.0**62


def _round(x: Doubles) -> Doubles:
    """Halves go away from zero."""
    whole = np.trunc(x)
    return whole + np.trunc(2 * (x - whole))


class Statistics(NamedTuple):
    mean: Doubles
    variance: Doubles  # of the prediction's residual
    rho: Bytes

    @staticmethod
    def of(x: Floats, counted: int, settings: Settings, threads: int) -> "Statistics":
        """From the first `counted` tokens; all zero if there are none."""
        heads, tokens, hd = x.shape
        mean, c0, c1 = np.zeros((3, heads * hd))
        if not counted:
            return Statistics(mean, c0, np.zeros(heads * hd, np.uint8))
        given = (settings.for_c(), pointer(x), tokens, counted)

        def add_up(job: tuple[int, int]) -> None:
            checked(lib.tkv1_sums(*given, *job, pointer(mean), pointer(c0), pointer(c1)))

        # Few jobs, since each works out every token's angles for itself.
        list(in_order(add_up, split(0, heads, min(x.size, threads << 15), threads), threads))
        correlation = np.divide(c1, c0, out=np.zeros_like(c0), where=(c0 != 0) & bool(settings.ar))
        rho = np.clip(_round(correlation * 16), 0, 15)
        variance = c0 / counted * np.maximum(1 - (rho / 16) * (rho / 16), 0.05)
        if settings.kind == "k":
            halves = variance.reshape(heads, 2, hd // 2)
            variance = (0.5 * (halves + halves[:, ::-1])).reshape(-1)
        return Statistics(mean, variance, rho.astype(np.uint8))

    def base_reach(self, settings: Settings) -> float:
        """The largest `mu` as a share of what it may be."""
        unit = settings.unit if settings.gpu else settings.step
        largest = float(np.abs(self.mean).max()) / unit if unit else np.inf
        return (largest + 0.5) / LIMIT if settings.gpu else largest / _MOST_REAL_MU

    def channels(self, settings: Settings) -> Channels:
        """`base_reach` must be below 1."""
        cls = np.empty(len(self.mean), np.uint8)
        lib.tkv1_classes(pointer(self.variance), len(cls), settings.step, pointer(cls))
        mu = _round(self.mean / (settings.unit if settings.gpu else settings.step))
        return Channels(mu.astype(np.int64), self.rho, cls)
