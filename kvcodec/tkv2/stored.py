"""Stored pieces, which hold elements as they are, in place of those that coding made larger."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np

from kvcodec.coding.sources import Source
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.runtime.arrays import ITEM_SIZES, Integers, Records, as_bytes
from kvcodec.runtime.device import DeviceBytes
from kvcodec.runtime.native import lib
from kvcodec.tkv2.jobs import Jobs, padded

_ITEM_SIZES = np.array(list(ITEM_SIZES.values()))
_NO_LIMIT = np.iinfo(np.int64).max


def stored_bytes(jobs: Records) -> Integers:
    """Returns the size that each job's piece has if it is stored."""
    elements = jobs["heads"].astype(np.int64) * jobs["tokens"] * jobs["dim"]
    return lib.TKV2_STORED_HEAD + padded(elements * _ITEM_SIZES[jobs["dtype"]])


def never_larger(runs: Iterable[Run], jobs: Jobs, sources: Sequence[Source]) -> Iterator[Run]:
    """Replaces the pieces that came out larger than stored ones would.

    `runs` have a piece for each job, and never end between a table and the piece after it.
    """
    table = jobs.table
    as_stored = stored_bytes(table)
    limits = np.where(jobs.numbers == 0, _NO_LIMIT, as_stored)
    # An array's only piece must also pay for its table, which a stored piece does not need.
    is_alone = table["tokens"] == table["array_tokens"]
    end = 0
    for run in runs:
        first, end = end, end + len(run.sizes)
        costs = np.array(run.sizes)
        costs[1:] += (costs[:-1] - len(EMPTY_TABLE)) * is_alone[first + 1 : end]
        (larger,) = (costs > limits[first:end]).nonzero()
        if not len(larger):
            yield run
            continue
        data = run.data.on_host() if isinstance(run.data, DeviceBytes) else as_bytes(run.data)
        bounds = pairwise(accumulate(run.sizes, initial=0))
        pieces: list[bytes | memoryview] = [data[start:stop].data for start, stop in bounds]
        for index in larger.tolist():
            job = table[first + index]
            elements = sources[job["place"]].elements(int(job["t0"]), int(job["t1"]))
            piece = bytes(lib.TKV2_STORED_HEAD) + elements
            pieces[index] = piece.ljust(as_stored[first + index], b"\0")
            if is_alone[first + index]:
                pieces[index - 1] = EMPTY_TABLE
        yield Run.of(pieces)
