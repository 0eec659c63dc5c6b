"""Real tensors for the tests of attention, and the comparison with the float64 reference."""

import torch

from kvcodec.attention import QuantizedCache, reference
from support.caches import real

FORMATS = ["f16", "q8", "q4", "q4_0"]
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
