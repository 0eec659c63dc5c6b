"""Presents vLLM's pages as the views `[pages, heads, page_size, dim]` that the codec takes.

vLLM hands over one tensor for each layer, `[pages, heads, page_size, key_dim + value_dim]`. Its
strides tell the memory order and any padding, but the attention backend decides what lies where
within a page. Pages whose layout is not known are presented as whole blocks of bytes, and those of
kvcodec's own cache types as rows of bytes that mean nothing by themselves.
"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from kvcodec.attention import PAGE_LAYOUT_VERSION, PagedCache
from kvcodec.errors import KVCodecError
from kvcodec.integrations.vllm.groups import is_packed
from kvcodec.integrations.vllm_attention.dtypes import CACHE_DTYPES
from kvcodec.rope import Rope
from kvcodec.runtime.arithmetic import round_up
from kvcodec.runtime.arrays import Integers

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheSpec, MambaSpec

NULL_BLOCK = 0  # stands in for the blocks that have left a sliding window

# In these backends a token's row is its key and then its value.
_ROW_BACKENDS = (
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
)
# In these it is a latent and then a rotated key, which kvcodec treats as keys and values.
_MLA_BACKENDS = (
    *("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA"),
    *("FLASH_ATTN_MLA_SPARSE", "FLASHINFER_MLA_SPARSE", "FLASHMLA_SPARSE"),
)
_CPU_BACKEND = "CPU_ATTN"
_UNQUANTISED = ("auto", "float16", "bfloat16")
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class UnknownPagesError(KVCodecError):
    """Says why a layer's pages cannot be taken for keys and values.

    Attributes:
        fingerprint: tells their layout from others that vLLM would describe alike.
    """

    def __init__(self, reason: str, fingerprint: str = "") -> None:
        super().__init__(reason)
        self.fingerprint = fingerprint


class Layer(NamedTuple):
    """The pools of one attention layer's pages."""

    keys: Tensor
    values: Tensor | None = None
    key_scale: float | None = None
    value_scale: float | None = None
    rope: Rope | None = None


def slots_of(blocks: Sequence[int], block_size: int) -> Integers:
    """Returns each token's slot, or -1 if its block is `NULL_BLOCK`.

    A block may be several pages, but they follow one another, so its slots are consecutive.
    """
    ids = np.asarray(blocks, np.int64)[:, None]
    return np.where(ids == NULL_BLOCK, -1, ids * block_size + np.arange(block_size)).ravel()


def attention_layer(
    pages: Tensor, spec: "AttentionSpec", module: "Attention", rope: Rope | None, interleave: bool
) -> Layer:
    """Splits one layer's pages into keys and values, or raises `UnknownPagesError`."""
    backend = module.get_attn_backend().get_name()
    if backend not in (*_ROW_BACKENDS, *_MLA_BACKENDS, _CPU_BACKEND):
        raise UnknownPagesError(f"their backend is {backend}")
    if is_packed(spec):
        raise UnknownPagesError(f"they are packed, as a {type(spec).__name__} of {spec.dtype}")
    numbers = _as_numbers(pages, module.kv_cache_dtype)
    scales = (None, None)
    if numbers.itemsize == 1:
        scales = (module._k_scale_float, module._v_scale_float)

    if backend in _MLA_BACKENDS:
        dims = (module.kv_lora_rank, module.qk_rope_head_dim)
        scales = (scales[0], scales[0])  # the whole row has the keys' scale
        if rope is not None:
            rope = replace(rope, interleaved=rope.interleaved or interleave, on_values=True)
    else:
        dims = (spec.head_size, spec.head_size_v)
    expected = (spec.num_kv_heads, sum(dims))
    if numbers.ndim != 4 or numbers.shape[1::2] != expected or spec.block_size % numbers.shape[2]:
        raise UnknownPagesError(
            f"they are {list(pages.shape)}, not [pages, {expected[0]}, a divisor of "
            f"{spec.block_size}, {expected[1]}]"
        )
    if backend != _CPU_BACKEND:
        return Layer(numbers[..., : dims[0]], numbers[..., dims[0] :], *scales, rope)
    _check_cpu_kernel(pages, module, numbers.dtype, scales)
    return Layer(*_cpu_views(numbers), *scales, rope)


def quantised_format(module: "Attention") -> list[object]:
    """Lists what decides the bytes of a layer with one of kvcodec's cache types, or else nothing.

    Those bytes are the same on every processor, and for every block size and memory order.
    """
    format = CACHE_DTYPES.get(getattr(module, "kv_cache_dtype", "auto"))
    return [format, PagedCache.FORMATS[format], PAGE_LAYOUT_VERSION] if format else []


