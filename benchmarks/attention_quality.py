"""Measures quantised caches as they are used: every token is computed over the quantised cache.

Usage: python benchmarks/attention_quality.py MODEL TEXTS.json [--caches NAME...] [--context N]

TEXTS.json maps each kind of text to a list of texts, and each text gives one window from its start.
The figure is the mean KL divergence of the window's last 256 predictions from those of the plain
model, in f32. Errors reach later layers' keys and values here, which they do not in `kvcodec eval`.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import AttentionInterface

from kvcodec.attention import PagedCache, QuantizedCache, RaggedBatch
from kvcodec.bench.workload import require
from kvcodec.evaluation.baselines import BASELINES
from kvcodec.evaluation.model import Model
from kvcodec.evaluation.yardstick import divergence

CONTINUATION = 256


def plain(q, k, v, scale):
    """Each of these attends over one sequence, and returns the result and the cache's bytes."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return sdpa(q, k, v, is_causal=True, scale=scale), 0


def fp8(q, k, v, scale):
    """Rounds keys and values to e4m3 with a scale of 1, as vLLM does. Queries stay exact."""
    rounded = map(BASELINES["fp8"].round_trip, (k, v))
    return plain(q, *rounded, scale)[0], 2 * k.numel()


def paged(format, q, k, v, scale):
    _, heads, tokens, dim = k.shape
    count = len(range(0, tokens, PagedCache.PAGE_TOKENS))
    pages = k.new_empty(count, heads, PagedCache.page_bytes(dim, format), dtype=torch.uint8)
    integers = partial(torch.tensor, dtype=torch.int32, device=k.device)
    batch = RaggedBatch(integers([range(count)]), integers([0, tokens]), integers([tokens]), tokens)
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    out = PagedCache(pages, dim, format=format).attend(q, batch, k, v, scale=scale)
    return out.transpose(0, 1)[None], pages.nbytes


def contiguous(q, k, v, scale, **settings):
    _, heads, tokens, dim = k.shape
    layer = QuantizedCache(1, heads, dim, tokens, device=k.device, **settings)
    return layer.attend(q, k, v, scale=scale), layer.nbytes


CACHES = {
    "fp8": fp8,
    **{format: partial(paged, format) for format in PagedCache.FORMATS},
    "q8": partial(contiguous, format="q8"),
    "q4": partial(contiguous, format="q4"),
    "q4,smooth": partial(contiguous, format="q4", smooth=True),
    "q4,smooth,recent": partial(contiguous, format="q4", smooth=True, recent=64),
    "q4_0,smooth": partial(contiguous, format="q4_0", smooth=True),
    "q6_h/q4_0,smooth,recent": partial(contiguous, format=("q6_h", "q4_0"), smooth=True, recent=64),
}


@torch.no_grad()
def predictions(model, ids, cache):
    """Returns the last logprobs over that cache, and its bits for each value."""
    bits = []

    def attend(module, q, k, v, mask, *, scaling, **options):
        require(not options.get("sliding_window"), "this benchmark knows only full attention")
        out, size = cache(q, k, v, scaling)
        bits.append(8 * size / (2 * k.numel()))
        return out.transpose(1, 2), None

    AttentionInterface.register("measured", attend)
    model.set_attn_implementation("measured")
    logits = model(ids, use_cache=False, logits_to_keep=CONTINUATION).logits
    return logits[0].log_softmax(-1), fmean(bits)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("texts", type=Path)
parser.add_argument("--caches", nargs="+", choices=CACHES, default=CACHES)
parser.add_argument("--context", type=int, default=1024)
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()
loaded, tokens = Model.load(arguments.model, arguments.device), arguments.context + CONTINUATION
model = loaded.model.float()
for kind, texts in json.loads(arguments.texts.read_text()).items():
    windows = [loaded.tokens(text)[:, :tokens] for text in texts]
    require(all(ids.shape[1] == tokens for ids in windows), f"a text of {kind} is too short")
    expected = [predictions(model, ids, plain)[0] for ids in windows]
    for name in arguments.caches:
        got, bits = zip(*(predictions(model, ids, CACHES[name]) for ids in windows), strict=True)
        kls = list(map(divergence, expected, got))
        each = " ".join(f"{kl:.4f}" for kl in kls)
        print(f"{kind:8} {name:24} {bits[0]:5.2f} bits  KL {fmean(kls):.5f}  ({each})", flush=True)
