"""Shell patterns, odd paths, broken standard streams, and flags that take lists."""

import gzip
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import typer
from support.caches import SAMPLE, real
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCodecError, cli, files, tkv1
from kvcodec.cli import main
from kvcodec.container import MAGIC

X = real(2, 8, 16).numpy()
LONG = "x" * 300


def write_cache(name):
    with Path(name).open("wb") as file:
        np.save(file, X)


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cache("a.bin")
    files.compress_file("a.bin", "a.kvc")


SECOND_FILES = {
    "old.pth": lambda path: torch.save(torch.ones(1), path, _use_new_zipfile_serialization=False),
    "pickled": lambda path: path.write_bytes(pickle.dumps(X)),
    "packed.gz": lambda path: path.write_bytes(gzip.compress(X)),
    "stream.tkv": lambda path: path.write_bytes(tkv1.encode(X, kind="v", step=1)),
    "cut.st": lambda path: path.write_bytes(b"\xff\0\0\0\0\0\0\0{"),
    "raw.BIN": X.tofile,
    "a.json": lambda path: path.write_text('{"ids": [1, 2, 3]}'),
    "a.bin.sha256": lambda path: path.write_text("0" * 64),
    "compressed.bin": lambda path: path.write_bytes(Path("a.kvc").read_bytes()),
}


@pytest.mark.parametrize("second", SECOND_FILES)
def test_a_pattern_that_matches_two_files_overwrites_neither(second, capsys):
    SECOND_FILES[second](Path(second))
    before = contents()
    assert main(["compress", "--force", "a.bin", second]) == 1
    assert second in capsys.readouterr().err
    assert contents() == before | {"a.bin.kvc": before["a.kvc"]}
    assert main(["compress", "--force", "a.bin", "-o", second]) == 0
    assert Path(second).read_bytes() == before["a.kvc"]


def test_a_damaged_second_kvc_is_not_overwritten_either():
    Path("b.kvc").write_bytes(damaged := b"?" + Path("a.kvc").read_bytes()[1:])
    assert main(["decompress", "-f", "--format", "npz", "a.kvc", "b.kvc"]) == 1
    assert Path("b.kvc").read_bytes() == damaged


@pytest.mark.parametrize(("name", "cut"), [("old.KVC", 1), ("old", 1), ("old.tmp", 0)])
def test_a_second_file_that_may_be_an_earlier_output_is_the_output(name, cut):
    Path(name).write_bytes(Path("a.kvc").read_bytes()[cut:-1])
    assert main(["compress", "-f", "a.bin", name]) == 0
    assert Path(name).read_bytes() == Path("a.kvc").read_bytes()


def test_an_empty_second_file_is_the_output():
    Path("made-by-mktemp.bin").touch()
    assert main(["compress", "-f", "a.bin", "made-by-mktemp.bin"]) == 0
    assert Path("made-by-mktemp.bin").read_bytes() == Path("a.kvc").read_bytes()


def test_nor_do_the_commands_for_bare_streams(capsys):
    for name in "ab":
        X.tofile(f"{name}.f32")
        Path(f"{name}.tkv").write_bytes(tkv1.encode(X, kind="v", step=1))
    before = contents()
    for command in ("encode a.f32 b.f32 --shape 2x8x16 --kind v --rmse 1", "decode a.tkv b.tkv"):
        assert main([*command.split(), "-f"]) == 1
        assert "second input" in capsys.readouterr().err
    assert contents() == before
    assert main(["decode", "a.tkv", "b.f32", "-f"]) == 0


def test_one_inputs_output_never_replaces_another_input(capsys):
    write_cache("a.bin.kvc")
    assert main(["compress", "-f", "a.bin", "a.bin.kvc"]) == 1
    assert "which is an input too" in capsys.readouterr().err
    assert Path("a.bin.kvc").read_bytes() == Path("a.bin").read_bytes()
    files.verify_file("a.bin.kvc.kvc")


