"""Spreads work over threads. The C code releases the GIL, so they run side by side."""

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from itertools import pairwise
from typing import TypeAlias, TypeVar

from kvcodec.errors import whole_number
from kvcodec.runtime.mappings import release_mapped_memory

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress: TypeAlias = Callable[[int, int], None]  # is told how much is done, and of how much
Job: TypeAlias = tuple[int, int]  # the items `[first, end)`, which are worked on together

_MIN_SHARED_VALUES = 1 << 15  # handing fewer to a thread costs more than it saves
_MAX_JOB_VALUES = 1 << 22  # Ctrl-C and progress bars wait for the end of a job


def made_once(make: Callable[..., Result]) -> Callable[..., Result]:
    """Caches a constant table whose address is given to C or to a kernel.

    `functools.cache` would not do: when threads race for the first call, it hands one of them a
    table that it does not keep, and whose address would then dangle.
    """
    made: dict[Hashable, Result] = {}

    @wraps(make)
    def kept(*arguments: Hashable) -> Result:
        if arguments not in made:
            made.setdefault(arguments, make(*arguments))
        return made[arguments]

    return kept


def python_is_exiting() -> bool:
    """Tells whether the main program has ended, as it has for an `atexit` handler."""
    return not threading.main_thread().is_alive()


def thread_count(threads: int | None) -> int:
    """Checks a caller's `threads`. None stands for every core that the process may use."""
    if threads is None:
        return len(os.sched_getaffinity(0))
    return whole_number("threads", threads, 1, 4096)


def in_order(
    work: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Generator[Result, None, None]:
    """Maps in threads. It runs only a little ahead of its reader, which bounds the memory held.

    The items may lie in a mapped file, so it releases that memory too as it goes.
    """
    if threads == 1 or len(items) <= 1 or python_is_exiting():  # when a pool refuses work
        for item in items:
            release_mapped_memory()
            yield work(item)
        return
    # A pool for each call leaves no threads behind for a forked child to miss.
    pool, reader = ThreadPoolExecutor(threads), threading.get_ident()
    try:
        running: deque[Future[Result]] = deque()
        for item in items:
            release_mapped_memory()
            try:
                running.append(pool.submit(work, item))
            except RuntimeError:  # Python has begun to exit since, or has no threads left.
                running.append(Future())
                running[-1].set_result(work(item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        # If the reader gave up, the garbage collector may close this in any thread. That could be
        # one of the pool's, or one that holds the lock which joining a thread needs.
        pool.shutdown(wait=threading.get_ident() == reader, cancel_futures=True)


class Crew:
    """Threads for many short rounds of work, which starting new ones each time would slow down.

    They exist only inside a `with` block, so none is left behind for a forked child to miss.
    """

    def __init__(self, threads: int) -> None:
        self._helpers = threads - 1
        self._pool: ThreadPoolExecutor | None = None

    def __enter__(self) -> None:
        self._pool = ThreadPoolExecutor(self._helpers) if self._helpers else None

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None

    def run(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Returns the results in any order. The calling thread works too."""
        waiting, results = deque(items), list[Result]()

        def drain() -> None:
            while True:
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                results.append(work(item))

        release_mapped_memory()
        helping: list[Future[None]] = []
        with contextlib.suppress(RuntimeError):  # Python is exiting, or has no threads left.
            while self._pool and len(helping) < min(self._helpers, len(items) - 1):
                helping.append(self._pool.submit(drain))
        try:
            drain()
        finally:
            waiting.clear()
            for each in helping:
                each.result()
        return results


def split(first: int, end: int, values: int, threads: int) -> list[Job]:
    """Cuts `[first, end)`, which stands for `values` values, into jobs of a useful size."""
    count = end - first
    # Several jobs for each thread even out their loads.
    shared = min(4 * threads, values // _MIN_SHARED_VALUES) if threads > 1 else 1
    jobs = min(count, max(shared, values // _MAX_JOB_VALUES, 1))
    return list(pairwise(first + count * job // jobs for job in range(jobs + 1))) if count else []
