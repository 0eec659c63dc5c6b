"""The job tables of gpu/tkv2/jobs.h: one job for each piece that is to be read or written.

A *lane* is one rANS coder, for four channels of a head: a *quad*. A *tile* is 32 lanes over a
*block* of 256 tokens, and is one warp's work.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from kvcodec.coding.pieces import PIECE_ALIGNMENT
from kvcodec.coding.placement import PAIR, pairs_of
from kvcodec.coding.rate import SINKS
from kvcodec.container.spans import Spans
from kvcodec.rope import MAX_DIM, Rope
from kvcodec.runtime.arithmetic import Whole, ceil_div, round_up
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.native import lib, new_struct, struct_dtype

JOB = struct_dtype("Tkv2Job")
BLOCK: int = lib.TKV2_BLOCK
LANES, QUAD = 32, 4
TILE_VALUES = QUAD * LANES * BLOCK
_TABLE_HEAD_BYTES = struct_dtype("Tkv2Table").itemsize


class Jobs(NamedTuple):
    table: Records  # of JOB, with the offsets and sizes of pieces and tables still to be filled in
    pairs: Records
    first_tiles: Integers  # each job's first tile, and lastly the number of tiles
    spans: Integers  # the span that each job comes from
    numbers: Integers  # the number of each job's piece within its array; 0 is the table piece


def padded(size: Whole) -> Whole:
    return round_up(size, PIECE_ALIGNMENT)


def row_parts(quads: Integers) -> Integers:
    """Returns the most tiles that a row of so many lanes reaches into."""
    may_straddle = (quads % LANES != 0) & (LANES % quads != 0)
    return ceil_div(quads, LANES) + may_straddle


def max_table_bytes(lanes: Whole) -> Whole:
    """Each channel has a model byte, and a mean of at most four bytes."""
    return padded(_TABLE_HEAD_BYTES + QUAD * lanes * (1 + 4))


@lru_cache(maxsize=256)
def lane_pairs(rope: Rope | None, dim: int) -> Records:
    """Returns two pairs for each lane of a head, such that their channels lie two by two."""
    pairs = pairs_of(rope, dim)
    if len(pairs) % 2:
        pairs = np.concatenate([pairs, new_struct("Pair", first=-1, second=-1)])
    return pairs.reshape(2, -1).T.flatten() if rope and rope.interleaved else pairs


def make_jobs(spans: Spans, *, with_tables: bool, rotate: bool) -> Jobs:
    """Makes a job for each piece that a span reaches into.

    Args:
        with_tables: give each span one more job, the first, which writes its table piece.
        rotate: apply RoPE. Otherwise it only decides which channels share a lane.
    """
    span, table_jobs = spans.table, int(with_tables)
    skipped = span["t0"] // span["piece_tokens"]
    counts = table_jobs + ceil_div(span["t1"], span["piece_tokens"]) - skipped
    owners = np.repeat(np.arange(len(span)), counts)
    first_jobs = counts.cumsum() - counts
    numbers = np.arange(len(owners)) + (1 - table_jobs + skipped - first_jobs)[owners]

    pairs, first_pairs = pair_table(spans)
    quads = ceil_div(span["dim"], QUAD)
    channels = QUAD * span["heads"] * quads
    of_span = {name: span[name] for name in ("start", "row", "heads", "place", "dim", "dtype")}
    of_span |= {
        "quads": quads,
        "pairs": first_pairs,
        "array_tokens": span["tokens"],
        "first_channel": channels.cumsum() - channels if with_tables else np.zeros_like(channels),
        "sinks": np.maximum(SINKS - span["start"], 0),
        "rotated": np.array([bool(rope and rotate) for rope in spans.ropes])[span["rope"]],
        "interleaved": np.array([bool(r and r.interleaved) for r in spans.ropes])[span["rope"]],
    }
    table = np.zeros(len(owners), JOB)
    for name, column in of_span.items():
        table[name] = column[owners]

    piece_tokens = span["piece_tokens"][owners]
    first = np.maximum(numbers - 1, 0) * piece_tokens
    tokens = np.where(numbers > 0, np.minimum(span["tokens"][owners] - first, piece_tokens), 0)
    t0, t1 = np.maximum(span["t0"][owners], first), np.minimum(span["t1"][owners], first + tokens)
    table["first"], table["tokens"], table["t0"], table["t1"] = first, tokens, t0, t1
    tiles = (ceil_div(t1, BLOCK) - t0 // BLOCK) * ceil_div(channels, QUAD * LANES)[owners]
    first_tiles = np.concatenate([[0], tiles.cumsum()])
    table["first_tile"] = first_tiles[:-1]
    return Jobs(table, pairs, first_tiles, owners, numbers)


def pair_table(spans: Spans) -> tuple[Records, Integers]:
    """Returns the pairs of each distinct RoPE and dim, joined, and where each span's start."""
    kinds = spans.table["rope"] * (MAX_DIM + 1) + spans.table["dim"]
    distinct = sorted(set(kinds.tolist()))
    ropes_and_dims = (divmod(kind, MAX_DIM + 1) for kind in distinct)
    tables = [lane_pairs(spans.ropes[rope], dim) for rope, dim in ropes_and_dims]
    pairs = np.frombuffer(bytearray().join(table.data for table in tables), PAIR)
    return pairs, np.cumsum([0, *map(len, tables)])[np.searchsorted(distinct, kinds)]
