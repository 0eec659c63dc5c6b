"""A hit gives the plain model's answer, or the call bypasses the store and says why."""

import copy
from threading import Thread
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from support.adapters import KNOWN, NEW, adapted, lora
from support.models import SETTINGS, cached_model, generate, hits, prompt, tiny
from support.padding import qwen2_vl


def require_bypass(cached, ids, cause, **arguments):
    stored = cached.store.stats().tokens_stored
    assert hits(cached, ids, **arguments) == [False, False]
    assert cause in cached.bypassed
    assert cached.store.stats().tokens_stored == stored


class Inserted(torch.nn.Module):
    """Stands in for a norm, and passes its result through `change(self, x)`."""

    def __init__(self, norm, change):
        super().__init__()
        self.norm, self.change, self.last = norm, change, 0.0
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return self.change(self, self.norm(x))


def changed_by(change, **settings):
    model = tiny(**settings)
    layer = model.model.layers[-1]
    layer.input_layernorm = Inserted(layer.input_layernorm, change)
    return model.eval()


def remember(module, x):
    x, module.last = x + 0.1 * module.last, float(x[0, -1, 0])
    return x


def count(module, x):
    return x + 0.1 * module.calls.add_(1)


def with_dropout_left_on():
    model = tiny(attention_dropout=0.3)
    model.model.layers[0].train()
    return model


def paligemma():
    vision = {"model_type": "siglip_vision_model", "hidden_size": 16, "num_attention_heads": 2}
    vision |= {"intermediate_size": 16, "num_hidden_layers": 1, "image_size": 4, "patch_size": 4}
    config = transformers.PaliGemmaConfig(
        text_config=SETTINGS | {"model_type": "gemma"}, vision_config=vision, projection_dim=64
    )
    return transformers.PaliGemmaForConditionalGeneration(config).eval()


PARTS, EARLIER, OWN_TOKENS = "in two parts differs", "earlier calls", "tokens of its own"
UNSOUND = {
    "bidirectional": (lambda: tiny(is_causal=False, initializer_range=0.02), PARTS),
    "bidirectional in bf16": (lambda: tiny(is_causal=False).bfloat16(), PARTS),
    "bidirectional in generate only": (paligemma, PARTS),
    "a mean over the call": (lambda: changed_by(lambda _, x: x - 0.01 * x.mean(1, True)), PARTS),
    "a look at the next token": (lambda: changed_by(lambda _, x: x + x.roll(-1, 1)), PARTS),
    "another path for decoding": (lambda: changed_by(lambda _, x: x * min(x.shape[1], 2)), PARTS),
    "state in an attribute": (lambda: changed_by(remember), EARLIER),
    "state in a buffer": (lambda: changed_by(count), EARLIER),
    "dropout in one layer": (with_dropout_left_on, PARTS),
    "training": (lambda: tiny().train(), "training mode"),
    "no cache": (lambda: tiny("openai-gpt"), "cannot go on from a cache"),
    "prompt tuning": (lambda: adapted(peft.PromptTuningConfig(num_virtual_tokens=3)), OWN_TOKENS),
    "prefix tuning": (lambda: adapted(peft.PrefixTuningConfig(num_virtual_tokens=3)), OWN_TOKENS),
    "activated LoRA": (
        lambda: adapted(lora(alora_invocation_tokens=[14, 15], task_type="CAUSAL_LM")),
        "activated LoRA",
    ),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_a_model_that_no_prefix_can_serve_answers_as_if_left_alone(name, caplog):
    make, cause = UNSOUND[name]
    model = make()
    twin = copy.deepcopy(model)  # which the experiment never touched
    require_bypass(cached_model(model, "memory://"), prompt(20), cause, plain=twin)
    assert caplog.text.count(cause) == 1


def test_state_that_only_a_prefill_sets_is_found():
    model = changed_by(lambda module, x: x * module.last)
    forward, inserted = model.model.forward, model.model.layers[-1].input_layernorm

    def scaled_by_first_token(input_ids, position_ids, **more):
        if position_ids[0, 0] == 0:
            inserted.last = float(input_ids[0, 0]) / 8
        return forward(input_ids, position_ids=position_ids, **more)

    model.model.forward = scaled_by_first_token
    require_bypass(cached_model(model, "memory://"), prompt(20), PARTS)


def test_prompt_tuning_is_served_only_while_it_is_disabled():
    model, ids = adapted(peft.PromptTuningConfig(num_virtual_tokens=3)), prompt(20)
    cached = cached_model(model, "memory://")
    for expected in (NEW, KNOWN):
        with model.disable_adapter():
            assert hits(cached, ids) == expected
        require_bypass(cached, ids, OWN_TOKENS, num_beams=2)


def bidirectional_beyond_30_tokens():
    model = tiny()
    forward = model.model.forward

    def by_length(position_ids, **more):
        is_causal = bool(position_ids.max() < 30)
        return forward(position_ids=position_ids, is_causal=is_causal, **more)

    model.model.forward = by_length
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny("moshi", sliding_window=30, ffn_dim=32),
        lambda: tiny("doge", keep_window_size=30, attn_implementation="eager"),
        bidirectional_beyond_30_tokens,
    ],
    ids=["moshi", "doge", "bidirectional"],
)
def test_a_fault_that_begins_at_some_length_spares_shorter_prompts(make):
    cached, ids = cached_model(make(), "memory://"), prompt(80)
    assert hits(cached, ids[:, :20]) == NEW
    require_bypass(cached, ids, "a prompt so long")
    assert hits(cached, ids[:, :20]) == KNOWN


