"""A transformers model as something that makes caches and predicts from them."""

from typing import Any

import torch

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.integrations import hf


class Model:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._keyword = hf.cache_keyword(model)

    @staticmethod
    def load(name: str, device: str) -> "Model":
        """In f32 on the CPU, and in its own type on a GPU."""
        transformers = hf.import_transformers()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            dtype = torch.float32 if device == "cpu" else "auto"
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        except (OSError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0][:200]
            raise KVCodecError(f"cannot load the model {name}: {reason}") from None
        return Model(model.to(device).eval(), tokenizer)

    @property
    def longest(self) -> int:
        """How many positions it has."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", 1 << 30)

    def tokens(self, text: str) -> Any:
        return self.tokenizer(text, return_tensors="pt", verbose=False).input_ids.to(
            self.model.device
        )

    @torch.no_grad()
    def prefill(self, ids: Any) -> KVCache:
        """Rounded to bf16, as it would be served."""
        past = hf.import_transformers().DynamicCache(config=self.model.config)
        self.model.base_model(ids, use_cache=True, **{self._keyword: past})
        cache = hf.from_transformers(past, self.model.config)
        return KVCache.assemble(cache.layout(), lambda array: cache.array(array).bfloat16())

    def logits(self, ids: Any, cache: KVCache) -> Any:
        """f32 `[tokens, vocabulary]`, after each of `ids` fed on top of the cache."""
        own = KVCache.assemble(
            cache.layout(), lambda array: cache.array(array).to(self.model.dtype)
        )
        past = hf.to_transformers(own, self.model.config)
        return self.model(ids, **{self._keyword: past}).logits[0].float()

    @torch.no_grad()
    def sample(self, prompts: list[str], tokens: int, seed: int = 0) -> list[str]:
        """Continues each prompt for `tokens` tokens, never ending early."""
        each = [self.tokens(prompt) for prompt in prompts]
        shortest = min(ids.shape[1] for ids in each)
        ids = torch.cat([ids[:, :shortest] for ids in each])
        past = hf.import_transformers().DynamicCache(config=self.model.config)
        generator, new = torch.Generator(ids.device).manual_seed(seed), ids
        for _ in range(tokens - shortest):
            logits = self.model(new, **{self._keyword: past}).logits[:, -1].float()
            logits[:, self.tokenizer.all_special_ids] = -torch.inf
            likeliest, choices = (logits / 0.9).topk(min(200, logits.shape[1]))
            new = choices.gather(
                1, torch.multinomial(likeliest.softmax(-1), 1, generator=generator)
            )
            ids = torch.cat([ids, new], 1)
        return [self.tokenizer.decode(row, skip_special_tokens=True) for row in ids]
