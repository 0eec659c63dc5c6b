"""`CachedModel` reuses stored prefixes, and answers as the plain model does."""

import copy
import gc
import runpy
import sys
import weakref
from itertools import pairwise

import pytest
import torch
import transformers
from support.caches import ROOT, assert_same, real, rms
from support.feeding import feed
from support.models import cached_model, generate, prompt, tiny
from support.stores import files, flip, opened

from kvcodec import CodingOptions, KVCache, KVCodecError
from kvcodec.integrations import hf
from kvcodec.integrations.hf_store import CachedModel


@pytest.mark.parametrize("kind", ["llama", "gemma", "mistral"])
def test_prompts_and_answers_are_reused(kind, tmp_path, device):
    model, ids = tiny(kind).to(device), prompt(44)
    with cached_model(model, tmp_path) as cached:
        answered, reused = generate(cached, ids)
        assert reused == 0
    with cached_model(copy.deepcopy(model), tmp_path) as cached:
        assert generate(cached, ids)[1] == 43
        assert generate(cached, torch.cat([ids[:, :41], 18 - ids[:, 41:]], 1))[1] == 40
        assert generate(cached, torch.cat([answered, prompt(9)], 1))[1] == 49
        assert generate(cached, ids[:, :32])[1] == 31
        assert generate(cached, ids, salt="another tenant")[1] == 0
        assert generate(cached, ids[:, :1])[1] == 0


def undeclared(model, past, **fields):
    """Returns a cache whose windows show only in its starts, as in release 0.1.0's programs."""
    cache = hf.from_transformers(past, model.config, **fields)
    cache.window = None
    return cache


@pytest.mark.parametrize("kind", ["gemma", "mistral"])
def test_an_undeclared_window_is_a_hit_only_where_it_was_stored(kind, tmp_path):
    model, ids, caches = tiny(kind), prompt(60), {}
    with opened(tmp_path, chunk_tokens=8, lossless=True) as store:
        past = None
        for done, length in pairwise((0, 10, 32, 37, 39)):
            past = feed(model, ids[:, done:length], past)[1]
            caches[length] = undeclared(model, past, metadata={"a": 1})
            store.put(ids[:, :length], caches[length])
        store.flush()
        for asked, hit in [(31, 8), (32, 32), (36, 32), (38, 37), (39, 39), (60, 39)]:
            assert store.lookup(ids[:, :asked]) == store.lookup(ids, end=asked) == hit
            back = store.get(ids[:, :asked])
            if hit > 8:
                assert_same(back, caches[hit])
            logp, _ = feed(model, ids[:, hit:], hf.to_transformers(back, model.config))
            assert (logp - feed(model, ids)[0][:, hit:]).abs().max() < 1e-3
        assert store.lookup(torch.cat([ids[:, :36], 18 - ids[:, 36:]], 1)) == 32
        assert store.lookup(ids, shards=[None, 1]) == 0
        assert store.get_into(ids, *torch.zeros(2, 2, *caches[10].keys[0].shape)) == 8


@pytest.mark.parametrize(("lost", "hit"), [("window", 24), ("part", 24), ("first part", 0)])
def test_an_undeclared_window_needs_all_its_entries(lost, hit, tmp_path):
    model, ids = tiny("gemma"), prompt(60)
    with opened(tmp_path, chunk_tokens=8) as store:
        for length in (24, 45):
            cache = undeclared(model, feed(model, ids[:, :length])[1])
            store.put(ids[:, :length], cache)
            store.flush()  # A file that is still queued would keep the first put's time of use.
        flip(files(tmp_path)[{"first part": 0, "part": 4, "window": 6}[lost]])
        back = store.get(ids)
        assert (back.tokens if back else 0) == store.lookup(ids) == hit


def test_windows_of_several_sizes_wrap_one_after_another():
    layers, ids = [real(1, 64, 32, skip=32 * i) for i in range(3)], list(range(64))
    with opened("memory://", chunk_tokens=8, lossless=True) as store:
        store.put(ids[:8], KVCache([x[None, :, :8] for x in layers]))
        for length, starts in [(20, [10, 0, 0]), (60, [50, 30, 0])]:
            rows = [x[:, start:length] for x, start in zip(layers, starts, strict=True)]
            store.put(ids[:length], KVCache(rows, start=starts))
            assert_same(store.get(ids), KVCache(rows, start=starts))


def test_rows_that_stay_in_an_undeclared_window_lose_nothing_over_turns():
    model, ids = tiny("gemma"), prompt(60)
    with opened("memory://", chunk_tokens=8) as store:
        past, done = None, 0
        for length in range(20, 61, 2):
            past = feed(model, ids[:, done:length], past)[1]
            cache = undeclared(model, past)
            store.put(ids[:, :length], cache)
            back, done = store.get(ids), length
            assert torch.equal(back.keys[0], cache.keys[0])
            past = hf.to_transformers(back, model.config)
        exact = hf.from_transformers(feed(model, ids)[1], model.config).values[1]
        assert 0 < rms(back.values[1], exact) < 0.1 * exact.std()


@pytest.mark.parametrize("kind", ["llama", "gemma"])
@pytest.mark.parametrize("mode", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}])
def test_several_continuations(kind, mode):
    cached, ids = cached_model(tiny(kind), "memory://"), prompt(30)
    assert generate(cached, prompt(5), **mode)[1] == 0
    assert [generate(cached, ids, **mode)[1] for _ in range(2)] == [0, 29]


