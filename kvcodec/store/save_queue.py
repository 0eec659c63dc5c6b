"""A bounded queue of writes, and the thread that runs them one at a time."""

import threading
from collections import deque
from collections.abc import Callable

from kvcodec.runtime.threads import python_is_exiting
from kvcodec.store.statistics import log


class SaveQueue:
    """The thread lives only while there is work, and Python waits for it before it exits.

    An idle store therefore has no thread, and is freed once it is dropped. Python does not wait for
    a thread that starts while it is exiting, so at that time `submit` waits instead.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.queued_bytes = max_bytes, 0
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()  # The first one is running.
        self._done = 0
        self._changed = threading.Condition()

    def submit(self, job: Callable[[], None], size: int, timeout: float) -> bool:
        """Queues a job that holds `size` bytes, or returns False if no room comes in time.

        An empty queue takes a job of any size.
        """

        def fits() -> bool:
            return not self._jobs or self.queued_bytes + size <= self._max_bytes

        with self._changed:
            if not self._changed.wait_for(fits, timeout):
                return False
            if not self._jobs:
                try:
                    threading.Thread(target=self._work, name="kvcodec-store", daemon=False).start()
                except RuntimeError:  # Python is exiting, or has no threads left.
                    job()  # The lock is held, so jobs still run one at a time.
                    return True
            self._jobs.append((job, size))
            self.queued_bytes += size
        if python_is_exiting():
            self.flush()
        return True

    def flush(self) -> None:
        """Waits for the jobs so far, but not for those that other threads add meanwhile."""
        with self._changed:
            submitted = self._done + len(self._jobs)
            self._changed.wait_for(lambda: self._done >= submitted)

    def _work(self) -> None:
        while True:
            with self._changed:
                job, size = self._jobs[0]
            try:
                job()
            except Exception:
                log.exception("saving failed")
            del job  # Its bytes must be freed before a waiter is told that there is room.
            with self._changed:
                self._jobs.popleft()
                self.queued_bytes -= size
                self._done += 1
                self._changed.notify_all()
                if not self._jobs:
                    return
