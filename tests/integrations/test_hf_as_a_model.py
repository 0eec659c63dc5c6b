"""`CachedModel` goes where a model goes: into a pipeline, and in place of its `generate`."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import tokenizers
import torch
import transformers
from support.adapters import NEW, adapted, lora
from support.models import cached_model, generate, hits, prompt, tiny
from support.padding import qwen2_vl

from kvcodec.integrations.hf_store import CachedModel

GREEDY = {"max_new_tokens": 3, "do_sample": False}


@pytest.fixture
def tokenizer():
    words = tokenizers.models.WordLevel({word: n for n, word in enumerate("_abcdefghijklmno")}, "_")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}a {{ message.content }} b {% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="_", padding_side="left", chat_template=template
    )


@pytest.mark.parametrize("how", ["wrapped", "assigned", "PEFT"])
def test_a_pipeline_hits_the_store(how, tokenizer, device, monkeypatch):
    model, complaints = adapted(lora()) if how == "PEFT" else tiny(), []
    monkeypatch.setattr("transformers.pipelines.base.logger.error", complaints.append)
    pipeline = partial(transformers.pipeline, "text-generation", tokenizer=tokenizer, device=device)
    plain, cached = pipeline(model=copy.deepcopy(model)), cached_model(model, "memory://")
    if how == "assigned":
        model.generate = cached.generate
    pipe = pipeline(model=model if how == "assigned" else cached)
    texts, chat = ["c d e f " * 5, "g h i " * 4], [{"role": "user", "content": "j k " * 6}]
    for given, more, reused in [
        (texts[0], {}, [0]),
        (texts, {"batch_size": 2}, [19, 0]),
        (texts[1], {}, [11]),
        (chat, {}, [0]),
        (chat, {}, [13]),
    ]:
        assert pipe(given, **more, **GREEDY) == plain(given, **more, **GREEDY)
        assert (cached.reused_by_row, cached.bypassed) == (reused, None)
    pipe(texts[0], salt="another tenant", **GREEDY)
    assert (cached.reused, complaints) == (0, [])


ASSIGNED = {
    "itself": lambda cached: cached.generate,
    "a partial": lambda cached: partial(cached.generate, salt="tenant"),
    "a lambda": lambda cached: lambda *given, **named: cached.generate(*given, **named),
}


@pytest.mark.parametrize("how", ASSIGNED)
def test_its_generate_can_be_the_models(how):
    model, ids = tiny(), prompt(20)
    expected, cached = model.generate(ids, **GREEDY), cached_model(model, "memory://")
    model.generate = ASSIGNED[how](cached)
    for more, reused in [({}, 0), ({}, 19), ({"use_cache": False}, 0)]:
        with ThreadPoolExecutor(1) as thread:  # as a streamer's user would call it
            found = thread.submit(model.generate, ids, **more, **GREEDY).result()
        assert torch.equal(found, expected)
        assert (cached.reused, bool(cached.bypassed)) == (reused, bool(more))
    assert cached.prefill(prompt(9)) == 9
    if how != "a lambda":
        cached.close()
        assert "generate" not in vars(model)


@pytest.mark.parametrize("owners", [["outer"], ["base"], ["outer", "base"]])
def test_its_generate_can_be_a_peft_models_or_its_bases(owners):
    model = adapted(lora())
    cached = cached_model(model, "memory://")
    for owner in owners:
        (model if owner == "outer" else model.get_base_model()).generate = cached.generate
    assert hits(cached, prompt(20), plain=adapted(lora())) == NEW


def test_a_second_wrapper_of_the_model_uses_only_its_own_store():
    model, ids, calls = tiny(), prompt(20), []
    plain, own = copy.deepcopy(model), model.generate
    model.generate = lambda *given, **named: calls.append(1) or own(*given, **named)
    first = cached_model(model, "memory://")
    model.generate = first.generate
    second = cached_model(first, "memory://")
    assert hits(second, ids, plain=plain) == NEW
    model.generate = second.generate
    assert hits(first, ids, plain=plain) == NEW
    for _ in range(2):  # The check runs again in the first, since the model has changed.
        calls.clear()
        model.generate(ids, **GREEDY)
    assert (second.reused, calls) == (19, [1])  # The user's earlier replacement still runs.


def test_it_has_the_models_attributes_and_methods():
    model, ids = tiny(), prompt(20)
    cached = cached_model(model, "memory://")
    assert isinstance(cached, CachedModel) and isinstance(cached, transformers.LlamaForCausalLM)
    assert cached.config is model.config and "lm_head" in dir(cached)
    assert torch.equal(cached(input_ids=ids).logits, model(ids).logits)
    assert inspect.signature(cached.forward) == inspect.signature(model.forward)
    assert cached.train() is cached and model.training
    assert cached.eval().to("cpu").requires_grad_(False) is cached
    cached.generation_config = transformers.GenerationConfig(max_new_tokens=2)
    cached.note = "mine"
    assert model.generate(ids).shape == (1, 22) and not hasattr(model, "note")
    assert hits(cached, ids) == NEW
    assert cached.half().generate(ids).shape == (1, 22) and not cached.reused
    with pytest.raises(AttributeError, match="no_such_name"):
        _ = cached.no_such_name
    with pytest.raises(TypeError, match="copy or pickle its .model"):
        copy.deepcopy(cached)


def test_generates_arguments_come_by_position_or_by_either_name():
    model, ids = tiny(), prompt(20)
    cached, config = cached_model(model, "memory://"), transformers.GenerationConfig(**GREEDY)
    processors = [transformers.SuppressTokensLogitsProcessor(list(range(15)))]
    expected = model.generate(ids, config, processors)
    assert torch.equal(cached.generate(ids, config, processors), expected)
    found = cached.generate(inputs=ids, generation_config=config, logits_processor=processors)
    assert torch.equal(found, expected) and cached.reused == 19
    assert torch.equal(cached.generate(**GREEDY), model.generate(**GREEDY))  # from the BOS token
    with pytest.raises(TypeError, match="inputs"):
        cached.generate(ids, inputs=ids)


def test_the_hybrid_cache_that_older_checkpoints_name_is_the_default_one():
    model = tiny("gemma")
    model.generation_config.cache_implementation = "hybrid"
    assert hits(cached_model(model, "memory://"), prompt(20)) == NEW


def test_token_types_that_mark_only_text_are_served():
    cached, ids = cached_model(qwen2_vl(), "memory://"), prompt(20)
    types = torch.zeros_like(ids)
    assert generate(cached, ids, mm_token_type_ids=types)[1] == 0
    assert [generate(cached, ids, **more)[1] for more in ({}, {"mm_token_type_ids": types})] == [
        19
    ] * 2
    assert generate(cached, ids, mm_token_type_ids=types + 1)[1] == 0
    assert cached.bypassed == "mm_token_type_ids"
