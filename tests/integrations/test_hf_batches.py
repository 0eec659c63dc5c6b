"""`CachedModel` serves batches, and each row shares its entries with the same prompt alone."""

import pytest
import torch
import transformers
from support.hybrids import hybrid
from support.models import cached_model, generate, prompt, tiny
from support.padding import batch, joined, qwen2_vl

MODELS = {
    "llama": tiny,
    "windows": lambda: tiny("gemma"),
    "absolute positions": lambda: tiny("gpt2"),
    "rope_deltas": qwen2_vl,
    "states": lambda: hybrid("lfm2"),
    "an indexer": lambda: hybrid("deepseek_v32", num_hidden_layers=2),
}


def ask(cached, *prompts, side="left", **arguments):
    """Returns the sequences, and each row's hit. They must be those of the plain model."""
    ids, mask = batch(prompts, side=side)
    arguments = {"attention_mask": mask.to(cached.device), "max_new_tokens": 3} | arguments
    sequences, reused = generate(cached, ids, **arguments)
    assert reused == sum(cached.reused_by_row)
    return sequences, cached.reused_by_row


@pytest.mark.parametrize("name", MODELS)
def test_rows_share_entries_with_prompts_alone(name, device):
    cached = cached_model(MODELS[name]().to(device), "memory://")
    long, short, new, single = prompt(41), prompt(17), prompt(26), prompt(1)
    answered, reused = ask(cached, long, short)
    assert (reused, cached.bypassed) == ([0, 0], None)
    assert ask(cached, short)[1] == [16]
    assert ask(cached, joined(answered[1:, 24:], prompt(4)))[1] == [19]
    # The first row's hit ends long before the second's, and the last two have none.
    assert ask(cached, joined(long[:, :16], prompt(30)), short, new, single)[1][1:] == [16, 0, 0]
    assert cached.reused_by_row[0] == (0 if name == "states" else 16)
    assert ask(cached, new)[1] == [24 if name == "states" else 25]
    assert ask(cached, long, long)[1] == [40, 40]
    assert ask(cached, short, long, num_beams=2)[1] == [16, 40]


def test_a_batch_computes_only_what_no_row_has_and_a_miss_takes_one_pass():
    model, shapes = tiny(), []
    cached, known = cached_model(model, "memory://"), [prompt(30), prompt(20)]
    ask(cached, prompt(40), prompt(9))
    forward = model.model.embed_tokens.forward
    model.model.embed_tokens.forward = lambda ids: shapes.append(list(ids.shape)) or forward(ids)
    ask(cached, prompt(40), prompt(9))  # The check runs again, for the new `forward`.
    for prompts, expected in [
        (known, [[2, 30]]),
        (known, [[2, 1]]),
        ([joined(known[0], prompt(5)), prompt(12)], [[1, 7], [2, 5]]),
    ]:
        shapes.clear()
        ids, mask = batch(prompts)
        cached.generate(ids, attention_mask=mask, max_new_tokens=1)
        assert shapes == expected


@pytest.mark.parametrize(("name", "pad_is_eos"), [("windows", False), ("states", True)])
def test_a_row_that_finishes_early_is_stored_without_the_padding_after_it(name, pad_is_eos):
    cached, prompts, eos = cached_model(MODELS[name](), "memory://"), [prompt(19), prompt(27)], 2

    def finish_first_row(ids, scores):
        scores[:, eos] = -torch.inf
        scores[0, eos] = torch.inf if ids.shape[1] == 29 else -torch.inf
        return scores

    arguments = {"eos_token_id": eos, "pad_token_id": eos * pad_is_eos, "max_new_tokens": 7}
    answered, _ = ask(cached, *prompts, logits_processor=[finish_first_row], **arguments)
    assert answered[0, 29:].tolist() == [eos] + [eos * pad_is_eos] * 4
    turns = [joined(answered[:1, 8:30], prompt(5)), joined(answered[1:], prompt(3))]
    assert ask(cached, *turns)[1] == [21, 33]


def test_samples_of_each_prompt_store_the_prompts():
    cached, prompts = cached_model(tiny(), "memory://"), [prompt(19), prompt(27)]
    several = {"do_sample": True, "num_return_sequences": 2}
    assert [ask(cached, *prompts, **several)[1] for _ in range(2)] == [[0, 0], [18, 26]]


def test_padding_is_inferred_as_generate_infers_it():
    cached, prompts = cached_model(tiny(), "memory://"), [prompt(19), prompt(27)]
    ask(cached, *prompts)
    assert ask(cached, *prompts, attention_mask=None)[1] == [18, 26]
    # A pad token that is also an EOS counts as a real token.
    assert ask(cached, *prompts, attention_mask=None, eos_token_id=0)[1] == [0, 26]


