"""Measures a store on the CPU: time to first token, capacity, and look-ups.

Usage: python benchmarks/store_speed.py [first_token | capacity | look_up]...
"""

import inspect
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

from kvcodec import KVCache, PrefixStore
from kvcodec.bench.workload import require

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from support.servers import Server  # noqa: E402

NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M", 4096


def model_and_prompt():
    """Loads the model in f32, which a processor without bf16 instructions runs the fastest."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = (ROOT / "samples/prompt.txt").read_text() + inspect.getsource(shutil)[:24000]
    ids = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, :PROMPT]
    require(ids.shape[1] == PROMPT, "the text is too short")
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), ids


def drop_page_cache(folder):
    for path in (folder / "entries").iterdir():
        with path.open() as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(call):
    started = time.perf_counter()
    return call(), time.perf_counter() - started


def first_token(folder):
    from kvcodec.integrations.hf_store import CachedModel

    model, ids = model_and_prompt()
    one = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    one |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    with CachedModel(model, folder) as cached:
        cached.generate(ids, **one)
    plain, first, later, opening = [], [], [], []
    for _ in range(3):
        expected, seconds = timed(partial(model.generate, ids, **one))
        plain.append(seconds)
        cached, seconds = timed(partial(CachedModel, model, folder))
        opening.append(seconds)
        for times in (first, later):  # the first call also checks the model
            drop_page_cache(folder)
            found, seconds = timed(partial(cached.generate, ids, **one))
            times.append(seconds)
            p, q = (each.logits[0].log_softmax(-1) for each in (expected, found))
            divergence = float((p.exp() * (p - q)).sum())
            require(cached.reused == PROMPT - 1 and divergence < 0.05, f"the KL is {divergence}")
    print(f"first token: {min(plain):.2f} s recomputed; opening takes {min(opening):.2f} s")
    for name, times in (("first call", first), ("later call", later)):
        print(f"  from disk, {name}: {min(times):.3f} s, {min(plain) / min(times):.1f}x")
    print(f"  KL {divergence:.4f}")


def capacity(folder):
    """Counts the tokens that a budget holds, after three times as much has been put as fits."""
    from kvcodec.integrations import hf

    model, ids = model_and_prompt()
    with torch.no_grad():
        past = model.base_model(ids, use_cache=True)[1]
    exact = hf.from_transformers(past, model.config)
    halves = ([x.bfloat16() for x in kind] for kind in (exact.keys, exact.values))
    cache, budget = KVCache(*halves, rope=exact.rope), 200_000_000
    for url in ("memory://", folder.as_uri()):
        with PrefixStore(url, "capacity", max_bytes=budget) as store:
            for salt in range(25):
                store.put(ids, cache, salt=salt)
            store.flush()
            held = sum(hit.tokens for salt in range(25) if (hit := store.get(ids, salt=salt)))
        raw = budget * PROMPT / cache.nbytes
        print(
            f"{url[:7]:9} holds {held:,} tokens, where raw bf16 fits {raw:,.0f}: {held / raw:.2f}x"
        )


def look_up(folder):
    """Times look-ups of random prompts of 20 chunks, in a small and a large store by turns."""
    cache = KVCache([np.ones((1, 20 * 256, 4), np.float16)])

    def ids(number):
        return np.arange(number, number + 20 * 256)

    with Server(folder / "few") as few, Server(folder / "many") as many:
        stores = []
        for prompts, server in ((50, few), (5000, many)):
            urls = ["memory://", (folder / str(prompts)).as_uri(), server.url]
            stacked = PrefixStore(urls, "look-up", threads=1)  # finds everything in its first tier
            for number in range(prompts):
                stacked.put(ids(number), cache)
            stacked.flush()
            require(not stacked.stats().evicted, "chunks were evicted")
            stores.append([stacked, *(PrefixStore(url, "look-up") for url in urls[1:])])
        require(many.client.dbsize() == 100_000, "chunks are missing")
        for name, *pair in zip(("memory", "disk", "server"), *stores, strict=True):
            times = [[], []]
            for _ in range(500):
                for store, prompts, own in zip(pair, (50, 5000), times, strict=True):
                    found, seconds = timed(partial(store.lookup, ids(random.randrange(prompts))))
                    require(found == 20 * 256, "a prompt is missing")
                    own.append(seconds)
            small, large = (1e3 * statistics.median(each) for each in times)
            print(
                f"look-up in {name:7} {small:.3f} ms with 1,000 chunks, {large:.3f} ms with "
                f"100,000: {large / small:.2f}x"
            )


parts = {part.__name__: part for part in (first_token, capacity, look_up)}
for name in sys.argv[1:] or parts:
    with tempfile.TemporaryDirectory() as temporary:
        parts[name](Path(temporary))
    print(f"  (load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)", flush=True)
