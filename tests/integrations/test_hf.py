"""Conversion between a `KVCache` and transformers' cache, judged by the model's predictions."""

import pytest
import torch
import transformers
from support.caches import ROOT, arrays, rms
from support.configs import TINY
from support.feeding import feed

import kvcodec
from kvcodec import KVCodecError
from kvcodec.integrations import hf

MODEL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def smollm():
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    text = (ROOT / "samples/prompt.txt").read_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    return model, tokenizer(text, return_tensors="pt").input_ids


@pytest.mark.model
def test_a_restored_cache_predicts_like_the_original(smollm, codec, tmp_path):
    model, ids = smollm
    _, past = feed(model, ids[:, :300])
    cache = hf.from_transformers(past, model.config)
    expected, _ = feed(model, ids[:, 300:], past)

    def divergence(**options):
        kvcodec.save(cache, tmp_path / "a.kvc", codec=codec, **options)
        restored = hf.to_transformers(kvcodec.load(tmp_path / "a.kvc"), model.config)
        logp, _ = feed(model, ids[:, 300:], restored)
        agreement = (logp.argmax(-1) == expected.argmax(-1)).float().mean()
        return (expected.exp() * (expected - logp)).sum(-1).mean(), agreement

    kl, agreement = divergence()
    assert kl < 0.005
    assert agreement > 0.93
    assert divergence(error=0.5)[0] > 10 * kl  # so this measure does see damage


@pytest.mark.model
def test_the_sample_is_that_models_cache(smollm, sample):
    model, ids = smollm
    cache = hf.from_transformers(feed(model, ids[:, :256])[1], model.config)
    assert cache.rope == sample.rope
    assert all(rms(a[0], b) < 0.02 for a, b in zip(arrays(cache), arrays(sample), strict=True))


@pytest.fixture
def windowed():
    settings = {"num_hidden_layers": 2, "head_dim": 32, "sliding_window": 16}
    config = transformers.Gemma3TextConfig(
        **TINY | settings, layer_types=["sliding_attention", "full_attention"]
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    return model, torch.randint(3, 16, (2, 50))


@pytest.mark.parametrize("tokens", [9, 16, 40])
@pytest.mark.parametrize("static", [False, True])
def test_a_sliding_window_continues_where_it_was(windowed, tokens, static, codec):
    model, ids = windowed
    past = transformers.StaticCache(config=model.config, max_cache_len=64) if static else None
    cache = hf.from_transformers(feed(model, ids[:, :tokens], past)[1], model.config)
    data = kvcodec.compress(cache, codec=codec, max_error=1e-4)
    logp, _ = feed(
        model, ids[:, tokens:], hf.to_transformers(kvcodec.decompress(data), model.config)
    )
    assert (logp - feed(model, ids)[0][:, tokens:]).abs().max() < 1e-3


def test_caches_that_the_model_cannot_continue_from(windowed):
    model, ids = windowed
    data = kvcodec.compress(hf.from_transformers(feed(model, ids)[1], model.config))
    for options, cause in [
        ({"tokens": (5, 50)}, "layer 1 holds positions 5"),
        ({"tokens": (0, 40)}, "layer 0 holds positions 35"),
        ({"layers": [0]}, "2 layers"),
    ]:
        with pytest.raises(KVCodecError, match=cause):
            hf.to_transformers(kvcodec.decompress(data, **options), model.config)
    with pytest.raises(KVCodecError, match="run the model first"):
        hf.from_transformers(transformers.DynamicCache(config=model.config), model.config)


@pytest.mark.parametrize(
    ("tokens", "kept"),
    [(12, (12, 5)), (50, (15, 20)), (12, (4, 9))],
    ids=["full layer", "beside a wrapped window", "window too"],
)
def test_a_pruned_cache_comes_back_as_it_was(windowed, tokens, kept):
    model, ids = windowed
    past = feed(model, ids[:, :tokens])[1]
    for layer, rows in zip(past.layers, kept, strict=True):
        chosen = torch.randperm(layer.keys.shape[2])[:rows].sort().values
        layer.keys, layer.values = layer.keys[:, :, chosen], layer.values[:, :, chosen]
    data = kvcodec.compress(hf.from_transformers(past, model.config), lossless=True)
    restored = hf.to_transformers(kvcodec.decompress(data), model.config)
    assert torch.equal(feed(model, ids[:, :1], restored)[0], feed(model, ids[:, :1], past)[0])
    with pytest.raises(KVCodecError, match="holds positions"):  # a part is not a pruned cache
        hf.to_transformers(kvcodec.decompress(data, tokens=(2, 11)), model.config)