@pytest.mark.parametrize(("kind", "is_served"), [("llama", False), ("mistral", True)])
def test_one_token_too_many_in_a_long_window_shows_in_bf16(kind, is_served):
    """Llama's cache slides if its config names a window, but its mask does not."""
    model = tiny(kind, sliding_window=1000, max_position_embeddings=2000).bfloat16()
    cached, ids = cached_model(model, "memory://", chunk_tokens=256), prompt(1001)
    for tokens, expected in ((1000, True), (1001, is_served)):
        cached.generate(ids[:, :tokens], max_new_tokens=1)
        assert (cached.bypassed is None) == expected


def test_text_after_an_image_has_its_own_positions():
    model, ids = qwen2_vl(), prompt(20)
    pictured = torch.cat([prompt(2), torch.full((1, 16), 2), prompt(2)], 1)
    image = {"pixel_values": torch.randn(64, 12), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    image |= {"mm_token_type_ids": (pictured == 2).int(), "max_new_tokens": 1}
    cached = cached_model(model, "memory://")
    assert hits(cached, ids) == NEW
    for caller in (cached, model):
        caller.generate(pictured, **image)
        assert model.model.rope_deltas.any()
        assert hits(cached, ids) == KNOWN


def test_a_change_that_no_key_describes_bypasses_until_it_is_undone():
    model, ids = tiny(), prompt(20)
    cached, layer = cached_model(model, "memory://"), model.model.layers[0]
    assert hits(cached, ids) == NEW
    for owner, name, value in [(layer.self_attn, "scaling", 1.0), (layer.mlp, "forward", abs)]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, value)
            require_bypass(cached, ids, "has changed in more than its weights")
        assert hits(cached, ids) == KNOWN
    model.set_attn_implementation("eager")  # which only rounds otherwise
    assert hits(cached, ids) == KNOWN


@pytest.mark.parametrize(
    ("hold", "take"),
    [
        (lambda factor: [factor], sum),
        (lambda factor: {factor}, sum),
        (lambda factor: {"a": (torch.tensor(factor),)}, lambda held: held["a"][0]),
        (lambda factor: SimpleNamespace(factor=factor), lambda held: held.factor),
    ],
    ids=["list", "set", "nested", "object"],
)
def test_a_change_inside_an_attribute_is_noticed(hold, take):
    model, ids = changed_by(lambda module, x: x * take(module.held)), prompt(20)
    module = model.model.layers[-1].input_layernorm
    module.held, module.cycle = hold(1.0), []
    module.cycle.append(module.cycle)
    cached = cached_model(model, "memory://")
    assert hits(cached, ids) == NEW
    module.held = hold(2.0)
    require_bypass(cached, ids, "has changed in more than its weights")


def passes_of(model):
    """Returns a list that collects each forward pass's number of tokens, without using a hook."""
    passes, forward = [], model.model.embed_tokens.forward
    model.model.embed_tokens.forward = lambda ids: passes.append(ids.shape[1]) or forward(ids)
    return passes


def test_the_experiment_is_short_and_runs_once():
    model, ids = tiny(), prompt(100)
    passes, cached = passes_of(model), cached_model(model, "memory://")
    cached.generate(ids, max_new_tokens=1)
    assert passes[-1] == 100
    assert sum(passes[:-1]) < 70
    passes.clear()
    model.generate(ids[:, :5], max_new_tokens=1)
    cached.generate(torch.cat([ids, ids[:, :9]], 1), max_new_tokens=1)
    assert passes == [5, 109 - 100]


def test_running_out_of_memory_is_not_held_against_the_model():
    failures = [torch.OutOfMemoryError()]

    def fail_once(module, x):
        if failures:
            raise failures.pop()
        return x

    cached, ids = cached_model(changed_by(fail_once), "memory://"), prompt(20)
    with pytest.raises(torch.OutOfMemoryError):
        generate(cached, ids)
    assert hits(cached, ids) == NEW


