"""The store under strain: other processes, faults, streams and long use."""

import fcntl
import gc
import multiprocessing
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from support import servers
from support.caches import ROOT, assert_same, moved, real, same_bits
from support.stores import (
    IDS,
    SPAN,
    chunk_bytes,
    files,
    head,
    live_entries,
    opened,
    pages,
    rows,
    stacked,
)

from kvcodec import KVCache, KVCodecError
from kvcodec.store.tiers import disk


def can_mount():
    command = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", ROOT / "tests"]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


@pytest.mark.parametrize(("trial", "count"), [("killed", 30), ("full", 30), ("restart", 2)])
def test_faults_beside_readers(trial, count):
    if trial == "full" and not can_mount():
        pytest.skip("needs a mount namespace: a full disk is not tested")
    if trial == "restart" and not servers.PROGRAM:
        pytest.skip(servers.MISSING)
    command = [sys.executable, ROOT / "benchmarks/store_faults.py", trial, str(count)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "all right" in done.stdout, done.stdout + done.stderr


@pytest.mark.parametrize("ledger", [b"KVSLEDG?" + bytes(16), b"", None])
def test_what_a_killed_writer_left_is_put_right(tmp_path, small, ledger):
    budget = int(8.5 * chunk_bytes(small))
    with opened(tmp_path, max_bytes=budget) as store:
        store.put(IDS, small)
        store.flush()
        (tmp_path / "kvcodec.incoming").write_bytes(b"half an entry")
        (tmp_path / "kvcodec.ledger").unlink()
        if ledger is not None:
            (tmp_path / "kvcodec.ledger").write_bytes(ledger)
        store.put(IDS[:128], head(small, 128), salt="later")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["entries", "kvcodec.ledger"]
    assert 0.8 * budget < sum(path.stat().st_size for path in files(tmp_path)) <= budget


def test_a_directory_remembers_its_budget_and_survives_being_deleted(tmp_path, small):
    with opened(tmp_path / "a", max_bytes=int(3.3 * chunk_bytes(small))) as store:
        store.put(IDS[:SPAN], head(small, SPAN))
    with opened(tmp_path / "a") as store:
        store.put(IDS, small)
        store.flush()
        assert store.lookup(IDS) == 96
        shutil.rmtree(tmp_path / "a")
        assert store.get(IDS) is None
        store.put(IDS, small)
        store.flush()
        assert store.get(IDS).tokens == 256


def test_a_writer_that_is_stuck_holds_up_no_reader(tmp_path, small):
    with opened(tmp_path, timeout=0.05) as store:
        store.put(IDS[:64], head(small, 64))
        store.flush()
        with (tmp_path / "kvcodec.ledger").open() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            store.put(IDS, small)
            store.flush()
            assert store.get(IDS).tokens == 64
        assert (store.stats().errors, store.stats().dropped) == (1, 6)


def test_saving_is_in_the_background_and_its_queue_is_bounded(tmp_path, small, monkeypatch):
    go, write = threading.Event(), disk.DiskTier.write
    monkeypatch.setattr(disk.DiskTier, "write", lambda *given: go.wait(30) and write(*given))
    room = int(3.3 * chunk_bytes(small))
    with opened(tmp_path, queue_bytes=room, timeout=0.05) as store:
        assert store.put(IDS, small) == 96
        assert not files(tmp_path) and 0 < store.stats().queued_bytes <= room
        assert store.get(IDS).tokens == 96 and store.stats().dropped == 1
        go.set()
        store.flush()
        assert len(files(tmp_path)) == 3 and not store.stats().queued_bytes


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_opens_its_own_and_its_saves_outlast_it(tmp_path):
    cache = KVCache([real(2, 256, 32).numpy()])

    def child():
        with pytest.raises(KVCodecError, match="open another in the child"):
            inherited.lookup(IDS)
        inherited.close()
        opened(tmp_path, lossless=True).put(IDS, cache, salt="child")  # and never flushes

    with opened(tmp_path, lossless=True) as inherited:
        inherited.put(IDS, cache)
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(30)
        assert process.exitcode == 0
        assert_same(inherited.get(IDS, salt="child"), inherited.get(IDS))


def test_ten_thousand_puts_and_gets_keep_memory_flat(device, caplog):
    turns, heads = (5000, 2) if device == "cpu" else (500, 32)  # a turn is a put and a get
    cache, ids = moved(KVCache([real(heads, SPAN, 128)]), device), IDS[:SPAN]
    budget = 500_000 * heads

    def held():
        gc.collect()
        resident = 4096 * int(Path("/proc/self/statm").read_text().split()[1])
        if device == "cpu":
            return torch.tensor([resident])
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.current"]
        return torch.tensor([resident, pinned, torch.cuda.memory_allocated()])

    earlier = live_entries()
    with opened("memory://", max_bytes=budget, lossless=True) as store:
        for turn in range(turns):
            store.put(ids, cache, salt=turn)
            store.flush()
            assert store.get(ids, salt=turn, device=device).tokens == SPAN
            if turn == turns // 5:
                before = held()
        assert (held() - before).max() < 0.1 * store.stats().bytes_stored
        kept = [each for each in live_entries() if each not in earlier]
        assert 0.9 * budget < sum(each.size for each in kept) <= store.stats().host_bytes <= budget
        assert device == "cpu" or all(torch.from_numpy(each.data).is_pinned() for each in kept)
    assert not caplog.records


@pytest.mark.gpu
def test_pages_that_another_stream_reuses_are_neither_stale_nor_torn(small):
    (pool, slots), expected = pages("cuda"), stacked(small).cuda()
    saving, loading = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with opened("memory://", lossless=True, chunk_tokens=128) as store:
        for turn in range(3):
            with torch.cuda.stream(saving):
                torch.cuda._sleep(20_000_000)  # so the rows are not there yet when `put` is called
                pool[:, :, slots // 16, :, slots % 16] = expected.movedim(3, 0)
                store.put(IDS, KVCache(*pool, rope=small.rope), slots=slots, salt=turn)
                pool.fill_(torch.nan)
            store.flush()
            loading.wait_stream(saving)
            with torch.cuda.stream(loading):
                torch.cuda._sleep(20_000_000)
                pool.zero_()
                assert store.get_into(IDS, *pool, slots=slots, salt=turn) == 256
            assert same_bits(rows(pool, slots), expected)
