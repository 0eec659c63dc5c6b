"""Models with windows, states and sparse attention in transformers, beside the plain model."""

import copy
import functools

import pytest
import torch
import transformers
from support.calibration import PROSE, by_bytes
from support.feeding import feed
from support.hybrids import FAMILIES, STATES, hybrid
from support.models import cached_model, generate, prompt
from support.padding import joined
from support.stores import files, flip

import kvcodec
from kvcodec import KVCodecError
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.yardstick import compressed, evaluate, fixed_width
from kvcodec.integrations import hf
from kvcodec.store.entry import HEADER_BYTES

WITH_STATES = (*STATES, "deepseek_v4", "falcon_h1")
model_of = functools.cache(hybrid)


def questions(count, document=43):
    shared = prompt(document)
    return [joined(shared, torch.tensor([[3 + n]]), prompt(11)) for n in range(count)]


@pytest.mark.parametrize("family", [*FAMILIES, "falcon_h1"])
def test_a_model_goes_on_from_its_compressed_cache(family):
    model, ids = model_of(family), prompt(50).expand(2, -1) + torch.tensor([[0], [20]])
    expected, past = feed(model, ids)[0][:, 37:], feed(model, ids[:, :37])[1]
    cache = hf.from_transformers(past, model.config)
    feed(model, ids[:, 37:], past)  # This overwrites the model's own states.
    back = kvcodec.decompress(kvcodec.compress(cache, lossless=True))
    for _ in range(2):  # Nor may going on change the cache that it started from.
        found = feed(model, ids[:, 37:], hf.to_transformers(back, model.config))[0]
        assert (found - expected).abs().max() < 1e-3
    if back.exact_layouts():
        back.states, back.exact_rows = {}, {}
        with pytest.raises(KVCodecError, match="keeps a state or an index"):
            hf.to_transformers(back, model.config)


@pytest.mark.parametrize("family", [*FAMILIES, "falcon_h1"])
def test_a_lossless_hit_gives_the_plain_models_logits(family, tmp_path, device):
    model, asked = hybrid(family).to(device), questions(3)
    ask = functools.partial(generate, max_new_tokens=3)
    with cached_model(model, tmp_path) as cached:
        reused = [ask(cached, each)[1] for each in asked]
        assert reused == [0, 0 if family in WITH_STATES else 40, 40]
        keeps_answers = cached._check.keeps_answers
    with cached_model(model, tmp_path) as cached:  # after a restart
        answered, reused = ask(cached, asked[2])
        assert reused == (54 if family not in WITH_STATES else 48 if keeps_answers else 53)
        turn = joined(answered, prompt(5))
        assert ask(cached, turn)[1] == (57 if keeps_answers else 53)
        cached.store.flush()
        flip(files(tmp_path)[6])  # the sixth chunk
        assert ask(cached, turn)[1] <= 40 or family == "deepseek_v4"  # It needs only its window.
        assert ask(cached, turn, num_beams=2)[1] >= 56
        assert cached.bypassed is None


@pytest.mark.parametrize("family", ["gpt_oss", "lfm2", "deepseek_v32"])
def test_a_prompt_that_is_shorter_than_a_chunk_hits(family):
    cached, ids = cached_model(model_of(family), "memory://", chunk_tokens=256), prompt(20)
    answered, _ = generate(cached, ids)
    assert [generate(cached, each)[1] for each in (ids, joined(answered, prompt(4)))] == [19, 25]


def test_a_state_every_so_many_tokens_makes_the_second_question_a_hit():
    cached = cached_model(model_of("lfm2"), "memory://", state_interval=16)
    assert [generate(cached, each)[1] for each in questions(3)] == [0, 32, 40]
    with pytest.raises(KVCodecError, match="state_interval must be"):
        cached_model(model_of("lfm2"), "memory://", state_interval=0)


def test_states_are_kept_only_where_they_will_be_used(tmp_path):
    with cached_model(model_of("lfm2"), tmp_path) as cached:
        for each in questions(3):
            generate(cached, each)
    bodies = (path.read_bytes()[HEADER_BYTES:] for path in files(tmp_path))
    described = (kvcodec.info(body) for body in bodies if body)
    assert sorted(each.start for each in described if each.states) == [40, 48, 48, 48, 60, 60, 60]


def test_a_model_that_drops_its_state_in_a_prefill_is_caught_by_experiment():
    forgetful = hybrid("lfm2")
    convolution = forgetful.model.layers[0].conv

    def forget(forward, hidden_states, *arguments, **keywords):
        past = keywords.get("cache") or keywords.get("past_key_values")
        if hidden_states.shape[1] > 1 and past.layers[0].conv_states[0] is not None:
            past.layers[0].conv_states[0].zero_()
        return forward(hidden_states, *arguments, **keywords)

    convolution.forward = functools.partial(forget, convolution.forward)
    for model in (forgetful, hybrid("jamba")):
        cached, ids = cached_model(model, "memory://"), prompt(30)
        assert [generate(cached, ids)[1] for _ in range(2)] == [0, 0]
        assert "prefill in two parts differs" in cached.bypassed


