"""A profile knows its model's weights, wherever kvcodec is shown a model."""

import copy
import json

import pytest
import torch
from safetensors.torch import save_file
from support import vllm
from support.adapters import adapted, lora
from support.calibration import PROSE, by_bytes, tiny_model
from support.models import cached_model, prompt, tiny
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError, Profile, cli
from kvcodec.integrations.vllm.registration import Registration
from kvcodec.integrations.vllm.settings import check_extra_config
from kvcodec.profile.file import DESCRIPTION

CACHE = KVCache(*([torch.ones(2, 8, 32)] * 2,) * 2)  # of a `tiny` model's shape
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def model():
    return tiny()


@pytest.fixture
def profile(model):
    return random_profile(CACHE, model=model)


def tuned(model, name=KEYS):
    """Returns a copy in which one matrix has moved by a hundredth of its spread."""
    other = copy.deepcopy(model)
    weight = other.get_parameter(name).data
    weight += 0.01 * weight.std() * torch.randn_like(weight)
    return other


def saved(model, folder):
    folder.mkdir(exist_ok=True)
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def test_calibration_records_the_weights_and_the_shard():
    model = tiny_model()
    profile = kvcodec.calibrate(model, by_bytes, PROSE[:100], windows=1, shard=(1, 2))
    described = profile.info()
    assert (described.version, described.shard, described.sampled_matrices) == (2, (1, 2), 50)
    assert profile.check_weights(model) is None
    with pytest.raises(KVCodecError, match="50 of 50 matrices differ"):
        profile.check_weights(tiny_model(seed=1))


@pytest.mark.parametrize("learnt", [torch.float32, torch.float16, torch.bfloat16])
def test_any_type_of_the_same_weights_passes_and_a_tuned_matrix_does_not(model, learnt, tmp_path):
    model.get_parameter(KEYS).data[::2] *= 1e-6  # fp16 keeps hardly a bit of these
    profile = random_profile(CACHE, model=copy.deepcopy(model).to(learnt))
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        same, other = copy.deepcopy(model).to(dtype), tuned(model).to(dtype)
        assert profile.check_weights(same) is None
        assert profile.check_weights(saved(same, tmp_path)) is None
        for given in (other, saved(other, tmp_path)):
            with pytest.raises(KVCodecError, match=r"1 of 15 .*layers.1.self_attn.k_proj.*--any-w"):
                profile.check_weights(given)
            assert "other weights" in profile.check_weights(given, any_weights=True)


def test_a_quantised_model_is_judged_by_its_embeddings_alone(model, profile, tmp_path):
    def quantised(model):
        """Has one matrix in integers, and another rescaled to make up for it."""
        other = tuned(model, "model.layers.0.mlp.up_proj.weight")
        integers = torch.nn.Parameter(other.get_parameter(KEYS).to(torch.int8), requires_grad=False)
        other.model.layers[1].self_attn.k_proj.weight = integers
        return other

    same, other = quantised(model), quantised(tuned(model, "model.embed_tokens.weight"))
    for given in (same, saved(same, tmp_path / "same")):
        assert "cannot tell" in profile.check_weights(given)
    for given in (other, saved(other, tmp_path / "other")):
        with pytest.raises(KVCodecError, match="embed_tokens"):
            profile.check_weights(given)
    assert "none of the layers' weights" in random_profile(CACHE, model=same).check_weights(model)


def test_what_cannot_be_compared_gives_a_warning(model, profile, tmp_path):
    assert "version 1" in random_profile(CACHE).check_weights(model)
    assert "15 of 15 matrices are" in profile.check_weights(copy.deepcopy(model).to("meta"))
    assert "not on this machine" in profile.check_weights(tmp_path / "absent")
    assert "no weights in" in profile.check_weights(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"a pickle")
    assert "not in safetensors" in profile.check_weights(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"half a download")
    assert "cannot tell" in profile.check_weights(tmp_path)
    with pytest.raises(KVCodecError, match="expected a transformers model"):
        profile.check_weights(None)


def test_a_model_whose_experts_are_renamed_in_its_files_passes(tmp_path):
    model = tiny("mixtral", num_local_experts=2)
    model.save_pretrained(tmp_path)
    assert random_profile(CACHE, model=model).check_weights(tmp_path) is None


def test_an_adapter_does_not_make_a_model_another():
    torch.manual_seed(1)
    plain, wrapped = tiny(), adapted(lora())
    assert random_profile(CACHE, model=plain).check_weights(wrapped) is None
    learnt_through_it = random_profile(CACHE, model=wrapped)
    assert "cannot tell" in learnt_through_it.check_weights(wrapped.merge_and_unload())


def test_a_model_of_another_size_is_refused(profile):
    with pytest.raises(KVCodecError, match="15 of 15 matrices differ.*if .* the same shapes, pass"):
        profile.check_weights(tiny(hidden_size=32))


