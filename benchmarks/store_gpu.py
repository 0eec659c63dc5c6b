"""Times a store's calls against raw copies to and from pinned memory, at Llama-3-8B's shape.

Usage: python benchmarks/store_gpu.py [DEVICE [LAYERS [TOKENS]]]

Directories are made in TMPDIR, and their files stay in the page cache.
"""

import itertools
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

import kvcodec
from kvcodec import KVCache, PrefixStore
from kvcodec.bench.timing import gpu_memory, wall_time
from kvcodec.bench.workload import grown, require, stacked

PAGE_SIZE, REPEATS = 16, 7
given = sys.argv[1:]
device, layers, tokens = given + ["cuda", 32, 8192][len(given) :]
layers, tokens, on_gpu = int(layers), int(tokens), device != "cpu"
sample = kvcodec.load(Path(__file__).parent.parent / "samples/smollm2-135m.safetensors")
cache, ids = grown(sample, layers, tokens, device), torch.randint(128_000, (tokens,)).tolist()
raw = stacked(cache)
host = torch.empty_like(raw, device="cpu", pin_memory=on_gpu).copy_(raw)
pool = raw.new_empty(2, layers, tokens // PAGE_SIZE, PAGE_SIZE, 8, 128).transpose(3, 4)
pages = [list(kind) for kind in pool]
paged = KVCache(*pages, rope=cache.rope)
slots = torch.randperm(tokens // PAGE_SIZE)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
slots = slots.flatten().to(device)
salts = itertools.count()


def show(name, seconds, peer=None):
    share = "" if peer is None else f" {seconds / peer:6.2f} times the raw copy's"
    print(f"  {name:46} {1e3 * seconds:8.2f} ms{share}", flush=True)


def timed(call):
    started = time.perf_counter()
    result = call()
    return result, time.perf_counter() - started


def time_puts(store, name, source=paged, slots=slots, repeats=REPEATS):
    """Each put has new chunks, and starts once the one before it is written."""
    puts, flushes = [], []
    for _ in range(repeats):
        coded, seconds = timed(partial(store.put, ids, source, slots=slots, salt=next(salts)))
        require(coded == tokens, "a put is short")
        puts.append(seconds)
        flushes.append(timed(store.flush)[1])
    show(name, statistics.median(puts), downloading)
    return statistics.median(flushes)


def require_restored(store, lossless, salt=None):
    """Checks a hit, which also fills the pages for the puts."""
    back = stacked(store.get(ids, device=device, salt=salt))
    require(back.shape == raw.shape, "the hit is short")
    for restored, original in zip(back.flatten(0, 1), raw.flatten(0, 1), strict=True):
        error = (restored.float() - original.float()).std() / original.float().std()
        require(bool(error <= (0 if lossless else 0.1)), f"the error is {error}")
    pool.fill_(torch.nan)
    require(store.get_into(ids, *pages, slots=slots, salt=salt) == tokens, "the hit is short")
    rows = pool[:, :, slots // PAGE_SIZE, :, slots % PAGE_SIZE].movedim(0, 3)
    require(torch.equal(rows, back), "the pages differ")
    pool[:, :, slots // PAGE_SIZE, :, slots % PAGE_SIZE] = raw.movedim(3, 0)


def measure(url, lossless):
    budget = int((REPEATS + 1.5) * raw.nbytes / (1.5 if lossless else 4))
    with PrefixStore(url, "benchmark", max_bytes=budget, lossless=lossless) as store:
        _, first = timed(partial(store.put, ids, cache))
        store.flush()
        require_restored(store, lossless)
        setting = "lossless" if lossless else "default"
        print(f"{url.partition(':')[0]}, {setting}: {store.stats().ratio:.2f} times smaller")
        get_into = partial(store.get_into, ids, *pages, slots=slots)
        show("get", wall_time(partial(store.get, ids, device=device), 15), uploading)
        show("get_into scattered pages", wall_time(get_into, 15), uploading)
        ends = itertools.count(tokens - 1, -1)
        unseen = wall_time(lambda: get_into(end=next(ends)))
        show("get_into, of a length not seen before", unseen, uploading)
        show("lookup", wall_time(partial(store.lookup, ids), 15))

        show("the store's first put", first, downloading)
        time_puts(store, "put from pages, filling the budget")
        flushing = time_puts(store, "put from pages, evicting")
        show("  and then flush", flushing)
        time_puts(store, "put from plain tensors, evicting", cache, slots=None)
        calls = []
        for salt in itertools.islice(salts, REPEATS):
            pending, seconds = timed(partial(store.put_async, ids, paged, slots=slots, salt=salt))
            require(pending.wait() == tokens, "a put is short")
            calls.append(seconds)
            store.flush()
        show("the caller's time in put_async", statistics.median(calls))
        show("  at most", max(calls))
        stats = store.stats()
        require(
            stats.evicted > 0 and not stats.dropped, "nothing was evicted, or saves were dropped"
        )
        require_restored(store, lossless, salt)
        seconds = wall_time(partial(get_into, salt=salt), 15)
        show("get_into scattered pages, with a full budget", seconds, uploading)
        if on_gpu:
            saving, loading = map(
                gpu_memory, (partial(store.put, ids, cache, salt="x"), partial(get_into, salt="x"))
            )
            print(f"  GPU memory: {saving / 1e6:.0f} MB to save, {loading / 1e6:.0f} MB to load")


print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}: {cache!r}")
kvcodec.decompress(kvcodec.compress(cache), device=device)  # This compiles the kernels.
uploading, downloading = (wall_time(partial(a.copy_, b), 15) for a, b in [(raw, host), (host, raw)])
show("raw bf16 from pinned memory", uploading)
show("raw bf16 to pinned memory", downloading)
for lossless in (False, True):
    measure("memory://", lossless)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder).as_uri(), lossless)
