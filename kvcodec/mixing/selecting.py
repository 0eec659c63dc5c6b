"""Which blocks, layers and pieces of mixed chunks a selection needs."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvcodec.container.pieces import NeededPieces
from kvcodec.container.selection import Selection, derived
from kvcodec.container.transforms import MixRecord
from kvcodec.layout import Layout
from kvcodec.mixing.stages import height_for
from kvcodec.mixing.tables import Layers, blocks_of, layers_of
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.native import fill, lib

_NOTE_HEADER_BYTES, _STRIP_COUNT_BYTES = 8, 4
_EARLY_SHARE = (
    4  # A profile's first layers, which keep a GPU busy while the rest arrive, are a quarter.
)


class Selected(NamedTuple):
    """The needed pieces are the basis and the `layers` of each of the `blocks`.

    They are brought block by block. A profile's products need many blocks at once, so there the
    first few pieces of every block come first.
    """

    blocks: Records
    layers: Layers
    needed: NeededPieces
    order: Integers  # [blocks, entries of `layers`]: where each piece comes among the needed
    early: int  # how many of each block's pieces come first
    min_sizes: Integers  # of each needed piece
    height: int


@derived
def selected(selection: Selection, profile: Layout | None) -> Selected:
    """`profile` is a profile's layout. Its RoPE is used, and a layer needs all those before it."""
    whole, headers = selection.whole, selection.headers
    numbers = range(max(selection.layers) + 1) if profile else sorted(selection.layers)
    wanted, places = set(numbers), {index: place for place, index in enumerate(selection.indices)}
    indices = [index for index, array in enumerate(whole.arrays) if array.layer in wanted]
    arrays = [whole.arrays[index] for index in indices]
    if profile:
        arrays = [
            a._replace(rope=profile.arrays[i].rope) for a, i in zip(arrays, indices, strict=True)
        ]
    layers = layers_of(
        arrays,
        [places.get(index, lib.MIX_NO_PLACE) for index in indices],
        MixRecord.of(headers[0].transform).tile_strips,
        scaled=bool(profile),
    )

    starts, tokens = np.array([(each.layout.start, each.layout.tokens) for each in headers]).T
    blocks = blocks_of(starts, tokens, whole.start, arrays[0].sequences)
    rows = blocks["row"].astype(np.int64)
    t0, t1 = (np.clip(t - rows, 0, blocks["tokens"]) for t in (selection.t0, selection.t1))
    chosen = np.flatnonzero(t0 < t1)
    blocks = fill(blocks, t0=t0, t1=t1)[chosen]
    pieces = (1 + len(whole.keys)) * chosen[:, None] + np.array([-1, *numbers]) + 1
    chunk_starts = [0, *accumulate(header.piece_count for header in headers)]

    notes = _NOTE_HEADER_BYTES * (layers.table["arrays"]["heads"] > 0).sum(1)
    notes[0] = _STRIP_COUNT_BYTES * len(whole.keys)
    height = height_for(int(blocks["tokens"].max(initial=1)))
    early = 1 + (ceil_div(layers.count, _EARLY_SHARE) if profile else layers.count)

    def in_order(of_pieces: Integers) -> Integers:
        return np.concatenate([of_pieces[:, :early].ravel(), of_pieces[:, early:].ravel()])

    order = in_order(np.arange(pieces.size).reshape(pieces.shape)).argsort().reshape(pieces.shape)
    min_sizes = in_order(np.broadcast_to(layers.directory_bytes + notes, pieces.shape))
    needed = NeededPieces.of(in_order(pieces), chunk_starts)
    return Selected(blocks, layers, needed, order, early, min_sizes, height)


def with_strips_in_use(selection: Selection, chosen: Selected) -> Layers:
    """Returns the layers with room for just the strips that the blocks' notes say they need.

    The counts are not trusted: a tile that goes beyond them is refused when it is decoded.
    """
    layers, starts = chosen.layers.copy(), chosen.needed.chunk_starts
    extent = (int(layers.directory_bytes[0]), _STRIP_COUNT_BYTES * layers.count)
    bases = chosen.needed.numbers[chosen.order[:, 0]].tolist()
    notes = [
        selection.containers[chunk].part_of(basis - starts[chunk], *extent)
        for chunk, basis in zip(chosen.blocks["chunk"].tolist(), bases, strict=True)
    ]
    strips, deep_strips = np.concatenate(notes).view("<u2").reshape(len(notes), -1, 2).max(0).T
    strips = np.minimum(np.maximum(strips, 1), layers.table["strips"][1:])
    fill(
        layers.table[1:], strips=strips, deep_strips=np.minimum(np.maximum(deep_strips, 1), strips)
    )
    return layers
