"""`generate` with a quantised cache, against the stock one."""

import copy

import pytest
import torch
import transformers
from support.caches import ROOT
from support.quantized_models import CONFIGS, quantized, tiny

import kvcodec
from kvcodec import KVCodecError, attention
from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache


def prompts(lengths, device="cpu"):
    ids = torch.randint(1, 97, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def generate(model, past=None, **options):
    given = {hf.cache_keyword(model): past} if past is not None else {}
    options = {"max_new_tokens": 8, "do_sample": False} | options
    return model.generate(**given, **options, return_dict_in_generate=True, output_logits=True)


def assert_alike(ours, stock, tolerance=5e-3):
    assert torch.equal(ours.sequences, stock.sequences)
    assert (torch.stack(ours.logits) - torch.stack(stock.logits)).abs().max() < tolerance


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("beams", [1, 3])
def test_padded_batches_and_beam_search_match_the_stock_cache(kind, beams, device):
    model, inputs = tiny(kind, device), prompts([45, 7, 30], device)
    stock = generate(model, **inputs, num_beams=beams)
    past = quantized(model, format="f16", recent=4)
    assert_alike(generate(model, past, **inputs, num_beams=beams), stock)
    assert past.quantized[1].lengths == [n + 7 for n in (45, 7, 30) for _ in range(beams)]


def test_assisted_decoding_crops_without_a_trace(device):
    model, assistant, inputs = tiny(device=device), tiny(device=device), prompts([50], device)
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


@torch.no_grad()
def test_a_pass_that_stops_half_way_is_undone():
    model, ids = tiny(), prompts([10])["input_ids"]
    wanted = model(ids).logits[:, 9:]
    given = {hf.cache_keyword(model): quantized(model, format="f16")}
    model(ids[:, :9], **given)
    last = model.model.layers[-1].self_attn.v_proj
    hook = last.register_forward_hook(lambda *call: call[2] * torch.nan)
    with hook, pytest.raises(KVCodecError, match="NaN"):
        model(ids[:, 9:], **given)
    with pytest.raises(KVCodecError, match="back at 9 tokens"):
        model(ids[:, 9:], **given)
    assert (model(ids[:, 9:], **given).logits - wanted).abs().max() < 5e-3


def test_other_caches_still_work_with_our_attention():
    model, inputs = tiny(), prompts([9, 5])
    stock = generate(model, **inputs)
    model.set_attn_implementation("kvcodec")
    assert_alike(generate(model, **inputs), stock, 1e-4)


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
        ("gpt_oss", {"num_local_experts": 4}, "s_aux"),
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


def test_learned_sinks_are_not_dropped_with_another_cache():
    model = tiny("gpt_oss", num_local_experts=4)
    model.set_attn_implementation("kvcodec")
    with pytest.raises(KVCodecError, match="learned sinks"):
        generate(model, **prompts([9]))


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


def test_a_soft_cap_applies_without_the_quantised_cache_too():
    model, ids = tiny("gemma2"), torch.randint(1, 97, (2, 20))
    masks = [None, (torch.arange(20) >= torch.tensor([[0], [5]])).long()]
    expected = [model(ids, attention_mask=mask).logits[:, 5:] for mask in masks]
    model.set_attn_implementation("kvcodec")
    for mask, eager in zip(masks, expected, strict=True):
        assert torch.allclose(model(ids, attention_mask=mask).logits[:, 5:], eager, atol=1e-4)
