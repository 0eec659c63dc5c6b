"""`generate` for transformers, reusing and extending the prefixes in a store."""

import logging
from typing import Any, Self

import torch
from torch import Tensor

from kvcodec.errors import KVCodecError
from kvcodec.integrations import hf, hf_calls, hf_identity
from kvcodec.integrations.hf_check import PrefixCheck
from kvcodec.integrations.hf_hooks import ALTERING_HOOK, HookError, UserHooks
from kvcodec.integrations.hf_identity import namespace_of
from kvcodec.rope import Rope
from kvcodec.store import PrefixStore

__all__ = ["CachedModel", "namespace_of"]

_VERY_LONG = 1 << 30  # tokens, beyond any model's trained length
_log = logging.getLogger("kvcodec.store")


class CachedModel:
    """A causal language model, and a `PrefixStore` for it. `url` and `options` are the store's.

    A hit gives the model's own answer, up to the store's loss. Where it could not, the call goes
    to the model unchanged, and a warning says why.

    Attributes:
        reused: how many tokens of the last prompt came from the store.
        bypassed: why the last call did not use the store, or None if it did.
    """

    def __init__(self, model: Any, url: Any, *, namespace: Any = None, **options: Any) -> None:
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise KVCodecError("expected a causal language model, as AutoModelForCausalLM gives")
        self.model, self.reused = model, 0
        self.bypassed: str | None = None
        self._check, self._hooks = PrefixCheck(model), UserHooks(model)
        if self._check.windows and options.get("profile"):
            raise KVCodecError("a store cannot use a profile for a model with sliding windows")
        self._rope(0)  # refuses a config that it cannot read
        self._opened_as = namespace_of(model) if namespace is None else namespace
        self._seen: tuple[object, str | None] = hf_identity.fingerprint(model), None
        self.store = PrefixStore(url, self._opened_as, **options)
        self._told: set[str] = set()

    @torch.no_grad()
    def generate(self, input_ids: Any = None, *, salt: Any = None, **arguments: Any) -> Any:
        """`model.generate`. A call that the store cannot serve goes to the model unchanged."""
        self.reused, self.bypassed = 0, None
        obstacle = hf_calls.obstacle_in_call(self.model, input_ids, arguments)
        if obstacle := obstacle or self._known_obstacle(input_ids.shape[1]):
            return self._bypass(obstacle, input_ids, arguments)

        prompt = input_ids.shape[1]
        weights, switches = self._changed_weights(), hf_identity.switches(self.model)
        variations = hf_identity.variations(self.model)
        identity = repr([weights, switches, variations])
        with self._hooks.muted():
            obstacle = self._check.obstacle(identity, prompt)
        try:
            if obstacle:
                return self._bypass(obstacle, input_ids, arguments)
            has_long_rope = self._rope(prompt) != self._rope(0)
            return self._serve(
                input_ids, [salt, weights, switches, has_long_rope, *variations], arguments
            )
        finally:
            self._check.note_call(identity)

    def _known_obstacle(self, prompt: int) -> str | None:
        """What an experiment with a few other tokens could miss."""
        if self.model.training:
            return "a model in training mode"
        if self._hooks.any_alters():
            return ALTERING_HOOK
        adapters = hf_identity.adapter_configs(self.model).values()
        if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in adapters):
            return "an activated LoRA, whose start depends on later tokens"
        # Doge keeps each query's best keys, and how it breaks ties depends on the call's length.
        if prompt > getattr(self.model.config, "keep_window_size", prompt):
            return "a prompt so long that the model drops keys"
        # Dynamic RoPE keeps an earlier call's frequencies for a prompt of just the trained length.
        longer, longest = self._rope(prompt + 1), self._rope(_VERY_LONG)
        if longer not in (self._rope(0), longest):
            return "a prompt so long that RoPE depends on its length"
        return None

    def _bypass(self, obstacle: str, ids: Tensor | None, arguments: dict[str, Any]) -> Any:
        self._report(obstacle)
        return self.model.generate(*([] if ids is None else [ids]), **arguments)

    def _report(self, obstacle: str) -> None:
        self.reused, self.bypassed = 0, obstacle
        if obstacle not in self._told:
            self._told.add(obstacle)
            _log.warning("the store is not used with %s", obstacle)

    def _serve(self, ids: Tensor, salt: list[Any], arguments: dict[str, Any]) -> Any:
        settings, prompt = hf_calls.settings_of(self.model, arguments), ids.shape[1]
        copies = max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)
        # The last token is always computed, for its logits. A hook that acts only in a prefill
        # would take a single one for a decoding step, and not show that it alters.
        end = max(prompt - (2 if self._hooks.exist() else 1), 0)
        rope, past = self._rope(prompt), self._load(ids, salt, end)
        self.reused = past.get_seq_length()

        # A window slides on, beams are reordered, and a long answer may change the RoPE. Such a
        # prompt is saved while its cache is at hand.
        is_fleeting = self._check.windows or copies > 1 or rope != self._rope(_VERY_LONG)
        boundary = end - end % self.store.chunk_tokens
        if is_fleeting and self.reused < boundary and self._rope(boundary) == rope:
            try:
                with self._hooks.watched(interrupt=True):
                    past = hf_calls.cache_in(hf_calls.prefill(self.model, ids[:, :boundary], past))
            except HookError as error:
                return self._bypass(str(error), ids, arguments)
            self._save(ids, past, salt)
        if copies > 1:
            past.batch_repeat_interleave(copies)

        try:
            with self._hooks.watched(interrupt=past.get_seq_length() > 0):
                output = hf_calls.generate_from(self.model, ids, past, arguments)
        except HookError as error:
            if arguments.get("streamer") is not None:
                arguments = arguments | {"streamer": _ResumedStreamer(arguments["streamer"])}
            return self._bypass(str(error), ids, arguments)
        past = hf_calls.cache_in(output)
        if copies == 1 and self._rope(past.get_seq_length()) == rope:
            self._save(output.sequences, past, salt)
        return output if settings.get("return_dict_in_generate") else output.sequences

    def _load(self, ids: Tensor, salt: list[Any], end: int) -> Any:
        """The cache to go on from, of at most `end` tokens."""
        hit = self.store.get(ids, salt=salt, device=self.model.device, end=end)
        if hit and self._rope(hit.tokens) == self._rope(ids.shape[1]):
            return hf_calls.restored_cache(self.model, hit)
        return hf_calls.empty_cache(self.model)

    def _save(self, ids: Tensor, past: Any, salt: list[Any]) -> None:
        if self._hooks.any_alters():
            if not self.reused:
                self._report(ALTERING_HOOK)
            return
        try:
            cache = hf.from_transformers(past, self.model.config)
            self.store.put(ids[0, : past.get_seq_length()], cache, salt=salt)
        except KVCodecError as error:  # the answer is still good
            _log.warning("the cache is not stored: %s", error)

    def _changed_weights(self) -> str | None:
        """Their digest, if they are not those that the store was opened for."""
        now = hf_identity.fingerprint(self.model)
        if now != self._seen[0]:
            digest = hf_identity.digest_of(self.model)
            self._seen = now, None if digest == self._opened_as else digest
        return self._seen[1]

    def _rope(self, tokens: int) -> object:
        return Rope.from_config(self.model.config, tokens=tokens)

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class _ResumedStreamer:
    """For a streamer that was given the prompt by a call that then had to start again."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._expects_prompt = streamer, True

    def put(self, ids: Tensor) -> None:
        if not self._expects_prompt:
            self._streamer.put(ids)
        self._expects_prompt = False

    def end(self) -> None:
        self._streamer.end()
