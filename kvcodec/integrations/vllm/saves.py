"""Decides what is saved of one request, step by step.

New whole chunks of the prompt are saved after the step that completes them. For a model with
states, a save also goes out at each of the prompt's `Checkpoints`, and one for the answer's last
block boundary when the request ends.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kvcodec.integrations.vllm.checkpoints import Checkpoints, Offer
from kvcodec.integrations.vllm.holds import Holds
from kvcodec.integrations.vllm.identity import Prompt
from kvcodec.integrations.vllm.messages import Jobs, Save
from kvcodec.integrations.vllm.pages import NULL_BLOCK
from kvcodec.integrations.vllm.ranges import BlockRange, Tables
from kvcodec.integrations.vllm.settings import ConnectorSettings
from kvcodec.layout import MAX_TOKENS

if TYPE_CHECKING:
    from vllm.v1.request import Request


class RequestSaves:
    """Adds one request's saves to the `Jobs` of each step, and holds their blocks.

    Attributes:
        checkpoints: None unless the model has states.
        saved: the tokens that the store has, or that the workers have been asked to save.
        loaded: where the request's load should end, until it runs and shows where that did.
        left_out: the computed chunks that have so far found no room among the holds.
    """

    def __init__(
        self,
        settings: ConnectorSettings,
        holds: Holds,
        request: "Request",
        prompt: Prompt,
        serial_numbers: Iterator[int],
    ) -> None:
        self._settings, self._holds, self._request = settings, holds, request
        self._prompt, self._serial_numbers = prompt, serial_numbers
        self.checkpoints = Checkpoints(settings, request) if settings.has_states else None
        self.saved = self.loaded = self.left_out = 0
        self._prompt_number: int | None = None  # set while the workers keep the prompt
        self._answer: BlockRange | None = None  # up to its last block boundary, which is reserved
        self._preemptions_at_answer = 0

    @property
    def has_preempted_answer(self) -> bool:
        return bool(self._answer) and self._request.num_preemptions > self._preemptions_at_answer

    def after_step(
        self, jobs: Jobs, count: int, tables: Callable[[], Tables], offers: Sequence[Offer]
    ) -> None:
        """Adds the saves of what is complete once `count` more tokens are computed."""
        settings, request, chunk = self._settings, self._request, self._settings.chunk_tokens
        computed, prompt_tokens = request.num_computed_tokens, request.num_prompt_tokens
        if computed < self.loaded - 1:  # it fell short; even a full hit recomputes its last token
            self.saved = min(self.saved, computed - computed % chunk)
        self.loaded, end = 0, computed + count
        if self.checkpoints and computed < prompt_tokens:
            for length, offered in self.checkpoints.reached(computed, end, offers).items():
                self._add_with_states(jobs, self._up_to_states(tables(), length, offered))
            self.checkpoints.steer(end)
        elif self.checkpoints and count == 1 and not settings.speculates:
            # A decoding step that fills a block leaves its state there, and the next takes another.
            if end % settings.alignment == 0:
                self._answer = self._up_to_states(tables(), end, offered={})
                self._preemptions_at_answer = request.num_preemptions
                self._holds.reserve(request.request_id, self._answer.existing)
        # What finds no room now is offered in a later step.
        complete = min(end, prompt_tokens)
        end = min(complete, self.saved + self._tokens_with_room())
        if (end := end - end % chunk) > self.saved:
            self._add(jobs, BlockRange.of(settings.groups, tables(), self.saved, end, offered=None))
        self.left_out = max(complete - self.saved, 0) // chunk

    def add_answer(self, jobs: Jobs) -> None:
        """Saves the answer up to its last block boundary, so that a next turn can start there."""
        if self._answer and self._answer.end <= self._request.num_tokens:
            self._end_prompt(jobs)
            answer = np.array(self._request.output_token_ids[:], np.int64)
            self._prompt = self._prompt._replace(
                tokens=np.concatenate([self._prompt.tokens, answer])
            )
            self._add_with_states(jobs, self._answer)

    def forget_answer(self) -> None:
        if self._answer:
            self._holds.reserve(self._request.request_id, [])
            self._answer = None

    def close(self, jobs: Jobs) -> None:
        self.forget_answer()
        self._end_prompt(jobs)

    def _end_prompt(self, jobs: Jobs) -> None:
        if self._prompt_number is not None:
            jobs.ended_prompts.append(self._prompt_number)
            self._prompt_number = None

    def _tokens_with_room(self) -> int:
        sizes = [group.block_size for group in self._settings.groups if not group.is_state]
        return self._holds.room * min(sizes) // len(sizes) if sizes else MAX_TOKENS

    def _up_to_states(self, tables: Tables, length: int, offered: Mapping[int, int]) -> BlockRange:
        """Returns all that is unsaved before `length`, or at least the chunk that ends there."""
        last, blocks = (
            length - 1,
            {number: self._holds.block(own) for number, own in offered.items()},
        )
        start = min(self.saved, last - last % self._settings.chunk_tokens)
        return BlockRange.of(self._settings.groups, tables, start, length, blocks)

    def _add_with_states(self, jobs: Jobs, part: BlockRange) -> None:
        """Adds a save, unless its states are gone or it would hold too many blocks."""
        pairs = zip(self._settings.groups, part.ids, strict=True)
        is_whole = all(ids and NULL_BLOCK not in ids for group, ids in pairs if group.is_state)
        if is_whole and len(part.existing) <= self._holds.room:
            self._add(jobs, part)

    def _add(self, jobs: Jobs, part: BlockRange) -> None:
        if self._prompt_number is None:
            self._prompt_number = next(self._serial_numbers)
            jobs.new_prompts[self._prompt_number] = self._prompt
        number = self._holds.add(part.existing)
        jobs.saves.append(Save(number, self._prompt_number, part.start, part.end, part.ids))
        self.saved = max(self.saved, part.end - part.end % self._settings.chunk_tokens)
