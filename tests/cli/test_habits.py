"""The flags that zstd's users know: -c, -k, -q and --rm. test_folders.py has -r."""

import mmap
import os
import pty
import stat
import sys
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from support.caches import ROOT, real
from support.groups import grouped

import kvcodec
from kvcodec import files
from kvcodec.cli import main
from kvcodec.files import frames

X = real(2, 8, 16).numpy()


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", X)
    np.save("b.npy", 2 * X)
    files.compress_file("a.npy", "exact.kvc", lossless=True)


@pytest.fixture
def run(capfdbinary):
    """Runs a command, checks its status, and gives standard output and standard error."""

    def call(command, status=0):
        assert main(command.split()) == status
        out, error = capfdbinary.readouterr()
        return out, error.decode()

    return call


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize("flags", ["-c", "--stdout", "-c -o -", "-fkc", "-c --rm", "--rm -o -"])
def test_standard_output_has_the_file_alone_and_the_input_stays(run, flags):
    before = contents()
    out, error = run(f"compress --lossless {flags} a.npy")
    assert out == before["exact.kvc"] and "ratio" in error
    assert ("a.npy is kept" in error) == ("--rm" in flags)
    assert run(f"decompress {flags} exact.kvc")[0] == before["a.npy"]
    assert contents() == before


@pytest.mark.parametrize("flags", ["-c", "-c -", "--rm -", "--rm -o out", "--rm - out"])
def test_standard_input_is_read_without_a_name_and_nothing_is_removed(run, flags, monkeypatch):
    Path("-").write_bytes(b"precious")
    before = contents()
    with Path("exact.kvc").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        out, _ = run(f"decompress -q {flags}")
    after = contents()
    assert (out or after.pop("out"), after) == (before["a.npy"], before)


