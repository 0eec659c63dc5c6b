"""Runs the C encoder over whole blocks of tokens, and finds a step that works when one does not."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kvcodec.coding.rate import rounded_up
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Bytes, Floats, Integers
from kvcodec.runtime.native import checked, ffi, lib, pointer
from kvcodec.runtime.threads import in_order
from kvcodec.tkv1.bundles import split_lanes
from kvcodec.tkv1.settings import LIMIT, Channels, Settings
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv2.cpu import chosen_path

# The search for the smallest step ends within the first ratio of it. Its trials stay the second
# above their estimate, and it backs off by the third if the rounded result fails.
_CLOSE_ENOUGH, _TRIAL_MARGIN, _BACK_OFF = 1.001, 1.0001, 1.01
TALLIES_PER_SQUARED_STEP = 2**16  # a Tkv1Tally counts squared errors in such small parts


class Coded(NamedTuple):
    """The substreams of some blocks, and the channel tables that they were coded with."""

    channels: Channels
    data: Bytes  # the substreams, each behind its length
    ends: Integers  # where each block ends in `data`, after a leading 0
    reach: float  # the largest integer, as a share of the largest that the format can hold
    squared_error: float  # the sum over all values, in squared steps; only in the GPU layout


class BlockEncoder(NamedTuple):
    """Codes blocks with fixed statistics, at the step of its settings."""

    settings: Settings
    statistics: Statistics
    threads: int

    def at_step(self, step: float) -> "BlockEncoder":
        return self._replace(settings=replace(self.settings, step=step))

    def attempt(self, x: Floats, position: int = 0) -> Coded | None:
        """Codes `x`, which starts a block at `position`, or gives None if the step is too small."""
        s = self.settings
        base_reach = self.statistics.base_reach(s)
        if base_reach >= 1:
            return None
        channels = self.statistics.channels(s)
        count = s.blocks(x.shape[1]) * s.substreams_per_block
        given = (chosen_path(), s.for_c(channels), pointer(x), x.shape[1], position)
        # The C code wants room for a token at its very worst, 40 bytes a value, before each token.
        spare = 64 * s.heads * s.hd // s.substreams_per_block

        def encode(job: tuple[int, int]) -> tuple[Bytes, Integers, int, int] | None:
            ends = np.empty(job[1] - job[0], np.int64)
            # The first guess is a byte a value, and 16 for each substream's length and last bytes.
            room = (x.size // count + 16) * len(ends) + spare
            while True:
                out, tally = np.empty(room, np.uint8), ffi.new("Tkv1Tally*")
                status = lib.tkv1_encode(*given, *job, pointer(out), room, pointer(ends), tally)
                if checked(status) == lib.DONE:
                    return out[: ends[-1]], ends, tally.reach, tally.squared_error
                if status != lib.NO_ROOM:
                    return None
                room *= 4

        parts, ends, largest, error = [np.empty(0, np.uint8)], [np.zeros(1, np.int64)], 0, 0
        jobs = split_lanes(0, count, x.size, self.threads, gpu=s.gpu)
        for result in in_order(encode, jobs, self.threads):
            if result is None:
                return None
            part, part_ends, part_largest, part_error = result
            parts.append(part)
            ends.append(ends[-1][-1] + part_ends)
            largest, error = max(largest, part_largest), error + part_error
        block_ends = np.concatenate(ends)[:: s.substreams_per_block]
        reach = max(base_reach, (largest + 2) / LIMIT)  # with a margin for rounding
        squared_error = error / TALLIES_PER_SQUARED_STEP
        return Coded(channels, np.concatenate(parts), block_ends, reach, squared_error)

    def encode(self, x: Floats, position: int = 0) -> Coded:
        """Works like `attempt`, but a step that is too small raises, naming one that works."""
        coded = self.attempt(x, position)
        if coded is None:
            raise KVCodecError(
                f"step {self.settings.step:g} is too small: a value lies 2^24 or more steps out. "
                f"The smallest step that works is {self._smallest_step(x, position):g}"
            )
        return coded

    def safe_step(self, x: Floats) -> float:
        """Finds a step at which no integer can be too large, without coding anything."""
        peak = max(float(x.max(initial=0)), -float(x.min(initial=0)))
        # The floor keeps the unit, an f32, above 0 when everything is zero.
        peak = max(peak, float(np.abs(self.statistics.mean).max()), 2.0**-120)
        # Rotation adds a factor of sqrt(2), and a prediction of the other sign one of 2.
        return 4 * peak * self.settings.sink_div / LIMIT

    def _smallest_step(self, x: Floats, position: int) -> float:
        """Searches for the smallest step that works, and rounds it up for printing.

        Integers grow as the step shrinks, so each trial's `reach` tells how much further the step
        can go. The next trial stops just short of that, or bisects if that is known to fail.
        """
        works = max(self.safe_step(x), self.settings.step)
        while (coded := self.at_step(works).attempt(x, position)) is None:
            works *= 2
        fails = self.settings.step
        while coded.reach * _CLOSE_ENOUGH < 1 and works > _CLOSE_ENOUGH * fails:
            step = works * coded.reach * _TRIAL_MARGIN
            step = step if step > fails else math.sqrt(works) * math.sqrt(fails)
            if (trial := self.at_step(step).attempt(x, position)) is None:
                fails = step
            else:
                works, coded = step, trial
        works = rounded_up(works)
        # Predictions differ from step to step, so a slightly larger step can still fail.
        while self.at_step(works).attempt(x, position) is None:
            works = rounded_up(works * _BACK_OFF)
        return works
