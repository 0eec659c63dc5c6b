"""Another program rewrites an input while it is being read."""

import contextlib
import ctypes
import errno
import fcntl
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support.caches import assert_same, real

import kvcodec
from kvcodec import KVCodecError, tkv1
from kvcodec.cli import main
from kvcodec.files import compress_file, decompress_file, verify_file
from kvcodec.files.kvc_inputs import kvc_header
from kvcodec.runtime import inputs, workspace

CHANGED = "another program wrote to it"


@pytest.fixture(autouse=True)
def _inputs(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    kvcodec.save(small, "in.safetensors")
    compress_file("in.safetensors", "in.kvc", lossless=True)


@pytest.fixture
def leased(monkeypatch):
    """Small files are treated like large ones."""
    monkeypatch.setattr(workspace, "_MAX_IN_MEMORY", 0)
    Path("probe").write_bytes(b"x")
    with Path("probe").open("rb") as file:
        try:
            inputs.Lease(file).close()
        except OSError:
            pytest.skip("the file system has no leases")


@pytest.fixture(params=["in memory", "in a temporary file"])
def copied(request, monkeypatch):
    def no_lease(file):
        raise OSError(errno.EINVAL, "as on a network file system")

    if request.param == "in a temporary file":
        monkeypatch.setattr(workspace, "_MAX_IN_MEMORY", 0)
        monkeypatch.setattr(inputs, "Lease", no_lease)


def truncate(path):
    Path(path).write_bytes(b"")


def change_in_place(path):
    with Path(path).open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(1000))


def rewrite_once_held(monkeypatch, rewrite):
    original = workspace.Workspace.input

    def held_then_rewritten(self, path, *arguments):
        data = original(self, path, *arguments)
        rewrite(path)
        return data

    monkeypatch.setattr(workspace.Workspace, "input", held_then_rewritten)


CALLS = {
    "compress": lambda: compress_file("in.safetensors", "out"),
    "decompress": lambda: decompress_file("in.kvc", "out"),
    "verify": lambda: verify_file("in.kvc"),
    "load": lambda: kvcodec.load("in.safetensors"),
    "load a .kvc": lambda: kvcodec.load("in.kvc"),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("rewrite", [truncate, change_in_place])
def test_a_mapped_input_that_is_rewritten_is_refused(leased, call, rewrite, monkeypatch):
    rewrite_once_held(monkeypatch, rewrite)
    with pytest.raises(KVCodecError, match=rf"^in\.\w+: {CHANGED}"):
        CALLS[call]()
    assert not Path("out").exists()


@pytest.mark.parametrize("rewrite", [truncate, change_in_place])
def test_a_rewrite_in_mid_work_keeps_the_old_output(leased, rewrite):
    def progress(done, total):
        if done < total and Path("in.safetensors").stat().st_size:
            rewrite("in.safetensors")

    Path("out").write_bytes(b"precious")
    with pytest.raises(KVCodecError, match=CHANGED):
        compress_file("in.safetensors", "out", progress=progress, threads=2)
    assert Path("out").read_bytes() == b"precious"


def test_bare_streams_too(leased, monkeypatch, capsys):
    x = real(2, 300, 64).numpy()
    x.tofile("in.f32")
    Path("in.tkv").write_bytes(tkv1.encode(x, kind="v", step=0.1))
    rewrite_once_held(monkeypatch, truncate)
    for command in ("encode in.f32 out --shape 2x300x64 --kind v --rmse 1", "decode in.tkv out"):
        assert main(command.split()) == 1
        assert CHANGED in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_writer_in_another_process_succeeds(leased, monkeypatch):
    script = "import sys; open(sys.argv[1], 'w').write('new')"
    rewrite_once_held(
        monkeypatch, lambda path: subprocess.run([sys.executable, "-c", script, path], check=True)
    )
    with pytest.raises(KVCodecError, match=CHANGED):
        kvcodec.load("in.safetensors")
    assert Path("in.safetensors").read_text() == "new"


def test_so_does_one_that_holds_the_gil_as_torch_save_does(leased):
    libc = ctypes.PyDLL(None)  # its calls keep the GIL
    flags, interval = os.O_WRONLY | os.O_NONBLOCK, sys.getswitchinterval()
    with Path("in.kvc").open("rb") as file, contextlib.closing(inputs.Lease(file)):
        time.sleep(0.05)  # the watcher has started
        sys.setswitchinterval(60)
        try:
            for _ in range(1000):
                if (descriptor := libc.open(b"in.kvc", flags)) >= 0:
                    break
                libc.usleep(10_000)
        finally:
            sys.setswitchinterval(interval)
        assert descriptor >= 0
        os.close(descriptor)


def test_replacing_an_input_by_a_rename_disturbs_nothing(leased, small, monkeypatch):
    other = kvcodec.KVCache(small.values)
    rewrite_once_held(monkeypatch, lambda path: kvcodec.save(other, path))
    assert_same(kvcodec.load("in.safetensors"), small)


def test_the_lease_ends_with_the_call(leased, small):
    assert_same(kvcodec.load("in.safetensors"), small)
    os.close(os.open("in.safetensors", os.O_WRONLY | os.O_NONBLOCK))  # which a lease would refuse


def test_a_file_that_is_open_for_writing_is_copied(leased, small, monkeypatch):
    with Path("in.safetensors").open("r+b") as writer:
        rewrite_once_held(monkeypatch, lambda _: writer.truncate(0))
        assert_same(kvcodec.load("in.safetensors"), small)
        assert fcntl.fcntl(writer, fcntl.F_GETLEASE) == fcntl.F_UNLCK


def test_a_copied_input_is_out_of_a_writers_reach(copied, monkeypatch):
    original = Path("in.safetensors").read_bytes()
    rewrite_once_held(monkeypatch, truncate)
    compress_file("in.safetensors", "a.kvc", lossless=True)
    decompress_file("a.kvc", "out")
    assert Path("out").read_bytes() == original


@pytest.mark.parametrize("how", ["truncated", "through a mapping"])
def test_a_change_during_the_copy_is_refused(copied, how, monkeypatch):
    mapping = np.memmap("in.safetensors", np.uint8, "r+")
    mapping[5000] ^= 1  # later writes to this page leave the time stamp alone
    pread, calls = os.pread, []

    def read_then_change(*arguments):
        chunk = pread(*arguments)
        calls.append(arguments)
        if len(calls) == 1 and how == "truncated":
            os.truncate("in.safetensors", 10_000)
        elif len(calls) == 1:
            mapping[5000] ^= 1
        return chunk

    monkeypatch.setattr(os, "pread", read_then_change)
    with pytest.raises(KVCodecError, match=CHANGED):
        kvcodec.load("in.safetensors")


def test_a_profile_is_read_in_the_same_way(leased, monkeypatch):
    safetensors.torch.save_file({"mean": torch.ones(9999)}, "profile", {"kvcodec.profile": "{}"})
    rewrite_once_held(monkeypatch, truncate)
    with pytest.raises(KVCodecError, match=CHANGED):
        kvcodec.Profile.load("profile")


def test_info_reads_only_the_header():
    with workspace.Workspace() as space:
        data, whole = kvc_header(space, "in.kvc"), Path("in.kvc").read_bytes()
        truncate("in.kvc")
        assert kvcodec.info(data) == kvcodec.info(whole)
        assert not data[4096:].any()
