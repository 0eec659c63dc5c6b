"""A call on the GPU: fills in the structs of gpu/attention/call.h, and queues the kernels.

A decoding step takes the GPU about 0.1 ms, so whatever follows from shapes alone is worked out
once, in a `_Plan`.
"""

import math
import struct
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvcodec.attention.launcher import Launcher
from kvcodec.attention.layer import DTYPES, Call, Layer, Sight
from kvcodec.attention.pages import PAGE
from kvcodec.attention.tiling import Tiling, tiles_for
from kvcodec.runtime.arrays import Records
from kvcodec.runtime.cuda import Gpu, Launch
from kvcodec.runtime.native import lib, struct_dtype

_ROWS_AT_ONCE = 1 << 17  # of all heads; bounds the scratch memory of a long prompt
_FEW_ROWS = 2048  # so few that each can have a block to merge it
_ROW_WARPS: int = lib.ROW_WARPS
_LOG2_E = math.log2(math.e)

# `Step` starts with its addresses: five `Strided`, and then plain ones.
_ADDRESSES = struct.Struct("=" + 5 * "Q4qi4x" + "8Q")
_SCRATCH = ("stretches", "copies", "halves", "factors", "weights", "partials")
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES)}
_NO_TENSOR = (0,) * 6


class _Slice(NamedTuple):
    step: bytes  # without its addresses
    before: list[Launch]  # these may refuse the call
    after: list[Launch]


class _Plan(NamedTuple):
    slices: list[_Slice]
    offsets: list[int]  # of the parts of the scratch memory
    scratch: int


def step(
    launcher: Launcher, layer: Layer, call: Call, sight: Sight, tiling: Tiling, out: Tensor | None
) -> None:
    q, k, v, counts = call
    shape, described = layer.exact.shape, _described(layer)
    group = 0 if q is None else q.shape[1] // shape[1]
    settings = layer.key_format, layer.value_format, layer.sinks, layer.recent, layer.smooth
    plan = _plan(launcher.gpu, shape, settings, call.tokens, group, k is not None, sight, tiling)
    # Freed on return; torch then keeps it for the kernels, in stream order.
    scratch = layer.key_pages.new_empty(plan.scratch)
    base, alarm = scratch.data_ptr(), launcher.alarm()
    addresses = _ADDRESSES.pack(
        *_strided(q),
        *_strided(k),
        *_strided(v),
        *_strided(out),
        *_NO_TENSOR,
        0 if counts is None else counts.data_ptr(),
        alarm.address if alarm else 0,
        *[base + offset for offset in plan.offsets],
    )
    for index, (rest, before, after) in enumerate(plan.slices):
        parameters = described, np.frombuffer(addresses + rest, np.uint8)
        launcher.launch(before, *parameters)
        if alarm and not index:
            alarm.mark(launcher.stream)
        launcher.launch(after, *parameters)
    if alarm and alarm.rang():
        causes = take_refusals(layer)
        alarm.clear()
        if causes:  # or else it rang for an earlier call, which Ctrl-C cut short
            raise call.refusal(layer, causes)


def dequantize(launcher: Launcher, layer: Layer, t0: int, outs: tuple[Tensor, Tensor]) -> None:
    tokens = outs[0].shape[2]
    addresses = _ADDRESSES.pack(*3 * _NO_TENSOR, *_strided(outs[0]), *_strided(outs[1]), *8 * [0])
    given = np.frombuffer(addresses + _rest_of_step(tokens=tokens, first_token=t0), np.uint8)
    rows = _by_warps("dequantise_rows", layer.dim, 2 * layer.batch * layer.heads * tokens)
    launcher.launch([rows], _described(layer), given)


def take_refusals(layer: Layer) -> int:
    """Waits for the stream, and lets the layer take calls again."""
    causes = int(layer.refusals)
    if causes:
        layer.refusals.zero_()
    return causes


