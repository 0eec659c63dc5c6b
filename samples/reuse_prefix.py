"""Answers a question about a long text. Run it twice: the second run skips the text's prefill.

Usage: python samples/reuse_prefix.py [URL [QUESTION]]
"""

import sys
import time
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from kvcodec.integrations.hf_store import CachedModel

NAME = "HuggingFaceTB/SmolLM2-135M"
url = sys.argv[1] if len(sys.argv) > 1 else Path("demo/store")
question = sys.argv[2] if len(sys.argv) > 2 else "What is this text about?"

model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
tokenizer = AutoTokenizer.from_pretrained(NAME)
text = Path(__file__).with_name("prompt.txt").read_text()
inputs = tokenizer(f"{text}\nQuestion: {question}\nAnswer:", return_tensors="pt")
prompt = inputs.input_ids.shape[1]

with CachedModel(model, url) as cached:
    started = time.perf_counter()
    output = cached.generate(**inputs, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id)
    seconds = time.perf_counter() - started
print(tokenizer.decode(output[0, prompt:]).strip())
print(f"{cached.reused} of {prompt} tokens came from the store; {seconds:.2f} s")
