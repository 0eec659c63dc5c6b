"""The connector's half in vLLM's scheduler: it decides what the workers look up, load and save.

It opens no store. Each worker answers for its own shard, so tiers that only a worker can reach
count too, and a slow server never holds up the scheduler.

A request with a hit goes through these calls, over several steps of the engine:

1. `match` queues a `Lookup` and returns None, so vLLM asks again later.
2. `receive` collects each worker's `Answer`, and `match` then returns the shortest hit.
3. `allocated` queues a `Load` into the blocks that vLLM has chosen.
4. `take_jobs`, which sends off what is queued at each step, adds the request's saves (saves.py).
5. `receive` learns that the workers have read those chunks, and gives their blocks back.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from kvcodec.integrations.vllm.checkpoints import Offer
from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompt, Prompts
from kvcodec.integrations.vllm.inquiries import Inquiries
from kvcodec.integrations.vllm.messages import Answer, Jobs, Load, Lookup, Report
from kvcodec.integrations.vllm.ranges import BlockRange, Tables
from kvcodec.integrations.vllm.saves import RequestSaves
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.tallies import EngineTally
from kvcodec.integrations.vllm.weights import Epoch
from kvcodec.integrations.vllm.worker import Worker

if TYPE_CHECKING:
    from vllm.v1.request import Request

# An idle engine waits this long for its local worker's look-ups. That is less than the empty step
# that it would otherwise take, together with the millisecond that vLLM sleeps after such a step.
_LOOKUP_WAIT_SECONDS = 0.001

# With windows or states, a load that fails restores nothing. A shorter hit may still be sound.
_MAX_LOADS = 2


@dataclass
class _RequestState:
    request: "Request"
    prompt: Prompt | None  # None if the request bypasses the store
    saves: RequestSaves | None = None  # None if it is not saved, or no longer
    ticket: int | None = None  # of the look-up whose answers are awaited, or not yet used
    answers: list[Answer] = field(default_factory=list)  # from each worker that has answered it
    preemptions_at_lookup: int | None = None  # a request is looked up again after each preemption
    loads: int = 0  # since the last preemption
    held: int = 0  # tokens that vLLM had when it last asked for a match
    asked: int = 0  # how many more the store could then have given, if its answer was used
    found: int = 0  # the length of its hit


class Scheduler:
    """Follows each request from its first look-up to its end, and queues the workers' jobs.

    Attributes:
        local_worker: the engine's only worker, if it runs in this process. Look-ups and reports
            then pass directly. Through vLLM's queue of steps, an answer takes two steps or more.
        tally: the engine's series.
        inquiries: the requests that have asked why they miss.
    """

    def __init__(self, settings: ConnectorSettings, prompts: Prompts, holds: Holds) -> None:
        self._settings, self._prompts, self._holds = settings, prompts, holds
        self.local_worker: Worker | None = None
        self.tally, self.inquiries = EngineTally(settings), Inquiries(settings, prompts)
        self._requests: dict[str, _RequestState] = {}
        self._by_ticket: dict[int, _RequestState] = {}
        self._serial_numbers = itertools.count()
        self._epoch = Epoch(settings.workers)
        self._jobs = Jobs()
        self._checks_at_once = False  # the weights, rather than before the next request
        self._was_idle = True  # the last step computed nothing
        self._wait_left = _LOOKUP_WAIT_SECONDS  # in this step

    def match(self, request: "Request", held: int) -> int | None:
        """Returns how many tokens beyond `held` every worker can load, or None until all answer."""
        if not self._knows_the_weights():
            return None
        state = self._state_of(request)
        if (found := self._stored(state, held)) is None:
            return None
        if state.saves and state.saves.checkpoints:
            branch_point = min((answer.branch_point for answer in state.answers), default=0)
            state.saves.checkpoints.note_match(max(found, held), branch_point)
        return max(found - held, 0)

    def _stored(self, state: _RequestState, held: int) -> int | None:
        """Returns the length of the hit, or None until all workers have answered."""
        request, settings = state.request, self._settings
        end, state.asked = settings.useful_hit(request.num_prompt_tokens), 0
        # vLLM's own hits stop a block short of a prompt's end. That block is not worth a wait.
        is_held = end <= held or (held and request.num_tokens - held <= settings.alignment)
        if not settings.loads or state.prompt is None or is_held:
            self.inquiries.note_skipped(request, held)
            return 0
        is_new = state.preemptions_at_lookup != request.num_preemptions
        may_retry = state.ticket is None and not settings.is_plain and 0 < state.loads < _MAX_LOADS
        if is_new or may_retry:
            state.preemptions_at_lookup = request.num_preemptions
            self._drop_ticket(state)
            state.ticket, state.answers = next(self._serial_numbers), []
            state.loads = 0 if is_new else state.loads
            self._by_ticket[state.ticket] = state
            explain = self.inquiries.is_open(request)
            self._look_up(Lookup(state.ticket, state.prompt, end, explain))
        if state.ticket is None:  # the answer was used, and the load failed
            return 0
        if len(state.answers) < settings.workers:
            self._ask_local_worker()
        if len(state.answers) < settings.workers:
            return None
        found = min(answer.tokens for answer in state.answers)
        state.held, state.asked, state.found = held, end - held, found - found % settings.alignment
        self.inquiries.note_answers(request, held, state.answers)
        if state.saves:
            state.saves.saved = found - found % settings.chunk_tokens
        return state.found

    def hit_by_tier(self, request_id: str, tokens: int) -> dict[str, int]:
        """Splits the `tokens` that a request is to load among the tiers that had them."""
        state = self._requests.get(request_id)
        if state and state.answers and (sources := state.answers[0].sources):
            return sources.by_tier(state.held, state.held + tokens)
        return {}

    def receive(self, report: Report) -> None:
        """Takes in what workers have finished. Answers to dropped look-ups are ignored."""
        for answer in report.answers:
            if state := self._by_ticket.get(answer.ticket):
                state.answers.append(answer)
        self._holds.release(report.released)
        self._epoch.receive(report.fingerprints)
        for request_id, outcome in self.tally.receive(report):
            self.inquiries.note_load(request_id, outcome)

    def allocated(self, request_id: str, tables: Tables, to_load: int) -> None:
        """Queues a load of `to_load` tokens into the blocks that vLLM has given the request."""
        if (state := self._requests.get(request_id)) is None:  # it was loaded before a reset
            return
        found = state.found - state.held if state.asked else 0
        self.inquiries.note_scheduled(request_id, found=found, to_load=to_load)
        if to_load:
            assert state.prompt is not None
            ticket = next(self._serial_numbers)
            end, state.loads = state.held + to_load, state.loads + 1
            if state.saves:
                state.saves.loaded = end
            ids = BlockRange.of(self._settings.groups, tables, 0, end, offered={}).ids
            self._jobs.loads.append(Load(request_id, state.prompt, ids, state.held, end, ticket))
            self.tally.expect_load(ticket, request_id, state.asked)
        elif state.asked and found <= 0:
            self.tally.count_miss(state.asked)
        state.asked = 0
        self._drop_ticket(state)

    def take_jobs(
        self,
        counts: Mapping[str, int],
        tables_of: Callable[[str], Tables],
        offers: Mapping[str, Sequence[Offer]] | None = None,
        preempted: Iterable[str] = (),
    ) -> Jobs:
        """Returns this step's jobs, given the `counts` of tokens that requests are to compute.

        `offers` has the recurrent states that vLLM keeps for each request after this step.
        """
        for request_id in preempted:
            if saves := self._saves_of(request_id):
                saves.forget_answer()
        self._ask_local_worker()
        if self._checks_at_once and self._knows_the_weights():
            self._checks_at_once = False
        for request_id, count in counts.items():
            if saves := self._saves_of(request_id):
                own = offers.get(request_id, ()) if offers else ()
                saves.after_step(self._jobs, count, partial(tables_of, request_id), own)
        self.tally.note_step(is_busy=bool(counts or self._holds))
        jobs, self._jobs = self._jobs, Jobs()
        jobs.idle, self._was_idle = self._was_idle and not counts, not counts
        self._wait_left = _LOOKUP_WAIT_SECONDS if self._was_idle else 0.0
        return jobs

    def finished(self, request_id: str) -> None:
        if saves := self._saves_of(request_id):
            saves.add_answer(self._jobs)
            self.tally.count_dropped(saves.left_out)
        self._forget(request_id)

    def reset(self) -> None:
        """Has the weights checked before the next request, since they may change until then.

        A request that is running saves nothing more, unless vLLM starts it over.
        """
        self._epoch.reset()
        self._checks_at_once, self._jobs.weights_check = False, None
        for request_id in list(self._requests):
            self._forget(request_id)

    def reset_pool(self, reset_prefix_cache: Callable[[], bool]) -> bool:
        """Runs vLLM's reset of its own cache, which users call once they have changed weights.

        The weights are then checked at once, unless a pause has put that off: they may be asleep.
        """
        if not self._holds.reset_despite(reset_prefix_cache):
            return False
        is_awake = self._epoch.name is not None or self._checks_at_once
        self.reset()
        self._checks_at_once = is_awake
        return True

    def has_work(self) -> bool:
        """Tells whether the engine must take steps, even without a request."""
        return bool(self._holds) or self._checks_at_once

    def frees_blocks_soon(self) -> bool:
        """Tells whether vLLM, which has run out of blocks, should wait rather than preempt.

        A request that it has just preempted gives back the blocks of its answer only now.
        """
        all_saves = filter(None, (state.saves for state in self._requests.values()))
        preempted = [saves for saves in all_saves if saves.has_preempted_answer]
        for saves in preempted:
            saves.forget_answer()
        return bool(preempted) or self._holds.will_soon_free_blocks()

    def _saves_of(self, request_id: str) -> RequestSaves | None:
        return state.saves if (state := self._requests.get(request_id)) else None

    def _forget(self, request_id: str) -> None:
        if state := self._requests.pop(request_id, None):
            self._drop_ticket(state)
            self._stop_saving(state)

    def _stop_saving(self, state: _RequestState) -> None:
        if state.saves:
            state.saves.close(self._jobs)
            state.saves = None

    def _knows_the_weights(self) -> bool:
        if self._epoch.name is None:
            if (check := self._epoch.take_check()) is not None:
                self._jobs.weights_check = check
            self._ask_local_worker()
        if self._epoch.name is not None:
            self._prompts.epoch = self._epoch.name
        return self._epoch.name is not None

    def _state_of(self, request: "Request") -> _RequestState:
        if request.request_id not in self._requests:
            self._notice_adapter(request)
            is_long = request.num_prompt_tokens >= self._settings.chunk_tokens
            # A short prompt's answer may still reach a length at which its states are stored.
            is_served = is_long or self._settings.has_states
            state = _RequestState(request, self._prompts.of(request) if is_served else None)
            if state.prompt and self._settings.saves:
                given = (self._holds, request, state.prompt, self._serial_numbers)
                state.saves = RequestSaves(self._settings, *given)
            self._requests[request.request_id] = state
        return self._requests[request.request_id]

    def _notice_adapter(self, request: "Request") -> None:
        """Stops the saves of running requests whose adapter this one may replace."""
        if (lora := request.lora_request) and not self._prompts.knows_adapter(lora):
            for state in self._requests.values():
                if (own := state.request.lora_request) and own.lora_int_id == lora.lora_int_id:
                    self._stop_saving(state)

    def _drop_ticket(self, state: _RequestState) -> None:
        if state.ticket is not None:
            del self._by_ticket[state.ticket]
            state.ticket = None

    def _look_up(self, lookup: Lookup) -> None:
        if self.local_worker is None:
            self._jobs.lookups.append(lookup)
            return
        self.local_worker.look_up(lookup)
        if self._wait_left > 0:
            began = time.perf_counter()
            self.local_worker.wait_for_lookups(self._wait_left)
            self._wait_left -= time.perf_counter() - began

    def _ask_local_worker(self) -> None:
        if self.local_worker is not None:
            self.receive(self.local_worker.take_report())
