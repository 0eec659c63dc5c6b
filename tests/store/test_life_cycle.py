"""A store that is closed or dropped frees its memory, threads, files and connections."""

import gc
import threading
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import servers
from support.caches import moved
from support.servers import Server, wait_until
from support.sliding import LONG, wrapped
from support.stores import IDS, files, live_entries, opened

from kvcodec import KVCache
from kvcodec.container import Header, header
from kvcodec.runtime import cuda


def wait_for_the_saving_thread():
    wait_until(lambda: not any(each.name == "kvcodec-store" for each in threading.enumerate()), 5)


@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_entries_and_their_pinned_memory_are_freed(
    tmp_path, small, device, ending, monkeypatch, no_collector
):
    pinned, pin, unpin = set(), cuda.pin, cuda.unpin
    monkeypatch.setattr(cuda, "pin", lambda *given: pin(*given) or pinned.add(given[1]))
    monkeypatch.setattr(cuda, "unpin", lambda *given: unpin(*given) or pinned.discard(given[1]))
    earlier = live_entries()
    store = opened(["memory://", tmp_path])
    store.put(IDS, moved(small, device))
    store.put(LONG, moved(wrapped(200, 180), device), salt="wrapped")
    store.flush()
    assert store.get(IDS, device=device) and store.get(LONG, salt="wrapped", device=device)
    kept = [weakref.ref(each.data) for each in live_entries() if each not in earlier]
    assert len(kept) == len(files(tmp_path)) == 16
    assert bool(pinned) == (device != "cpu")
    kept += [weakref.ref(slab.mapping) for slab in store._stack.pool._slabs.values()]

    if ending == "closed":
        store.close()
    else:
        del store
    wait_for_the_saving_thread()
    assert not any(data() is not None for data in kept)
    assert not pinned
    assert not [fd for fd in Path("/proc/self/fd").iterdir() if tmp_path in fd.resolve().parents]


def test_a_dropped_store_still_writes_what_it_has_queued(tmp_path, small):
    opened(tmp_path).put(IDS, small)
    wait_for_the_saving_thread()
    assert len(files(tmp_path)) == 8


def test_a_closed_store_keeps_nothing_for_each_key(tmp_path):
    def kept_by_a_store(keys):
        with opened(["memory://", tmp_path / str(keys)], chunk_tokens=1, lossless=True) as store:
            store.put(range(keys), KVCache([np.zeros((1, keys, 2), np.float32)]))
            assert store.get(range(keys)).tokens == keys
        wait_for_the_saving_thread()
        gc.collect()
        with_store, _ = tracemalloc.get_traced_memory()
        del store
        gc.collect()
        return with_store - tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert kept_by_a_store(501) - kept_by_a_store(1) < 500 * 16
    finally:
        tracemalloc.stop()


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_gpu_memory_is_freed(small, ending):
    cache = moved(small, "cuda")

    def used(salt):
        store = opened("memory://")
        store.put(IDS, cache, salt=salt)
        store.flush()
        assert store.get(IDS, salt=salt, device="cuda").tokens == 256
        return store

    used("loads the kernels' constant tables").close()
    gc.collect()
    before, store = torch.cuda.memory_allocated(), used("counts")
    if ending == "closed":
        store.close()
    else:
        del store
    gc.collect()
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
@pytest.mark.parametrize("ending", ["closed", "dropped"])
def test_connections_are_closed(tmp_path, small, ending):
    with Server(tmp_path) as server:
        store = opened(server.url)
        store.put(IDS, small)
        store.flush()
        assert store.get(IDS) and len(server.client.client_list()) > 1
        if ending == "closed":
            store.close()
        else:
            del store
            wait_for_the_saving_thread()
            gc.collect()  # The client's connections are in reference cycles.
        wait_until(lambda: len(server.client.client_list()) == 1, 5)


def test_one_parsed_header_is_held_for_each_position_until_the_store_closes(tmp_path):
    def live_headers():
        header._latest.clear()  # The process holds a bounded few, whoever parsed them.
        gc.collect()
        headers = (each for each in gc.get_objects() if type(each) is Header)
        return sum(each.layout.arrays[0].dim == 6 for each in headers)  # No other test has these.

    rows = np.zeros((1, 20, 6), np.float32)
    with opened(tmp_path, chunk_tokens=1, lossless=True) as store:
        for salt in range(3):
            store.put(range(20), KVCache([rows], metadata={"salt": salt}), salt=salt)
            store.put(range(20), KVCache([rows[:, 10 + salt :]], start=[10 + salt]), salt=[salt])
        store.flush()
        assert live_headers() == 20
    assert live_headers() == 0
    with opened(tmp_path, chunk_tokens=1, lossless=True) as store:
        assert store.get(range(15), salt=0).tokens == live_headers() == 15
    assert live_headers() == 0
