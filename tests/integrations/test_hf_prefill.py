"""`CachedModel.prefill` warms a store, and `explain` tells what `generate` would find in it."""

import pytest
import torch
import transformers
from support.hybrids import hybrid
from support.models import cached_model, generate, prompt, tiny
from support.padding import batch, joined
from support.stores import files, flip

from kvcodec import KVCodecError
from kvcodec.store.entry import label_in
from kvcodec.store.keys import TenantSalt, tenant_hash
from kvcodec.store.labels import salt_tag

MODELS = {"llama": tiny, "windows": lambda: tiny("gemma"), "states": lambda: hybrid("lfm2")}


def tokens_through(module):
    """Returns a list that collects each call's number of tokens, without using a hook."""
    counts, forward = [], module.forward
    module.forward = lambda x: counts.append(x.shape[1]) or forward(x)
    return counts


@pytest.mark.parametrize("name", MODELS)
def test_a_prefilled_prompt_hits_alone_and_with_a_question(name, tmp_path, device):
    model, ids = MODELS[name]().to(device), prompt(37)
    computed, logits = map(tokens_through, (model.get_input_embeddings(), model.lm_head))
    cached, other = cached_model(model, tmp_path), cached_model(model, tmp_path)
    assert cached.explain(prompt(60)).tokens == 0  # This runs the check.
    for given, new in [(ids, 37), (ids, 0), (joined(ids, prompt(9)), 9)]:
        computed.clear()
        assert cached.prefill(given, salt="tenant") == given.shape[1]
        assert (sum(computed), cached.reused) == (new, given.shape[1] - new)
    assert set(logits) == {1}
    assert generate(other, ids, salt="tenant")[1] == (32 if name == "states" else 36)
    assert generate(other, joined(ids, prompt(5)), salt="tenant")[1] == 37
    assert generate(other, ids)[1] == 0


def test_it_keeps_the_earlier_state_of_a_prompt_that_was_stored_as_an_answer():
    cached = cached_model(hybrid("lfm2"), "memory://")
    ids = generate(cached, prompt(12), max_new_tokens=16)[0][:, :-1]
    cached.prefill(ids)
    assert generate(cached, ids)[1] == 24


def test_it_replaces_a_damaged_entry(tmp_path):
    cached, ids = cached_model(tiny(), tmp_path), prompt(37)
    cached.prefill(ids)
    flip(files(tmp_path)[3])  # the third chunk
    assert (cached.prefill(ids), cached.reused) == (37, 16)
    assert generate(cached, ids)[1] == 36


def test_it_takes_prompts_in_the_forms_that_tokenizers_give():
    cached, prompts = cached_model(tiny(), "memory://"), [prompt(19), prompt(11)]
    lists, (ids, mask) = [each[0].tolist() for each in prompts], batch(prompts, side="right")
    encoding = transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask})
    assert (cached.prefill(**encoding), cached.reused_by_row) == (30, [0, 0])
    as_lists = {name: x.tolist() for name, x in encoding.items()}
    as_lists["mm_token_type_ids"] = (0 * ids).tolist()
    for given in ([encoding], [as_lists], [lists], batch(prompts), [ids], [ids.numpy()]):
        assert (cached.prefill(*given), cached.reused_by_row) == (30, [19, 11])
    for given in (lists[0], prompts[0][0], prompts[0].int()):
        assert (cached.prefill(given), cached.reused) == (19, 19)
        assert cached.explain(given).tokens == 18
    for given in (lists, as_lists):
        assert [each.tokens for each in cached.explain(given)] == [18, 10]
    assert cached.explain(encoding) == cached.explain(**encoding)
    assert [each.reason for each in cached.explain(lists, use_cache=False)] == ["bypassed"] * 2


