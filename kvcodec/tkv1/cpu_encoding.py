"""Codes a cache's arrays on the CPU, several at a time, each from a copy in f32."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from kvcodec.coding.sources import Source, Survey
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.runtime.arithmetic import ceil_div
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
        self, request: Request, surveys: Sequence[Survey]
    ) -> Iterator[tuple[Run, list[float]]]:
        """Yields all pieces in order, with the step of each array that starts in them."""
        arrays = list(zip(self.sources, surveys, strict=True))
        return in_order(partial(self._encode, request), arrays, self._together)

    def _encode(self, request: Request, array: tuple[Source, Survey]) -> tuple[Run, list[float]]:
        source, survey = array
        if not (tokens := source.layout.tokens):
            return Run.of([EMPTY_TABLE]), [0]
        x = source.unrotated()
        choice = StepChoice(request, source, survey, float(np.maximum(x.max(), -x.min())))
        statistics = Statistics.of(x, tokens, choice.settings, self._threads_each)
        while True:
            coded = BlockEncoder(choice.settings, statistics, self._threads_each).encode(x)
            if not choice.refine(coded.squared_error):
                break
        table = Header(choice.settings, tokens, coded.channels).to_bytes()
        pieces = np.split(coded.data, coded.ends[PIECE_BLOCKS:-1:PIECE_BLOCKS])
        return Run.of([table, *(piece.data for piece in pieces)]), [choice.settings.step]
