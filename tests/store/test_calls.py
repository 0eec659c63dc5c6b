"""The store's calls with unusual arguments, under torch's ambient state, and at closing time."""

import contextlib
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support.caches import assert_same, moved
from support.sliding import LONG, fp8, wrapped
from support.stores import IDS, files, head, opened, stacked

from kvcodec import KVCache, KVCodecError
from kvcodec.store import save_queue
from kvcodec.store.tiers import disk


def test_ids_are_any_64_bits_whether_signed_or_not(small):
    hashes = [2**64 - 1, 2**63, 2**63 + 1, 2**63 - 1]
    ids = [*hashes, *range(28)]
    with opened("memory://") as store:
        store.put(np.array(ids, np.uint64), head(small, 32))
        for same in (
            ids,
            tuple(ids),
            [ids],
            [-1, *ids[1:]],
            [*map(np.uint64, hashes), *range(28)],
            torch.tensor(ids, dtype=torch.uint64),
            list(torch.tensor(ids, dtype=torch.uint64)),
        ):
            assert store.lookup(same) == 32
        assert store.lookup([ids[0], 2**63 + 1, *ids[2:]]) == 0  # equal as floats
        for bad in (2**64, -(2**63) - 1, 1.0, None):
            with pytest.raises(KVCodecError, match="64-bit integers"):
                store.lookup([2**63, bad])


@pytest.mark.parametrize("slots", [None, range(256)], ids=["rows", "slots"])
def test_a_destination_that_would_not_be_filled_is_an_error(small, slots):
    def outs(layers):
        return list(torch.zeros(layers, 1, 3, 256, 64, dtype=torch.bfloat16))

    with opened("memory://") as store:
        store.put(IDS, small, salt="all")
        store.put(IDS, KVCache(small.keys), salt="none")
        store.put(IDS, KVCache(small.keys, [None, *small.values[1:]]), salt="some")
        for salt, keys, values in [
            ("none", outs(3), outs(3)),
            ("none", outs(3), [None] * 3 + outs(1)),
            ("some", outs(3), outs(3)),
            ("all", outs(4), outs(4)),
            ("all", outs(3), outs(4)),
            ("all", outs(2), outs(2)),
            ("all", outs(3), None),
            ("all", [*outs(2), None], outs(3)),
        ]:
            with pytest.raises(KVCodecError, match="keys|values"):
                store.get_into(IDS, keys, values, slots=slots, salt=salt)
            assert not any(x.any() for x in [*keys, *(values or ())] if x is not None)
        assert not store.stats().hits and not store.stats().damaged
        assert store.get_into(IDS, outs(3), [None] * 3, slots=slots, salt="none") == 256
        assert store.get_into(IDS, outs(3), [None, *outs(2)], slots=slots, salt="some") == 256


def test_get_into_does_not_count_a_window_that_it_cannot_fill():
    with opened("memory://", chunk_tokens=8) as store:
        store.put(LONG[:16], wrapped(16, 0))
        store.put(LONG, wrapped(200, 180))
        keys = torch.full((2, 1, 200, 16), torch.nan)
        assert (store.lookup(LONG), store.get_into(LONG, keys)) == (200, 16)
        assert keys[:, :, :16].isfinite().all() and keys[:, :, 16:].isnan().all()


@contextlib.contextmanager
def default_dtype(dtype):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


AMBIENT = {
    "autocast to bf16": lambda device: torch.autocast(device, torch.bfloat16),
    "autocast to f16": lambda device: torch.autocast(device, torch.float16),
    "a default device": lambda device: torch.device("meta" if device == "cpu" else device),
    "a default dtype": lambda device: default_dtype(torch.float64),
    "inference mode": lambda device: torch.inference_mode(),
}


@pytest.mark.parametrize("state", AMBIENT)
def test_torchs_ambient_state_changes_nothing(small, state, device):
    types = (torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn)
    caches = [head(small, 200), fp8(200, 0.5), *(wrapped(200, 180, dtype) for dtype in types)]
    caches = [moved(cache, device) for cache in caches]

    def results(ambient):
        pages = torch.zeros_like(stacked(caches[0]))[:, :, None]
        with ambient, opened("memory://", chunk_tokens=64) as store:
            for salt, cache in enumerate(caches):
                store.put(LONG, cache, salt=salt)
            assert store.get_into(LONG, *pages, slots=LONG, salt=0) == 192
            return [KVCache(*pages), *(store.get(LONG, salt=s, device=device) for s in range(6))]

    for pair in zip(
        results(AMBIENT[state](device)), results(contextlib.nullcontext()), strict=True
    ):
        assert_same(*pair)


@pytest.mark.parametrize("call", ["get", "put"])
def test_close_waits_for_a_call_in_progress(tmp_path, small, monkeypatch, call):
    store, inside, go, events = opened(tmp_path), threading.Event(), threading.Event(), []
    store.put(IDS[:64], head(small, 64))
    store.flush()
    read = disk.DiskTier.read
    monkeypatch.setattr(disk.DiskTier, "read", lambda *a: (inside.set(), go.wait(30), read(*a))[2])
    monkeypatch.setattr(disk.DiskTier, "close", lambda _: events.append(len(files(tmp_path))))
    arguments = (IDS,) if call == "get" else (IDS, small)
    caller = threading.Thread(target=getattr(store, call), args=arguments)
    caller.start()
    assert inside.wait(30)
    closer = threading.Thread(target=store.close)
    closer.start()
    closer.join(0.1)
    assert not events
    with pytest.raises(KVCodecError, match="closed"):
        for _ in range(10**6):
            store.lookup(IDS)
    go.set()
    caller.join()
    closer.join()
    assert events == [2 if call == "get" else 8]


def test_a_signal_handler_may_close_the_store_during_a_call(tmp_path, small, monkeypatch):
    store = opened(tmp_path)
    store.put(IDS, small)
    store.flush()
    read = disk.DiskTier.read
    monkeypatch.setattr(disk.DiskTier, "read", lambda *given: store.close() or read(*given))
    assert store.get(IDS).tokens == 256


@pytest.mark.parametrize(
    "schedule",
    [
        "atexit.register(save)",
        "threading.Thread(target=lambda: (threading.main_thread().join(), save())).start()",
    ],
    ids=["atexit", "a thread that outlives the main one"],
)
def test_a_store_works_while_python_exits(tmp_path, schedule):
    job = f"""if True:
        import atexit, sys, threading, time, numpy as np, kvcodec
        from kvcodec.store.tiers.disk import DiskTier
        write = DiskTier.write
        DiskTier.write = lambda *given: time.sleep(0.1) or write(*given)
        store = kvcodec.PrefixStore(sys.argv[1], "model", threads=4, lossless=True)
        rows = np.random.default_rng(0).standard_normal((4, 8, 512, 64), np.float32)
        def save():
            store.put(range(512), kvcodec.KVCache(rows))
            out = np.empty_like(rows)
            print(store.get_into(range(512), out), np.array_equal(out, rows))
        {schedule}"""
    command = [sys.executable, "-c", job, tmp_path.as_uri()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr, len(files(tmp_path))) == ("512 True\n", "", 2)


def test_saves_are_written_even_if_no_thread_can_be_started(tmp_path, small, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(save_queue.threading.Thread, "start", refuse)
    store = opened(tmp_path)
    assert store.put(IDS, small) == 256
    assert len(files(tmp_path)) == 8 and not store.stats().dropped
