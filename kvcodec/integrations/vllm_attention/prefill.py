"""Attends long prompts by expanding their pages for FlashAttention.

With many queries, attention is bound by arithmetic, at which FlashAttention is faster than
`PagedCache.attend`, and expanding the pages costs little beside it. Every token is still read from
the quantised pages, so both ways compute the same attention.

`split_batch` cuts a step's batch into parts of consecutive requests, once for all layers. Say the
requests have 1, 1, 300 and 500 new tokens. The first two make a `DirectPart`, and the others an
`ExpandedPart`, or one each if their pages exceed `SCRATCH_BYTES` together.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from kvcodec.attention import PagedCache, RaggedBatch
from kvcodec.runtime.arithmetic import ceil_div, even_share

# A request with at least this many new tokens has its pages expanded.
LONG_QUERY_TOKENS = 256
# The most that expanded keys and values take at a time.
SCRATCH_BYTES = 128 << 20
_PAGE = PagedCache.PAGE_TOKENS


class VarlenAttention(Protocol):
    """The arguments of `flash_attn_varlen_func` that are used here."""

    def __call__(
        self,
        *,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        softmax_scale: float,
        causal: bool,
        window_size: list[int] | None,
        softcap: float,
        s_aux: Tensor | None,
        num_splits: int,
    ) -> object: ...


class Scoring(NamedTuple):
    """How a layer weighs its keys. The fields are keywords of `PagedCache.attend`."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sink_logits: Tensor | None = None


class HostBatch(NamedTuple):
    """What the host knows of a batch without waiting for the device."""

    query_starts: Sequence[int]
    max_lengths: Sequence[int]  # upper bounds, since a draft's acceptance may be unknown yet


class DirectPart(NamedTuple):
    """Requests that `PagedCache.attend` serves."""

    tokens: slice
    batch: RaggedBatch


class ExpandedPart(NamedTuple):
    """Requests whose pages are expanded together, equally many for each.

    FlashAttention wants no gaps between its sequences' keys. So the unused rows after a request's
    keys count as a sequence of their own, which has no queries.
    """

    tokens: slice
    pages: Tensor  # int32 [requests * pages for each]
    counts: Tensor  # likewise: the valid tokens in each page
    query_starts: Tensor  # int32 [2 * requests]
    key_starts: Tensor  # likewise
    max_query_tokens: int
    max_key_tokens: int
    kv_heads_at_once: int


Part = DirectPart | ExpandedPart


def expanded_page_bytes(dim: int, dtype: torch.dtype) -> int:
    """Returns the size of one KV head's keys and values of a page, once they are expanded."""
    return 2 * _PAGE * dim * dtype.itemsize


def _pages_read(query_tokens: int, length: int, window: int | None) -> int:
    """Returns an upper bound on the pages that a request's new tokens attend to."""
    pages = ceil_div(length, _PAGE)
    if window is None:
        return pages
    return min(pages, ceil_div(query_tokens + window - 1, _PAGE) + 1)  # It may start mid-page.


def _select(batch: RaggedBatch, host: HostBatch, requests: range) -> DirectPart:
    starts = host.query_starts
    first, end = requests.start, requests.stop
    return DirectPart(
        slice(starts[first], starts[end]),
        RaggedBatch(
            block_table=batch.block_table[first:end],
            query_starts=batch.query_starts[first : end + 1] - starts[first],
            lengths=batch.lengths[first:end],
            max_query_tokens=max(starts[index + 1] - starts[index] for index in requests),
        ),
    )


def _expand(part: DirectPart, window: int | None, width: int, heads_at_once: int) -> ExpandedPart:
    """Lists `width` pages for each request, from the device's lengths, which are exact."""
    table, starts, lengths = part.batch.block_table, part.batch.query_starts, part.batch.lengths
    columns = torch.arange(width, device=table.device).expand(len(lengths), width)
    if window is not None:
        first_page = (lengths - starts.diff() - (window - 1)).clamp(min=0) // _PAGE
        columns = columns + first_page[:, None]
    counts = (lengths[:, None] - _PAGE * columns).clamp(0, _PAGE).int()
    pages = table.gather(1, columns.clamp(max=table.shape[1] - 1))  # unread where the count is 0
    key_starts = torch.arange(len(lengths), device=table.device) * (width * _PAGE)
    return ExpandedPart(
        tokens=part.tokens,
        pages=pages.flatten(),
        counts=counts.flatten(),
        query_starts=torch.stack([starts[:-1], starts[1:]], 1).flatten(),
        key_starts=torch.stack([key_starts, key_starts + counts.sum(1)], 1).flatten().int(),
        max_query_tokens=part.batch.max_query_tokens,
        max_key_tokens=width * _PAGE,
        kv_heads_at_once=heads_at_once,
    )


