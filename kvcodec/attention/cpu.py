"""A call on the CPU, a sequence at a time. As on the GPU, nothing counts until it is committed.

Attention is computed in f64, the one type whose matrix products neither autocast nor
`torch.set_float32_matmul_precision` rounds.
"""

from functools import partial

import torch
from torch import Tensor

from kvcodec.attention.formats import HALF_MAX, rotate
from kvcodec.attention.layer import WARMUP_TOKENS, Call, Layer, Sight
from kvcodec.attention.pages import write_rows
from kvcodec.runtime.native import lib

_QUERIES = 64  # tokens whose logits are held at once

_arange = partial(torch.arange, device="cpu")  # whatever torch's default device is


def step(layer: Layer, call: Call, sight: Sight, out: Tensor | None) -> None:
    counts = [call.tokens] * layer.batch if call.counts is None else call.counts.tolist()
    starts = [_start(layer, call, *each) for each in enumerate(counts)]
    fresh: list[Tensor | None] = [None] * layer.batch
    if call.k is not None and call.v is not None:
        for sequence, (start, count) in enumerate(zip(starts, counts, strict=True)):
            x = torch.stack([each[sequence, :, :count].float() for each in (call.k, call.v)], 1)
            if count and not _write(layer, sequence, start, x):
                raise call.refusal(layer, lib.REFUSED_BAD_VALUE)
            fresh[sequence] = x.half()
    for sequence, (start, count) in enumerate(zip(starts, counts, strict=True)):
        if call.q is not None and out is not None:
            out[sequence, :, count:] = 0
            q, into = call.q[sequence, :, :count], out[sequence, :, :count]
            _attend(layer, sequence, start, q, fresh[sequence], sight, into)
    for sequence, copies in enumerate(fresh):
        if copies is not None:
            _commit(layer, sequence, starts[sequence], copies)


def dequantize(layer: Layer, t0: int, outs: tuple[Tensor, Tensor]) -> None:
    for sequence, length in enumerate(layer.sequences[:, 0].tolist()):
        t1 = max(min(t0 + outs[0].shape[2], length), t0)
        positions = _arange(t0, t1)
        exact = (positions < layer.sinks) | (positions >= length - layer.recent)
        for kind, out in enumerate(outs):
            out[sequence, :, t1 - t0 :] = 0
            if t0 < t1:
                x = layer.unsmoothed(layer.coded(sequence, kind, t0, t1), sequence, kind)
                x[:, exact] = layer.exact[sequence, :, kind][
                    :, layer.slots(positions[exact])
                ].float()
                out[sequence, :, : t1 - t0] = _fitting(x, out)


def _fitting(x: Tensor, out: Tensor) -> Tensor:
    """The quantiser's error must not carry a value past fp16's largest."""
    return x.clamp(-HALF_MAX, HALF_MAX) if out.dtype == torch.float16 else x


def _start(layer: Layer, call: Call, sequence: int, count: int) -> int:
    """The position of the call's first token."""
    length, oldest = layer.sequences[sequence].tolist()
    if not 0 <= count <= call.tokens:
        raise layer.refusal(lib.REFUSED_BAD_COUNT)
    if call.k is not None:
        if length + count > layer.capacity:
            raise layer.refusal(lib.REFUSED_FULL)
        return length
    if count > length:
        raise layer.refusal(lib.REFUSED_TOO_FEW_KEYS)
    if layer.recent and max(length - count - layer.recent + 1, layer.sinks) < oldest:
        raise layer.refusal(lib.REFUSED_LEFT_RING)
    return length - count


