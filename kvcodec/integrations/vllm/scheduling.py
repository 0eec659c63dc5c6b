"""The connector's half in vLLM's scheduler: it decides what the workers look up, load and save.

It opens no store. Each worker answers for its own shard, so tiers that only a worker can reach
count too, and a slow server never holds up the scheduler.

A request with a hit goes through these calls, over several steps of the engine:

1. `match` queues a `Lookup` and returns None, so vLLM asks again later.
2. `receive` collects each worker's `Answer`, and `match` then returns the shortest hit.
3. `allocated` queues a `Load` into the blocks that vLLM has chosen.
4. `take_jobs`, which sends off what is queued at each step, adds a `Save` for new whole chunks.
5. `receive` learns that the workers have read those chunks, and gives their blocks back.
"""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompt, Prompts
from kvcodec.integrations.vllm.messages import Jobs, Load, Lookup, Report, Save
from kvcodec.integrations.vllm.pages import NULL_BLOCK
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.integrations.vllm.weights import Epoch
from kvcodec.integrations.vllm.worker import Worker

if TYPE_CHECKING:
    from vllm.v1.core.kv_cache_utils import KVCacheBlock
    from vllm.v1.request import Request

# An idle engine waits this long for its local worker's look-ups. That is less than the empty step
# that it would otherwise take, together with the millisecond that vLLM sleeps after such a step.
_LOOKUP_WAIT_SECONDS = 0.001


@dataclass
class _RequestState:
    request: "Request"
    prompt: Prompt | None  # cut to whole chunks; None if the request bypasses the store
    ticket: int | None = None  # of the look-up whose answers are awaited, or not yet used
    hits: list[int] = field(default_factory=list)  # from each worker that has answered it
    preemptions_at_lookup: int | None = None  # a request is looked up again after each preemption
    held: int = 0  # tokens that vLLM had when it last asked for a match
    loaded: int = 0  # where its load should end, until the request runs and shows where it did
    saved: int = 0  # tokens that the store has, or that the workers have been asked to save
    may_save: bool = True
    prompt_number: int | None = None  # set while the workers keep the prompt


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
        if not self._settings.loads or state.prompt is None or len(state.prompt.tokens) <= held:
            return 0
        # vLLM's own hits stop a block short of a prompt's end. That block is not worth a wait.
        if held and request.num_tokens - held <= self._settings.block_size:
            return 0
        if state.preemptions_at_lookup != request.num_preemptions:
            state.preemptions_at_lookup = request.num_preemptions
            self._drop_ticket(state)
            state.ticket, state.hits = next(self._serial_numbers), []
            self._by_ticket[state.ticket] = state
            self._look_up(Lookup(state.ticket, state.prompt))
        if state.ticket is None:  # the answer was used, and the load failed
            return 0
        if len(state.hits) < self._settings.workers:
            self._ask_local_worker()
        if len(state.hits) < self._settings.workers:
            return None
        found = min(state.hits)
        state.held, state.saved = held, found - found % self._settings.chunk_tokens
        return max(found - held, 0)

    def receive(self, report: Report) -> None:
        """Takes in what workers have finished. Answers to dropped look-ups are ignored."""
        for ticket, tokens in report.answers:
            if state := self._by_ticket.get(ticket):
                state.hits.append(tokens)
        self._holds.release(report.released)
        self._epoch.receive(report.fingerprints)

    def allocated(self, request_id: str, blocks: Sequence["KVCacheBlock"], to_load: int) -> None:
        """Queues a load of `to_load` tokens into the blocks that vLLM has given the request."""
        if (state := self._requests.get(request_id)) is None:  # it was loaded before a reset
            return
        if to_load:
            assert state.prompt is not None
            state.loaded = end = state.held + to_load
            ids = [block.block_id for block in blocks[: end // self._settings.block_size]]
            self._jobs.loads.append(Load(request_id, state.prompt.first(end), ids, state.held))
        self._drop_ticket(state)

    def take_jobs(
        self, counts: Mapping[str, int], blocks_of: Callable[[str], Sequence["KVCacheBlock"]]
    ) -> Jobs:
        """Returns this step's jobs, given the `counts` of tokens that requests are to compute."""
        self._ask_local_worker()
        if self._checks_at_once and self._knows_the_weights():
            self._checks_at_once = False
        if self._settings.saves:
            for request_id, count in counts.items():
                if state := self._requests.get(request_id):
                    self._save_new_chunks(state, count, blocks_of)
        jobs, self._jobs = self._jobs, Jobs()
        jobs.idle, self._was_idle = self._was_idle and not counts, not counts
        self._wait_left = _LOOKUP_WAIT_SECONDS if self._was_idle else 0.0
        return jobs

    def finished(self, request_id: str) -> None:
        if state := self._requests.pop(request_id, None):
            self._drop_ticket(state)
            if state.prompt_number is not None:
                self._jobs.ended_prompts.append(state.prompt_number)

    def reset(self) -> None:
        """Has the weights checked before the next request, since they may change until then.

        A request that is running saves nothing more, unless vLLM starts it over.
        """
        self._epoch.reset()
        self._checks_at_once, self._jobs.weights_check = False, None
        for request_id in list(self._requests):
            self.finished(request_id)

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
            length, chunk = request.num_prompt_tokens, self._settings.chunk_tokens
            self._notice_adapter(request)
            prompt = self._prompts.of(request) if length >= chunk else None
            whole_chunks = None if prompt is None else prompt.first(length - length % chunk)
            self._requests[request.request_id] = _RequestState(request, whole_chunks)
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

    def _save_new_chunks(
        self, state: _RequestState, count: int, blocks_of: Callable[[str], Sequence["KVCacheBlock"]]
    ) -> None:
        """Queues a save of the chunks that are complete once `count` more tokens are computed."""
        if state.prompt is None or not state.may_save:
            return
        chunk, block_size = self._settings.chunk_tokens, self._settings.block_size
        computed = state.request.num_computed_tokens
        if computed < state.loaded - 1:  # it fell short; even a full hit recomputes its last token
            state.saved = min(state.saved, computed - computed % chunk)
        start, state.loaded = state.saved, 0
        # What finds no room now is offered in a later step.
        end = min(computed + count, len(state.prompt.tokens), start + self._holds.room * block_size)
        end -= end % chunk
        if end <= start:
            return
        blocks = blocks_of(state.request.request_id)[start // block_size : end // block_size]
        ids = [block.block_id for block in blocks]
        if NULL_BLOCK in ids:  # a chunk has left the window, and no later one could hit without it
            state.saved = len(state.prompt.tokens)
            return
        if state.prompt_number is None:
            state.prompt_number = next(self._serial_numbers)
            self._jobs.new_prompts[state.prompt_number] = state.prompt
        self._jobs.saves.append(Save(self._holds.add(blocks), state.prompt_number, start, ids))
        state.saved = end
