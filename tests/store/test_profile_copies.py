"""A store keeps its profile beside its entries, and gives it back."""

import json
import os
import shutil
import threading

import pytest
import torch
from support import servers
from support.caches import assert_same
from support.profiles import random_profile
from support.servers import Server
from support.stores import files, flip, opened

from kvcodec import KVCache, KVCodecError, Profile
from kvcodec.store import profile_keeper, stored_profile
from kvcodec.store.tiers.disk_profiles import DiskProfiles

IDS = range(64)
CACHE = KVCache(*torch.randn(2, 3, 3, 64, 64, generator=torch.Generator().manual_seed(0)).unbind())
needs_a_server = pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)


@pytest.fixture(scope="module")
def profile():
    """It has 1.2 MB, and so two parts on a server."""
    return random_profile(CACHE, max_rank=64)


def fill(url, profile, **options):
    with opened(url, profile=profile, **options) as store:
        store.put(IDS, CACHE)
        return store.get(IDS)


def copy_in(folder, profile):
    return folder / f"profiles/{profile.hash}.profile"


def require_recovery(url, profile, run_store, out):
    restored = fill(url, profile)
    with opened(url, profile=stored_profile(url)) as store:
        assert_same(store.get(IDS), restored)
    assert profile.hash in run_store("get-profile", url, "-o", out)
    assert Profile.load(out).hash == profile.hash and out.stat().st_mode & 0o777 == 0o600
    assert "exists" in run_store("get-profile", url, "-o", out, status=1)
    held = json.loads(run_store("stats", url, "--json"))
    assert held["entries"] == 2 and held["profiles"] == [profile.info().to_dict() | {"fault": None}]
    assert f"2 entries needs profile {profile.hash}; the store has a sound" in run_store(
        "verify", url
    )


def test_a_directory_gives_the_profile_back(tmp_path, profile, run_store):
    require_recovery(tmp_path / "kv", profile, run_store, tmp_path / "profile")
    assert copy_in(tmp_path / "kv", profile).read_bytes() == (tmp_path / "profile").read_bytes()


def test_entries_from_before_copies_hit_and_get_one(tmp_path, profile, run_store):
    fill(tmp_path, profile)
    shutil.rmtree(tmp_path / "profiles")
    assert "no sound copy, so keep its file" in run_store("verify", tmp_path)
    with opened(tmp_path, profile=profile) as store:
        assert store.lookup(IDS) == 64
    with pytest.raises(KVCodecError, match="no sound copy of a profile"):
        stored_profile(tmp_path)
    with opened(tmp_path, profile=profile) as store:
        assert store.get(IDS).tokens == 64
    assert stored_profile(tmp_path).hash == profile.hash


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: os.truncate(path, 100_000),
        lambda path: os.truncate(path, 1 << 35),
        lambda path: (path.unlink(), os.mkfifo(path)),
        lambda path: random_profile(CACHE).save(path),
    ],
    ids=["a flipped bit", "cut short", "huge", "a pipe", "another profile"],
)
def test_a_damaged_copy_is_refused_and_repaired(tmp_path, profile, run_store, damage):
    near, far = tmp_path / "near", tmp_path / "far"
    fill([near, far], profile)
    damage(copy_in(near, profile))
    assert "no sound copy" in run_store("get-profile", near, "-o", tmp_path / "out", status=1)
    assert not (tmp_path / "out").exists()
    assert "1 of 1 profile failed" in run_store("verify", near, status=1)
    assert "would remove profile" in run_store("prune", near, "--damaged", "--dry-run")
    recovered = stored_profile(["memory://", tmp_path / "absent", near, far])
    fill(near, recovered)
    assert stored_profile(near).hash == profile.hash