def _write(layer: Layer, sequence: int, start: int, x: Tensor) -> bool:
    """Stores `[heads, kind, tokens, dim]` beyond the length, or finds that it cannot be held."""

    def fits(x: Tensor) -> bool:
        peaks = x.abs().amax((0, 2, 3)).tolist()
        return all(peak <= each.limit for peak, each in zip(peaks, layer.formats, strict=True))

    if not fits(x):
        return False
    end, exact = start + x.shape[2], layer.exact[sequence]
    if start < layer.sinks:
        exact[:, :, start : min(end, layer.sinks)] = x[:, :, : layer.sinks - start]
    if layer.smooth:
        if (
            start < WARMUP_TOKENS <= end
        ):  # summed in the kernel's order, and without the odd first token
            layer.means[sequence] = sum(exact[:, :, 1:WARMUP_TOKENS].float().unbind(2)) / (
                WARMUP_TOKENS - 1
            )
        if end <= WARMUP_TOKENS:
            return True
        x = rotate(x[:, :, max(WARMUP_TOKENS - start, 0) :] - layer.means[sequence, :, :, None])
        if not fits(x):
            return False
    for kind, (pages, format) in enumerate(zip(layer.pages, layer.formats, strict=True)):
        rows = format.encode(x[:, kind])
        write_rows(pages[sequence], format, kind, layer.dim, end - x.shape[2], rows)
    return True


def _commit(layer: Layer, sequence: int, start: int, copies: Tensor) -> None:
    end = start + copies.shape[2]
    first = max(start, end - layer.ring, layer.sinks)
    if first < end:
        layer.exact[sequence][:, :, layer.slots(_arange(first, end))] = copies[
            :, :, first - start :
        ]
    layer.sequences[sequence, 0] = end
    layer.sequences[sequence, 1].clamp_(min=end - layer.ring)


def _attend(
    layer: Layer,
    sequence: int,
    start: int,
    q: Tensor,
    fresh: Tensor | None,
    sight: Sight,
    out: Tensor,
) -> None:
    end, heads = start + q.shape[1], layer.heads
    if start == end:
        return
    first = 0 if sight.window_sinks else max(start - sight.window + 1, 0)
    keys, values = (layer.coded(sequence, kind, first, end).double() for kind in range(2))
    for low in range(start, end, _QUERIES):
        high = min(low + _QUERIES, end)
        rows = q[:, low - start : high - start].double().reshape(heads, -1, layer.dim) * sight.scale
        if layer.smooth:
            offsets = rows @ layer.means[sequence, :, lib.KEYS, :, None].double()
            coded = rotate(rows) @ keys[:, : high - first].mT + offsets
        else:
            coded = rows @ keys[:, : high - first].mT
        kept, copies = _copies(layer, sequence, start, low, high, fresh)
        logits = torch.cat([coded, rows @ copies[:, lib.KEYS].mT], -1)
        if sight.softcap:
            logits = sight.softcap * torch.tanh(logits / sight.softcap)
        j, p = torch.cat([_arange(first, high), kept]), _arange(low, high)[:, None]
        seen = (j <= p) & ((j > p - sight.window) | (j < sight.window_sinks))
        seen &= ((j < layer.sinks) | (j > p - layer.recent)) == (_arange(len(j)) >= high - first)
        logits.unflatten(1, (-1, high - low)).masked_fill_(~seen, -torch.inf)
        of_coded, of_kept = logits.softmax(-1).split([high - first, len(kept)], -1)
        x = of_coded @ values[:, : high - first]
        if high > WARMUP_TOKENS:  # there are no means before
            x = layer.unsmoothed(x, sequence, lib.VALUES, of_coded.sum(-1, keepdim=True))
        x += of_kept @ copies[:, lib.VALUES]
        out[:, low - start : high - start] = _fitting(x, out).reshape(-1, high - low, layer.dim)


def _copies(
    layer: Layer, sequence: int, start: int, low: int, high: int, fresh: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The positions that queries `low` to `high` read exactly, and f64 `[heads, kind, n, dim]`."""
    sinks = min(layer.sinks, high)
    first = max(low - layer.recent + 1, sinks) if layer.recent else high
    kept = torch.cat([_arange(sinks), _arange(first, high)])
    copies = layer.exact[sequence][:, :, layer.slots(kept)]
    if fresh is not None:
        copies[:, :, kept >= start] = fresh[:, :, kept[kept >= start] - start]
    return kept, copies.double()
