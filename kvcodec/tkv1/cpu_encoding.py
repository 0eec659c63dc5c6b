"""Codes a cache's arrays on the CPU, several at a time, each from a copy in f32."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from kvcodec.coding.placement import slot_map
from kvcodec.coding.small_rows import SurveyedArray
from kvcodec.coding.sources import Source
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Bytes, Records
from kvcodec.runtime.native import lib, pointer
from kvcodec.runtime.threads import in_order
from kvcodec.tkv1.blocks import BlockEncoder
from kvcodec.tkv1.statistics import Statistics
from kvcodec.tkv1.steps import PIECE_BLOCKS, Request, StepChoice
from kvcodec.tkv1.stream import Header

_WORKING_BYTES = 512 << 20  # of f32 copies, over all the arrays being coded at once


class CpuEncoding:
    def __init__(self, sources: Sequence[Source], threads: int) -> None:
        self.sources = sources
        largest = 4 * max(source.layout.size for source in sources)
        self._together = max(min(threads, len(sources), _WORKING_BYTES // (largest or 1)), 1)
        self._threads_each = ceil_div(threads, self._together)

    def runs(
        self, request: Request, arrays: Sequence[SurveyedArray]
    ) -> Iterator[tuple[Run, list[float]]]:
        """Yields all pieces in order, with the step of each array that starts in them."""
        return in_order(partial(self._encode, request), arrays, self._together)

    def read_small_rows(self, rows: Records) -> Bytes:
        """Returns the multiples of SmallRow structs, whose places are the sources' numbers."""
        multiples = np.empty(int(rows["dim"].sum()), np.uint8)
        for index in np.unique(rows["place"]).tolist():
            own, host = rows[rows["place"] == index], self.sources[index].on_host()
            place, slots = host.place, slot_map(host.own_slots)
            lib.read_small_rows(pointer(own), len(own), pointer(place), slots, pointer(multiples))
        return multiples

    def _encode(self, request: Request, array: SurveyedArray) -> tuple[Run, list[float]]:
        source = array.source
        if not (tokens := source.layout.tokens):
            return Run.of([EMPTY_TABLE]), [0]
        x = source.unrotated()
        choice = StepChoice(request, array, float(np.maximum(x.max(), -x.min())))
        statistics = Statistics.of(x, tokens, choice.settings, self._threads_each)
        while True:
            coded = BlockEncoder(choice.settings, statistics, self._threads_each).encode(x)
            if not choice.refine(coded.squared_error):
                break
        table = Header(choice.settings, tokens, coded.channels).to_bytes()
        pieces = np.split(coded.data, coded.ends[PIECE_BLOCKS:-1:PIECE_BLOCKS])
        return Run.of([table, *(piece.data for piece in pieces)]), [choice.settings.step]
