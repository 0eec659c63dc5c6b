"""Runs a call on the CPU, a sequence at a time. It is the reference for gpu/attention/rows.cu.

As on the GPU, new tokens are first written beyond a sequence's length and are committed last, so a
refused call changes nothing. Attention is computed in f64, the one type whose matrix products
neither autocast nor `torch.set_float32_matmul_precision` rounds.
"""

from functools import partial

import torch
from torch import Tensor

from kvcodec.attention.formats import FP16_MAX
from kvcodec.attention.layer import AttentionParams, Call, Layer
from kvcodec.attention.reference import softmax
from kvcodec.attention.slabs import write_rows
from kvcodec.attention.smoothing import (
    PAGE_TOKENS,
    anchors_of,
    gains_of,
    hadamard,
    large_channels,
    offsets_of,
    split_headers,
)
from kvcodec.runtime.native import lib

QUERY_TOKENS = 64  # This many tokens' logits are held at once, which bounds a prompt's memory.

_arange = partial(torch.arange, device="cpu")  # torch's default device may be another.


def step(layer: Layer, call: Call, params: AttentionParams, out: Tensor) -> None:
    """Appends the call's keys and values, and writes attention for its queries to `out`."""
    counts = [call.tokens] * layer.spec.batch if call.counts is None else call.counts.tolist()
    starts = [_start(layer, call, sequence, count) for sequence, count in enumerate(counts)]
    staged = {}  # each sequence's new tokens in fp16, until they enter the ring
    if call.k is not None and call.v is not None:
        for sequence, count in enumerate(counts):
            x = torch.stack([each[sequence, :, :count].float() for each in (call.k, call.v)], 1)
            if count and not _write(layer, sequence, starts[sequence], x):
                raise call.refusal(layer, lib.REFUSED_BAD_VALUE)
            staged[sequence] = x.half()
    if call.q is not None:
        for sequence, count in enumerate(counts):
            out[sequence, :, count:] = 0
            if count:
                start, q, kv = starts[sequence], call.q[sequence, :, :count], staged.get(sequence)
                out[sequence, :, :count] = _attend(
                    layer, sequence, start, q, kv, params, call.sink_logits
                )
    if params.keep:
        for sequence, new_kv in staged.items():
            _commit(layer, sequence, starts[sequence], new_kv)


def dequantize(layer: Layer, t0: int, outs: tuple[Tensor, Tensor]) -> None:
    """Fills `outs` with the keys and values from position `t0` on."""
    for sequence, length in enumerate(layer.sequences[:, 0].tolist()):
        t1 = max(min(t0 + outs[0].shape[2], length), t0)
        positions = _arange(t0, t1)
        is_exact = (positions < layer.spec.sinks) | (positions >= length - layer.spec.recent)
        exact = layer.exact[sequence][:, :, layer.exact_index(positions[is_exact])]
        for kind, out in enumerate(outs):
            out[sequence, :, t1 - t0 :] = 0
            if t0 < t1:
                x = layer.unsmooth(layer.read(sequence, kind, t0, t1), sequence, kind)
                x[:, is_exact] = exact[:, kind].float()
                out[sequence, :, : t1 - t0] = saturate(x, out.dtype)


