"""Whatever changes a model's cache makes `CachedModel` miss, and nothing else does."""

from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from peft.utils.hotswap import hotswap_adapter
from support.adapters import KNOWN, NEW, adapted, lora
from support.feeding import feed
from support.models import cached_model, generate, hits, prompt, tiny

from kvcodec import KVCodecError, PrefixStore
from kvcodec.integrations import hf, hf_identity
from kvcodec.integrations.hf_store import namespace_of


def values_weight(model):
    return model.model.layers[0].self_attn.v_proj.weight


def test_the_namespace_does_not_follow_the_name(tmp_path):
    model = tiny()
    model.save_pretrained(tmp_path / "renamed")
    renamed = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "renamed")
    assert namespace_of(renamed) == namespace_of(model)


def stub(name="weight", dtype=torch.int16, shape=(2, 3)):
    model = torch.nn.Module()
    model.register_buffer(name, torch.arange(6, dtype=torch.int16).view(dtype).view(shape))
    model.config = SimpleNamespace(to_dict=lambda: {"layers": {1: 2}, "use_cache": True})
    return model


def test_the_same_bytes_under_another_name_type_or_shape_are_another_model():
    models = [stub(), stub(name="bias"), stub(dtype=torch.float16), stub(shape=(3, 2))]
    assert len({namespace_of(model) for model in models}) == 4
    assert len({repr(hf_identity.fingerprint(model)) for model in models}) == 4


def test_the_namespace_is_the_first_releases():
    assert namespace_of(stub()) == "transformers-9017c5edc2873e029aef38dc7b191840"


@pytest.mark.parametrize(
    ("make", "adapters"),
    [
        (tiny, []),
        (lambda: tiny("gemma2"), []),
        (lambda: adapted(lora()), 4 * ["[['default'], [], False, {'default': 1.0}]"]),
        (lambda: adapted(lora(use_dora=True)), 4 * ["[['default'], [], False, {'default': 1.0}]"]),
    ],
    ids=["llama", "gemma2", "lora", "dora"],
)
def test_entries_under_the_first_releases_salt_hit(make, adapters, tmp_path):
    model, ids = make(), prompt(20)
    cache = hf.from_transformers(feed(model, ids)[1], model.config)
    with PrefixStore(tmp_path, namespace_of(model), chunk_tokens=8, lossless=True) as store:
        store.put(ids, cache, salt=["tenant", None, [adapters, False], False])
    with cached_model(model, tmp_path) as cached:
        assert generate(cached, ids, salt="tenant")[1] == 16


CHANGES = {
    "a write": lambda model: values_weight(model).mul_(2),
    "a write through .data": lambda model: values_weight(model).data[-1, -1:].add_(1),
    "rows swapped": lambda model: values_weight(model).data.copy_(values_weight(model).flip(0)),
    "a buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "the config": lambda model: model.config.update({"rms_norm_eps": 0.1}),
    "a merged adapter": lambda model: peft.get_peft_model(model, lora()).merge_and_unload(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("namespace", [None, "my own"])
def test_a_model_that_changes_in_use_misses(change, namespace):
    model, ids = tiny(), prompt(20)
    cached = cached_model(model, "memory://", namespace=namespace)
    assert hits(cached, ids) == NEW
    with torch.no_grad():
        CHANGES[change](model)
    assert hits(cached, ids) == NEW


def test_weights_that_change_back_hit_again():
    model, ids = tiny(), prompt(20)
    cached = cached_model(model, "memory://")
    for expected in (NEW, NEW, KNOWN, KNOWN):
        assert hits(cached, ids) == expected
        values_weight(model).data.neg_()


def test_offloaded_weights_need_a_namespace(tmp_path):
    tiny().save_pretrained(tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], "cpu")
    places |= {"model.rotary_emb": "cpu", "model.layers.1": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload"
    )
    with pytest.raises(KVCodecError, match="pass namespace="):
        cached_model(model, "memory://")
    cached, ids = cached_model(model, "memory://", namespace="mine"), prompt(20)
    assert hits(cached, ids) == NEW
    values_weight(model).data.neg_()
    assert hits(cached, ids) == NEW


@pytest.mark.parametrize("offset", [0, 1, 3])
def test_a_folded_tensor_shows_any_write_and_any_swap(offset, device):
    weight = torch.randn(offset + 300 * 64, device=device).half()[offset:].view(300, 64)

    def folded():
        return torch.cat(hf_identity._folded(weight.view(-1).view(torch.uint8))).tolist()

    seen = [folded()]
    for place in ((0, 0), (150, 7), (-1, -1)):
        weight[place] += 1
        seen.append(folded())
    weight[[10, 42]] = weight[[42, 10]]
    seen.append(folded())
    assert len({*map(tuple, seen)}) == 5
    assert len(seen[0]) < weight.nbytes / 4


def test_each_state_of_the_adapters_has_its_own_entries(tmp_path):
    model, ids = adapted(lora()), prompt(20)
    model.add_adapter("legal", lora())
    cached = cached_model(model.eval(), "memory://")
    assert hits(cached, ids) == NEW
    model.set_adapter("legal")
    assert hits(cached, ids) == NEW
    with model.disable_adapter():
        assert hits(cached, ids) == NEW
    model.model.model.layers[0].self_attn.v_proj.set_scale("legal", 0.5)
    assert hits(cached, ids) == NEW
    model.model.model.layers[0].self_attn.v_proj.set_scale("legal", 1)
    model.set_adapter("default")
    assert hits(cached, ids) == KNOWN
    peft.get_peft_model(tiny(), lora()).save_pretrained(tmp_path)
    hotswap_adapter(model, tmp_path, "default", torch_device="cpu")
    assert hits(cached, ids) == NEW


def test_merged_weights_with_the_adapter_on_top_are_another_model(tmp_path):
    merged, twice, ids = adapted(lora()), adapted(lora()), prompt(20)
    merged.merge_adapter()
    twice.load_state_dict(merged.state_dict())
    for model in (merged, twice):
        with cached_model(model, tmp_path) as cached:
            assert hits(cached, ids) == NEW


def test_other_methods_settings_are_in_the_key(tmp_path):
    ids, common = prompt(20), {"n_frequency": 50, "init_weights": False}
    for scaling, targets, expected in [
        (100, ["k_proj", "v_proj"], NEW),
        (300, ["k_proj", "v_proj"], NEW),
        (100, ["v_proj", "k_proj"], KNOWN),
    ]:
        model = adapted(peft.FourierFTConfig(target_modules=targets, scaling=scaling, **common))
        model.peft_config["default"].base_model_name_or_path = str(targets)
        with cached_model(model, tmp_path) as cached:
            assert hits(cached, ids) == expected


def test_a_lora_variant_puts_the_adapters_settings_in_the_key():
    model = adapted(lora())
    assert not hf_identity.adapter_settings(model)
    model.model.model.layers[0].self_attn.v_proj.lora_variant["default"] = object()
    assert "lora_alpha" in hf_identity.adapter_settings(model)[0]


def test_autocast_and_its_type_are_in_the_key():
    cached, ids, reused = cached_model(tiny(), "memory://"), prompt(20), []
    for dtype in 2 * (None, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            cached.generate(ids, max_new_tokens=2)
        reused.append(cached.reused)
    assert reused == [0, 0, 0, 19, 19, 19]
