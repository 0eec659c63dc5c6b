"""The records of a `PagedCache`: its pool of pages, and a step's ragged batch.

A page holds 64 tokens of one KV head: its header (smoothing.py), then four slabs (slabs.py)
of keys, then four of values.
"""

from typing import NamedTuple

from torch import Tensor

from kvcodec.attention.formats import Format
from kvcodec.attention.slabs import SLAB_TOKENS
from kvcodec.attention.smoothing import PAGE_TOKENS, header_bytes
from kvcodec.runtime.arithmetic import round_up

# Whoever stores pages puts this in their keys. It changes if the meaning of a page's bytes does.
PAGE_LAYOUT_VERSION = 1


class RaggedBatch(NamedTuple):
    """Says which sequences a step's tokens belong to. Its tensors are on the cache's device.

    The tokens come sequence after sequence, and are each sequence's newest. Tokens outside every
    sequence, and sequences of length 0, are padding.

    Attributes:
        block_table: int32 `[sequences, pages]`: the page of each 64 positions.
        query_starts: int32 `[sequences + 1]`: where each sequence's tokens begin, and the last end.
        lengths: int32 `[sequences]`: each sequence's length, with this step's tokens.
        max_query_tokens: an upper bound on any one sequence's tokens in this step.
        slots: int64 `[tokens]`, as an engine's slot mapping. A token with a negative slot is not
            written; the other slots are ignored.
    """

    block_table: Tensor
    query_starts: Tensor
    lengths: Tensor
    max_query_tokens: int
    slots: Tensor | None = None


class PageLayout(NamedTuple):
    dim: int
    formats: tuple[Format, Format]  # of keys and of values

    def slab_bytes(self, kind: int) -> int:
        return SLAB_TOKENS * self.formats[kind].row_bytes(self.dim)

    def start_of(self, kind: int) -> int:
        """Returns where the keys or the values begin in a page. Kind 2 stands for their end."""
        rows = sum(each.row_bytes(self.dim) for each in self.formats[:kind])
        return header_bytes(self.dim) + PAGE_TOKENS * rows

    @property
    def page_bytes(self) -> int:
        """A page's size. It is rounded up, since engines count whole bytes for each token."""
        return round_up(self.start_of(2), PAGE_TOKENS)


class PagePool(NamedTuple):
    data: Tensor  # uint8 [pages, heads, page_bytes]
    layout: PageLayout


class RaggedCall(NamedTuple):
    """A step's tensors, each `[tokens, heads, dim]`. Either q and out, or k and v, may be None."""

    tokens: int
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    out: Tensor | None
    sink_logits: Tensor | None  # [query heads]
