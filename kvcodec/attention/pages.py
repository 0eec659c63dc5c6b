"""Moves tokens' rows in and out of pages, whose layout gpu/attention/pages.cuh explains."""

from functools import cache

import torch
from torch import Tensor

from kvcodec.attention.formats import Format
from kvcodec.runtime.native import lib

PAGE: int = lib.PAGE_TOKENS


@cache
def _offsets(format: Format, kind: int, dim: int, device: torch.device) -> Tensor:
    """`[token, byte]`: where in its page each byte of a row lies."""
    token, byte = (
        torch.arange(PAGE, device=device)[:, None],
        torch.arange(format.code_bytes(dim), device=device),
    )
    channel = byte * 8 // format.code_bits
    j, c = token // 8, channel % 2
    if kind == lib.KEYS:
        h, lane = channel // 2 % 2, 4 * (token % 8) + channel // 4 % 4
    else:
        h, lane = token % 2, 4 * (channel // 2 % 8) + token // 2 % 4
    pair = 2 * c + j if kind == lib.VALUES and format.code_bits == 16 else 2 * j + c
    code = (
        channel // 16 * 256 + lane * 8 + (pair + 4 * h if format.code_bits == 4 else 2 * pair + h)
    )
    codes = code * format.code_bits // 8 + (byte % 2 if format.code_bits == 16 else 0)
    byte = torch.arange(format.row_bytes(dim) - format.code_bytes(dim), device=device)
    scales = PAGE * format.code_bytes(dim) + 2 * (byte // 2 * PAGE + token) + byte % 2
    return torch.cat([codes, scales], 1)


def read_rows(pages: Tensor, format: Format, kind: int, dim: int, t0: int, t1: int) -> Tensor:
    """`[..., t1 - t0, bytes]` from `[..., pages, bytes]`."""
    offsets = _offsets(format, kind, dim, pages.device)
    held = pages[..., t0 // PAGE : -(-t1 // PAGE), :]
    rows = held.gather(-1, offsets.flatten().expand(held.shape)).unflatten(-1, offsets.shape)
    return rows.flatten(-3, -2)[..., t0 % PAGE : t0 % PAGE + t1 - t0, :]


def write_rows(pages: Tensor, format: Format, kind: int, dim: int, t0: int, rows: Tensor) -> None:
    """The reverse, from position `t0` on."""
    offsets = _offsets(format, kind, dim, pages.device)
    positions = torch.arange(t0, t0 + rows.shape[-2], device=pages.device)
    at = (positions // PAGE * pages.shape[-1])[:, None] + offsets[positions % PAGE]
    rows = rows.flatten(-2)
    pages.flatten(-2).scatter_(-1, at.flatten().expand(rows.shape), rows)
