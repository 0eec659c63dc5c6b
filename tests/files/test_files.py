import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from support.caches import arrays, assert_same, real, same_bits

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, load, save
from kvcodec.files import compress_file, decompress_file
from kvcodec.runtime import atomic


@pytest.fixture
def varied():
    shared = real(2, 9, 8).bfloat16()
    return KVCache(
        [shared, real(1, 2, 5, 4).half(), real(2, 9, 8).to(torch.float8_e4m3fn), real(1, 0, 2)],
        [shared, None, real(2, 9, 6), real(1, 0, 2)],
        rope=[Rope(1e4), None, Rope(frequencies=[0.5, 0.25]), Rope(1e4)],
        start=[3, 7, 3, 3],
        key_scale=[None, None, 0.5, None],
        metadata={"model": "m", "kvcodec": "mine", "rope_theta": "x", "n": [1], "odd": "\ud800"},
    )


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_plain_files_keep_everything_and_are_known_by_content(varied, suffix, tmp_path):
    save(varied, tmp_path / f"cache{suffix}")
    assert_same(load((tmp_path / f"cache{suffix}").rename(tmp_path / "cache.bin")), varied)


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_a_compressed_file_of_ours_keeps_everything_too(varied, suffix, tmp_path):
    save(varied, path := tmp_path / f"cache{suffix}")
    compress_file(path, tmp_path / "a.kvc", lossless=True)
    decompress_file(tmp_path / "a.kvc", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == path.read_bytes()
    assert_same(load(tmp_path / "a.kvc"), varied)
    for other in ("b.safetensors", "b.npz"):
        decompress_file(tmp_path / "a.kvc", tmp_path / other)
        assert_same(load(tmp_path / other), varied)


def test_the_safetensors_library_reads_what_is_saved(varied, tmp_path):
    save(varied, tmp_path / "a.safetensors")
    tensors = safetensors.torch.load_file(tmp_path / "a.safetensors")
    for array in varied.layout().arrays:
        assert same_bits(tensors.pop(f"layers.{array.layer}.{array.kind}"), varied.array(array))
    assert not tensors


def test_a_loaded_cache_is_the_callers_own(small, tmp_path):
    save(small, path := tmp_path / "a.safetensors")
    cache = load(path)
    cache.keys[0].zero_()
    assert_same(load(path), small)
    path.write_bytes(b"")
    assert torch.equal(cache.values[2], small.values[2])


def test_npy_is_one_stacked_array(small, varied, tmp_path):
    save(small, tmp_path / "a.npy")
    assert np.load(tmp_path / "a.npy").shape == (3, 2, 3, 256, 64)
    assert all(map(torch.equal, arrays(load(tmp_path / "a.npy")), arrays(small)))
    with pytest.raises(KVCodecError, match="layers must be alike"):
        save(varied, tmp_path / "b.npy")
    assert not (tmp_path / "b.npy").exists()


def test_kvc_files_hold_what_compress_gives(small, codec, tmp_path):
    save(small, tmp_path / "a.kvc", codec=codec, error=0.2)
    data = kvcodec.compress(small, codec=codec, error=0.2)
    assert (tmp_path / "a.kvc").read_bytes() == data
    assert_same(load(tmp_path / "a.kvc", tokens=(3, 9)), kvcodec.decompress(data, tokens=(3, 9)))
    with pytest.raises(KVCodecError, match="kvc files only"):
        save(small, tmp_path / "a.npz", error=0.2)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.kvc"])
def test_a_file_that_could_not_be_loaded_is_not_saved(name, tmp_path):
    with pytest.raises(KVCodecError, match="16 MiB"):
        save(KVCache([real(1, 2, 4)], metadata={"text": "x" * (16 << 20)}), tmp_path / name)
    assert not any(tmp_path.iterdir())


def test_a_missing_profile_is_refused(small, tmp_path):
    save(small, path := tmp_path / "a.safetensors")
    with pytest.raises(KVCodecError, match="cannot read profile.safetensors"):
        compress_file(path, tmp_path / "a.kvc", profile="profile.safetensors")


def test_files_of_other_writers(tmp_path):
    tensors = {
        f"layers.{i}.{k}": real(1, 3, 4, skip=i) for i in range(11) for k in ("keys", "values")
    }
    safetensors.torch.save_file(tensors, tmp_path / "a", {"rope_theta": "5e5"})
    np.savez_compressed(tmp_path / "b.npz", **{name: x.numpy() for name, x in tensors.items()})
    assert load(tmp_path / "a").rope == Rope(5e5)
    for name in ("a", "b.npz"):
        assert all(map(torch.equal, arrays(load(tmp_path / name)), tensors.values()))


X = np.ones((1, 2, 4), np.float32)

WRITER = """
import os, resource, signal, sys
import kvcodec
path, fate = sys.argv[1:]
if fate == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
import numpy as np
cache = kvcodec.KVCache([np.random.default_rng(0).random((4, 256, 64), np.float32)] * 3)
die = lambda done, total: os.kill(os.getpid(), signal.SIGKILL)
kvcodec.save(cache, path, progress=die if fate == "killed" else None)
"""


@pytest.mark.parametrize("fate", ["killed", "full"])
def test_a_save_that_dies_leaves_the_old_file_and_no_lasting_litter(fate, tmp_path):
    path = tmp_path / "a.kvc"
    path.write_bytes(b"old")
    run = subprocess.run([sys.executable, "-c", WRITER, path, fate], capture_output=True)
    if fate == "killed":
        assert run.returncode == -signal.SIGKILL
    else:
        assert b"KVCodecError: cannot write" in run.stderr
    assert path.read_bytes() == b"old"
    save(KVCache([X]), path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_sweep_takes_only_the_files_of_dead_writers(tmp_path):
    (tmp_path / ".kvcodec-dead.partial").touch()
    with atomic.atomic_file(tmp_path / "slow") as file:
        save(KVCache([X]), tmp_path / "fast.kvc")
        file.write(b"whole")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fast.kvc", "slow"]
    assert (tmp_path / "slow").read_bytes() == b"whole"


def test_of_two_writers_that_finish_together_only_one_succeeds(tmp_path, monkeypatch):
    target, rename = tmp_path / "a.kvc", os.replace

    def rename_after_a_rival(*paths):
        monkeypatch.setattr(os, "replace", rename)
        assert not target.exists()
        with pytest.raises(KVCodecError, match="exists"):
            save(KVCache([X]), target, overwrite=False)
        rename(*paths)

    monkeypatch.setattr(os, "replace", rename_after_a_rival)
    with atomic.atomic_file(target, overwrite=False) as file:
        file.write(b"first")
    assert os.replace is rename and target.read_bytes() == b"first"
    assert list(tmp_path.iterdir()) == [target]


def test_replacing_keeps_permissions_and_links_and_respects_a_faster_writer(tmp_path):
    target, link, late = tmp_path / "a.kvc", tmp_path / "link.kvc", tmp_path / "late"
    target.touch(0o600)
    link.symlink_to(target)
    save(KVCache([X]), link)
    assert (link.is_symlink(), target.stat().st_mode & 0o777, load(target).tokens) == (
        True,
        0o600,
        2,
    )
    with pytest.raises(KVCodecError, match="exists"), atomic.atomic_file(late, overwrite=False):
        late.write_bytes(b"first")
    assert late.read_bytes() == b"first"
    os.mkfifo(tmp_path / "pipe.kvc")
    with pytest.raises(KVCodecError, match="not a regular file"):
        save(KVCache([X]), tmp_path / "pipe.kvc")


def test_a_large_folder_is_swept_only_now_and_then(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_SWEPT_FOLDER_BYTES", 0)
    (dead := tmp_path / ".kvcodec-dead.partial").touch()
    for draw, is_swept in ((1, False), (0, True)):
        monkeypatch.setattr(atomic.secrets, "randbelow", lambda _, draw=draw: draw)
        with atomic.atomic_file(tmp_path / "out"):
            assert dead.exists() != is_swept
