"""How the pieces of a decode are cut into uploads, and those into copies.

This is arithmetic alone, so that it is tested without a GPU.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers

MIN_UPLOAD_BYTES = 12 << 20  # a smaller upload is over before the host has queued the next
UPLOAD_BUFFERS = 3  # one is being decoded, one is being filled, and one keeps the bus busy
_HELD_SHARE = 0.25  # of the raw cache's size; a decode may always hold so many bytes to check them
# A GPU checks this share of the bytes, even if the host has time for them. It then decodes them
# while the rest arrive.
_GPU_CHECKED_SHARE = 0.72


class Upload(NamedTuple):
    """Jobs `[first_job, end_job)`, and the bytes `[start, end)` of the pieces that they need."""

    first_job: int
    end_job: int
    start: int
    end: int


class Buffers(NamedTuple):
    """The parts of one allocation, which the uploads use in turn."""

    offsets: list[int]
    size: int  # of all together


class Copy(NamedTuple):
    """The part of an upload that comes from one run of stored pieces."""

    run: int
    source: int  # the offset in the run
    target: int  # the offset in the upload
    size: int


def is_one_upload(size: int, *, reusable: bool) -> bool:
    """Tells whether `size` bytes are to go to the GPU at once, without being cut."""
    return reusable or size < 2 * MIN_UPLOAD_BYTES


def held_bytes(raw_size: int, gpu_bytes: int) -> int:
    """Returns how many bytes a GPU may hold in order to check them.

    Checksums precede all writes, so it can check only those that it holds at the same time.
    """
    return max(int(_HELD_SHARE * raw_size), gpu_bytes)


def gpu_checked_bytes(size: int) -> int:
    return int(_GPU_CHECKED_SHARE * size)


def count_within(uploads: Sequence[Upload], size: int) -> int:
    """Counts the uploads that lie in the first `size` bytes. The first one always counts."""
    return max(bisect_right(uploads, size, key=attrgetter("end")), 1)


def with_leading_joined(uploads: Sequence[Upload], count: int) -> list[Upload]:
    last = uploads[count - 1]
    return [
        Upload(uploads[0].first_job, last.end_job, uploads[0].start, last.end),
        *uploads[count:],
    ]


def buffers_for(uploads: Sequence[Upload], held: int) -> Buffers:
    """Gives each upload a place: its own if all fit `held` bytes, or else one in a ring."""
    if uploads[-1].end <= held or len(uploads) <= UPLOAD_BUFFERS:
        return Buffers([upload.start for upload in uploads], uploads[-1].end)
    room = max(upload.end - upload.start for upload in uploads)
    count = max(held // room, UPLOAD_BUFFERS)
    return Buffers(list(range(0, count * room, room)), count * room)


def cut_uploads(job_offsets: Integers, size: int, max_uploads: int) -> list[Upload]:
    """Cuts only where a job's first needed piece starts, which is at `job_offsets[job]`."""
    wanted = np.arange(0, size, max(ceil_div(size, max_uploads), MIN_UPLOAD_BYTES))
    return uploads_from(np.searchsorted(job_offsets, wanted).tolist(), job_offsets, size)


def uploads_from(first_jobs: Iterable[int], job_offsets: Integers, size: int) -> list[Upload]:
    """Returns the uploads that start with these jobs, of which one must be job 0."""
    cuts = sorted({*first_jobs, len(job_offsets)})
    # Pieces before the first job's, such as an empty array's table, are needed for their checksums.
    bounds = [0, *job_offsets[cuts[1:-1]].tolist(), size]
    return list(map(Upload, cuts, cuts[1:], bounds, bounds[1:]))


def copies_of(start: int, end: int, run_offsets: Sequence[int]) -> Iterator[Copy]:
    """Covers the needed bytes `[start, end)`.

    `run_offsets` has where each run starts among those, and lastly their size.
    """
    for run in range(bisect_right(run_offsets, start) - 1, len(run_offsets) - 1):
        first, last = max(run_offsets[run], start), min(run_offsets[run + 1], end)
        if first >= last:
            break
        yield Copy(run, first - run_offsets[run], first - start, last - first)
