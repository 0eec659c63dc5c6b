"""Stores a real cache through LMCache's storage manager, restarts it, and loads the cache again.

Usage: python samples/lmcache_serde.py     (needs lmcache; no GPU or engine)

Each adapter below is also what `--l2-adapter` takes on the command line of LMCache's server.
"""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import torch
from lmcache.v1.distributed import api, config
from lmcache.v1.distributed.storage_manager import StorageManager

import kvcodec
import kvcodec.integrations.lmcache.plugin  # registers the serde

MODEL = "HuggingFaceTB/SmolLM2-135M"
SAMPLE = Path(__file__).parent / "smollm2-135m.safetensors"


def stock_files(directory, serde):
    return {"type": "fs", "base_path": str(directory), "serde": serde}


def files_of_any_size(directory, serde):
    return {
        "type": "plugin",
        "module_path": "kvcodec.integrations.lmcache.plugin",
        "class_name": "FileAdapter",
        "adapter_params": {"base_path": str(directory)},
        "serde": serde and {**serde, "pad": False},
    }


def sample_chunk():
    """256 tokens as LMCache holds them for vLLM: `[1, layers, tokens, heads * (key + value)]`."""
    cache = kvcodec.load(SAMPLE)
    both = torch.cat([torch.stack(cache.keys), torch.stack(cache.values)], dim=-1)
    return both.transpose(1, 2).flatten(2)[None]


def key_of(number):
    return api.ObjectKey(chunk_hash=bytes([number] * 32), model_name=MODEL, kv_rank=0)


def storage(adapter):
    parser = config.add_storage_manager_args(argparse.ArgumentParser())
    l1 = ["--l1-size-gb", "0.125", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    arguments = parser.parse_args([*l1, "--l2-adapter", json.dumps(adapter)])
    return contextlib.closing(StorageManager(config.parse_args_to_config(arguments)))


def stored_bytes(manager):
    """Waits until the adapter has stored something."""
    [(_, adapter)] = manager.l2_adapters()
    for _ in range(3000):
        if size := adapter.get_usage().total_bytes_used:
            return size
        time.sleep(0.01)
    raise TimeoutError("LMCache stored nothing")


def prefetch(manager, key, layout):
    """Loads the object into memory, and returns whether the adapter had it."""
    spec = api.PrefetchTaskSpec([api.GroupedObjectKeys([key], 0, layout)])
    handle = manager.submit_prefetch_task(spec)
    manager.wait_prefetch_status(handle, timeout=30)
    return manager.query_prefetch_status(handle).l2_hit_count > 0


def store(adapter, key, chunk):
    with storage(adapter) as manager:
        layout = api.MemoryLayoutDesc([chunk.shape], [chunk.dtype])
        reserved = manager.reserve_write([key], layout)[key]
        reserved.tensor.copy_(chunk)
        manager.finish_write([key], {key: reserved.get_l1_manager()})
        return stored_bytes(manager)


def load(adapter, key, like):
    """Returns the chunk, or None on a miss."""
    with storage(adapter) as manager:
        if not prefetch(manager, key, api.MemoryLayoutDesc([like.shape], [like.dtype])):
            return None
        with manager.read_prefetched_results([key]) as [found]:
            chunk = found.tensor.clone()
        manager.finish_read_prefetched([key])
        return chunk


def main():
    chunk, lossy = sample_chunk(), {"type": "kvcodec", "model": MODEL}
    print(f"{'serde':32}{'bytes':>10}{'smaller':>9}{'keys off':>10}{'values off':>12}")
    for name, adapter_for, serde in [
        ("none", stock_files, None),
        ("LMCache's fp8", stock_files, {"type": "fp8"}),
        ("kvcodec, 4 bits", stock_files, lossy),
        ("kvcodec, 6 bits", stock_files, {**lossy, "bits": 6}),
        ("kvcodec, error 0.07", files_of_any_size, {**lossy, "error": 0.07}),
        ("kvcodec, lossless", files_of_any_size, {"type": "kvcodec", "lossless": True}),
    ]:
        with tempfile.TemporaryDirectory() as directory:
            adapter = adapter_for(directory, serde)
            store(adapter, key_of(0), chunk)
            size = sum(path.stat().st_size for path in Path(directory).iterdir())
            back = load(adapter, key_of(0), chunk)
        original, restored = (x.float().view(-1, 2, 64).transpose(0, 1) for x in (chunk, back))
        keys, values = (restored - original).norm(dim=(1, 2)) / original.norm(dim=(1, 2))
        print(f"{name:32}{size:10,}{chunk.nbytes / size:8.2f}×{keys:10.1%}{values:12.1%}")


if __name__ == "__main__":
    main()
