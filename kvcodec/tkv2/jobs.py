"""The job tables of gpu/tkv2/jobs.h: one job for each piece that is to be read or written."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from kvcodec.coding.placement import DTYPE_CODES, PAIR, pairs_of
from kvcodec.coding.rate import SINKS
from kvcodec.layout import ArrayLayout
from kvcodec.rope import Rope
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.native import lib, struct_dtype

JOB, WORK = struct_dtype("Tkv2Job"), struct_dtype("Tkv2Work")
LAUNCH = struct_dtype("Tkv2Launch")
BLOCK: int = lib.TKV2_BLOCK
LANES = 32
TILE_VALUES = 4 * LANES * BLOCK
FACTS = ["t0", "t1", "span", "heads", "quads", "array_tokens", "dim", "first_channel", "start"]
FACTS += ["place", "row", "pairs", "dtype", "rotated", "interleaved"]


class Stretch(NamedTuple):
    """Tokens `[t0, t1)` of an array whose pieces have `span` tokens."""

    array: ArrayLayout
    t0: int
    t1: int
    span: int
    place: int
    row: int  # of its token 0


class Jobs(NamedTuple):
    table: Records  # with the offsets and sizes of pieces and tables still to be filled in
    pairs: Records
    first_tiles: Integers  # of each job, and lastly the number of tiles
    stretches: Integers  # which one each job comes from
    numbers: Integers  # of each job's piece within its array; 0 is the table piece


def padded(size: Any) -> Any:
    return (size + 7) // 8 * 8


def lanes_of(array: ArrayLayout) -> int:
    return array.heads * -(-array.dim // 4)


def row_parts(quads: Integers) -> Integers:
    """The most tiles that a row of so many lanes reaches into."""
    return -(-quads // LANES) + ((quads % LANES != 0) & (LANES % quads != 0))


def table_bytes(lanes: Any, mean_bytes: int) -> Any:
    return padded(8 + 4 * lanes * (mean_bytes + 1))


@lru_cache(maxsize=256)
def lane_pairs(rope: Rope | None, dim: int) -> Records:
    """Two pairs for each lane of a head, so that a lane's channels make two adjacent couples."""
    pairs = pairs_of(rope, dim)
    pairs = np.concatenate([pairs, np.array([(0, -1, -1)] * (len(pairs) % 2), PAIR)])
    return pairs.reshape(2, -1).T.flatten() if rope and rope.interleaved else pairs


def make_jobs(stretches: Sequence[Stretch], *, with_tables: bool, rotate: bool) -> Jobs:
    """Unless `rotate`, RoPE decides only which channels share a lane."""
    return jobs_of(*tabulate(stretches, with_tables, rotate), with_tables)


def tabulate(
    stretches: Sequence[Stretch], with_tables: bool, rotate: bool
) -> tuple[Integers, Records]:
    """A row of `FACTS` for each stretch, and the RoPE pairs that those point into."""
    pair_tables = [np.empty(0, PAIR)]
    offsets: dict[tuple[int, int], int] = {}  # by the Rope's identity: hashing a table is slow
    facts: list[int] = []  # flat, which NumPy converts several times as fast as rows
    channels = pair_count = 0
    for array, t0, t1, span, place, row in stretches:
        rope, heads, tokens, dim = array.rope, array.heads, array.tokens, array.dim
        quads = -(-dim // 4)
        key = id(rope), dim if tokens else 0  # an empty array, however wide, costs no work
        if key not in offsets:
            offsets[key] = pair_count
            pair_tables.append(lane_pairs(rope, dim) if tokens else pair_tables[0])
            pair_count += len(pair_tables[-1])
        facts += t0, t1, span, heads, quads, tokens, dim, channels, array.start, place, row
        facts += offsets[key], DTYPE_CODES[array.dtype]
        facts += (0, 0) if rope is None else (rotate, rope.interleaved)
        if with_tables:
            channels += 4 * heads * quads
    table = np.fromiter(facts, np.int64, len(facts)).reshape(-1, len(FACTS))
    return table, np.concatenate([pairs.view(np.uint8) for pairs in pair_tables]).view(PAIR)


def jobs_of(facts: Integers, pairs: Records, with_tables: bool) -> Jobs:
    columns = facts.T
    t0s, t1s, spans = columns[:3]
    counts = -(-t1s // spans) - t0s // spans + with_tables
    owners = np.repeat(np.arange(len(facts)), counts)
    numbers = (
        np.arange(len(owners)) + (t0s // spans + 1 - with_tables - counts.cumsum() + counts)[owners]
    )

    table = np.zeros(len(owners), JOB)
    t0s, t1s, spans, *rest = columns[:, owners]
    for name, column in zip(FACTS[3:], rest, strict=True):
        table[name] = column
    first = np.maximum(numbers - 1, 0) * spans
    tokens = np.minimum(table["array_tokens"] - first, spans) * (numbers > 0)
    t0s, t1s = np.maximum(t0s, first), np.minimum(t1s, first + tokens)
    table["first"], table["tokens"], table["t0"], table["t1"] = first, tokens, t0s, t1s
    table["sinks"] = np.maximum(SINKS - table["start"], 0)
    strips = -(-(rest[0] * rest[1]) // LANES)
    first_tiles = np.concatenate([[0], ((-(-t1s // BLOCK) - t0s // BLOCK) * strips).cumsum()])
    table["first_tile"] = first_tiles[:-1]
    return Jobs(table, pairs, first_tiles, owners, numbers)


def job_ranges(jobs: Jobs, tile_ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """Ranges of whole jobs that cover all of them, cut near the starts of the given tile ranges.

    A table has no tiles, so it stays with the piece after it.
    """
    cuts = np.searchsorted(jobs.first_tiles, [first for first, _ in tile_ranges[1:]]).tolist()
    cuts = sorted({0, *cuts, len(jobs.table)})
    return list(pairwise(cuts))
