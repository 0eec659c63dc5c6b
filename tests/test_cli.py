import json
import math
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
from support import SAMPLE, arrays, assert_same, vector

import kvcodec
from kvcodec import tkv1
from kvcodec.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch, small):
    """Runs a command in a directory with in.safetensors and its a.kvc, and gives its output."""
    monkeypatch.chdir(tmp_path)
    kvcodec.save(small, "in.safetensors")
    kvcodec.save(small, "a.kvc")

    def run(command, fails=False):
        before = sorted(tmp_path.iterdir())
        status = main(command.split(" "))
        out, err = capsys.readouterr()
        if not fails:
            assert (status, err) == (0, "")
            return out
        assert status != 0
        assert (out, err.count("\n"), sorted(tmp_path.iterdir())) == ("", 1, before)
        return err

    return run


def test_the_main_job(run, codec, device):
    summary = run(f"compress in.safetensors b.kvc --codec {codec} --device {device}")
    assert all(word in summary for word in ("ratio", "bits/value", "lossy"))
    assert 6.8 < float(summary.split("RMS error ")[1].split("%")[0]) < 7.1
    assert "ok" in run("verify a.kvc b.kvc")
    assert "theta 100000" in run("info b.kvc")
    assert json.loads(run("info b.kvc --json"))["keys"][0]["shape"] == [3, 256, 64]
    run(f"decompress b.kvc out.npz --tokens 10:200 --dtype f16 --device {device}")
    assert_same(kvcodec.load("out.npz"), kvcodec.load("b.kvc", tokens=(10, 200), dtype="f16"))


def test_the_summary_reports_the_error_really_made(run, small, tmp_path):
    summary = json.loads(run("compress in.safetensors b.kvc --bits 2 --json"))
    pairs = zip(arrays(small), arrays(kvcodec.load("b.kvc")), strict=True)
    assert summary["largest_error"] == max((a.double() - b).abs().max().item() for a, b in pairs)
    assert summary["size"] == (tmp_path / "b.kvc").stat().st_size
    assert 1.95 < summary["bits_per_value"] <= 2


def test_rope_can_be_given_for_a_file_without_it(run):
    assert "numbers only" in run("decompress a.kvc bare.npy")
    assert "--rope-theta" in run("compress bare.npy b.kvc")
    run("compress bare.npy c.kvc --rope-theta 1e5")
    assert kvcodec.load("c.kvc").rope == kvcodec.Rope(1e5)


def test_overwriting_takes_force(run, tmp_path):
    (tmp_path / "b.kvc").write_bytes(b"precious")
    assert "--force" in run("compress in.safetensors b.kvc", fails=True)
    assert (tmp_path / "b.kvc").read_bytes() == b"precious"
    run("compress in.safetensors b.kvc --force")
    run("verify b.kvc")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("compress missing b.kvc", "No such file"),
        ("compress . b.kvc", "not a regular file"),
        ("compress in.safetensors nowhere/b.kvc", "directory does not exist"),
        ("compress in.safetensors in.safetensors -f", "the input too"),
        ("compress in.safetensors b.npz", "end it in .kvc"),
        ("compress a.kvc b.kvc", "compressed already"),
        ("compress in.safetensors b.kvc --bits 3 --error 0.1", "exclude each other"),
        ("compress in.safetensors b.kvc --bits 0.001", "cannot be met"),
        ("compress in.safetensors b.kvc --error x", "--error"),
        ("compress in.safetensors b.kvc --wat", "--wat"),
        ("compress nan.npy b.kvc", "head 0, token 1"),
        ("compress in.safetensors", "OUT"),
        ("decompress in.safetensors b.npz", "not .kvc data"),
        ("decompress a.kvc b.txt", "must end in"),
        ("decompress a.kvc b.npz --tokens 5", "--tokens"),
        ("decompress a.kvc b.npz --tokens 0:999", "to 256"),
        ("decompress a.kvc b.npz --dtype int8", "int8"),
        ("decompress a.kvc b.npz --device tpu", "tpu"),
        ("decompress flipped.kvc b.npz", "checksum"),
        ("verify flipped.kvc", "checksum"),
        ("info cut.kvc", "cut short"),
        ("info a\x1b[2J\n", r"a\x1b[2J\n"),
        ("encode nan.npy b --shape 1x2x4 --kind v --rmse 1", "not f32 of shape"),
        ("encode nan.npy b --shape 1x2 --kind v --rmse 1", "--shape"),
        ("encode nan.npy b --shape 1x2x4 --kind v", "exactly one"),
        ("encode nan.npy b --shape 1x2x4 --kind k --gpu --rmse 1", "--post"),
        ("decode a.kvc b", "not a TKV1 stream"),
    ],
)
def test_bad_input_gives_one_line_and_no_output(run, command, cause, tmp_path):
    data = (tmp_path / "a.kvc").read_bytes()
    (tmp_path / "cut.kvc").write_bytes(data[:-1])
    (tmp_path / "flipped.kvc").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    np.save("nan.npy", np.array([[[0, 1], [np.nan, 2]]], np.float32))
    assert cause in run(command, fails=True)


