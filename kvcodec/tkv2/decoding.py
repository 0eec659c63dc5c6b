"""What decoding involves on either device: the jobs, and their pieces' sizes, checked."""

from typing import NamedTuple

import numpy as np

from kvcodec.container import EMPTY_TABLE
from kvcodec.container.pieces import needed_pieces
from kvcodec.container.selection import Selection, derived
from kvcodec.errors import KVCodecError, damaged
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.tkv2.encoding import MAX_PIECE_BYTES
from kvcodec.tkv2.jobs import BLOCK, JOB, LANES, Jobs, make_jobs, padded
from kvcodec.tkv2.stored import stored_bytes


class DecodingJobs(NamedTuple):
    """The jobs of a selection. Pieces are numbered by their order among the needed ones."""

    jobs: Jobs
    lossless: bool
    pieces: Integers  # the piece of each job
    tables: Integers  # the table piece of each job
    min_sizes: Integers  # the fewest bytes that each piece can have

    def table_for(self, offsets: Integers, sizes: Integers) -> Records:
        """Returns the job table for pieces that lie at these offsets."""
        table = self.jobs.table.view(np.uint8).copy().view(JOB)  # faster than copying records
        table["piece"], table["piece_bytes"] = offsets[self.pieces], sizes[self.pieces]
        table["table"], table["table_bytes"] = offsets[self.tables], sizes[self.tables]
        return table


@derived
def decoding_jobs(selection: Selection) -> DecodingJobs:
    if any(header.piece_tokens % BLOCK for header in selection.headers):
        raise damaged("its pieces are not of whole TKV2 blocks")
    lossless = {"lossless" in header.setting for header in selection.headers}
    if len(lossless) > 1:
        raise KVCodecError("some chunks are lossless and some are not; decode them separately")
    spans, needed = selection.spans(), needed_pieces(selection)
    jobs = make_jobs(spans, with_tables=False, rotate=True)
    if jobs.first_tiles[-1] >= 2**31:
        raise KVCodecError("this is too much for one decode; take fewer tokens or layers")
    span_tables = np.array(needed.chunk_starts)[spans.table["chunk"]] + spans.table["table_piece"]
    tables = np.searchsorted(needed.numbers, span_tables[jobs.spans])
    pieces = np.searchsorted(needed.numbers, span_tables[jobs.spans] + jobs.numbers)

    # A coded piece has at least a word for each tile in its directory, and each rANS state.
    lanes = jobs.table["heads"].astype(np.int64) * jobs.table["quads"]
    blocks = ceil_div(jobs.table["tokens"].astype(np.int64), BLOCK)
    directory_and_states = padded(4 * blocks * ceil_div(lanes, LANES)) + 4 * blocks * lanes
    min_sizes = np.full(len(needed.numbers), len(EMPTY_TABLE))
    min_sizes[pieces] = np.minimum(directory_and_states, stored_bytes(jobs.table))
    return DecodingJobs(jobs, lossless.pop(), pieces, tables, min_sizes)


def checked_offsets(sizes: Integers, min_sizes: Integers) -> Integers:
    """Returns where each piece starts if they lie back to back, and lastly where they end."""
    # The mask refuses a size that is too large, or not aligned.
    if np.count_nonzero(sizes < min_sizes) or np.count_nonzero(sizes & ~MAX_PIECE_BYTES):
        raise damaged("a piece's size cannot be that of the values it claims")
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.add.accumulate(sizes, out=offsets[1:])
    return offsets
