"""Runs a model over tokens."""

import torch
import transformers

from kvcodec.integrations import hf


@torch.no_grad()
def feed(model, ids, past=None):
    """Returns the log-probabilities after each of `ids`, and the cache that now includes them."""
    past = transformers.DynamicCache(config=model.config) if past is None else past
    return model(ids, **{hf.cache_keyword(model): past}).logits.log_softmax(-1), past