def test_calls_that_the_store_cannot_serve_go_to_the_model(caplog):
    cached, ids = cached_model(tiny(), "memory://"), prompt(30)
    generate(cached, ids)
    padded, stored = torch.cat([ids[:, :20], 0 * ids[:, :1], ids], 1), cached.store.stats()
    for given, arguments, cause in [
        (ids, {"attention_mask": (torch.arange(30) != 1).long()[None]}, "padding inside"),
        (padded, {}, "padding"),
        (ids, {"position_ids": 2 * torch.arange(30)[None]}, "position_ids"),
        (ids, {"use_cache": False}, "use_cache"),
        (ids, {"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
    ]:
        assert generate(cached, given, **arguments)[1] == 0
        assert f"not used with {cause}" in caplog.text
        assert cached.bypassed.startswith(cause)
    assert cached.store.stats().tokens_stored == stored.tokens_stored
    assert (generate(cached, ids)[1], cached.bypassed) == (29, None)


@pytest.mark.parametrize("field", ["hidden_states", "attentions"])
@pytest.mark.parametrize("where", ["argument", "given config", "model's config"])
def test_outputs_for_each_token_cover_the_whole_prompt(field, where):
    model, ids, asked = tiny(attn_implementation="eager"), prompt(30), {f"output_{field}": True}
    cached = cached_model(model, "memory://")
    generate(cached, ids)
    asked |= {"return_dict_in_generate": True, "max_new_tokens": 1}
    if where == "given config":
        asked = {"generation_config": transformers.GenerationConfig(**asked)}
    elif where == "model's config":
        model.generation_config, asked = transformers.GenerationConfig(**asked), {}
    assert cached.generate(ids, **asked)[field][0][0].shape[-2] == 30
    assert cached.bypassed == f"output_{field}"


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_longrope_keeps_short_and_long_prompts_apart(kind, tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 4.0}
    trained = {"original_max_position_embeddings": 32}
    longrope = {"rope_type": "longrope", "rope_theta": 1e4} | trained | factors
    model = tiny(kind, rope_parameters=longrope, max_position_embeddings=128, **trained)
    ids = prompt(60)
    with cached_model(model, tmp_path) as cached:
        # The answer to 30 tokens runs past the trained length, and changes the RoPE.
        lengths = (20, 30, 30, 35, 50, 60, 26)
        assert [generate(cached, ids[:, :n])[1] for n in lengths] == [0, 19, 29, 0, 35, 50, 24]
        assert generate(cached, ids, num_beams=2)[1] == 59
    with cached_model(model, tmp_path) as cached:  # with the long frequencies in its buffer
        assert generate(cached, ids)[1] == 59


def test_dynamic_rope_is_served_below_its_trained_length():
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    model, ids = tiny(rope_parameters=dynamic, max_position_embeddings=32), prompt(60)
    cached = cached_model(model, "memory://")
    assert [generate(cached, ids[:, :30])[1] for _ in range(2)] == [0, 29]
    for tokens in (60, 32):  # at 32, the frequencies are still those of the call before
        cached.generate(ids[:, :tokens], max_new_tokens=1)
        assert "RoPE depends on its length" in cached.bypassed
    assert [generate(cached, ids[:, :20])[1] for _ in range(2)] == [16, 19]


def test_the_result_has_the_form_that_was_asked_for():
    model, ids = tiny(), prompt(20)
    cached, config = cached_model(model, "memory://"), transformers.GenerationConfig(max_length=23)
    for arguments in ({"max_length": 23, "past_key_values": None}, {"generation_config": config}):
        found = cached.generate(ids, **arguments)
        assert torch.equal(found, model.generate(ids, max_length=23))
    assert (cached.reused, config.return_dict_in_generate) == (19, None)


def test_a_cache_that_cannot_be_coded_does_not_fail_the_request(caplog):
    model = tiny()
    model.model.layers[1].self_attn.v_proj.weight.data[0, 0] = torch.nan
    cached = cached_model(model, "memory://", lossless=False)
    assert cached.generate(prompt(20), max_new_tokens=2).shape == (1, 22)
    assert "not stored: NaN" in caplog.text
    with pytest.raises(KVCodecError, match="causal language model"):
        CachedModel(model.model, "memory://")


def test_options_and_keywords_open_the_same_store(tmp_path):
    model, ids, options = tiny(), prompt(20), CodingOptions(lossless=True)
    with cached_model(model, tmp_path) as cached:
        generate(cached, ids)
    with CachedModel(model, tmp_path, chunk_tokens=8, options=options) as cached:
        assert cached.store.options is options
        assert generate(cached, ids)[1] == 19


@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_dropping_it_frees_its_store_and_leaves_the_model_as_it_was(kind):
    def hooks():
        modules = [*model.modules()]
        return [(dict(each._forward_pre_hooks), dict(each._forward_hooks)) for each in modules]

    model, ids = tiny(kind).bfloat16(), prompt(40)
    model.model.norm.register_forward_hook(lambda *_: None)
    before, cached = hooks(), cached_model(model, "memory://")
    for _ in range(2):
        cached.generate(ids, max_new_tokens=2)
    assert cached.reused
    cached.store.flush()
    owned = [weakref.ref(each) for each in (cached, cached.store, cached._check, cached._hooks)]
    del cached
    gc.collect()
    assert not any(each() for each in owned)
    assert hooks() == before
    weight, model = weakref.ref(model.lm_head.weight), None
    gc.collect()
    assert weight() is None


@pytest.mark.model
def test_the_sample_reuses_its_first_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["reuse_prefix.py", tmp_path.as_uri()])
    for is_hit in (False, True):
        runpy.run_path(str(ROOT / "samples/reuse_prefix.py"))
        reused, _, length, *_ = capsys.readouterr().out.splitlines()[-1].split()
        assert int(reused) == (int(length) - 1) * is_hit
