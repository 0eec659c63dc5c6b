"""Times `get` for each chunk as prompts grow. Chunks are tiny, so the time is all Python's.

Usage: python benchmarks/store_chunks.py
"""

import tempfile
from functools import partial

import torch

from kvcodec import KVCache, PrefixStore
from kvcodec.bench.timing import wall_time

LAYERS = 32

for chunks in (128, 500, 600, 2048):
    rows, ids = torch.randn(1, chunks, 2).bfloat16(), list(range(chunks))
    for scheme in ("memory", "file"):
        with tempfile.TemporaryDirectory() as folder:
            url = f"file://{folder}" if scheme == "file" else "memory://"
            with PrefixStore(url, "benchmark", chunk_tokens=1, lossless=True, threads=1) as store:
                store.put(ids, KVCache([rows] * LAYERS, [rows] * LAYERS))
                store.flush()
                if not torch.equal(store.get(ids).values[-1], rows):
                    raise SystemExit("the hit differs")
                each = wall_time(partial(store.get, ids)) / chunks
        print(f"{chunks:5} chunks from {scheme:6} {1e6 * each:6.0f} µs a chunk", flush=True)
