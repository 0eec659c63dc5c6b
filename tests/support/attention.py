"""Real tensors for the tests of attention, and the comparison with the float64 reference."""

from itertools import accumulate
from math import nan

import torch

from kvcodec.attention import PagedCache, QuantizedCache, RaggedBatch, reference
from kvcodec.attention.smoothing import hadamard
from support.caches import real

FORMATS = ["f16", "q8", "q4", "q4_0", "q5_h", "q6_h"]
# This is relative to the values' spread. The kernels round keys, values and weights to fp16.
TOLERANCE = 4e-3


def tensors(batch, heads, group, tokens, dim, device="cpu", dtype=torch.float32):
    """Returns q, k and v, strided as a model's are. Keys have a few large channels."""
    q, k, v = (
        real(batch, n, tokens, dim, skip=skip)
        for n, skip in ((heads * group, 0), (heads, 1777), (heads, 3001))
    )
    k[..., 3::29] += 4
    wobble = 1 + torch.arange(tokens)[:, None] / 4096  # the sample repeats after 252 tokens
    return [
        (x * wobble).to(device, dtype).transpose(1, 2).contiguous().transpose(1, 2)
        for x in (q, k, v)
    ]


def cache_for(k, capacity=None, **settings):
    batch, heads, tokens, dim = k.shape
    return QuantizedCache(batch, heads, dim, capacity or tokens, device=k.device, **settings)


def in_calls(layer, q, k, v, sizes, **options):
    """Attends in several calls, of `sizes` tokens each, and joins the results."""
    calls = zip(*(x.split(sizes, 2) for x in (q, k, v)), strict=True)
    return torch.cat([layer.attend(*call, **options) for call in calls], 2)


def expected(layer, q, k, v, sequence=0, **options):
    """Returns the reference's result for the newest tokens of a sequence that holds `k` and `v`."""
    length, spec = layer.lengths[sequence], layer._layer.spec
    held = [x[sequence, :, :length] for x in layer.dequantize(exact=False)]
    return reference.attention(q, held, (k, v), sinks=spec.sinks, recent=spec.recent, **options)


def error(out, wanted):
    """Returns the largest difference. NaN counts as infinite."""
    return (out.double() - wanted).abs().nan_to_num(torch.inf).max().item()


def worst_error(layer, out, q, k, v, **options):
    return max(
        error(out[i], expected(layer, q[i], k[i], v[i], i, **options)) for i in range(len(out))
    )


def same_contents(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name].cpu(), b[name].cpu()) for name in a)


class PagedSequences:
    """Feeds sequences to a `PagedCache` whose pages are shuffled, spaced out, and NaN at first."""

    def __init__(self, q, k, v, format=PagedCache.DEFAULT_FORMAT):
        self.q, self.k, self.v = q, k, v
        batch, heads, tokens, dim = k.shape
        width, size = -(-tokens // 64), PagedCache.page_bytes(dim, format)
        shape = heads, batch * width + 1, size + 16
        self.memory = torch.full(shape, 0xFF, dtype=torch.uint8, device=k.device)
        self.pages = self.memory.transpose(0, 1)[:, :, :size]
        self.cache = PagedCache(self.pages, dim, format=format)
        self.table = (1 + torch.randperm(batch * width)).view(batch, width).int().to(k.device)
        self.lengths = [0] * batch

    def next_step(self, counts, padding=0):
        """Returns the arguments of `attend` for each sequence's next `counts` tokens."""
        spans = [slice(n, n + count) for n, count in zip(self.lengths, counts, strict=True)]
        self.lengths = [span.stop for span in spans]
        q, k, v = (
            torch.cat(
                [*(x[i, :, span] for i, span in enumerate(spans)), x[0, :, :padding] * nan], 1
            ).transpose(0, 1)
            for x in (self.q, self.k, self.v)
        )
        starts, lengths = (self.integers(x) for x in ([0, *accumulate(counts)], self.lengths))
        return q, RaggedBatch(self.table, starts, lengths, max(counts)), k, v

    def integers(self, numbers):
        return torch.tensor(numbers, dtype=torch.int32, device=self.k.device)

    def held(self, sequence):
        """Returns a sequence's dequantised keys and values, as `[heads, tokens, dim]`."""
        length, pages = self.lengths[sequence], self.table[sequence]
        counts = self.integers([min(length - 64 * i, 64) for i in range(len(pages))])
        return [
            x.flatten(0, 1)[:length].transpose(0, 1) for x in self.cache.dequantize(pages, counts)
        ]

    def worst_error(self, out, counts, *, fp16_queries=False, **options):
        """Compares the last step's result with the reference.

        With `fp16_queries`, the reference rounds its queries as the kernels do, once rotated.
        """
        errors = []
        for i, part in enumerate(out[: sum(counts)].split(counts)):
            if len(part):
                q = self.q[i, :, self.lengths[i] - len(part) : self.lengths[i]]
                q = hadamard(hadamard(q).half().float()) if fp16_queries else q
                wanted = reference.attention(q, self.held(i), **options)
                errors.append(error(part.transpose(0, 1), wanted))
        return max(errors)
