"""A table of token ranges, with a row for each array of each chunk. selection.py has an example."""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kvcodec.layout import ArrayLayout
from kvcodec.rope import Rope
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import DTYPE_CODES, Records

_COLUMNS = (
    *("t0", "t1"),  # the range, counted from the array's first token in its chunk
    *("chunk", "array"),  # the chunk's number, and the array's number in it
    "place",  # which of the destinations, or sources, the tokens belong to
    "row",  # where the array's token 0 lies, counted from the start of the first chunk
    *("table_piece", "piece_tokens"),  # the array's first piece, and the tokens in each other one
    *("start", "tokens", "heads", "dim"),  # as in the array's ArrayLayout
    *("dtype", "rope"),  # its number in DTYPE_CODES, and in `Spans.ropes`
)
SPAN = np.dtype([(name, np.int64) for name in _COLUMNS])


class Spans(NamedTuple):
    """A NumPy table, because a long prompt has tens of thousands of spans."""

    table: Records  # of SPAN
    ropes: list[Rope | None]

    @staticmethod
    def whole(arrays: Sequence[ArrayLayout], piece_tokens: int) -> "Spans":
        """Returns the spans of all tokens of the arrays of one chunk."""
        ropes = {id(array.rope): array.rope for array in arrays}  # hashing a Rope can be slow
        rope_numbers = {identity: number for number, identity in enumerate(ropes)}
        table = np.zeros(len(arrays), SPAN)
        for name in ("start", "tokens", "heads", "dim"):
            table[name] = list(map(attrgetter(name), arrays))
        table["dtype"] = [DTYPE_CODES[array.dtype] for array in arrays]
        table["rope"] = [rope_numbers[id(array.rope)] for array in arrays]
        table["array"] = table["place"] = np.arange(len(arrays))
        table["t1"], table["piece_tokens"] = table["tokens"], piece_tokens
        pieces = 1 + ceil_div(table["tokens"], piece_tokens)
        table["table_piece"] = pieces.cumsum() - pieces
        return Spans(table, list(ropes.values()))

    @staticmethod
    def stacked(chunks: Sequence["Spans"]) -> "Spans":
        """Joins the tables of chunks that have equally many arrays, as `[chunks, arrays]`."""
        # As plain integers, which NumPy copies many times as fast as records.
        table = np.array([chunk.table.view(np.int64) for chunk in chunks]).view(SPAN)
        table["chunk"] = np.arange(len(chunks))[:, None]
        ropes: dict[Rope | None, int] = {}
        numbers = [ropes.setdefault(rope, len(ropes)) for chunk in chunks for rope in chunk.ropes]
        firsts = np.cumsum([0] + [len(chunk.ropes) for chunk in chunks[:-1]])
        table["rope"] = np.array(numbers)[firsts[:, None] + table["rope"]]
        return Spans(table, list(ropes))
