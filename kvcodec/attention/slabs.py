"""Moves tokens' rows (see `Format`) in and out of slabs, whose bytes are in MMA fragment order.

gpu/attention/slabs.cuh explains that layout, and the letters j, c and h.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from kvcodec.attention.formats import Format
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers
from kvcodec.runtime.native import lib

SLAB_TOKENS: int = lib.SLAB_TOKENS


@cache
def slab_offsets(format: Format, kind: int, dim: int) -> Integers:
    """Returns `[token, byte]`: where in its slab each byte of each token's row lies.

    The table stays in host memory, so that nothing remains on a GPU once a cache is dropped.
    """
    bits, code_bytes = format.width, format.code_bytes(dim)
    token, byte = np.ogrid[:SLAB_TOKENS, :code_bytes]
    channel = byte * 8 // bits
    j, c = token // 8, channel % 2
    if kind == lib.KEYS:
        h, lane = channel // 2 % 2, 4 * (token % 8) + channel // 4 % 4
    else:
        h, lane = token % 2, 4 * (channel // 2 % 8) + token // 2 % 4
    pair = 2 * c + j if kind == lib.VALUES and bits == 16 else 2 * j + c
    # A fragment has 16 channels and 256 codes, eight for each lane.
    code = channel // 16 * 256 + lane * 8 + (pair + 4 * h if bits == 4 else 2 * pair + h)
    codes = code * bits // 8 + (byte % 2 if bits == 16 else 0)
    scale, scale_byte = np.divmod(np.arange(format.row_bytes(dim) - code_bytes), 2)
    scales = SLAB_TOKENS * code_bytes + 2 * (scale * SLAB_TOKENS + token) + scale_byte
    return np.concatenate([codes, scales], 1)


def read_rows(slabs: Tensor, format: Format, kind: int, dim: int, t0: int, t1: int) -> Tensor:
    """Returns the rows `[..., t1 - t0, bytes]` of some positions, from `[..., slabs, bytes]`."""
    offsets = torch.as_tensor(slab_offsets(format, kind, dim), device=slabs.device)
    held, skipped = slabs[..., t0 // SLAB_TOKENS : ceil_div(t1, SLAB_TOKENS), :], t0 % SLAB_TOKENS
    rows = held.gather(-1, offsets.flatten().expand(held.shape)).unflatten(-1, offsets.shape)
    return rows.flatten(-3, -2)[..., skipped : skipped + t1 - t0, :]


def write_rows(slabs: Tensor, format: Format, kind: int, dim: int, t0: int, rows: Tensor) -> None:
    """Writes the rows `[..., tokens, bytes]` into the slabs, from position `t0` on."""
    offsets = torch.as_tensor(slab_offsets(format, kind, dim), device=slabs.device)
    positions = torch.arange(t0, t0 + rows.shape[-2], device=slabs.device)
    at = (positions // SLAB_TOKENS * slabs.shape[-1])[:, None] + offsets[positions % SLAB_TOKENS]
    rows = rows.flatten(-2)
    slabs.flatten(-2).scatter_(-1, at.flatten().expand(rows.shape), rows)