def test_metadata_stays_text(run, small):
    small.metadata = {"title": "\x1b]0;x\x07[red]\u202e\x9b"}
    kvcodec.save(small, "b.kvc")
    out = run("info b.kvc")
    assert out.replace("\n", "").isprintable()
    assert "[red]" in out


@pytest.mark.parametrize(
    ("name", "flags", "stream"),
    [
        ("keys.npy", f"--kind k --maxabs {0.25 / math.sqrt(2)!r}", "cpu_k.tkv"),
        ("keys.npy", "--kind k --maxabs 0.25 --post --block 64", "cpu_k_post.tkv"),
        (
            "values.npy",
            "--kind v --maxabs 0.15 --noar --block 32 --prefill 50 --sink 0",
            "cpu_v_noar_prefill.tkv",
        ),
        (
            "wide.npy",
            "--kind k --gpu --post --maxabs 0.065 --theta 5e5 --sink 40 --sinkdiv 7 --block 32",
            "gpu_k_hd128.tkv",
        ),
    ],
)
def test_encode_and_decode_with_the_crates_flags(run, name, flags, stream, tmp_path):
    x = vector(name)
    x.tofile("x.f32")
    summary = json.loads(run(f"encode x.f32 x.tkv --shape {'x'.join(map(str, x.shape))} {flags}"))
    assert (tmp_path / "x.tkv").read_bytes() == vector(stream)
    assert summary["bytes"] == len(vector(stream))
    assert json.loads(run("decode x.tkv y.f32 --range 3:40 --reps 2"))["tokens"] == 37
    assert (tmp_path / "y.f32").read_bytes() == tkv1.decode(vector(stream), 3, 40).tobytes()


def test_encode_to_an_error_or_a_rate(run):
    vector("values.npy").tofile("x.f32")
    command = "encode x.f32 x.tkv -f --shape 2x129x64 --kind v"
    assert json.loads(run(f"{command} --rmse 0.05"))["rmse"] == pytest.approx(0.05, rel=0.03)
    assert 2.99 < json.loads(run(f"{command} --bpv 3"))["bpv"] <= 3


def test_bench_runs(run, device):
    results = json.loads(run(f"bench {SAMPLE} --layers 1 --tokens 40 --device {device} --json"))
    assert {result["values"] for result in results} == {2 * 8 * 40 * 128}
    assert any("pinned" in result["name"] for result in results) == (device == "cuda")


@pytest.mark.parametrize("command", ["--help", "info a.kvc", "verify a.kvc"])
def test_light_commands_do_not_import_torch(run, command):
    script = "import sys, kvcodec.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, *command.split()], check=True)


def test_progress_shows_on_a_terminal(run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvcodec", "verify", "a.kvc"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"verifying" in os.read(ours, 1 << 16)
