"""Describes a step's batch once, for all the layers that share a block table."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from kvcodec.attention import RaggedBatch
from kvcodec.integrations.vllm_attention import prefill
from kvcodec.integrations.vllm_attention.refusals import refuse, wrapper_reasons

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.kv_cache_interface import AttentionSpec


@dataclass
class StepMetadata:
    tokens: int
    batch: RaggedBatch
    # The batch's parts for each window (None for full attention), if it has long prompts.
    parts: dict[int | None, list[prefill.Part]]


def _unsplit(common: "CommonAttentionMetadata") -> StepMetadata:
    """Refers to vLLM's persistent buffers alone, so that a CUDA graph sees each new step."""
    if common.causal is not True:
        refuse(["attention that is not causal is not supported"])
    batch = RaggedBatch(
        block_table=common.block_table_tensor[: common.num_reqs],
        query_starts=common.query_start_loc,
        lengths=common.seq_lens,
        max_query_tokens=int(common.max_query_len),
        slots=common.slot_mapping[: common.num_actual_tokens],
    )
    return StepMetadata(common.num_actual_tokens, batch, parts={})


class KVCodecMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: "AttentionSpec",
        layer_names: list[str],
        vllm_config: "VllmConfig",
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        refuse(wrapper_reasons(type(self), KVCodecMetadataBuilder))
        modules = vllm_config.compilation_config.static_forward_context
        layers = [modules[name].impl for name in layer_names]
        dtype = modules[layer_names[0]].dtype
        # Without the hybrid allocator, layers with different windows share a block table.
        self._windows = {layer.scoring.window for layer in layers if layer.flash}
        self._head_page_bytes = prefill.expanded_page_bytes(kv_cache_spec.head_size, dtype)
        with torch.inference_mode():
            layers[0].warm_up(dtype, device)  # The others have its shape, and so its kernels.

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: "CommonAttentionMetadata",
        fast_build: bool = False,
    ) -> StepMetadata:
        common = common_attn_metadata
        step, max_lengths = _unsplit(common), common.seq_lens_cpu_upper_bound
        if step.batch.max_query_tokens < prefill.LONG_QUERY_TOKENS or max_lengths is None:
            return step
        host = prefill.HostBatch(common.query_start_loc_cpu.tolist(), max_lengths.tolist())
        kv_heads = self.kv_cache_spec.num_kv_heads
        step.parts = {
            window: prefill.split_batch(step.batch, host, window, kv_heads, self._head_page_bytes)
            for window in self._windows
        }
        return step

    def build_for_cudagraph_capture(
        self, common_attn_metadata: "CommonAttentionMetadata"
    ) -> StepMetadata:
        """A graph must serve any batch, and parts are made for one."""
        return _unsplit(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: StepMetadata) -> None:
        """Has nothing to do, since a drafter updates the batch's buffers in place."""
