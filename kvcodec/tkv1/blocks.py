"""Drives the C encoder over whole blocks of tokens."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kvcodec.coding.rate import rounded_up
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arrays import Bytes, Floats, Integers
from kvcodec.runtime.native import checked, ffi, lib, pointer
from kvcodec.runtime.threads import in_order, split
from kvcodec.tkv1.settings import LIMIT, Channels, Settings
from kvcodec.tkv1.statistics import Statistics


class Coded(NamedTuple):
    channels: Channels
    data: Bytes  # the substreams, each behind its length
    ends: Integers  # of each block in `data`, after a leading 0
    reach: float  # the largest integer in them, as a share of what it may be
    squared_error: float  # summed over all values, in squared steps; only in the GPU layout


class BlockEncoder(NamedTuple):
    settings: Settings
    statistics: Statistics
    threads: int

    def at_step(self, step: float) -> "BlockEncoder":
        return self._replace(settings=replace(self.settings, step=step))

    def attempt(self, x: Floats, position: int = 0) -> Coded | None:
        """Codes `x`, which starts a block at `position`. None if the step is too small for it."""
        s = self.settings
        base_reach = self.statistics.base_reach(s)
        if base_reach >= 1:
            return None
        channels = self.statistics.channels(s)
        count = s.blocks(x.shape[1]) * s.substreams_per_block
        given = (s.for_c(channels), pointer(x), x.shape[1], position)

        def encode(job: tuple[int, int]) -> tuple[Bytes, Integers, Any] | None:
            ends, tally = np.empty(job[1] - job[0], np.int64), ffi.new("Tkv1Tally*")
            room = (x.size // count + 16) * len(
                ends
            ) + 64 * s.heads * s.hd // s.substreams_per_block
            while True:
                out = np.empty(room, np.uint8)
                status = lib.tkv1_encode(*given, *job, pointer(out), room, pointer(ends), tally)
                if checked(status) != lib.NO_ROOM:
                    return (out[: ends[-1]], ends, tally) if status == lib.DONE else None
                room *= 4

        parts, ends, size, largest = [np.empty(0, np.uint8)], [np.zeros(1, np.int64)], 0, 0
        squared_error = 0
        for result in in_order(encode, split(0, count, x.size, self.threads), self.threads):
            if result is None:
                return None
            parts.append(result[0])
            ends.append(size + result[1])
            size, largest = size + len(result[0]), max(largest, result[2].reach)
            squared_error += result[2].squared_error
        block_ends = np.concatenate(ends)[:: s.substreams_per_block]
        reach = max(base_reach, (largest + 2) / LIMIT)
        return Coded(channels, np.concatenate(parts), block_ends, reach, squared_error / 2**16)

    def encode(self, x: Floats, position: int = 0) -> Coded:
        coded = self.attempt(x, position)
        if coded is None:
            raise KVCodecError(
                f"step {self.settings.step:g} is too small: a value lies 2^24 or more steps out. "
                f"The smallest step that works is {self._smallest_step(x, position):g}"
            )
        return coded

    def safe_step(self, x: Floats) -> float:
        """A step at which no integer can be too large, found without coding."""
        peak = max(float(x.max(initial=0)), -float(x.min(initial=0)))
        peak = max(peak, float(np.abs(self.statistics.mean).max()), 2.0**-120)
        # Rotation adds a factor of sqrt(2), and a prediction of the other sign one of 2.
        return 4 * peak * self.settings.sink_div / LIMIT

    def _smallest_step(self, x: Floats, position: int) -> float:
        """Integers grow as the step shrinks, so each trial tells how much further it can go."""
        works = max(self.safe_step(x), self.settings.step)
        while (coded := self.at_step(works).attempt(x, position)) is None:
            works *= 2
        fails = self.settings.step
        while coded.reach < 0.999 and works > 1.001 * fails:
            step = works * coded.reach * 1.0001
            step = step if step > fails else math.sqrt(works) * math.sqrt(fails)
            if (trial := self.at_step(step).attempt(x, position)) is None:
                fails = step
            else:
                works, coded = step, trial
        works = rounded_up(works)
        while self.at_step(works).attempt(x, position) is None:
            works = rounded_up(works * 1.01)
        return works
