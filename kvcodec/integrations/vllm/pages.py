"""Presents vLLM's pages as the views `[pages, heads, page_size, dim]` that the codec takes.

vLLM hands over one tensor for each layer, `[pages, heads, page_size, key_dim + value_dim]`. Its
strides tell the memory order and any padding, but the attention backend decides what lies where
within a page.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcodec.cache import KVCache
from kvcodec.errors import KVCodecError
from kvcodec.rope import Rope
from kvcodec.rope.config import Ropes
from kvcodec.runtime.arrays import Integers

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.kv_cache_interface import AttentionSpec

NULL_BLOCK = 0  # stands in for the blocks that have left a sliding window

# In these backends a token's row is its key and then its value.
_ROW_BACKENDS = (
    *("FLASH_ATTN", "FLASH_ATTN_DIFFKV", "FLASHINFER", "FLEX_ATTENTION"),
    *("TRITON_ATTN", "TRITON_ATTN_DIFFKV", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
)
# In these it is a latent and then a rotated key, which kvcodec treats as keys and values.
_MLA_BACKENDS = ("CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "TRITON_MLA")
_CPU_BACKEND = "CPU_ATTN"
_UNQUANTISED = ("auto", "float16", "bfloat16")
_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


class _Layer(NamedTuple):
    keys: Tensor
    values: Tensor
    key_scale: float | None
    value_scale: float | None
    rope: Rope | None


def paged_cache(
    pages: Mapping[str, Tensor],
    specs: Mapping[str, "AttentionSpec"],
    modules: Mapping[str, "Attention"],
    rope: Ropes,
    *,
    interleave_latents: bool = True,
) -> KVCache[Tensor]:
    """Returns views of a worker's pages. All three mappings are keyed by the layers' names.

    vLLM's own MLA models pair neighbouring channels, so a latent's `rope` is made to do the same,
    unless `interleave_latents` is false.
    """
    layers: dict[int, _Layer] = {}  # by the address of their pages
    for name in sorted(specs, key=lambda name: (_indices_in(name), name)):
        try:
            own_rope = _rope_of(name, rope)
            layer = _layer(pages[name], specs[name], modules[name], own_rope, interleave_latents)
        except KVCodecError as error:
            raise KVCodecError(f"kvcodec does not know the pages of {name}: {error}") from None
        layers.setdefault(layer.keys.data_ptr(), layer)  # some layers use another's pages
    for name, tensor in pages.items():
        if tensor.data_ptr() not in layers:
            raise KVCodecError(
                f"vLLM has pages for {name} but does not describe them, so a hit would leave them "
                "empty; leave the connector out"
            )
    keys, values, key_scales, value_scales, ropes = map(list, zip(*layers.values(), strict=True))
    return KVCache(keys, values, rope=ropes, key_scale=key_scales, value_scale=value_scales)


def slots_of(blocks: Sequence[int], block_size: int) -> Integers:
    """Returns each token's slot, or -1 if its block is `NULL_BLOCK`.

    A block may be several pages, but they follow one another, so its slots are consecutive.
    """
    ids = np.asarray(blocks, np.int64)[:, None]
    return np.where(ids == NULL_BLOCK, -1, ids * block_size + np.arange(block_size)).ravel()


def _layer(
    pages: Tensor, spec: "AttentionSpec", module: "Attention", rope: Rope | None, interleave: bool
) -> _Layer:
    """Splits one layer's pages into keys and values, and refuses layouts that it does not know."""
    backend = module.get_attn_backend().get_name()
    known = (*_ROW_BACKENDS, *_MLA_BACKENDS, _CPU_BACKEND)
    if backend not in known:
        raise KVCodecError(f"its backend is {backend}; choose one of {', '.join(known)}")
    if pages.device.type not in ("cpu", "cuda") or torch.version.hip:
        raise KVCodecError("they are neither on an NVIDIA GPU nor on the CPU")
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
        raise KVCodecError(
            f"they are {list(pages.shape)}, not [pages, {expected[0]}, a divisor of "
            f"{spec.block_size}, {expected[1]}]"
        )
    if backend != _CPU_BACKEND:
        return _Layer(numbers[..., : dims[0]], numbers[..., dims[0] :], *scales, rope)
    _check_cpu_kernel(pages, module, numbers.dtype, scales)
    return _Layer(*_cpu_views(numbers), *scales, rope)


def _as_numbers(pages: Tensor, cache_dtype: str) -> Tensor:
    """Views the pages as the type that they hold, since vLLM keeps fp8 numbers as bytes."""
    if cache_dtype in _FP8 and pages.itemsize == 1:
        return pages.view(_FP8[cache_dtype])
    if cache_dtype in _UNQUANTISED and pages.is_floating_point() and pages.itemsize > 1:
        return pages
    raise KVCodecError(
        f"they hold {cache_dtype} as {pages.dtype}; "
        f"set --kv-cache-dtype to one of {', '.join((*_UNQUANTISED, *_FP8))}"
    )


def _cpu_views(pages: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and the values in pages of the CPU backend.

    There a head's part of a page is all its keys, channel by channel, and then all its values.
    """
    count, heads, page_size, width = pages.shape
    if width % 2 or pages.stride()[2:] != (width, 1):
        raise KVCodecError("a head's part of a page is not in one piece")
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
        raise KVCodecError(
            "this processor's kernel packs them in its own way; "
            "with AMX, --dtype float16 or float32 selects the plain kernel"
        )


def _indices_in(name: str) -> list[int]:
    """Returns the numbers in a name such as "model.layers.12.self_attn.attn"."""
    return [int(number) for number in re.findall(r"\d+", name)]


def _rope_of(name: str, rope: Ropes) -> Rope | None:
    if not isinstance(rope, list):
        return rope
    indices = _indices_in(name)  # a draft model's layers come after those that the config lists
    return rope[indices[0]] if indices and indices[0] < len(rope) else None
