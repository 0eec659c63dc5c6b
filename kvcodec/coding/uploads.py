"""How the pieces of a decode are cut into uploads, and those into copies.

This is arithmetic alone, so that it is tested without a GPU.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers

MIN_UPLOAD_BYTES = 12 << 20  # a smaller upload is over before the host has queued the next
_HELD_SHARE = 0.25  # of the raw cache's size; a decode holds at most so many bytes to check them


class Upload(NamedTuple):
    """Jobs `[first_job, end_job)`, and the bytes `[start, end)` of the pieces that they need."""

    first_job: int
    end_job: int
    start: int
    end: int


class Copy(NamedTuple):
    """The part of an upload that comes from one run of stored pieces."""

    run: int
    source: int  # the offset in the run
    target: int  # the offset in the upload
    size: int


def is_one_upload(size: int, raw_size: int, *, verify: bool, reusable: bool) -> bool:
    """Tells whether all `size` bytes are to be on the GPU at once.

    Checksums precede all writes, so the GPU can check only what it holds whole.
    """
    return reusable or size < 2 * MIN_UPLOAD_BYTES or (verify and size <= _HELD_SHARE * raw_size)


def cut_uploads(job_offsets: Integers, size: int, max_uploads: int) -> list[Upload]:
    """Cuts only where a job's first needed piece starts, which is at `job_offsets[job]`."""
    wanted = np.arange(0, size, max(ceil_div(size, max_uploads), MIN_UPLOAD_BYTES))
    return uploads_from(np.searchsorted(job_offsets, wanted).tolist(), job_offsets, size)


def uploads_from(first_jobs: Iterable[int], job_offsets: Integers, size: int) -> list[Upload]:
    """Returns the uploads that start with these jobs, of which one must be job 0."""
    cuts = sorted({*first_jobs, len(job_offsets)})
    bounds = [*job_offsets[cuts[:-1]].tolist(), size]
    return list(map(Upload, cuts, cuts[1:], bounds, bounds[1:]))


def copies_of(upload: Upload, run_offsets: Sequence[int]) -> Iterator[Copy]:
    """`run_offsets` has where each run starts among the needed bytes, and lastly their size."""
    for run in range(bisect_right(run_offsets, upload.start) - 1, len(run_offsets) - 1):
        start, end = max(run_offsets[run], upload.start), min(run_offsets[run + 1], upload.end)
        if start >= end:
            break
        yield Copy(run, start - run_offsets[run], start - upload.start, end - start)
