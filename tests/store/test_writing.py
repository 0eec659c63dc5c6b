"""How saves reach the tiers: side by side, without copies, and never in vain."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import servers
from support.caches import assert_same, moved, real
from support.servers import wait_until
from support.stores import IDS, SPAN, chunk_bytes, files, head, opened

from kvcodec import KVCache, KVCodecError
from kvcodec.codec import chunks
from kvcodec.runtime import host_pool
from kvcodec.store import entry, saving, writing
from kvcodec.store.save_queue import Job, SaveQueue
from kvcodec.store.tiers import disk


@pytest.fixture
def coded(monkeypatch):
    """Lists the position of each chunk that the CPU compresses."""
    starts, compress = [], chunks.compress_whole
    monkeypatch.setattr(
        chunks, "compress_whole", lambda *a: starts.append(a[0].start) or compress(*a)
    )
    return starts


@pytest.fixture
def gate(monkeypatch):
    """Until it is set, a directory named "slow" writes nothing."""
    go, write = threading.Event(), disk.DiskTier.write

    def held(tier, *given):
        return (not tier.name.endswith("slow") or go.wait(30)) and write(tier, *given)

    monkeypatch.setattr(disk.DiskTier, "write", held)
    yield go
    go.set()


@pytest.mark.parametrize("slow_first", [False, True])
@pytest.mark.parametrize("fast", ["memory", "directory"])
def test_a_slow_tier_delays_no_other_and_catches_up(tmp_path, small, gate, fast, slow_first):
    tiers = ["memory://" if fast == "memory" else tmp_path / "fast", tmp_path / "slow"]
    room = 4 * chunk_bytes(small)
    with opened(tiers[:: -1 if slow_first else 1], queue_bytes=room, timeout=60) as store:
        assert store.put_async(IDS, small).wait() == 256
        wait_until(lambda: store.stats().tokens_stored == 256, 10)
        assert not files(tmp_path / "slow")
        expected = store.get(IDS)
        gate.set()
    assert_same(opened(tmp_path / "slow").get(IDS), expected)


def test_put_waits_for_a_tier_that_is_behind_only_after_the_others_have_all(tmp_path, small, gate):
    room = 2 * chunk_bytes(small)
    with opened(["memory://", tmp_path / "slow"], queue_bytes=room, timeout=60) as store:
        caller = threading.Thread(target=store.put, args=(IDS, small))
        caller.start()
        wait_until(lambda: store.stats().tokens_stored == 256, 10)
        caller.join(0.1)
        assert caller.is_alive()
        gate.set()
        caller.join()


def test_a_tier_misses_what_memory_evicted_before_it_caught_up(tmp_path, small, gate):
    size = chunk_bytes(small)
    tiers = [f"memory://?max_bytes={int(8.5 * size)}", tmp_path / "slow"]
    with opened(tiers, queue_bytes=int(2.2 * size)) as store:
        for salt in "ab":
            assert store.put_async(IDS, small, salt=salt).wait() == 256
        assert store.stats().host_bytes <= 10.7 * size
        gate.set()
    slow = opened(tmp_path / "slow")
    assert (slow.lookup(IDS, salt="a"), slow.lookup(IDS, salt="b")) == (2 * SPAN, 256)
    assert store.stats().dropped == 6


def test_blocking_puts_lose_nothing_on_a_slow_tier_behind_a_small_memory(
    tmp_path, small, monkeypatch
):
    write, size = disk.DiskTier.write, chunk_bytes(small)
    monkeypatch.setattr(disk.DiskTier, "write", lambda *a: time.sleep(0.005) or write(*a))
    tiers = [f"memory://?max_bytes={9 * size}", tmp_path]
    with opened(tiers, queue_bytes=size) as store, ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda salt: store.put(IDS, small, salt=salt), range(8)))
    assert len(files(tmp_path)) == 64


def test_a_head_that_is_written_late_displaces_its_tail(tmp_path, small, monkeypatch):
    monkeypatch.setattr(writing, "LARGE_ENTRY_BYTES", 0)
    write = disk.DiskTier.write

    def head_last(tier, key, entry, use):
        if not use.keys[key]:
            wait_until(lambda: len(list(tmp_path.glob("entries/*"))) == 3, 10)
        return write(tier, key, entry, use)

    monkeypatch.setattr(disk.DiskTier, "write", head_last)
    with opened(tmp_path, max_bytes=int(3.3 * chunk_bytes(small))) as store:
        store.put(IDS, small)
    assert opened(tmp_path).lookup(IDS) == 3 * SPAN


def test_a_refused_chunk_does_not_stop_an_earlier_one_that_is_on_its_way(
    tmp_path, small, monkeypatch
):
    monkeypatch.setattr(writing, "LARGE_ENTRY_BYTES", 0)
    write = writing.TierWriter._write

    def head_last(writer, target, key, entry, use):
        if not use.keys[key]:
            wait_until(lambda: store.stats().dropped and len(target.queue) == 1, 10)
        return write(writer, target, key, entry, use)

    monkeypatch.setattr(writing.TierWriter, "_write", head_last)
    with opened(tmp_path, max_bytes=int(3.3 * chunk_bytes(small))) as store:
        store.put(IDS, small)
    assert opened(tmp_path).lookup(IDS) == 3 * SPAN


@pytest.mark.parametrize("has_started", [False, True])
def test_a_queue_goes_on_after_ctrl_c_while_it_starts_a_thread(monkeypatch, has_started):
    queue, done, start = SaveQueue(max_bytes=1), [], threading.Thread.start

    def interrupted(thread):
        if has_started:
            start(thread)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        queue.submit(Job(lambda: done.append(1)))
    queue.flush()
    queue.submit(Job(lambda: done.append(2)))
    queue.flush()
    assert done == [1, 2]


@pytest.mark.parametrize("tokens", [2048, 40_000], ids=["within a slab", "beyond any"])
def test_a_large_entry_evicts_little_more_than_it_needs(tokens, monkeypatch):
    monkeypatch.setattr(host_pool, "_MAX_SLAB_BYTES", 1 << 20)
    rows, budget = real(1, 40_001, 16), 12_000_000
    caches = [KVCache([real(8, SPAN, 64, skip=salt)]) for salt in range(260)]
    with opened("memory://", max_bytes=budget, lossless=True) as store:
        for salt, chunk in enumerate(caches):
            store.put(IDS[:SPAN], chunk, salt=salt)
        held = [salt for salt in torch.randperm(260).tolist() if store.get(IDS, salt=salt)]
        before, window = store.stats().bytes_stored, KVCache([rows[:, 1 : tokens + 1]], start=[1])
        store.put(range(tokens + 1), window, salt="window")
        assert_same(store.get(range(tokens + 1), salt="window"), window)
        left = [salt for salt in held if store.lookup(IDS, salt=salt)]
        assert left == held[-len(left) :]  # the most recently used
        size, each = store.stats().bytes_stored - before, before / 260
        assert (len(held) - len(left)) * each < 2 * size + (2 << 20 if tokens > 2048 else 4 * each)
        for salt in left:
            assert_same(store.get(IDS, salt=salt), caches[salt])
        assert_pooled(store, budget)


def assert_pooled(store, budget):
    kept = store._stack.memories[0]._entries.values()
    assert all(store._stack.pool.owns(each.data) for each in kept)
    assert store.stats().host_bytes <= budget


def test_what_is_read_while_the_pool_is_full_joins_the_pool(tmp_path, small):
    with opened(tmp_path) as store:
        for salt in range(4):
            store.put(IDS, small, salt=salt)
    budget = 9 * chunk_bytes(small)
    with opened([f"memory://?max_bytes={budget}", tmp_path], queue_bytes=0) as store:
        for salt in (0, 1, 2, 3, 3):
            assert store.get(IDS, salt=salt).tokens == 256
        assert store.stats().chunks_read["memory://"] == 8
        assert_pooled(store, budget)


def test_a_chunk_that_two_threads_put_counts_once(url, small, monkeypatch):
    both, compress = threading.Barrier(2, timeout=10), chunks.compress_whole
    monkeypatch.setattr(chunks, "compress_whole", lambda *a: (both.wait(), compress(*a))[1])
    with opened(url) as store, ThreadPoolExecutor(2) as threads:
        assert list(threads.map(store.put, [IDS] * 2, [small] * 2)) == [256, 256]
    assert store.stats().tokens_stored == 256


def test_the_chunks_before_a_nan_are_saved(small, device):
    cache = KVCache([small.keys[0].clone()])
    cache.keys[0][0, 100, 0] = torch.nan
    with opened("memory://") as store:
        with pytest.raises(KVCodecError, match="NaN"):
            store.put(IDS, moved(cache, device))
        assert store.lookup(IDS) == 96


def test_large_entries_are_written_side_by_side(tmp_path, small, monkeypatch):
    monkeypatch.setattr(writing, "LARGE_ENTRY_BYTES", 0)
    all_there, write = threading.Barrier(4, timeout=10), disk.DiskTier.write
    monkeypatch.setattr(disk.DiskTier, "write", lambda *a: (all_there.wait(), write(*a))[1])
    with opened(tmp_path) as store:
        store.put(IDS, small)
    assert len(files(tmp_path)) == 8


def test_other_jobs_run_alone_and_in_their_turn():
    queue, events = SaveQueue(max_bytes=100, max_threads=4), []

    def job(name):
        def run():
            events.append(name)
            threading.Event().wait(0.01)
            events.append(name)

        return Job(run, parallel=name.islower())

    for name in "aaaBcccDEff":
        assert queue.submit(job(name))
    queue.flush()
    assert "".join(events) == "aaaaaaBBccccccDDEEffff"


def test_all_tiers_share_one_buffer_and_one_checksum(tmp_path, small, device, monkeypatch):
    hashed, addresses, checksum, write = [], set(), entry._checksum, disk.DiskTier.write
    monkeypatch.setattr(entry, "_checksum", lambda data: hashed.append(1) or checksum(data))
    monkeypatch.setattr(
        disk.DiskTier, "write", lambda *a: addresses.add(a[2].data.ctypes.data) or write(*a)
    )
    with opened("memory://") as store:
        store.put(IDS, moved(small, device))
        assert store.get(IDS) and not hashed
    with opened(["memory://", tmp_path / "a", tmp_path / "b"]) as store:
        store.put(IDS, moved(small, device))
        store.flush()
        kept = store._stack.memories[0]._entries.values()
        assert addresses == {each.data.ctypes.data for each in kept} and len(hashed) == 8


@pytest.mark.parametrize("tier", ["memory", "directory", "later directory", "dead server"])
def test_nothing_is_coded_without_a_writable_tier(tmp_path, small, coded, tier, caplog):
    url = {"memory": "memory://?max_bytes=0", "directory": f"{tmp_path.as_uri()}?max_bytes=0"}
    if tier == "later directory":
        (tmp_path / "kvcodec.ledger").write_bytes(b"KVSLEDG2")
    if tier == "dead server":
        if not servers.PROGRAM:
            pytest.skip(servers.MISSING)
        with servers.Server(tmp_path) as server:
            url[tier] = server.url
    with opened(url.get(tier, tmp_path)) as store:
        assert store.put(IDS, small) == 0 and not coded
    assert (store.stats().tokens_stored, store.stats().dropped) == (0, 8) and caplog.records


def test_coding_ends_with_the_room_and_only_what_was_written_counts(url, small, coded):
    with opened(url, max_bytes=int(2.2 * chunk_bytes(small)), queue_bytes=0) as store:
        store.put(IDS, small)
        store.flush()
        assert store.get(IDS).tokens == 2 * SPAN and len(coded) <= 5
    stats = store.stats()
    assert (stats.tokens_stored, stats.bytes_stored, stats.dropped) == (64, stats.bytes_read, 6)


def test_a_prompt_put_step_by_step_is_coded_once_and_not_read_back(
    tmp_path, small, coded, monkeypatch
):
    monkeypatch.setattr(saving, "SMALL_CACHE_BYTES", head(small, 40).nbytes)
    read, asked = disk.DiskTier.read, []
    monkeypatch.setattr(disk.DiskTier, "read", lambda *a: asked.extend(a[1]) or read(*a))
    with opened(tmp_path) as store:
        for start in range(0, 256, SPAN):
            if start == 3 * SPAN:
                files(tmp_path)[1].unlink()
            store.put(IDS[: start + SPAN], head(small, start + SPAN, start))
            store.flush()
    assert coded == list(range(0, 256, SPAN))
    assert len(set(asked)) == 1  # New chunks must agree with the first.
