import copy
import runpy
import sys
from itertools import pairwise

import pytest
import torch
import transformers
from support import ROOT, assert_same, real, rms
from test_rope import TINY
from test_store import files, flip, opened
from test_transformers import feed

from kvcodec import KVCache, KVCodecError
from kvcodec.integrations import hf
from kvcodec.integrations.hf_store import CachedModel, namespace_of

SETTINGS = TINY | {"num_hidden_layers": 2, "head_dim": 32, "initializer_range": 0.2}
SETTINGS |= {"pad_token_id": 0, "eos_token_id": None}
SLIDING = {"sliding_window": 16}
CONFIGS = {
    "llama": lambda **more: transformers.LlamaConfig(**SETTINGS | more),
    "gemma": lambda: transformers.Gemma3TextConfig(
        **SETTINGS | SLIDING, layer_types=["sliding_attention", "full_attention"]
    ),
    "mistral": lambda: transformers.MistralConfig(**SETTINGS | SLIDING),
}


def tiny(kind="llama", **more):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](**more)).eval()


def prompt(tokens):
    return torch.randint(3, 16, (1, tokens))


def cached_model(model, url, **options):
    return CachedModel(model, url, **{"chunk_tokens": 8, "lossless": True} | options)


def generate(cached, ids, salt=None, **arguments):
    """Gives what the model alone would, and how many tokens were reused."""
    arguments |= {"suppress_tokens": [0]}  # or the next turn would seem to have padding
    arguments |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    ids = ids.to(cached.model.device)
    torch.manual_seed(len(ids[0]))
    expected = cached.model.generate(ids, **arguments)
    torch.manual_seed(len(ids[0]))
    found = cached.generate(input_ids=ids, salt=salt, **arguments)
    assert torch.equal(found.sequences, expected.sequences)
    assert torch.allclose(torch.stack(found.logits), torch.stack(expected.logits), atol=1e-3)
    return found.sequences.cpu(), cached.reused


@pytest.mark.parametrize(("kind", "next_turn"), [("llama", 48), ("gemma", 49), ("mistral", 49)])
def test_prompts_and_answers_are_reused(kind, next_turn, tmp_path, device):
    model, ids = tiny(kind).to(device), prompt(44)
    with cached_model(model, tmp_path) as cached:
        answered, reused = generate(cached, ids)
        assert reused == 0
    with cached_model(copy.deepcopy(model), tmp_path) as cached:
        assert generate(cached, ids)[1] == 40
        assert generate(cached, torch.cat([ids[:, :41], 18 - ids[:, 41:]], 1))[1] == 40
        assert generate(cached, torch.cat([answered, prompt(9)], 1))[1] == next_turn
        assert generate(cached, ids[:, :32])[1] == (31 if kind == "llama" else 0)
        assert generate(cached, ids, salt="another tenant")[1] == 0
        assert generate(cached, ids[:, :1])[1] == 0


@pytest.mark.parametrize("kind", ["gemma", "mistral"])
def test_a_wrapped_window_is_a_hit_only_where_it_was_stored(kind, tmp_path):
    model, ids, caches = tiny(kind), prompt(60), {}
    with opened(tmp_path, chunk_tokens=8, lossless=True) as store:
        past = None
        for done, length in pairwise((0, 10, 32, 37, 39)):
            past = feed(model, ids[:, done:length], past)[1]
            caches[length] = hf.from_transformers(past, model.config, metadata={"a": 1})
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
def test_a_window_needs_all_its_entries(lost, hit, tmp_path):
    model, ids = tiny("gemma"), prompt(60)
    with opened(tmp_path, chunk_tokens=8) as store:
        for length in (24, 45):
            cache = hf.from_transformers(feed(model, ids[:, :length])[1], model.config)
            store.put(ids[:, :length], cache)
        store.flush()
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