def test_the_models_own_generation_config_does_not_upset_the_experiment():
    model = tiny()
    model.generation_config.update(do_sample=True, num_return_sequences=2, min_new_tokens=2)
    model.generation_config.update(eos_token_id=list(range(4, 12)), forced_eos_token_id=4)
    model.generation_config.update(stop_strings=["."], cache_implementation="static")
    overrides = {"stop_strings": None, "cache_implementation": None}
    assert hits(cached_model(model, "memory://"), prompt(20), **overrides) == NEW


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_that_picks_another_expert_is_no_reason_to_bypass(dtype, device):
    for _ in range(4):
        model = tiny("mixtral", num_local_experts=16, num_hidden_layers=4).to(device, dtype)
        cached = cached_model(model, "memory://")
        cached.generate(prompt(40).to(device), max_new_tokens=1)
        assert cached.bypassed is None


def test_a_difference_with_one_prompt_only_is_no_reason_to_bypass():
    factors = [2.0]  # as if rounding had picked another expert, in the first decoding step

    def differ_once(module, x):
        return x * factors.pop() if factors and x.shape[1] == 1 else x

    assert hits(cached_model(changed_by(differ_once), "memory://"), prompt(20)) == NEW
    assert not factors


@pytest.mark.model
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_real_model_that_magnifies_rounding_is_served(dtype, device):
    name = "EleutherAI/pythia-160m"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    cached = cached_model(model, "memory://", namespace=name)
    cached.generate(prompt(24).to(device), max_new_tokens=1)
    assert cached.bypassed is None


def test_a_hook_that_only_looks_sees_the_callers_tokens_and_no_others():
    model, ids, seen = tiny(), prompt(20), []
    embedding, cached = model.model.embed_tokens, cached_model(model, "memory://")

    def record(module, inputs, output):
        seen.append(output.shape[1])
        return output

    with embedding.register_forward_hook(record), model.register_forward_pre_hook(lambda *_: None):
        for _ in range(2):
            cached.generate(ids, max_new_tokens=2)
        assert list(embedding._forward_hooks.values()) == [record]
    assert seen == [20, 1, 2, 1]


def test_another_threads_hooks_keep_running_during_the_experiment():
    seen, threads = [], []

    def call_from_another_thread(module, x):
        if not threads:
            threads.append(Thread(target=model.model.embed_tokens, args=[prompt(7)]))
            threads[0].start()
            threads[0].join()
        return x

    model = changed_by(call_from_another_thread)
    model.model.embed_tokens.register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    cached_model(model, "memory://").generate(prompt(20), max_new_tokens=1)
    assert seen == [7, 20]


def add_in_place(module, inputs, output):
    output += 0.5


STEERING = {
    "returned": lambda mlp: mlp.register_forward_hook(lambda module, inputs, output: output + 0.5),
    "in place": lambda mlp: mlp.register_forward_hook(add_in_place),
    "before": lambda mlp: mlp.register_forward_pre_hook(lambda module, inputs: inputs[0] * 2),
    "global": lambda mlp: torch.nn.modules.module.register_module_forward_hook(
        lambda module, inputs, output: output + 0.5 if module is mlp else None
    ),
}


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("how", STEERING)
def test_a_hook_that_steers_neither_reads_nor_writes_the_store(how, kind):
    model, known, other = tiny(kind), prompt(20), prompt(20)
    cached = cached_model(model, "memory://")
    assert hits(cached, known) == NEW
    for ids in (known, other):
        with STEERING[how](model.model.layers[0].mlp):
            require_bypass(cached, ids, "forward hook")
    assert (hits(cached, known), hits(cached, other)) == (KNOWN, NEW)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_hook_that_steers_only_prefills_is_noticed_when_one_token_is_missing(kind):
    model, ids = tiny(kind), prompt(17)
    cached = cached_model(model, "memory://")
    assert hits(cached, ids) == NEW
    model.model.layers[0].mlp.register_forward_hook(
        lambda module, inputs, output: output + 0.5 if output.shape[1] > 1 else None
    )
    require_bypass(cached, ids, "forward hook")


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_hook_that_needs_the_whole_prompt_gets_it(kind):
    model, ids, seen = tiny(kind), prompt(20), []
    cached = cached_model(model, "memory://")
    assert hits(cached, ids) == NEW
    with model.model.norm.register_forward_hook(lambda *call: seen.append(call[2][0, 18])):
        assert generate(cached, ids, max_new_tokens=1)[1] == 0
        assert "fails on part of a prompt" in cached.bypassed
        assert torch.equal(*seen)
        with pytest.raises(IndexError):  # as the plain model does
            cached.generate(ids[:, :18], max_new_tokens=1)
    assert hits(cached, ids) == KNOWN


def test_a_streamer_gets_each_token_once_when_a_hook_restarts_the_call():
    model, ids, streamed = tiny(), prompt(20), []
    cached = cached_model(model, "memory://")
    generate(cached, ids)
    STEERING["returned"](model.model.layers[0].mlp)
    streamer = SimpleNamespace(put=lambda x: streamed.extend(x.flatten().tolist()))
    streamer.end = lambda: streamed.append("end")
    answer = cached.generate(ids, max_new_tokens=3, streamer=streamer)
    assert streamed == [*answer[0].tolist(), "end"]