@lru_cache(maxsize=1024)
def _plan(
    gpu: Gpu,
    shape: torch.Size,
    settings: tuple[int, int, int, int, bool],
    tokens: int,
    group: int,
    writes: bool,
    sight: Sight,
    tiling: Tiling,
) -> _Plan:
    """`shape` is that of the layer's exact copies. `group` is 0 if there are no queries."""
    (batch, _, _, kept, dim), (*formats, sinks, recent, smooth) = shape, settings
    heads = batch * shape[1]
    at_once = min(tokens, max(_ROWS_AT_ONCE // (heads * group), 1)) if group else tokens
    most_rows, splits, exact_splits = heads * at_once * group, 0, 0
    if group:
        tiles = tiles_for(gpu, dim, (formats[0], formats[1]), at_once * group, tiling)
        splits = tiling.splits or tiles.splits(heads, at_once * group)
        exact_splits = min(-(-sinks // PAGE) + -(-recent // PAGE), -(-splits // 4))
    parts, forms = splits + exact_splits, 1 + smooth
    team = _ROW_WARPS if splits >= _ROW_WARPS and most_rows <= _FEW_ROWS else 1
    slices = []
    for first in range(0, tokens, at_once):
        rows = min(at_once, tokens - first) * group
        begins, commits = writes and not first, writes and first + at_once >= tokens
        before = [_by_warps("fit_means", dim, 2 * heads)] if begins and smooth else []
        before.append(_by_warps("begin_step", dim, heads * (2 * tokens * begins + rows) + batch))
        after = [tiles.launch(heads * parts, rows)] if group else []
        merging = -(-heads * rows * team // _ROW_WARPS) * _ROW_WARPS
        committing = commits * (2 * heads * min(tokens, kept - sinks) + batch)
        after.append(_by_warps("end_step", dim, merging + committing))
        rest = _rest_of_step(
            tokens=tokens,
            group=group,
            first_token=first,
            rows=rows,
            writes=begins,
            commits=commits,
            window=sight.window,
            window_sinks=sight.window_sinks,
            scale=sight.scale * _LOG2_E,
            softcap=sight.softcap * _LOG2_E,
            splits=splits,
            exact_splits=exact_splits,
            merge_warps=team,
        )
        slices.append(_Slice(rest, before, after))
    sizes = {
        "stretches": 8 * batch,
        "copies": 4 * heads * tokens * dim if writes and recent else 0,
        "halves": 2 * forms * most_rows * dim,
        "factors": 8 * forms * most_rows,
        "weights": 8 * most_rows * parts,
        "partials": 4 * most_rows * parts * dim,
    }
    *offsets, end = np.cumsum([0, *(-(-sizes[name] // 256) * 256 for name in _SCRATCH)]).tolist()
    return _Plan(slices, offsets, end)


def _by_warps(name: str, dim: int, jobs: int) -> Launch:
    blocks = -(-jobs // _ROW_WARPS)
    return Launch("attention/rows.cu", name, (f"DIM={dim}",), blocks, 32 * _ROW_WARPS)


def _strided(x: Tensor | None) -> tuple[int, ...]:
    return _NO_TENSOR if x is None else (x.data_ptr(), *x.stride(), _DTYPE_NUMBERS[x.dtype])


def _rest_of_step(**fields: Any) -> bytes:
    record = np.zeros(1, struct_dtype("Step"))
    for name, value in fields.items():
        record[name] = value
    return record.tobytes()[_ADDRESSES.size :]


def _described(layer: Layer) -> Records:
    keys, values, exact, means, positions, refusals, *numbers = layer
    addresses = (x.data_ptr() for x in (keys, values, exact, means, positions, refusals))
    return _layer_record(*addresses, exact.shape, layer.smooth, *numbers)


@lru_cache(maxsize=1024)
def _layer_record(*given: Any) -> Records:
    keys, values, exact, means, positions, refusals, shape, smooth, *numbers = given
    *formats, capacity, sinks, recent = numbers
    addresses = (keys, values), exact, means if smooth else 0, positions, refusals
    sizes = shape[0], shape[1], capacity, sinks, recent, shape[3] - sinks
    return np.array([(*addresses, formats, *sizes)], struct_dtype("Layer"))
