"""Measures the speed and peak memory of `generate` on a random model of Llama-3-8B's shape."""

import argparse
import time

import torch
import transformers

from kvcodec.bench.workload import require
from kvcodec.integrations import hf
from kvcodec.integrations.hf_attention import QuantizedModelCache

PREFILL, NEW = 2048, 24  # tokens that are prefilled at once, and that are generated

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("shapes", nargs="*", default=["1x2048", "8x32768"], metavar="BATCHxPROMPT")
shapes = [tuple(map(int, shape.split("x"))) for shape in parser.parse_args().shapes]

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


@torch.no_grad()
def measure(name, implementation, ids, past):
    """Returns the first new token's logits, and a line of figures."""
    model.set_attn_implementation(implementation)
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
    step = torch.tensor(clock.times, dtype=torch.float64).diff().median()
    peak = torch.cuda.max_memory_allocated() - weights
    line = (
        f"{name:12} {len(ids) / step:6.1f} tokens/s; first token after "
        f"{clock.times[0] - started:.2f} s; {peak / 1e9:.2f} GB "
        f"beside {weights / 1e9:.1f} GB of weights"
    )
    return out.logits[0], line


# cuDNN plans anew for every length, which would make the stock cache look slower than it need be.
torch.backends.cuda.enable_cudnn_sdp(False)
for shape in shapes:
    ids = torch.randint(1, config.vocab_size, shape, device="cuda")
    stock, line = measure("stock", "sdpa", ids, transformers.DynamicCache(config=config))
    print(f"batch {shape[0]}, {shape[1]} tokens\n{line}", flush=True)
    # A random model magnifies any error, but logits that are unrelated have a cosine near 0.
    for format, min_cosine in (("q4", 0.3), ("q8", 0.9)):
        logits, line = measure(format, "kvcodec", ids, QuantizedModelCache(config, format=format))
        cosine = torch.cosine_similarity(logits, stock).min()
        require(cosine > min_cosine, f"the logits' cosine with the stock cache's is {cosine:.3f}")
        print(f"{line}; logits' cosine {cosine:.3f}", flush=True)
