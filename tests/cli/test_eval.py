import json
from pathlib import Path
from statistics import fmean

import pytest
import tokenizers
import torch
import transformers
from support.caches import ROOT
from support.calibration import PROSE
from support.models import tiny
from support.profiles import random_profile

from kvcodec import KVCache
from kvcodec.cli import main
from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.model import Model

BOS, TURN = 256, 257
TEMPLATE = "<s>{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
PROFILE = ROOT / "tests/data/golden/profile_v1/profile.safetensors"


def byte_tokenizer(template):
    """Has a token for each byte, and starts a text with BOS."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<s>", "<turn>"])
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Only `tiny` has weights, so an error from any other has come before they were needed."""
    folder = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    model = tiny(vocab_size=258, max_position_embeddings=256)
    model.save_pretrained(folder / "tiny")
    for name, config, template in [
        ("tiny", model.config, TEMPLATE),
        ("unweighted", model.config, TEMPLATE),
        ("base", model.config, None),
        ("fussy", model.config, "{{ raise_exception('a system turn is needed') }}"),
        ("recurrent", transformers.MambaConfig(num_hidden_layers=2), None),
    ]:
        config.save_pretrained(folder / name)
        byte_tokenizer(template).save_pretrained(folder / name)
    transformers.GPT2Config().save_pretrained(folder / "untokenized")
    return folder


@pytest.fixture(autouse=True)
def _files(models, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for model in models.iterdir():
        Path(model.name).symlink_to(model)
    Path("profile").symlink_to(PROFILE)
    Path("a.txt").write_text(PROSE[:400])
    Path("b.txt").write_text(PROSE[400:800])
    Path("text.svg").write_text(PROSE)
    Path("short.txt").write_text("Too short.")


@pytest.fixture
def contexts(monkeypatch):
    """Collects the ids of each context that the model is given."""
    seen, prefill = [], Model.prefill
    monkeypatch.setattr(
        Model, "prefill", lambda self, ids: seen.append(ids[0].tolist()) or prefill(self, ids)
    )
    return seen


def run(line, model="tiny"):
    return main(["eval", "--model", model, "--continuation", "16", *line.split()])


def reported(line, capsys):
    assert run(f"{line} --json") == 0
    return json.loads(capsys.readouterr().out)


def test_built_in_kinds_facts_and_verdicts_are_printed(capsys):
    assert run("--context 100 --facts 4 --error 0.001 1") == 0
    everything, *kinds, facts, verdicts = capsys.readouterr().out.split("\n\n")
    title, _, *rows = everything.splitlines()
    assert title == "tiny: 8 windows of 100 + 16 tokens, against a bf16 cache"
    assert [row.split()[0] for row in rows] == [*BASELINES, "tkv2", "tkv2"]
    assert [table.splitlines()[0] for table in (*kinds, facts)] == [
        *("prose: 3 windows", "code: 3 windows", "look-up: 2 windows", "facts: 4 asked for")
    ]
    assert [row.split()[0] for row in facts.splitlines()[2:4]] == ["bf16", "fp8"]
    assert "tkv2 error 0.001: no worse by any measure" in verdicts
    assert "tkv2 error 1: worse on prose (" in verdicts


def test_the_json_has_each_kind_and_its_worst_window(capsys):
    line = "--context 64 --error 0.1 --facts 3 --text a.txt --kind mine=a.txt mine=b.txt code"
    (found,) = reported(line, capsys)["contexts"]
    assert {kind["kind"]: kind["windows"] for kind in found["kinds"]} == {
        "a.txt": 3,
        "mine": 3,
        "code": 2,
    }
    mine = [window for window in found["each_window"] if window["kind"] == "mine"]
    assert [window["text"] for window in mine] == ["a.txt", "b.txt", "a.txt"]
    kls = [window["results"][-1]["kl"] for window in mine]
    fp8, *_, ours = found["kinds"][1]["results"]
    assert (ours["kl"], ours["worst_kl"]) == (fmean(kls), max(kls))
    assert ours["worst_window"].items() <= mine[kls.index(max(kls))].items()
    assert ours["kl_vs_fp8"] == ours["kl"] / fp8["kl"]
    assert [(row["method"], row["asked"]) for row in found["facts"]] == [
        (method, 3) for method in ("bf16", *BASELINES, "tkv2 error 0.1")
    ]


def test_each_context_is_measured_as_if_alone_and_the_last_has_the_released_fields(capsys):
    line = "--text a.txt --windows 2 --error 0.1 --facts 0 --context"
    alone = reported(f"{line} 32", capsys)
    both = reported(f"{line} 240 32 --plot a.svg", capsys)
    assert [each["context"] for each in both["contexts"]] == [32, 240]
    assert both | {"contexts": both["contexts"][:1]} == alone
    assert (both["windows"], both["context"], both["continuation"]) == (2, 32, 16)
    assert both["results"][0].keys() >= {"method", "bits_per_value", "kl", "top1", "ratio"}
    assert all(f"context of {n} tokens" in Path("a.svg").read_text() for n in (32, 240))


@pytest.mark.parametrize("chat", [False, True])
def test_every_context_starts_as_the_model_expects(chat, contexts, capsys):
    line = "--text a.txt --windows 2 --error 0.1 --facts 1 --context 100"
    assert reported(f"{line} --chat" if chat else line, capsys)["chat"] == chat
    starts = [(ids[0], ids.count(BOS), ids[1] == TURN) for ids in contexts]
    assert starts == [(BOS, 1, chat)] * 3


def test_mix_is_what_is_measured(capsys):
    line = "--text a.txt --windows 1 --error 0.1 --facts 0 --context 200"
    plain, mixed = (reported(line + flag, capsys)["results"][-1] for flag in ("", " --mix"))
    assert mixed["method"] == "mix error 0.1"
    assert mixed["bits_per_value"] < 0.95 * plain["bits_per_value"]


def test_another_models_profile_is_measured_only_if_the_user_insists(capsys):
    shapes = KVCache(*([torch.ones(2, 8, 32)] * 2,) * 2)
    torch.manual_seed(1)
    random_profile(shapes, model=tiny(vocab_size=258)).save("other")
    line = "--text a.txt --windows 1 --kl 0.01 --facts 0 --context 32 --profile other"
    assert run(line) == 1
    out, err = capsys.readouterr()
    assert "other weights" in err and not out
    assert run(f"{line} --any-weights") == 0
    out, err = capsys.readouterr()
    assert "other weights" in err and "profile kl 0.01" in out


def test_what_cannot_be_measured_is_named_before_the_run_and_after_it(capsys):
    Path("red\x1b[31m.txt").write_text(PROSE)
    assert run("--context 8 --windows 2 --text short.txt red\x1b[31m.txt a.txt b.txt") == 0
    out, err = capsys.readouterr()
    for note in ("left out short.txt: no text", "left out b.txt: there are more", "no facts"):
        assert note in out and note in err
    assert "red\\x1b[31m.txt: 1 window" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("model", "line", "cause"),
    [
        ("unweighted", "--context 64 241", "256 positions, too few for 241 + 16 tokens; lower"),
        ("unweighted", "--continuation 256", "lower --continuation"),
        ("unweighted", "--context 64 --text short.txt", "no text has the 80 tokens"),
        ("unweighted", "--context 64 --kind code x=short.txt", "cannot measure x: no text"),
        ("unweighted", "--context 64 --kind code prose --windows 1", "raise --windows to 2"),
        ("unweighted", "--context 8 --facts 5", "--facts does not go with --context 8"),
        ("unweighted", "--context 2 --chat", "template alone takes 2 tokens"),
        ("base", "--context 64 --chat", "base has no chat template"),
        ("fussy", "--context 64 --chat", "a system turn is needed"),
        ("recurrent", "--context 64", "has no attention layer"),
        ("untokenized", "--context 64", "has no vocabulary"),
        (".", "", "cannot load the model"),
        # These need no model at all.
        (".", "--kind poems", "--kind takes NAME=FILE"),
        (".", "--kind poems=", "--kind takes NAME=FILE"),
        (".", "--kind code code=a.txt", "both named code"),
        (".", "--kind code=a.txt code", "both named code"),
        (".", "--kind x=missing.txt", "missing.txt"),
        (".", "--error 0.1 0", "error must be positive"),
        (".", "--kl 0.01", "only a profile"),
        (".", "--profile profile --error 0.1", "a profile goes with"),
        (".", "--codec zip", "codec 'zip' is unknown"),
        (".", "--device gpu", "device 'gpu' is not supported"),
        (".", "--plot a.jpg", "must end in"),
        (".", "--plot text.svg", "exists"),
        (".", "--kind x=text.svg --plot text.svg -f", "is the input too"),
    ],
)
def test_bad_options_are_refused_without_the_weights(model, line, cause, capsys):
    assert run(line, model) == 1
    out, err = capsys.readouterr()
    assert cause in err and err.count("\n") == 1 and not out


