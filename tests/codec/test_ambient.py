"""No setting of torch's changes a result or breaks a call, and no call changes such a setting."""

import random
import warnings

import numpy as np
import pytest
import torch
import transformers
from support.ambient import changed
from support.caches import assert_same, moved, real
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, Rope, compress, decompress
from kvcodec.evaluation.texts import python_source


def default_dtype(dtype):
    return changed(torch.get_default_dtype, torch.set_default_dtype, dtype)


def matmul_precision(name):
    return changed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, name)


AMBIENT = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "default device": lambda device: torch.device("meta" if device == "cpu" else "cuda"),
    "default f64": lambda _: default_dtype(torch.float64),
    "default bf16": lambda _: default_dtype(torch.bfloat16),
    "inference mode": lambda _: torch.inference_mode(),
    "reduced precision": lambda _: matmul_precision("medium"),
}
each_ambient = pytest.mark.parametrize("ambient", AMBIENT.values(), ids=AMBIENT)


def process_state():
    return (
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_float32_matmul_precision(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")],
        torch.get_rng_state().numpy().tobytes(),
        random.getstate(),
        np.geterr(),
        list(warnings.filters),
    )


@each_ambient
@pytest.mark.parametrize("path", ["tkv2", "tkv1", "lossless", "mix", "profile"])
def test_coding(path, ambient, device):
    pages = [real(9, 2, 16, 64, skip=999 * i).bfloat16() for i in range(6)]
    pages[4][3, :, 5] *= 0.01
    cache = moved(KVCache(pages[:3], pages[3:], rope=Rope(1e4)), device)
    # Two profiles, since one keeps the copies that it made for a device.
    profiles = [
        random_profile(cache, weighing=True) if path == "profile" else None for _ in range(2)
    ]
    setting = {"kl": 1e-5} if profiles[0] else {"codec": path} if "tkv" in path else {path: True}
    slots = list(range(140))

    def results(profile):
        options = {"profile": profile, "slots": slots, **setting}
        out = torch.empty(kvcodec.max_size(cache, **options), dtype=torch.uint8, device=device)
        data = compress(cache, **options)
        size = kvcodec.compress_into(out, cache, **options)
        assert out[:size].cpu().numpy().tobytes() == data
        kvcodec.verify(data)
        ready = kvcodec.plan(data, profile=profile, device=device)
        return data, decompress(data, profile=profile, device=device, dtype="f32"), ready

    data, back, _ = results(profiles[0])
    with ambient(device):
        before = process_state()
        ambient_data, ambient_back, ready = results(profiles[1])
        assert process_state() == before
    assert ambient_data == data
    assert_same(ambient_back, back)

    # What was made there still serves afterwards, also to report a fault.
    again = KVCache.assemble(back.layout(), lambda array: torch.zeros_like(back.array(array)))
    ready.run(again.keys, again.values)
    ready.check()
    assert_same(again, back)
    ready.run(decode_only=True)
    assert ready.check()
    assert compress(cache, profile=profiles[1], slots=slots, **setting) == data


@pytest.mark.gpu
def test_a_profile_does_not_add_up_in_fp16(monkeypatch):
    cache = KVCache([real(16, 512, 128, skip=999 * layer) for layer in range(5)])
    profile = random_profile(cache, depth=4)
    data = compress(cache, profile=profile)
    exact = torch.stack(decompress(data, profile=profile).keys).cuda()

    def error():
        return (torch.stack(decompress(data, profile=profile, device="cuda").keys) - exact).norm()

    usual = error()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert error() < 1.02 * usual


def by_bytes(text, **_):
    ids = torch.tensor([list(text.encode())], device="cpu")
    return transformers.BatchEncoding({"input_ids": ids})


@pytest.fixture(scope="module")
def calibrated():
    """A model, a text, and the profile that they give under torch's usual settings."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "max_position_embeddings": 80}
    config = transformers.LlamaConfig(
        vocab_size=256, num_hidden_layers=2, num_attention_heads=2, **sizes
    )
    torch.manual_seed(0)
    model, text = transformers.LlamaForCausalLM(config).eval(), python_source("heapq.py")
    return model, text, kvcodec.calibrate(model, by_bytes, text, windows=2)


# The precision of matrix products is the model's too, so it changes the caches to learn from.
@pytest.mark.parametrize("name", [name for name in AMBIENT if name != "reduced precision"])
def test_calibration(name, calibrated):
    model, text, expected = calibrated
    with AMBIENT[name]("cpu"):
        before = process_state()
        assert kvcodec.calibrate(model, by_bytes, text, windows=2).hash == expected.hash
        assert process_state() == before
    assert all(parameter.grad is None for parameter in model.parameters())
