"""Tiny models with a quantised cache."""

import torch
import transformers

from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache
from support.families import tiny_config

SHAPE = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.1,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Layers 2 and 4 read the cache of layer 1, and layer 3 that of layer 0.
SHARING = SHAPE | {
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 3,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "full", "sliding", "full")],
    "sliding_window": 12,
    "hidden_size_per_layer_input": 8,
    "initializer_range": 0.05,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SHAPE),
    "gemma2": lambda: transformers.Gemma2Config(
        **SHAPE, sliding_window=12, attn_logit_softcapping=1.0
    ),
    "mistral": lambda: transformers.MistralConfig(**SHAPE, sliding_window=12),
    "gpt_oss": lambda: tiny_config("gpt_oss", **SHAPE, sliding_window=12, num_local_experts=2),
    "gemma3n": lambda: tiny_config(
        "gemma3n_text", **SHARING, activation_sparsity_pattern=[0.0] * 5, laurel_rank=4
    ),
    "gemma4": lambda: tiny_config("gemma4_text", **SHARING, global_head_dim=32),
}


def tiny(kind="llama", device="cpu", **settings):
    """Returns a random model that caches two layers. `kind` is in CONFIGS, or any `model_type`."""
    config = CONFIGS.get(kind, lambda: transformers.AutoConfig.for_model(kind, **SHAPE))()
    config.update(settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):  # These take a large share of attention, and differ by head.
            parameter.data = torch.linspace(1, 4, len(parameter))
        if kind in ("gemma3n", "gemma4") and name.endswith("q_norm.weight"):
            parameter.data /= 4  # Nothing else scales their logits, so fp16's rounding would show.
    return model.to(device).eval()


def quantized(model, **settings):
    """Switches the model to our attention, and returns a new cache for it."""
    model.set_attn_implementation("kvcodec")
    return QuantizedModelCache(model.config, **settings)


def prompts(lengths, device="cpu"):
    ids = torch.randint(1, 97, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": (ids * mask).to(device), "attention_mask": mask.long().to(device)}


def generate(model, past=None, **options):
    given = {hf.cache_keyword(model): past} if past is not None else {}
    options = {"max_new_tokens": 8, "do_sample": False} | options
    return model.generate(**given, **options, return_dict_in_generate=True, output_logits=True)


def assert_alike(ours, stock, tolerance=5e-3):
    assert torch.equal(ours.sequences, stock.sequences)
    assert (torch.stack(ours.logits) - torch.stack(stock.logits)).abs().max() < tolerance
