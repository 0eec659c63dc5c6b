"""Tiny random models of the families that are not plain attention in every layer."""

import torch
import transformers

from support.families import tiny_config

_SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"] * 2}
_DELTA = {"layer_types": ["linear_attention", "full_attention"] * 2}
_DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
# With few heads, many of an indexer's scores would be 0, and chance would break the ties.
_INDEXER = {"index_n_heads": 24, "index_head_dim": 64, "index_topk": 12}

WINDOWS = {
    "gemma3_text": _SLIDING,
    "gemma4_text": _SLIDING | {"global_head_dim": 64},
    "gpt_oss": _SLIDING,
    "llama4_text": {"attention_chunk_size": 12},
}
STATES = {
    "qwen3_5_text": _DELTA,
    "qwen3_next": _DELTA,
    "nemotron_h": {
        "layers_block_type": ["mamba", "mlp", "attention", "mamba", "attention"],
        **{"mamba_num_heads": 4, "mamba_head_dim": 24, "n_groups": 1},
        **{"ssm_state_size": 8, "chunk_size": 8},
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2, **_MAMBA},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}
SPARSE = {
    "deepseek_v32": _INDEXER,
    "glm_moe_dsa": _INDEXER,
    "deepseek_v4": _INDEXER
    | {"head_dim": 128, "o_groups": 1, "o_lora_rank": 8, "sliding_window": 12, "index_topk": 4}
    | {"num_key_value_heads": 1},
}
OTHERS = {
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 96},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 3, "n_groups": 1, "state_size": 8, "chunk_size": 8},
}
FAMILIES = WINDOWS | STATES | SPARSE


def hybrid(family, **settings):
    """Its weights are large enough for a wrong cache to show in the logits."""
    settings = (FAMILIES | OTHERS)[family] | {"eos_token_id": None} | settings
    config = tiny_config(family, initializer_range=0.2, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()
