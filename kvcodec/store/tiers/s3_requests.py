"""Keeps many requests to object storage in flight, and gives up on those that make no progress.

obstore's calls block, cannot be cancelled, and know only of a limit on a whole request or on one
read from the socket. Neither tells a slow link from one that trickles. So threads make the calls,
and the caller watches them. A thread that the caller has given up on ends at obstore's own limit.

Its asynchronous calls would need no threads here, but they need an event loop beside the caller's,
and their threads call into Python even while it exits.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
# A request calls this before it waits for that many bytes to move, and when it has moved them.
Expect: TypeAlias = Callable[[int], None]
PROGRESS_BYTES = 256 << 10  # A link must move this much within each timeout.
_MAX_IN_FLIGHT = 128  # for each call
_IDLE_SECONDS = 30


class _Threads:
    """Runs each job at once. It keeps idle threads a while, since a look-up needs dozens.

    Unlike a `ThreadPoolExecutor`, it takes jobs while Python exits, when the last saves are
    written, and Python does not wait for a job that hangs.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._idle, self._is_closed = threading.Semaphore(0), False

    def start(self, job: Callable[[], None]) -> None:
        """Raises RuntimeError if it needs a new thread, and Python gives none."""
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, name="kvcodec-s3", daemon=True).start()
        self._jobs.put(job)

    def _work(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue  # A job for this thread is on its way.
            if job is None:
                return
            job()
            del job  # It holds an entry's bytes.
            self._idle.release()
            if self._is_closed:
                self.close()

    def close(self) -> None:
        self._is_closed = True
        while self._idle.acquire(blocking=False):
            self._jobs.put(None)


@dataclass
class _Step:
    """A stretch of one request in which no progress can be seen.

    Attributes:
        due: when it is next looked at, by the monotonic clock.
        excused: how many of its `size` bytes could be left on the slowest link that counts as up.
    """

    due: float
    size: int
    excused: float


class _Call(Generic[Item, Result]):
    """The requests of one call, which several threads take in order."""

    def __init__(
        self, request: Callable[[Item, Expect], Result], items: Sequence[Item], timeout: float
    ) -> None:
        self._request, self._timeout, self._count = request, timeout, len(items)
        self._waiting = deque(enumerate(items))
        self.steps: dict[int, _Step] = {}
        self.results: dict[int, Result] = {}
        self.errors: list[BaseException] = []
        self.ended = threading.Event()

    def work(self) -> None:
        while not self.ended.is_set():
            try:
                index, item = self._waiting.popleft()
            except IndexError:
                return
            self._make(index, item)

    def _make(self, index: int, item: Item) -> None:
        def expect(size: int) -> None:
            if self.ended.is_set():
                raise TimeoutError("the call has been given up")
            self.steps[index] = _Step(time.monotonic() + self._timeout, size, excused=size)

        try:
            expect(0)
            self.results[index] = self._request(item, expect)
        except BaseException as error:  # The caller raises it.
            if not self.ended.is_set():
                self.errors.append(error)
        self.steps.pop(index, None)
        if self.errors or len(self.results) == self._count:
            self.ended.set()


class Requests:
    """The requests of one tier that share a direction of the link.

    Attributes:
        is_failing: whether the latest call failed.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._threads = timeout, _Threads()
        self._steps: dict[int, dict[int, _Step]] = {}  # those of each call in progress, by its id
        self.is_failing = False

    def __len__(self) -> int:
        return sum(map(len, list(self._steps.values())))

    def each(
        self,
        request: Callable[[Item, Expect], Result],
        items: Sequence[Item],
        require_alive: Callable[[], object] | None = None,
    ) -> list[Result]:
        """Makes a request for each item, and returns the results in order.

        It raises the first failure, and starts no request after that.

        Args:
            require_alive: raises if the server is down. It is called in each timeout for which a
                request's size excuses it.
        """
        # A server that throttles gets one request from each call, until it takes one.
        alone = 1 if self.is_failing else 0
        try:
            results = self._each(request, items[:alone], require_alive)
            results += self._each(request, items[alone:], require_alive)
        except OSError:
            self.is_failing = True
            raise
        self.is_failing = False
        return results

    def _each(
        self,
        request: Callable[[Item, Expect], Result],
        items: Sequence[Item],
        require_alive: Callable[[], object] | None,
    ) -> list[Result]:
        if not items:
            return []
        call, threads = _Call(request, items, self._timeout), 0
        self._steps[id(call)] = call.steps
        try:
            with contextlib.suppress(RuntimeError):  # Python is exiting, or has no threads left.
                while threads < min(len(items), _MAX_IN_FLIGHT):
                    self._threads.start(call.work)
                    threads += 1
            if not threads:
                call.work()
            while not call.ended.wait(self._seconds_until_due(call)):
                if self._excuse_overdue(call) and require_alive:
                    require_alive()
            if call.errors:
                raise call.errors[0]
            return [call.results[index] for index in range(len(items))]
        finally:
            call.ended.set()
            del self._steps[id(call)]
            # A thread may hold the call for longer, and an error's traceback holds it in a cycle.
            call.results.clear()
            call.errors.clear()

    def _seconds_until_due(self, call: _Call[Item, Result]) -> float:
        now = time.monotonic()
        return min((step.due - now for step in list(call.steps.values())), default=self._timeout)

    def _excuse_overdue(self, call: _Call[Item, Result]) -> bool:
        """Gives a step another timeout if its share of a slow link may not have moved it yet.

        Returns whether some step needed that, and raises if one has no such excuse.
        """
        now, calls = time.monotonic(), list(self._steps.values())
        moving = sum(step.size for steps in calls for step in list(steps.values()))
        overdue = [step for step in list(call.steps.values()) if step.due <= now]
        for step in overdue:
            step.excused -= PROGRESS_BYTES * step.size / max(moving, 1)
            if step.excused <= 0:
                raise TimeoutError(f"a request made too little progress in {self._timeout:g} s")
            step.due = now + self._timeout
        return bool(overdue)

    def close(self) -> None:
        self._threads.close()