def _groups(requests: range, pages: Sequence[int], max_pages: int) -> list[range]:
    """Cuts up the requests so that each group, padded to its longest, has at most `max_pages`.

    A request that has more by itself is a group of one.
    """
    groups, first, width = [], requests.start, 0
    for index in requests:
        width = max(width, pages[index])
        if index > first and width * (index + 1 - first) > max_pages:
            groups.append(range(first, index))
            first, width = index, pages[index]
    return [*groups, range(first, requests.stop)]


def split_batch(
    batch: RaggedBatch, host: HostBatch, window: int | None, kv_heads: int, head_page_bytes: int
) -> list[Part]:
    """Returns a batch's parts, or none if no request is to be expanded. It never waits.

    `head_page_bytes` is the layers' `expanded_page_bytes`.
    """
    starts, max_head_pages = host.query_starts, SCRATCH_BYTES // head_page_bytes
    queries = [starts[index + 1] - starts[index] for index in range(len(host.max_lengths))]
    pages = [
        _pages_read(tokens, length, window)
        for tokens, length in zip(queries, host.max_lengths, strict=True)
    ]
    # A context too long for the scratch even with one KV head stays with `PagedCache.attend`.
    is_expanded = [
        tokens >= LONG_QUERY_TOKENS and count <= max_head_pages
        for tokens, count in zip(queries, pages, strict=True)
    ]
    if not any(is_expanded):
        return []
    parts: list[Part] = []
    for expanded, run in groupby(range(len(queries)), is_expanded.__getitem__):
        indices = list(run)
        requests = range(indices[0], indices[-1] + 1)
        if expanded:
            for group in _groups(requests, pages, max_head_pages // kv_heads):
                width = max(pages[index] for index in group)
                heads_at_once = even_share(kv_heads, max_head_pages // (width * len(group)))
                parts.append(_expand(_select(batch, host, group), window, width, heads_at_once))
        elif starts[requests.start] < starts[requests.stop]:
            parts.append(_select(batch, host, requests))
    return parts


class PagedLayer:
    """A layer's pages, with both ways to attend over them."""

    def __init__(
        self, pages: Tensor, dim: int, format: str, scoring: Scoring, flash: VarlenAttention | None
    ) -> None:
        """`pages` is as for `PagedCache`. Without `flash`, a batch must not be split."""
        self._pages, self._dim, self._format = pages, dim, format
        self._scoring, self._flash = scoring, flash
        self._keywords = scoring._asdict()
        self._cache = PagedCache(pages, dim, format=format)

    def attend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        batch: RaggedBatch,
        parts: Sequence[Part],
        out: Tensor,
    ) -> None:
        """Writes `k` and `v` if they are given, and then attends. `parts` are `split_batch`'s."""
        if not parts:
            self._cache.attend(q, batch, k, v, out=out, **self._keywords)
            return
        # All keys come first, since a request may hit a prefix that another writes in this step.
        if k is not None and v is not None:
            self._cache.write(k, v, batch)
        for part in parts:
            own_q, own_out = q[part.tokens], out[part.tokens]
            if isinstance(part, DirectPart):
                self._cache.attend(own_q, part.batch, out=own_out, **self._keywords)
            elif part.kv_heads_at_once == self._pages.shape[1]:
                self._attend_expanded(self._cache, own_q, self._scoring.sink_logits, part, own_out)
            else:
                self._attend_by_heads(own_q, part, own_out)

    def _attend_by_heads(self, q: Tensor, part: ExpandedPart, out: Tensor) -> None:
        kv_heads, sinks = self._pages.shape[1], self._scoring.sink_logits
        group = q.shape[1] // kv_heads
        for first in range(0, kv_heads, part.kv_heads_at_once):
            end = first + part.kv_heads_at_once
            cache = PagedCache(self._pages[:, first:end], self._dim, format=self._format)
            heads = slice(first * group, end * group)
            own_sinks = None if sinks is None else sinks[heads]
            self._attend_expanded(cache, q[:, heads], own_sinks, part, out[:, heads])

    def _attend_expanded(
        self, cache: PagedCache, q: Tensor, sinks: Tensor | None, part: ExpandedPart, out: Tensor
    ) -> None:
        assert self._flash is not None
        scoring = self._scoring
        k, v = cache.dequantize(part.pages, part.counts, dtype=q.dtype)
        is_one_request = len(part.key_starts) == 2
        self._flash(
            q=q,
            k=k.flatten(0, 1),
            v=v.flatten(0, 1),
            out=out,
            cu_seqlens_q=part.query_starts,
            cu_seqlens_k=part.key_starts,
            max_seqlen_q=part.max_query_tokens,
            max_seqlen_k=part.max_key_tokens,
            softmax_scale=scoring.scale,
            causal=True,
            window_size=None if scoring.window is None else [scoring.window - 1, 0],
            softcap=scoring.softcap or 0.0,
            s_aux=sinks,
            # With 0, FlashAttention splits the keys until one request would fill the GPU. For
            # several requests that gains nothing, and its scratch would grow with their number.
            num_splits=0 if is_one_request else 1,
        )
