"""A directory beside other writers, users and programs, and under a clock that is set back."""

import errno
import fcntl
import multiprocessing
import os
import shutil
import stat
import struct
import tempfile
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.directories import ENTRY_BYTES, before_each, key_of, numbers_in, tier_in, write
from support.stores import files, opened

from kvcodec import KVCache, cli
from kvcodec.store.tiers import disk

IDS = list(range(32))
CACHE = KVCache([np.random.default_rng(0).standard_normal((1, 32, 16), np.float32)])


def put(url, salts, **options):
    with opened(url, **options) as store:
        for salt in salts:
            store.put(IDS, CACHE, salt=salt)
            store.flush()
    return store.stats()


def held(store, salts):
    return [salt for salt in salts if store.lookup(IDS, salt=salt)]


def in_transit(folder):
    return sorted({path.name for path in folder.iterdir()} - {"entries", "kvcodec.ledger"})


def figure(folder):
    """Returns how many marks the ledger says there are."""
    return int.from_bytes((folder / "kvcodec.ledger").read_bytes()[8:16], "little") / ENTRY_BYTES


def is_locked(folder):
    with (folder / "kvcodec.ledger").open() as ledger:
        try:
            fcntl.flock(ledger, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def an_hour_passes(monkeypatch):
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)


def after_listings(monkeypatch, *actions):
    """Runs an action after each of the next listings, which so misses it. Returns the listings."""
    listing, pending, listings = disk.DiskTier.listing, list(actions), []

    def overtaken(tier):
        listings.append(listed := list(listing(tier)))
        if pending:
            pending.pop(0)()
        return listed

    monkeypatch.setattr(disk.DiskTier, "listing", overtaken)
    return listings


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
    source, target, exact = tmp_path / "source", tmp_path / "target", os.stat

    def coarse(path, **options):
        status = exact(path, **options)
        if str(path) != str(target / "entries"):
            return status
        ticks = {"st_mtime_ns": status.st_mtime_ns // (2 * 10**9), "st_ctime_ns": 0}
        return types.SimpleNamespace(st_mode=status.st_mode, st_ino=status.st_ino, **ticks)

    put(source, range(3))
    monkeypatch.setattr(os, "stat", coarse)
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
    stuck = str(files(tmp_path)[-1])

    def fail(path, *_):
        if path == stuck:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    before_each(monkeypatch, os, "rename", fail)
    before_each(monkeypatch, os, "unlink", fail)
    put(tmp_path, [3])
    assert held(opened(tmp_path), range(4)) == [0, 2, 3]


def test_files_are_counted_again_only_when_in_doubt(tmp_path, monkeypatch):
    listing, counts = disk.DiskTier.listing, []
    monkeypatch.setattr(disk.DiskTier, "listing", lambda tier: counts.append(1) or listing(tier))
    for salt in range(4):
        put(tmp_path, [salt])
    assert len(counts) == 1
    os.truncate(files(tmp_path)[-1], 20 * ENTRY_BYTES)  # which the directory's times do not show
    an_hour_passes(monkeypatch)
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


def test_entries_are_read_into_the_callers_buffers(tmp_path):
    tier, buffers = tier_in(tmp_path), []
    assert write(tier, 1)

    def allocate(size):
        buffers.append(np.empty(size, np.uint8))
        return buffers[-1]

    missing, data = tier.read([key_of(0), key_of(1)], allocate)
    assert missing is None and data == files(tmp_path)[0].read_bytes()
    assert len(buffers) == 1 and data.obj is buffers[0]


def test_a_directory_tells_whether_it_can_be_written_to(tmp_path, monkeypatch):
    tier = tier_in(folder := tmp_path / "a" / "b")
    assert tier.can_write() and write(tier, 0)
    with (folder / "kvcodec.ledger").open("r+b", 0) as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)
        assert tier.can_write()
        assert not disk.DiskTier(folder, ENTRY_BYTES - 1, timeout=1, create=True).can_write()
        ledger.write(b"KVSLEDG2")
        assert not tier.can_write()
    shutil.rmtree(tmp_path / "a")
    assert tier.can_write()
    (tmp_path / "a").touch(0o777)
    assert not tier.can_write()
    (tmp_path / "a").unlink()
    assert write(tier, 1)
    shutil.rmtree(folder / "entries")
    assert tier.can_write() and write(tier, 2)
    monkeypatch.setattr(os, "access", lambda *_: False)  # Modes do not keep root out.
    assert not tier.can_write()


def test_nothing_slow_is_done_under_the_lock(tmp_path, monkeypatch):
    assert write(tier_in(tmp_path), *range(100))
    steps = []

    def watch(owner, name):
        def note(first, *_):
            if name != "unlink" or Path(first).exists():
                steps.append((name, is_locked(tmp_path)))

        before_each(monkeypatch, owner, name, note)

    watch(disk.DiskTier, "listing")
    watch(os, "write")
    watch(os, "unlink")
    tier = tier_in(tmp_path, 10)
    assert write(tier, *range(100, 130))
    (tmp_path / "kvcodec.ledger").write_bytes(b"")
    assert write(tier, 130)
    an_hour_passes(monkeypatch)
    assert write(tier, 131)
    tier.remove([key_of(131)])
    assert set(steps) == {("listing", False), ("write", False), ("unlink", False)}
    assert numbers_in(tmp_path) == list(range(122, 131)) and not in_transit(tmp_path)


