"""Runs a store under killed writers, a full disk and a restarting server.

It fails on a wrong cache, a hang or a broken budget.

Usage: python benchmarks/store_faults.py [killed [WRITERS] | full [PROMPTS] | restart [TIMES]]

Caches are lossless and follow from their tokens, so readers check every bit. The full disk is a
small tmpfs in a mount namespace of this script's own, which `unshare` makes.
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from kvcodec import KVCache, PrefixStore
from kvcodec.cli import main as command

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.servers import Server

SPAN, CHUNKS, PROMPTS, BUDGET = 32, 8, 40, 6_000_000  # About a fifth of all prompts fit.
WRITING_THREADS = 4  # A store writes to a directory on at most this many.
HANG_SECONDS = 30  # A call that takes longer counts as hung.
ROWS = np.random.default_rng(0).standard_normal((2, 4096, 2, 128), np.float32)
NEW_PROMPTS = itertools.count(PROMPTS + 4, 4)  # They share no chunk with any other.
fork = multiprocessing.get_context("fork")


def require(holds, what):
    if not holds:
        sys.exit(f"FAILED: {what}")


def prompt(number):
    """Returns a prompt's token ids and cache. Each four prompts share their first two chunks."""
    own, shared = (np.random.default_rng(seed) for seed in (number, 10**6 + number // 4))
    ids = np.append(shared.integers(4096, size=2 * SPAN), own.integers(4096, size=6 * SPAN))
    return ids, ROWS[:, ids.cumsum() % 4096].transpose(0, 2, 1, 3)


def opened(url, **options):
    options = {"chunk_tokens": SPAN, "max_bytes": BUDGET, "lossless": True, "threads": 1} | options
    return PrefixStore(url, "faults", **options)


def put(store, number):
    ids, (keys, values) = prompt(number)
    store.put(ids, KVCache([keys], [values]))


def get(store, number):
    ids, expected = prompt(number)
    out = np.zeros_like(expected)
    tokens = store.get_into(ids, [out[0]], [out[1]])
    expected[:, :, tokens:] = 0
    require(np.array_equal(out, expected), "a wrong cache was served")
    return tokens


def write_forever(url, seed):
    store, rng = opened(url, queue_bytes="1MB"), random.Random(seed)
    while True:
        put(store, rng.randrange(PROMPTS))


def read_until(url, seed, stop, results):
    rng, slowest = random.Random(seed), 0
    with opened(url) as store:
        while not stop.value:
            started = time.perf_counter()
            get(store, rng.randrange(PROMPTS))
            slowest = max(slowest, time.perf_counter() - started)
            time.sleep(0.002)
        stats = store.stats()
    results.put((stats.hits + stats.misses, stats.hits, stats.damaged, slowest))


def started(work, *arguments):
    process = fork.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def kill(*writers):
    for writer in writers:
        writer.kill()
    for writer in writers:
        writer.join()
        require(writer.exitcode == -signal.SIGKILL, "a writer failed")


@contextlib.contextmanager
def readers(url):
    stop, results = fork.RawValue("b"), fork.SimpleQueue()
    running = [started(read_until, url, seed, stop, results) for seed in (-1, -2)]
    yield
    stop.value = 1
    for reader in running:
        reader.join(HANG_SECONDS)
        require(reader.exitcode == 0, "a reader failed or hung")
    reads, hits, damaged, slowest = zip(*(results.get() for _ in running), strict=True)
    print(f"  {sum(reads):,} reads, {sum(hits):,} hits, all right; slowest {max(slowest):.2f} s")
    require(sum(hits), "the readers never hit, so nothing was checked")
    require(not sum(damaged), "a reader met a torn entry")


def require_working(url):
    number = next(NEW_PROMPTS)  # For one that is stored already, nothing would be written.
    with opened(url) as store:
        put(store, number)
        store.flush()
        require(get(store, number) == CHUNKS * SPAN, "the store no longer saves")
    require(command(["store", "verify", url]) == 0, "an entry is damaged")


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def require_tidy(folder):
    require_working(folder.as_uri())
    print(f"  {bytes_in(folder):,} bytes of a budget of {BUDGET:,}")
    require(bytes_in(folder) <= BUDGET, "the budget is broken")
    require({p.name for p in folder.iterdir()} == {"entries", "kvcodec.ledger"}, "litter stays")


def killed(folder, count=200):
    url, rng, ledger = folder.as_uri(), random.Random(0), folder / "kvcodec.ledger"
    caught, littered = 0, 0

    def changing():
        return ledger.read_bytes().startswith(b"KVSLEDG?")

    def in_transit():
        return {path.name for path in folder.iterdir()} - {"entries", "kvcodec.ledger"}

    require_working(url)
    with readers(url):
        for first in range(0, count, 2):
            left = in_transit()
            writers = [started(write_forever, url, seed) for seed in range(first, count)[:2]]
            time.sleep(rng.uniform(0.01, 0.2))
            deadline = time.monotonic() + HANG_SECONDS
            # In turn, a pair dies under the lock, with a file in transit, and anywhere.
            turn = first // 2 % 3
            while (turn == 0 and not changing()) or (turn == 1 and not in_transit() - left):
                require(time.monotonic() < deadline, "the writers hang")
            kill(*writers)
            caught, littered = caught + changing(), littered + bool(in_transit() - left)
            sizes = [path.stat().st_size for path in (folder / "entries").iterdir()]
            require(sum(sizes) <= BUDGET, "the budget is broken")
            allowance = len(writers) * WRITING_THREADS * 2 * max(sizes)
            require(bytes_in(folder) - sum(sizes) <= allowance, "files in transit pile up")
    print(f"  {count} writers killed in pairs; {caught} pairs left a change half made", end="")
    print(f", and {littered} left files in transit")
    require_tidy(folder)
    require(bytes_in(folder) > 0.95 * BUDGET or count < 50, "the budget has shrunk")


def full(folder, count=200):
    if not os.path.ismount(folder):
        mount = 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"'
        again = [sys.executable, __file__, "full", str(count), folder]
        inside = subprocess.run(["unshare", "-rm", "sh", "-c", mount, folder, *again], check=False)
        return require(inside.returncode == 0, "see above")

    def fill():
        with contextlib.suppress(OSError), (folder / "filler").open("ab", 0) as file:
            while file.write(bytes(4096)):
                pass
        require(not os.statvfs(folder).f_bavail, "the disk did not fill")

    url = (folder / "store").as_uri()
    fill()
    with opened(url) as store:
        put(store, 0)
        store.flush()
        require(get(store, 0) == 0 and store.stats().errors, "a save seemed to work")
        os.truncate(folder / "filler", 5 << 20)
        with readers(url):
            for turn in range(count):
                put(store, turn % PROMPTS)
                store.flush()
                require(get(store, turn % PROMPTS) == CHUNKS * SPAN, "old entries did not give way")
                if turn == count // 2:
                    fill()
                time.sleep(0.01)
        print(f"  {count} prompts saved on a full disk, with {store.stats().evicted} evictions")
    (folder / "filler").unlink()
    with opened(url) as store:
        for number in range(PROMPTS):
            put(store, number)
    require_tidy(folder / "store")


def restart(folder, count=20):
    rng, limit = random.Random(0), 2 * BUDGET
    with Server(folder, maxmemory=limit, maxmemory_policy="allkeys-lru") as server:
        with readers(server.url):
            writers = [started(write_forever, server.url, seed) for seed in range(2)]
            for _ in range(count):
                time.sleep(rng.uniform(0.2, 0.5))
                server.kill()
                time.sleep(rng.uniform(0, 0.1))
                server.start()
            deadline = time.monotonic() + HANG_SECONDS
            while not server.client.info()["evicted_keys"]:
                require(time.monotonic() < deadline, "the writers did not come back")
                time.sleep(0.05)
            kill(*writers)
        used = sum(map(server.client.strlen, server.client.keys()))
        print(f"  {count} restarts; {used:,} bytes of a budget of {limit:,}")
        require(used <= limit, "the budget is broken")
        server.client.flushall()  # Its LRU clock is too coarse to spare the next prompt.
        require_working(server.url)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    sys.stdout.reconfigure(line_buffering=True)  # Forked children would repeat buffered output.
    trials, arguments = {"killed": killed, "full": full, "restart": restart}, sys.argv[1:]
    if len(arguments) == 3:
        sys.exit(full(Path(arguments[2]), int(arguments[1])))
    for name in arguments[:1] or trials:
        print(name)
        with tempfile.TemporaryDirectory() as temporary:
            trials[name](Path(temporary), *map(int, arguments[1:]))
