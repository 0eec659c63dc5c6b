"""The connector's half in each of vLLM's workers: it moves one shard between pages and store.

Look-ups, loads and saves all run on threads beside the model. The engine's thread only starts them,
and collects those that have finished.
"""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Iterator
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import torch

from kvcodec.errors import KVCodecError
from kvcodec.integrations.vllm.gpu_memory import REMEDY, bytes_per_transfer
from kvcodec.integrations.vllm.identity import Prompt
from kvcodec.integrations.vllm.messages import (
    Answer,
    Fingerprint,
    Jobs,
    Load,
    Loaded,
    Lookup,
    Outcome,
    Report,
    Save,
)
from kvcodec.integrations.vllm.registration import Registration
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.tallies import WorkerTally, outcome_of
from kvcodec.integrations.vllm.weights import Weights
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.store import PendingPut, PrefixStore
from kvcodec.store.series import increase
from kvcodec.store.sources import Sources

logger = logging.getLogger("kvcodec.vllm")
T = TypeVar("T")

# A step of an idle engine waits this long for a result. It thereby reports the result sooner, and
# leaves the GIL to the loading thread. A request that arrives meanwhile waits as long.
_IDLE_WAIT_SECONDS = 0.008
# A save that has not begun after this long is dropped, so that vLLM gets its blocks back.
_SAVE_PATIENCE_SECONDS = 10.0


class _Saving(NamedTuple):
    number: int
    put: PendingPut
    deadline: float
    chunks: int


