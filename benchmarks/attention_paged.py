"""Times `PagedCache` in CUDA graphs, on even and uneven batches, beside torch's SDPA on bf16.

Usage: python benchmarks/attention_paged.py [--formats NAME...] [--sweep]

A step writes its keys and values too. The pages are shuffled. --sweep tries tilings of decoding.
"""

import argparse
from functools import partial
from itertools import accumulate, product

import torch
from attention_workload import DIM, GROUP, HEADS, LAYERS, TOKENS, sequences
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from kvcodec.attention import PagedCache, RaggedBatch, Tiling, reference
from kvcodec.bench.timing import gpu_memory, graph_time
from kvcodec.bench.workload import require

PAGE = PagedCache.PAGE_TOKENS
BATCHES = {  # each sequence's length, and its tokens in the step
    "decode 8 x 32K": [(TOKENS, 1)] * 8,
    "decode 1 x 32K": [(TOKENS, 1)],
    "decode 32 x 1K": [(1024, 1)] * 32,
    "decode 32K + 63 x 1K": [(TOKENS, 1)] + [(1024, 1)] * 63,
    "5 tokens of 8 x 32K": [(TOKENS, 5)] * 8,
    "prefill 512 of 32K": [(TOKENS, 512)],
    "the same + decode 7 x 32K": [(TOKENS, 512)] + [(TOKENS, 1)] * 7,
    "prefill 8K": [(8192, 8192)],
}
integers = partial(torch.tensor, dtype=torch.int32, device="cuda")


def tokens_of(sequence, length, count):
    """Returns q, k and v of a sequence's last `count` tokens, as `[tokens, heads, dim]`."""
    k, v = (x[sequence % len(x), :, length - count : length].transpose(0, 1) for x in sequences())
    return torch.cat([k.roll(i, 2) for i in range(GROUP)], 1) / 2, k, v


class Step:
    """One step of a batch, in LAYERS caches, so that no call finds its pages in L2."""

    def __init__(self, spans, format):
        lengths, counts = zip(*spans, strict=True)
        sizes = [length // PAGE for length in lengths]
        order = torch.randperm(sum(sizes), dtype=torch.int32, device="cuda").split(sizes)
        table = torch.nn.utils.rnn.pad_sequence(order, batch_first=True)
        shape = LAYERS, sum(sizes), HEADS, PagedCache.page_bytes(DIM, format)
        memory = torch.empty(shape, dtype=torch.uint8, device="cuda")
        self.caches = [PagedCache(pages, DIM, format=format) for pages in memory]
        for i, length in enumerate(lengths):
            whole = RaggedBatch(table[i, None], integers([0, length]), integers([length]), length)
            self.caches[0].write(*tokens_of(i, length, length)[1:], whole)
        memory[1:] = memory[0]
        starts = integers([0, *accumulate(counts)])
        self.batch = RaggedBatch(table, starts, integers(lengths), max(counts))
        parts = [tokens_of(i, *span) for i, span in enumerate(spans)]
        self.q, self.k, self.v = map(torch.cat, zip(*parts, strict=True))
        self.first_pages, self.first_count = order[0], counts[0]
        self.full = torch.full_like(self.first_pages, PAGE)

    def runs(self, **options):
        return [
            partial(c.attend, self.q, self.batch, self.k, self.v, **options) for c in self.caches
        ]

    def time(self, **options):
        """Compares the first sequence's newest rows with float64, and returns a call's ms."""
        runs, newest = self.runs(**options), slice(max(self.first_count - 8, 0), self.first_count)
        held = self.caches[0].dequantize(self.first_pages, self.full)
        q, out = (x[newest, :GROUP].transpose(0, 1) for x in (self.q, runs[0]()))
        wanted = reference.attention(q, [x.flatten(0, 1)[None, :, 0] for x in held])
        require((out - wanted).abs().max() < 0.01 * wanted.abs().max(), "attention is wrong")
        return 1e3 * graph_time(runs, repeats=5)


def sdpa_time(spans):
    """Returns cuDNN's ms for an even batch that decodes or is all new, which are what it takes."""
    length, count = spans[0]
    if len(set(spans)) > 1 or count not in (1, length):
        return None
    parts = zip(*(tokens_of(i, length, length) for i in range(len(spans))), strict=True)
    q, k, v = (torch.stack(x).transpose(1, 2) for x in parts)
    q, options = q[:, :, -count:].contiguous(), {"is_causal": count > 1, "enable_gqa": True}
    runs = [partial(sdpa, q, k.clone(), v.clone(), **options) for _ in range(LAYERS)]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return 1e3 * graph_time(runs, repeats=5)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--formats", nargs="+", default=PagedCache.FORMATS)
parser.add_argument("--sweep", action="store_true")
arguments = parser.parse_args()
for name, spans in BATCHES.items():
    peer = sdpa_time(spans)
    print(f"{name}: SDPA {f'{peer:.4f} ms' if peer else 'does not take it'}")
    for format in arguments.formats:
        step = Step(spans, format)
        scratch = gpu_memory(step.runs()[0]) / 1e6
        print(f"  {format} {step.time():8.4f} ms, {scratch:.0f} MB more", flush=True)
        if step.first_count == len(step.q) > 1024:
            writes = [partial(c.write, step.k, step.v, step.batch) for c in step.caches]
            given = {"pages": step.first_pages, "counts": step.full, "dtype": torch.bfloat16}
            reads = [partial(c.dequantize, **given) for c in step.caches]
            write, read = (1e3 * graph_time(runs) for runs in (writes, reads))
            print(f"    write {write:.4f} ms, dequantize {read:.4f} ms")
        if arguments.sweep and name.startswith("decode"):
            for keys, stages in product((32, 64), (2, 3)):
                took = step.time(tiling=Tiling(keys=keys, stages=stages))
                print(f"    {keys} keys, {stages} stages {took:8.4f} ms")
