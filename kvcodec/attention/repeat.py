"""Repeats the KV heads of a packed projection, for attention code without grouped queries."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvcodec.attention import launcher
from kvcodec.attention.layer import DTYPES
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.runtime.cuda import Launch

_THREADS = 256
_MOST_WIDTH = 1 << 30


def repeat_kv(qkv: Tensor, heads: int, kv_heads: int) -> Tensor:
    """Turns `[batch, tokens, (heads + 2·kv_heads)·dim]` into `[batch, tokens, 3·heads·dim]`.

    Each head of the keys and values stands `heads / kv_heads` times in a row. The backward pass
    sums each group in f32.
    """
    kv_heads = whole_number("kv_heads", kv_heads, 1, 1 << 16)
    heads = whole_number("heads", heads, 1, 1 << 16)
    if heads % kv_heads:
        raise KVCodecError(
            f"heads must be a multiple of kv_heads, but {heads} is not of {kv_heads}"
        )
    if not isinstance(qkv, Tensor) or qkv.dtype not in (*DTYPES, torch.float64):
        raise KVCodecError("qkv must be a tensor of f64, f32, f16 or bf16")
    packed = heads + 2 * kv_heads
    if qkv.ndim != 3 or qkv.shape[2] % packed or not 0 < qkv.shape[2] <= _MOST_WIDTH:
        raise KVCodecError(f"qkv must be [batch, tokens, {packed}·dim], not {list(qkv.shape)}")
    return _regroup(qkv, heads, kv_heads, True)


def _result(x: Tensor, heads: int, kv_heads: int, widen: bool) -> Tensor:
    narrow, wide = heads + 2 * kv_heads, 3 * heads
    width = x.shape[2] // narrow * wide if widen else x.shape[2] // wide * narrow
    return x.new_empty(*x.shape[:2], width)


@torch.library.custom_op("kvcodec::repeat_kv", mutates_args=())
def _regroup(x: Tensor, heads: int, kv_heads: int, widen: bool) -> Tensor:
    """Repeats the heads, or sums them. Each is the other's derivative."""
    x, out, group = x.contiguous(), _result(x, heads, kv_heads, widen), heads // kv_heads
    narrow, wide = (x, out) if widen else (out, x)
    dim, gpu = wide.shape[2] // (3 * heads), launcher.launcher_for(x)
    if gpu and x.dtype in DTYPES and x.numel():
        aligned = 16 | dim * x.itemsize | x.data_ptr()
        width = (aligned & -aligned) // x.itemsize
        values = {
            "DTYPE": DTYPES.index(x.dtype),
            "DTYPE_BYTES": x.itemsize,
            "GROUP": group,
            "WIDTH": width,
        }
        defines = tuple(f"{name}={value}" for name, value in values.items())
        sizes = np.array([narrow.numel(), dim, heads * dim], np.int64) // width
        name, blocks = "repeat_heads" if widen else "sum_heads", -(-int(sizes[0]) // _THREADS)
        addresses = (np.array([each.data_ptr()], np.uint64) for each in (narrow, wide))
        gpu.launch(
            [Launch("attention/repeat_kv.cu", name, defines, blocks, _THREADS)], *addresses, sizes
        )
        return out
    queries = heads * dim
    out[..., :queries] = x[..., :queries]
    single = narrow[..., queries:].unflatten(-1, (-1, 1, dim))
    repeated = wide[..., queries:].unflatten(-1, (-1, group, dim))
    if widen:
        repeated.copy_(single)
    else:
        single.copy_(
            repeated.sum(-2, keepdim=True, dtype=torch.promote_types(x.dtype, torch.float32))
        )
    return out


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.heads, ctx.kv_heads, ctx.widen = inputs


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    return _regroup(gradient, ctx.heads, ctx.kv_heads, not ctx.widen), None, None, None


_regroup.register_fake(_result)
_regroup.register_autograd(_backward, setup_context=_keep)
