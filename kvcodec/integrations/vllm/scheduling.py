"""The connector's half in vLLM's scheduler: it decides what the workers look up, load and save.

It opens no store. Each worker answers for its own shard, so tiers that only a worker can reach
count too, and a slow server never holds up the scheduler.
"""

import itertools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvcodec.integrations.vllm.identity import Prompt, Prompts
from kvcodec.integrations.vllm.pages import NULL_BLOCK
from kvcodec.integrations.vllm.settings import Settings


class Lookup(NamedTuple):
    ticket: int
    prompt: Prompt


class Answer(NamedTuple):
    ticket: int
    tokens: int


class Load(NamedTuple):
    request_id: str
    prompt: Prompt
    blocks: list[int]
    start: int  # vLLM has the tokens before this, in blocks that other requests may share


class Save(NamedTuple):
    prompt: Prompt
    blocks: list[int]


@dataclass
class Step:
    lookups: list[Lookup] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)


@dataclass
class _Tracked:
    request: Any
    prompt: Prompt | None  # its whole chunks
    ticket: int | None = None
    asked_after: int = -1  # how many preemptions the request had had
    held: int = 0  # tokens that vLLM had when it last asked
    saved: int = 0


class Scheduler:
    def __init__(self, settings: Settings, prompts: Prompts) -> None:
        self._settings, self._prompts = settings, prompts
        self._requests: dict[str, _Tracked] = {}
        self._answers: dict[int, list[int]] = {}  # by ticket, one from each worker
        self._tickets = itertools.count()
        self._step = Step()

    def match(self, request: Any, held: int) -> int | None:
        """How many tokens beyond `held` every worker can load; None until all have answered."""
        tracked = self._track(request)
        if not self._settings.loads or tracked.prompt is None or len(tracked.prompt.tokens) <= held:
            return 0
        # vLLM's own hits stop a block short of a prompt's end. That block is not worth a wait.
        if held and request.num_tokens - held <= self._settings.block_size:
            return 0
        if tracked.asked_after != request.num_preemptions:
            self._drop_ticket(tracked)
            tracked.ticket, tracked.asked_after = next(self._tickets), request.num_preemptions
            self._answers[tracked.ticket] = []
            self._step.lookups.append(Lookup(tracked.ticket, tracked.prompt))
        if tracked.ticket is None:  # the answer was used, and the load failed
            return 0
        answers = self._answers[tracked.ticket]
        if len(answers) < self._settings.workers:
            return None
        tracked.held = held
        return max(min(answers) - held, 0)

    def answered(self, answers: Iterable[Answer]) -> None:
        for ticket, tokens in answers:
            if ticket in self._answers:
                self._answers[ticket].append(tokens)

    def allocated(self, request: Any, blocks: Sequence[int], to_load: int) -> None:
        tracked = self._track(request)
        if to_load:
            assert tracked.prompt is not None
            end = tracked.held + to_load
            used = self._blocks_of(blocks, end)
            self._step.loads.append(
                Load(request.request_id, tracked.prompt.first(end), used, tracked.held)
            )
        self._drop_ticket(tracked)

    def step(self, scheduled: Mapping[str, int], blocks_of: Callable[[str], Sequence[int]]) -> Step:
        """The workers' jobs, given how many tokens each request is about to compute."""
        for request_id, count in scheduled.items() if self._settings.saves else ():
            tracked = self._requests.get(request_id)
            if tracked is None or tracked.prompt is None:
                continue
            end = min(tracked.request.num_computed_tokens + count, len(tracked.prompt.tokens))
            end -= end % self._settings.chunk_tokens
            if end > tracked.saved:
                tracked.saved, blocks = end, self._blocks_of(blocks_of(request_id), end)
                if NULL_BLOCK not in blocks:
                    self._step.saves.append(Save(tracked.prompt.first(end), blocks))
        step, self._step = self._step, Step()
        return step

    def finished(self, request_id: str) -> None:
        if tracked := self._requests.pop(request_id, None):
            self._drop_ticket(tracked)

    def reset(self) -> None:
        """From now on nothing that was stored is a hit, as the weights may have changed."""
        self._prompts.epoch = secrets.token_hex(16)
        for tracked in self._requests.values():
            tracked.prompt = None

    def _track(self, request: Any) -> _Tracked:
        if request.request_id not in self._requests:
            length, chunk = request.num_prompt_tokens, self._settings.chunk_tokens
            prompt = self._prompts.of(request) if length >= chunk else None
            whole = prompt and prompt.first(length - length % chunk)
            self._requests[request.request_id] = _Tracked(request, whole)
        return self._requests[request.request_id]

    def _drop_ticket(self, tracked: _Tracked) -> None:
        if tracked.ticket is not None:
            del self._answers[tracked.ticket]
            tracked.ticket = None

    def _blocks_of(self, blocks: Sequence[int], tokens: int) -> list[int]:
        return list(blocks[: tokens // self._settings.block_size])