def test_threads_write_side_by_side_and_only_one_of_them_counts(tmp_path, monkeypatch):
    assert write(tier_in(tmp_path), *range(50))
    (tmp_path / "kvcodec.ledger").unlink()
    together, listings = threading.Barrier(4, timeout=10), after_listings(monkeypatch)
    before_each(monkeypatch, os, "write", lambda *_: together.wait())
    monkeypatch.setattr(time, "sleep", None)  # Threads of one process do not poll.
    tier = tier_in(tmp_path, 50)
    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda number: write(tier, number), [50, 51, 52, 52]))
    assert numbers_in(tmp_path) == list(range(3, 53))
    assert len(listings) == 1 and tier.evicted == 3 and figure(tmp_path) == 50


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_budget_holds_while_processes_and_threads_race(tmp_path):
    def race(first):
        tier = tier_in(tmp_path, 40)
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(lambda number: write(tier, number), range(first, first + 300)))

    assert write(tier_in(tmp_path, 40), 1000)
    fork = multiprocessing.get_context("fork")
    writers = [fork.Process(target=race, args=[first]) for first in (0, 200, 400)]
    for writer in writers:
        writer.start()
    while any(writer.is_alive() for writer in writers):
        with (tmp_path / "kvcodec.ledger").open() as ledger:
            fcntl.flock(ledger, fcntl.LOCK_EX)
            assert len(numbers_in(tmp_path)) == figure(tmp_path) <= 40
        time.sleep(0.005)
    assert [writer.exitcode for writer in writers] == [0, 0, 0]
    assert len(numbers_in(tmp_path)) == 40 and not in_transit(tmp_path)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_partial_file_is_removed_once_its_writer_is_dead(tmp_path, monkeypatch):
    fork = multiprocessing.get_context("fork")
    writing = fork.Event()

    def stall():
        before_each(monkeypatch, os, "write", lambda *_: (writing.set(), time.sleep(60)))
        write(tier_in(tmp_path), 0)

    (writer := fork.Process(target=stall, daemon=True)).start()
    assert writing.wait(30)
    (partial,) = in_transit(tmp_path)
    (tmp_path / "kvcodec.outgoing.left").touch()
    assert write(tier_in(tmp_path), 1) and in_transit(tmp_path) == [partial]
    writer.kill()
    writer.join()
    assert write(tier_in(tmp_path), 2) and not in_transit(tmp_path)


def test_a_write_survives_a_sweep_between_making_its_file_and_locking_it(tmp_path, monkeypatch):
    overtakers = [tier_in(tmp_path)]
    before_each(monkeypatch, fcntl, "flock", lambda *_: overtakers and write(overtakers.pop(), 1))
    assert write(tier_in(tmp_path), 0) and numbers_in(tmp_path) == [0, 1]


@pytest.mark.parametrize("grown", [0, 20])
def test_others_write_during_the_hourly_count_and_the_figure_ends_right(
    tmp_path, monkeypatch, grown
):
    other = tier_in(tmp_path)
    assert write(other, *range(5))
    if grown:
        os.truncate(files(tmp_path)[0], 4096 * (1 + grown))
    an_hour_passes(monkeypatch)
    listings = after_listings(monkeypatch, lambda: write(other, 5, 6))
    assert write(tier_in(tmp_path), 7)
    assert figure(tmp_path) == (8 * ENTRY_BYTES + 4096 * grown) / ENTRY_BYTES
    assert len(listings) == (2 if grown else 1)


def test_a_count_that_another_writer_overtook_is_not_believed(tmp_path, monkeypatch):
    other = tier_in(tmp_path)
    assert write(other, *range(5))
    (tmp_path / "kvcodec.ledger").unlink()
    after_listings(monkeypatch, lambda: write(other, 5, 6))
    assert write(tier_in(tmp_path), 7) and figure(tmp_path) == 8


def test_the_budget_holds_beside_a_writer_of_release_0_1_0(tmp_path, monkeypatch):
    assert write(tier_in(tmp_path, 6), *range(3))
    numbers = iter(range(3, 6))

    def write_as_released():
        (tmp_path / "entries" / f"{key_of(next(numbers)).hex()}.kvs").write_bytes(bytes(64))
        used = len(files(tmp_path)) * ENTRY_BYTES
        with (tmp_path / "kvcodec.ledger").open("r+b") as ledger:
            ledger.write(struct.pack("<8sQQ", b"KVSLEDG1", used, 6 * ENTRY_BYTES))

    write_as_released()
    after_listings(monkeypatch, write_as_released, write_as_released)
    assert write(tier_in(tmp_path), 6) and numbers_in(tmp_path) == list(range(1, 7))
