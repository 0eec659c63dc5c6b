"""Times the memory tier against a raw copy from pinned memory, at Llama-3-8B's shape.

Usage: python benchmarks/store_gpu.py [DEVICE [LAYERS [TOKENS]]]
"""

import itertools
import sys
import time
from functools import partial
from pathlib import Path

import torch

import kvcodec
from kvcodec import KVCache, PrefixStore
from kvcodec.bench.timing import wall_time
from kvcodec.bench.workload import grown, require

PAGE_SIZE = 16
given = sys.argv[1:]
device, layers, tokens = given + ["cuda", 32, 8192][len(given) :]
layers, tokens, on_gpu = int(layers), int(tokens), device != "cpu"
sample = kvcodec.load(Path(__file__).parent.parent / "samples/smollm2-135m.safetensors")
cache, ids = grown(sample, layers, tokens, device), torch.randint(128_000, (tokens,)).tolist()


def stacked(cache):
    return torch.stack([torch.stack(cache.keys), torch.stack(cache.values)])


def show(name, seconds):
    print(f"{name:52} {1e3 * seconds:8.2f} ms {copying / seconds:6.2f}x", flush=True)


def once(call):
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: {cache!r}")
raw = stacked(cache)
host = torch.empty_like(raw, device="cpu", pin_memory=on_gpu).copy_(raw)
pool = raw.new_empty(2, layers, tokens // PAGE_SIZE, PAGE_SIZE, 8, 128).transpose(3, 4)
pages = [list(kind) for kind in pool]
slots = torch.randperm(tokens // PAGE_SIZE)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
slots = slots.flatten().to(device)

budget = int(0.6 * raw.nbytes)  # It holds two such prompts, and a part of a third.
with PrefixStore("memory://", "benchmark", max_bytes=budget) as store:
    store.put(ids, cache)
    store.flush()
    get = partial(store.get, ids, device=device)
    get_into = partial(store.get_into, ids, *pages, slots=slots)
    back = stacked(get())
    require(back.shape == raw.shape, "the hit is short")
    for restored, original in zip(back.flatten(0, 1), raw.flatten(0, 1), strict=True):
        error = (restored.float() - original.float()).std() / original.float().std()
        require(bool(error < 0.1), f"the error is {error}")
    pool.fill_(torch.nan)
    require(get_into() == tokens, "the hit is short")
    rows = pool[:, :, slots // PAGE_SIZE, :, slots % PAGE_SIZE].movedim(0, 3)
    require(torch.equal(rows, back), "the pages differ")
    del back, rows

    print(f"{store.stats().ratio:.2f} times smaller")
    copying = wall_time(partial(raw.copy_, host), 15)
    show("raw bf16 from pinned memory", copying)
    show("get", wall_time(get, 15))
    show("get_into scattered pages", wall_time(get_into, 15))
    ends = itertools.count(tokens - 1, -1)
    show("get_into, of a length not seen before", wall_time(lambda: get_into(end=next(ends))))
    show("lookup", wall_time(partial(store.lookup, ids), 15))
    paged = KVCache(*pages, rope=cache.rope)
    for salt, name in enumerate(["put from pages", "the same, filling up", "the same, evicting"]):
        show(name, once(partial(store.put, ids, paged, slots=slots, salt=salt)))
        show("  and then flush", once(store.flush))
    require(store.lookup(ids, salt=2) == tokens and store.stats().evicted, "nothing was evicted")
