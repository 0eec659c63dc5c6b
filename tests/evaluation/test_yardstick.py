import json

import pytest
import torch
from support.caches import ROOT, real, rms

from kvcodec import KVCodecError
from kvcodec.cli import main
from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.texts import read_text

SMALL = ["eval", "--model", "HuggingFaceTB/SmolLM2-135M", "--context", "96", "--continuation", "32"]
PROMPT = str(ROOT / "samples/prompt.txt")


def test_baselines_are_as_accurate_as_their_widths():
    x = real(2, 50, 80)
    x[0, 0] = 0
    errors = {name: rms(quantise(x), x) for name, (_, quantise) in BASELINES.items()}
    assert errors == pytest.approx(
        {"fp8": 0.026, "q8": 0.0052, "q4": 0.075, "q4_0": 0.082}, rel=0.15
    )
    assert torch.equal(
        BASELINES["q4_0"][1](torch.arange(-8.0, 8).repeat(2)), torch.arange(-8.0, 8).repeat(2)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_texts_are_read_as_editors_save_them(encoding, newline, tmp_path):
    (tmp_path / "a").write_text("“café”\nau lait\n", encoding, newline=newline)
    assert read_text(tmp_path / "a") == "“café”\nau lait\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_texts_that_mislead_a_guesser_are_read_right(encoding, tmp_path):
    declared = '<?xml version="1.0" encoding="koi8-r"?>é'
    for text in ("", "é", "€5", "£1", "\x1b[31mred\x1b[0m", declared, "a" * 300_000 + "é"):
        (tmp_path / "a").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32"])
@pytest.mark.parametrize("text", ["你好世界", "\U0001f601"])
def test_a_marked_text_that_is_cut_short_is_refused(text, encoding, tmp_path):
    (tmp_path / "a").write_bytes(text.encode(encoding)[:-1])
    with pytest.raises(KVCodecError, match="not a text file"):
        read_text(tmp_path / "a")


def test_a_binary_file_is_no_text(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(256)))
    with pytest.raises(KVCodecError, match="not a text file"):
        read_text(tmp_path / "a")


@pytest.mark.parametrize("encoding", ["shift_jis", "utf-16-le"])
def test_an_encoding_that_could_only_be_guessed_is_refused(encoding, tmp_path):
    (tmp_path / "a").write_text("今日は、良い天気です。\n" * 20, encoding)
    with pytest.raises(KVCodecError, match="save it as UTF-8"):
        read_text(tmp_path / "a")


@pytest.mark.model
def test_eval_ranks_settings_and_draws_them(capsys, tmp_path):
    flags = ["--text", PROMPT, "--error", "0.02", "--bits", "2", "--json"]
    assert main([*SMALL, *flags, "--plot", str(tmp_path / "a.png")]) == 0
    report = json.loads(capsys.readouterr().out)
    scores = {row["method"]: row for row in report["results"]}
    assert report["windows"] == 3
    assert 0 < scores["tkv2 error 0.02"]["kl"] < scores["fp8"]["kl"] < scores["tkv2 bits 2"]["kl"]
    assert scores["tkv2 bits 2"]["top1"] < scores["q8"]["top1"]
    assert scores["tkv2 bits 2"]["ratio"] == pytest.approx(8, rel=0.01)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.model
def test_eval_brings_its_own_texts(capsys):
    assert main([*SMALL, "--error", "0.07"]) == 0
    out = capsys.readouterr().out
    assert "8 windows" in out
    assert [line.split()[0] for line in out.splitlines()[2:]] == [*BASELINES, "tkv2"]


@pytest.mark.model
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--text", PROMPT, "--context", "999"], "give a longer one"),
        (["--context", "99999"], "8192 positions"),
        (["--plot", "a.txt"], "must end in"),
        (["--model", str(ROOT / "docs")], "cannot load the model"),
    ],
)
def test_eval_refusals(flags, cause, capsys):
    assert main([*SMALL, *flags]) == 1
    assert cause in capsys.readouterr().err
