"""What the attention benchmarks share: Llama-3-8B's heads, over 32,768 tokens of a real cache."""

from functools import cache, partial
from pathlib import Path

import torch

import kvcodec
from kvcodec.attention import QuantizedCache, reference
from kvcodec.bench.timing import graph_time
from kvcodec.bench.workload import DIM, HEADS, grown, require

TOKENS, NEW, GROUP = 32768, 512, 4
LAYERS = 8  # calls in a graph. At batch 1 each has a cache of its own, so none is found in L2
SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"


@cache
def sequences():
    made = grown(kvcodec.load(SAMPLE), LAYERS, TOKENS + NEW, "cuda")
    return torch.stack(made.keys), torch.stack(made.values)


class Workload:
    """Attends for `new` tokens in `batch` sequences. `parts` has each call's q, k and v."""

    def __init__(self, batch, new):
        self.new, self.parts = new, []
        for k, v in zip(*(x[:, :, : TOKENS + new].split(batch) for x in sequences()), strict=True):
            q = torch.cat([k[:, :, -new:].roll(i, 3) for i in range(GROUP)], 1) / 2
            self.parts.append((q, k.contiguous(), v.contiguous()))

    def time(self, runs, reset=lambda: None, repeats=9):
        return graph_time(runs * (LAYERS // len(runs)), reset, repeats)

    def caches(self, **settings):
        made = []
        for _, k, v in self.parts:
            capacity = TOKENS + max((LAYERS + 1) * self.new, 80)
            made.append(QuantizedCache(len(k), HEADS, DIM, capacity, device="cuda", **settings))
            made[-1].append(k[:, :, :TOKENS], v[:, :, :TOKENS])
        return made

    def steps(self, caches, **options):
        """Returns a call of `attend` for each cache. Each appends its keys and values too."""
        return [
            partial(layer.attend, q, k[:, :, TOKENS:], v[:, :, TOKENS:], **options)
            for layer, (q, k, v) in zip(caches, self.parts, strict=True)
        ]

    def check(self, caches, sinks=0, recent=0, **options):
        """Compares the first KV head's newest rows with the float64 reference."""
        layer, (q, k, v) = caches[0], self.parts[0]
        out = self.steps(caches, **options)[0]()[0, :GROUP, -8:]
        held = [x[0, :1] for x in layer.dequantize(exact=False)]
        exact = k[0, :1], v[0, :1]
        wanted = reference.attention(q[0, :GROUP, -8:], held, exact, sinks=sinks, recent=recent)
        require((out - wanted).abs().max() < 0.01 * wanted.abs().max(), "attention is wrong")
        layer.truncate(TOKENS)

    def time_ours(self, caches, repeats=9, **options):
        def reset():
            for layer in caches:
                layer.truncate(TOKENS)

        return self.time(self.steps(caches, **options), reset, repeats)
