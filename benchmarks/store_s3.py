"""Measures loads from object storage, beside the most that bare parallel GETs get from it.

Usage: python benchmarks/store_s3.py [--device cuda] [--rounds 9] [--delay 0.02]

It starts the SeaweedFS on the PATH, on loopback, and stores a prefix of 32 chunks for each of two
models' shapes. It reads them directly, and through a gateway in another process that holds up each
request by the delay. Each round runs every reader once, in a new order. The bare ones check nothing
and keep nothing. A first round, which is not timed, compares all bytes.

A round trip is the time of one HEAD. The look-up is also set beside 33 bare HEADs in parallel,
since without a delay its time is the server's work for those, and no waiting.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch

import kvcodec
from kvcodec.bench.workload import grown, require
from kvcodec.store.stack import TierStack
from kvcodec.store.tiers import open_tier

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from support.s3 import Seaweed, gateway_to, url_at  # noqa: E402

CHUNKS, CHUNK_TOKENS, TIMEOUT, QUEUE_BYTES = 32, 256, 2, 1 << 30  # The last three are defaults.
IDS = list(range(CHUNKS * CHUNK_TOKENS))
BARE_THREADS = (4, 8, 16, 32)
LOOK_UPS = 5  # in each round, since they are short
READ, LOAD = "the store's read, checked", "get_into"


def caches(device):
    sample = kvcodec.load(ROOT / "samples/smollm2-135m.safetensors")
    keys, values = (
        [layer.to(device).repeat(1, CHUNKS, 1) for layer in kind]
        for kind in (sample.keys, sample.values)
    )
    yield "SmolLM2-135M", kvcodec.KVCache(keys, values, rope=sample.rope)
    yield "Llama-3-8B", grown(sample, 32, len(IDS), device)


def serve_delayed(port, seconds, pipe):
    with gateway_to(port) as gateway:
        gateway.delay(seconds)
        pipe.send(gateway.port)
        pipe.recv()


@contextlib.contextmanager
def delayed(port, seconds):
    """Yields a gateway's port. In this process, its threads would compete for the GIL."""
    spawn = multiprocessing.get_context("spawn")
    near, far = spawn.Pipe()
    process = spawn.Process(target=serve_delayed, args=(port, seconds, far))
    process.start()
    try:
        yield near.recv()
    finally:
        process.kill()


def bare_readers(client, objects, lastly):
    """Returns obstore's ways of reading all the objects at once. Each takes `check`."""

    def compare(name, parts, check):
        if check:
            require(b"".join(parts) == objects[name], "a bare GET read other bytes")

    def whole(name, check):
        compare(name, [client.get(name).bytes()], check)

    def streamed(name, check):
        stream = client.get(name).stream(1 << 18)
        compare(name, list(stream) if check else sum(map(len, stream)), check)

    async def awaited(name, check):
        compare(name, [await (await client.get_async(name)).bytes_async()], check)

    async def gathered(check):
        await asyncio.gather(*(awaited(name, check) for name in objects))

    def in_threads(pool, read, check):
        list(pool.map(partial(read, check=check), objects))

    runner = lastly.enter_context(asyncio.Runner())
    readers = {"bare, asyncio": lambda check: runner.run(gathered(check))}
    for threads in BARE_THREADS:
        pool = lastly.enter_context(ThreadPoolExecutor(threads))
        for read in (whole, streamed):
            readers[f"bare, {read.__name__}, {threads} threads"] = partial(in_threads, pool, read)
    return readers


def measure(seaweed, port, model, cache, rounds):
    """Returns the median seconds of each reader and look-up, and the size of the prefix."""
    client, url = seaweed.client(model, port=port), url_at(port, model)
    names = [each["path"] for each in client.list("entries").collect()]
    require(len(names) == CHUNKS, "chunks are missing")
    objects = {name: bytes(client.get(name).bytes()) for name in names}
    keys = [bytes.fromhex(Path(name).stem) for name in names]
    into = [[torch.empty_like(layer) for layer in kind] for kind in (cache.keys, cache.values)]

    with contextlib.ExitStack() as lastly:
        store = lastly.enter_context(kvcodec.PrefixStore(url, model))
        tiers = TierStack([open_tier(url, None, TIMEOUT)], TIMEOUT, QUEUE_BYTES, CHUNK_TOKENS)
        lastly.callback(tiers.close)
        pool = lastly.enter_context(ThreadPoolExecutor(CHUNKS + 1))

        def fetch(check):
            for each, expected in zip(tiers.fetch(keys), objects.values(), strict=True):
                if check:
                    require(each.entry.data.tobytes() == expected, "the store read other bytes")

        def load(check):
            require(store.get_into(IDS, *into) == len(IDS), "the load fell short")
            if into[0][0].is_cuda:
                torch.cuda.synchronize()
            if check:
                for restored, own in zip(into[1], cache.values, strict=True):
                    error = (restored.float() - own.float()).norm() / own.float().norm()
                    require(error < 0.5, "the load restored other values")

        readers = bare_readers(client, objects, lastly) | {READ: fetch, LOAD: load}
        look_ups = {
            "one HEAD": lambda _: client.head(names[0]),
            "bare HEADs": lambda _: list(pool.map(client.head, [*names, names[0]])),
            "lookup": lambda _: require(store.lookup(IDS) == len(IDS), "the look-up fell short"),
        }
        seconds = defaultdict(list)
        for check in [True, *[False] * rounds]:
            for tasks in ([*readers.items()], [*look_ups.items()] * LOOK_UPS):
                for label, task in random.sample(tasks, len(tasks)):
                    started = time.perf_counter()
                    task(check)
                    if not check:
                        seconds[label].append(time.perf_counter() - started)
        require(not store.stats().errors, "a request failed")
    median = {label: statistics.median(each) for label, each in seconds.items()}
    return median, sum(map(len, objects.values()))


def report(title, median, size):
    print(f"{title}: {CHUNKS} entries of {size / CHUNKS / 1e6:.1f} MB")
    strongest = min((label for label in median if label.startswith("bare,")), key=median.get)
    for label in (strongest, READ, LOAD):
        rate, share = size / median[label] / 1e9, median[strongest] / median[label]
        print(f"  {label:30} {median[label] * 1e3:7.1f} ms {rate:5.2f} GB/s {share:5.0%}")
    for label in ("one HEAD", "bare HEADs", "lookup"):
        trips = median[label] / median["one HEAD"]
        print(f"  {label:30} {median[label] * 1e3:7.1f} ms {trips:5.1f} round trips", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cpu", help="where get_into restores the cache")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds for each request")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Seaweed(folder) as seaweed,
        delayed(seaweed.port, options.delay) as slow_port,
    ):
        links = {"loopback": seaweed.port, f"{options.delay * 1e3:g} ms away": slow_port}
        for model, cache in caches(options.device):
            with kvcodec.PrefixStore(seaweed.url(model), model) as store:
                store.put(IDS, cache)
            for link, port in links.items():
                report(f"{model}, {link}", *measure(seaweed, port, model, cache, options.rounds))
    print(
        f"({options.rounds} rounds; load average {os.getloadavg()[0]:.1f}, {os.cpu_count()} cores)"
    )


if __name__ == "__main__":
    main()
