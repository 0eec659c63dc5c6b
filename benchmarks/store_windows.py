"""Measures how small a store keeps the cache of a model with sliding windows, at its defaults.

Usage: python benchmarks/store_windows.py

The model has SmolLM2-135M's weights, with a window in five of each six layers, as Gemma 3 has.
Every byte of the store's directory counts.
"""

import tempfile
from pathlib import Path

import torch
import transformers

from kvcodec import PrefixStore
from kvcodec.integrations import hf
from kvcodec.integrations.hf_store import CachedModel

NAME, WINDOW, DOCUMENT, QUESTION, ANSWER = "HuggingFaceTB/SmolLM2-135M", 512, 4096, 40, 16


def sliding_model():
    source = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    kinds = ["sliding_attention"] * 5 + ["full_attention"]
    settings = {k: v for k, v in source.config.to_dict().items() if k != "model_type"}
    config = transformers.MinistralConfig(**settings, sliding_window=WINDOW, layer_types=kinds * 5)
    model = transformers.MinistralForCausalLM(config).eval()
    model.load_state_dict(source.state_dict())
    return model


def directory_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@torch.no_grad()
def main():
    model = sliding_model()
    text = "\n".join(
        path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md"))
    )
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(
        text[:60_000], return_tensors="pt"
    ).input_ids
    document, *questions = ids.split(
        [DOCUMENT, *[QUESTION] * 4, ids.shape[1] - DOCUMENT - 4 * QUESTION], 1
    )[:-1]
    config = model.config
    token_bytes = 2 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim

    with tempfile.TemporaryDirectory() as folder:
        with CachedModel(model, Path(folder)) as cached:
            reused = []
            for question in questions:
                prompt = torch.cat([document, question], 1)
                cached.generate(prompt, min_new_tokens=ANSWER, max_new_tokens=ANSWER)
                reused.append(cached.reused)
        raw, size = (DOCUMENT + 4 * (QUESTION + ANSWER - 1)) * token_bytes, directory_bytes(folder)
        print(f"CachedModel reused {reused}: {size:,} bytes, {raw / size:.2f}x smaller than bf16")

    past = transformers.DynamicCache(config=config)
    model.model(prompt, **{hf.cache_keyword(model): past})
    cache = hf.from_transformers(past, config)
    with tempfile.TemporaryDirectory() as folder:
        with PrefixStore(Path(folder), NAME) as store:
            store.put(prompt, cache)
        raw, size = 2 * cache.layout().size, directory_bytes(folder)
        print(
            f"a wrapped cache of {raw:,} bytes in bf16: {size:,} bytes, {raw / size:.2f}x smaller"
        )


if __name__ == "__main__":
    main()
