"""A store's directory beside other users and programs, and under a clock that is set back."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import stat
import tempfile
import time
import types
from pathlib import Path

import numpy as np
import pytest
from support.stores import files, opened

from kvcodec import KVCache, cli
from kvcodec.store.tiers import disk

IDS = list(range(32))
CACHE = KVCache([np.random.default_rng(0).standard_normal((1, 32, 16), np.float32)])
ENTRY_BYTES = 4096 + 128  # One chunk of CACHE takes this much of a directory's budget.


def put(url, salts, **options):
    with opened(url, **options) as store:
        for salt in salts:
            store.put(IDS, CACHE, salt=salt)
            store.flush()
    return store.stats()


def held(store, salts):
    return [salt for salt in salts if store.lookup(IDS, salt=salt)]


@pytest.mark.parametrize("failing", [(fcntl.LOCK_UN,), (fcntl.LOCK_UN, fcntl.LOCK_EX)])
def test_no_descriptor_leaks_when_flock_fails(tmp_path, monkeypatch, failing):
    def flock(descriptor, operation):
        if operation & ~fcntl.LOCK_NB in failing:
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", flock)
    assert put(tmp_path, range(5)).errors == 5
    assert not [fd for fd in Path("/proc/self/fd").iterdir() if tmp_path in fd.resolve().parents]


@pytest.mark.parametrize("whole", [False, True], ids=["entries", "with their ledger"])
def test_files_that_are_copied_in_count_in_the_budget(tmp_path, whole):
    source, target, budget = tmp_path / "source", tmp_path / "target", 10 * ENTRY_BYTES
    put(source, range(8))
    with opened(target, max_bytes=budget) as store:
        for salt in "abcdef":
            store.put(IDS, CACHE, salt=salt)
        store.flush()
        part = "" if whole else "entries"
        shutil.copytree(source / part, target / part, dirs_exist_ok=True)
        store.put(IDS, CACHE, salt="last")
    assert len(files(target)) == 10 and held(opened(target), ["last"])


def test_a_copy_is_noticed_within_one_tick_of_the_file_systems_clock(tmp_path, monkeypatch):
    source, target, exact = tmp_path / "source", tmp_path / "target", Path.stat

    def coarse(path, **options):
        status = exact(path, **options)
        if path != target / "entries":
            return status
        ticks = {"st_mtime_ns": status.st_mtime_ns // (2 * 10**9), "st_ctime_ns": 0}
        return types.SimpleNamespace(st_mode=status.st_mode, st_ino=status.st_ino, **ticks)

    put(source, range(3))
    monkeypatch.setattr(Path, "stat", coarse)
    put(target, "a", max_bytes=3 * ENTRY_BYTES)
    for path in files(source):
        shutil.copy(path, target / "entries")
    assert put(target, "b").evicted == 2


def test_files_that_are_deleted_make_room(tmp_path):
    with opened(tmp_path, max_bytes=6 * ENTRY_BYTES) as store:
        for salt in range(9):
            store.put(IDS, CACHE, salt=salt)
            store.flush()
            if salt == 6:
                for path in files(tmp_path)[:2]:
                    path.unlink()
        assert held(store, range(9)) == [1, 2, 3, 4, 7, 8]


def test_a_file_that_cannot_be_deleted_does_not_stop_eviction(tmp_path, monkeypatch):
    put(tmp_path, range(3), max_bytes=3 * ENTRY_BYTES)
    stuck, unlink = files(tmp_path)[-1], Path.unlink

    def failing(path, **options):
        if path == stuck:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", failing)
    put(tmp_path, [3])
    assert held(opened(tmp_path), range(4)) == [0, 2, 3]


def test_files_are_counted_again_only_when_in_doubt(tmp_path, monkeypatch):
    listing, counts = disk.DiskTier.listing, []
    monkeypatch.setattr(disk.DiskTier, "listing", lambda tier: counts.append(1) or listing(tier))
    for salt in range(4):
        put(tmp_path, [salt])
    assert len(counts) == 1
    os.truncate(files(tmp_path)[-1], 20 * ENTRY_BYTES)  # which the directory's times do not show
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert put(tmp_path, [4], max_bytes=10 * ENTRY_BYTES).evicted
    assert sum(path.stat().st_size for path in files(tmp_path)) < 10 * ENTRY_BYTES


@pytest.mark.parametrize("seconds", [30, 86400 * 365])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_eviction_stays_in_order_when_the_clock_is_set_back(tmp_path, monkeypatch, tier, seconds):
    url, now = "memory://" if tier == "memory" else tmp_path, time.time_ns
    with opened(url, max_bytes=10 * ENTRY_BYTES) as store:
        for salt in range(5):
            store.put(IDS, CACHE, salt=salt)
        store.flush()
        monkeypatch.setattr(time, "time_ns", lambda: now() - seconds * 10**9)
        assert store.get(IDS, salt=0)
        for salt in range(5, 40):
            store.put(IDS, CACHE, salt=salt)
            store.flush()
            if store.stats().evicted == 4:
                break
        assert held(store, range(40)) == [0, *range(5, salt + 1)]


def test_prune_takes_entries_from_the_future_first_but_not_as_old(tmp_path):
    put(tmp_path, range(4))
    future, old = files(tmp_path)[:2]
    os.utime(future, (0, time.time() + 3600))
    os.utime(old, (0, time.time() - 3600))
    assert cli.main(["store", "prune", str(tmp_path), "--older-than", "30m"]) == 0
    assert held(opened(tmp_path), range(4)) == [0, 1, 3]
    assert cli.main(["store", "prune", str(tmp_path), "--max-bytes", str(2 * ENTRY_BYTES)]) == 0
    assert held(opened(tmp_path), range(4)) == [0, 1]


@pytest.mark.parametrize(
    ("folder", "file"), [(0o755, 0o600), (0o1777, 0o600), (0o770, 0o660), (0o777, 0o666)], ids=oct
)
def test_files_are_opened_only_to_those_who_may_write_to_the_directory(tmp_path, folder, file):
    tmp_path.chmod(folder)
    umask = os.umask(0o077)
    try:
        put(tmp_path, [0])
    finally:
        os.umask(umask)
    for path in (*files(tmp_path), tmp_path / "kvcodec.ledger"):
        assert stat.S_IMODE(path.stat().st_mode) == file


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("mode", [0o770, 0o2775], ids=oct)
def test_the_members_of_a_group_share_a_directory(mode):
    group, budget = 54320, 4 * ENTRY_BYTES

    def as_user(user, work):
        def run():
            os.setgroups([group])
            os.setgid(user)
            os.setuid(user)
            os.umask(0o077)
            work()

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join(60)
        assert process.exitcode == 0

    def second_user():
        with opened(folder) as store:
            assert store.get_into(IDS, [np.empty_like(CACHE.keys[0])], salt=0) == 32
        assert not put(folder, [4, 5]).errors

    with tempfile.TemporaryDirectory() as name:  # pytest's is closed to other users
        folder = Path(name)
        os.chown(folder, 0, group)
        folder.chmod(mode)
        as_user(54321, lambda: put(folder, range(4), max_bytes=budget))
        for age, path in enumerate(files(folder), 10):
            os.utime(path, (0, time.time() - age))
        as_user(54322, second_user)
        assert held(opened(folder), range(6)) == [0, 3, 4, 5]
