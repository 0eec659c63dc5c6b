"""Which blocks, layers and pieces of mixed chunks a selection needs."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from kvcodec.container.pieces import NeededPieces
from kvcodec.container.selection import Selection, derived
from kvcodec.container.transforms import BLOCKS, MixRecord
from kvcodec.layout import Layout
from kvcodec.mixing.stages import height_for
from kvcodec.mixing.tables import Layers, blocks_of, layers_of
from kvcodec.runtime.arrays import Integers, Records
from kvcodec.runtime.native import fill, lib

_NOTE_HEADER_BYTES, _STRIP_COUNT_BYTES = 8, 4


class Selected(NamedTuple):
    """The needed pieces are the basis and the `layers` of each of the `blocks` in turn."""

    blocks: Records
    layers: Layers
    needed: NeededPieces
    min_sizes: Integers  # of each needed piece
    height: int
    bases: dict[int, list[int]]  # for each chunk, which of its pieces are those blocks' bases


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
    chunk_starts = [0, *accumulate(header.side_pieces[BLOCKS].stop for header in headers)]

    notes = _NOTE_HEADER_BYTES * (layers.table["arrays"]["heads"] > 0).sum(1)
    notes[0] = _STRIP_COUNT_BYTES * len(whole.keys)
    height = height_for(int(blocks["tokens"].max(initial=1)))
    min_sizes = np.tile(layers.directory_bytes + notes, len(blocks))
    needed = NeededPieces.of(pieces.ravel(), chunk_starts)
    bases: dict[int, list[int]] = {}
    for chunk, piece in zip(blocks["chunk"].tolist(), pieces[:, 0].tolist(), strict=True):
        bases.setdefault(chunk, []).append(piece - chunk_starts[chunk])
    return Selected(blocks, layers, needed, min_sizes, height, bases)


def with_strips_in_use(selection: Selection, chosen: Selected) -> Layers:
    """Returns the layers with room for just the strips that the blocks' notes say they need.

    The counts are not trusted: a tile that goes beyond them is refused when it is decoded.
    """
    count, containers = chosen.layers.count, selection.containers
    offset, size = int(chosen.layers.directory_bytes[0]), _STRIP_COUNT_BYTES * count
    notes = [containers[chunk].parts_of(own, offset, size) for chunk, own in chosen.bases.items()]
    counts = np.frombuffer(b"".join(notes), "<u2").reshape(-1, count, 2).max(0, initial=1)
    layers = chosen.layers.copy()
    table = layers.table[1:]
    strips = np.minimum(counts[:, 0], table["strips"])
    fill(table, strips=strips, deep_strips=np.minimum(counts[:, 1], strips))
    return layers
