"""Decides where one call's hits may end, and at which lengths its prompts are stored.

It loads and computes nothing, so a call can be explained by the plan that would serve it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from kvcodec.integrations import hf
from kvcodec.integrations.hf_check import PrefixCheck
from kvcodec.integrations.hf_hooks import UserHooks
from kvcodec.integrations.hf_prompts import Call, Prompt
from kvcodec.rope import Rope
from kvcodec.store import PrefixStore
from kvcodec.store.explaining import Explanation
from kvcodec.store.keys import TenantSalt

if TYPE_CHECKING:
    from transformers import PreTrainedModel

VERY_LONG = 1 << 30  # tokens, beyond any model's trained length


def rope_at(model: PreTrainedModel, tokens: int) -> object:
    """Returns the RoPE of a sequence this long. Only dynamic RoPE and longrope vary by it."""
    return Rope.from_config(model.config, tokens=tokens)


class Identity(NamedTuple):
    """What decides a model's caches beside the store's namespace. See `hf_identity`."""

    weights: str | None  # their digest, if they have changed
    switches: list[object]
    adapters: list[str]


@dataclass(frozen=True)
class Plan:
    """How a call is served, once `check` has found no obstacle for its width.

    Attributes:
        tenant: the caller's salt.
    """

    model: PreTrainedModel
    store: PrefixStore
    check: PrefixCheck
    hooks: UserHooks
    state_interval: int | None
    call: Call
    tenant: object
    identity: Identity

    @cached_property
    def salt(self) -> TenantSalt:
        """The salt that the call stores under.

        With a quantised cache, each layer's loss reaches the keys and values of the layers above.
        So those entries are kept apart, where no plain call finds them.
        """
        if self.call.quantized is None:
            return self._salt_with()
        return self._salt_with({"quantized": self.call.quantized.settings})

    def _salt_with(self, *more: object) -> TenantSalt:
        weights, switches, adapters = self.identity
        # This list goes into the store's keys, so a change to it turns entries into misses.
        parts = [self.tenant, weights, switches, not self.has_same_rope(0), *adapters]
        if self.check.has_states or self.check.has_exact_rows:  # Their forms keep changing.
            parts.append(hf.import_transformers().__version__)
        return TenantSalt([*parts, *more], self.tenant)

    @cached_property
    def _rope(self) -> object:
        return rope_at(self.model, self.call.width)

    def has_same_rope(self, tokens: int) -> bool:
        return rope_at(self.model, tokens) == self._rope

    @cached_property
    def _fewest(self) -> int:
        """The fewest tokens of a forward pass whose cache may be stored or continued."""
        return 1 if self.check.keeps_answers else 2

    @cached_property
    def _last_column(self) -> int:
        """The column from which on `generate` computes the batch, however much is stored.

        The last token is always computed, for its logits. A hook that acts only in a prefill would
        take a single one for a decoding step, and not show that it alters.
        """
        return max(self.call.width - (2 if self.hooks.exist() else self._fewest), 0)

    def end(self, prompt: Prompt) -> int:
        """Returns the length of the longest hit that the call could use."""
        return max(min(self._last_column - prompt.lead, prompt.length), 0)

    @cached_property
    def _is_chunked(self) -> bool:
        return self.call.chunk is not None and self.call.chunk < self.call.width

    def obstacle(self) -> str | None:
        """Returns why the call's batch, chunks or cache cannot be served with this model."""
        call, check = self.call, self.check
        shortest = min(map(self.end, call.prompts))
        if call.is_batch and not self.has_same_rope(shortest):
            return "a batch with prompts on both sides of the length at which RoPE changes"
        if self._is_chunked and call.chunk:
            first_chunk = max(call.chunk - min(prompt.lead for prompt in call.prompts), 0)
            if not self.has_same_rope(min(first_chunk, shortest)):
                return "a prefill_chunk_size that makes RoPE change between the chunks"
        if any(map(call.is_right_padded, call.prompts)) and (check.has_states or check.windows):
            return "padding on the right, in a model with states or sliding windows"
        if call.is_batch and check.has_states and self._last_column < call.width - 1:
            if min(prompt.length for prompt in call.prompts) < 4:  # too few for two such passes
                return "a batch with a prompt of under four tokens, in this model with states"
        if call.is_padded and not self.is_storable_at(call.width):
            return "a padded batch so long that the model's attention depends on the padding"
        # Phi-3 replaces the cache that it is given, once a prompt is longer than this.
        trained = getattr(self.model.config, "original_max_position_embeddings", None)
        given = call.dynamic if call.quantized is None else call.quantized
        if given is not None and call.width > (trained or VERY_LONG):
            return f"a {type(given).__name__}, for a prompt so long that the model may replace it"
        return None

    def is_storable_at(self, columns: int) -> bool:
        """Tells whether the rows of a batch this long still have the caches of lone prompts."""
        config = self.model.config.get_text_config(decoder=True)
        # Llama 4 scales its queries by their column, and not by their position.
        if self.call.is_padded and getattr(config, "attn_temperature_tuning", False):
            if columns >= config.floor_scale:
                return False
        return self.has_same_rope(columns)

    def keeps_answer(self, prompt: Prompt) -> bool:
        """Beams are reordered, and an answer after padding does not continue its prompt."""
        is_whole = self.call.copies == 1 and not self.call.is_right_padded(prompt)
        return is_whole and self.check.keeps_answers

    def may_spoil(self, prompt: Prompt) -> bool:
        """Tells whether the cache may be unfit for the store once there is an answer."""
        return not self.keeps_answer(prompt) or not self.has_same_rope(VERY_LONG)

    def source(self, prompt: Prompt, end: int) -> tuple[TenantSalt, int]:
        """Returns the salt and the `end` with which to load a prompt."""
        ids, plain = prompt.ids, self._salt_with()
        if self.call.quantized is not None:
            own, shared = (self.store.lookup(ids, salt=s, end=end) for s in (self.salt, plain))
            # A plain hit has only the windows of sliding layers, so nothing can be stored on top of
            # it. That pays only if it is most of the prompt. And a quantised layer has just one
            # start for all rows of a batch.
            has_slid = shared >= min(self.check.windows, default=VERY_LONG)
            is_worth_it = not has_slid or (2 * shared >= prompt.length and not self.call.is_batch)
            return plain if shared > own and is_worth_it else self.salt, end
        if self._needs_gap and end and self.store.lookup(ids, salt=plain, end=end) == end - 1:
            return plain, max(end - 2, 0)
        return plain, end

    @property
    def _needs_gap(self) -> bool:
        """Whether a row may have to be computed up to its `end`, which one token cannot do."""
        return self._fewest > 1 and (self.call.is_batch or self._is_chunked)

    def stops(self, prompt: Prompt, computed: int) -> list[int]:
        """Returns the lengths at which a prompt's prefill pauses to store what it has."""
        end = self.end(prompt)
        boundary = end - end % self.store.chunk_tokens
        if self.check.has_states:
            stops = {self.store.branch_point(prompt.ids, salt=self.salt, end=end), boundary}
            # A prompt that is shorter than a chunk can hit too.
            if not (boundary or computed) or not self.check.keeps_answers:
                stops.add(end)
            if interval := self.state_interval:
                stops.update(range(interval, end + 1, interval))
            if self._needs_gap:
                stops.discard(end - 1)
        elif self.may_spoil(prompt):
            stops = {end}
        else:  # What has left the windows need not stay in memory during the answer.
            stops = {boundary} if self.check.windows and self.call.quantized is None else set()
        spaced = [computed]
        for stop in sorted(stops):
            if stop >= spaced[-1] + self._fewest and self.has_same_rope(stop):
                spaced.append(stop)
        return spaced[1:]

    def serves_again(self, prompt: Prompt) -> bool:
        """Tells whether a wholly stored prompt itself hits, which takes an earlier state."""
        if not self.check.has_states:
            return True
        end = self.end(prompt)
        hit = self.store.lookup(prompt.ids, salt=self.salt, end=end)
        return hit >= max(end - end % self.store.chunk_tokens, min(end, 1))

    def columns(self, computed: Sequence[int]) -> int:
        """Returns the column up to which the rows are computed alone, given what each has."""
        rows = list(zip(self.call.prompts, computed, strict=True))
        columns = max((prompt.lead + own for prompt, own in rows if own), default=0)
        # transformers 5.17 ignores the cache when it prefills in chunks, so that is done here.
        is_too_wide = self.call.width - columns > (self.call.chunk or VERY_LONG)
        # A state must not be carried through padding.
        is_uneven = self.check.has_states and len(rows) > 1
        is_uneven = is_uneven and any(prompt.lead + own != columns for prompt, own in rows)
        behind = [columns - prompt.lead for prompt, own in rows if columns - prompt.lead > own]
        if is_too_wide or is_uneven or not all(map(self.has_same_rope, behind)):
            return self._last_column if any(map(self.end, self.call.prompts)) else 0
        return columns

    def passes(self, computed: int, stop: int) -> list[int]:
        """Returns the length after each forward pass that takes a prompt on to `stop`."""
        step = max(self.call.chunk or VERY_LONG, self._fewest)
        return [*range(computed + step, stop - self._fewest + 1, step), stop]

    def explain(self, prompt: Prompt) -> Explanation:
        salt, end = self.source(prompt, self.end(prompt))
        found = self.store.explain(prompt.ids, salt=salt, end=end)
        if found.tokens and not self.has_same_rope(found.tokens):
            detail = f"only {found.tokens} tokens are stored, and RoPE changes after that length"
            return Explanation("never stored", 0, detail)
        if self.call.quantized is not None and not found.tokens and found.reason == "never stored":
            # A quantised call would also have taken a plain call's entries.
            plain = self.store.explain(prompt.ids, salt=self._salt_with(), end=end)
            return found if plain.tokens else plain
        return found