def test_rows_that_stay_in_a_window_lose_nothing_over_turns():
    model, ids = tiny("gemma"), prompt(60)
    with opened("memory://", chunk_tokens=8) as store:
        past, done = None, 0
        for length in range(20, 61, 2):
            past = feed(model, ids[:, done:length], past)[1]
            cache = hf.from_transformers(past, model.config)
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
    assert [generate(cached, ids, **mode)[1] for _ in range(2)] == [0, 24]


def test_calls_that_the_store_cannot_serve_go_to_the_model(caplog):
    cached, ids = cached_model(tiny(), "memory://"), prompt(30)
    generate(cached, ids)
    padded, stored = torch.cat([ids[:, :20], 0 * ids[:, :1], ids], 1), cached.store.stats()
    for given, arguments, cause in [
        (torch.cat([ids, ids]), {}, "a batch"),
        (ids, {"attention_mask": (torch.arange(30) > 1).long()[None]}, "padding"),
        (padded, {}, "padding"),
        (ids, {"position_ids": 2 * torch.arange(30)[None]}, "position_ids"),
        (ids, {"use_cache": False}, "use_cache"),
        (ids, {"prompt_lookup_num_tokens": 3}, "prompt_lookup_num_tokens"),
    ]:
        assert generate(cached, given, **arguments)[1] == 0
        assert f"not used with {cause}" in caplog.text
    assert cached.store.stats().tokens_stored == stored.tokens_stored


def test_the_namespace_follows_the_weights_and_not_the_name(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "renamed")
    renamed = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "renamed")
    assert namespace_of(renamed) == namespace_of(model)
    tuned, stretched = copy.deepcopy(model), copy.deepcopy(model)
    tuned.model.layers[1].self_attn.k_proj.weight.data[-1, -1] += 1e-3
    stretched.config.rms_norm_eps *= 2
    assert len({*map(namespace_of, (model, tuned, stretched, renamed.bfloat16()))}) == 4


def test_a_model_that_changes_in_use_misses():
    model, ids = tiny(), prompt(30)
    cached, projection = cached_model(model, "memory://"), model.model.layers[0].self_attn.k_proj

    def require_new():
        assert [bool(generate(cached, ids)[1]) for _ in range(2)] == [False, True]

    require_new()
    with torch.no_grad():
        projection.weight.mul_(2)
    require_new()
    projection.merged_adapters = []  # as PEFT's layers have
    for projection.active_adapters in (["french"], ["legal"]):
        require_new()
    with torch.autocast("cpu"):
        cached.generate(ids, max_new_tokens=1)
    assert cached.reused == 0


def test_rope_that_depends_on_the_length():
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 4.0}
    longrope = {"rope_type": "longrope", "original_max_position_embeddings": 32, **factors}
    model = tiny(rope_parameters={"rope_theta": 1e4, **longrope}, max_position_embeddings=128)
    cached, ids = cached_model(model, "memory://"), prompt(60)
    assert [generate(cached, ids[:, :n])[1] for n in (20, 30, 50, 60)] == [0, 16, 0, 48]
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    cached = cached_model(tiny(rope_parameters=dynamic, max_position_embeddings=32), "memory://")
    cached.generate(ids[:, :20], max_new_tokens=1)
    for _ in range(2):
        cached.generate(ids, max_new_tokens=1)
        assert cached.reused == 0


def test_a_cache_that_cannot_be_coded_does_not_fail_the_request(caplog):
    model = tiny()
    model.model.layers[1].self_attn.v_proj.weight.data[0, 0] = torch.nan
    cached = cached_model(model, "memory://", lossless=False)
    assert cached.generate(prompt(20), max_new_tokens=2).shape == (1, 22)
    assert "not stored: NaN" in caplog.text
    with pytest.raises(KVCodecError, match="causal language model"):
        CachedModel(model.model, "memory://")


@pytest.mark.model
def test_the_sample_reuses_its_first_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["reuse_prefix.py", tmp_path.as_uri()])
    for reused in ("0", "256"):
        runpy.run_path(str(ROOT / "samples/reuse_prefix.py"))
        assert capsys.readouterr().out.splitlines()[-1].startswith(f"{reused} of")
