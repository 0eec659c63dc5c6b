"""Wraps a transformers model as something that makes caches and predicts from them."""

import contextlib
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.integrations import hf

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

UNLIMITED = 1 << 30  # stands in for a length that a config does not limit
# Sampling is a little cautious, so that a small model's text stays coherent.
_TEMPERATURE, _TOP_K = 0.9, 200


class Model:
    """A causal language model and its tokenizer. Token ids are `[sequences, tokens]`."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.config = model.config.get_text_config()
        self.max_positions = max_positions(self.config)
        self._keyword = hf.cache_keyword(model)

    @staticmethod
    def load(name: str, device: str) -> "Model":
        """Loads a model by name or from a folder: in f32 on the CPU, and as saved on a GPU."""
        with loading(name) as transformers:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            dtype = torch.float32 if device == "cpu" else "auto"
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        return Model(model.to(device).eval(), tokenizer)

    def tokens(self, text: str) -> torch.Tensor:
        """Returns the ids of a text, on the model's device."""
        ids = self.tokenizer(text, return_tensors="pt", verbose=False).input_ids
        return ids.to(self.model.device)

    def require_known(self, ids: torch.Tensor) -> None:
        """Refuses ids that the model has no embedding for. torch would not name the cause."""
        # Some models embed more tokens than their config's `vocab_size`.
        size = getattr(self.model.get_input_embeddings(), "num_embeddings", UNLIMITED)
        if (ids >= size).any():
            raise KVCodecError(
                f"the tokenizer gives the id {int(ids.max())}, but the model has only {size} "
                "tokens; use the model's own tokenizer"
            )

    @torch.no_grad()
    def prefill(self, ids: torch.Tensor) -> KVCache[torch.Tensor]:
        """Returns the cache of these tokens, with keys and values in bf16, as an engine has them.

        Its sliding layers have all tokens, as a store's chunks do.
        """
        past = hf.import_transformers().DynamicCache(config=self.model.config)
        with hf.Recording(past) as recording:
            self.model.base_model(ids, use_cache=True, **{self._keyword: past})
        cache = hf.from_transformers(past, self.model.config, recording=recording)
        return map_arrays(torch.Tensor.bfloat16, cache)

    def logits(self, ids: torch.Tensor, cache: KVCache[torch.Tensor]) -> torch.Tensor:
        """Feeds one sequence on top of a cache, and returns f32 `[tokens, vocabulary]`."""
        converted = map_arrays(lambda x: x.to(self.model.dtype), cache)
        past = hf.to_transformers(converted, self.model.config)
        return self.model(ids, **{self._keyword: past}).logits[0].float()

    @torch.no_grad()
    def sample(self, prompts: list[str], tokens: int, seed: int = 0) -> list[str]:
        """Continues each prompt until it has `tokens` tokens, never ending early.

        The prompts are cut to the length of the shortest, so that the batch needs no padding.
        """
        each = [self.tokens(prompt) for prompt in prompts]
        shortest = min(ids.shape[1] for ids in each)
        ids = torch.cat([ids[:, :shortest] for ids in each])
        self.require_known(ids)
        self.require_known(torch.tensor(self.tokenizer.all_special_ids))
        past = hf.import_transformers().DynamicCache(config=self.model.config)
        generator, new = torch.Generator(ids.device).manual_seed(seed), ids
        for _ in range(tokens - shortest):
            logits = self.model(new, **{self._keyword: past}).logits[:, -1].float()
            logits[:, self.tokenizer.all_special_ids] = -torch.inf
            top, top_ids = (logits / _TEMPERATURE).topk(min(_TOP_K, logits.shape[1]))
            new = top_ids.gather(1, torch.multinomial(top.softmax(-1), 1, generator=generator))
            ids = torch.cat([ids, new], 1)
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in ids]


@contextlib.contextmanager
def loading(name: str) -> Iterator[ModuleType]:
    """Yields a quiet transformers, and explains in one line its failure to load part of a model."""
    transformers = hf.import_transformers()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield transformers
    except (OSError, ValueError) as error:
        raise KVCodecError(f"cannot load the model {name}: {first_line(error)}") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def max_positions(config: "PreTrainedConfig") -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or UNLIMITED


def map_arrays(
    function: Callable[[torch.Tensor], torch.Tensor], cache: KVCache[torch.Tensor]
) -> KVCache[torch.Tensor]:
    """Returns the cache with `function` applied to all keys and values."""
    return cache.converted(lambda array: function(cache.array(array)))


def keys_and_values_of(cache: KVCache[torch.Tensor]) -> KVCache[torch.Tensor]:
    """Leaves out the states and exact rows, which every method keeps as they are."""
    return KVCache.assemble(cache.layout(), cache.array)
