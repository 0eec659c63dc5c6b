"""No state of torch changes what a quantised cache gives, and no call changes torch's state."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from support.ambient import changed
from support.attention import tensors
from support.caches import same_bits
from support.quantized_models import quantized, tiny

from kvcodec import KVCodecError, attention
from kvcodec.attention import QuantizedCache, repeat_kv
from kvcodec.integrations import hf

STATES = {
    "autocast to bf16": lambda device: torch.autocast(device, torch.bfloat16),
    "autocast to fp16": lambda device: torch.autocast(device, torch.float16),
    "default device": lambda _: torch.device("meta"),
    "default f64": lambda _: changed(
        torch.get_default_dtype, torch.set_default_dtype, torch.float64
    ),
    "default bf16": lambda _: changed(
        torch.get_default_dtype, torch.set_default_dtype, torch.bfloat16
    ),
    "matmul precision": lambda _: changed(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
    "inference mode": lambda _: torch.inference_mode(),
    "no gradients": lambda _: torch.no_grad(),
}


def torch_state(device):
    return [
        torch.is_autocast_enabled(device),
        torch.get_default_device(),
        torch.get_default_dtype(),
        torch.get_float32_matmul_precision(),
        torch.is_inference_mode_enabled(),
        torch.is_grad_enabled(),
        torch.get_num_threads(),
        torch.get_rng_state().tolist(),
    ]


def use_every_call(q, k, v, format):
    settings = {"format": format, "recent": 5, "smooth": True, "device": k.device}
    layer, other = (QuantizedCache(2, 1, 64, 90, **settings) for _ in range(2))
    results = [layer.attend(q, k, v, lengths=[80, 70], softcap=9.0, window=60)]
    with pytest.raises(KVCodecError, match="sequence 0, head 0, new token 0"):
        layer.append(k[:, :, :2] * 1e9, v[:, :, :2], lengths=[2, 1])
    layer.truncate(40)  # so far that the ring is refilled from the blocks
    layer.select([1, 0])
    layer.reserve(100)
    layer.append(k[:, :, :3], v[:, :, :3])
    packed = layer.export_packed()
    other.import_packed(packed)
    results += [*packed.values(), other.attend(q[:, :, :1]), *other.dequantize(dtype=k.dtype)]
    data = attention.compress(other, lossless=True)
    results += attention.restore(data, **settings)[0].dequantize()
    return [*results, repeat_kv(k.flatten(2), 2, 1)]


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize(
    ("format", "dtype"), [("q4", torch.float32), (("q8", "q4_0"), torch.float16)], ids=str
)
def test_every_call_gives_the_same_bits(state, format, dtype, device):
    q, k, v = (x.requires_grad_() for x in tensors(2, 1, 2, 80, 64, device, dtype))
    wanted = use_every_call(q, k, v, format)
    with STATES[state](device):
        before = torch_state(device)
        found = use_every_call(q, k, v, format)
        assert torch_state(device) == before
    assert all(same_bits(a.detach(), b.detach()) for a, b in zip(found, wanted, strict=True))


@pytest.mark.parametrize("state", ["default device", "inference mode", "autocast to bf16"])
@torch.no_grad()
def test_a_models_cache_edited_in_one_state_goes_on_in_another(state):
    model, ids = tiny(), torch.randint(1, 97, (2, 40))
    keyword, logits = hf.cache_keyword(model), []
    for context in (nullcontext(), STATES[state]("cpu")):
        past = quantized(model)
        model(ids, **{keyword: past})
        with context:
            past.crop(-3)
            past.batch_repeat_interleave(2)
            past.batch_select_indices([3, 0, 1])
        logits.append(model(ids[[1, 0, 0], -3:], **{keyword: past}).logits)
    assert torch.equal(*logits)


@torch.no_grad()
def test_a_model_under_autocast_predicts_as_with_the_stock_cache(device):
    model, ids = tiny(device=device), torch.randint(1, 97, (1, 40), device=device)
    keyword, exact = hf.cache_keyword(model), model(ids).logits
    with torch.autocast(device, torch.bfloat16):
        stock = model(ids, **{keyword: transformers.DynamicCache(config=model.config)}).logits
        ours = model(ids, **{keyword: quantized(model, format="q4", recent=64)}).logits
    assert (ours - exact).norm() < 1.5 * (stock - exact).norm()
