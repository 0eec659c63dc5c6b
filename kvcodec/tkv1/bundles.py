"""Shares lanes out among threads, in the bundles that the CPU's vector paths code side by side."""

from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import Job, split


def split_lanes(first: int, end: int, values: int, threads: int, *, gpu: bool = True) -> list[Job]:
    """Works like `split`. Only substreams of the GPU layout make bundles."""
    size = lib.TKV1_BUNDLE_LANES if gpu else 1
    jobs = split(0, ceil_div(end - first, size), values, threads)
    return [(first + size * start, min(first + size * stop, end)) for start, stop in jobs]
