"""Which stored pieces a decode needs, checked against the shapes, and the jobs for them."""

from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvcodec.coding.placement import PAIR
from kvcodec.container import EMPTY_TABLE, Header
from kvcodec.container.selection import Extent, Selection
from kvcodec.errors import KVCodecError, damaged
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.tkv2.encoding import MAX_PIECE_BYTES
from kvcodec.tkv2.jobs import (
    BLOCK,
    FACTS,
    JOB,
    LANES,
    Jobs,
    Stretch,
    jobs_of,
    padded,
    tabulate,
)
from kvcodec.tkv2.stored import stored_bytes


class _Outline(NamedTuple):
    """All that follows from the headers. Pieces are numbered as in `Extent.pieces`."""

    jobs: Jobs
    lossless: bool
    pieces: Integers  # each job's
    tables: Integers  # each job's table piece
    least_bytes: Integers  # of each piece


@lru_cache(maxsize=1024)
def _whole_arrays(header: Header) -> tuple[Integers, bytes]:
    stretches = [Stretch(a, 0, a.tokens, header.piece_tokens, 0, 0) for a in header.layout.arrays]
    facts, pairs = tabulate(stretches, with_tables=False, rotate=True)
    return facts, pairs.tobytes()


def _jobs(extent: Extent) -> Jobs:
    """From what is kept for each header, since a server joins them in ever new ways."""
    each, pairs = zip(*map(_whole_arrays, extent.headers), strict=True)
    distinct = list(dict.fromkeys(pairs))
    starts = dict(zip(distinct, accumulate(map(len, distinct), initial=0), strict=False))
    spans = extent.spans
    facts = np.array(each)[spans.chunk, spans.array]
    for name in ("t0", "t1", "place", "row"):
        facts[:, FACTS.index(name)] = getattr(spans, name)
    offsets = np.array([starts[own] // PAIR.itemsize for own in pairs])
    facts[:, FACTS.index("pairs")] += offsets[spans.chunk]
    return jobs_of(facts, np.frombuffer(bytearray().join(distinct), PAIR), with_tables=False)


@lru_cache(maxsize=64)
def _outline(extent: Extent) -> _Outline:
    if any(header.piece_tokens % BLOCK for header in extent.headers):
        raise damaged("its pieces are not of whole TKV2 blocks")
    lossless = {"lossless" in header.setting for header in extent.headers}
    if len(lossless) > 1:
        raise KVCodecError("some chunks are lossless and some are not; decode them separately")
    jobs = _jobs(extent)
    if jobs.first_tiles[-1] >= 2**31:
        raise KVCodecError("this is too much for one decode; take fewer tokens or layers")
    firsts = extent.table_pieces
    tables = np.searchsorted(extent.pieces, firsts[jobs.stretches])
    pieces = np.searchsorted(extent.pieces, firsts[jobs.stretches] + jobs.numbers)
    lanes = jobs.table["heads"].astype(np.int64) * jobs.table["quads"]
    blocks = -(-jobs.table["tokens"].astype(np.int64) // BLOCK)
    least_bytes = np.full(len(extent.pieces), len(EMPTY_TABLE))
    directory_and_states = padded(4 * blocks * -(-lanes // LANES)) + 4 * blocks * lanes
    least_bytes[pieces] = np.minimum(directory_and_states, stored_bytes(jobs.table))
    return _Outline(jobs, lossless.pop(), pieces, tables, least_bytes)


class Reading:
    """The needed pieces, as if they lay back to back.

    Attributes:
        offsets: where each starts, and lastly their size together.
        runs: (chunk, first piece, end piece) for each stretch of them that is stored in one piece.
        run_starts: each run's first piece among the needed ones, and lastly their number.
    """

    def __init__(self, selection: Selection) -> None:
        self._outline = outline = _outline(selection.extent)
        self.jobs, self.lossless = outline.jobs, outline.lossless
        self.tables = outline.tables
        self.runs, self.run_starts = selection.extent.runs, selection.extent.run_starts
        self.sizes = sizes = selection.sizes()
        if ((sizes < outline.least_bytes) | (sizes & ~MAX_PIECE_BYTES != 0)).any():
            raise damaged("a piece's size cannot be that of the values it claims")
        self.offsets: Integers = np.zeros(len(sizes) + 1, np.int64)
        sizes.cumsum(out=self.offsets[1:])

    def job_table(self, offsets: Integers) -> Records:
        """For pieces that lie at these offsets."""
        table = self.jobs.table.view(np.uint8).copy().view(JOB)
        pieces, tables = self._outline.pieces, self._outline.tables
        table["piece"], table["piece_bytes"] = offsets[pieces], self.sizes[pieces]
        table["table"], table["table_bytes"] = offsets[tables], self.sizes[tables]
        return table
