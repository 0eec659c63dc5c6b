"""Encodes and decodes objects as the LMCache serde does, without LMCache."""

import torch

from kvcodec.integrations.lmcache.objects import ObjectCoder


def encoded(options, *groups, name="key"):
    coder = ObjectCoder(options)
    size = coder.reserved_size([group.shape for group in groups], [group.dtype for group in groups])
    out = torch.full((size,), 0xAB, dtype=torch.uint8)  # padding must overwrite these bytes
    return out[: coder.encode(groups, out, name)]


def decoded(options, stored, *like, name="key"):
    """Returns new groups, of the shapes and types of `like`, filled from the stored object."""
    groups = [torch.zeros_like(group) for group in like]
    ObjectCoder(options).decode(stored, groups, name)
    return groups
