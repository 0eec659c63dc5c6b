"""A call on the GPU: fills in the structs of gpu/attention_call.h, and queues the kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from kvcodec._native import lib
from kvcodec.arrays import Records
from kvcodec.attention.launcher import Launcher, record
from kvcodec.attention.layer import DTYPES, Call, Layer, Sight
from kvcodec.attention.pages import PAGE
from kvcodec.attention.tiling import Tiling, launch_for

_ROWS_AT_ONCE = 1 << 17  # of all heads; bounds the scratch memory of a long prompt
_FEW_ROWS = 2048  # so few that each can have a block to merge it
_ROW_WARPS: int = lib.ROW_WARPS
_LOG2_E = math.log2(math.e)


def step(
    launcher: Launcher, layer: Layer, call: Call, sight: Sight, tiling: Tiling, out: Tensor | None
) -> None:
    tokens, heads, writes = call.tokens, layer.batch * layer.heads, call.k is not None
    group = 0 if call.q is None else call.q.shape[1] // layer.heads
    at_once = min(tokens, max(_ROWS_AT_ONCE // (heads * group), 1)) if group else tokens
    rows, splits, exact_splits = at_once * group, 0, 0
    if group:
        tiles = launch_for(
            launcher.gpu, layer.dim, (layer.key_format, layer.value_format), rows, tiling
        )
        splits = tiling.splits or tiles.splits(heads, rows)
        exact_pages = -(-layer.sinks // PAGE) + -(-layer.recent // PAGE)
        exact_splits = min(exact_pages, -(-splits // 4))
    parts, forms = splits + exact_splits, 1 + layer.smooth
    team = _ROW_WARPS if splits >= _ROW_WARPS and heads * at_once * group <= _FEW_ROWS else 1
    # Held until the kernels are queued; torch then keeps it for them in stream order.
    _held, scratch = _scratch(
        layer,
        stretches=8 * layer.batch,
        copies=4 * heads * tokens * layer.dim if writes and layer.recent else 0,
        halves=2 * forms * heads * rows * layer.dim,
        factors=8 * forms * heads * rows,
        weights=8 * heads * rows * parts,
        partials=4 * heads * rows * parts * layer.dim,
    )
    alarm, described = launcher.alarm(), _described(layer)
    fields: dict[str, Any] = scratch | {
        "queries": _strided(call.q),
        "fresh": [_strided(call.k), _strided(call.v)],
        "out": [_strided(out), _strided(None)],
        "counts": 0 if call.counts is None else call.counts.data_ptr(),
        "tokens": tokens,
        "group": group,
        "window": sight.window,
        "window_sinks": sight.window_sinks,
        "scale": sight.scale * _LOG2_E,
        "softcap": sight.softcap * _LOG2_E,
        "splits": splits,
        "exact_splits": exact_splits,
        "team": team,
    }
    for first in range(0, tokens, at_once):
        rows, last = min(at_once, tokens - first) * group, first + at_once >= tokens
        fields["alarm"] = alarm.word.data_ptr() if alarm and not first else 0
        fields |= {"first_token": first, "rows": rows}
        fields |= {"writes": writes and not first, "commits": writes and last}
        both = described, record("Step", fields)
        if fields["writes"] and layer.smooth:
            _by_warps(launcher, "fit_means", 2 * heads, both)
        jobs = heads * (2 * tokens * fields["writes"] + rows) + layer.batch
        _by_warps(launcher, "begin_step", jobs, both)
        if alarm and not first:
            alarm.mark(launcher.stream)
        if group:
            shape = heads * parts * -(-rows // tiles.rows), tiles.threads, tiles.shared
            launcher.launch(("attention_tiles.cu", "attend_tiles", tiles.defines), shape, *both)
        jobs = -(-heads * rows * team // _ROW_WARPS) * _ROW_WARPS
        jobs += fields["commits"] * (2 * heads * min(tokens, layer.ring) + layer.batch)
        _by_warps(launcher, "end_step", jobs, both)
    if alarm and alarm.rang():
        raise call.refusal(layer, take_refusals(layer))


def dequantize(launcher: Launcher, layer: Layer, t0: int, outs: tuple[Tensor, Tensor]) -> None:
    tokens = outs[0].shape[2]
    fields = {"out": [_strided(out) for out in outs], "tokens": tokens, "first_token": t0}
    both = _described(layer), record("Step", fields)
    _by_warps(launcher, "dequantise_rows", 2 * layer.batch * layer.heads * tokens, both)


def take_refusals(layer: Layer) -> int:
    """Waits for the stream, and lets the layer take calls again."""
    causes = int(layer.refusals)
    if causes:
        layer.refusals.zero_()
    return causes


def _by_warps(
    launcher: Launcher, name: str, jobs: int, parameters: tuple[Records, Records]
) -> None:
    shape = -(-jobs // _ROW_WARPS), 32 * _ROW_WARPS, 0
    launcher.launch(("attention_rows.cu", name, ()), shape, *parameters)


def _scratch(layer: Layer, **sizes: int) -> tuple[Tensor, dict[str, Any]]:
    """One allocation, and the address of each part."""
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name], end = end, end + -(-size // 256) * 256
    memory = torch.empty(end, dtype=torch.uint8, device=layer.exact.device)
    base = memory.data_ptr()
    return memory, {name: base + offset for name, offset in offsets.items()}


def _strided(x: Tensor | None) -> tuple[Any, ...]:
    return (0, (0, 0, 0, 0), 0) if x is None else (x.data_ptr(), x.stride(), DTYPES.index(x.dtype))


def _described(layer: Layer) -> Records:
    numbers = ("batch", "heads", "dim", "capacity", "sinks", "recent", "ring")
    fields: dict[str, Any] = {name: getattr(layer, name) for name in numbers} | {
        "pages": (layer.key_pages.data_ptr(), layer.value_pages.data_ptr()),
        "exact": layer.exact.data_ptr(),
        "means": layer.means.data_ptr() if layer.smooth else 0,
        "positions": layer.positions.data_ptr(),
        "refusals": layer.refusals.data_ptr(),
        "formats": (layer.key_format, layer.value_format),
    }
    return record("Layer", fields)