class Worker:
    """Carries out the scheduler's jobs for one shard. A store that fails never fails a request.

    `number` tells this worker from the engine's others, which may have the same shard.
    """

    def __init__(
        self,
        settings: ConnectorSettings,
        registration: Registration,
        shard: str,
        weights: Weights,
        number: int = 0,
    ) -> None:
        self._weights = weights
        self._pages, self._settings = registration.pages, settings
        self._device = self._pages.cache.keys[0].device
        self.store = PrefixStore(
            namespace=registration.namespace,
            chunk_tokens=settings.chunk_tokens,
            shard=shard,
            model_name=registration.model_name,
            options=registration.options,
            gpu_bytes=bytes_per_transfer(registration.options),
            has_states=self._pages.has_states,
            **settings.store_arguments,
        )
        self._stream = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._lookup_thread = ThreadPoolExecutor(1, thread_name_prefix="kvcodec-lookup")
        self._load_thread = ThreadPoolExecutor(1, thread_name_prefix="kvcodec-load")
        # An explanation can take a whole timeout, for which other look-ups must not wait.
        self._explaining_thread = ThreadPoolExecutor(1, thread_name_prefix="kvcodec-explain")
        self._lookups: deque[Future[Answer]] = deque()
        self._explained: deque[Future[Answer]] = deque()
        self._outcomes: deque[Outcome] = deque()
        self._tally, self._is_idle = WorkerTally(number), False
        self._loads: deque[Future[Loaded]] = deque()
        self._saves: deque[_Saving] = deque()
        self._released: list[int] = []
        self._fingerprints: list[Fingerprint] = []
        self._prompts: dict[int, Prompt] = {}
        self._gave_result = False  # since the last idle step
        try:
            self.warm_up()
        except BaseException:
            self.close()
            raise

    def warm_up(self) -> None:
        # On another thread, nothing is allocated from the pool that vLLM discards to sleep.
        self._load_thread.submit(self._warm_up, self._record_event()).result()

    def before_forward(self, jobs: Jobs) -> None:
        """Starts a step's look-ups and loads, which need not wait for its forward pass."""
        if jobs.weights_check is not None:
            self._fingerprints.append(Fingerprint(jobs.weights_check, self._weights.fingerprint()))
        for lookup in jobs.lookups:
            self.look_up(lookup)
        # Kernels that are already queued may still touch the pages for their last owner.
        pages_free = self._record_event() if jobs.loads else None
        for load in jobs.loads:
            self._loads.append(self._load_thread.submit(self._load, load, pages_free))

    def after_forward(self, jobs: Jobs, *, computed: bool = True) -> None:
        """Starts a step's saves, unless the model has failed before it `computed` their pages."""
        self._prompts |= jobs.new_prompts
        for save in jobs.saves:
            if not (computed and self._start_save(save)):
                self._released.append(save.number)
        for number in jobs.ended_prompts:
            self._prompts.pop(number, None)
        # A request that waits for a look-up or a load must not wait for a snapshot too.
        self._is_idle = jobs.idle and not (self._lookups or self._loads or self._gave_result)
        if jobs.idle:
            self._wait_for_a_result()

    def look_up(self, lookup: Lookup) -> None:
        """Starts a look-up, whose answer comes from `take_report`."""
        self._is_idle = False
        if lookup.explain:
            self._explained.append(self._explaining_thread.submit(self._look_up, lookup))
        else:
            self._lookups.append(self._lookup_thread.submit(self._look_up, lookup))

    def wait_for_lookups(self, seconds: float) -> None:
        futures.wait(self._lookups, seconds)

    def take_report(self) -> Report:
        while self._saves and self._saves[0].put.done():
            saving = self._saves.popleft()
            try:
                saving.put.wait()
            except Exception:
                logger.exception("a save failed")
            self._released.append(saving.number)
        if self._saves and time.monotonic() > self._saves[0].deadline:
            self._drop_waiting_saves()
        released, self._released = self._released, []
        fingerprints, self._fingerprints = self._fingerprints, []
        answers = self._take_finished(self._lookups) + self._take_finished(self._explained)
        outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
        report = Report(answers, released, fingerprints, outcomes)
        self._tally.add_to(report, self.store, is_idle=self._is_idle)
        return report

    def take_loaded(self) -> list[Loaded]:
        return self._take_finished(self._loads)

    def leave_pages(self) -> None:
        """Waits until no load or save touches the pages."""
        futures.wait(self._loads)
        for saving in self._saves:
            with contextlib.suppress(Exception):  # `take_report` logs it
                saving.put.wait()

    def close(self) -> None:
        """Drops the look-ups and loads that have not begun, and writes all saves."""
        for thread in (self._lookup_thread, self._explaining_thread):
            thread.shutdown(wait=False, cancel_futures=True)
        self._lookups.clear()
        self._explained.clear()
        self._load_thread.shutdown(cancel_futures=True)
        self.store.close()

    def _start_save(self, save: Save) -> bool:
        tokens, salt = self._prompts[save.prompt_number]
        try:
            pages, slots = self._pages.view(save.blocks, save.start, save.end)
            # A pipeline stage without states must still reach the length of the others' states.
            tail = save.end % self.store.chunk_tokens > 0
            put = self.store.put_async(tokens[: save.end], pages, salt=salt, slots=slots, tail=tail)
        except Exception:
            logger.exception("a save failed")
            return False
        deadline = time.monotonic() + _SAVE_PATIENCE_SECONDS
        chunks = ceil_div(save.end - save.start, self.store.chunk_tokens)
        self._saves.append(_Saving(save.number, put, deadline, chunks))
        return True

    def _drop_waiting_saves(self) -> None:
        dropped = {saving.number for saving in self._saves if saving.put.cancel()}
        if dropped:
            logger.warning("the store is stuck or slow, so %d saves were dropped", len(dropped))
            self._tally.dropped += sum(s.chunks for s in self._saves if s.number in dropped)
            self._saves = deque(each for each in self._saves if each.number not in dropped)
            self._released += dropped

    def _take_finished(self, queue: deque[Future[T]]) -> list[T]:
        results = []
        while queue and queue[0].done():
            results.append(queue.popleft().result())
            self._gave_result = True
        return results

    def _wait_for_a_result(self) -> None:
        # The scheduler reads a step's results only after the next step, which must not hold it up.
        gave_result, self._gave_result = self._gave_result, False
        oldest: list[Future[Answer] | Future[Loaded]] = [
            queue[0] for queue in (self._lookups, self._explained, self._loads) if queue
        ]
        if oldest and not gave_result:
            futures.wait(oldest, _IDLE_WAIT_SECONDS, futures.FIRST_COMPLETED)  # type: ignore[misc]

    def _record_event(self) -> torch.cuda.Event | None:
        if self._stream is None:
            return None
        return torch.cuda.current_stream(self._device).record_event()

    # The rest runs on the worker's own threads.

    def _look_up(self, lookup: Lookup) -> Answer:
        (tokens, salt), hit, branch_point, explanation = lookup.prompt, Sources(), 0, None
        try:
            hit = self.store.locate(tokens, salt=salt, end=lookup.end)
            if self._pages.has_states and hit.tokens < lookup.end:
                branch_point = self.store.branch_point(tokens, salt=salt, end=lookup.end)
            if lookup.explain:
                explanation = self.store.explain(tokens, salt=salt, end=lookup.end)
        except Exception:  # the request waits for an answer, whatever happens
            logger.exception("a look-up failed")
        return Answer(lookup.ticket, hit.tokens, branch_point, hit, explanation)

    def _load(self, load: Load, pages_free: torch.cuda.Event | None) -> Loaded:
        (tokens, salt), reached = load.prompt, load.start
        before = self.store.metrics().values
        try:
            with self._on_own_stream(after=pages_free):
                pages, slots = self._pages.view(load.blocks, 0, load.end, held=load.start)
                restored = self.store.get_into(
                    tokens,
                    pages.keys,
                    pages.values,
                    slots=slots,
                    salt=salt,
                    start=load.start,
                    end=load.end,
                    window=pages.window,
                    states=pages.states,
                    exact_rows=pages.exact_rows,
                )
            reached += restored
        except Exception:
            logger.exception("a load failed")
        # No other thread loads from this store, so the tokens that it has counted are this load's.
        counted = increase(self.store.metrics().values, before)
        self._outcomes.append(outcome_of(load, reached, counted, is_plain=self._settings.is_plain))
        if self._settings.is_plain:
            bad = load.blocks[0][reached // self._settings.alignment :]
            return Loaded(load.request_id, bad_blocks=bad, start_over=False)
        # Windows and states have blocks only for the length that was asked for.
        return Loaded(load.request_id, bad_blocks=[], start_over=reached < load.end)

    def _warm_up(self, pages_ready: torch.cuda.Event | None) -> None:
        uses_cublas = self._stream is not None and self.store.options.mixes
        try:
            with self._on_own_stream(after=pages_ready):
                if uses_cublas:
                    # torch keeps a workspace for each handle on each stream, and passes on the
                    # handle of a thread that ends. So this thread must not inherit that of a save.
                    torch.cuda.current_blas_handle()
                self.store.warm_up(self._pages.sample(self.store.chunk_tokens))
                if uses_cublas:  # inverting the profile's axes has taken more than a save will
                    torch.cuda.empty_cache()
        except torch.OutOfMemoryError as error:  # a profile's matrices can take gigabytes
            raise KVCodecError(f"kvcodec has too little GPU memory to start; {REMEDY}") from error

    @contextlib.contextmanager
    def _on_own_stream(self, after: torch.cuda.Event | None) -> Iterator[None]:
        """Runs the body's kernels `after` an event, and waits for them at its end."""
        if self._stream is None or after is None:
            yield
            return
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._stream.wait_event(after)
            try:
                yield
            finally:
                self._stream.synchronize()
