"""Configs of tiny models, for any family."""

import pytest
import transformers

# A config gets those of these that it has. No head is `hidden_size / heads` wide by chance.
SMALL = {
    **dict.fromkeys(["hidden_size", "d_model"], 48),
    **dict.fromkeys(["num_attention_heads", "n_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["num_hidden_layers", "n_layers"], 4),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "intermediate_size_mlp"], 8),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_k"], 2),
    **dict.fromkeys(["n_group", "topk_group"], 1),
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 256),
    **dict.fromkeys(["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim"], 16),
    **{"head_dim": 32, "qk_rope_head_dim": 32, "pad_token_id": 0, "bos_token_id": 1},
    "eos_token_id": 2,
}


def tiny_config(model_type, **settings):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    make = transformers.CONFIG_MAPPING[model_type]
    known = make().to_dict()
    return make(**{name: value for name, value in SMALL.items() if name in known} | settings)
