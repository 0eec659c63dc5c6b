import contextlib
import json
import math
import os
import pty
import resource
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.caches import arrays, assert_same, vector

import kvcodec
from kvcodec import tkv1
from kvcodec.cli import main

CONFIG = {"model_type": "llama", "head_dim": 64, "rope_theta": 1e5}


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
    Path("config.json").write_text(json.dumps(CONFIG), "utf-8-sig")
    for flags, words in {
        "": "theta 100000, half-split (found from the keys)",
        " --rope-theta 1e5": "theta 100000, half-split (as given)",
        " --rope-theta 0": "none (as given)",
        " --config config.json": "theta 100000, half-split (from the model's config)",
        " --model .": "theta 100000, half-split (from the model's config)",
    }.items():
        summary = run(f"compress bare.npy b.kvc -f{flags}")
        assert f"RoPE: {words}\n" in summary
        assert "[layers, kv, heads, tokens, dim]" in summary
        assert "check" not in summary
        assert kvcodec.load("b.kvc").rope == (None if "none" in words else kvcodec.Rope(1e5))


@pytest.mark.parametrize("wrong", [{"rope_theta": 100}, {"head_dim": 128}])
def test_another_models_config_is_pointed_out(run, wrong):
    Path("config.json").write_text(json.dumps(CONFIG | wrong))
    assert "\ncheck: " in run("compress in.safetensors b.kvc --config config.json")


@pytest.mark.model
def test_rope_by_a_models_name(run):
    summary = run("compress in.safetensors b.kvc --model HuggingFaceTB/SmolLM2-135M")
    assert "theta 100000, half-split (from the model's config)" in summary


def test_outputs_are_named_after_inputs(run, tmp_path):
    original = Path("in.safetensors").read_bytes()
    Path("two.bin").write_bytes(original)
    Path("folder").mkdir()
    run("compress in.safetensors two.bin --lossless")  # as a pattern would give them
    assert Path("two.bin").read_bytes() == original
    assert "--force" in run("decompress two.bin.kvc", fails=True)
    run("decompress in.safetensors.kvc two.bin.kvc a.kvc folder")
    run("decompress two.bin.kvc -o folder/ --format npz")
    names = {"in.safetensors", "two.bin", "a.safetensors", "two.bin.npz"}
    assert {path.name for path in Path("folder").iterdir()} == names
    assert Path("folder/two.bin").read_bytes() == original
    assert run("info a.kvc two.bin.kvc --json").count("\n") == 2


def test_a_misleading_suffix_changes_nothing(run):
    Path("in.safetensors").rename("in.npy")
    run("compress in.npy b.kvc --lossless")
    run("decompress b.kvc back.npy")
    assert Path("back.npy").read_bytes() == Path("in.npy").read_bytes()
    assert "just the cache" in run("decompress b.kvc other.npy --format npy")
    assert np.load("other.npy").shape == (3, 2, 3, 256, 64)


def test_one_bad_file_does_not_stop_the_others(run, capsys):
    assert main(["compress", "a.kvc", "missing", "in.safetensors"]) == 1
    assert capsys.readouterr().err.count("\n") == 2
    run("verify in.safetensors.kvc")


def test_standard_input_and_output(run):
    shell = "cat in.safetensors | $K compress --lossless - | tee b.kvc | $K decompress - - > back"
    shell += " && cat b.kvc | $K info - && $K verify <(cat b.kvc) && ! yes | $K verify -"
    environment = os.environ | {"K": f"{sys.executable} -m kvcodec"}
    done = subprocess.run(["bash", "-c", shell], env=environment, capture_output=True, check=True)
    assert Path("back").read_bytes() == Path("in.safetensors").read_bytes()
    assert b"ratio" in done.stderr
    assert b"made from safetensors" in done.stdout


@pytest.mark.parametrize("command", ["compress in.safetensors old -f", "decompress b.kvc old -f"])
@pytest.mark.parametrize("fate", ["interrupted", "full"])
def test_ctrl_c_or_a_full_disk_leaves_only_the_old_file(run, command, fate, monkeypatch, capsys):
    run("compress in.safetensors b.kvc")
    Path("old").write_bytes(b"precious")
    before, limits = sorted(Path().iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    if fate == "interrupted":
        interrupting = contextlib.nullcontext(lambda *_: signal.raise_signal(signal.SIGINT))
        monkeypatch.setattr("kvcodec.cli.caches.progress_bar", lambda _, quiet: interrupting)
    else:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status = main(command.split())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGINT, handler)
    assert status == (130 if fate == "interrupted" else 1)
    assert ("cannot write old" in capsys.readouterr().err) == (fate == "full")
    assert (Path("old").read_bytes(), sorted(Path().iterdir())) == (b"precious", before)


def test_names_from_a_file_stay_text_and_never_become_paths(run, small, tmp_path):
    name = "../\x1b[2J\u202e/tmp/"
    np.savez("odd.npz", **{f"{name}k": small.keys[0].half(), f"{name}v": small.values[0].half()})
    Path("folder").mkdir()
    said = run("compress odd.npz folder") + run("decompress folder/odd.npz.kvc")
    assert said.replace("\n", "").isprintable()
    assert r"../\x1b[2J" in said
    assert list(np.load("folder/odd.npz")) == [f"{name}k", f"{name}v"]
    assert len(list(tmp_path.rglob("*"))) == 6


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
        ("compress", "IN"),
        ("compress in.safetensors nan.npy -o b.kvc", "need a folder"),
        ("compress in.safetensors ./in.safetensors .", "2 inputs would be written"),
        ("compress - .", "has no name"),
        ("compress in.safetensors b.kvc --axes x,y", "--axes takes"),
        ("compress in.safetensors b.kvc --keys k_*", "matches none"),
        ("compress in.safetensors b.kvc --heads 5", "do not make 5 heads"),
        ("compress in.safetensors b.kvc --config nan.npy", "not JSON"),
        ("compress in.safetensors b.kvc --model . --rope-theta 1", "exclude each other"),
        ("decompress a.kvc b --format original", "made from a file"),
        ("decompress a.kvc b --format gguf", "--format takes"),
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


@pytest.mark.parametrize("command", ["--help", "info a.kvc", "verify a.kvc"])
def test_light_commands_do_not_import_torch(run, command):
    script = "import sys, kvcodec.cli as c; sys.exit(c.main() or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, *command.split()], check=True)


def test_progress_shows_on_a_terminal(run):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "kvcodec", "verify", "a.kvc"]
    subprocess.run(command, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    assert b"verifying" in os.read(ours, 1 << 16)
