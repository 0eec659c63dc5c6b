"""`generate` with a quantised cache, against the stock one."""

import copy

import pytest
import torch
import transformers
from support.caches import ROOT
from support.families import tiny_config
from support.hybrids import hybrid
from support.quantized_models import (
    CONFIGS,
    SHAPE,
    assert_alike,
    generate,
    prompts,
    quantized,
    tiny,
)

import kvcodec
from kvcodec import KVCodecError, attention
from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache


@pytest.mark.parametrize(
    ("kind", "beams"), [("llama", 1), ("gemma2", 1), ("mistral", 1), *((x, 3) for x in CONFIGS)]
)
def test_padded_batches_and_beam_search_match_the_stock_cache(kind, beams, device):
    model, inputs = tiny(kind, device), prompts([45, 7, 30], device)
    stock = generate(model, **inputs, num_beams=beams)
    past = quantized(model, format="f16", recent=4)
    assert_alike(generate(model, past, **inputs, num_beams=beams), stock)
    assert past.quantized[1].lengths == [n + 7 for n in (45, 7, 30) for _ in range(beams)]


@pytest.mark.parametrize("kind", ["llama", "gemma4"])
def test_assisted_decoding_crops_without_a_trace(kind, device):
    model, assistant, inputs = tiny(kind, device), tiny(device=device), prompts([50], device)
    assistant.generation_config.assistant_confidence_threshold = 0
    plain = generate(model, quantized(model, format="q8", recent=8), **inputs)
    past = quantized(model, format="q8", recent=8)
    assert_alike(generate(model, past, **inputs, assistant_model=assistant), plain)
    assert past.quantized[0].lengths == [past.get_seq_length()] == [57]


@torch.no_grad()
def test_cropping_and_selecting_count_padding():
    model, inputs = tiny(), prompts([20, 4])
    keyword, logits = hf.cache_keyword(model), []
    for make in (
        lambda: transformers.DynamicCache(config=model.config),
        lambda: quantized(model, format="f16"),
    ):
        past = make()
        model(**inputs, **{keyword: past})
        past.crop(-6)
        past.batch_repeat_interleave(2)
        past.batch_select_indices(torch.tensor([3, 0]))
        ids, mask = (inputs[name].flip(0) for name in ("input_ids", "attention_mask"))
        logits.append(model(ids[:, 14:], attention_mask=mask, **{keyword: past}).logits[:, -4:])
    assert (logits[0] - logits[1]).abs().max() < 5e-3
    assert past.quantized[0].lengths == [4, 20]
    past.reset()
    assert past.get_seq_length() == 0


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_a_stored_cache_is_restored_and_continued(kind):
    model, inputs = tiny(kind), prompts([300])
    stock, past = generate(model, **inputs), transformers.DynamicCache(config=model.config)
    model(inputs["input_ids"][:, :-1], **{hf.cache_keyword(model): past})
    ours = quantized(model, format="f16")
    ours.restore(kvcodec.compress(hf.from_transformers(past, model.config), lossless=True))
    again = quantized(model, format="f16")
    again.restore(attention.compress(ours.quantized, lossless=True))  # windows keep their place
    for restored in (ours, again):
        assert_alike(generate(model, restored, **inputs), stock)


@torch.no_grad()
def test_padding_between_turns_takes_no_room_in_a_window():
    model, inputs = tiny("mistral"), prompts([20])
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    mask[:, 12:17] = 0
    stock = generate(model, input_ids=ids[mask.bool()][None])
    ours = generate(model, quantized(model, format="f16"), **inputs)
    assert (torch.stack(ours.logits) - torch.stack(stock.logits)).abs().max() < 5e-3


def spoiled(model, layer):
    """Returns a context in which this layer's values are NaN."""
    projection = model.model.layers[layer].self_attn.v_proj
    return projection.register_forward_hook(lambda *call: call[2] * torch.nan)


@pytest.mark.parametrize(("kind", "layers"), [("llama", 3), ("gemma3n", 5)])
@torch.no_grad()
def test_the_first_refusal_is_raised_and_its_pass_undone(kind, layers, backend):
    model = tiny(kind, backend, num_hidden_layers=layers)
    ids = prompts([10], backend)["input_ids"]
    wanted, past = model(ids).logits[:, 9:], quantized(model, format="f16")
    given = {hf.cache_keyword(model): past}
    model(ids[:, :9], **given)
    for layer in range(len(past.quantized)):
        with spoiled(model, layer), pytest.raises(KVCodecError, match=f"layer {layer}: .*NaN"):
            model(ids[:, 9:], **given)
        if layer:  # Otherwise nothing has changed.
            with pytest.raises(KVCodecError, match="back at 9 tokens"):
                model(ids[:, 9:], **given)
        assert past.get_seq_length() == 9
        assert all(each.lengths == [9] for each in past.quantized)
    assert (model(ids[:, 9:], **given).logits - wanted).abs().max() < 5e-3


