"""Gives all ranks the same results in the same step, under vLLM's `external_launcher`.

There each rank is a whole engine with a scheduler of its own, and nothing gathers the workers'
results. The schedulers must still decide alike, or the ranks' collective operations would hang.
"""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from kvcodec.integrations.vllm.messages import Jobs, Loaded, Report
from kvcodec.integrations.vllm.worker import Worker

Results: TypeAlias = tuple[list[Loaded], Report]


class Lockstep:
    """Stands between one rank's worker and vLLM, and gives the results of all ranks.

    Args:
        all_gather: returns every rank's argument. It is called only while jobs are under way, which
            all ranks agree on, since they see the same jobs and the same results.
    """

    def __init__(
        self, worker: Worker, ranks: int, all_gather: Callable[[Results], list[Results]]
    ) -> None:
        self._worker, self._ranks, self._all_gather = worker, ranks, all_gather
        self._awaited = 0  # results, of which each rank gives one for each job
        # Each rank has its own ids for the requests, but all end their loads in the same order.
        self._loading: deque[str] = deque()
        self._loaded = [deque[Loaded]() for _ in range(ranks)]
        self._report = Report()

    def expect(self, jobs: Jobs) -> None:
        checks = int(jobs.weights_check is not None)
        count = len(jobs.lookups) + len(jobs.loads) + len(jobs.saves) + checks
        self._awaited += count * self._ranks
        self._loading += (load.request_id for load in jobs.loads)

    def take_loaded(self) -> list[Loaded]:
        """Exchanges results, and returns every rank's result of each load that all have ended."""
        if not self._awaited:
            return []
        own = (self._worker.take_loaded(), self._worker.take_report())
        for queue, (loads, report) in zip(self._loaded, self._all_gather(own), strict=True):
            self._awaited -= len(loads) + len(report)
            self._report += report
            queue.extend(loads)
        ended: list[Loaded] = []
        while all(self._loaded):
            request_id = self._loading.popleft()
            ended += [queue.popleft()._replace(request_id=request_id) for queue in self._loaded]
        return ended

    def take_report(self) -> Report:
        report, self._report = self._report, Report()
        return report
