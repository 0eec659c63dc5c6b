"""A profile for the same model in a program that pairs its keys' channels the other way."""

import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import torch

from kvcodec.layout import ArrayLayout
from kvcodec.profile.profile import Profile
from kvcodec.rope.layers import each_layer, one_if_alike


def with_pairing(profile: Profile, arrays: Iterable[ArrayLayout], *, interleaved: bool) -> Profile:
    """Moves the channels of these arrays from halves to neighbours, or from neighbours to halves.

    In a head of six, the halves `a0 a1 a2 b0 b1 b2` are the neighbours `a0 b0 a1 b1 a2 b2`.
    """
    layout, columns = profile.layout, profile.columns
    order = _feature_order(profile, set(arrays), interleaved)
    tensors = profile._tensors | {"mean": profile.mean("cpu")[order]}
    matrices = profile.matrices("cpu", torch.float16)
    for layer, (first, end) in enumerate(pairwise(columns)):
        earliest = columns[max(layer - profile.depth, 0)]
        reduce, expand = matrices[layer]
        tensors[f"layers.{layer}.reduce"] = reduce[order[earliest:first] - earliest]
        tensors[f"layers.{layer}.expand"] = expand[:, order[first:end] - first]
    if profile.sampled_layers:
        own = [
            order[columns[layer] : columns[layer + 1]] - columns[layer]
            for layer in profile.sampled_layers
        ]
        first = profile._tensors["importance.first"].split(list(map(len, own)))
        tensors["importance.first"] = torch.cat(
            [part[moved] for part, moved in zip(first, own, strict=True)]
        )
    ropes = each_layer(layout.attributes.rope, len(layout.keys))
    rope = one_if_alike([each and replace(each, interleaved=interleaved) for each in ropes])
    layout = replace(layout, attributes=layout.attributes._replace(rope=rope))
    return Profile(json.loads(profile._description.text) | {"cache": layout.to_json()}, tensors)


def _feature_order(profile: Profile, moved: set[ArrayLayout], interleaved: bool) -> torch.Tensor:
    """Returns, for each of the new profile's features, which of the old one's it is."""
    order = torch.arange(profile.columns[-1], device="cpu")
    sizes = [array.heads * array.dim for array in profile.layout.arrays]
    for array, features in zip(profile.layout.arrays, order.split(sizes), strict=True):
        if array in moved:
            to_halves = [*range(0, array.dim, 2), *range(1, array.dim, 2)]
            heads = features.view(array.heads, array.dim)
            if interleaved:
                heads[:, to_halves] = heads.clone()
            else:
                heads[:] = heads[:, to_halves]
    return order
