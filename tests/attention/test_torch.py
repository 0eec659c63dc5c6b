"""Attention among torch's machinery: autograd, torch.compile, CUDA graphs and streams."""

import pytest
import torch
from support import emulator
from support.attention import TOLERANCE, cache_for, in_calls, tensors, worst_error
from support.caches import real

from kvcodec import KVCodecError
from kvcodec.attention import QuantizedCache, repeat_kv


def repeated(qkv, heads, kv_heads):
    q, kv = qkv.unflatten(2, (heads + 2 * kv_heads, -1)).split([heads, 2 * kv_heads], 2)
    return torch.cat([q, kv.repeat_interleave(heads // kv_heads, 2)], 2).flatten(2)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "dtype"),
    [(8, 2, 64, torch.bfloat16), (6, 2, 5, torch.float16), (3, 3, 6, torch.float32)],
)
def test_repeat_kv_and_its_gradient_match_float64(heads, kv_heads, dim, dtype, backend):
    qkv = real(2, 37, (heads + 2 * kv_heads) * dim).to(backend, dtype).requires_grad_()
    wide = qkv.detach().double().requires_grad_()
    gradient = real(37, 2, 3 * heads * dim, skip=99).to(backend, dtype).transpose(0, 1)
    out, wanted = repeat_kv(qkv, heads, kv_heads), repeated(wide, heads, kv_heads)
    out.backward(gradient)
    wanted.backward(gradient.double())
    assert torch.equal(out, wanted.to(dtype))
    assert torch.equal(qkv.grad, wide.grad.to(dtype))
    assert repeat_kv(qkv[:, :0], heads, kv_heads).shape == (2, 0, 3 * heads * dim)


def test_repeat_kv_has_second_derivatives_and_refuses_bad_shapes():
    qkv = real(1, 2, 16).double().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: repeat_kv(x, 4, 2).square(), qkv)
    for arguments, message in [
        ((qkv, 3, 2), "multiple"),
        ((qkv, 6, 2), "10·dim"),
        ((qkv.long(), 4, 2), "f32"),
    ]:
        with pytest.raises(KVCodecError, match=message):
            repeat_kv(*arguments)


def test_attention_refuses_a_backward_pass():
    q, k, v = tensors(1, 1, 1, 5, 64)
    out = cache_for(k).attend(q.requires_grad_(), k, v)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        out.sum().backward()


def test_a_cache_made_in_inference_mode_works_outside_it():
    q, k, v = tensors(1, 1, 1, 5, 64)
    with torch.inference_mode():
        layer = cache_for(k)
    assert worst_error(layer, layer.attend(q, k, v), q, k, v) < TOLERANCE


def test_one_compiled_graph_serves_every_step(device):
    torch.compiler.reset()
    q, k, v = tensors(2, 2, 2, 40, 64, device)
    layer, eager = (cache_for(k, recent=4, smooth=True) for _ in range(2))

    @torch.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    def step(q, k, v):
        out = layer.attend(q, k, v, window=30, softcap=20.0)
        return out, repeat_kv(out.flatten(2), 2, 1), layer.dequantize(tokens=(0, 40))[0]

    with torch._dynamo.config.patch(error_on_recompile=True):
        for token in zip(*(x.split(1, 2) for x in (q, k, v)), strict=True):
            out, wide, keys = step(*token)
            assert torch.equal(out, eager.attend(*token, window=30, softcap=20.0))
        assert torch.equal(wide, repeated(out.flatten(2), 2, 1))
        assert torch.equal(keys, eager.dequantize()[0])
        with pytest.raises(KVCodecError, match="full"):
            step(*token)


@pytest.mark.gpu
def test_one_captured_graph_serves_every_step():
    q, k, v = tensors(2, 2, 4, 300, 128, "cuda", torch.bfloat16)
    wanted = in_calls(cache_for(k, 5000, recent=8, smooth=True), q, k, v, 1)
    layer, graph = cache_for(k, recent=8, smooth=True), torch.cuda.CUDAGraph()
    token = [x[:, :, :1].clone() for x in (q, k, v)]
    with torch.cuda.graph(graph):
        out = layer.attend(*token)
    for position in range(300):
        for static, x in zip(token, (q, k, v), strict=True):
            static.copy_(x[:, :, position : position + 1])
        graph.replay()
        assert torch.equal(out, wanted[:, :, position : position + 1])
    graph.replay()
    assert out.isnan().all()
    with pytest.raises(KVCodecError, match="full"):
        layer.check()
    assert layer.lengths == [300, 300]


@pytest.mark.parametrize("backend", ["emulated"], indirect=True)
def test_a_refusal_in_a_graph_spoils_every_step_until_it_is_raised(backend, monkeypatch):
    q, k, v = tensors(1, 1, 1, 4, 64)
    layer = cache_for(k)
    monkeypatch.setattr(emulator.Launcher, "capturing", True)
    assert layer.attend(q, k * 1e6, v).isnan().all()
    assert layer.attend(q, k, v).isnan().all()
    monkeypatch.setattr(emulator.Launcher, "capturing", False)
    with pytest.raises(KVCodecError, match="fp16"):
        layer.attend(q, k, v)
    assert worst_error(layer, layer.attend(q, k, v), q, k, v) < TOLERANCE


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_an_unchecked_call_leaves_its_refusal_for_later(backend):
    q, k, v = tensors(1, 1, 1, 4, 64, backend)
    layer = cache_for(k)
    assert layer.attend(q, k * 1e6, v, check=False).isnan().all()
    with pytest.raises(KVCodecError, match="fp16"):
        layer.check()
    assert worst_error(layer, layer.attend(q, k, v, check=False), q, k, v) < TOLERANCE


@pytest.mark.gpu
def test_calls_follow_the_current_stream():
    q, k, v = tensors(1, 2, 2, 200, 64, "cuda")
    layer, late = cache_for(k), torch.zeros_like(k)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        out = layer.attend(q, late.copy_(k), v)
        assert worst_error(layer, out, q, k, v) < TOLERANCE


@pytest.mark.gpu
def test_a_cache_of_more_than_2_to_the_32_bytes():
    q, k, v = tensors(1, 2, 4, 50, 128, "cuda")
    layer = QuantizedCache(1, 2, 128, 2**25, format="q8", device="cuda")
    assert worst_error(layer, in_calls(layer, q, k, v, [49, 1]), q, k, v) < TOLERANCE
