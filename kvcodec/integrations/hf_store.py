"""Puts a store behind a transformers model's `generate`, to reuse and extend stored prefixes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.coding.options import CodingOptions
from kvcodec.coding.profile_argument import checked_transform
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.integrations import hf_identity, hf_prompts
from kvcodec.integrations.hf_check import PrefixCheck
from kvcodec.integrations.hf_hooks import ALTERING_HOOK, UserHooks
from kvcodec.integrations.hf_identity import namespace_of
from kvcodec.integrations.hf_planning import VERY_LONG, Identity, Plan, rope_at
from kvcodec.integrations.hf_prompts import BypassError, Call
from kvcodec.integrations.hf_proxy import ModelProxy
from kvcodec.integrations.hf_redirection import Redirection
from kvcodec.integrations.hf_serving import Serving
from kvcodec.layout import MAX_TOKENS
from kvcodec.profile import Profile
from kvcodec.store import PrefixStore
from kvcodec.store.explaining import Explanation

if TYPE_CHECKING:
    from transformers import PreTrainedModel

__all__ = ["CachedModel", "namespace_of"]

_log = logging.getLogger("kvcodec.store")


class CachedModel(ModelProxy):
    """Wraps a causal language model, and keeps the caches of its prompts in a `PrefixStore`.

    A hit gives the model's own answer, up to the store's loss. Where it could not, the call goes
    to the model unchanged, and a warning says why. Use it from one thread at a time.

    It goes where the model goes, such as into a `pipeline`: it has the model's attributes and
    methods, and `model.generate = cached.generate` works too.

    Args:
        url: the store's tier, or a list of tiers, as for `PrefixStore`.
        namespace: names the weights and the config. By default they are hashed.
        options: how the store compresses. The default is lossy.
        any_weights: uses a profile even if it was calibrated on other weights.
        state_interval: for a model with states, keeps one every so many tokens of a prompt too.
        model_name: what `kvcodec store list` shows. By default it is the model's name or path.
        keywords: the store's other arguments, or the fields of `options` one by one.

    Attributes:
        model: the wrapped model, which can still be called directly.
        store: the `PrefixStore`.
        reused: how many tokens of the last call's prompts came from the store, in all.
        reused_by_row: the same for each of those prompts.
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
        model_name: str | None = None,
        **keywords: Any,
    ) -> None:
        model = model.model if isinstance(model, CachedModel) else model
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise KVCodecError("expected a causal language model, as AutoModelForCausalLM gives")
        self.reused = 0
        self.reused_by_row: list[int] = []
        self.bypassed: str | None = None
        self.model, self._redirection = model, Redirection(model)
        self._check, self._hooks = PrefixCheck(model), UserHooks(model)
        keywords["profile"] = checked_transform(keywords.get("profile"))
        self._profile = keywords["profile"] or getattr(options, "profile", None)
        self._any_weights, self._profile_fits = any_weights, True
        self._state_interval = None
        if state_interval is not None:
            self._state_interval = whole_number("state_interval", state_interval, 1, MAX_TOKENS)
        rope_at(model, 0)  # refuses a config that it cannot read
        self._check_weights()
        self._namespace = namespace_of(model) if namespace is None else namespace
        self._fingerprint = hf_identity.fingerprint(model)
        self._new_digest: str | None = None  # of the weights, once they have changed
        if not self._check.has_attention:  # `bits` counts keys and values, and there are none.
            options, keywords["bits"] = options and replace(options, bits=None), None
        if model_name is None:
            model_name = str(getattr(model, "name_or_path", "") or type(model).__name__)
        self.store = PrefixStore(
            url, self._namespace, options=options, model_name=model_name, **keywords
        )
        self._misfit: str | None = None  # why the profile cannot code the model's caches
        self._reported: set[str] = set()

    @torch.no_grad()
    def generate(
        self, input_ids: Any = None, *more: Any, salt: object = None, **keywords: Any
    ) -> Any:
        """Does what `model.generate` does, but takes each prompt's longest prefix from the store.

        The prompts and the answers are then stored. Calls with different `salt`s share no entries.
        A call that the store cannot serve goes to the model unchanged.
        """
        arguments = hf_prompts.named(input_ids, more, keywords)
        if self._redirection.is_entered():
            with self._redirection.passed_on() as generate:
                return hf_prompts.call_with(generate, arguments)
        self._note([0] * _count_rows(arguments["inputs"]))
        with self._redirection.entered():
            serving = None
            try:
                with self._planned(hf_prompts.read_call(self.model, arguments), salt) as plan:
                    serving = Serving(plan, self._may_store)
                    output = serving.generate()
            except BypassError as error:
                obstacle = str(error)
                if serving and serving.streamer is not None:
                    arguments["streamer"] = serving.streamer
            else:
                self._note(serving.reused)
                if self._misfit or (self._hooks.any_alters() and not self.reused):
                    self._report(self._misfit or ALTERING_HOOK)
                return output
            self._report(obstacle)
            return hf_prompts.call_with(self.model.generate, arguments)

    @torch.no_grad()
    def prefill(
        self,
        input_ids: Any = None,
        attention_mask: Any = None,
        *,
        salt: object = None,
        **keywords: Any,
    ) -> int:
        """Stores prompts and generates nothing, so that they hit later, alone or with more text.

        It computes only what is not stored yet, and returns once the entries are written.

        Args:
            input_ids: one prompt or several, as lists or a tensor, or a tokenizer's whole output.
            attention_mask: has 0 for padding, which may be on either side.
            keywords: as for `generate`, such as `prefill_chunk_size`.

        Returns:
            How many tokens the prompts have, all of which are now stored. `reused` tells how many
            of them were there before.

        Raises:
            KVCodecError: if `generate` would bypass the store, or the store did not keep a prompt.
        """
        self._note([])
        servings = []
        try:
            for call in hf_prompts.read_prefill(self.model, input_ids, attention_mask, keywords):
                with self._redirection.entered(), self._planned(call, salt) as plan:
                    servings.append(Serving(plan, self._may_store))
                    servings[-1].prefill()
                if self._misfit or self._hooks.any_alters():
                    raise BypassError(self._misfit or ALTERING_HOOK)
        except BypassError as error:
            self.bypassed = str(error)
            raise KVCodecError(f"cannot prefill: the store is not used with {error}") from None
        self._note([tokens for serving in servings for tokens in serving.reused])
        self.store.flush()
        # This comes last, since a later prompt may have evicted an earlier one.
        return sum(serving.require_stored() for serving in servings)

    @torch.no_grad()
    def explain(
        self, input_ids: Any = None, *more: Any, salt: object = None, **keywords: Any
    ) -> Explanation | list[Explanation]:
        """Says how far `generate` would hit with these arguments, and why no further.

        It generates and stores nothing. A batch gets a list, with an item for each row. It also
        takes prompts in the forms that `prefill` does, and explains each as if it came alone.
        """
        arguments = hf_prompts.named(input_ids, more, keywords)
        arguments = hf_prompts.unpacked(self.model, arguments)
        ids, calls = arguments["inputs"], [arguments]
        if ids is not None and not (isinstance(ids, Tensor) and ids.ndim == 2):
            calls = hf_prompts.one_by_one(self.model, arguments)
        found = [row for each in calls for row in self._explain(each, salt)]
        return found if len(found) > 1 else found[0]

    def _explain(self, arguments: dict[str, Any], salt: object) -> list[Explanation]:
        try:
            call = hf_prompts.read_call(self.model, arguments)
            with self._redirection.entered(), self._planned(call, salt) as plan:
                return list(map(plan.explain, call.prompts))
        except BypassError as error:
            bypassed = Explanation("bypassed", 0, f"the store is not used with {error}")
            return [bypassed] * _count_rows(arguments["inputs"])

    @contextmanager
    def _planned(self, call: Call, salt: object) -> Iterator[Plan]:
        """Yields the plan that serves a call, or raises `BypassError`. It may run the check."""
        if obstacle := self._known_obstacle(call.width):
            raise BypassError(obstacle)
        model, weights = self.model, self._changed_weights()
        if obstacle := self._misfit if self._profile_fits else "a profile of other weights":
            raise BypassError(obstacle)
        identity = Identity(
            weights, hf_identity.switches(model), hf_identity.adapter_settings(model)
        )
        name, check = repr(identity), self._check
        plan = Plan(
            model, self.store, check, self._hooks, self._state_interval, call, salt, identity
        )
        with self._hooks.muted():
            obstacle = check.obstacle(name, call.width) or plan.obstacle()
            if call.is_batch and not obstacle:
                obstacle = check.batch_obstacle(name, call.width, is_padded=call.is_padded)
        try:
            if obstacle:
                raise BypassError(obstacle)
            yield plan
        finally:
            check.note_call(name)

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
        own, *fixed = (rope_at(self.model, tokens) for tokens in (length + 1, 0, VERY_LONG))
        if own not in fixed:
            return "a prompt so long that RoPE depends on its length"
        return None

    def _note(self, reused: list[int]) -> None:
        self.reused, self.reused_by_row, self.bypassed = sum(reused), reused, None

    def _report(self, obstacle: str) -> None:
        self._note([0] * len(self.reused_by_row))
        self.bypassed = obstacle
        if obstacle not in self._reported:
            self._reported.add(obstacle)
            _log.warning("the store is not used with %s", obstacle)

    def _may_store(self, cache: KVCache[Tensor]) -> bool:
        """Refuses a cache that a hook has altered, or that shows the profile not to fit."""
        try:
            if self._profile:
                # A store pads the layers whose windows have slid, so their tokens do not matter.
                shapes = cache.converted(lambda array: cache.array(array)[..., :0, :])
                shapes.start = 0
                self._profile.require_fits(shapes.layout())
        except KVCodecError as error:
            self._misfit = f"a profile that does not fit the model: {error}"
        return not (self._misfit or self._hooks.any_alters())

    def _changed_weights(self) -> str | None:
        """Returns the weights' digest, or None if the store was opened for these weights."""
        now = hf_identity.fingerprint(self.model)
        if now != self._fingerprint:
            digest = hf_identity.digest_of(self.model)
            self._fingerprint, self._new_digest = now, None if digest == self._namespace else digest
            try:
                self._misfit = None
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

    def close(self) -> None:
        """Waits for the saves, and closes the store. The model gets its own `generate` back."""
        self._redirection.close()
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _count_rows(ids: object) -> int:
    return max(len(ids), 1) if isinstance(ids, Tensor) and ids.ndim == 2 else 1
