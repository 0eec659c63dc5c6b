"""Tiny random models, and the comparison of `CachedModel` with the plain model."""

import torch
import transformers

from kvcodec.integrations.hf_store import CachedModel

SETTINGS = {
    "vocab_size": 16,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,  # so that a wrong cache shows in the logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
_VARIANTS = {
    "gemma": (
        "gemma3_text",
        {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "mistral": ("mistral", {"sliding_window": 16}),
}


def tiny(kind="llama", **more):
    model_type, own = _VARIANTS.get(kind, (kind, {}))
    config = transformers.AutoConfig.for_model(model_type, **SETTINGS | own | more)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def prompt(tokens):
    return torch.randint(3, 16, (1, tokens))


def cached_model(model, url, **options):
    return CachedModel(model, url, **{"chunk_tokens": 8, "lossless": True} | options)


def generate(cached, ids, salt=None, plain=None, **arguments):
    """Returns the sequences that `cached` generates, and how many tokens it reused.

    They must be the answer of the model `plain`, which by default is the wrapped one.
    """
    arguments = {"max_new_tokens": 6} | arguments
    arguments |= {"suppress_tokens": [0]}  # or the next turn would seem to have padding
    arguments |= {"return_dict_in_generate": True, "output_logits": True}
    ids = ids.to(cached.model.device)
    # The plain call comes second, since it could clear what an earlier call left in the model.
    torch.manual_seed(len(ids[0]))
    found = cached.generate(input_ids=ids, salt=salt, **arguments)
    torch.manual_seed(len(ids[0]))
    expected = (plain or cached.model).generate(input_ids=ids, **arguments)
    assert torch.equal(found.sequences, expected.sequences)
    assert torch.allclose(torch.stack(found.logits), torch.stack(expected.logits), atol=1e-3)
    return found.sequences.cpu(), cached.reused


def hits(cached, ids, **arguments):
    """Generates twice, and returns whether each call reused anything."""
    return [bool(generate(cached, ids, max_new_tokens=2, **arguments)[1]) for _ in range(2)]
