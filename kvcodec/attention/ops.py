"""Sends a call to the CPU or the GPU, as a custom op where autograd or torch.compile must see it.

Plain eager calls bypass torch's dispatcher, which costs more than a short decoding step. An op
takes only tensors and numbers, so the records of layer.py are taken apart and rebuilt around it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from kvcodec.attention import cpu, cuda, launcher
from kvcodec.attention.layer import AttentionParams, Call, Layer, LayerSpec
from kvcodec.attention.tiling import Tiling

_Remember = Callable[[cuda.PreparedStep], None]
_LAYER_TENSORS = [name for name in Layer._fields if name != "spec"]


def step(
    layer: Layer, call: Call, params: AttentionParams, remember: _Remember | None = None
) -> Tensor:
    """Runs a call, and returns attention's result, or an empty tensor if there are no queries.

    `remember` is given the prepared step, if the call goes straight to the GPU.
    """
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call)
    if tracked or torch.compiler.is_compiling():  # The op refuses a backward pass.
        *options, tiling = params
        return _step_op(*call, *layer.tensors, tuple(layer.spec), *options, tuple(tiling))
    return _step(layer, call, params, remember)


def dequantize(layer: Layer, t0: int, t1: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the keys and values of the positions `[t0, t1)`."""
    return _dequantize_op(layer.tensors, tuple(layer.spec), t0, t1, dtype)


def empty_result(q: Tensor | None, k: Tensor | None, *others: object) -> Tensor:
    """Allocates a step's result. It is token-major in memory, as the output projection wants."""
    if q is None:
        assert k is not None
        return k.new_empty(0)
    _, heads, tokens, dim = shape = q.shape
    return q.new_empty_strided(shape, (tokens * heads * dim, dim, heads * dim, 1))


def _step(
    layer: Layer, call: Call, params: AttentionParams, remember: _Remember | None = None
) -> Tensor:
    out = empty_result(call.q, call.k)
    if not call.tokens:
        return out
    if gpu := launcher.launcher_for(layer.exact):
        prepared = cuda.PreparedStep(gpu, layer, call, params, out)
        prepared.run(call, out)
        if remember:
            remember(prepared)
    else:
        cpu.step(layer, call, params, out)
    return out


@torch.library.custom_op("kvcodec::attention_step", mutates_args=_LAYER_TENSORS)
def _step_op(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    counts: Tensor | None,
    sink_logits: Tensor | None,
    key_slabs: Tensor,
    value_slabs: Tensor,
    exact: Tensor,
    means: Tensor,
    headers: Tensor,
    sequences: Tensor,
    refusals: Tensor,
    spec: list[int],
    scale: float,
    softcap: float,
    window: int,
    window_sinks: int,
    keep: bool,
    check: bool,
    tiling: list[int],
) -> Tensor:
    tensors = key_slabs, value_slabs, exact, means, headers, sequences, refusals
    params = AttentionParams(scale, softcap, window, window_sinks, keep, check, Tiling(*tiling))
    return _step(Layer(*tensors, LayerSpec(*spec)), Call(q, k, v, counts, sink_logits), params)


def _empty_rows(
    tensors: list[Tensor], spec: list[int], t0: int, t1: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    sizes = LayerSpec(*spec)
    keys = tensors[0].new_empty((sizes.batch, sizes.heads, t1 - t0, sizes.dim), dtype=dtype)
    return keys, torch.empty_like(keys)


@torch.library.custom_op("kvcodec::dequantize", mutates_args=())
def _dequantize_op(
    tensors: list[Tensor], spec: list[int], t0: int, t1: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    layer = Layer._make([*tensors, LayerSpec(*spec)])
    outs = _empty_rows(tensors, spec, t0, t1, dtype)
    if t0 == t1:
        return outs
    if gpu := launcher.launcher_for(layer.exact):
        cuda.dequantize(gpu, layer, t0, outs)
    else:
        cpu.dequantize(layer, t0, outs)
    return outs


_step_op.register_fake(empty_result)
_dequantize_op.register_fake(_empty_rows)
