"""The sliding layers of a quantised cache hold only their window, and know their positions."""

import pytest
import torch
import transformers
from support.models import cached_model
from support.quantized_models import assert_alike, generate, prompts, quantized, tiny

import kvcodec
from kvcodec import KVCodecError, attention
from kvcodec.integrations import hf

BOUND = 12 + 384  # the tiny models' window, and the documented slack

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def windowed(model, **settings):
    return quantized(model, windows_only=True, **settings)


def feed(model, past, inputs, *ends):
    """Runs a pass up to each of these columns, and returns the last one's logits."""
    for end in ends:
        ids, mask = (inputs[name][:, :end] for name in ("input_ids", "attention_mask"))
        given = {hf.cache_keyword(model): past, "attention_mask": mask}
        logits = model(ids[:, past.get_seq_length() :], **given).logits
    return logits


def assert_continues(logits, wanted):
    assert (logits - wanted[:, -logits.shape[1] :]).abs().max() < 5e-3


def ends_of(layer):
    return [start + length for start, length in zip(layer.starts, layer.lengths, strict=True)]


@pytest.mark.parametrize(
    ("kind", "capacity", "ends"),
    [
        ("gpt_oss", None, [500, 501, 520]),
        ("gemma4", 4096, [30, 500, 501, 520]),
        ("gemma2", 4096, [200, 390, *range(391, 400), 520]),
    ],
)
def test_a_sliding_layer_holds_only_its_window(kind, capacity, ends, device):
    model, inputs = tiny(kind, device), prompts([520, 420, 20], device)
    wanted = model(**inputs).logits
    past = windowed(model, format="f16", capacity=capacity)
    for end in ends:
        logits = feed(model, past, inputs, end)
        assert past.quantized[0].capacity <= BOUND
    assert_continues(logits[:, -20:], wanted)
    sliding, full = past.quantized
    assert ends_of(sliding) == full.lengths == [520, 420, 20]
    past.batch_select_indices([2, 0])
    assert ends_of(sliding) == [20, 520]
    for sequence, tokens in enumerate((20, 520)):
        assert attention.to_cache(past.quantized, sequence=sequence).layout().ends == [tokens] * 4


def test_dropping_tokens_adds_no_loss_and_cropping_all_starts_again():
    model, inputs = tiny("mistral"), prompts([420, 330])
    dropping, keeping = windowed(model, recent=2), windowed(model, recent=2)
    keeping.activate_past_recording()
    assert torch.equal(*(feed(model, past, inputs, 400, 420) for past in (dropping, keeping)))
    assert (dropping.quantized[0].starts, keeping.quantized[0].starts) == ([320, 192], [0, 0])
    dropping.crop(-420)
    feed(model, dropping, inputs, 100)
    assert ends_of(dropping.quantized[0]) == [100, 10]


def test_equally_long_windows_at_different_positions_are_not_joined():
    model = tiny("mistral")
    feed(model, past := windowed(model), prompts([400, 336]), 400)
    assert len(set(past.quantized[0].lengths)) == 1
    with pytest.raises(KVCodecError, match="sequence="):
        attention.to_cache(past.quantized)


def test_a_crop_is_refused_in_all_layers_once_a_window_is_gone():
    model = tiny("gemma2", layer_types=["full_attention", "sliding_attention"])
    inputs = prompts([459])  # Dropping whole pages leaves the least here.
    wanted, past = model(**inputs).logits, windowed(model, format="f16")
    feed(model, past, inputs, 459)
    with pytest.raises(KVCodecError, match="activate_past_recording"):
        past.crop(-65)
    assert list(map(ends_of, past.quantized)) == [[459], [459]]
    past.crop(-64)
    assert_continues(feed(model, past, inputs, 459), wanted)
    past.crop(-459)
    past.activate_past_recording()
    feed(model, past, inputs, 459)
    past.crop(-40)
    assert past.quantized[1].capacity <= BOUND
    assert_continues(feed(model, past, inputs, 459), wanted)