def test_a_model_whose_decoding_is_not_its_prefill_keeps_prompts_but_no_answers():
    model = hybrid("lfm2")
    convolution = model.model.layers[0].conv
    forward = convolution.forward
    convolution.forward = lambda hidden_states, **keywords: forward(
        hidden_states * (1.1 if hidden_states.shape[1] == 1 else 1), **keywords
    )
    cached, ids = cached_model(model, "memory://"), prompt(35)
    answered, _ = generate(cached, ids)
    assert [generate(cached, each)[1] for each in (ids, joined(answered, prompt(4)))] == [32, 32]


@pytest.mark.skipif(transformers.__version__ < "5.27", reason="its cache does not count tokens")
def test_a_model_without_attention_has_only_states():
    cached, ids = cached_model(hybrid("mamba2"), "memory://", lossless=False, bits=4), prompt(30)
    assert [generate(cached, ids)[1] for _ in range(2)] == [0, 24]


def test_a_model_without_attention_is_not_calibrated():
    with pytest.raises(KVCodecError, match="no attention layer"):
        kvcodec.calibrate(hybrid("mamba2"), by_bytes, [PROSE])


@pytest.mark.parametrize("family", ["granitemoehybrid", "deepseek_v32"])
def test_a_cache_that_lacks_any_one_of_its_exact_arrays_is_refused(family):
    model = model_of(family)
    past = feed(model, prompt(20))[1]
    for array in hf.from_transformers(past, model.config).exact_layouts():
        cache = hf.from_transformers(past, model.config)
        del getattr(cache, array.kind)[array.name]
        with pytest.raises(KVCodecError, match="keeps a state or an index"):
            hf.to_transformers(cache, model.config)


@pytest.mark.parametrize("change", ["going on", "reordering"])
def test_a_recording_that_the_cache_has_left_behind_is_refused(change):
    model, ids = model_of("gemma3_text"), prompt(40).expand(2, -1) + torch.tensor([[0], [20]])
    past = transformers.DynamicCache(config=model.config)
    with hf.Recording(past) as recording:
        feed(model, ids[:, :30], past)
    if change == "going on":
        feed(model, ids[:, 30:], past)
    else:
        past.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(KVCodecError, match="the recording did not follow"):
        hf.from_transformers(past, model.config, recording=recording)


def test_a_copy_that_is_made_during_a_recording_is_independent():
    model, ids = model_of("gemma3_text"), prompt(40)
    past = feed(model, ids[:, :30])[1]
    with hf.Recording(past):
        other = copy.deepcopy(past)
    feed(model, ids[:, 30:], other)
    lengths = [{layer.get_seq_length() for layer in each.layers} for each in (past, other)]
    assert lengths == [{30}, {40}]


def test_a_recording_has_all_tokens_and_leaves_the_cache_as_it_was():
    model, ids = model_of("gemma3_text"), prompt(40)
    past = feed(model, ids[:, :5])[1]
    with hf.Recording(past) as recording:
        logits = joined(*(feed(model, part, past)[0] for part in ids[:, 5:].split(17, 1)))
    assert (logits - feed(model, ids)[0][:, 5:]).abs().max() < 1e-3
    assert "update" not in vars(past.layers[0])
    cache = hf.from_transformers(past, model.config, recording=recording)
    unbounded = feed(model, ids, transformers.DynamicCache())[1]
    assert (cache.start, cache.window) == (0, [12, None, 12, None])
    assert torch.allclose(cache.keys[2], unbounded.layers[2].keys, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_profiles_and_mixing_serve_the_attention_layers(family):
    model = hybrid(family, max_position_embeddings=160)
    profile = kvcodec.calibrate(model, by_bytes, [PROSE], windows=2)
    methods = {"q4_0": fixed_width("q4_0"), "profile": compressed(profile=profile)}
    methods["mix"] = compressed(mix=True, error=0.02)
    window = by_bytes(PROSE[700:860]).input_ids
    coarse, *others = evaluate(Model(model, by_bytes), [window], 128, methods)
    assert all(0 < each.kl < max(coarse.kl, 0.02) for each in others)
    cached, asked = (
        cached_model(model, "memory://", lossless=False, chunk_tokens=32, profile=profile),
        questions(3, 70),
    )
    for ids in asked:
        cached.generate(ids, max_new_tokens=2)
    assert (cached.reused, cached.bypassed) == (64, None)
