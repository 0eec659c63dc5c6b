"""Sends a call to the CPU or the GPU, as a custom op where torch has to see it.

Plain eager calls go round the dispatcher, which costs more than a short decoding step.
"""

from typing import Any

import torch
from torch import Tensor

from kvcodec.attention import cpu, cuda, launcher
from kvcodec.attention.layer import TENSORS, Call, Layer, Sight
from kvcodec.attention.tiling import Tiling


def step(layer: Layer, call: Call, sight: Sight, tiling: Tiling) -> Tensor:
    """Attention's result, or an empty tensor if there are no queries."""
    tracked = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in call)
    if tracked or torch.compiler.is_compiling():  # the op refuses a backward pass
        return _step_op(*call, *layer.tensors, layer[TENSORS:], *sight, tuple(tiling))
    return _step(layer, call, sight, tiling)


def dequantize(layer: Layer, t0: int, t1: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _dequantize_op(layer.tensors, layer[TENSORS:], t0, t1, dtype)


def _result(layer: Layer, call: Call) -> Tensor:
    return layer.exact.new_empty(0) if call.q is None else call.result()


def _step(layer: Layer, call: Call, sight: Sight, tiling: Tiling) -> Tensor:
    result = _result(layer, call)
    out = None if call.q is None else result
    if not call.tokens:
        return result
    if gpu := launcher.launcher_for(layer.exact):
        cuda.step(gpu, layer, call, sight, tiling, out)
    else:
        cpu.step(layer, call, sight, out)
    return result


@torch.library.custom_op("kvcodec::attention_step", mutates_args=Layer._fields[:TENSORS])
def _step_op(
    q: Tensor | None,
    k: Tensor | None,
    v: Tensor | None,
    counts: Tensor | None,
    key_pages: Tensor,
    value_pages: Tensor,
    exact: Tensor,
    means: Tensor,
    sequences: Tensor,
    refusals: Tensor,
    numbers: list[int],
    scale: float,
    softcap: float,
    window: int,
    window_sinks: int,
    tiling: list[int],
) -> Tensor:
    layer = Layer(key_pages, value_pages, exact, means, sequences, refusals, *numbers)
    sight = Sight(scale, softcap, window, window_sinks)
    return _step(layer, Call(q, k, v, counts), sight, Tiling(*tiling))


@_step_op.register_fake
def _(*arguments: Any) -> Tensor:
    tensors, numbers = arguments[4 : 4 + TENSORS], arguments[4 + TENSORS]
    return _result(Layer(*tensors, *numbers), Call(*arguments[:4]))


def _rows(
    tensors: list[Tensor], numbers: list[int], t0: int, t1: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    layer = Layer._make([*tensors, *numbers])
    keys = layer.exact.new_empty((layer.batch, layer.heads, t1 - t0, layer.dim), dtype=dtype)
    return keys, torch.empty_like(keys)


@torch.library.custom_op("kvcodec::dequantize", mutates_args=())
def _dequantize_op(
    tensors: list[Tensor], numbers: list[int], t0: int, t1: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    layer, outs = Layer._make([*tensors, *numbers]), _rows(tensors, numbers, t0, t1, dtype)
    if t0 == t1:
        return outs
    if gpu := launcher.launcher_for(layer.exact):
        cuda.dequantize(gpu, layer, t0, outs)
    else:
        cpu.dequantize(layer, t0, outs)
    return outs


_dequantize_op.register_fake(_rows)
