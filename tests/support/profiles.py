"""Profiles for caches of any shape, which need no model."""

from itertools import accumulate

import torch

from kvcodec import KVCache, Profile
from kvcodec.cache import keys_and_values
from kvcodec.profile.weights import fingerprint_of
from support.calibration import tiny_model


def random_profile(cache, depth=2, max_rank=16, model=None, weighing=False):
    """Its predictions are noise, which costs bits but must decode like any other.

    At the default `kl`, its error on values with a spread of 1 is about 0.1. With a `model`, it is
    of version 2, and knows that model's weights. With `weighing`, its tokens' weights vary too.
    """
    generator = torch.Generator().manual_seed(0)
    layout = cache.layout()
    keys, values = keys_and_values(layout, lambda a: torch.empty(a.shape[-3], 0, a.dim))
    empty = KVCache(keys, values, rope=cache.rope)
    widths = [0] * len(layout.keys)
    for array in layout.arrays:
        widths[array.layer] += array.shape[-3] * array.dim
    columns = [0, *accumulate(widths)]

    def noise(rows, count):
        return torch.randn(rows, count, generator=generator) / max(rows, 1) ** 0.5

    tensors = {"mean": noise(100, columns[-1])[0].clone()}
    for layer, width in enumerate(widths):
        earlier = columns[layer] - columns[max(layer - depth, 0)]
        rank = min(width // 2, max_rank) if earlier else 0
        axes = 0.3 * torch.eye(width)[torch.randperm(width, generator=generator)]
        tensors[f"layers.{layer}.reduce"] = noise(earlier, rank).half()
        tensors[f"layers.{layer}.expand"] = torch.cat([noise(rank, width) / 2, axes]).half()
    names = {"version": 1, "model": "random", "preset": "small", "depth": depth}
    if model is not None or weighing:
        weights = fingerprint_of(model or tiny_model()).to_json()
        names |= {"version": 2, "weights": weights, "shard": [0, 1]}
        names |= {"sampled_layers": [len(widths) // 2], "windows": [8, 4]}
        tensors["importance.first"] = noise(widths[len(widths) // 2], 8).half()
        tensors["importance.bias"] = noise(1, 8)[0].half()
        tensors["importance.last"] = (2 * weighing * noise(8, 1)).half()
    return Profile(names | {"cache": empty.layout().to_json(), "curve": [[1, 0.004]]}, tensors)
