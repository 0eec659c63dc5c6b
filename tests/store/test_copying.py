"""`kvcodec store copy`, between all kinds of tier."""

import itertools
import json
import shutil

import pytest
from support.caches import ROOT, assert_same
from support.shared_tiers import KINDS
from support.stores import IDS, files, flip, head, opened

import kvcodec
from kvcodec.cli import store_contents
from kvcodec.store import copying, stored_profile
from kvcodec.store.tiers.disk import DiskTier

GOLDEN = ROOT / "tests/data/golden"


@pytest.fixture
def source(tmp_path, small):
    with opened(tmp_path / "source", lossless=True) as store:
        store.put(IDS, small)
    return tmp_path / "source"


@pytest.fixture(scope="module")
def profiled():
    profile = kvcodec.Profile.load(GOLDEN / "profile_v1/profile.safetensors")
    return profile, head(kvcodec.load(GOLDEN / "profile_v1/cache.kvc", profile=profile), 16)


def counts(printed):
    (line,) = [line for line in printed.splitlines() if line.startswith("{")]
    sizes = {name: each for name, each in json.loads(line).items() if name != "profiles"}
    return {n: s["entries"] for n, s in sizes.items() if isinstance(s, dict) and s["entries"]}


def on_the_nth_write(monkeypatch, number, act):
    write, calls = DiskTier.write, itertools.count(1)

    def acting(self, key, *arguments):
        written = write(self, key, *arguments)
        if next(calls) == number:
            act(key)
        return written

    monkeypatch.setattr(DiskTier, "write", acting)


@pytest.mark.parametrize(("first", "second"), list(itertools.product(KINDS, KINDS)))
def test_a_store_is_shipped_whole(
    new_place, first, second, small, profiled, run_store, monkeypatch
):
    monkeypatch.setattr(copying, "HEADER_BATCH", 5)
    source, target, (profile, cache) = new_place(first), new_place(second), profiled
    with opened(source.url, lossless=True) as store:
        store.put(IDS, small, salt="tenant")
    with opened(source.url, profile=profile, chunk_tokens=8) as store:
        store.put(IDS[:16], cache)
    old = files(GOLDEN / "store_v1")[0]
    source.write(bytes.fromhex(old.stem), old.read_bytes())
    assert counts(run_store("copy", source.url, target.url, "--json")) == {"copied": 11}
    assert target.contents() == source.contents()
    assert stored_profile(target.url).hash == profile.hash
    with opened(target.url, lossless=True) as store:
        assert_same(store.get(IDS, salt="tenant"), small)
    key, data = next(iter(target.contents().items()))
    target.write(key, data[:-1])
    printed = run_store("copy", source.url, target.url, "--json")
    assert counts(printed) == {"copied": 1, "present": 10}
    assert json.loads(printed)["profiles"] == {profile.hash: "present"}
    assert target.contents() == source.contents()


def test_a_dry_run_makes_nothing(source, tmp_path, run_store):
    assert "would copy 8 entries" in run_store("copy", source, tmp_path / "new", "--dry-run")
    assert not (tmp_path / "new").exists()


