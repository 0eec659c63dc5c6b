"""`put_async` and `warm_up`."""

import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from support.caches import ROOT, moved, real, same_bits
from support.servers import wait_until
from support.sliding import LONG, wrapped
from support.stores import IDS, files, head, opened, pages, stacked

import kvcodec
from kvcodec import KVCache, KVCodecError
from kvcodec.store import ChunkStore
from kvcodec.store.tiers import disk


@pytest.fixture
def gate(monkeypatch):
    """Until it is set, a directory does not say what it holds."""
    go, holds = threading.Event(), disk.DiskTier.holds
    monkeypatch.setattr(disk.DiskTier, "holds", lambda *given: go.wait(30) and holds(*given))
    yield go
    go.set()


def test_it_stores_what_put_does(tmp_path, small, device):
    with opened(tmp_path / "put") as store:
        store.put(IDS, small)
        store.put(LONG, wrapped(200, 180), salt="wrapped")
    with opened(tmp_path / "async") as store:
        ids = torch.tensor(IDS, device=device)
        first, again = (store.put_async(ids, moved(small, device)) for _ in range(2))
        window = store.put_async(LONG, moved(wrapped(200, 180), device), salt="wrapped")
        assert (window.wait(), first.done(), first.wait(), again.wait()) == (200, True, 256, 0)
    written, expected = (
        {p.name: p.read_bytes() for p in files(tmp_path / n)} for n in ("async", "put")
    )
    assert written == expected and store.stats().latency["put"].calls == 3


def test_it_waits_for_no_tier_and_its_arguments_may_change(tmp_path, small, gate):
    pool, slots = pages("cpu")
    pool[:, :, slots // 16, :, slots % 16] = stacked(small).movedim(3, 0)
    ids, salt, cache = np.array(IDS), [["tenant"]], KVCache(*pool, rope=small.rope)
    with opened(tmp_path, lossless=True) as store:
        store.put_async(IDS[:32], head(small, 32), salt="ahead of it")
        pending = store.put_async(ids, cache, salt=salt, slots=slots)
        ids[:], slots[:], salt[0][0], cache.start, cache.keys[0] = 0, 0, "other", 32, None
        assert not pending.done()
        gate.set()
        store.flush()
        assert pending.done()
        assert same_bits(stacked(store.get(IDS, salt=[["tenant"]])), stacked(small))


def test_ids_may_be_views_of_a_tensor_that_is_then_reused(tmp_path, small, gate):
    with opened(tmp_path) as store:
        store.put_async(IDS[:32], head(small, 32), salt="ahead of it")
        pending = store.put_async(list(ids := torch.tensor(IDS)), small)
        ids.zero_()
        gate.set()
        assert pending.wait() == store.lookup(IDS) == 256


def test_a_save_can_be_dropped_until_it_begins(tmp_path, small, gate):
    with opened(tmp_path) as store:
        first, second = (store.put_async(IDS, small, salt=salt) for salt in range(2))
        assert second.cancel() and second.done() and second.wait() == 0
        gate.set()
        assert first.wait() == 256 and not first.cancel()
    assert len(files(tmp_path)) == 8


def test_wait_raises_what_put_would_and_later_saves_go_on(small, device):
    broken = KVCache([torch.full((1, 256, 8), torch.nan, device=device)])
    with opened("memory://") as store:
        for ids, cache, cause in [
            (IDS[:-1], small, "255 token ids"),
            (IDS, small.keys, "expected a KVCache"),
            (iter(IDS), small, "integers"),
            ((each for each in IDS), small, "integers"),
            (IDS, broken, "NaN"),
        ]:
            pending = store.put_async(ids, cache)
            with pytest.raises(KVCodecError, match=cause):
                pending.wait()
            assert pending.done()
        assert store.put_async(IDS, small).wait() == 256
    with pytest.raises(KVCodecError, match="closed"):
        store.put_async(IDS, small)


def test_a_finished_save_lets_go_of_the_cache(small, no_collector):
    with ChunkStore("memory://", "model", chunk_tokens=256) as store:
        rows = small.keys[0].clone()
        pending, kept = store.put_async([b"hash"], KVCache([rows])), weakref.ref(rows)
        del rows
        store.flush()
        assert pending.wait() == 256 and kept() is None


def test_python_waits_for_a_save_that_nobody_waits_for(tmp_path):
    job = """if True:
        import sys, time, numpy as np, kvcodec
        from kvcodec.store.tiers.disk import DiskTier
        holds = DiskTier.holds
        DiskTier.holds = lambda *given: time.sleep(0.2) or holds(*given)
        rows = np.random.default_rng(0).standard_normal((4, 8, 512, 64), np.float32)
        store = kvcodec.PrefixStore(sys.argv[1], "model", threads=4)
        store.put_async(range(512), kvcodec.KVCache(rows))"""
    done = subprocess.run(
        [sys.executable, "-c", job, tmp_path.as_uri()], capture_output=True, timeout=60
    )
    assert (done.stderr, len(files(tmp_path))) == (b"", 2)


@pytest.mark.gpu
def test_it_follows_the_callers_stream_without_waiting_for_it(small):
    (pool, slots), expected = pages("cuda"), stacked(small).cuda()
    cache, stream = KVCache(*pool, rope=small.rope), torch.cuda.Stream()
    with opened("memory://", lossless=True, chunk_tokens=64) as store:
        store.warm_up(cache)
        for turn in range(3):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                torch.cuda._sleep(400_000_000)  # So the rows are not there yet.
                pool[:, :, slots // 16, :, slots % 16] = expected.movedim(3, 0)
                pending = store.put_async(IDS, cache, slots=slots, salt=turn)
                assert not (turn and (pending.done() or stream.query()))  # The first loads kernels.
            wait_until(pending.done, 30)
            pool.fill_(torch.nan)
            assert same_bits(stacked(store.get(IDS, salt=turn)), expected)


def test_warm_up_stores_nothing_and_a_gpu_gets_the_whole_pool(small, device, codec):
    with opened("memory://", max_bytes="3MB", codec=codec) as store:
        for cache in (moved(small, device), KVCache(*pages(device)[0]), head(small, 64, 32)):
            store.warm_up(cache)
        stats = store.stats()
        assert (stats.tokens_stored, stats.host_bytes) == (0, 0 if device == "cpu" else 3_000_000)
        with pytest.raises(KVCodecError, match="expected a KVCache"):
            store.warm_up(small.keys)


def test_warm_up_refuses_a_cache_that_the_profile_is_not_for(device):
    golden = ROOT / "tests/data/golden/profile_v1"
    cache = moved(kvcodec.load(golden / "decoded.safetensors"), device)
    with opened("memory://", profile=kvcodec.Profile.load(golden / "profile.safetensors")) as store:
        store.warm_up(cache)
        with pytest.raises(KVCodecError, match="the profile is for"):
            store.warm_up(KVCache([real(2, 8, 16)]))