@torch.no_grad()
def test_a_full_cache_is_not_reported_as_the_nan_that_follows(backend):
    model, ids = tiny(device=backend), prompts([10], backend)["input_ids"]
    wanted, past = model(ids).logits[:, 9:], quantized(model, format="f16", capacity=9)
    given = {hf.cache_keyword(model): past}
    model(ids[:, :9], **given)
    past.quantized[1].reserve(10)
    with pytest.raises(KVCodecError, match="layer 0: the cache is full"):
        model(ids[:, 9:], **given)
    past.quantized[0].reserve(10)
    assert (model(ids[:, 9:], **given).logits - wanted).abs().max() < 5e-3


@torch.no_grad()
def test_a_refusal_that_an_interrupt_hid_is_undone_too(backend):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, ids = tiny(device=backend), prompts([10], backend)["input_ids"]
    wanted = model(ids).logits[:, 9:]
    given = {hf.cache_keyword(model): quantized(model, format="f16")}
    model(ids[:, :9], **given)
    with (
        spoiled(model, 0),
        model.model.layers[1].register_forward_pre_hook(interrupt),
        pytest.raises((KeyboardInterrupt, KVCodecError)) as raised,  # The CPU refuses at once.
    ):
        model(ids[:, 9:], **given)
    if raised.type is KeyboardInterrupt:
        with pytest.raises(KVCodecError, match="back at 9 tokens"):
            model(ids[:, 9:], **given)
    assert (model(ids[:, 9:], **given).logits - wanted).abs().max() < 5e-3


@pytest.mark.parametrize(("kind", "checks"), [("llama", [0, 1]), ("gemma4", [0, 1, 0, 0, 0])])
@torch.no_grad()
def test_one_call_of_a_pass_waits_for_the_device(kind, checks, monkeypatch):
    def attend(*arguments, check, **options):
        checked.append(check)
        return original(*arguments, check=check, **options)

    model, checked, original = tiny(kind), [], attention.QuantizedCache.attend
    monkeypatch.setattr(attention.QuantizedCache, "attend", attend)
    model(**prompts([3]), **{hf.cache_keyword(model): quantized(model)})
    assert checked == checks


@torch.no_grad()
def test_a_layer_that_shares_a_cache_may_get_copies_but_no_other_keys():
    """A layer on another device than the cache's owner gets copies."""

    def replace_shared(module, arguments, options):
        shared = options["shared_kv_states"]
        for name, (keys, values) in list(shared.items()):
            shared[name] = factor * keys, values.clone()

    model, inputs = tiny("gemma3n"), prompts([9, 5])
    stock, factor = generate(model, **inputs), 1
    model.model.layers[3].self_attn.register_forward_pre_hook(replace_shared, with_kwargs=True)
    assert_alike(generate(model, quantized(model, format="f16"), **inputs), stock)
    factor = 2
    with pytest.raises(KVCodecError, match="alters its cached keys"):
        generate(model, quantized(model), **inputs)


@pytest.mark.parametrize("padding", [0, 18])
@torch.no_grad()
def test_layers_that_share_a_cache_may_have_only_the_last_queries(padding):
    model, inputs = tiny("gemma4"), prompts([20, 20 - padding])
    real, wanted = inputs["attention_mask"][:, -3:].bool(), model(**inputs).logits[:, -3:]
    for past in (quantized(model, format="f16"), transformers.DynamicCache(config=model.config)):
        logits = model(**inputs, logits_to_keep=3, **{hf.cache_keyword(model): past}).logits
        assert (logits - wanted)[real].abs().max() < 5e-3
        assert past.get_seq_length() == 20


@torch.no_grad()
def test_a_model_may_add_layers_for_its_loops():
    loops = {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0}
    config = tiny_config("dory", **SHAPE, **loops, n_recurrent_loops=2)
    model, inputs = transformers.AutoModelForCausalLM.from_config(config).eval(), prompts([9, 5])
    stock, past = generate(model, **inputs), quantized(model, format="f16")
    assert_alike(generate(model, past, **inputs), stock)
    assert len(past.quantized) == 3


@torch.no_grad()
def test_a_shared_cache_is_not_handed_to_an_assistant():
    model = tiny("gemma4")
    given = {hf.cache_keyword(model): quantized(model), "return_shared_kv_states": True}
    with pytest.raises(KVCodecError, match="return_shared_kv_states"):
        model(**prompts([3]), **given)


@pytest.mark.parametrize(
    ("kind", "cache"), [("llama", None), ("gpt_oss", None), ("gpt_oss", "static"), ("gemma4", None)]
)
def test_other_caches_still_work_with_our_attention(kind, cache):
    model, inputs = tiny(kind), prompts([9, 5])
    stock = generate(model, **inputs)
    model.set_attn_implementation("kvcodec")
    assert_alike(generate(model, **inputs, cache_implementation=cache), stock, 1e-4)


