"""Measures each channel once, and turns that into channel tables for any step.

The arithmetic is that of docs/formats/tkv1.md ("Statistics"), to the last bit.
"""

from typing import NamedTuple

import numpy as np

from kvcodec.runtime.arrays import Bytes, Doubles, Floats
from kvcodec.runtime.native import checked, ffi, lib, pointer
from kvcodec.runtime.threads import in_order, split
from kvcodec.tkv1.settings import LIMIT, Channels, Settings
from kvcodec.tkv2.cpu import chosen_path

_MAX_CPU_MU = 2.0**62  # a mean in the CPU layout must fit int64 with room to spare


class Statistics(NamedTuple):
    """The AR(1) model of each channel, as arrays of `heads * hd`."""

    mean: Doubles
    variance: Doubles  # of the prediction's residual
    rho: Bytes  # the coefficient, in sixteenths

    @staticmethod
    def of(x: Floats, counted: int, settings: Settings, threads: int) -> "Statistics":
        """Measures the first `counted` tokens of `x`. If there are none, everything is zero."""
        heads, tokens, hd = x.shape
        mean, c0, c1 = np.zeros((3, heads * hd))
        if not counted:
            return Statistics(mean, c0, np.zeros(heads * hd, np.uint8))
        given = (chosen_path(), settings.for_c(), pointer(x), tokens, counted)

        def add_up(job: tuple[int, int]) -> None:
            checked(lib.tkv1_sums(*given, *job, pointer(mean), pointer(c0), pointer(c1)))

        # Each job computes every token's angles, so there is at most one job for each thread.
        # `split` makes a job of every 2^15 values.
        list(in_order(add_up, split(0, heads, min(x.size, threads << 15), threads), threads))
        variance, rho = np.empty(len(mean)), np.empty(len(mean), np.uint8)
        sums = ffi.new("Tkv1Sums*", {"c0": pointer(c0), "c1": pointer(c1), "counted": counted})
        stream = (settings.heads, settings.hd, bool(settings.ar), settings.kind == "k")
        lib.tkv1_fit(sums, *stream, pointer(variance), pointer(rho))
        return Statistics(mean, variance, rho)

    def base_reach(self, settings: Settings) -> float:
        """Gives the largest `mu` at this step, as a share of the largest that the format holds."""
        unit = settings.unit if settings.gpu else settings.step
        largest = float(np.abs(self.mean).max()) / unit if unit else np.inf
        return (largest + 0.5) / LIMIT if settings.gpu else largest / _MAX_CPU_MU

    def channels(self, settings: Settings) -> Channels:
        """Makes the channel tables for this step, at which `base_reach` must be below 1."""
        count, unit = len(self.mean), settings.unit if settings.gpu else settings.step
        mu, cls = np.empty(count, np.int64), np.empty(count, np.uint8)
        given = (pointer(self.mean), pointer(self.variance), count, settings.step, unit)
        lib.tkv1_channels(*given, pointer(mu), pointer(cls))
        return Channels(mu=mu, rho=self.rho, cls=cls)
