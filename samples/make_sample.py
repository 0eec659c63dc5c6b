"""Writes smollm2-135m.safetensors: the model's bf16 cache for prompt.txt's first 256 tokens."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvcodec
from kvcodec.integrations import hf

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 256
HERE = Path(__file__).parent

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(MODEL)((HERE / "prompt.txt").read_text()).input_ids
past = DynamicCache(config=model.config)
with torch.no_grad():
    model(torch.tensor([ids[:TOKENS]]), **{hf.cache_keyword(model): past})
cache = hf.from_transformers(past, model.config, metadata={"model": MODEL})
cache.keys = [keys[0].bfloat16() for keys in cache.keys]
cache.values = [values[0].bfloat16() for values in cache.values]
kvcodec.save(cache, HERE / "smollm2-135m.safetensors")
print(cache)