@pytest.mark.parametrize(
    ("command", "status", "cause"),
    [
        ("compress -c a.npy b.npy", 1, "takes one file"),
        ("compress -cf a.npy exact.kvc", 1, "takes one file"),
        ("compress -rcq .", 1, "takes one file"),
        ("decompress -c exact.kvc exact.kvc", 1, "takes one file"),
        ("compress -c a.npy -o out", 2, "exclude each other"),
        ("compress -q", 2, "IN is missing"),
        ("compress --rm a.npy b.npy", 1, "only a lossy copy"),
        ("compress --rm -q a.npy --max-error 1e-9", 1, "only a lossy copy"),
        ("compress --rm --lossless a.npy -o exact.kvc", 1, "exists"),
        ("compress --rm -f a.npy -o /dev/null", 1, "not a regular file"),
        ("compress --rm -f a.npy -o pipe", 1, "not a regular file"),
        ("compress --rm -f a.npy -o link", 1, "the input too"),
        ("compress --rm -f a.npy -o missing/../link", 1, "the input too"),
        ("compress --rm -f a.npy -o hard", 1, "the input too"),
        ("compress --rm -f missing", 1, "cannot read missing"),
        ("decompress --rm -f exact.kvc -o exact.kvc", 1, "the input too"),
        ("decompress --rm -f exact.kvc --tokens 0:4", 1, "leave something out"),
        ("decompress --rm -f exact.kvc --dtype fp8", 1, "leave something out"),
        ("decompress --rm -q joined.kvc", 1, "joined.kvc"),
        ("verify -q exact.kvc joined.kvc", 1, "joined.kvc"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(run, command, status, cause):
    os.mkfifo("pipe")
    Path("link").symlink_to("a.npy")
    Path("hard").hardlink_to("a.npy")
    Path("joined.kvc").write_bytes(2 * Path("exact.kvc").read_bytes())
    before = contents()
    out, error = run(command, status)
    assert (out, error.count("\n"), contents()) == (b"", 1, before)
    assert cause in error


@pytest.mark.parametrize("command", ["compress -cf a.npy", "decompress -cf exact.kvc"])
def test_no_file_goes_to_a_terminal(run, command, monkeypatch):
    ours, theirs = pty.openpty()
    with open(ours, "rb"), open(theirs, "w") as terminal:  # noqa: PTH123
        monkeypatch.setattr(sys, "stdout", terminal)
        assert "is a terminal" in run(command, 1)[1]


@pytest.mark.parametrize(
    ("stream", "mode", "arguments"), [("stdout", "a", "-c a.bin"), ("stdin", "r", "-f - a.bin")]
)
def test_a_redirection_does_not_make_the_input_its_own_output(
    run, stream, mode, arguments, monkeypatch
):
    Path("a.npy").rename("a.bin")
    before = contents()
    with Path("a.bin").open(mode) as file:
        monkeypatch.setattr(sys, stream, file)
        assert "is the input too" in run(f"compress {arguments}", 1)[1]
    assert contents() == before


@pytest.mark.parametrize(
    ("flags", "is_kept"),
    [("--rm", False), ("-k --rm", False), ("--rm -k", True), ("--keep", True), ("-f", True)],
)
def test_the_last_of_rm_and_keep_counts(run, flags, is_kept):
    run(f"compress --lossless {flags} a.npy")
    assert Path("a.npy").exists() == is_kept


def save_window(name):
    """A view, whose storage has rows that only `--lossless` keeps."""
    torch.save({"keys": real(2, 16, 16)[:, 8:], "values": real(2, 16, 16)[:, 8:]}, name)


SAVERS = {
    "window.pt": save_window,
    "wide.npy": lambda name: np.save(name, X.astype(np.float64) / 3),
    "states.npz": lambda name: kvcodec.save(grouped(range(20), states=True, rows=4), name),
    "slot.bin": lambda name: Path(name).write_bytes(
        (ROOT / "tests/data/saved/llama.cpp" / name).read_bytes()
    ),
}


@pytest.mark.parametrize("name", SAVERS)
def test_rm_there_and_back_leaves_what_there_was(run, name):
    SAVERS[name](name)
    before = contents()
    run(f"compress --lossless --rm {name}")
    assert contents().keys() ^ before.keys() == {name, f"{name}.kvc"}
    run(f"decompress --rm {name}.kvc")
    assert contents() == before


def test_force_accepts_a_lossy_copy_and_that_decompresses_whole(run):
    run("compress -f --rm a.npy")
    assert not Path("a.npy").exists()
    run("decompress --rm a.npy.kvc")
    assert not Path("a.npy.kvc").exists()
    assert 0 < np.abs(np.load("a.npy") - X).max() < X.std()


def test_a_lossless_kvc_that_lacks_part_of_a_zip_file_needs_force(run):
    np.savez_compressed("c.npz", keys=X, values=X)
    with zipfile.ZipFile("c.npz", "a") as archive:
        archive.comment = b"which is not deflated anew"
    assert "c.npz is kept" in run("compress --lossless --rm c.npz", 1)[1]
    assert Path("c.npz").exists()
    run("compress --lossless --rm -f c.npz")
    assert not Path("c.npz").exists()


def test_the_bytes_around_the_numbers_are_compared_too(run, monkeypatch):
    kept = frames.Contents.kept
    monkeypatch.setattr(frames.Contents, "kept", lambda *arguments: kept(*arguments) ^ 1)
    assert "byte for byte" in run("compress --lossless --rm a.npy", 1)[1]
    assert Path("a.npy").exists()


@pytest.mark.parametrize(
    ("arguments", "is_kept"),
    [
        ("exact.kvc out.npz", True),
        ("exact.kvc out --format npy", True),
        ("memory.kvc out.npy", True),
        ("memory.kvc out.npz", False),
        ("memory.kvc", False),
    ],
)
def test_a_kvc_stays_if_the_format_drops_something(run, arguments, is_kept):
    kvcodec.save(kvcodec.KVCache([X], rope=kvcodec.Rope(1e4)), "memory.kvc")
    _, error = run(f"decompress -qf --rm {arguments}", status=int(is_kept))
    assert Path(arguments.split()[0]).exists() == ("is kept" in error) == is_kept


def test_neither_a_link_nor_a_pipe_is_removed(run):
    Path("link").symlink_to("a.npy")
    os.mkfifo("pipe")
    writer = threading.Thread(target=Path("pipe").write_bytes, args=[Path("a.npy").read_bytes()])
    writer.start()
    for name in ("pipe", "link"):
        assert f"{name} is kept" in run(f"compress -f --rm --lossless {name}")[1]
        assert Path(name).exists()
        assert run(f"decompress -c {name}.kvc")[0] == Path("a.npy").read_bytes()
    writer.join()


def test_a_models_file_is_not_removed(run):
    Path("config.json").write_text('{"model_type": "llama"}')
    kvcodec.save(kvcodec.KVCache([X]), "model.safetensors")
    assert "is kept" in run("compress -f --rm --model . model.safetensors", 1)[1]
    assert Path("model.safetensors").exists()


def rewrite_unstamped():
    status = Path("a.npy").stat()
    with Path("a.npy").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        mapped[-1] ^= 1
    os.utime("a.npy", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [lambda: np.save("a.npy", 3 * X), lambda: Path("b.npy").replace("a.npy"), rewrite_unstamped],
    ids=["saved again", "replaced", "with the same time stamp"],
)
def test_an_input_that_changed_after_it_was_read_is_kept(run, change, monkeypatch):
    compress_file = files.compress_file
    monkeypatch.setattr(
        files, "compress_file", lambda *paths, **rest: (compress_file(*paths, **rest), change())[0]
    )
    assert "it changed" in run("compress -f --rm a.npy", 1)[1]
    assert Path("a.npy").exists()


def test_the_output_and_every_new_folder_are_synced_before_the_removal(run, monkeypatch):
    Path("in/deep").mkdir(parents=True)
    source, out = Path("a.npy").rename("in/deep/a.npy"), Path("out/deep/a.npy.kvc")
    synced = set()

    def fsync(file):
        status = os.fstat(file if isinstance(file, int) else file.fileno())
        if source.exists() and (out.exists() or not stat.S_ISDIR(status.st_mode)):
            synced.add(status.st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    run("compress -rf --rm in -o out")
    assert not source.exists()
    assert synced == {path.stat().st_ino for path in (out, *out.parents)}


@pytest.mark.parametrize("failing", [0, 1], ids=["the file", "its folder"])
def test_a_failed_sync_keeps_that_input_alone(run, failing, monkeypatch):
    calls = iter(range(4))

    def fsync(_):
        if next(calls) == failing:
            raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    assert "Input/output error" in run("compress -qf --rm a.npy b.npy", 1)[1]
    assert (Path("a.npy").exists(), Path("b.npy").exists()) == (True, False)


def test_quiet_prints_only_what_was_asked_for(run, monkeypatch):
    np.savez("guessed.npz", X, X)
    assert b"check:" in run("compress guessed.npz")[0]
    with monkeypatch.context() as patch:
        patch.setattr(sys.stderr, "isatty", lambda: True)  # which would show progress
        for command in ("compress -qf guessed.npz", "decompress -qq exact.kvc", "verify -rq ."):
            assert run(command) == (b"", "")
    assert run("compress -qc --rm --lossless a.npy") == (Path("exact.kvc").read_bytes(), "")
    assert b'"ratio"' in run("compress --quiet --json a.npy")[0]
    assert run("info -q exact.kvc") == run("info exact.kvc") != (b"", "")
