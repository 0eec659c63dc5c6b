"""Caches with sliding windows or fp8 scales, for the store."""

import torch

from kvcodec import KVCache
from support.caches import real

LONG = list(range(200))  # 25 chunks of 8, which is more than a load reads at a time


def wrapped(length, start, dtype=torch.float16, **scales):
    """Makes two layers. The first is a sliding window, which has wrapped unless `start` is 0."""
    rows = [real(1, 200, 16, skip=16 * layer)[:, :length].to(dtype) for layer in range(2)]
    return KVCache([rows[0][:, start:], rows[1]], start=[start, 0] if start else 0, **scales)


def fp8(tokens, scale):
    """Makes one layer of fp8 keys with this scale."""
    return KVCache([real(2, 200, 16)[:, :tokens].to(torch.float8_e4m3fn)], key_scale=scale)
