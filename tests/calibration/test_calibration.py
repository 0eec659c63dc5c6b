"""Calibration, on a tiny random model where any will do, and on a real one for quality."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from support.caches import ROOT
from support.calibration import PROSE, by_bytes, error_between, sliced, tiny_cache, tiny_model
from support.models import tiny
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError, Profile, calibrate, compress, decompress
from kvcodec.calibration import calibrating, curve, importance, observations
from kvcodec.calibration.windows import text_windows
from kvcodec.cli import main
from kvcodec.evaluation import yardstick
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import python_source
from kvcodec.profile import coder

MODEL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def cache():
    return tiny_cache()


def test_refusals():
    for call, cause in [
        (lambda: calibrate(tiny_model(), by_bytes, ["hello"]), "at least 40 tokens"),
        (lambda: calibrate(tiny_model().train(), by_bytes, PROSE), "eval"),
        (lambda: calibrate(tiny_model(), by_bytes, PROSE, preset="tiny"), "preset"),
        (lambda: calibrate(tiny_model(), by_bytes, PROSE, shard=(2, 2)), "rank"),
    ]:
        with pytest.raises(KVCodecError, match=cause):
            call()


def test_arguments_of_the_wrong_kind_are_refused():
    for arguments, cause in [
        ((MODEL, by_bytes, PROSE), "expected a transformers model"),
        ((by_bytes, tiny_model(), PROSE), "expected a transformers model"),
        ((tiny_model(), [PROSE]), "expected the model's tokenizer"),
        ((tiny_model(), None, PROSE), "expected the model's tokenizer"),
        ((tiny_model(), by_bytes, 5), "texts must be strings"),
    ]:
        with pytest.raises(KVCodecError, match=cause):
            calibrate(*arguments)


@pytest.mark.parametrize(("texts", "vocabulary"), [(PROSE, 100), (None, 100), (None, 200)])
def test_a_tokenizer_with_more_tokens_than_the_model_is_refused(texts, vocabulary):
    tokenizer = partial(by_bytes)
    tokenizer.all_special_ids = [255]
    with pytest.raises(KVCodecError, match=f"the model has only {vocabulary} tokens"):
        calibrate(tiny(vocab_size=vocabulary), tokenizer, texts, windows=1)


@pytest.mark.parametrize("texts", [PROSE, None], ids=["given", "its own"])
def test_a_model_that_holds_too_few_tokens_is_named_as_the_cause(texts):
    for model, cause in [
        (tiny(vocab_size=256, max_position_embeddings=32), "context has only 32"),
        (tiny(vocab_size=256, max_position_embeddings=32), "context has only 32"),
    ]:
        with pytest.raises(KVCodecError, match=cause):
            calibrate(model, by_bytes, texts)


@pytest.mark.parametrize(("shard", "head"), [((0, 2), 0), ((1, 2), 1), ((2, 4), 1)])
def test_each_rank_has_a_profile_of_its_own_heads(cache, shard, head, device):
    own = calibrate(
        tiny_model().to(device), by_bytes, python_source("heapq.py"), windows=6, shard=shard
    )

    def error_for(head):
        part = KVCache(*([x[:, head : head + 1] for x in xs] for xs in (cache.keys, cache.values)))
        return error_between(decompress(compress(part, profile=own, bits=3), profile=own), part)

    assert error_for(head) < 0.8 * error_for(1 - head)


def test_without_text_the_model_writes_its_own(cache):
    def tokenizer(text, **_):
        return by_bytes(text)

    tokenizer.all_special_ids = list(range(128, 256))
    tokenizer.decode = lambda ids, **_: bytes(ids.tolist()).decode()
    steps = []
    own = calibrate(tiny_model(), tokenizer, windows=5, progress=lambda n, of: steps.append(n / of))
    assert (len(steps), steps[-1], sorted(steps)) == (5 + 7 + 4, 1, steps)
    back = decompress(compress(cache, profile=own, bits=4), profile=own)
    assert error_between(back, cache) < 0.2


def test_kl_is_measured_on_unseen_windows(caplog):
    model, text = Model(tiny_model(), by_bytes), python_source("heapq.py")
    profile = calibrate(model.model, by_bytes, text[:9000], windows=4)
    assert profile.info().windows == (4, 4) and not caplog.records
    others = yardstick.windows_of(model, [text[9000:]], 320, 6)
    for kl in (0.004, 0.03):
        method = {"profile": yardstick.compressed(profile=profile, kl=kl)}
        assert 0.5 * kl < yardstick.evaluate(model, others, 256, method)[0].kl < 1.5 * kl


def test_no_window_is_both_fitted_on_and_measured_on(monkeypatch):
    contexts, prefill = [], Model.prefill
    monkeypatch.setattr(
        Model, "prefill", lambda self, ids: contexts.append(ids[0].tolist()) or prefill(self, ids)
    )
    calibrate(tiny_model(), by_bytes, python_source("heapq.py")[:1000], windows=2)
    assert len(contexts) == len(set(map(tuple, contexts))) == 3


def test_a_ranks_curve_counts_the_harm_of_all_ranks(cache, monkeypatch):
    heads = KVCache(*([x[:, :1] for x in xs] for xs in (cache.keys, cache.values)))
    divergences = iter([0, 0.01, 0.02, 0.04, 0.08])
    monkeypatch.setattr(curve, "divergence", lambda *_: next(divergences))
    model = Model(tiny_model(), by_bytes)
    windows = [model.tokens(PROSE)[:, :48]]
    found = curve.measure(model, random_profile(heads), windows, 40, (0, 2), lambda *_: None)
    assert [kl for _, kl in found.points] == [0.02, 0.04, 0.08, 0.16]


def test_the_curve_of_a_robust_model_goes_on_to_coarser_steps(cache, monkeypatch):
    divergences = iter([0, *(1e-4 * 4**n for n in range(9))])
    monkeypatch.setattr(curve, "divergence", lambda *_: next(divergences))
    model = Model(tiny_model(), by_bytes)
    windows = [model.tokens(PROSE)[:, :48]]
    found = curve.measure(model, random_profile(cache), windows, 40, (0, 1), lambda *_: None)
    assert found.points[-1] == [16, pytest.approx(0.1024)]


@pytest.mark.parametrize(
    ("heads", "floors"), [([1, 2, 3, 34], [1]), ([1, 2, 3, 394], [10, 0.2]), ([0, 0, 0, 40], [1])]
)
def test_a_second_floor_is_tried_only_if_a_few_heads_make_up_the_mean(heads, floors):
    seen = observations.Observations((0, 1))
    seen.fisher = list((torch.tensor(heads)[:, None, None] * torch.eye(3)).split(2))
    assert calibrating.floors_to_try(seen) == pytest.approx(floors)


@pytest.mark.parametrize("order", [1, -1])
def test_a_few_dominant_heads_do_not_set_the_floor_for_all(order, monkeypatch):
    model, text, floors = tiny_model(), python_source("heapq.py")[:4000], calibrating.floors_to_try
    attention = model.model.layers[3].self_attn
    with torch.no_grad():  # The predictions stay the same, but this layer's values become tiny.
        attention.v_proj.weight /= 256
        attention.o_proj.weight *= 256
    cache, steps = Model(model, by_bytes).prefill(by_bytes(PROSE[:256]).input_ids), []

    def size_with(chosen):
        monkeypatch.setattr(calibrating, "floors_to_try", lambda seen: floors(seen)[chosen])
        profile = calibrate(model, by_bytes, text, windows=4, progress=lambda n, _: steps.append(n))
        return len(compress(cache, profile=profile))

    best = size_with(slice(None, None, order))
    assert steps == sorted(steps) and steps[-1] == 1000
    assert best < 0.9 * size_with(slice(1))


@pytest.mark.parametrize(("characters", "windows"), [(400, (1, 0)), (2000, (4, 2))])
def test_too_little_text_is_said(characters, windows, caplog):
    profile = calibrate(tiny_model(), by_bytes, python_source("shutil.py")[-characters:])
    assert profile.info().windows == windows and "too little text" in caplog.text


@pytest.mark.parametrize(
    "texts",
    [[PROSE[:333]] * 30, " \n" * 5000, PROSE[:1280] + "ab" * 2000],
    ids=["copies", "whitespace", "a loop after the fitted windows"],
)
def test_text_that_repeats_itself_is_too_little(texts, caplog):
    profile = calibrate(tiny_model(), by_bytes, texts, windows=4)
    assert profile.info().windows == (4, 0) and "too little text" in caplog.text


def test_unseen_windows_come_from_the_ends_of_the_texts():
    texts = ["".join(letter * 320 for letter in letters) for letters in ("abcdefghij", "klmnopqrs")]
    fitted, unseen = text_windows(Model(tiny_model(), by_bytes), texts, 3)
    assert [bytes(ids[0, 0].item() for ids in each) for each in (fitted, unseen)] == [
        b"akb",
        b"sjri",
    ]


def test_the_network_gives_important_tokens_finer_steps():
    rows = torch.randn(4000, 512)
    rows += 2 * (is_important := torch.rand(4000) < 0.1)[:, None] * torch.randn(512)
    observed = torch.where(is_important, 30, 1) * torch.randn(4000).square()
    observed[::9] = torch.nan
    weights = importance.train(rows - rows.mean(0), observed).weights(rows - rows.mean(0))
    assert weights[is_important].min() > 1.3 * weights[~is_important].max()


def test_calibration_holds_a_bounded_sample(monkeypatch):
    model = Model(tiny_model(), by_bytes)
    monkeypatch.setattr(observations, "KEPT_ROWS", 100)
    seen, snapshots = observations.Observations((0, 1)), []
    with torch.inference_mode():
        windows = yardstick.windows_of(model, [PROSE], 200, 4)
    for ids in windows:
        seen.add(model, ids, 160)
        snapshots.append(seen.rows[0].clone())
    assert [len(rows) for rows in snapshots] == [100] * 4
    assert 10 < (snapshots[2] != snapshots[3]).any(1).sum() < 40  # a quarter are the last window's


@pytest.fixture(scope="module")
def real_profile(tmp_path_factory):
    """From little text, through the CLI."""
    folder = tmp_path_factory.mktemp("profile")
    (folder / "a.txt").write_text(python_source("argparse.py"))
    (folder / "b.txt").write_text(
        python_source("pydoc_data/topics.py").replace("\\n'", "").replace("   '", "")
    )
    texts, out = [str(folder / name) for name in ("a.txt", "b.txt")], str(folder / "profile")
    assert main(["calibrate", "--model", MODEL, "--windows", "4", "--text", *texts, out]) == 0
    return out


@pytest.mark.model
def test_the_cli_with_a_profile(real_profile, tmp_path, capsys):
    sample, kvc, out = (
        ROOT / "samples/smollm2-135m.safetensors",
        tmp_path / "a.kvc",
        tmp_path / "a.npz",
    )
    capsys.readouterr()
    assert main(["compress", str(sample), str(kvc), "--profile", real_profile, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ratio"] > 7
    assert main(["decompress", str(kvc), str(out)]) == 1
    assert "--profile" in capsys.readouterr().err
    assert main(["decompress", str(kvc), str(out), "--profile", real_profile]) == 0
    assert kvcodec.load(out).tokens == 256


@pytest.mark.model
def test_a_gpu_makes_room_for_the_bits_that_a_real_cache_takes(real_profile, sample):
    """A batch that outgrows its heap is coded again, which doubles the time of a save."""
    profile = Profile.load(real_profile)
    for kl in (0.0005, 0.004, 0.03, 0.2):
        bits = kvcodec.info(compress(sample, profile=profile, kl=kl)).bits_per_value
        assert 1.2 * bits < coder._rate(profile.step_for(kl)).likely_bits < 2 * bits + 0.3


@pytest.mark.model
def test_unlike_text_costs_bits_but_does_not_collapse(real_profile):
    model, profile = Model.load(MODEL, "cpu"), Profile.load(real_profile)
    numbers = np.random.default_rng(0).integers(10**6, size=99)
    texts = {
        "alike": python_source("shutil.py")[9000:12000],
        "prose": PROSE,
        "digits": " ".join(map(str, numbers)),
        "greek": "Ο μύλος της παλίρροιας γεμίζει δύο φορές την ημέρα, όταν ανεβαίνει η θάλασσα. "
        "Ο μυλωνάς περιμένει τρεις ώρες, ανοίγει την πόρτα του νερού και αλέθει το σιτάρι μέχρι "
        "να αδειάσει η λίμνη. Τον χειμώνα οι καταιγίδες σπάνε συχνά τον τοίχο, και το χωριό "
        "ολόκληρο κουβαλά πέτρες για να τον ξαναχτίσει πριν από την άνοιξη.",
    }
    methods = {
        "default": yardstick.compressed(profile=profile),
        # One short window's KL varies twofold with the rounding, so the two must be far apart.
        "finer": yardstick.compressed(profile=profile, kl=0.00002),
    }
    bits = {}
    for name, text in texts.items():
        windows = yardstick.windows_of(model, [text], 256, 1)
        default, finer = yardstick.evaluate(model, windows, 192, methods)
        bits[name] = default.bits_per_value
        as_small = {"no profile": yardstick.compressed(bits=bits[name])}
        (plain,) = yardstick.evaluate(model, windows, 192, as_small)
        # A collapse would be damage that finer steps do not mend, or worse than having no profile.
        assert default.kl < plain.kl / 1.5
        assert finer.kl < default.kl / 20
    # Digits and Greek have few distinct tokens, which mixing makes cheap.
    assert bits["alike"] < bits["prose"] and max(bits.values()) < 2

    near = sliced(model.prefill(model.tokens(PROSE)[:, :200]), 4, 200)
    plain = [near.rope.rotate(x.float().numpy(), start=4, inverse=True) for x in near.keys]
    turned = [near.rope.rotate(x, start=10**6) for x in plain]
    far = KVCache([torch.from_numpy(x).bfloat16() for x in turned], near.values, start=10**6)
    data = [compress(cache, profile=profile) for cache in (near, far)]
    backs = [decompress(each, profile=profile) for each in data]
    assert len(data[1]) == pytest.approx(len(data[0]), rel=0.05)
    assert error_between(backs[1], far) == pytest.approx(error_between(backs[0], near), rel=0.1)
