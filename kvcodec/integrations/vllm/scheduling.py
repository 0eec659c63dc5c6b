"""The connector's half in vLLM's scheduler: it decides what the workers look up, load and save.

It opens no store. Each worker answers for its own shard, so tiers that only a worker can reach
count too, and a slow server never holds up the scheduler.

A request with a hit goes through these calls, over several steps of the engine:

1. `match` queues a `Lookup` and returns None, so vLLM asks again later.
2. `answered` collects each worker's `Answer`, and `match` then returns the shortest hit.
3. `allocated` queues a `Load` into the blocks that vLLM has chosen.
4. `take_jobs`, which sends off what is queued at each step, adds a `Save` for new whole chunks.
"""

import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from kvcodec.integrations.vllm.identity import Prompt, Prompts
from kvcodec.integrations.vllm.pages import NULL_BLOCK
from kvcodec.integrations.vllm.settings import ConnectorSettings

if TYPE_CHECKING:
    from vllm.v1.request import Request

# A ticket pairs answers with a look-up. It is a request's id and, since an id may be used again,
# a serial number.
Ticket = tuple[str, int]


class Lookup(NamedTuple):
    """Asks each worker how much of a prompt it has stored."""

    ticket: Ticket
    prompt: Prompt


class Answer(NamedTuple):
    """Says how many leading tokens one worker has stored."""

    ticket: Ticket
    tokens: int


class Load(NamedTuple):
    """Asks each worker to restore a prompt into vLLM's blocks, from position `start` on."""

    request_id: str
    prompt: Prompt
    blocks: list[int]
    start: int  # vLLM has the tokens before this, in blocks that other requests may share


class Save(NamedTuple):
    """Asks each worker to store a prompt from vLLM's blocks."""

    prompt: Prompt
    blocks: list[int]


@dataclass
class Jobs:
    """What the workers are to do in one step of the engine."""

    lookups: list[Lookup] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)


@dataclass
class _RequestState:
    request: "Request"
    prompt: Prompt | None  # cut to whole chunks; None if the request bypasses the store
    ticket: Ticket | None = None  # of the look-up whose answers are awaited, or not yet used
    hits: list[int] = field(default_factory=list)  # from each worker that has answered it
    preemptions_at_lookup: int | None = None  # a request is looked up again after each preemption
    held: int = 0  # tokens that vLLM had when it last asked for a match
    saved: int = 0  # tokens that the workers have been asked to save


class Scheduler:
    """Follows each request from its first look-up to its end, and queues the workers' jobs."""

    def __init__(self, settings: ConnectorSettings, prompts: Prompts) -> None:
        self._settings, self._prompts = settings, prompts
        self._requests: dict[str, _RequestState] = {}
        self._serial_numbers = itertools.count()
        self._jobs = Jobs()

    def match(self, request: "Request", held: int) -> int | None:
        """Returns how many tokens beyond `held` every worker can load, or None until all answer."""
        state = self._state_of(request)
        if not self._settings.loads or state.prompt is None or len(state.prompt.tokens) <= held:
            return 0
        # vLLM's own hits stop a block short of a prompt's end. That block is not worth a wait.
        if held and request.num_tokens - held <= self._settings.block_size:
            return 0
        if state.preemptions_at_lookup != request.num_preemptions:
            state.preemptions_at_lookup = request.num_preemptions
            state.ticket, state.hits = (request.request_id, next(self._serial_numbers)), []
            self._jobs.lookups.append(Lookup(state.ticket, state.prompt))
        if state.ticket is None:  # the answer was used, and the load failed
            return 0
        if len(state.hits) < self._settings.workers:
            return None
        state.held = held
        return max(min(state.hits) - held, 0)

    def answered(self, answers: Iterable[Answer]) -> None:
        """Records the workers' answers, except for look-ups that have been dropped since."""
        for (request_id, number), tokens in answers:
            state = self._requests.get(request_id)
            if state is not None and state.ticket == (request_id, number):
                state.hits.append(tokens)

    def allocated(self, request: "Request", blocks: Sequence[int], to_load: int) -> None:
        """Queues a load of `to_load` tokens into the blocks that vLLM has given the request."""
        state = self._state_of(request)
        if to_load:
            assert state.prompt is not None
            end = state.held + to_load
            prompt, blocks = state.prompt.first(end), self._leading(blocks, end)
            self._jobs.loads.append(Load(request.request_id, prompt, blocks, start=state.held))
        state.ticket = None

    def take_jobs(self, counts: Mapping[str, int], blocks_of: Callable[[str], list[int]]) -> Jobs:
        """Returns this step's jobs, given the `counts` of tokens that requests are to compute."""
        for request_id, count in counts.items():
            state = self._requests.get(request_id)
            if not self._settings.saves or state is None or state.prompt is None:
                continue
            end = min(state.request.num_computed_tokens + count, len(state.prompt.tokens))
            end -= end % self._settings.chunk_tokens
            if end > state.saved:
                state.saved, blocks = end, self._leading(blocks_of(request_id), end)
                if NULL_BLOCK not in blocks:
                    self._jobs.saves.append(Save(state.prompt.first(end), blocks))
        jobs, self._jobs = self._jobs, Jobs()
        return jobs

    def finished(self, request_id: str) -> None:
        self._requests.pop(request_id, None)

    def reset(self) -> None:
        """Turns all that was stored so far into misses, because the weights may have changed."""
        self._prompts.epoch = secrets.token_hex(16)
        for state in self._requests.values():
            state.prompt = None

    def _state_of(self, request: "Request") -> _RequestState:
        if request.request_id not in self._requests:
            length, chunk = request.num_prompt_tokens, self._settings.chunk_tokens
            prompt = self._prompts.of(request) if length >= chunk else None
            whole_chunks = None if prompt is None else prompt.first(length - length % chunk)
            self._requests[request.request_id] = _RequestState(request, whole_chunks)
        return self._requests[request.request_id]

    def _leading(self, blocks: Sequence[int], tokens: int) -> list[int]:
        """Returns the blocks that hold the first `tokens` tokens."""
        return list(blocks[: tokens // self._settings.block_size])
