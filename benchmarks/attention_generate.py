"""Measures the speed and peak memory of `generate` on a random model of Llama-3-8B's shape.

Python's time bounds a short step, and a busy host can double it from one second to the next. So the
caches take many turns, and the spread of their ratio is printed. Then they take turns step by step,
which compares them more closely. For the short case alone:

    python benchmarks/attention_generate.py 1x2048 --formats q4
"""

import argparse
import time
from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import transformers

from kvcodec.bench.workload import require
from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache

PREFILL, NEW = 2048, 24  # tokens that are prefilled at once, and that are generated
SINGLE_STEPS = 200  # that each cache takes in turn, after a short prompt
# A random model magnifies any error, but logits that are unrelated have a cosine near 0.
MIN_COSINES = {"q4": 0.3, "q8": 0.9}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shapes", nargs="*", default=["1x2048", "8x32768"], metavar="BATCHxPROMPT")
parser.add_argument("--formats", nargs="+", default=list(MIN_COSINES), choices=MIN_COSINES)
parser.add_argument("--repeats", type=int, help="by default 21, or 1 if the prefill takes long")
arguments = parser.parse_args()

config = transformers.LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=1 << 17,
    rope_theta=5e5,
    initializer_range=0.01,
    eos_token_id=None,
    pad_token_id=0,
)
with torch.device("cuda"):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
keyword, weights = hf.cache_keyword(model), torch.cuda.memory_allocated()


class Clock(transformers.LogitsProcessor):
    """Notes the time at which each token's logits are ready."""

    def __init__(self):
        self.times = []

    def __call__(self, ids, scores):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return scores


class Run(NamedTuple):
    logits: torch.Tensor  # of the first new token
    first_token: float  # seconds
    step: float  # the median, in seconds
    peak: int  # bytes beside the weights


def new_cache(name):
    if name == "stock":
        return transformers.DynamicCache(config=model.config)
    return QuantizedModelCache(model.config, format=name)


def select_attention(name):
    model.set_attn_implementation("sdpa" if name == "stock" else "kvcodec")


@torch.no_grad()
def generate(name, ids):
    select_attention(name)
    past = new_cache(name)
    torch.cuda.reset_peak_memory_stats()
    clock, started = Clock(), time.perf_counter()
    for part in ids[:, :-1].split(PREFILL, 1):
        model.base_model(part, **{keyword: past})
    out = model.generate(
        ids,
        **{keyword: past},
        max_new_tokens=NEW,
        logits_processor=[clock],
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=True,
    )
    return Run(
        logits=out.logits[0].cpu(),
        first_token=clock.times[0] - started,
        step=median(later - earlier for earlier, later in pairwise(clock.times)),
        peak=torch.cuda.max_memory_allocated() - weights,
    )


def single_steps(name, ids):
    """Continues one generation by two tokens at a time, and yields the seconds between the two."""
    past = {keyword: new_cache(name)}
    for _ in range(SINGLE_STEPS):
        select_attention(name)
        clock = Clock()
        ids = model.generate(
            ids, **past, max_new_tokens=2, logits_processor=[clock], do_sample=False
        )
        yield clock.times[1] - clock.times[0]


def speedup(steps, stock_steps):
    low, middle, high = np.quantile(np.divide(stock_steps, steps), [0.25, 0.5, 0.75])
    return f"{middle:.3f} times stock's (quartiles {low:.3f} and {high:.3f})"


def report(name, runs, stock):
    cosine = torch.cosine_similarity(runs[0].logits, stock[0].logits).min()
    if name != "stock":
        require(cosine > MIN_COSINES[name], f"the logits' cosine with stock's is {cosine:.3f}")
    steps = [1e3 * run.step for run in runs]
    print(
        f"{name:6} {1e3 * len(runs[0].logits) / median(steps):6.1f} tokens/s, "
        f"{speedup(steps, [1e3 * run.step for run in stock])}; "
        f"a step takes {min(steps):.1f} to {max(steps):.1f} ms; "
        f"first token after {median(run.first_token for run in runs):.3f} s; "
        f"{max(run.peak for run in runs) / 1e9:.2f} GB beside {weights / 1e9:.1f} GB of weights; "
        f"logits' cosine {cosine:.3f}",
        flush=True,
    )


# cuDNN plans anew for every length, which would make the stock cache look slower than it need be.
torch.backends.cuda.enable_cudnn_sdp(False)
for shape in arguments.shapes:
    batch, tokens = map(int, shape.split("x"))
    ids = torch.randint(1, config.vocab_size, (batch, tokens), device=model.device)
    runs, is_short = defaultdict(list), ids.numel() <= 4 * PREFILL
    for _ in range(arguments.repeats or (21 if is_short else 1)):
        for name in ("stock", *arguments.formats):
            runs[name].append(generate(name, ids))
    print(f"batch {batch}, {tokens} tokens")
    for name, own in runs.items():
        report(name, own, runs["stock"])
    if is_short:
        turns = np.array(list(zip(*(single_steps(name, ids) for name in runs), strict=True)))
        print("step by step")
        for name, steps in zip(runs, turns.T, strict=True):
            print(f"{name:6} {batch / median(steps):6.1f} tokens/s, {speedup(steps, turns[:, 0])}")