@pytest.mark.parametrize(
    "command",
    [
        "compress a.bin -o profile --profile profile",
        "compress a.bin -o link --profile profile",
        "compress a.bin -o missing/../profile --profile profile",
        "compress a.bin --profile a.bin.kvc",
        "decompress a.kvc -o profile --profile link",
        "compress a.bin -o config.json --config config.json",
        "compress a.bin -o config.json --config .",
        "compress a.bin -o config.json --model .",
        "calibrate --model . model.safetensors",
        "calibrate --model . config.json",
        "eval --model . --profile profile --plot link.svg",
    ],
)
def test_no_output_replaces_a_profile_or_a_models_file(command, capsys):
    random_profile(kvcodec.KVCache([X])).save("profile")
    for name in ("link", "link.svg", "a.bin.kvc"):
        Path(name).symlink_to("profile")
    Path("config.json").write_text('{"model_type": "llama"}')
    Path("model.safetensors").write_bytes(b"weights")
    before = contents()
    assert main([*command.split(), "-f"]) == 1
    assert "is the input too" in capsys.readouterr().err
    assert contents() == before


def test_nor_does_the_library_replace_a_profile_that_it_is_given_by_path():
    random_profile(kvcodec.KVCache([X])).save("profile")
    Path("link.kvc").symlink_to("profile")
    before = contents()
    for convert, source in [(files.compress_file, "a.bin"), (files.decompress_file, "a.kvc")]:
        with pytest.raises(KVCodecError, match="is the input too"):
            convert(source, "profile", profile="profile")
    with pytest.raises(KVCodecError, match="is the input too"):
        kvcodec.save(kvcodec.KVCache([X]), "link.kvc", profile="profile")
    assert contents() == before


def test_an_output_beside_a_models_files_can_be_replaced():
    Path("config.json").write_text('{"model_type": "llama"}')
    assert main(["compress", "a.bin", "-o", "a.kvc", "--model", ".", "-f"]) == 0


@pytest.mark.parametrize("odd", ["y" * 253, LONG, "loop", "looping", "a.bin/x", "folder", "a.bin"])
@pytest.mark.parametrize("command", ["compress", "decompress"])
def test_an_odd_path_does_not_stop_the_other_inputs(command, odd, capsys):
    for name in ("y" * 253, "looping", "b", "c"):
        Path(name).write_bytes(Path("a.bin" if command == "compress" else "a.kvc").read_bytes())
    for name in ("loop", "looping.kvc", "looping.out"):
        Path(name).symlink_to(name)
    Path("folder").mkdir()
    assert main([command, "-f", odd, "b", *[odd] * (odd == "a.bin"), "c"]) == 1
    error = capsys.readouterr().err
    assert error.count("\n") == 1
    assert "unexpected" not in error
    assert [len(list(Path().glob(f"{name}.*"))) for name in "bc"] == [1, 1]


@pytest.mark.parametrize(
    ("failure", "words"),
    [
        (MemoryError(), "out of memory"),
        (torch.OutOfMemoryError(), "out of GPU memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory"),
        (OSError(5, "Input/output error"), "[Errno 5] Input/output error"),
        (RuntimeError("can't start new thread"), "unexpected RuntimeError: can't start"),
    ],
)
def test_no_failure_of_one_input_stops_the_others(failure, words, monkeypatch, capsys, tmp_path):
    def verify(data, **options):
        if data.tobytes().endswith(b"first"):
            raise failure

    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        (tmp_path / name).write_bytes(MAGIC + name.encode())
    monkeypatch.setattr("kvcodec.files.unpacking.verify_whole", verify)
    assert main(["verify", "first", "second"]) == 1
    out, error = capsys.readouterr()
    assert out == "second: ok\n"
    assert error.startswith(f"kvcodec: first: {words}")