def test_an_interrupted_copy_resumes(source, tmp_path, run_store, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    on_the_nth_write(monkeypatch, 3, interrupt)
    run_store("copy", source, tmp_path / "new", status=130)
    printed = run_store("copy", source, tmp_path / "new", "--json")
    assert counts(printed) == {"present": 3, "copied": 5}
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


def test_the_end_of_a_copied_prefix_is_evicted_first(source, tmp_path, run_store):
    run_store("copy", source, tmp_path / "new")
    assert [path.name for path in files(tmp_path / "new")] == [path.name for path in files(source)]


def test_damage_in_the_source_is_named_and_not_spread(source, tmp_path, run_store):
    flip(bad := files(source)[5])
    printed = run_store("copy", source, tmp_path / "new", "--json", status=1)
    assert counts(printed) == {"copied": 7, "failed": 1} and bad.stem in printed
    assert "ok, 7 entries" in run_store("verify", tmp_path / "new")


def test_damage_on_the_way_is_found(source, tmp_path, run_store, monkeypatch):
    target = tmp_path / "new"
    on_the_nth_write(monkeypatch, 2, lambda key: flip(target / f"entries/{key.hex()}.kvs"))
    assert "is unsound" in run_store("copy", source, target, status=1)
    assert counts(run_store("copy", source, target, "--json", "--no-read-back")) == {"present": 8}
    assert counts(run_store("copy", source, target, "--json")) == {"present": 7, "copied": 1}


def test_what_the_target_evicts_meanwhile_is_a_failure(source, tmp_path, run_store, monkeypatch):
    target = tmp_path / "new"
    on_the_nth_write(monkeypatch, 2, lambda key: (target / f"entries/{key.hex()}.kvs").unlink())
    assert "has evicted 1 entry" in run_store("copy", source, target, status=1)


def test_what_the_source_evicts_meanwhile_is_none(source, tmp_path, run_store, monkeypatch):
    monkeypatch.setattr(copying, "_BATCH_ENTRIES", 1)
    on_the_nth_write(monkeypatch, 1, lambda _: [path.unlink() for path in files(source)])
    assert counts(run_store("copy", source, tmp_path / "new", "--json")) == {"copied": 1, "gone": 7}


def test_a_copy_pushes_older_entries_out_of_a_full_target(source, tmp_path, small, run_store):
    target = f"{(tmp_path / 'new').as_uri()}?max_bytes={small.nbytes}"
    with opened(target, "other", lossless=True) as store:
        store.put(IDS, small)
    assert counts(run_store("copy", source, target, "--json")) == {"copied": 8}
    assert 0 < opened(target, "other", lossless=True).lookup(IDS) < 256


def test_only_what_is_chosen_goes_with_its_profile(source, tmp_path, profiled, run_store):
    profile, cache = profiled
    with opened(source, "second", profile=profile, chunk_tokens=8) as store:
        store.put(IDS[:16], cache)
    for name, count, profiles in (("model", 8, {}), ("second", 2, {profile.hash: "copied"})):
        printed = run_store("copy", source, tmp_path / name, "--model", name, "--json")
        assert counts(printed) == {"copied": count} and json.loads(printed)["profiles"] == profiles
    flip(source / f"profiles/{profile.hash}.profile")
    assert "a profile could not" in run_store("copy", source, tmp_path / "third", status=1)


def test_a_profile_that_the_target_evicts_is_copied_again(
    tmp_path, profiled, run_store, monkeypatch
):
    (profile, cache), source, target = profiled, tmp_path / "source", tmp_path / "new"
    with opened(source, profile=profile, chunk_tokens=8) as store:
        store.put(IDS[:16], cache)
    on_the_nth_write(monkeypatch, 1, lambda _: shutil.rmtree(target / "profiles"))
    run_store("copy", source, target)
    assert stored_profile(target).hash == profile.hash
    shutil.rmtree(source / "profiles")
    assert f"no copy of profile {profile.hash}" in run_store("copy", source, tmp_path / "third")


@pytest.mark.parametrize("slip", ["", "s3:/b/kv", ":SECRET@host:1", "new?max_bytes=2TB"])
def test_a_mistyped_url_makes_no_directory(source, tmp_path, run_store, monkeypatch, slip):
    monkeypatch.chdir(tmp_path)
    assert "SECRET" not in run_store("copy", source, slip, status=1)
    assert list(tmp_path.iterdir()) == [source]


def test_a_server_that_dies_is_named(source, new_place, run_store, monkeypatch):
    target, read = new_place("server"), DiskTier.read

    def killing(*arguments):
        target.server.kill()
        return read(*arguments)

    monkeypatch.setattr(DiskTier, "read", killing)
    assert f"cannot use {target.url}" in run_store("copy", source, target.url, status=1)


def test_progress_reaches_a_log(source, tmp_path, run_store, monkeypatch):
    monkeypatch.setattr(store_contents, "_LOG_SECONDS", 0)
    lines = run_store("copy", source, tmp_path / "new").splitlines()
    assert len({line for line in lines if line.startswith("copying: ")}) == 8


def test_refusals(source, tmp_path, run_store):
    small_target = f"{(tmp_path / 'new').as_uri()}?max_bytes=100kB"
    assert "has a budget of 100,000" in run_store("copy", source, small_target, status=1)
    assert "the same store" in run_store("copy", source, source.as_uri(), status=1)
    assert "lives in the process" in run_store("copy", source, "memory://", status=1)
    assert "not a store's" in run_store("copy", tmp_path / "typo", tmp_path / "new", status=1)
    assert "takes no writes" in run_store("copy", source, files(source)[0], status=1)
    assert not (tmp_path / "new").exists()
