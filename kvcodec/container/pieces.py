"""Which pieces a selection needs, and whether they pass their checksums."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvcodec.container.header import checksum
from kvcodec.container.selection import Selection, derived
from kvcodec.errors import damaged
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.threads import in_order, split

_MAX_CHECKSUM_THREADS = 4  # more only wait for memory and the GIL
_BYTES_PER_VALUE_OF_WORK = 128  # hashing so many takes about as long as `split` allows for a value


class StoredRun(NamedTuple):
    """Needed pieces that lie back to back in one chunk."""

    chunk: int
    first: int
    end: int


class NeededPieces(NamedTuple):
    """The pieces that a selection needs. Their *numbers* count through all its chunks."""

    numbers: Integers  # in the order in which they are brought to the decoder
    chunk_starts: list[int]  # the number of each chunk's first piece, and lastly the count of all
    runs: list[StoredRun]
    run_starts: Integers  # where each run starts in `numbers`, and lastly the length of that

    @staticmethod
    def of(numbers: Integers, chunk_starts: list[int]) -> "NeededPieces":
        starts_a_run = (np.diff(numbers, prepend=-2) != 1) | np.isin(numbers, chunk_starts)
        run_starts = np.append(np.flatnonzero(starts_a_run), len(numbers))
        located = (_locate(chunk_starts, number) for number in numbers[run_starts[:-1]].tolist())
        counted = zip(located, np.diff(run_starts).tolist(), strict=True)
        runs = [StoredRun(chunk, first, first + count) for (chunk, first), count in counted]
        return NeededPieces(numbers, chunk_starts, runs, run_starts)

    def picked(self, of_chunks: Sequence[Records]) -> Records:
        """Takes something for each piece of each chunk, and returns that of the needed ones."""
        bounds = zip(of_chunks, self.chunk_starts, self.chunk_starts[1:], strict=False)
        return np.concatenate([each[: end - first] for each, first, end in bounds])[self.numbers]


@derived
def needed_pieces(selection: Selection) -> NeededPieces:
    """Finds those of a coder that has a table piece, and pieces of tokens, for each array."""
    chunk_starts = [0, *accumulate(header.first_pieces[-1] for header in selection.headers)]
    whole = selection.whole
    if (selection.tokens, len(selection.layers)) == (whole.tokens, len(whole.keys)):
        numbers = np.arange(chunk_starts[-1])  # with the tables of empty arrays, which lack spans
    else:  # each span needs its table, and the pieces that hold its tokens
        spans = selection.spans().table
        tables = np.array(chunk_starts)[spans["chunk"]] + spans["table_piece"]
        skipped = spans["t0"] // spans["piece_tokens"]
        counts = 1 + ceil_div(spans["t1"], spans["piece_tokens"]) - skipped
        firsts = counts.cumsum() - counts
        numbers = np.arange(counts.sum()) + np.repeat(tables + skipped - firsts, counts)
        numbers[firsts] = tables
    return NeededPieces.of(numbers, chunk_starts)


def piece_sizes(selection: Selection, needed: NeededPieces) -> Integers:
    """Returns the size of each needed piece."""
    return needed.picked([stored.sizes for stored in selection.containers])


def verify_pieces(selection: Selection, needed: NeededPieces, threads: int) -> None:
    """Checks the needed pieces on the CPU."""
    threads = min(threads, _MAX_CHECKSUM_THREADS)

    def checksums(job: tuple[int, int]) -> list[int]:
        located = (_locate(needed.chunk_starts, n) for n in needed.numbers[slice(*job)].tolist())
        return [checksum(selection.containers[c].pieces(i, i + 1).data) for c, i in located]

    work = int(piece_sizes(selection, needed).sum()) // _BYTES_PER_VALUE_OF_WORK
    jobs = split(0, len(needed.numbers), work, threads)
    found = [value for values in in_order(checksums, jobs, threads) for value in values]
    require_checksums(selection, needed, np.array(found, np.uint64))


def require_checksums(selection: Selection, needed: NeededPieces, found: Records) -> None:
    """`found` has the checksum that was computed for each needed piece."""
    containers = selection.containers
    wrong = needed.numbers[found != needed.picked([stored.checksums for stored in containers])]
    if len(wrong):
        chunk, piece = _locate(needed.chunk_starts, int(wrong[0]))
        name = selection.headers[chunk].piece_name(piece)
        where = f" in chunk {chunk}" if len(containers) > 1 else ""
        raise damaged(f"a piece of {name}{where} fails its checksum")


def _locate(chunk_starts: list[int], number: int) -> tuple[int, int]:
    """Returns the chunk that has a piece, and the piece's number in that chunk."""
    chunk = bisect_right(chunk_starts, number) - 1
    return chunk, number - chunk_starts[chunk]
