"""Writes smollm2-135m.safetensors: the model's bf16 cache for the first 256 tokens of prompt.txt."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcodec
from kvcodec.integrations import hf

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M", 256
HERE = Path(__file__).parent

model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
ids = AutoTokenizer.from_pretrained(MODEL)((HERE / "prompt.txt").read_text()).input_ids
with torch.no_grad():
    past = model(torch.tensor([ids[:TOKENS]])).past_key_values
cache = hf.from_transformers(past, model.config, metadata={"model": MODEL})
cache.keys = [keys[0].bfloat16() for keys in cache.keys]
cache.values = [values[0].bfloat16() for values in cache.values]
kvcodec.save(cache, HERE / "smollm2-135m.safetensors")
print(cache)
