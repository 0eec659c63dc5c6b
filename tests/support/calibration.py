"""A tiny random model that reads bytes as tokens, to calibrate profiles on, and its cache."""

import torch
import transformers

from kvcodec import KVCache
from kvcodec.evaluation.model import Model
from support.caches import ROOT, arrays, rms
from support.configs import TINY

PROSE = (ROOT / "samples/prompt.txt").read_text()
SHAPE = {"num_hidden_layers": 7, "vocab_size": 256, "max_position_embeddings": 320, "head_dim": 18}


def by_bytes(text, **_):
    return transformers.BatchEncoding({"input_ids": torch.tensor([list(text.encode())])})


def tiny_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**TINY | SHAPE, initializer_range=0.15)
    return transformers.LlamaForCausalLM(config).eval()


def tiny_cache():
    """Two sequences of 300 tokens."""
    ids = torch.tensor([list(PROSE.encode()[:300]), list(PROSE.encode()[300:600])])
    return Model(tiny_model(), by_bytes).prefill(ids)


def sliced(cache, t0, t1, sequences=slice(None)):
    keys, values = ([x[sequences, :, t0:t1] for x in each] for each in (cache.keys, cache.values))
    return KVCache(keys, values, rope=cache.rope, start=t0)


def error_between(a, b):
    return max(
        rms(x, y) / y.float().std().item() for x, y in zip(arrays(a), arrays(b), strict=True)
    )
