"""A layer as a matrix: a row for each token, with all heads' keys and then values, un-rotated."""

import torch

from kvcodec.rope import Rope
from kvcodec.runtime.arrays import Array, as_tensor


def rows_of(array: Array, rope: Rope | None, start: int) -> torch.Tensor:
    """Returns one array's part of that matrix, as f32 `[sequences, tokens, heads * dim]`."""
    x = as_tensor(array)
    x = (x if x.ndim == 4 else x[None]).transpose(1, 2)
    x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    if rope is not None:
        pairs = rope.pairs(x.shape[3])
        first, second, frequencies = (torch.from_numpy(each).to(x.device) for each in pairs)
        positions = torch.arange(start, start + x.shape[1], device=x.device)
        angles = positions[:, None, None] * frequencies
        cos, sin, a, b = angles.cos().float(), angles.sin().float(), x[..., first], x[..., second]
        x[..., first], x[..., second] = a * cos + b * sin, b * cos - a * sin
    return x.flatten(2)