def test_assisted_decoding_may_drop_many_drafts_after_a_long_prompt():
    model, inputs = tiny("gpt_oss"), prompts([500])
    inputs["input_ids"][0, -2:] = inputs["input_ids"][0, 5:7]  # What follows there is the draft.
    stock, past = generate(model, **inputs, max_new_tokens=2), windowed(model, format="f16")
    stop = [lambda ids, *_, **__: torch.tensor([ids.shape[1] in (501, 502)])]
    given = {"prompt_lookup_num_tokens": 200, "max_new_tokens": 250, "stopping_criteria": stop}
    ours = generate(model, past, **inputs, **given)
    assert (ours.logits[0] - stock.logits[0]).abs().max() < 5e-3
    assert past.quantized[0].capacity <= BOUND
    assert ends_of(past.quantized[0]) == [ours.sequences.shape[1] - 1]


@pytest.mark.parametrize("cached", [0, 40])
def test_a_long_pass_that_fails_is_undone(cached):
    model, inputs = tiny("gemma2"), prompts([500])
    wanted, past = model(**inputs).logits[:, :50], windowed(model, format="f16")
    if cached:
        feed(model, past, inputs, cached)
    last = model.model.layers[1].self_attn.v_proj
    hook = last.register_forward_hook(lambda *call: call[2] * torch.nan)
    with hook, pytest.raises(KVCodecError, match="NaN"):
        feed(model, past, inputs, 500)
    with pytest.raises(KVCodecError, match=f"back at {cached} tokens"):
        feed(model, past, inputs, 501)
    assert_continues(feed(model, past, inputs, 50), wanted)


def test_windows_are_stored_and_restored_at_their_positions():
    model, inputs = tiny("gemma4"), prompts([450])
    stock, plain = generate(model, **inputs), transformers.DynamicCache(config=model.config)
    with hf.Recording(plain) as recording:
        feed(model, plain, inputs, 449)
    every_token = hf.from_transformers(plain, model.config, recording=recording)
    feed(model, ours := windowed(model, format="f16"), inputs, 449)
    for data, capacity in (
        (kvcodec.compress(every_token, lossless=True), 600),
        (attention.compress(ours.quantized, window=ours.windows, lossless=True), None),
    ):
        assert kvcodec.info(data).window == [12, None]
        past = windowed(model, format="f16", capacity=capacity)
        past.restore(data)
        with pytest.raises(KVCodecError, match="cannot go back"):
            past.crop(-65)
        assert_alike(generate(model, past, **inputs), stock)
        assert past.quantized[0].capacity <= BOUND


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4"])
def test_a_stores_hit_fills_only_the_windows(kind):
    model, inputs = tiny(kind), prompts([420, 30])
    stock, cached = generate(model, **inputs, max_new_tokens=2), cached_model(model, "memory://")
    for expected in ([0, 0], [419, 29]):
        past = windowed(model, format="f16")
        assert_alike(generate(cached, past, **inputs, max_new_tokens=2), stock)
        assert cached.reused_by_row == expected
        assert past.quantized[0].capacity <= BOUND
        assert list(map(ends_of, past.quantized)) == [[421, 31]] * 2


def test_by_default_a_sliding_layer_keeps_all_tokens_and_can_be_cropped_anywhere():
    model, inputs = tiny("mistral"), prompts([459])
    wanted, past = model(**inputs).logits, quantized(model, format="f16")
    feed(model, past, inputs, 459)
    past.crop(-400)
    assert_continues(feed(model, past, inputs, 459), wanted)


def test_a_long_pass_that_stops_among_the_sharing_layers_is_undone():
    model, inputs = tiny("gemma4"), prompts([600])
    wanted, past = model(**inputs).logits, windowed(model, format="f16")
    feed(model, past, inputs, 40)
    hook = model.model.layers[4].register_forward_pre_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        model(inputs["input_ids"][:, 40:], **{hf.cache_keyword(model): past}, logits_to_keep=1)
    with pytest.raises(KVCodecError, match="back at 40 tokens"):
        feed(model, past, inputs, 600)
    assert_continues(feed(model, past, inputs, 600), wanted)
