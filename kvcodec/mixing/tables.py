"""The tables of gpu/mixing/work.h: one entry for each block, and one for each layer.

A *block* is up to 256 consecutive tokens of one sequence. It has a piece for its *basis*, which
mixes those tokens, and then a piece for each layer. A layer's columns are cut into *strips* of 128,
and a *tile* of up to three strips is what one warp codes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kvcodec.container.spans import Spans
from kvcodec.layout import ArrayLayout, Layout
from kvcodec.runtime.arithmetic import ceil_div, even_share
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.native import copied, fill, lib, struct_dtype
from kvcodec.tkv2.jobs import LANES, QUAD, padded, pair_table

BLOCK: int = lib.MIX_BLOCK
STRIP: int = lib.MIX_STRIP
REFLECTORS: int = lib.MIX_REFLECTORS
LEADING_ROWS: int = lib.MIX_LEADING_ROWS
UNIT: int = lib.MIX_UNIT
_WIDE_FEATURES = 1024
BASIS = range(1)  # the basis comes first among a table's layers


@dataclass(frozen=True)
class Layers:
    """Some layers of a cache. In `table` and `tiles`, they follow an entry for the basis."""

    table: Records  # of MixLayer
    pairs: Records
    tiles: Integers
    is_regular: bool  # whether every array's `dim` is a power of two from 8 to 128
    lane_strips: int  # the most of TKV2's strips of 32 lanes that a layer's arrays have

    @property
    def count(self) -> int:
        return len(self.table) - 1

    @cached_property
    def directory_bytes(self) -> Integers:
        return padded(4 * (1 + self.tiles))

    def columns(self, entries: range) -> int:
        """Counts the columns of these entries' strips."""
        return STRIP * int(self.table["strips"][entries.start : entries.stop].sum())

    def copy(self) -> "Layers":
        return replace(self, table=copied(self.table))


def layers_of(
    arrays: Sequence[ArrayLayout], places: Sequence[int], tile_strips: int, *, scaled: bool
) -> Layers:
    """Describes the layers that these arrays make, each with room for all its strips.

    Args:
        places: each array's place, or `MIX_NO_PLACE`.
        scaled: the features are a profile's. They have an fp8 array's scale in them, and lie side
            by side without gaps. Otherwise each layer's start on a strip.
    """
    spans = Spans.whole(arrays, BLOCK)
    pairs, first_pairs = pair_table(spans)
    is_values = np.array([array.kind == "values" for array in arrays], np.int64)
    entries = np.cumsum(1 - is_values)
    heads, dims = np.array([array.shape[-3] for array in arrays]), spans.table["dim"]
    features, quads = heads * dims, ceil_div(dims, QUAD)
    described = fill(
        np.zeros(len(arrays), struct_dtype("MixArray")),
        heads=heads,
        dim=dims,
        quads=quads,
        pairs=first_pairs,
        place=places,
        column=np.roll(features, 1) * is_values,
        feature=features.cumsum() - features,
        scale=[(scaled and array.scale) or 1 for array in arrays],
        rotated=[array.rope is not None for array in arrays],
        interleaved=[bool(array.rope and array.rope.interleaved) for array in arrays],
    )
    table = np.zeros(entries[-1] + 1, struct_dtype("MixLayer"))
    table["arrays"][entries, is_values] = described
    widths = np.bincount(entries, features).astype(np.int64)
    lane_strips = int(np.bincount(entries, ceil_div(heads * quads, LANES)).max())
    widths[0] = BLOCK
    strips = ceil_div(widths, STRIP)
    tiles = ceil_div(strips, tile_strips)
    tiles[0] = 1
    fill(table, width=widths, strips=strips, deep_strips=strips, piece=np.arange(len(table)))
    fill(table, first_part=(1 + tiles).cumsum() - (1 + tiles))
    table["number"][entries] = [array.layer for array in arrays]
    table["coefficient_column"][1:] = starts_of(STRIP * strips[1:])
    table["row_column"][1:] = starts_of(widths[1:] if scaled else STRIP * strips[1:])
    return Layers(table, pairs, tiles, set(dims.tolist()) <= {8, 16, 32, 64, 128}, lane_strips)


def tile_strips_for(layout: Layout) -> int:
    """A tile costs about 200 bytes. But a GPU is quick on a large model only with many tiles."""
    return 1 if max(layout.features) >= _WIDE_FEATURES else lib.MIX_TILE_STRIPS


def starts_of(sizes: Integers) -> Integers:
    """Returns where each of these starts if they lie back to back."""
    return sizes.cumsum() - sizes


def blocks_of(starts: Integers, tokens: Integers, origin: int, sequences: int) -> Records:
    """Returns the MixBlocks of some chunks, in the order of storage, with all tokens selected.

    Args:
        starts, tokens: each chunk's first position, and its length.
        origin: the position of row 0.
    """
    counts = ceil_div(tokens, BLOCK) * sequences
    chunk = np.repeat(np.arange(len(starts)), counts)
    number, sequence = np.divmod(np.arange(len(chunk)) - starts_of(counts)[chunk], sequences)
    first = BLOCK * number
    start, length = starts[chunk] + first, np.minimum(tokens[chunk] - first, BLOCK)
    blocks = np.zeros(len(chunk), struct_dtype("MixBlock"))
    fill(blocks, start=start, row=start - origin, tokens=length, t1=length)
    return fill(blocks, sequence=sequence, chunk=chunk, first=first)


def groups_of(layers: int, size: int) -> list[range]:
    """Cuts the entries of a table's layers into groups of at most `size`, as even as can be."""
    size = even_share(layers, size)
    return [range(1 + first, 1 + min(first + size, layers)) for first in range(0, layers, size)]
