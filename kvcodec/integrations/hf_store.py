"""Puts a store behind a transformers model's `generate`, to reuse and extend stored prefixes."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.profile_argument import checked_transform
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.integrations import hf, hf_calls, hf_identity
from kvcodec.integrations.hf_check import PrefixCheck
from kvcodec.integrations.hf_hooks import ALTERING_HOOK, HookError, UserHooks
from kvcodec.integrations.hf_identity import namespace_of
from kvcodec.layout import MAX_TOKENS
from kvcodec.profile import Profile
from kvcodec.rope import Rope
from kvcodec.store import PrefixStore

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel
    from transformers.generation import BaseStreamer

__all__ = ["CachedModel", "namespace_of"]

_VERY_LONG = 1 << 30  # tokens, beyond any model's trained length
_log = logging.getLogger("kvcodec.store")


class CachedModel:
    """Wraps a causal language model, and keeps the caches of its prompts in a `PrefixStore`.

    A hit gives the model's own answer, up to the store's loss. Where it could not, the call goes
    to the model unchanged, and a warning says why. Use it from one thread at a time.

    Args:
        url: the store's tier, or a list of tiers, as for `PrefixStore`.
        namespace: names the weights and the config. By default they are hashed.
        options: how the store compresses. The default is lossy.
        any_weights: uses a profile even if it was calibrated on other weights.
        state_interval: for a model with states, keeps one every so many tokens of a prompt too.
        keywords: the store's other arguments, or the fields of `options` one by one.

    Attributes:
        model: the wrapped model, which can still be called directly.
        store: the `PrefixStore`.
        reused: how many tokens of the last prompt came from the store.
        bypassed: why the last call did not use the store, or None if it did.
    """

    def __init__(
        self,
        model: "PreTrainedModel",
        url: Any,
        *,
        namespace: object = None,
        options: CodingOptions | None = None,
        any_weights: bool = False,
        state_interval: int | None = None,
        **keywords: Any,
    ) -> None:
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise KVCodecError("expected a causal language model, as AutoModelForCausalLM gives")
        self.model, self.reused = model, 0
        self.bypassed: str | None = None
        self._check, self._hooks = PrefixCheck(model), UserHooks(model)
        keywords["profile"] = checked_transform(keywords.get("profile"))
        self._profile = keywords["profile"] or getattr(options, "profile", None)
        self._any_weights, self._profile_fits = any_weights, True
        self._state_interval = None
        if state_interval is not None:
            self._state_interval = whole_number("state_interval", state_interval, 1, MAX_TOKENS)
        self._rope(0)  # refuses a config that it cannot read
        self._check_weights()
        self._namespace = namespace_of(model) if namespace is None else namespace
        self._fingerprint = hf_identity.fingerprint(model)
        self._new_digest: str | None = None  # of the weights, once they have changed
        if not self._check.has_attention:  # `bits` counts keys and values, and there are none.
            options, keywords["bits"] = options and replace(options, bits=None), None
        self.store = PrefixStore(url, self._namespace, options=options, **keywords)
        self._reported: set[str] = set()

    @torch.no_grad()
    def generate(self, input_ids: Any = None, *, salt: object = None, **arguments: Any) -> Any:
        """Does what `model.generate` does, but takes the prompt's longest prefix from the store.

        The prompt and the answer are then stored. Calls with different `salt`s share no entries.
        A call that the store cannot serve goes to the model unchanged.
        """
        self.reused, self.bypassed = 0, None
        obstacle = hf_calls.obstacle_in_call(self.model, input_ids, arguments)
        if obstacle := obstacle or self._known_obstacle(input_ids.shape[1]):
            return self._bypass(obstacle, input_ids, arguments)

        length = input_ids.shape[1]
        weights, switches = self._changed_weights(), hf_identity.switches(self.model)
        if not self._profile_fits:
            return self._bypass("a profile of other weights", input_ids, arguments)
        adapters = hf_identity.adapter_settings(self.model)
        identity = repr([weights, switches, adapters])
        with self._hooks.muted():
            obstacle = self._check.obstacle(identity, length)
        try:
            if obstacle:
                return self._bypass(obstacle, input_ids, arguments)
            has_long_rope = self._rope(length) != self._rope(0)
            # This list goes into the store's keys, so a change to it turns entries into misses.
            full_salt = [salt, weights, switches, has_long_rope, *adapters]
            if self._check.has_states or self._check.has_exact_rows:  # Their forms keep changing.
                full_salt.append(hf.import_transformers().__version__)
            return self._serve(input_ids, full_salt, arguments)
        finally:
            self._check.note_call(identity)

    def _known_obstacle(self, length: int) -> str | None:
        """Returns an obstacle that `PrefixCheck`'s experiment, with its few tokens, could miss."""
        if self.model.training:
            return "a model in training mode"
        if self._hooks.any_alters():
            return ALTERING_HOOK
        adapters = hf_identity.adapter_configs(self.model).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            return "an activated LoRA, whose start depends on later tokens"
        # Doge keeps each query's best keys, and how it breaks ties depends on the call's length.
        if length > getattr(self.model.config, "keep_window_size", length):
            return "a prompt so long that the model drops keys"
        # Dynamic RoPE keeps an earlier call's frequencies for a prompt of just the trained length.
        if self._rope(length + 1) not in (self._rope(0), self._rope(_VERY_LONG)):
            return "a prompt so long that RoPE depends on its length"
        return None

    def _bypass(self, obstacle: str, ids: Tensor | None, arguments: dict[str, Any]) -> object:
        self._report(obstacle)
        if ids is None:
            return self.model.generate(**arguments)
        return self.model.generate(ids, **arguments)

    def _report(self, obstacle: str) -> None:
        self.reused, self.bypassed = 0, obstacle
        if obstacle not in self._reported:
            self._reported.add(obstacle)
            _log.warning("the store is not used with %s", obstacle)

    def _serve(self, ids: Tensor, salt: list[object], arguments: dict[str, Any]) -> object:
        """Loads the longest stored prefix, generates from it, and stores what is new."""
        settings, length = hf_calls.settings_of(self.model, arguments), ids.shape[1]
        copies = max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)
        # The last token is always computed, for its logits. A hook that acts only in a prefill
        # would take a single one for a decoding step, and not show that it alters.
        end = max(length - (2 if self._hooks.exist() or not self._check.keeps_answers else 1), 0)
        rope, past = self._rope(length), self._load(ids, salt, end)
        self.reused = int(past.get_seq_length())

        # Beams are reordered, and a long answer may change the RoPE. Both spoil the cache.
        may_spoil = copies > 1 or rope != self._rope(_VERY_LONG)
        try:
            for stop in self._stops(ids, salt, end, may_spoil=may_spoil):
                if self._rope(stop) == rope:
                    with self._hooks.watched(interrupt=True), hf.Recording(past) as recording:
                        past = hf_calls.cache_in(hf_calls.prefill(self.model, ids[:, :stop], past))
                    self._save(ids, past, recording, salt)
                    del recording  # It holds the rows that have left the windows.
        except HookError as error:
            return self._bypass(str(error), ids, arguments)
        if (computed := int(past.get_seq_length())) and copies > 1:
            past = hf_calls.repeated(self.model, past, copies)

        recording = hf.Recording(past)
        try:
            with (
                self._hooks.watched(interrupt=computed > 0),
                recording if copies == 1 else nullcontext(),
            ):
                output = hf_calls.generate_from(self.model, ids, past, arguments)
        except HookError as error:
            if arguments.get("streamer") is not None:
                arguments = arguments | {"streamer": _ResumedStreamer(arguments["streamer"])}
            return self._bypass(str(error), ids, arguments)
        past = hf_calls.cache_in(output)
        if (
            copies == 1
            and self._check.keeps_answers
            and self._rope(int(past.get_seq_length())) == rope
        ):
            # The prompt gets a tail of its own, since it may come again without this answer.
            is_new = not may_spoil and self.reused < end
            self._save(output.sequences, past, recording, salt, also_at=length if is_new else None)
        return output if settings.get("return_dict_in_generate") else output.sequences

    def _stops(self, ids: Tensor, salt: list[object], end: int, *, may_spoil: bool) -> list[int]:
        """Returns the lengths, up to `end`, at which the prefill pauses to store what it has."""
        boundary = end - end % self.store.chunk_tokens
        if self._check.has_states:
            stops = {self.store.branch_point(ids, salt=salt, end=end), boundary}
            # A prompt that is shorter than a chunk can hit too.
            if not (boundary or self.reused) or not self._check.keeps_answers:
                stops.add(end)
            if interval := self._state_interval:
                stops.update(range(interval, end + 1, interval))
        elif may_spoil:
            stops = {end}
        else:  # What has left the windows need not stay in memory during the answer.
            stops = {boundary} if self._check.windows else set()
        spaced, fewest = [self.reused], 1 if self._check.keeps_answers else 2
        for stop in sorted(stops):
            if stop >= spaced[-1] + fewest:
                spaced.append(stop)
        return spaced[1:]

    def _load(self, ids: Tensor, salt: list[object], end: int) -> "Cache":
        """Returns the cache to continue from, which has at most `end` tokens and may be empty."""
        hit = self.store.get(ids, salt=salt, device=self.model.device, end=end)
        if hit and self._rope(hit.layout().ends[0]) == self._rope(ids.shape[1]):
            return hf_calls.restored_cache(self.model, hit)
        return hf_calls.empty_cache(self.model)

    def _save(
        self,
        ids: Tensor,
        past: "Cache",
        recording: hf.Recording,
        salt: list[object],
        also_at: int | None = None,
    ) -> None:
        """Stores the cache, and first its leading `also_at` tokens, unless it has states."""
        if self._hooks.any_alters():
            if not self.reused:
                self._report(ALTERING_HOOK)
            return
        try:
            cache = hf.from_transformers(past, self.model.config, recording=recording)
            if misfit := self._misfit(cache):
                self._report(misfit)
                return
            if also_at and not cache.states:
                self.store.put(ids[0, :also_at], _leading(cache, also_at), salt=salt, tail=True)
            self.store.put(ids[0, : past.get_seq_length()], cache, salt=salt, tail=True)
        except KVCodecError as error:  # the answer is still good
            _log.warning("the cache is not stored: %s", error)

    def _misfit(self, cache: KVCache[Tensor]) -> str | None:
        """Says why the profile cannot code this model's caches. Only a real cache shows that."""
        try:
            if self._profile:
                # A store pads the layers whose windows have slid, so their tokens do not matter.
                shapes = cache.converted(lambda array: cache.array(array)[..., :0, :])
                shapes.start = 0
                self._profile.require_fits(shapes.layout())
        except KVCodecError as error:
            return f"a profile that does not fit the model: {error}"
        return None

    def _changed_weights(self) -> str | None:
        """Returns the weights' digest, or None if the store was opened for these weights."""
        now = hf_identity.fingerprint(self.model)
        if now != self._fingerprint:
            digest = hf_identity.digest_of(self.model)
            self._fingerprint, self._new_digest = now, None if digest == self._namespace else digest
            try:
                self._check_weights()
                self._profile_fits = True
            except KVCodecError:  # The call can still be answered, without the store.
                self._profile_fits = False
        return self._new_digest

    def _check_weights(self) -> None:
        """Refuses a profile that was calibrated on other weights than the model now has."""
        if isinstance(self._profile, Profile):
            if warning := self._profile.check_weights(self.model, any_weights=self._any_weights):
                _log.warning("%s", warning)

    def _rope(self, tokens: int) -> object:
        """Returns the RoPE of a sequence this long. Only dynamic RoPE and longrope vary by it."""
        return Rope.from_config(self.model.config, tokens=tokens)

    def close(self) -> None:
        """Waits for the saves, and closes the store. The model stays usable."""
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _leading(cache: KVCache[Tensor], tokens: int) -> KVCache[Tensor]:
    """Returns a view of the positions before `tokens`, in a cache without states."""
    cut = cache.converted(lambda array: cache.array(array)[..., : tokens - array.start, :])
    cut.exact_rows = {name: rows[..., :tokens, :] for name, rows in cache.exact_rows.items()}
    return cut


class _ResumedStreamer:
    """Wraps a streamer when `generate` starts again, so that it does not get the prompt twice."""

    def __init__(self, streamer: "BaseStreamer") -> None:
        self._streamer, self._expects_prompt = streamer, True

    def put(self, ids: Tensor) -> None:
        if not self._expects_prompt:
            self._streamer.put(ids)
        self._expects_prompt = False

    def end(self) -> None:
        self._streamer.end()
