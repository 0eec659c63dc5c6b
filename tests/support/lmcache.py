"""Round trips through the serde's coding."""

import torch

from kvcodec.integrations.lmcache.objects import ObjectCoder


def encoded(options, *groups, name="key"):
    coder = ObjectCoder(options)
    room = coder.room([group.shape for group in groups], [group.dtype for group in groups])
    out = torch.full((room,), 0xAB, dtype=torch.uint8)
    return out[: coder.encode(groups, out, name)]


def decoded(options, stored, *like, name="key"):
    groups = [torch.zeros_like(group) for group in like]
    ObjectCoder(options).decode(stored, groups, name)
    return groups