def test_a_tokenizers_bookkeeping_is_ignored_unless_the_model_reads_it():
    cached, ids = cached_model(tiny(), "memory://"), prompt(9)[0].tolist()
    encoding = {"input_ids": ids, "length": [9], "overflow_to_sample_mapping": [0]}
    encoding |= {"offset_mapping": [(0, 1)] * 9, "special_tokens_mask": [0] * 9}
    encoding |= {"token_type_ids": [0] * 9}
    assert cached.prefill(encoding) == cached.prefill(**encoding) == 9
    assert cached.explain(encoding).tokens == 8
    config = transformers.GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=1)
    with pytest.raises(KVCodecError, match="token_type_ids"):  # GPT-2 embeds them, even zeros.
        cached_model(transformers.GPT2LMHeadModel(config).eval(), "memory://").prefill(encoding)


@pytest.mark.parametrize(
    ("given", "more", "message"),
    [
        ("some text", {}, "must be integers"),
        ([1.5, 2], {}, "must be integers"),
        ([], {}, "must be integers"),
        (None, {}, "must be integers"),
        ([[3], []], {}, "at least one token"),
        ([3, 16], {}, "from 0 to 15"),
        ([3, 4], {"attention_mask": [1]}, "shape of input_ids"),
        ([3, 4], {"pixel_values": torch.ones(1)}, "not used with pixel_values"),
    ],
)
def test_it_refuses_what_it_cannot_store(given, more, message):
    cached = cached_model(tiny(), "memory://")
    with pytest.raises(KVCodecError, match=message):
        cached.prefill(given, **more)
    assert not cached.store.stats().tokens_stored


def test_it_raises_if_the_model_or_the_store_keeps_nothing():
    model = tiny()
    with pytest.raises(KVCodecError, match="kept only .* of a prompt's 100 tokens"):
        cached_model(model, "memory://", max_bytes=20_000).prefill(prompt(100))
    cached = cached_model(model, "memory://")
    model.model.norm.register_forward_hook(lambda module, inputs, output: output + 1)
    with pytest.raises(KVCodecError, match="not used with a forward hook"):
        cached.prefill(prompt(20))
    assert "forward hook" in cached.bypassed


def test_explain_foretells_each_rows_hit_and_changes_nothing(tmp_path):
    model, known = tiny(), prompt(30)
    cached = cached_model(model, tmp_path)
    cached.prefill(known)
    before = files(tmp_path)
    ids, mask = batch([known, joined(known[:, :16], prompt(20)), prompt(5)])
    found = cached.explain(ids, attention_mask=mask, max_new_tokens=2)
    expected = [("hit", 29), ("never stored", 16), ("too short", 0)]
    assert [(each.reason, each.tokens) for each in found] == expected
    assert cached.explain(inputs=known, salt="another tenant").reason == "never stored"
    assert cached_model(model, tmp_path, lossless=False).explain(known).reason == "another setting"
    bypassed = cached.explain(ids, use_cache=False)
    assert [each.reason for each in bypassed] == ["bypassed"] * 3
    assert "use_cache=False" in bypassed[0].detail
    cached.store.flush()
    assert (files(tmp_path), cached.bypassed) == (before, None)
    generate(cached, ids, attention_mask=mask)
    assert cached.reused_by_row == [29, 16, 0]


@pytest.mark.parametrize(
    ("salt", "path", "options", "name"),
    [
        ("tenant", "an/llm", {}, "an/llm"),
        (TenantSalt(["tenant", 1], "tenant"), "", {}, "LlamaForCausalLM"),
        ("tenant", "an/llm", {"model_name": "mine"}, "mine"),
    ],
)
def test_entries_are_labelled_with_the_model_and_the_callers_salt(
    salt, path, options, name, tmp_path
):
    model, ids = tiny(), prompt(20)
    model.name_or_path = path
    cached = cached_model(model, tmp_path, **options)
    cached.prefill(ids, salt=salt)
    assert cached.explain(ids, salt=getattr(salt, "salt", salt)).tokens == 19
    for file in files(tmp_path):
        key = bytes.fromhex(file.stem)
        label = label_in(key, file.read_bytes())
        assert (label.model.name, label.salt_tag) == (name, salt_tag(key, tenant_hash("tenant")))
