"""`CachedModel` goes where a model goes: into a pipeline, and in place of its `generate`."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tokenizers
import torch
import transformers
from support.adapters import NEW, adapted, lora
from support.models import cached_model, generate, hits, prompt, tiny
from support.padding import qwen2_vl

from kvcodec import KVCodecError
from kvcodec.integrations.hf import cache_keyword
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
    "a hidden way": lambda cached: Mock(side_effect=cached.generate),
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
    if how != "a hidden way":
        cached.close()
        assert "generate" not in vars(model)
        with pytest.raises(KVCodecError, match="closed"):
            cached.generate(ids, **GREEDY)


def through_an_attribute(cached, **bound):
    service = SimpleNamespace(wrappers={"llm": cached})

    @wraps(cached.model.generate)
    def call(*given, **named):
        return service.wrappers["llm"].generate(*given, **named, **bound)

    return call


@pytest.mark.parametrize(
    ("bind", "beams", "is_peft"),
    [
        (lambda cached, **bound: partial(cached.generate, **bound), 2, False),
        (lambda cached, **bound: partial(cached.generate, **bound), 1, True),
        (through_an_attribute, 1, False),
    ],
)
def test_bound_arguments_reach_only_the_calls_that_they_are_bound_to(bind, beams, is_peft):
    model, ids, streamer = adapted(lora()) if is_peft else tiny(), prompt(12), Mock()
    owner = model.get_base_model() if is_peft else model
    expected = [model.generate(ids, **GREEDY, num_beams=n) for n in (beams, 1)]
    cached = cached_model(model, "memory://")
    more = {"streamer": streamer} if beams == 1 else {"num_beams": beams}
    owner.generate = assigned = bind(cached, **GREEDY, **more)
    assert torch.equal(model.generate(ids), expected[0]) and not cached.bypassed
    assert torch.equal(cached.generate(ids, **GREEDY), expected[1]) and cached.reused == 11
    assert torch.equal(cached.generate(ids, **GREEDY, use_cache=False), expected[1])
    assert streamer.put.call_count == (4 if beams == 1 else 0) and owner.generate is assigned


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
@pytest.mark.parametrize("how", ["itself", "a lambda"])
def test_wrappers_close_in_any_order_and_leave_the_models_own_patch(how, order):
    model, wrappers = tiny(), []
    model.generate = own = partial(model.generate, **GREEDY)
    for _ in order:
        wrappers.append(cached_model(model, "memory://"))
        model.generate = ASSIGNED[how](wrappers[-1])
    assigned = model.generate
    wrappers[order[0]].close()
    assert model.generate is not own and (model.generate is assigned) == (order[0] == 0)
    wrappers[order[1]].close()
    assert model.generate is own


def test_a_later_patch_that_does_not_lead_to_the_wrapper_is_the_models_own():
    model = tiny()
    with cached_model(model, "memory://") as cached:
        model.generate = patch = partial(model.generate, **GREEDY)
        assert cached.generate(prompt(5), use_cache=False).shape == (1, 8)
    assert model.generate is patch


def test_the_refusal_to_copy_the_model_names_a_remedy_that_works():
    model = tiny()
    with cached_model(model, "memory://") as cached:
        model.generate = cached.generate
        with pytest.raises(TypeError, match="close the wrapper first"):
            copy.deepcopy(model)
    assert "generate" not in vars(copy.deepcopy(model))


def test_a_programs_own_attributes_stay_on_the_wrapper():
    model = tiny()
    cached, before = cached_model(model, "memory://"), dict(vars(model))
    for name in ("device", "dtype", "config", "training", "name_or_path", "generation_config"):
        setattr(cached, name, {"mine": name})
        assert getattr(cached, name) == {"mine": name}
    assert vars(model) == before
    cached.generation_config = config = transformers.GenerationConfig(max_new_tokens=2)
    assert cached.generation_config is model.generation_config is config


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


def test_arguments_that_spell_out_the_defaults_are_served():
    model, ids = tiny(), prompt(12)
    cached = cached_model(model, "memory://")
    cached.prefill(ids)
    defaults = {"cache_implementation": "dynamic", "logits_to_keep": 1, "trust_remote_code": False}
    assert generate(cached, ids, max_new_tokens=1, **defaults)[1] == 11
    model.generation_config.cache_implementation = "dynamic"
    cached.generate(ids, transformers.GenerationConfig(**GREEDY))
    assert cached.reused == 11


def test_an_empty_dynamic_cache_is_the_one_that_is_filled():
    model, ids = tiny("gemma"), prompt(12)
    cached, name = cached_model(model, "memory://"), cache_keyword(model)
    ours, theirs = (transformers.DynamicCache(config=model.config) for _ in range(2))
    cached.prefill(ids)
    found = cached.generate(ids, **GREEDY, **{name: ours})
    assert torch.equal(found, model.generate(ids, **GREEDY, **{name: theirs}))
    assert (cached.reused, ours.get_seq_length()) == (11, 14)
    for layer, expected in zip(ours.layers, theirs.layers, strict=True):
        assert torch.allclose(layer.keys, expected.keys, atol=1e-4)
    for unfit in (ours, transformers.DynamicCache()):  # The second has no sliding windows.
        assert cached.explain(ids, **{name: unfit}).reason == "bypassed"
    # A call that starts again without the store must find the cache empty.
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + 1)
    ours = transformers.DynamicCache(config=model.config)
    assert torch.equal(
        cached.generate(ids, **GREEDY, **{name: ours}), model.generate(ids, **GREEDY)
    )
    assert "hook" in cached.bypassed and ours.get_seq_length() == 14


def test_token_types_that_mark_only_text_are_served():
    cached, ids = cached_model(qwen2_vl(), "memory://"), prompt(20)
    types = torch.zeros_like(ids)
    assert generate(cached, ids, mm_token_type_ids=types)[1] == 0
    assert [generate(cached, ids, **more)[1] for more in ({}, {"mm_token_type_ids": types})] == [
        19
    ] * 2
    assert generate(cached, ids, mm_token_type_ids=types + 1)[1] == 0
    assert cached.bypassed == "mm_token_type_ids"
