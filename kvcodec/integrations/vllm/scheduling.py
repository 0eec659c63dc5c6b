"""The connector's half in vLLM's scheduler: it decides what the workers look up, load and save.

It opens no store. Each worker answers for its own shard, so tiers that only a worker can reach
count too, and a slow server never holds up the scheduler.

A request with a hit goes through these calls, over several steps of the engine:

1. `match` queues a `Lookup` and returns None, so vLLM asks again later.
2. `receive` collects each worker's `Answer`, and `match` then returns the shortest hit.
3. `allocated` queues a `Load` into the blocks that vLLM has chosen.
4. `take_jobs`, which sends off what is queued at each step, adds a `Save` for new whole chunks.
5. `receive` learns that the workers have read those chunks, and gives their blocks back.

For a model with states, a `Save` also goes out at each of the prompt's `Checkpoints`, and one for
the answer's last block boundary when the request has `finished`.
"""

import itertools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from kvcodec.integrations.vllm.checkpoints import Checkpoints, Offer
from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompt, Prompts
from kvcodec.integrations.vllm.messages import Answer, Jobs, Load, Lookup, Report, Save
from kvcodec.integrations.vllm.pages import NULL_BLOCK
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.weights import Epoch
from kvcodec.integrations.vllm.worker import Worker
from kvcodec.layout import MAX_TOKENS
from kvcodec.runtime.arithmetic import ceil_div

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.request import Request

# An idle engine waits this long for its local worker's look-ups. That is less than the empty step
# that it would otherwise take, together with the millisecond that vLLM sleeps after such a step.
_LOOKUP_WAIT_SECONDS = 0.001

# With windows or states, a load that fails restores nothing. A shorter hit may still be sound.
_MAX_LOADS = 2

Tables: TypeAlias = Sequence[
    Sequence["KVCacheBlock"]
]  # a request's blocks in each of vLLM's groups


class _Range(NamedTuple):
    """Positions `[start, end)` of a request, and their blocks as `Shard.view` takes them."""

    start: int
    end: int
    blocks: list[Sequence["KVCacheBlock"]]

    @property
    def ids(self) -> list[list[int]]:
        return [[block.block_id for block in own] for own in self.blocks]

    @property
    def existing(self) -> list["KVCacheBlock"]:
        return [block for own in self.blocks for block in own if block.block_id != NULL_BLOCK]


@dataclass
class _RequestState:
    request: "Request"
    prompt: Prompt | None  # None if the request bypasses the store
    checkpoints: Checkpoints | None = None  # if the model has states
    ticket: int | None = None  # of the look-up whose answers are awaited, or not yet used
    answers: list[Answer] = field(default_factory=list)  # from each worker that has answered it
    preemptions_at_lookup: int | None = None  # a request is looked up again after each preemption
    loads: int = 0  # since the last preemption
    held: int = 0  # tokens that vLLM had when it last asked for a match
    loaded: int = 0  # where its load should end, until the request runs and shows where it did
    saved: int = 0  # tokens that the store has, or that the workers have been asked to save
    may_save: bool = True
    prompt_number: int | None = None  # set while the workers keep the prompt
    answer: _Range | None = None  # up to the answer's last block boundary, with its states reserved