@pytest.mark.parametrize("insisting", ["", "--any-weights"])
@pytest.mark.parametrize(
    ("model", "layers", "heads", "cause"),
    [("unweighted", 3, 2, "for 3 layers, but unweighted caches 2"), ("tiny", 2, 1, "[1, 32]")],
)
def test_a_profile_of_other_shapes_is_refused_before_any_window(
    model, layers, heads, cause, insisting, contexts, capsys
):
    cache = KVCache(*([torch.ones(heads, 8, 32)] * layers,) * 2)
    random_profile(cache, model=tiny()).save("other")
    assert run(f"--context 64 --profile other {insisting}", model) == 1
    err = capsys.readouterr().err
    assert cause in err and err.count("\n") == 1 and "any-weights" not in err
    assert all(len(ids) < 64 for ids in contexts)


def test_a_profile_of_the_models_shapes_is_measured(capsys):
    random_profile(KVCache(*([torch.ones(2, 8, 32)] * 2,) * 2)).save("own")
    line = "--context 64 --windows 1 --facts 0 --text a.txt --profile own --kl 0.01"
    assert reported(line, capsys)["results"][-1]["method"] == "profile kl 0.01"


@pytest.mark.model
def test_a_real_model_ranks_the_settings_and_finds_facts(capsys):
    line = "--context 96 --windows 1 --text text.svg --facts 4 --error 0.02 --bits 1 --plot a.png"
    assert run(f"{line} --json", "HuggingFaceTB/SmolLM2-135M") == 0
    (found,) = json.loads(capsys.readouterr().out)["contexts"]
    scores = {row["method"]: row for row in found["results"]}
    assert 0 < scores["tkv2 error 0.02"]["kl"] < scores["fp8"]["kl"] < scores["tkv2 bits 1"]["kl"]
    assert scores["tkv2 bits 1"]["top1"] < scores["q8"]["top1"]
    assert scores["tkv2 bits 1"]["ratio"] == pytest.approx(16, rel=0.01)
    assert found["facts"][0]["found"] >= 3 > found["facts"][-1]["found"]
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
