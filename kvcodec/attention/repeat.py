"""Repeats the KV heads of a packed projection, for attention code that does not know GQA."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from kvcodec.attention import launcher
from kvcodec.attention.layer import DTYPES
from kvcodec.errors import KVCodecError, whole_number
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.cuda import Grid, Launch

_THREADS = 256
_MAX_WIDTH = 1 << 30  # The kernels count a token's elements in 32 bits.
_MAX_PACK_BYTES = 16  # A thread loads at most this much with one instruction.


def repeat_kv(qkv: Tensor, heads: int, kv_heads: int) -> Tensor:
    """Turns `[batch, tokens, (heads + 2·kv_heads)·dim]` into `[batch, tokens, 3·heads·dim]`.

    Each head of the keys and values appears `heads / kv_heads` times in a row. The backward pass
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
    if qkv.ndim != 3 or qkv.shape[2] % packed or not 0 < qkv.shape[2] <= _MAX_WIDTH:
        raise KVCodecError(f"qkv must be [batch, tokens, {packed}·dim], not {list(qkv.shape)}")
    return _regroup(qkv, heads, kv_heads, widen=True)


def _empty_result(x: Tensor, heads: int, kv_heads: int, widen: bool) -> Tensor:
    narrow, wide = heads + 2 * kv_heads, 3 * heads
    width = x.shape[2] // narrow * wide if widen else x.shape[2] // wide * narrow
    return x.new_empty(*x.shape[:2], width)


@torch.library.custom_op("kvcodec::repeat_kv", mutates_args=())
def _regroup(x: Tensor, heads: int, kv_heads: int, widen: bool) -> Tensor:
    """Repeats the KV heads if `widen`, or else sums them. Each is the other's derivative."""
    x, out, group = x.contiguous(), _empty_result(x, heads, kv_heads, widen), heads // kv_heads
    narrow, wide = (x, out) if widen else (out, x)
    dim, gpu = wide.shape[2] // (3 * heads), launcher.launcher_for(x)
    if gpu and x.dtype in DTYPES and x.numel():
        # A pack is the largest power of two that divides both a head's bytes and the address.
        width = math.gcd(_MAX_PACK_BYTES, dim * x.itemsize, x.data_ptr()) // x.itemsize
        element = f"DTYPE={DTYPES[x.dtype]}", f"DTYPE_BYTES={x.itemsize}"
        defines = (*element, f"GROUP={group}", f"WIDTH={width}")
        name = "repeat_heads" if widen else "sum_heads"
        blocks = ceil_div(narrow.numel() // width, _THREADS)
        launch = Launch("attention/repeat_kv.cu", name, defines, Grid(blocks, _THREADS))
        addresses = (ctypes.c_void_p(each.data_ptr()) for each in (narrow, wide))
        size_head_queries = (n // width for n in (narrow.numel(), dim, heads * dim))
        gpu.launch([launch], *addresses, (ctypes.c_int64 * 3)(*size_head_queries))
        return out
    queries = heads * dim
    out[..., :queries] = x[..., :queries]
    single = narrow[..., queries:].unflatten(-1, (-1, 1, dim))
    repeated = wide[..., queries:].unflatten(-1, (-1, group, dim))
    if widen:
        repeated.copy_(single)
    else:
        sum_type = torch.promote_types(x.dtype, torch.float32)
        single.copy_(repeated.sum(-2, keepdim=True, dtype=sum_type))
    return out


def _save_context(ctx: Any, inputs: tuple[object, ...], output: Tensor) -> None:
    _, ctx.heads, ctx.kv_heads, ctx.widen = inputs


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
    return _regroup(gradient, ctx.heads, ctx.kv_heads, widen=not ctx.widen), None, None, None


_regroup.register_fake(_empty_result)
_regroup.register_autograd(_backward, setup_context=_save_context)
