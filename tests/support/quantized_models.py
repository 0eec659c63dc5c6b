"""Tiny models with a quantised cache."""

import transformers

from kvcodec.integrations.hf_attention import QuantizedModelCache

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
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SHAPE),
    "gemma2": lambda: transformers.Gemma2Config(
        **SHAPE, sliding_window=12, attn_logit_softcapping=1.0
    ),
    "mistral": lambda: transformers.MistralConfig(**SHAPE, sliding_window=12),
}


def tiny(kind="llama", device="cpu", **settings):
    """Returns a random model of two layers. `kind` is in CONFIGS, or is any `model_type`."""
    config = CONFIGS.get(kind, lambda: transformers.AutoConfig.for_model(kind, **SHAPE))()
    config.update(settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(device).eval()


def quantized(model, **settings):
    """Switches the model to our attention, and returns a new cache for it."""
    model.set_attn_implementation("kvcodec")
    return QuantizedModelCache(model.config, **settings)
