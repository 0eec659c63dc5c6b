"""Measures how fast threads write to a directory, and how long they hold up another thread.

Usage: python benchmarks/store_directory.py [FOLDER]

The other thread stands for a serving engine's. It naps, and notes how late it gets the GIL back.
"""

import os
import sys
import tempfile
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvcodec.store.tiers.disk import DiskTier
from kvcodec.store.tiers.protocol import PrefixUse

ENTRY_BYTES, ENTRIES, FILES, NAP_SECONDS = 8_000_000, 128, 200_000, 0.001
ENTRY = types.SimpleNamespace(data=np.ones(ENTRY_BYTES, np.uint8), size=ENTRY_BYTES)


def write(tier):
    key = os.urandom(32)
    if not tier.write(key, ENTRY, PrefixUse([key])):
        sys.exit("FAILED: a write was refused")


def measure(label, tier, threads, entries):
    delays, started = [], time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        writes = [pool.submit(write, tier) for _ in range(entries)]
        while not all(each.done() for each in reversed(writes)):
            before = time.perf_counter()
            time.sleep(NAP_SECONDS)
            delays.append(1e3 * (time.perf_counter() - before - NAP_SECONDS))
    for each in writes:
        each.result()
    seconds = time.perf_counter() - started
    print(
        f"{label:24} {threads:7} {seconds:7.2f} {entries * ENTRY_BYTES / seconds / 1e9:5.2f} "
        f"{np.percentile(delays, 99):14.2f} {max(delays):13.2f}"
    )


if __name__ == "__main__":
    parent = sys.argv[1] if sys.argv[1:] else None
    print(f"{'directory':24} threads seconds  GB/s 99% delay (ms) longest (ms)")
    for threads in (1, 2, 4):
        with tempfile.TemporaryDirectory(dir=parent) as name:
            tier = DiskTier(Path(name), ENTRIES * ENTRY_BYTES, timeout=2, create=True)
            measure("empty", tier, threads, ENTRIES)
            measure("full", tier, threads, 2 * ENTRIES)
    with tempfile.TemporaryDirectory(dir=parent) as name:
        tier = DiskTier(Path(name), None, timeout=2, create=True)
        for _ in range(FILES):
            Path(name, "entries", f"{os.urandom(32).hex()}.kvs").touch()
        measure(f"{FILES:,} uncounted files", tier, 4, 4)