def test_a_copy_goes_only_when_asked_and_no_entry_needs_it(tmp_path, profile, run_store):
    other = random_profile(CACHE)
    fill(tmp_path, other)
    budget = sum(path.stat().st_size + 4300 for path in files(tmp_path))
    fill(tmp_path, profile, max_bytes=budget * 5 // 4)  # It evicts the other's entries.
    assert len(list((tmp_path / "profiles").iterdir())) == 2
    with pytest.raises(KVCodecError, match="has 2 profiles"):
        stored_profile(tmp_path)
    with pytest.raises(KVCodecError, match="32 hex digits"):
        stored_profile(tmp_path, "../entries")
    assert stored_profile(tmp_path, other.hash).hash == other.hash

    later = tmp_path / f"entries/{'0' * 64}.kvs"
    later.write_bytes(b"\x89KVS\3\0\0\0")
    assert "removed profile" not in run_store("prune", tmp_path, "--unused-profiles")
    later.unlink()
    printed = run_store("prune", tmp_path, "--unused-profiles")
    assert f"removed profile {other.hash}" in printed and f"kept profile {profile.hash}" in printed
    run_store("prune", tmp_path, "--max-bytes", "0", "--damaged")
    assert stored_profile(tmp_path).hash == profile.hash
    run_store("prune", tmp_path, "--unused-profiles")
    assert not list((tmp_path / "profiles").iterdir())


def test_a_dry_run_removes_no_copy(tmp_path, profile, run_store):
    fill(tmp_path, profile)
    flip(copy_in(tmp_path, profile))
    assert "would remove profile" in run_store("prune", tmp_path, "--damaged", "--dry-run")
    assert copy_in(tmp_path, profile).exists()
    assert "removed profile" in run_store("prune", tmp_path, "--damaged")
    assert not copy_in(tmp_path, profile).exists()


def test_a_group_that_shares_a_directory_shares_its_copies(tmp_path, profile):
    tmp_path.chmod(0o770)
    umask = os.umask(0o077)
    try:
        fill(tmp_path, profile)
    finally:
        os.umask(umask)
    copy = copy_in(tmp_path, profile)
    assert [path.stat().st_mode & 0o777 for path in (copy.parent, copy)] == [0o770, 0o660]


@pytest.mark.parametrize("seconds", [0, 3600])
def test_a_failed_copy_is_tried_again_later_or_at_the_end(tmp_path, profile, seconds, monkeypatch):
    monkeypatch.setattr(profile_keeper, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(profile_keeper, "_RETRY_SECONDS", seconds)
    (obstacle := tmp_path / "profiles").touch()
    with opened(tmp_path, profile=profile) as store:
        store.put(IDS, CACHE)
        store.flush()
        assert store.stats().errors == 1
        obstacle.unlink()
        store.get(IDS)
        store.flush()
        assert copy_in(tmp_path, profile).exists() == (seconds == 0)
    assert copy_in(tmp_path, profile).exists()


def test_a_slow_copy_holds_up_no_entry_and_a_failed_one_leaves_nothing(
    tmp_path, profile, monkeypatch, caplog
):
    entries_are_written, write = threading.Event(), DiskProfiles.write

    def write_to_a_filling_disk(copies, digest, size, parts):
        def failing():
            yield next(parts)
            assert entries_are_written.wait(10)
            raise OSError("no space left")

        write(copies, digest, size, failing())

    monkeypatch.setattr(DiskProfiles, "write", write_to_a_filling_disk)
    with opened(tmp_path, profile=profile) as store:
        assert store.put(IDS, CACHE) == 64
        servers.wait_until(lambda: len(files(tmp_path)) == 2, 10)
        assert not copy_in(tmp_path, profile).exists()
        entries_are_written.set()
    assert store.stats().errors == 2 and "keep its file: no space left" in caplog.text
    assert not [*tmp_path.glob("kvcodec.incoming*"), *tmp_path.glob("profiles/*")]


def test_a_store_in_use_replaces_a_copy_that_has_gone(tmp_path, profile, monkeypatch):
    for seconds in (0, 3600):  # at its next use, or else as it closes
        monkeypatch.setattr(profile_keeper, "_CHECK_SECONDS", seconds)
        with opened(tmp_path, profile=profile) as store:
            store.put(IDS, CACHE)
            store.flush()
            copy_in(tmp_path, profile).unlink()
            store.get(IDS)
            store.flush()
            assert copy_in(tmp_path, profile).exists() == (seconds == 0)
        assert copy_in(tmp_path, profile).exists()


@needs_a_server
def test_a_server_keeps_a_profile_that_exceeds_its_largest_value(tmp_path, profile, run_store):
    assert profile.nbytes > 1 << 20
    with Server(tmp_path / "server", proto_max_bulk_len=1 << 20) as server:
        client, name = server.client, f"kvcodec:profile:{profile.hash}"
        require_recovery(f"{server.url}?ttl=1h", profile, run_store, tmp_path / "profile")
        assert [client.ttl(name + part) for part in ("", ":0", ":1")] == [-1] * 3
        for damage in (
            lambda: client.delete(f"{name}:1"),
            lambda: client.setrange(f"{name}:1", 100, b"wrong"),
            lambda: client.set(name, 10**15),
        ):
            damage()
            with pytest.raises(KVCodecError, match="no sound copy"):
                stored_profile(server.url)
            fill(server.url, profile)
            assert stored_profile(server.url).hash == profile.hash
        run_store("prune", server.url, "--max-bytes", "0", "--unused-profiles")
        assert not client.keys()


@needs_a_server
def test_a_small_server_keeps_its_room_for_the_entries(tmp_path, profile, caplog):
    with Server(tmp_path / "server", maxmemory=2 * profile.nbytes) as server:
        assert fill(server.url, profile).tokens == 64
        assert len(server.client.keys()) == 2 and "half of the server's maxmemory" in caplog.text


@needs_a_server
def test_a_copy_that_fails_halfway_leaves_no_part_on_a_server(tmp_path, profile, monkeypatch):
    def failing(_):
        yield b"the first part"
        raise OSError("no space left")

    monkeypatch.setattr(profile_keeper, "_parts", failing)
    with Server(tmp_path / "server") as server:
        assert fill(server.url, profile).tokens == 64
        assert not server.client.keys("kvcodec:profile:*")
