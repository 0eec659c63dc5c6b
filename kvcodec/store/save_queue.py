"""A bounded queue of work for the background, and the threads that do it."""

import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from kvcodec.runtime.threads import python_is_exiting
from kvcodec.store.statistics import log


class Job(NamedTuple):
    """Work for a `SaveQueue`.

    Attributes:
        size: the bytes that it counts for while it waits or runs.
        parallel: whether it may run beside other such jobs. Any other job runs alone, in its turn.
    """

    run: Callable[[], object]
    size: int = 0
    parallel: bool = False


class SaveQueue:
    """Threads live only while there is work, and Python waits for them before it exits.

    An idle store therefore has no thread, and is freed once it is dropped. Python does not wait for
    a thread that starts while it is exiting, so at that time `submit` waits instead.

    Args:
        changed: is notified when a job ends. Queues that share it can be waited for together.
    """

    def __init__(
        self, max_bytes: int = 0, max_threads: int = 1, changed: threading.Condition | None = None
    ) -> None:
        self._max_bytes, self._max_threads = max_bytes, max_threads
        self._changed = changed or threading.Condition()
        self.queued_bytes = self._started = 0
        self._waiting: deque[Job] = deque()
        self._running: dict[int, bool] = {}  # whether each is parallel, by its number, in order

    def __len__(self) -> int:
        with self._changed:  # A job that is starting is in neither for a moment.
            return len(self._waiting) + len(self._running)

    def fits(self, size: int) -> bool:
        """An empty queue has room for a job of any size."""
        return not len(self) or self.queued_bytes + size <= self._max_bytes

    def submit(self, job: Job, *, overdraw: bool = False) -> bool:
        """Queues a job without waiting. Returns False if it does not fit, unless to `overdraw`."""
        with self._changed:
            if not (overdraw or self.fits(job.size)):
                return False
            self._waiting.append(job)
            self.queued_bytes += job.size
        self._add_thread()
        if python_is_exiting():
            self.flush()
        return True

    def flush(self) -> None:
        """Waits for the jobs so far, but not for those that other threads add meanwhile."""
        self._add_thread()  # Ctrl-C may have kept `submit` from doing so.
        with self._changed:
            end = self._started + len(self._waiting)
            self._changed.wait_for(lambda: next(iter(self._running), self._started) >= end)

    def _may_start(self) -> bool:
        if not self._waiting or len(self._running) >= self._max_threads:
            return False
        return not self._running or (self._waiting[0].parallel and all(self._running.values()))

    def _add_thread(self) -> None:
        """Starts one if a job could start. Threads are not counted: one too many just ends."""
        with self._changed:
            if not self._may_start():
                return
        try:
            threading.Thread(target=self._work, name="kvcodec-store", daemon=False).start()
        except RuntimeError:  # Python is exiting, or has no threads left.
            if not self._running:
                self._work()

    def _work(self) -> None:
        while True:
            with self._changed:
                if not self._may_start():  # A thread that is still running will take the rest.
                    return
                number, self._started = self._started, self._started + 1
                run, size, self._running[number] = self._waiting.popleft()
            try:
                self._add_thread()
                run()
            except Exception:
                log.exception("saving failed")
            finally:
                del run  # Its bytes must be freed before a waiter is told that there is room.
                with self._changed:
                    del self._running[number]
                    self.queued_bytes -= size
                    self._changed.notify_all()
