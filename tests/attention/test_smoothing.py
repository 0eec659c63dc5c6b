"""In both kinds of cache, smoothing must hide large channels and spoil nothing else."""

import pytest
import torch
from support.attention import PagedSequences, cache_for

from kvcodec.attention import reference
from kvcodec.attention.smoothing import large_channels

DIM = 128
SLOW = [48, 52, 56, 60]  # RoPE turns these channels by 0.08 to 1 radian in 32,768 tokens.


def rotated(x):
    frequencies = 1e6 ** (-torch.arange(0, DIM, 2).double() / DIM)
    angle = torch.arange(x.shape[2])[:, None] * frequencies
    (a, b), cos, sin = x.chunk(2, -1), angle.cos().float(), angle.sin().float()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def through_contiguous(q, k, v):
    """Returns the last token's attention, and the keys and values that the cache holds."""
    layer = cache_for(k, format="q4", smooth=True)
    layer.append(k, v)
    return layer.attend(q[:, :, -1:])[0], [x[0] for x in layer.dequantize()]


def through_pages(q, k, v):
    sequences = PagedSequences(q, k, v)
    _, batch, *kv = sequences.next_step([k.shape[2] - 1])
    sequences.cache.write(*kv, batch)
    return sequences.cache.attend(*sequences.next_step([1])).transpose(0, 1), sequences.held(0)


BOTH = pytest.mark.parametrize("through", [through_contiguous, through_pages])


@BOTH
def test_a_large_constant_in_slowly_turning_channels_costs_no_accuracy(through, device):
    base, v = torch.randn(2, 1, 1, 20_000, DIM)
    q = torch.randn(1, 16, 1, DIM)
    q[..., SLOW + [channel + DIM // 2 for channel in SLOW]] = 0  # So the right result stays.
    errors = []
    for constant in (0, 300):
        k = base.clone()
        k[..., SLOW] += constant
        k = rotated(k)
        wanted = reference.attention(q[0], (k[0], v[0]))
        given = (x.to(device) for x in (q.expand(-1, -1, k.shape[2], -1), k, v))
        errors.append((through(*given)[0].cpu() - wanted).norm() / wanted.norm())
    assert errors[0] < 0.13
    assert errors[1] < 1.1 * errors[0]


@BOTH
def test_the_tiny_values_of_sinks_keep_their_precision(through, device):
    q, k, v = torch.randn(3, 1, 1, 200, DIM, device=device)
    v += 3 * torch.randn(DIM, device=device)
    sinks = [40, 64, 150]
    v[:, :, sinks] /= 100
    held = through(q, k, v)[1][1]
    assert (held[:, sinks] - v[0, :, sinks]).norm() < 0.15 * v[0, :, sinks].norm()


def key_error(through, q, k, v, tokens):
    return (through(q, k, v)[1][0] - k[0])[:, tokens].square().mean().sqrt()


@BOTH
def test_a_constant_in_every_channel_is_hidden_too(through, device):
    q, k, v = torch.randn(3, 1, 1, 200, DIM, device=device)
    shifted = k + 50 * torch.randn(DIM, device=device).sign()
    before, after = (key_error(through, q, x, v, slice(32, None)) for x in (k, shifted))
    assert after < 1.5 * before  # The noise of a page's first key may add to that of the others.


@BOTH
def test_an_unusual_first_key_does_not_spoil_its_page(through, device):
    q, k, v = torch.randn(3, 1, 1, 200, DIM, device=device)
    unusual = k.clone()
    unusual[:, :, 64, [3, 77]] = 300
    before, after = (key_error(through, q, x, v, slice(65, 128)) for x in (k, unusual))
    assert after < 1.05 * before


def test_large_channels_stand_out_whatever_the_padding():
    key = torch.tensor([1.0, -1.0] * 48 + [0.0] * 32)
    key[5] = 100
    kept = large_channels(key)
    assert kept[5] == pytest.approx(100, abs=0.2)
    assert kept.count_nonzero() == 1
