"""Compares sizes with the RoPE that is found from the keys, and with none, against the true one.

Usage: python benchmarks/rope_search.py [TEXT_FILE...]

A scaled RoPE is tried by putting it on SmolLM2's own keys.
"""

import sys
import time
from pathlib import Path

import torch

import kvcodec
from kvcodec import KVCache, Rope
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import python_source, read_text
from kvcodec.rope_search import find_rope

TEXT = "".join(map(read_text, map(Path, sys.argv[1:]))) or python_source("shutil.py")
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e5}


def size_and_error(cache, rope):
    data = kvcodec.compress(KVCache(cache.keys, cache.values, rope=rope))
    pairs = zip(cache.keys, kvcodec.decompress(data).keys, strict=True)
    errors = [(a.float() - b).square().mean().sqrt() for a, b in pairs]
    return torch.tensor([len(data), sum(errors)])


def report(name, cache):
    started = time.perf_counter()
    found = find_rope(cache).rope
    seconds = time.perf_counter() - started
    true, *others = (size_and_error(cache, rope) for rope in (cache.rope, found, None))
    ours, without = ("{:+6.1%} {:+6.1%}".format(*(each / true - 1)) for each in others)
    print(f"{name:32} {cache.tokens:6}  {ours}  {without}  {seconds:4.2f} s  {str(found)[:60]}")


def with_rope(cache, rope, repeats):
    """Repeats each layer's first head along the tokens, and rotates its keys by another RoPE."""

    def again(keys):
        plain = cache.rope.rotate(keys.float().numpy(), inverse=True)
        return torch.from_numpy(rope.rotate(plain.repeat(repeats, 0).reshape(1, -1, 64)))

    keys = [again(keys[0, :1]).bfloat16() for keys in cache.keys]
    return KVCache(keys, [v[0, :1].repeat(1, repeats, 1) for v in cache.values], rope=rope)


print(f"{'':32} tokens  {'found':>13}  {'none':>13}  (size, and error of the keys)")
for name in ("HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-160m", "openai-community/gpt2"):
    model = Model.load(name, "cpu")
    for tokens in (16, 64, 256, min(2048, model.max_positions)):
        report(name, cache := model.prefill(model.tokens(TEXT[:40_000])[:, :tokens]))
    if "Smol" in name:
        rope = Rope.from_config({"head_dim": 64, "rope_parameters": LLAMA3})
        report("the same, with Llama 3.1's RoPE", with_rope(cache, rope, 16))
