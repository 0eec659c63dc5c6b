"""`generate` with a quantised cache, against the stock one."""

import pytest
import torch
import transformers
from support import ROOT

import kvcodec
from kvcodec import KVCodecError, attention
from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache

SHAPE = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SHAPE),
    "gemma2": lambda: transformers.Gemma2Config(
        **SHAPE, sliding_window=12, attn_logit_softcapping=1.0
    ),
}


def tiny(kind="llama", device="cpu"):
    model = transformers.AutoModelForCausalLM.from_config(
        CONFIGS[kind](), attn_implementation="eager"
    )
    return model.to(device).eval()


def prompts(lengths, device="cpu"):
    ids = torch.randint(1, 97, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def generate(model, past=None, **options):
    given = {hf.cache_keyword(model): past} if past is not None else {}
    options = {"max_new_tokens": 8, "do_sample": False} | options
    return model.generate(**given, **options, return_dict_in_generate=True, output_logits=True)


def quantized(model, **settings):
    model.set_attn_implementation("kvcodec")
    return QuantizedModelCache(model.config, **settings)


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
    assert_alike(generate(model, ours, **inputs), stock)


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


@pytest.mark.model
@torch.no_grad()
def test_a_real_model_keeps_its_predictions_in_a_third_of_the_memory():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (ROOT / "samples/prompt.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    stock, divergence = model(ids[:, :160]).logits.log_softmax(-1), {}
    for smooth in (False, True):
        past = quantized(model, sinks=32, smooth=smooth, capacity=4096)
        ours = model(ids[:, :160], **{hf.cache_keyword(model): past}).logits.log_softmax(-1)
        divergence[smooth] = (stock.exp() * (stock - ours)).sum(-1).mean()
    assert divergence[True] < min(0.01, divergence[False] / 1.5)
    assert sum(layer.nbytes for layer in past.quantized) < 30 * 2 * 3 * 4096 * 64 * 2 / 3
    assert kvcodec.info(attention.compress(past.quantized)).tokens == 160
