"""Serves one call from a store: it loads the prefixes, runs the model, and stores what is new.

Each prompt is loaded and stored on its own, so it has the same entries in any batch. `generate`
can only go on from one column for all rows. So a row whose hit ends earlier than another's is first
computed alone up to that column. If no row hits, the batch is computed as a whole.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.integrations import hf, hf_calls
from kvcodec.integrations.hf_batches import (
    Batch,
    PlainBatch,
    Prefix,
    QuantizedBatch,
    leading,
    stacked,
)
from kvcodec.integrations.hf_hooks import HookError
from kvcodec.integrations.hf_planning import Plan
from kvcodec.integrations.hf_prompts import BypassError, Prompt, special_ids

if TYPE_CHECKING:
    from transformers.generation import BaseStreamer

_log = logging.getLogger("kvcodec.store")


@dataclass
class _Row:
    """A prompt, the cache of its first `computed` tokens, and how many of those were loaded."""

    prompt: Prompt
    cache: KVCache[Tensor] | None = None
    computed: int = 0
    reused: int = 0


class Serving:
    """Carries out a `Plan` once, by `generate` or by `prefill`. Both may raise `BypassError`.

    Args:
        may_store: is asked before each save, and tells whether the cache may go in the store.

    Attributes:
        reused: for each prompt, how many of its tokens came from the store.
        streamer: the caller's, in the form that is needed to start again after a `BypassError`.
    """

    def __init__(self, plan: Plan, may_store: Callable[[KVCache[Tensor]], bool]) -> None:
        self._plan, self._call, self._may_store = plan, plan.call, may_store
        self._model, self._store, self._check = plan.model, plan.store, plan.check
        self.reused = [0] * len(plan.call.prompts)
        self.streamer = plan.call.arguments.get("streamer")
        self._failure: str | None = None  # why the store last refused a cache

    def generate(self) -> object:
        """Returns what the model's own `generate` would."""
        plan, call = self._plan, self._call
        rows = [self._load(prompt, plan.end(prompt)) for prompt in call.prompts]
        self.reused = [row.reused for row in rows]
        for row in rows:
            for stop in plan.stops(row.prompt, row.computed):
                self._advance(row, stop, store=True)
        columns = plan.columns([row.computed for row in rows])
        for row in rows:
            if (stop := min(columns - row.prompt.lead, row.prompt.length)) > row.computed:
                # What leaves a window now is no longer there when the answer is stored.
                self._advance(row, stop, store=bool(self._check.windows))

        batch = self._join(rows, columns)
        unsaved = {n for n, row in enumerate(rows) if plan.keeps_answer(row.prompt)}
        arguments = call.arguments | {"attention_mask": call.mask}
        if unsaved and len(rows) > 1:
            arguments["stopping_criteria"] = self._saving_on_finish(batch, rows, unsaved)
        try:
            with (
                plan.hooks.watched(interrupt=columns > 0),
                batch.recorded() if unsaved else nullcontext(),
            ):
                output = hf_calls.generate_from(self._model, call.ids, batch.past, arguments)
        except HookError as error:
            if self.streamer is not None:
                self.streamer = _ResumedStreamer(self.streamer)
            if call.quantized is not None:
                call.quantized.reset()
            if call.dynamic is not None:
                call.dynamic.layers = hf_calls.empty_cache(self._model).layers
            raise BypassError(str(error)) from error
        batch.follow(output)
        self._save_answers(batch, rows, sorted(unsaved), output.sequences, unsaved)
        return output if call.settings.get("return_dict_in_generate") else output.sequences

    def prefill(self) -> None:
        """Stores the call's one prompt, so that both it and longer prompts hit."""
        plan, (prompt,) = self._plan, self._call.prompts
        if self._call.quantized is not None:
            raise BypassError("a QuantizedModelCache; what is prefilled without one serves it too")
        if self._call.dynamic is not None:
            raise BypassError("a DynamicCache, which only `generate` fills")
        if prompt.length == 1 and not self._check.keeps_answers:
            raise BypassError("a single token, which this model takes for a decoding step")
        row, end = self._load(prompt, prompt.length), plan.end(prompt)
        if row.computed < prompt.length or not plan.serves_again(prompt):
            if row.computed > end:
                row = self._load(prompt, end)
            for stop in [*plan.stops(prompt, row.computed), prompt.length]:
                self._advance(row, stop, store=True)
        self.reused = [row.reused]

    def require_stored(self) -> int:
        """Returns the prefilled prompt's length, or raises if the store lacks any of it."""
        (prompt,), salt = self._call.prompts, self._plan.salt
        if (kept := self._store.lookup(prompt.ids, salt=salt)) < prompt.length:
            found = self._store.explain(prompt.ids, salt=salt)
            cause = found.detail if found.reason == "unreachable" else "it is full or read-only"
            raise KVCodecError(
                f"cannot prefill: the store kept only {kept} of a prompt's {prompt.length} "
                f"tokens: {self._failure or cause}"
            )
        return kept

    def _load(self, prompt: Prompt, end: int) -> _Row:
        """Returns a row with the prompt's longest stored prefix of at most `end` tokens."""
        salt, end = self._plan.source(prompt, end)
        device = self._model.device if self._call.quantized is None else "cpu"
        hit = self._store.get(prompt.ids, salt=salt, device=device, end=end)
        if hit and self._plan.has_same_rope(tokens := hit.layout().ends[0]):
            return _Row(prompt, hit, computed=tokens, reused=tokens)
        return _Row(prompt)

    def _advance(self, row: _Row, stop: int, *, store: bool) -> None:
        """Computes a row alone, up to `stop` tokens."""
        ids, quantized = row.prompt.ids, self._call.quantized
        batch: Batch
        if quantized is None:
            batch = PlainBatch(self._model, row.cache, leads=[0])
        else:
            mask = torch.ones_like(ids[:, : row.computed])
            batch = QuantizedBatch(self._model, [Prefix(row.cache)], mask, quantized.empty_copy())
        row.cache = None  # The batch has a copy of it.
        try:
            with self._plan.hooks.watched(interrupt=True), batch.recorded():
                for end in self._plan.passes(row.computed, stop):
                    batch.follow(hf_calls.prefill(self._model, ids[:, :end], batch.past))
        except HookError as error:
            raise BypassError(str(error)) from error
        try:
            (row.cache,), row.computed = batch.rows([0]), stop
        except KVCodecError as error:
            raise BypassError(f"a cache that cannot be read back: {error}") from error
        if store:
            self._save(ids[0, :stop], row.cache)

    def _join(self, rows: list[_Row], columns: int) -> Batch:
        """Moves the rows' caches into the batch that `generate` goes on from."""
        call = self._call
        prefixes = [Prefix(row.cache, row.prompt.lead) for row in rows for _ in range(call.copies)]
        for row in rows:
            row.cache = None
        if call.quantized is not None:
            mask = call.mask[:, :columns].repeat_interleave(call.copies, 0)
            return QuantizedBatch(self._model, prefixes, mask, call.quantized)
        leads = [prefix.lead for prefix in prefixes]
        cache = stacked(prefixes, columns) if columns else None
        del prefixes  # Otherwise the batch would be in memory three times.
        return PlainBatch(self._model, cache, leads, into=call.dynamic)

    def _saving_on_finish(self, batch: Batch, rows: list[_Row], unsaved: set[int]) -> object:
        """Returns the call's stopping criteria, and one that stores each row as it finishes.

        A finished row goes on with pad tokens, which cannot be taken out of a state afterwards.
        """
        settings = self._call.settings
        ends = special_ids(settings, "eos_token_id")
        # A row that another criterion has stopped gets no EOS, but pad tokens at once.
        ends |= special_ids(settings, "pad_token_id") if ends else set()

        def save_finished(sequences: Tensor, *_: object, **__: object) -> Tensor:
            if ends:
                lasts = sequences[:, -1].tolist()
                finished = [n for n in sorted(unsaved) if lasts[n] in ends]
                self._save_answers(batch, rows, finished, sequences, unsaved)
            return sequences.new_zeros(len(sequences), dtype=torch.bool)

        criteria = [*(self._call.arguments.get("stopping_criteria") or ()), save_finished]
        return hf.import_transformers().StoppingCriteriaList(criteria)

    def _save_answers(
        self,
        batch: Batch,
        rows: list[_Row],
        indices: Sequence[int],
        sequences: Tensor,
        unsaved: set[int],
    ) -> None:
        """Stores these rows up to their last token, which has no cache yet."""
        plan, columns = self._plan, sequences.shape[1] - 1
        # Phi-3 may have left this cache behind for one of its own.
        if not indices or batch.past.get_seq_length() != columns:
            return
        if not plan.is_storable_at(columns):
            return
        unsaved.difference_update(indices)
        try:
            for index, cache in zip(indices, batch.rows(indices), strict=True):
                prompt = rows[index].prompt
                # The prompt gets a tail of its own, since it may come again without this answer.
                is_new = not plan.may_spoil(prompt) and rows[index].reused < plan.end(prompt)
                if is_new and not cache.states:
                    self._save(prompt.ids[0], leading(cache, prompt.length))
                self._save(sequences[index, prompt.lead : columns], cache)
        except KVCodecError as error:
            self._note_failure(error)

    def _save(self, ids: Tensor, cache: KVCache[Tensor]) -> None:
        # A quantised call's entries have every token of every layer. See `Plan.source`.
        if self._call.quantized is not None and any(cache.layout().starts):
            return
        try:
            if self._may_store(cache):
                self._store.put(ids, cache, salt=self._plan.salt, tail=True)
        except KVCodecError as error:
            self._note_failure(error)

    def _note_failure(self, error: KVCodecError) -> None:
        """Reports a cache that is not stored. The answer is still good."""
        if str(error) != self._failure:
            _log.warning("the cache is not stored: %s", error)
        self._failure = str(error)


class _ResumedStreamer:
    """Wraps a streamer when `generate` starts again, so that it does not get the prompt twice."""

    def __init__(self, streamer: BaseStreamer) -> None:
        self._streamer, self._expects_prompt = streamer, True

    def put(self, ids: Tensor) -> None:
        if not self._expects_prompt:
            self._streamer.put(ids)
        self._expects_prompt = False

    def end(self) -> None:
        self._streamer.end()