def quantised_layer(name: str, pages: Tensor) -> Layer:
    """Passes a `PagedCache`'s bytes off as keys, which must then be coded without loss.

    A page is cut into as many rows as it has tokens, so that slots and windows address it as they
    do any other. No row is a token's own, so a save or a load must take whole pages. Each does, as
    chunks, hits and windows are all whole blocks.
    """
    if pages.ndim != 4 or pages.shape[2] != PagedCache.PAGE_TOKENS or pages.dtype != torch.uint8:
        raise KVCodecError(
            f"the pages of {name} are {list(pages.shape)} {pages.dtype}, "
            f"not [pages, heads, {PagedCache.PAGE_TOKENS}, bytes]"
        )
    # The coder's time goes by the number of elements, so they are as wide as a row allows.
    return Layer(pages.view(torch.float8_e4m3fn if pages.shape[3] % 2 else torch.bfloat16))


def _as_numbers(pages: Tensor, cache_dtype: str) -> Tensor:
    """Views the pages as the type that they hold, since vLLM keeps fp8 numbers as bytes."""
    if cache_dtype in _FP8 and pages.itemsize == 1:
        return pages.view(_FP8[cache_dtype])
    if cache_dtype in _UNQUANTISED and pages.is_floating_point() and pages.itemsize > 1:
        return pages
    raise UnknownPagesError(f"they hold {cache_dtype} as {pages.dtype}")


def _cpu_views(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and the values in pages of the CPU backend.

    There a head's part of a page is all its keys, channel by channel, and then all its values.
    """
    count, heads, page_size, width = pages.shape
    if width % 2 or pages.stride()[2:] != (width, 1):
        raise UnknownPagesError("a head's part of a page is not in one piece")
    keys, values = pages.view(count, heads, 2, -1).unbind(2)
    return keys.unflatten(-1, (-1, page_size)).mT, values.unflatten(-1, (page_size, -1))


def _check_cpu_kernel(
    pages: Tensor, module: "Attention", dtype: torch.dtype, scales: Sequence[float | None]
) -> None:
    """Has vLLM fill a spare page, and reads it back: the CPU's layout depends on the processor."""
    spare = torch.zeros((1, *pages.shape[1:]), dtype=pages.dtype)
    views = _cpu_views(spare.view(dtype))
    _, heads, page_size, dim = views[0].shape
    seeded = torch.Generator().manual_seed(0)
    # Every type of page, even fp8, holds these small integers exactly.
    rows = torch.randint(-4, 5, (2, page_size, heads, dim), generator=seeded).float()
    as_computed = module.dtype if dtype.itemsize == 1 else dtype
    key, value = ((x * (scale or 1)).to(as_computed) for x, scale in zip(rows, scales, strict=True))
    module.impl.do_kv_cache_update(module, key, value, spare, torch.arange(page_size))
    if not torch.equal(torch.cat(views).float().transpose(1, 2), rows):
        raise UnknownPagesError(
            "this processor's kernel packs them in its own way; "
            "with AMX, --dtype float16 or float32 selects the plain kernel",
            xxhash.xxh3_64_hexdigest(spare.view(torch.uint8).numpy().data),
        )


def block_pool(pages: Tensor, spec: "KVCacheSpec") -> Tensor:
    """Returns a view `[..., blocks, width]` of pages, in which a row stands for a block."""
    rows = spec.block_size // spec.tokens_per_state
    if pages.ndim != 4 or rows % pages.shape[2] or len(pages) % (rows // pages.shape[2]):
        raise KVCodecError(f"its pages are {list(pages.shape)}, with {rows} rows in each block")
    pages = pages.view(torch.uint8) if pages.itemsize == 1 else pages
    return pages.unflatten(0, (-1, rows // pages.shape[2])).movedim(0, -2)


def state_pools(pages: Tensor, spec: "MambaSpec") -> list[Tensor]:
    """Returns a view `[blocks, numbers]` of each of a recurrent layer's states, in its own type."""
    if pages.ndim != 4 or pages.shape[1:3] != (1, 1):
        raise KVCodecError(f"its pages are {list(pages.shape)}, not [blocks, 1, 1, bytes]")
    data, pools, offset = pages.view(torch.uint8)[:, 0, 0], [], 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        pools.append(data[:, offset : offset + size].view(dtype))
        offset += round_up(size, getattr(spec, "state_alignment", 1))
    return pools if offset == data.shape[1] else [data]


def facts_of(pages: Tensor, spec: "KVCacheSpec", module: "Attention") -> list[object]:
    """Lists what may decide the layout of pages that are stored as they are."""
    is_gpu = pages.device.type == "cuda"
    inner = [axis for axis in (1, 2, 3) if pages.shape[axis] > 1]
    return [
        module.get_attn_backend().get_name(),
        torch.cuda.get_device_capability(pages.device) if is_gpu else _cpu_features(),
        [pages.dtype, pages.shape[1:], sorted(inner, key=pages.stride), spec.block_size],
        [getattr(spec, name, None) for name in ("shapes", "dtypes", "kv_quant_mode")],
        [
            getattr(module, name, None)
            for name in ("kv_cache_dtype", "_k_scale_float", "_v_scale_float")
        ],
        os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT"),
    ]


def _cpu_features() -> list[str]:
    """Returns the instruction sets by which vLLM picks its kernels on a CPU."""
    names = (name for name, has in torch.cpu.get_capabilities().items() if has is True)
    return sorted(name for name in names if name.startswith(("avx", "amx", "sve", "bf16")))
