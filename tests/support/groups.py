"""Caches with windows, states and exact rows, whose numbers follow from the token ids."""

import torch

from kvcodec import KVCache, Rope
from support.caches import real, same_bits

_ROWS = real(3, 2, 2, 256, 32)  # layers, keys and values, heads, tokens, dim


def grouped(ids, windows=(12, None, None), *, wrapped=False, states=False, rows=0, device="cpu"):
    """Returns the cache of a made-up model, in which a token's rows depend on all before it.

    Args:
        wrapped: the sliding layers hold only what the next token needs.
        rows: the tokens that each exact row stands for, or 0 for no exact rows.
    """
    sums = torch.tensor(ids, dtype=torch.int64).cumsum(0)
    data = _ROWS[..., sums % 256, :].bfloat16().to(device)
    starts = [max(len(ids) - size + 1, 0) if size and wrapped else 0 for size in windows]
    keys, values = ([data[n, kind, :, s:] for n, s in enumerate(starts)] for kind in (0, 1))
    start = starts if any(starts) else 0
    cache = KVCache(keys, values, rope=Rope(1e4), start=start, window=list(windows))
    if states:
        recurrent = _ROWS[0, 0, :, :40] * float(sums[-1])
        cache.states = {"recurrent": recurrent.to(device), "count": sums[-1].to(device)}
    if rows:
        packed = (sums[rows - 1 :: rows, None] + torch.arange(5)).to(torch.uint8)
        cache.exact_rows = {"index": packed[None].to(device)}
    return cache


def assert_continues(back, ids, length, tolerance=0.0, **model):
    """Checks that `back` is what the model needs in order to go on after `length` tokens."""
    expected = grouped(ids[:length], **{"wrapped": True} | model)
    assert (back.start, back.layout().keys) == (expected.start, expected.layout().keys)
    for found, true in zip(back.keys + back.values, expected.keys + expected.values, strict=True):
        assert (found.cpu().float() - true.float()).square().mean().sqrt() <= tolerance
    assert_same_exact(back, expected)


def assert_same_exact(a, b):
    for own, other in ((a.states, b.states), (a.exact_rows, b.exact_rows)):
        assert own.keys() == other.keys()
        assert all(same_bits(own[name], other[name]) for name in own)
