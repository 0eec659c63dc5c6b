"""`generate` for transformers, reusing and extending the prefixes in a store."""

import logging
from typing import Any, Self

import torch

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.integrations import hf
from kvcodec.integrations.hf_identity import fingerprint, namespace_of, switches
from kvcodec.rope import Rope
from kvcodec.store import PrefixStore

__all__ = ["CachedModel", "namespace_of"]

# Arguments of `generate`, beyond its config's, that leave the prompt's cache alone.
_HARMLESS = {"attention_mask", "generation_config", "logits_processor", "stopping_criteria"}
_HARMLESS |= {"prefix_allowed_tokens_fn", "streamer", "tokenizer", "synced_gpus"}
_HARMLESS |= {"negative_prompt_ids", "negative_prompt_attention_mask"}
# Settings with which `generate` does not just go on from a cache that it is given.
_HARMFUL = ["cache_implementation", "token_healing", "prompt_lookup_num_tokens", "dola_layers"]
_HARMFUL += ["assistant_early_exit", "penalty_alpha", "prefill_chunk_size", "use_mtp"]
_log = logging.getLogger("kvcodec.store")


class CachedModel:
    """A causal language model, and a `PrefixStore` for it. `url` and `options` are the store's.

    Attributes:
        reused: how many tokens of the last prompt came from the store.
    """

    def __init__(self, model: Any, url: Any, *, namespace: Any = None, **options: Any) -> None:
        if not hasattr(model, "generate") or model.config.is_encoder_decoder:
            raise KVCodecError("expected a causal language model, as AutoModelForCausalLM gives")
        self.model, self.reused = model, 0
        self._sliding = any(layer.is_sliding for layer in hf.plain_layers(self._empty()))
        if self._sliding and options.get("profile"):
            raise KVCodecError("a store cannot use a profile for a model with sliding windows")
        self._rope(0)  # refuses a config that it cannot read
        self._opened_as = namespace_of(model) if namespace is None else namespace
        self._seen: tuple[object, str | None] = fingerprint(model), None
        self.store = PrefixStore(url, self._opened_as, **options)
        self._told: set[str] = set()

    @torch.no_grad()
    def generate(self, input_ids: Any = None, *, salt: Any = None, **arguments: Any) -> Any:
        """`model.generate`. A call that the store cannot serve goes to the model unchanged."""
        self.reused, settings = 0, self._settings(arguments)
        if obstacle := self._obstacle(input_ids, arguments, settings):
            if obstacle not in self._told:
                self._told.add(obstacle)
                _log.warning("the store is not used with %s", obstacle)
            return self.model.generate(*([] if input_ids is None else [input_ids]), **arguments)

        prompt, rope = input_ids.shape[1], self._rope(input_ids.shape[1])
        salt = [salt, self._changed_weights(), switches(self.model), rope != self._rope(0)]
        keyword = hf.cache_keyword(self._base())

        def save(ids: Any) -> None:
            length = past.get_seq_length()
            if self._rope(length) == rope:
                try:
                    cache = hf.from_transformers(past, self.model.config)
                    self.store.put(ids[0, :length], cache, salt=salt)
                except KVCodecError as error:  # the answer is still good
                    _log.warning("the cache is not stored: %s", error)

        # The last token is always computed, since its logits are needed.
        hit = self.store.get(input_ids, salt=salt, device=self.model.device, end=prompt - 1)
        past, reused = self._empty(), 0
        if hit and self._rope(hit.tokens) == rope:
            past = hf.to_transformers(self._spread(hit), self.model.config)
            reused = past.get_seq_length()
        del hit
        self.reused = reused

        # A window slides on, and beams are reordered: such a prompt is saved while it is at hand.
        copies = max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)
        boundary = prompt - 1 - (prompt - 1) % self.store.chunk_tokens
        if (self._sliding or copies > 1) and reused < boundary and self._rope(boundary) == rope:
            ids = input_ids[:, reused:boundary].to(self.model.device)
            self._base().base_model(ids, use_cache=True, **{keyword: past})
            save(input_ids)
        if copies > 1:
            past.batch_repeat_interleave(copies)

        arguments |= {"attention_mask": torch.ones_like(input_ids), keyword: past}
        result = self.model.generate(input_ids, **arguments)
        if copies == 1:
            save(getattr(result, "sequences", result))
        return result

    def _settings(self, arguments: dict[str, Any]) -> dict[str, Any]:
        given = vars(arguments.get("generation_config") or self.model.generation_config)
        chosen = {name: value for name, value in given.items() if value is not None}
        return vars(self.model.generation_config) | chosen | arguments

    def _obstacle(self, ids: Any, arguments: dict[str, Any], settings: dict[str, Any]) -> str:
        known = _HARMLESS | vars(self.model.generation_config).keys()
        unknown = [name for name in arguments.keys() - known if arguments[name] is not None]
        for name in (*sorted(unknown), *filter(settings.get, _HARMFUL)):
            return name
        if settings.get("use_cache") is False:
            return "use_cache=False"
        if self.model.training:
            return "a model in training mode"
        if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or len(ids) != 1 or not ids.numel():
            return "a batch, or no prompt"
        mask, pad = arguments.get("attention_mask"), settings.get("pad_token_id")
        if mask is None and pad is not None:  # as `generate` infers it
            ends = settings.get("eos_token_id")
            mask = None if pad in torch.as_tensor(-1 if ends is None else ends) else ids != pad
        if mask is not None and (mask.shape != ids.shape or not mask.all()):
            return "padding"
        if self._rope(ids.shape[1]) not in (self._rope(0), self._rope(2 * ids.shape[1])):
            return "a prompt so long that RoPE depends on its length"
        return ""

    def _changed_weights(self) -> str | None:
        """Their digest, if they are not those that the store was opened for."""
        now = fingerprint(self.model)
        if now != self._seen[0]:
            digest = namespace_of(self.model)
            self._seen = now, None if digest == self._opened_as else digest
        return self._seen[1]

    def _rope(self, tokens: int) -> Any:
        return Rope.from_config(self.model.config, tokens=tokens)

    def _base(self) -> Any:
        """The model within PEFT's wrapper."""
        return getattr(self.model, "get_base_model", lambda: self.model)()

    def _empty(self) -> Any:
        return hf.import_transformers().DynamicCache(config=self.model.config)

    def _spread(self, cache: KVCache) -> KVCache:
        """Over the devices that the model's layers are on."""
        devices = {
            module.layer_idx: weight.device
            for module in self.model.modules()
            if hasattr(module, "layer_idx")
            and (weight := next(module.parameters(), None)) is not None
            and not weight.is_meta
        }
        return KVCache.assemble(
            cache.layout(), lambda a: cache.array(a).to(devices.get(a.layer, self.model.device))
        )

    def close(self) -> None:
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