def saturate(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Keeps the quantiser's error from carrying a value past fp16's largest."""
    return x.clamp(-FP16_MAX, FP16_MAX) if dtype == torch.float16 else x


def _start(layer: Layer, call: Call, sequence: int, count: int) -> int:
    """Returns the position of the call's first token in a sequence, or refuses the call."""
    spec, (length, ring_start) = layer.spec, layer.sequences[sequence].tolist()
    if not 0 <= count <= call.tokens:
        raise layer.refusal(lib.REFUSED_BAD_COUNT)
    if call.k is not None:
        if length + count > spec.capacity:
            raise layer.refusal(lib.REFUSED_FULL)
        return length
    if count > length:
        raise layer.refusal(lib.REFUSED_TOO_FEW_KEYS)
    if spec.recent and max(length - count - spec.recent + 1, spec.sinks) < ring_start:
        raise layer.refusal(lib.REFUSED_LEFT_RING)
    return length - count


def _write(layer: Layer, sequence: int, start: int, x: Tensor) -> bool:
    """Quantises `[heads, kind, tokens, dim]` into the slabs. Returns False for a bad value."""

    def fits(x: Tensor) -> bool:
        peaks = x.abs().amax((0, 2, 3)).tolist()
        return all(peak <= each.limit for peak, each in zip(peaks, layer.spec.formats, strict=True))

    if not fits(x):
        return False
    spec, end, exact = layer.spec, start + x.shape[2], layer.exact[sequence]
    if start < spec.sinks:
        exact[:, :, start : min(end, spec.sinks)] = x[:, :, : spec.sinks - start]
    if warmup := spec.warmup:
        if start < warmup <= end:
            # The sum is in the kernel's order. It leaves out token 0, which is unlike the rest.
            total = sum(exact[:, lib.KEYS, 1:warmup].float().unbind(1))
            layer.means[sequence, :, lib.KEYS] = total / (warmup - 1)
            layer.means[sequence, :, lib.VALUES] = 0
        if end <= warmup:
            return True
        x = _smooth(layer, sequence, max(start, warmup), x[:, :, max(warmup - start, 0) :])
        if not fits(x):
            return False
    for kind, format in enumerate(spec.formats):
        rows = format.encode(x[:, kind])
        write_rows(layer.slabs[kind][sequence], format, kind, spec.dim, end - x.shape[2], rows)
    return True


def _smooth(layer: Layer, sequence: int, start: int, x: Tensor) -> Tensor:
    """Smooths `[heads, kind, tokens, dim]`, and fills in their pages' headers."""
    x = x - layer.means[sequence, :, :, None]
    anchors, gains = split_headers(layer.headers[sequence])
    positions = _arange(start, start + x.shape[2])
    pages = positions // PAGE_TOKENS
    begins = (positions % PAGE_TOKENS == 0) | (positions == layer.spec.warmup)
    if begins.any():
        anchors[:, pages[begins]] = anchors_of(large_channels(x[:, lib.KEYS, begins]))
    x = hadamard(x)
    gains[:, pages, positions % PAGE_TOKENS] = own = gains_of(x[:, lib.KEYS], anchors[:, pages])
    x[:, lib.KEYS] -= offsets_of(anchors[:, pages], own)
    return x


def _commit(layer: Layer, sequence: int, start: int, staged: Tensor) -> None:
    """Moves the newest tokens into the ring, and advances the sequence's length."""
    end = start + staged.shape[2]
    first = max(start, end - layer.spec.ring, layer.spec.sinks)
    if first < end:
        index = layer.exact_index(_arange(first, end))
        layer.exact[sequence][:, :, index] = staged[:, :, first - start :]
    layer.sequences[sequence, 0] = end
    layer.sequences[sequence, 1].clamp_(min=end - layer.spec.ring)


def _attend(
    layer: Layer,
    sequence: int,
    start: int,
    q: Tensor,
    kv: Tensor | None,
    params: AttentionParams,
    sink_logits: Tensor | None,
) -> Tensor:
    """Returns attention for one sequence's queries from position `start` on, given the staged `kv`.

    The logits' columns are the quantised keys and then the exact copies. A key may be among both,
    and the mask leaves each query just one of the two.
    """
    spec, end, out = layer.spec, start + q.shape[1], torch.empty_like(q)
    first = 0 if params.window_sinks else max(start - params.window + 1, 0)
    keys, values = (layer.read(sequence, kind, first, end).double() for kind in range(2))
    for low in range(start, end, QUERY_TOKENS):
        high = min(low + QUERY_TOKENS, end)
        # With GQA, a KV head's rows are all the queries of its group.
        rows = q[:, low - start : high - start].double().reshape(spec.heads, -1, spec.dim)
        rows = rows * params.scale
        logits = (hadamard(rows) if spec.warmup else rows) @ keys[:, : high - first].mT
        if spec.warmup:  # For the rotation H, q·k = Hq·H(k - mean) + q·mean.
            logits += rows @ layer.means[sequence, :, lib.KEYS, :, None].double()
        exact_positions, exact = _exact_copies(layer, sequence, start, low, high, staged=kv)
        logits = torch.cat([logits, rows @ exact[:, lib.KEYS].mT], -1)
        if params.softcap:
            logits = params.softcap * torch.tanh(logits / params.softcap)

        j, p = torch.cat([_arange(first, high), exact_positions]), _arange(low, high)[:, None]
        seen = (j <= p) & ((j > p - params.window) | (j < params.window_sinks))
        seen &= ((j < spec.sinks) | (j > p - spec.recent)) == (_arange(len(j)) >= high - first)
        logits.unflatten(1, (-1, high - low)).masked_fill_(~seen, -torch.inf)
        weights = softmax(logits.view(-1, high - low, len(j)), sink_logits).view_as(logits)
        weights, exact_weights = weights.split([high - first, len(exact_positions)], -1)

        x = weights @ values[:, : high - first]
        if high > spec.warmup:  # There are no means before that.
            x = layer.unsmooth(x, sequence, lib.VALUES, weight=weights.sum(-1, keepdim=True))
        x = saturate(x + exact_weights @ exact[:, lib.VALUES], out.dtype)
        out[:, low - start : high - start] = x.reshape(-1, high - low, spec.dim)
    return out


def _exact_copies(
    layer: Layer, sequence: int, start: int, low: int, high: int, staged: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns the positions that the queries `[low, high)` read exactly, and their copies.

    The copies are f64 `[heads, kind, positions, dim]`. `staged` has those from `start` on.
    """
    sinks = min(layer.spec.sinks, high)
    first = max(low - layer.spec.recent + 1, sinks) if layer.spec.recent else high
    positions = torch.cat([_arange(sinks), _arange(first, high)])
    copies = layer.exact[sequence][:, :, layer.exact_index(positions)]
    if staged is not None:
        copies[:, :, positions >= start] = staged[:, :, positions[positions >= start] - start]
    return positions, copies.double()
