"""A profile's file: giving its path as `profile=`, and what `info` and `verify` say of it."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from support.caches import ROOT, assert_same
from support.profiles import random_profile
from support.stores import flip, opened

import kvcodec
from kvcodec import CodingOptions, KVCache, KVCodecError, Profile, attention, files
from kvcodec.profile import info

GOLDEN = ROOT / "tests/data/golden/profile_v1"
PROFILE, KVC = GOLDEN / "profile.safetensors", GOLDEN / "cache.kvc"
HASH = kvcodec.info(KVC.read_bytes()).profile


@pytest.fixture
def cache():
    return KVCache(*torch.randn(2, 2, 1, 32, 64).unbind())


@pytest.mark.parametrize("spell", [str, lambda path: path])
def test_a_path_does_what_the_profile_does(cache, tmp_path, spell):
    (profile := random_profile(cache)).save(tmp_path / "profile")
    given = {"profile": spell(tmp_path / "profile")}
    data = kvcodec.compress(cache, profile=profile)
    expected = kvcodec.decompress(data, profile=profile)
    assert (
        kvcodec.compress(cache, **given) == kvcodec.compress(cache, CodingOptions(**given)) == data
    )
    assert_same(kvcodec.decompress(data, **given), expected)
    into, planned = (KVCache(*torch.zeros(2, 2, 1, 32, 64).unbind()) for _ in range(2))
    kvcodec.decompress_into(data, into.keys, into.values, **given)
    kvcodec.plan(data, device="cpu", **given).run(planned.keys, planned.values)
    assert_same(into, expected)
    assert_same(planned, expected)
    assert len(attention.restore(data, **given)) == 2

    kvcodec.save(cache, tmp_path / "a.safetensors")
    files.compress_file(tmp_path / "a.safetensors", tmp_path / "a.kvc", **given)
    files.decompress_file(tmp_path / "a.kvc", tmp_path / "b.safetensors", **given)
    assert_same(kvcodec.load(tmp_path / "b.safetensors"), expected)
    assert_same(kvcodec.load(tmp_path / "a.kvc", **given), expected)
    with opened("memory://", **given) as store:
        store.put(range(32), cache)
        assert_same(store.get(range(32)), expected)


def test_a_path_is_loaded_again_only_if_its_file_changed_or_others_came_between(
    cache, tmp_path, caplog
):
    def loaded(name):
        return CodingOptions(profile=tmp_path / name).profile

    for name in "abc":
        random_profile(cache).save(tmp_path / name)
    first = loaded("a")
    assert loaded("a") is first
    random_profile(cache, max_rank=8).save(tmp_path / "a")
    assert loaded("a").hash != first.hash and not caplog.text
    for name in "bca" * 3:
        loaded(name)
    assert caplog.text.count("was loaded again") == 3
    (tmp_path / "a").unlink()
    with pytest.raises(KVCodecError, match="cannot read .*/a: No such file.*get-profile"):
        loaded("a")


def test_a_file_that_is_overwritten_in_place_is_loaded_again(cache, tmp_path):
    random_profile(cache).save(path := tmp_path / "profile")
    CodingOptions(profile=path)
    before = path.stat().st_ctime_ns
    flip(path)
    while path.stat().st_ctime_ns == before:  # The file system's clock may be coarse.
        path.touch()
    with pytest.raises(KVCodecError, match="damaged"):
        CodingOptions(profile=path)


def test_info_describes_a_profile(run_cli):
    described = info(PROFILE)
    assert described == Profile.load(PROFILE).info()
    assert (described.version, described.hash, described.sampled_matrices) == (1, HASH, 0)
    assert json.loads(run_cli("info", PROFILE, "--json")) == described.to_dict()
    printed = run_cli("info", PROFILE, KVC)
    assert printed.count(HASH) == 2 and "weights   not recorded" in printed


def test_info_shows_a_models_name_as_text(cache, tmp_path, run_cli):
    random_profile(cache).save(path := tmp_path / "profile")
    path.write_bytes(path.read_bytes().replace(b"random", "\x9b2J..".encode()))
    assert "model     \\x9b2J" in run_cli("info", path)


def test_verify_names_the_profile_that_restoring_needs(cache, run_cli):
    assert run_cli("verify", KVC) == f"{KVC}: ok; restoring it needs profile {HASH}\n"
    assert kvcodec.verify(KVC.read_bytes()) == files.verify_file(KVC) == HASH
    assert kvcodec.verify(kvcodec.compress(cache)) is None


def test_a_bad_profile_is_refused(tmp_path, run_cli):
    assert f"ok; it is profile {HASH}" in run_cli("verify", PROFILE)
    assert "nor a profile" in run_cli("info", GOLDEN / "decoded.safetensors", status=1)
    flip(path := shutil.copy(PROFILE, tmp_path / "profile"))
    assert "do not have its hash" in run_cli("verify", path, status=1)
    for size in (1000, 1 << 39):
        os.truncate(path, size)
        assert "damaged" in run_cli("info", path, status=1)


def test_looking_at_a_profile_needs_no_torch():
    job = """if True:
        import sys, kvcodec.cli
        assert kvcodec.cli.main(["info", "-", *sys.argv[1:]]) == 0
        assert kvcodec.cli.main(["verify", *sys.argv[1:]]) == 0
        assert "torch" not in sys.modules"""
    command = [sys.executable, "-c", job, PROFILE, KVC]
    subprocess.run(command, input=PROFILE.read_bytes(), check=True)
