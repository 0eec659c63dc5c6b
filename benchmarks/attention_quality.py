"""Scores the quantised caches' settings on the yardstick of `kvcodec eval`.

Usage: python benchmarks/attention_quality.py MODEL --text FILE...

The yardstick replaces the context's cache. The last column instead runs the whole text window
through `QuantizedModelCache`, as `generate` would, so that errors also reach later layers' keys.
"""

import argparse
from pathlib import Path
from statistics import fmean

import torch

from kvcodec import KVCache
from kvcodec.attention import QuantizedCache, to_cache
from kvcodec.evaluation import yardstick
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.texts import read_text
from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache

SETTINGS = [
    {"format": "q8", "smooth": False},
    {"format": "q4", "smooth": False},
    {"format": "q4", "smooth": False, "sinks": 32},
    {"format": "q4", "smooth": True},
    {"format": "q4", "smooth": True, "recent": 64},
    {"format": "q4_0", "smooth": False},
    {"format": "q4_0", "smooth": True},
    {"format": ("q8", "q4_0"), "smooth": True},
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--text", nargs="+", type=Path, required=True)
parser.add_argument("--context", type=int, default=1024)
parser.add_argument("--continuation", type=int, default=256)
parser.add_argument("--only", nargs="+", type=int, default=range(len(SETTINGS)), metavar="ROW")
arguments = parser.parse_args()
model, context = Model.load(arguments.model, "cpu"), arguments.context
texts = [read_text(path) for path in arguments.text]
windows = yardstick.windows_of(model, texts, context + arguments.continuation, 8)


def replaced(settings):
    """Returns a method for the yardstick, which quantises a cache with these settings."""

    def method(cache):
        layers = []
        for k, v in zip(cache.keys, cache.values, strict=True):
            layers.append(QuantizedCache(1, k.shape[1], k.shape[3], context, **settings))
            layers[-1].append(k, v)
        back = to_cache(layers, dtype=torch.float32)
        bits = 8 * sum(layer.nbytes for layer in layers) / cache.layout().size
        return KVCache(back.keys, back.values), bits

    return method


@torch.no_grad()
def predictions(ids, past):
    given = {hf.cache_keyword(model.model): past, "logits_to_keep": arguments.continuation}
    return model.model(ids, **given).logits[0].log_softmax(-1)


chosen = {str(SETTINGS[row]): SETTINGS[row] for row in arguments.only}
methods = {name: replaced(settings) for name, settings in chosen.items()}
scores = yardstick.evaluate(model, windows, context, methods)
expected = [predictions(ids, None) for ids in windows]
model.model.set_attn_implementation("kvcodec")
print(f"{'':56} bits held        KL   top-1  KL throughout")
for score, settings in zip(scores, chosen.values(), strict=True):
    ours = (
        predictions(ids, QuantizedModelCache(model.model.config, **settings)) for ids in windows
    )
    kl = fmean(map(yardstick.divergence, expected, ours))
    name, bits, replaced_kl, top1 = score
    print(f"{name:56} {bits:9.2f} {replaced_kl:9.5f} {top1:7.1%} {kl:14.5f}", flush=True)