class Scheduler:
    """Follows each request from its first look-up to its end, and queues the workers' jobs.

    Attributes:
        local_worker: the engine's only worker, if it runs in this process. Look-ups and reports
            then pass directly. Through vLLM's queue of steps, an answer takes two steps or more.
    """

    def __init__(self, settings: ConnectorSettings, prompts: Prompts, holds: Holds) -> None:
        self._settings, self._prompts, self._holds = settings, prompts, holds
        self.local_worker: Worker | None = None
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
        if state.checkpoints:
            branch_point = min((answer.branch_point for answer in state.answers), default=0)
            state.checkpoints.note_match(max(found, held), branch_point)
        return max(found - held, 0)

    def _stored(self, state: _RequestState, held: int) -> int | None:
        """Returns the length of the hit, or None until all workers have answered."""
        request, settings = state.request, self._settings
        end = settings.longest_hit(request.num_prompt_tokens)
        if not settings.has_states:
            end = min(
                end, request.num_prompt_tokens // settings.chunk_tokens * settings.chunk_tokens
            )
        if not settings.loads or state.prompt is None or end <= held:
            return 0
        # vLLM's own hits stop a block short of a prompt's end. That block is not worth a wait.
        if held and request.num_tokens - held <= settings.alignment:
            return 0
        is_new = state.preemptions_at_lookup != request.num_preemptions
        may_retry = state.ticket is None and not settings.is_plain and 0 < state.loads < _MAX_LOADS
        if is_new or may_retry:
            state.preemptions_at_lookup = request.num_preemptions
            self._drop_ticket(state)
            state.ticket, state.answers = next(self._serial_numbers), []
            state.loads = 0 if is_new else state.loads
            self._by_ticket[state.ticket] = state
            self._look_up(Lookup(state.ticket, state.prompt, end))
        if state.ticket is None:  # the answer was used, and the load failed
            return 0
        if len(state.answers) < settings.workers:
            self._ask_local_worker()
        if len(state.answers) < settings.workers:
            return None
        found = min(answer.tokens for answer in state.answers)
        state.held, state.saved = held, found - found % settings.chunk_tokens
        return found - found % settings.alignment

    def receive(self, report: Report) -> None:
        """Takes in what workers have finished. Answers to dropped look-ups are ignored."""
        for answer in report.answers:
            if state := self._by_ticket.get(answer.ticket):
                state.answers.append(answer)
        self._holds.release(report.released)
        self._epoch.receive(report.fingerprints)

    def allocated(self, request_id: str, tables: Tables, to_load: int) -> None:
        """Queues a load of `to_load` tokens into the blocks that vLLM has given the request."""
        if (state := self._requests.get(request_id)) is None:  # it was loaded before a reset
            return
        if to_load:
            assert state.prompt is not None
            state.loaded = end = state.held + to_load
            state.loads += 1
            ids = self._range(tables, 0, end, states={}).ids
            self._jobs.loads.append(Load(request_id, state.prompt, ids, state.held, end))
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
            if state := self._requests.get(request_id):
                self._forget_answer(state)
        self._ask_local_worker()
        if self._checks_at_once and self._knows_the_weights():
            self._checks_at_once = False
        if self._settings.saves:
            for request_id, count in counts.items():
                if (state := self._requests.get(request_id)) and state.prompt and state.may_save:
                    self._save_step(state, count, tables_of, (offers or {}).get(request_id, ()))
        jobs, self._jobs = self._jobs, Jobs()
        jobs.idle, self._was_idle = self._was_idle and not counts, not counts
        self._wait_left = _LOOKUP_WAIT_SECONDS if self._was_idle else 0.0
        return jobs

    def finished(self, request_id: str) -> None:
        if (state := self._requests.get(request_id)) and state.may_save:
            self._save_answer(state)
        self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        if state := self._requests.pop(request_id, None):
            self._drop_ticket(state)
            self._forget_answer(state)
            if state.prompt_number is not None:
                self._jobs.ended_prompts.append(state.prompt_number)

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
            if state.prompt and self._settings.has_states and self._settings.saves:
                state.checkpoints = Checkpoints(self._settings, request)
            self._requests[request.request_id] = state
        return self._requests[request.request_id]

    def _notice_adapter(self, request: "Request") -> None:
        """Stops the saves of running requests whose adapter this one may replace."""
        if (lora := request.lora_request) and not self._prompts.knows_adapter(lora):
            for state in self._requests.values():
                if (own := state.request.lora_request) and own.lora_int_id == lora.lora_int_id:
                    state.may_save = False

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

    def _save_step(
        self,
        state: _RequestState,
        count: int,
        tables_of: Callable[[str], Tables],
        offers: Sequence[Offer],
    ) -> None:
        """Queues the saves of what is complete once `count` more tokens are computed."""
        request, chunk = state.request, self._settings.chunk_tokens
        computed, prompt_tokens = request.num_computed_tokens, request.num_prompt_tokens
        if computed < state.loaded - 1:  # it fell short; even a full hit recomputes its last token
            state.saved = min(state.saved, computed - computed % chunk)
        state.loaded, end = 0, computed + count
        tables = partial(tables_of, request.request_id)
        if state.checkpoints and computed < prompt_tokens:
            for length, states in state.checkpoints.reached(computed, end, offers).items():
                self._save(state, self._with_states(state, tables(), length, states))
            state.checkpoints.steer(end)
        elif state.checkpoints and count == 1 and not self._settings.speculates:
            # A decoding step that fills a block leaves its state there, and the next takes another.
            if end % self._settings.alignment == 0:
                state.answer = self._with_states(state, tables(), end, {})
                self._holds.reserve(request.request_id, state.answer.existing)
        # What finds no room now is offered in a later step.
        end = min(end, prompt_tokens, state.saved + self._tokens_with_room())
        if (end := end - end % chunk) > state.saved:
            self._save(state, self._range(tables(), state.saved, end, states=None))

    def _tokens_with_room(self) -> int:
        sizes = [group.block_size for group in self._settings.groups if not group.is_state]
        return self._holds.room * min(sizes) // len(sizes) if sizes else MAX_TOKENS

    def _with_states(
        self, state: _RequestState, tables: Tables, length: int, states: Mapping[int, int]
    ) -> _Range:
        """Returns all that is unsaved before `length`, or at least the chunk that ends there."""
        last = length - 1
        start = min(state.saved, last - last % self._settings.chunk_tokens)
        return self._range(tables, start, length, states)

    def _range(
        self, tables: Tables, start: int, end: int, states: Mapping[int, int] | None
    ) -> _Range:
        """`states` has the ids of offered blocks by group, or is None if no states are wanted."""
        blocks: list[Sequence[KVCacheBlock]] = []
        for group in self._settings.groups:
            table, size = tables[group.number], group.block_size
            if not group.is_state:
                blocks.append(table[start // size : ceil_div(end, size)])
            elif states is None:
                blocks.append([])
            elif group.number in states:
                blocks.append([self._holds.block(states[group.number])])
            else:
                blocks.append(table[group.state_blocks(end)])
        return _Range(start, end, blocks)

    def _save(self, state: _RequestState, part: _Range) -> None:
        """Queues a save, unless its states are gone or it would hold too many blocks."""
        pairs = zip(self._settings.groups, part.ids, strict=True)
        own_states = [ids for group, ids in pairs if group.is_state and ids]
        if own_states and (
            len(part.existing) > self._holds.room or any(NULL_BLOCK in ids for ids in own_states)
        ):
            return
        if state.prompt_number is None:
            assert state.prompt is not None
            state.prompt_number = next(self._serial_numbers)
            self._jobs.new_prompts[state.prompt_number] = state.prompt
        number = self._holds.add(part.existing)
        self._jobs.saves.append(Save(number, state.prompt_number, part.start, part.end, part.ids))
        state.saved = max(state.saved, part.end - part.end % self._settings.chunk_tokens)

    def _save_answer(self, state: _RequestState) -> None:
        """Stores the answer up to its last block boundary, so that a next turn can start there."""
        if not (state.answer and state.prompt) or state.answer.end > state.request.num_tokens:
            return
        if state.prompt_number is not None:
            self._jobs.ended_prompts.append(state.prompt_number)
        answer = np.array(state.request.output_token_ids[:], np.int64)
        state.prompt = state.prompt._replace(tokens=np.concatenate([state.prompt.tokens, answer]))
        state.prompt_number = None
        self._save(state, state.answer)

    def _forget_answer(self, state: _RequestState) -> None:
        if state.answer:
            self._holds.reserve(state.request.request_id, [])
            state.answer = None
