"""Stored pieces, which hold elements as they are, in place of those that coding made larger."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import numpy as np
import numpy.typing as npt

from kvcodec.coding.sources import Source
from kvcodec.container import EMPTY_TABLE, Run
from kvcodec.runtime.arrays import ITEM_SIZES, Integers, Records, as_bytes
from kvcodec.runtime.device import DeviceBytes
from kvcodec.runtime.native import lib
from kvcodec.tkv2.jobs import Jobs, max_table_bytes, padded

_ITEM_SIZES = np.array(list(ITEM_SIZES.values()))


def stored_bytes(jobs: Records) -> Integers:
    """Returns the size that each job's piece has if it is stored."""
    elements = jobs["heads"].astype(np.int64) * jobs["tokens"] * jobs["dim"]
    return lib.TKV2_STORED_HEAD + padded(elements * _ITEM_SIZES[jobs["dtype"]])


def outgrown(sizes: Integers, jobs: Jobs, first_job: int) -> npt.NDArray[np.bool_]:
    """Tells which pieces, from that of `first_job` on, are larger than stored ones would be."""
    own = slice(first_job, first_job + len(sizes))
    table, costs = jobs.table[own], sizes.copy()
    # An array's only piece must also pay for its table, which a stored piece does not need.
    costs[1:] += (sizes[:-1] - len(EMPTY_TABLE)) * _is_alone(table)[1:]
    return (jobs.numbers[own] > 0) & (costs > stored_bytes(table))


def _is_alone(jobs: Records) -> npt.NDArray[np.bool_]:
    return jobs["tokens"] == jobs["array_tokens"]


def never_larger(runs: Iterable[Run], jobs: Jobs, sources: Sequence[Source]) -> Iterator[Run]:
    """Replaces the pieces that came out larger than stored ones would.

    `runs` have a piece for each job, and never end between a table and the piece after it.
    """
    table, end = jobs.table, 0
    # Nearly all pieces are so much smaller that one comparison shows it, while a GPU waits.
    largest_tables = max_table_bytes(table["heads"].astype(np.int64) * table["quads"])
    safe_sizes = np.where(jobs.numbers > 0, stored_bytes(table) - largest_tables, largest_tables)
    limits = safe_sizes.tolist()
    for run in runs:
        first, end = end, end + len(run.sizes)
        if all(map(operator.le, run.sizes, limits[first:end])):
            yield run
            continue
        (larger,) = outgrown(np.array(run.sizes), jobs, first).nonzero()
        if not len(larger):
            yield run
            continue
        data = run.data.on_host() if isinstance(run.data, DeviceBytes) else as_bytes(run.data)
        bounds = pairwise(accumulate(run.sizes, initial=0))
        pieces: list[bytes | memoryview] = [data[start:stop].data for start, stop in bounds]
        as_stored, is_alone = stored_bytes(table[first:end]), _is_alone(table[first:end])
        for index in larger.tolist():
            job = table[first + index]
            elements = sources[job["place"]].elements(int(job["t0"]), int(job["t1"]))
            piece = bytes(lib.TKV2_STORED_HEAD) + elements
            pieces[index] = piece.ljust(as_stored[index], b"\0")
            if is_alone[index]:
                pieces[index - 1] = EMPTY_TABLE
        yield Run.of(pieces)
