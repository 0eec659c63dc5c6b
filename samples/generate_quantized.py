"""Generates with a 5-bit cache and with the stock one, and compares their text and their memory."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache

NAME, NEW_TOKENS = "HuggingFaceTB/SmolLM2-135M", 16
device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
prompt = Path(__file__).with_name("prompt.txt").read_text()
inputs = tokenizer(prompt, return_tensors="pt").to(device)

model.set_attn_implementation("kvcodec")
stock = DynamicCache(config=model.config)
ours = QuantizedModelCache(model.config, capacity=inputs.input_ids.shape[1] + NEW_TOKENS)
for past in (stock, ours):
    ids = model.generate(**inputs, **{hf.cache_keyword(model): past}, max_new_tokens=NEW_TOKENS)
    print(f"{type(past).__name__:20} {tokenizer.decode(ids[0, -NEW_TOKENS:])!r}")
print(f"stock: {hf.from_transformers(stock, model.config).nbytes:,} bytes of {dtype}")
print(f"ours:  {sum(layer.nbytes for layer in ours.quantized):,} bytes")
