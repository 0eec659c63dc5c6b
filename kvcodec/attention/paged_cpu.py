"""Runs a `PagedCache`'s calls on the CPU. It is the reference for gpu/attention/paged_rows.cu."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.attention import reference
from kvcodec.attention.cpu import QUERY_TOKENS, saturate
from kvcodec.attention.layer import AttentionParams
from kvcodec.attention.pages import PagePool, RaggedBatch, RaggedCall
from kvcodec.attention.slabs import SLAB_TOKENS, read_rows, slab_offsets
from kvcodec.attention.smoothing import (
    PAGE_TOKENS,
    anchors_of,
    gains_of,
    hadamard,
    offsets_of,
    split_headers,
)
from kvcodec.errors import KVCodecError
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.native import lib

_arange = partial(torch.arange, device="cpu")  # torch's default device may be another.


class _Sequence(NamedTuple):
    """One sequence's share of a step."""

    tokens: slice  # among the step's
    start: int  # the position of the first of them
    end: int
    table: Tensor  # its row of the block table


@torch.inference_mode()  # Pages that were made in this mode can be written only in it.
def step(pool: PagePool, batch: RaggedBatch, call: RaggedCall, params: AttentionParams) -> None:
    """Writes the call's keys and values, and then attends for its queries."""
    sequences = _sequences(pool, batch, call, params.window)
    if call.k is not None and call.v is not None:
        # All are written first, since a sequence may read pages that another fills in this step.
        for each in sequences:
            positions, k, v = (
                _arange(each.start, each.end),
                call.k[each.tokens],
                call.v[each.tokens],
            )
            if batch.slots is not None:
                positions, k, v = (x[batch.slots[each.tokens] >= 0] for x in (positions, k, v))
            if len(positions):
                pages = each.table[positions // PAGE_TOKENS]
                _write(pool, pages, positions % PAGE_TOKENS, k.float(), v.float())
    if call.q is not None and call.out is not None:
        results = [_attend(pool, each, call.q[each.tokens], params, call) for each in sequences]
        call.out.zero_()
        for each, result in zip(sequences, results, strict=True):
            call.out[each.tokens] = saturate(result, call.out.dtype)


def dequantize(pool: PagePool, pages: Tensor, counts: Tensor, outs: tuple[Tensor, Tensor]) -> None:
    """Fills `outs` with these pages' keys and values."""
    pages = pages.where(counts > 0, 0)
    _check_pages(pool, pages)
    unused = (_arange(PAGE_TOKENS) >= counts[:, None])[:, :, None, None]
    for x, out in zip(_read(pool, pages), outs, strict=True):
        out.copy_(saturate(x, out.dtype).transpose(1, 2).masked_fill(unused, 0))


def _sequences(
    pool: PagePool, batch: RaggedBatch, call: RaggedCall, window: int
) -> list[_Sequence]:
    """Returns the sequences that have tokens in this step, and checks their description."""
    sequences, bounds = [], pairwise(batch.query_starts.tolist())
    for index, ((first, end), length) in enumerate(
        zip(bounds, batch.lengths.tolist(), strict=True)
    ):
        if first > end or (length and not (first >= 0 and end <= call.tokens)):
            raise KVCodecError(f"query_starts must rise, and stay within the {call.tokens} tokens")
        if not length or first == end:
            continue
        if end - first > min(length, batch.max_query_tokens):
            raise KVCodecError(
                f"sequence {index} has {end - first} tokens in this step, but its length is "
                f"{length} and max_query_tokens is {batch.max_query_tokens}"
            )
        table, start = batch.block_table[index].long(), length - (end - first)
        if length > len(table) * PAGE_TOKENS:
            raise KVCodecError(f"sequence {index}'s {length} tokens exceed its {len(table)} pages")
        oldest = start if call.q is None else max(start - window + 1, 0)
        _check_pages(pool, table[oldest // PAGE_TOKENS : ceil_div(length, PAGE_TOKENS)])
        sequences.append(_Sequence(slice(first, end), start, length, table))
    return sequences


def _check_pages(pool: PagePool, pages: Tensor) -> None:
    if len(outside := pages[(pages < 0) | (pages >= len(pool.data))]):
        raise KVCodecError(f"page {int(outside[0])} is not among the cache's {len(pool.data)}")


def _write(pool: PagePool, pages: Tensor, offsets: Tensor, k: Tensor, v: Tensor) -> None:
    """Smooths and quantises tokens `[tokens, heads, dim]`, each to an offset in a page."""
    data, layout = pool
    anchors, gains = split_headers(data[:, :, : layout.start_of(lib.KEYS)])
    if (begins := offsets == 0).any():
        anchors[pages[begins]] = anchors_of(k[begins])
    k, heads = hadamard(k), _arange(data.shape[1])
    gains[pages, :, offsets] = own = gains_of(k, anchors[pages])
    for kind, x in enumerate((k - offsets_of(anchors[pages], own), hadamard(v))):
        format = layout.formats[kind]
        fits = (x.abs() <= format.limit).all(-1, keepdim=True)
        rows = format.encode(x.where(fits, 0)).where(fits, format.nan_row(layout.dim))
        slabs = layout.start_of(kind) + offsets // SLAB_TOKENS * layout.slab_bytes(kind)
        in_slab = torch.from_numpy(slab_offsets(format, kind, layout.dim))[offsets % SLAB_TOKENS]
        data[pages[:, None, None], heads[:, None], (slabs[:, None] + in_slab)[:, None]] = rows


def _read(pool: PagePool, pages: Tensor) -> list[Tensor]:
    """Returns whole pages' keys and values, as f32 `[pages, heads, 64, dim]`."""
    data, layout, both = pool.data[pages], pool.layout, []
    for kind, format in enumerate(layout.formats):
        slabs = data[:, :, layout.start_of(kind) : layout.start_of(kind + 1)]
        slabs = slabs.unflatten(2, (-1, layout.slab_bytes(kind)))
        x = format.decode(read_rows(slabs, format, kind, layout.dim, 0, PAGE_TOKENS), layout.dim)
        if kind == lib.KEYS:
            anchors, gains = split_headers(data[:, :, : layout.start_of(kind)])
            x += offsets_of(anchors[:, :, None], gains)
        both.append(hadamard(x))
    return both


def _attend(
    pool: PagePool, sequence: _Sequence, q: Tensor, params: AttentionParams, call: RaggedCall
) -> Tensor:
    """Returns attention for one sequence's queries `[tokens, heads, dim]`."""
    first_page = max(sequence.start - params.window + 1, 0) // PAGE_TOKENS
    pages = sequence.table[first_page : ceil_div(sequence.end, PAGE_TOKENS)]
    keys, values = (x.transpose(0, 1).flatten(1, 2).double() for x in _read(pool, pages))
    end, parts = sequence.start - first_page * PAGE_TOKENS, []
    for queries in q.transpose(0, 1).split(QUERY_TOKENS, 1):
        first, end = max(end - params.window + 1, 0), end + queries.shape[1]
        part = reference.attention(
            queries,
            (keys[:, first:end], values[:, first:end]),
            scale=params.scale,
            window=params.window,
            softcap=params.softcap or None,
            sink_logits=call.sink_logits,
        )
        parts.append(part.float())
    return torch.cat(parts, 1).transpose(0, 1)
