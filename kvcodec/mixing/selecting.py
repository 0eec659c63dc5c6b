"""Which blocks, layers and pieces of mixed chunks a selection needs."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvcodec.container.pieces import NeededPieces
from kvcodec.container.selection import Selection, derived
from kvcodec.container.transforms import MixRecord
from kvcodec.errors import damaged
from kvcodec.layout import Layout
from kvcodec.mixing.stages import height_for
from kvcodec.mixing.tables import Layers, blocks_of, layers_of
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.native import fill, lib
from kvcodec.tkv2.encoding import MAX_PIECE_BYTES

_NOTE_HEADER_BYTES = 8


class Selected(NamedTuple):
    """The needed pieces are the basis and the `layers` of each of the `blocks`, in that order."""

    blocks: Records
    layers: Layers
    needed: NeededPieces
    min_sizes: Integers  # of a block's pieces
    height: int

    def offsets_for(self, sizes: Integers) -> Integers:
        """Returns where each piece starts if they lie back to back, and lastly where they end."""
        too_small = sizes.reshape(-1, len(self.min_sizes)) < self.min_sizes
        # The mask refuses a size that is too large, or not aligned.
        if np.count_nonzero(too_small) or np.count_nonzero(sizes & ~MAX_PIECE_BYTES):
            raise damaged("a piece's size cannot be that of the values it claims")
        offsets = np.zeros(len(sizes) + 1, np.int64)
        np.add.accumulate(sizes, out=offsets[1:])
        return offsets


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
    notes[0] = 2 * len(whole.keys)
    height = height_for(int(blocks["tokens"].max(initial=1)))
    needed = NeededPieces.of(pieces.ravel(), chunk_starts)
    return Selected(blocks, layers, needed, layers.directory_bytes + notes, height)


def strips_in_use(selection: Selection, chosen: Selected) -> Integers:
    """Reads how many strips each layer needs, at most, in any of the blocks.

    The counts are not trusted: a tile that has a strip beyond them is refused when it is decoded.
    """
    layers, starts = chosen.layers, chosen.needed.chunk_starts
    skipped = int(layers.directory_bytes[0])
    firsts = chosen.needed.numbers[:: len(layers.table)].tolist()
    notes = [
        selection.containers[chunk].part_of(first - starts[chunk], skipped, 2 * layers.count)
        for chunk, first in zip(chosen.blocks["chunk"].tolist(), firsts, strict=True)
    ]
    counts = np.concatenate(notes).view("<u2").reshape(len(notes), -1).max(0)
    return np.clip(counts, 1, layers.table["strips"][1:]).astype(np.int64)
