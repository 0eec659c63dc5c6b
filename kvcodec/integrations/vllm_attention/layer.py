"""The attention of one of vLLM's layers."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionImpl

from kvcodec.attention import PagedCache, RaggedBatch
from kvcodec.integrations.vllm_attention import prefill
from kvcodec.integrations.vllm_attention.dtypes import CACHE_DTYPES
from kvcodec.integrations.vllm_attention.prefill import PagedLayer, Scoring, VarlenAttention
from kvcodec.integrations.vllm_attention.refusals import engine_reasons, layer_reasons, refuse
from kvcodec.runtime.arithmetic import ceil_div

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention

    from kvcodec.integrations.vllm_attention.builder import StepMetadata

# `PagedCache.attend` takes this much for each element of its queries. The split-KV partial results
# of either it or FlashAttention come on top.
_SCRATCH_BYTES_PER_QUERY_ELEMENT = 6
_SPLIT_SCRATCH_BYTES = 48 << 20
_FLASH_MAX_DIM = 256
_FLASH_MAX_SINKS = 64


def find_flash_attention(dim: int, sinks: Tensor | None) -> VarlenAttention | None:
    """Returns vLLM's FlashAttention, if it can serve a layer in the model's dtype."""
    is_half = torch.get_default_dtype() in (torch.float16, torch.bfloat16)
    if not current_platform.is_cuda() or not is_half or dim > _FLASH_MAX_DIM:
        return None
    from vllm.v1.attention.backends import fa_utils

    version = fa_utils.get_flash_attn_version(head_size=dim, has_sinks=sinks is not None)
    # Version 4 compiles a kernel for each new kind of batch, which a request would wait for.
    if version not in (2, 3):
        return None
    if sinks is not None:
        if version != 3 or sinks.dtype != torch.bfloat16 or len(sinks) > _FLASH_MAX_SINKS:
            return None
    return partial(fa_utils.flash_attn_varlen_func, fa_version=version)


class KVCodecAttentionImpl(AttentionImpl):  # type: ignore[misc]
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **options: object,
    ) -> None:
        refuse(engine_reasons(get_current_vllm_config()) + layer_reasons(alibi_slopes, options))
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.scoring = Scoring(self.scale, sliding_window, logits_soft_cap or None, sinks)
        self.flash = find_flash_attention(head_size, sinks)
        self._format = CACHE_DTYPES[kv_cache_dtype]
        # The tensor that vLLM last bound, and our view of it. vLLM knows this attribute by its
        # name, and clears it when it frees a cache.
        self._kv_view_cache: tuple[Tensor, PagedLayer] | None = None

    def forward(
        self,
        layer: "Attention",
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: "StepMetadata | None",
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """`kv_cache` is uint8 `[pages, kv_heads, 64, page_bytes / 64]`."""
        if output_scale is not None or output_block_scale is not None:
            refuse(["fused quantisation of attention's output is not supported"])
        # The layer is asked each time, since a drafter may make it share a cache after it is built.
        if layer.kv_sharing_target_layer_name is not None:
            key = value = None
        elif key is None or value is None:
            refuse(["the model writes to the cache by itself"])
        if attn_metadata is None:  # vLLM is measuring how much memory a step takes.
            self._allocate_scratch(query)
            return output.zero_()
        view = self._kv_view_cache
        if view is None or view[0] is not kv_cache:
            pages = kv_cache.view(*kv_cache.shape[:2], -1)
            view = self._kv_view_cache = kv_cache, self._over(pages)
        parts = attn_metadata.parts.get(self.scoring.window, ()) if self.flash else ()
        batch, out = attn_metadata.batch, output
        if query.shape[0] != attn_metadata.tokens:  # Only the tensors are padded, not the batch.
            real = slice(attn_metadata.tokens)
            query, out = query[real], output[real]
            if key is not None and value is not None:
                key, value = key[real], value[real]
        view[1].attend(query, key, value, batch, parts, out)
        return output

    def _over(self, pages: Tensor) -> PagedLayer:
        return PagedLayer(pages, self.head_size, self._format, self.scoring, self.flash)

    def _allocate_scratch(self, query: Tensor) -> None:
        """Allocates, for a moment, the most that a step with these queries can take."""
        size = _SCRATCH_BYTES_PER_QUERY_ELEMENT * query.numel()
        if self.flash:  # The two ways to attend take turns.
            size = max(size, prefill.SCRATCH_BYTES)
        query.new_empty(size + _SPLIT_SCRATCH_BYTES, dtype=torch.uint8)

    def warm_up(self, dtype: torch.dtype, device: torch.device) -> None:
        """Runs the kernels on a few pages of its own, so that no request waits for a compiler.

        A step with a prompt launches the decoding kernel as well as the prefill kernel.
        """
        tokens = prefill.LONG_QUERY_TOKENS
        count = ceil_div(tokens, PagedCache.PAGE_TOKENS)
        page_bytes = PagedCache.page_bytes(self.head_size, self._format)
        integers = partial(torch.tensor, dtype=torch.int32, device=device)
        zeros = partial(torch.zeros, device=device)
        layer = self._over(zeros(count, self.num_kv_heads, page_bytes, dtype=torch.uint8))
        q = zeros(tokens, self.num_heads, self.head_size, dtype=dtype)
        kv, out = q[:, : self.num_kv_heads], torch.empty_like(q)
        host = prefill.HostBatch(query_starts=[0, tokens], max_lengths=[tokens])
        table = integers([list(range(count))])
        batch = RaggedBatch(table, integers(host.query_starts), integers(host.max_lengths), tokens)
        layer.attend(q, kv, kv, batch, (), out)
        if self.flash:
            size = prefill.expanded_page_bytes(self.head_size, dtype)
            parts = prefill.split_batch(batch, host, self.scoring.window, self.num_kv_heads, size)
            layer.attend(q, kv, kv, batch, parts, out)