@pytest.mark.parametrize(
    "change",
    [
        {"weights": None},
        {"weights": [{"name": "a", "shape": [1, 1], "values": [0.0]}]},
        {"weights": [{"name": "a", "shape": [1, -1], "values": [0.0] * 16}]},
        {"weights": [{"name": "a", "shape": [1, 1], "values": ["0"] * 16}]},
        {"shard": [2, 2]},
    ],
)
def test_a_malformed_description_is_refused(profile, change):
    header = json.loads(bytes(profile.file_buffers()[0][8:]))
    with pytest.raises(KVCodecError, match="weight|its rank"):
        Profile(json.loads(header["__metadata__"][DESCRIPTION]) | change, {})


def test_cached_model(model, profile, tmp_path, caplog):
    profile.save(tmp_path / "profile")
    options = {"profile": tmp_path / "profile", "lossless": False}
    other, ids = tuned(model), prompt(12)
    with pytest.raises(KVCodecError, match="other weights"):
        cached_model(other, tmp_path / "kv", **options)
    with pytest.raises(KVCodecError, match="other weights"):
        cached_model(other, "memory://", options=kvcodec.CodingOptions(**options), lossless=False)
    assert not (tmp_path / "kv").exists()
    cached_model(other, "memory://", any_weights=True, **options).close()
    assert "other weights" in caplog.text

    original = copy.deepcopy(model.state_dict())
    with cached_model(model, "memory://", **options) as cached:
        for weights, bypassed in [
            (other.state_dict(), "a profile of other weights"),
            (original, None),
        ]:
            model.load_state_dict(weights)
            cached.generate(ids, max_new_tokens=1)
            assert cached.bypassed == bypassed


def test_cached_model_says_that_it_bypasses_a_profile_of_other_shapes(model, caplog):
    one_head = random_profile(KVCache(*([torch.ones(1, 8, 32)] * 2,) * 2), model=model)
    with cached_model(model, "memory://", profile=one_head, lossless=False) as cached:
        for _ in range(2):
            assert cached.generate(prompt(12), max_new_tokens=1).shape == (1, 13)
            assert "a profile that does not fit" in cached.bypassed and "[1, 32]" in cached.bypassed
    assert caplog.messages == [f"the store is not used with {cached.bypassed}"]


def test_the_connector(model, profile, tmp_path, caplog):
    def register(folder, **options):
        config = vllm.engine_config(weights="w", profile=str(tmp_path / "profile"), **options)
        chosen = vllm.settings(config, vllm.spec(num_kv_heads=2, head_size=32, head_size_v=32), 2)
        _, layers = vllm.pool("LBNHC", (2, 8, 2, 16, 64), torch.bfloat16, "cpu")
        engine = vllm.serving(model.config.to_dict(), layers, vllm.attention(), folder=folder)
        caplog.clear()
        Registration(engine, "0.35.0", layers, chosen)
        return caplog.text

    profile.save(tmp_path / "profile")
    other = saved(tuned(model), tmp_path / "other")
    assert not register(saved(model, tmp_path / "same"))
    with pytest.raises(KVCodecError, match='"any_weights": true'):
        register(other)
    assert "other weights" in register(other, any_weights=True)
    assert "cannot tell" in register("s3://bucket/model")
    with pytest.raises(KVCodecError, match="true or false"):
        check_extra_config({"url": "memory://", "any_weights": "false"})


def test_the_connector_refuses_the_profile_of_another_rank(model, profile, tmp_path):
    described = json.loads(profile._description.text) | {"shard": [0, 2]}
    Profile(described, profile._tensors).save(tmp_path / "profile")
    config = vllm.engine_config(2, weights="w", profile=str(tmp_path / "profile"))
    chosen = vllm.settings(config, vllm.spec(num_kv_heads=2, head_size=32, head_size_v=32), 2)
    _, layers = vllm.pool("LBNHC", (2, 8, 2, 16, 64), torch.bfloat16, "cpu")
    engine = vllm.serving(model.config.to_dict(), layers, vllm.attention())
    assert Registration(engine, "0.35.0", layers, chosen, rank=0).options.profile
    with pytest.raises(KVCodecError, match="rank 1 was given the profile of rank 0"):
        Registration(engine, "0.35.0", layers, chosen, rank=1)


def test_compress_with_a_model_and_a_profile(model, profile, tmp_path, capsys):
    profile.save(tmp_path / "profile")
    kvcodec.save(CACHE, source := tmp_path / "cache.safetensors")
    command = ["compress", str(source), "--profile", str(tmp_path / "profile"), "-f", "--model"]
    other = str(saved(tuned(model), tmp_path / "other"))
    assert cli.main([*command, other]) == 1
    assert "--any-weights" in capsys.readouterr().err and not list(tmp_path.glob("*.kvc"))
    assert cli.main([*command, other, "--any-weights"]) == 0
    assert "check: the profile was calibrated on other weights" in capsys.readouterr().err
    assert cli.main([*command, str(saved(model, tmp_path / "same"))]) == 0
    assert not capsys.readouterr().err
