"""An output is as private as its input, and as the file that it replaces."""

import contextlib
import os
import stat
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support.caches import ROOT, real

import kvcodec
from kvcodec import tkv1
from kvcodec.cli import main
from kvcodec.files import compress_file
from kvcodec.runtime import atomic
from kvcodec.runtime.access import Access

X = real(2, 8, 16).numpy()
OTHER_ID = 54321
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous = os.umask(0o022)
    np.save("in.npy", X)
    np.savez_compressed("in.npz", keys=X, values=X)
    X.tofile("in.f32")
    Path("in.tkv").write_bytes(tkv1.encode(X, kind="v", step=0.1))
    compress_file("in.npy", "npy.kvc")
    compress_file("in.npz", "npz.kvc")
    yield
    os.umask(previous)


def mode_of(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    "command",
    [
        "compress in.npy out",
        "compress in.npz out",
        "decompress npy.kvc out",
        "decompress npz.kvc out",
        "decompress npy.kvc out --format safetensors",
        "encode in.f32 out --shape 2x8x16 --kind v --rmse 0.1",
        "decode in.tkv out",
    ],
)
def test_every_command_keeps_a_private_input_private(command):
    Path(command.split()[1]).chmod(0o600)
    assert main(command.split()) == 0
    assert mode_of("out") == 0o600


def test_a_profile_is_as_private_as_each_of_its_texts(monkeypatch):
    profile = kvcodec.Profile.load(ROOT / "tests/data/golden/profile_v1/profile.safetensors")
    learnt = []
    monkeypatch.setattr(
        "kvcodec.evaluation.model.Model.load", lambda *_: SimpleNamespace(model=0, tokenizer=0)
    )
    monkeypatch.setattr(
        "kvcodec.calibration.calibrating.calibrate",
        lambda *given, **_: learnt.append(given) or profile,
    )
    Path("a.txt").write_text("public")
    Path("b.txt").write_text("private")
    Path("b.txt").chmod(0o600)
    assert main(["calibrate", "--model", "m", "out", "--text", "a.txt", "b.txt"]) == 0
    assert learnt == [(0, 0, ["public", "private"])]
    assert (mode_of("out"), kvcodec.Profile.load("out").hash) == (0o600, profile.hash)


@pytest.mark.parametrize(
    ("source", "replaced", "expected"),
    [
        (0o644, None, 0o644),
        (0o777, None, 0o644),  # the umask applies
        (0o400, None, 0o600),
        (0o640, None, 0o640),
        (0o600, 0o666, 0o600),
        (0o644, 0o600, 0o600),
        (0o664, 0o660, 0o660),
    ],
)
def test_the_mode_allows_what_both_the_input_and_the_old_file_allow(source, replaced, expected):
    Path("in.npy").chmod(source)
    if replaced:
        Path("out").touch()
        Path("out").chmod(replaced)
    compress_file("in.npy", "out")
    assert mode_of("out") == expected


def test_a_redirected_file_counts_as_the_input(monkeypatch):
    Path("in.npy").chmod(0o600)
    with Path("in.npy").open() as redirected:
        monkeypatch.setattr(sys, "stdin", redirected)
        compress_file("-", "out")
    assert mode_of("out") == 0o600


def test_a_partial_file_is_private_from_its_first_moment(monkeypatch):
    seen = []
    monkeypatch.setattr(atomic, "grant", lambda file, *_: seen.append(Access.of(file).mode))
    Path("in.npy").chmod(0o600)
    compress_file("in.npy", "out")
    kvcodec.save(kvcodec.KVCache([X]), Path("out").rename("out.kvc"))
    assert seen == [0o600, 0o600]


@needs_root
def test_the_writers_own_group_never_gets_to_open_the_output(monkeypatch):
    os.chown("in.npy", -1, OTHER_ID)
    Path("in.npy").chmod(0o640)
    fchown = os.fchown
    with contextlib.ExitStack() as stack:
        exposed = []

        def open_as_that_group_could(descriptor, *ids):
            status = os.fstat(descriptor)
            if status.st_gid != OTHER_ID and status.st_mode & stat.S_IRGRP:
                exposed.append(stack.enter_context(Path(f"/proc/self/fd/{descriptor}").open("rb")))
            fchown(descriptor, *ids)

        monkeypatch.setattr(os, "fchown", open_as_that_group_could)
        compress_file("in.npy", "out")
        assert not any(file.read() for file in exposed)
    assert Access.of("out") == Access.of("in.npy")


@needs_root
def test_a_group_that_could_read_the_input_is_the_outputs(monkeypatch):
    os.chown("in.npy", -1, OTHER_ID)
    Path("in.npy").chmod(0o640)
    compress_file("in.npy", "member")
    assert Access.of("member") == Access.of("in.npy")

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "fchown", refuse)
    compress_file("in.npy", "stranger")
    assert mode_of("stranger") == 0o600


@needs_root
def test_a_replaced_file_keeps_its_owner_and_group():
    os.chown("npy.kvc", OTHER_ID, OTHER_ID)
    Path("npy.kvc").chmod(0o640)
    kvcodec.save(kvcodec.KVCache([X]), "npy.kvc")
    assert Access.of("npy.kvc") == (0o640, OTHER_ID, OTHER_ID, b"")


def share_with_one_user(path):
    """As `setfacl -m u:54321:r` on a private file, whose mode then reads 640."""
    entries = [(0x01, 6, -1), (0x02, 4, OTHER_ID), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except OSError:
        pytest.skip("the file system has no access control lists")


def test_an_access_control_list_does_not_turn_into_access_for_the_group():
    share_with_one_user("in.npy")
    assert mode_of("in.npy") == 0o640
    compress_file("in.npy", "out")
    assert mode_of("out") == 0o600

    before = Access.of("in.npy")
    kvcodec.save(kvcodec.KVCache([X]), "in.npy")
    assert Access.of("in.npy") == before