def test_padding_on_the_right_is_served_where_nothing_slides_or_recurs():
    cached, prompts = cached_model(tiny(), "memory://"), [prompt(19), prompt(27)]
    assert [ask(cached, *prompts, side="right")[1] for _ in range(2)] == [[0, 0], [19, 26]]
    assert ask(cached, prompts[0])[1] == [18]
    cached = cached_model(tiny("gemma"), "memory://")
    ask(cached, *prompts, side="right")
    assert cached.bypassed.startswith("padding on the right")


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_longrope_serves_a_batch_whose_rows_are_all_short_or_all_long(kind):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "factor": 4.0}
    trained = {"original_max_position_embeddings": 32}
    longrope = {"rope_type": "longrope", "rope_theta": 1e4} | trained | factors
    cached = cached_model(tiny(kind, rope_parameters=longrope, **trained), "memory://")
    short, long = [prompt(12), prompt(31)], [prompt(36), prompt(50)]  # 31 and its answer cross over
    for prompts, expected in ((short, [11, 30]), (long, [35, 49])):
        assert [ask(cached, *prompts)[1] for _ in range(2)] == [[0, 0], expected]
    # Up to the first row's hit, the second is so short that alone it would get the short factors.
    assert ask(cached, joined(long[0], prompt(20)), prompt(40))[1] == [36, 0]
    assert ask(cached, short[0], long[0])[1] == [0, 0]
    assert "both sides" in cached.bypassed
    assert ask(cached, short[0])[1] == [11]


def test_dynamic_rope_serves_batches_below_its_trained_length():
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    cached = cached_model(tiny(rope_parameters=dynamic, max_position_embeddings=32), "memory://")
    prompts = [prompt(12), prompt(30)]
    assert [ask(cached, *prompts, max_new_tokens=6)[1] for _ in range(2)] == [[0, 0], [11, 29]]
    ask(cached, prompts[0], prompt(40), max_new_tokens=1)
    assert "RoPE depends on its length" in cached.bypassed


def numbered_by_column():
    model = tiny("gpt2")
    forward = model.transformer.forward
    model.transformer.forward = lambda *ids, position_ids, **more: forward(*ids, **more)
    return model


def with_rows_that_mix():
    model = tiny()
    model.model.layers[1].input_layernorm.forward = lambda x: x + x.mean(0)
    return model


@pytest.mark.parametrize(
    ("make", "lengths", "cause"),
    [
        (numbered_by_column, (12, 20), "otherwise with padding"),
        (with_rows_that_mix, (20, 20), "otherwise in a batch"),
        (lambda: hybrid("llama4_text", floor_scale=24), (12, 30), "depends on the padding"),
    ],
)
def test_a_batch_whose_rows_are_not_lone_prompts_bypasses_the_store(make, lengths, cause):
    cached, prompts = cached_model(make(), "memory://"), list(map(prompt, lengths))
    assert ask(cached, prompts[0])[1] == [0]
    assert ask(cached, *prompts)[1] == [0, 0]
    assert cause in cached.bypassed
    assert [ask(cached, each)[1] for each in prompts] == [[11 if lengths[0] == 12 else 19], [0]]


@pytest.mark.parametrize("name", ["windows", "states"])
def test_prefill_chunk_size_bounds_each_pass(name):
    model, passes, ids = MODELS[name](), [], prompt(41)
    embedding = model.get_input_embeddings()
    forward = embedding.forward
    embedding.forward = lambda ids: passes.append(ids.shape[1]) or forward(ids)
    cached, longer = cached_model(model, "memory://"), joined(ids, prompt(9))
    ask(cached, prompt(50), prompt(9))  # The check's own passes come first.
    config = transformers.GenerationConfig(prefill_chunk_size=6, max_new_tokens=1)
    passes.clear()
    cached.generate(ids, config)
    assert (max(passes), sum(passes), config.prefill_chunk_size) == (6, 41, 6)
    assert ask(cached, longer, prefill_chunk_size=4)[1] == [41]
    assert ask(cached, ids, prompt(20), prefill_chunk_size=7)[1] == [40, 0]


@pytest.mark.model
def test_a_real_models_padded_batch_has_the_plain_logits():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = ["The capital of France is Paris, and the capital of Italy is", "One, two, three,"]
    prompts = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    cached = cached_model(model, "memory://", namespace=name)
    assert cached.prefill(prompts[0][0, :8]) == 8
    assert ask(cached, *prompts, max_new_tokens=2)[1] == [8, 0]
    assert ask(cached, prompts[1], max_new_tokens=1)[1] == [prompts[1].shape[1] - 1]