def test_what_would_go_silently_wrong_is_refused():
    model, inputs = tiny(), prompts([9])
    keyword, ids = hf.cache_keyword(model), inputs["input_ids"]
    with pytest.raises(KVCodecError, match="set_attn_implementation"):
        generate(model, QuantizedModelCache(model.config), **inputs)
    with pytest.raises(KVCodecError, match="4D mask"):
        model(ids, attention_mask=torch.zeros(1, 1, 9, 9), **{keyword: quantized(model)})
    with pytest.raises(KVCodecError, match="full"):
        generate(model, quantized(model, capacity=12), **inputs)
    with pytest.raises(KVCodecError, match="format"):
        quantized(model, format="q5")
    with pytest.raises(KVCodecError, match="capacity"):
        quantized(model, capacity=-1)
    model.config.is_causal = False
    with pytest.raises(KVCodecError, match="causal"):
        model(ids, **{keyword: quantized(model)})


@torch.no_grad()
def test_the_padding_of_cached_tokens_cannot_change():
    model, inputs = tiny(), prompts([9, 5])
    ids, padded = inputs["input_ids"], inputs["attention_mask"]
    for first, then in ((padded[:, :8], None), (None, padded), (padded[:, :8], padded.flip(0))):
        given = {hf.cache_keyword(model): quantized(model)}
        model(ids[:, :8], attention_mask=first, **given)
        with pytest.raises(KVCodecError, match="attention_mask differs"):
            model(ids[:, 8:], attention_mask=then, **given)


def test_a_copy_notices_that_the_model_left_our_attention():
    model = tiny()
    past = copy.deepcopy(quantized(model))
    model.set_attn_implementation("sdpa")
    with pytest.raises(KVCodecError, match="set_attn_implementation"):
        generate(model, past, **prompts([9]))


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"sliding_window": 8}, "sliding_window"),  # which its masks ignore
        ("diffllama", {}, "alters its cached keys or values"),
        ("doge", {}, "reads or changes its own mask"),
    ],
)
def test_models_that_attend_otherwise_are_refused(kind, settings, cause):
    model, ids = tiny(kind, **settings), prompts([9])["input_ids"]
    with torch.no_grad(), pytest.raises(KVCodecError, match=cause):
        model(ids, **{hf.cache_keyword(model): quantized(model)})


@pytest.mark.parametrize(
    "use", [lambda m: m.shape, lambda m: m[..., :3], lambda m: 1 - m, lambda m: torch.ones(1) + m]
)
@torch.no_grad()
def test_any_use_of_the_mask_outside_attention_is_refused(use):
    def read_mask(module, arguments, options):
        assert not hasattr(options["attention_mask"], "device")
        use(options["attention_mask"])

    model, ids = tiny(), prompts([9])["input_ids"]
    model.model.layers[0].register_forward_pre_hook(read_mask, with_kwargs=True)
    with pytest.raises(KVCodecError, match="its own mask"):
        model(ids, **{hf.cache_keyword(model): quantized(model)})


def test_a_mask_that_no_layer_uses_is_not_refused():
    """Qwen2-MoE makes such a mask, for a window of no tokens."""
    experts = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    model, inputs = tiny("qwen2_moe", **experts), prompts([9])
    stock = generate(model, **inputs)
    assert_alike(generate(model, quantized(model, format="f16"), **inputs), stock)


@pytest.mark.model
@torch.no_grad()
def test_a_real_model_keeps_its_predictions_in_a_third_of_the_memory():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (ROOT / "samples/prompt.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    stock, divergence = model(ids[:, :160]).logits.log_softmax(-1), {}
    for smooth in (False, True):
        past = quantized(model, sinks=32, recent=0, smooth=smooth, capacity=4096)
        ours = model(ids[:, :160], **{hf.cache_keyword(model): past}).logits.log_softmax(-1)
        divergence[smooth] = (stock.exp() * (stock - ours)).sum(-1).mean()
    assert divergence[True] < min(0.01, divergence[False] / 1.5)
    assert sum(layer.nbytes for layer in past.quantized) < 30 * 2 * 3 * 4096 * 64 * 2 / 3
    assert kvcodec.info(attention.compress(past.quantized)).tokens == 160


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "deepseek_v4"])
def test_soft_caps_and_learned_sinks_apply_without_a_cache_too(kind):
    model, ids = tiny(kind) if kind in CONFIGS else hybrid(kind), torch.randint(1, 97, (2, 20))
    masks = [None, (torch.arange(20) >= torch.tensor([[0], [5]])).long()]
    expected = [model(ids, attention_mask=mask).logits[:, 5:] for mask in masks]
    model.set_attn_implementation("kvcodec")
    for mask, eager in zip(masks, expected, strict=True):
        assert torch.allclose(model(ids, attention_mask=mask).logits[:, 5:], eager, atol=1e-4)