@pytest.mark.parametrize("odd", [LONG, "loop", "loop/x", "a.bin/x", "null\0"])
def test_the_library_refuses_odd_paths(odd):
    Path("loop").symlink_to("loop")
    Path("loop.kvc").symlink_to("loop.kvc")
    for call in (
        lambda: kvcodec.load(odd),
        lambda: kvcodec.save(kvcodec.KVCache([X]), f"{odd}.kvc"),
        lambda: kvcodec.Profile.load(odd),
        lambda: files.compress_file(odd, "out"),
        lambda: files.compress_file("a.bin", odd),
        lambda: files.decompress_file("a.kvc", odd),
        lambda: files.verify_file(odd),
    ):
        with pytest.raises(KVCodecError, match=r"cannot (read|write)"):
            call()


@pytest.mark.parametrize(
    ("line", "status", "out", "error"),
    [
        ("verify a.kvc >&- <&-", 0, "", ""),
        ("verify a.kvc missing 2>&-", 1, "a.kvc: ok\n", ""),
        ("verify missing a.kvc 2>/dev/full", 1, "a.kvc: ok\n", ""),
        ("info a.kvc --json >/dev/full", 1, "", "cannot write standard output: No space"),
        ("--help >/dev/full", 1, "", "No space"),
        ("decompress a.kvc - >&-", 1, "", "closed"),
        ("verify a.kvc missing >&$DEAD_PIPE", 1, "", "cannot read missing"),
    ],
)
def test_closed_full_and_dead_standard_streams(line, status, out, error):
    reader, writer = os.pipe()
    os.close(reader)
    shell = ["bash", "-c", f"DEAD_PIPE={writer}; {sys.executable} -m kvcodec {line}"]
    done = subprocess.run(shell, capture_output=True, text=True, pass_fds=[writer])
    os.close(writer)
    assert (done.returncode, done.stdout) == (status, out)
    assert error in done.stderr
    assert done.stderr.count("\n") == bool(error)


@pytest.mark.parametrize("command", ["compress - out", "decompress - out", "verify -", "info -"])
def test_a_pipe_of_something_else_is_refused_by_its_first_bytes(command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe := io.BytesIO(b"y\n" * 10_000)))
    assert main(command.split()) == 1
    assert 0 < pipe.tell() <= 64


def parsed(line):
    name, *arguments = line.split()
    return typer.main.get_command(cli.app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize(
    "line",
    [
        "--model m out --text a b c",
        "out --text a b c --model m",
        "--model m --text a b c out",
        "--text a b c out --model m -f",
        "--text=a b -f out --text c --model m",
        "--text a --text b c --model m -- out",
    ],
)
def test_calibrate_tells_its_output_from_its_texts(line):
    given = parsed(f"calibrate {line}")
    assert (list(map(str, given["paths"])), list(map(str, given["text"]))) == (["out"], [*"abc"])


def test_every_list_of_eval_takes_several_values():
    given = parsed("eval --text a b --error .1 .2 --model m --bits 2 3 --json --kl 1 --kl 2 3")
    assert list(map(str, given["text"])) == ["a", "b"]
    assert [list(given[name]) for name in ("error", "bits", "kl")] == [
        [0.1, 0.2],
        [2, 3],
        [1, 2, 3],
    ]


@pytest.mark.parametrize("line", ["--text a.md b.md", "b.md --text a.md b.md"])
def test_calibrate_overwrites_no_text(line, capsys):
    for name in ("a.md", "b.md"):
        Path(name).write_text("precious")
    assert main(["calibrate", "-f", "--model", "unread", *line.split()]) == 1
    assert capsys.readouterr().err.startswith("kvcodec: b.md ")


def test_a_terminated_command_leaves_no_partial_file(tmp_path):
    script = """
import os, signal, sys
from kvcodec import cli
os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)
sys.exit(cli.main())
"""
    command = [sys.executable, "-c", script, "compress", SAMPLE, tmp_path / "out/a.kvc"]
    (tmp_path / "out").mkdir()
    assert subprocess.run(command).returncode == 143
    assert not list((tmp_path / "out").iterdir())
