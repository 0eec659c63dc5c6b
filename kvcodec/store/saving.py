"""A bounded queue of work, and the thread that does it."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from kvcodec.runtime.threads import python_is_exiting

_log = logging.getLogger("kvcodec.store")


class Background:
    """The thread lives only while there is work, and Python waits for it before it exits.

    Python does not wait for a thread that starts while it is exiting, so then `submit` does.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.queued_bytes = max_bytes, 0
        self._jobs: deque[tuple[Callable[[], None], int]] = deque()  # the first one is running
        self._submitted = self._done = 0
        self._changed = threading.Condition()

    def submit(self, job: Callable[[], None], size: int, patience: float) -> bool:
        """False if there is no room within `patience` seconds. An empty queue takes any size."""

        def fits() -> bool:
            return not self._jobs or self.queued_bytes + size <= self._max_bytes

        with self._changed:
            if not self._changed.wait_for(fits, patience):
                return False
            if not self._jobs:
                try:
                    threading.Thread(target=self._work, name="kvcodec-store", daemon=False).start()
                except RuntimeError:  # Python is exiting, or has no threads left
                    job()  # under the lock, so that jobs still run one at a time
                    return True
            self._jobs.append((job, size))
            self.queued_bytes += size
            self._submitted += 1
        if python_is_exiting():
            self.flush()
        return True

    def flush(self) -> None:
        """Waits for the jobs so far, but not for those that other threads add meanwhile."""
        with self._changed:
            submitted = self._submitted
            self._changed.wait_for(lambda: self._done >= submitted)

    def _work(self) -> None:
        while True:
            with self._changed:
                job, size = self._jobs[0]
            try:
                job()
            except Exception:
                _log.exception("saving failed")
            del job  # and its bytes, before anyone is told that they are gone
            with self._changed:
                self._jobs.popleft()
                self.queued_bytes -= size
                self._done += 1
                self._changed.notify_all()
                if not self._jobs:
                    return
