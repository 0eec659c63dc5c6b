"""Spreads work over threads. The C code releases the GIL, so they run side by side."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from itertools import pairwise
from typing import Any, TypeAlias, TypeVar

from kvcodec.errors import whole_number

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress: TypeAlias = Callable[[int, int], None]  # told how much is done, and of how much


def made_once(make: Callable[..., Result]) -> Callable[..., Result]:
    """`functools.cache` for tables whose address C or a kernel is given.

    When threads race for the first call, that hands one of them a table that it does not keep.
    """
    made: dict[tuple[Any, ...], Result] = {}

    @wraps(make)
    def kept(*arguments: Any) -> Result:
        if arguments not in made:
            made.setdefault(arguments, make(*arguments))
        return made[arguments]

    return kept


def python_is_exiting() -> bool:
    """True after the main program: in an `atexit` handler, or in a thread that outlives it."""
    return not threading.main_thread().is_alive()


def thread_count(threads: int | None) -> int:
    if threads is not None:
        return whole_number("threads", threads, 1, 4096)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_order(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Result]:
    """Like `map`. It runs only a little ahead of its reader, which bounds the memory held."""
    if threads == 1 or len(items) <= 1 or python_is_exiting():  # when a pool refuses work
        yield from map(work, items)
        return
    # A pool for each call leaves no threads behind for a forked child to miss.
    pool = ThreadPoolExecutor(threads)
    try:
        running: deque[Future[Result]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def split(first: int, end: int, values: int, threads: int) -> list[tuple[int, int]]:
    """Cuts `[first, end)`, which stands for `values` values, into jobs of a useful size."""
    count = end - first
    shared = min(4 * threads, values >> 15) if threads > 1 else 1
    jobs = min(count, max(shared, values >> 22, 1))  # short ones, or Ctrl-C would have to wait
    return list(pairwise(first + count * job // jobs for job in range(jobs + 1))) if count else []
