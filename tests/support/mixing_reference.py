"""Decodes mixed blocks in plain NumPy and f64, as docs/formats/mixing.md specifies them.

It is the reference for gpu/mixing/, and takes only rANS from TKV2's reference.
"""

import struct
from itertools import product

import numpy as np
import torch

from kvcodec.runtime.arithmetic import ceil_div
from support.caches import pieces_of
from support.tkv2_reference import States, cells_of

PRESENT = np.ones((4, 32), bool)


def parts_of(piece, tiles):
    starts = np.frombuffer(piece, "<u4", 1 + tiles).tolist()
    ends = [start // 8 * 8 for start in starts[1:]] + [len(piece)]
    return [bytes(piece[start:end]) for start, end in zip(starts, ends, strict=True)]


def read_row(states, classes):
    """Reads 128 integers of these classes. Column `32 * i + l` is channel `i` of lane `l`."""
    classes = classes.reshape(4, 32)
    shifts = np.maximum(classes - 17, 0) // 3
    symbols = states.row(cells_of(lossless=False), classes - 3 * shifts, PRESENT)
    if shifts.any():
        symbols = (
            (symbols << shifts) + np.array(list(map(states.bits, shifts))) - (1 << shifts >> 1)
        )
    return symbols.ravel()


def decode_tile(tile, rows, strips):
    """Gives its coefficients, in steps."""
    out = np.zeros((rows, strips, 128))
    if not tile:
        return out.reshape(rows, -1)
    shrink, depths, codes = tile[0], tile[1:4], tile[4:14]
    states = States(tile[14:], 32)

    def classes(number):
        base, table = codes[2 * number : 2 * number + 2]
        return (base + read_row(states, np.full(128, table))) % 256

    groups = ceil_div(min(8 * max(depths), rows), 128)
    of_rows = np.concatenate([classes(group) for group in range(groups)])
    for strip in range(strips):
        if depths[strip]:
            of_columns = classes(2 + strip)
            for row in range(min(8 * depths[strip], rows)):
                out[row, strip] = read_row(states, np.clip(of_rows[row] + of_columns - 128, 0, 67))
    assert (states.x == 2**16).all() and not states.words
    return out.reshape(rows, -1) * (1 - shrink / 64)


def basis_of(piece, start, tokens):
    """Gives the orthogonal matrix whose columns the mixed rows stand for, and the weights."""
    sinks = min(max(4 - start, 0), tokens)
    count = ceil_div(tokens - sinks, 4)
    directions = decode_tile(parts_of(piece, 1)[1], max(count, 1), 2)[:, :tokens]
    directions[0] = weights = 2 ** (directions[0].clip(-8, 8) / 2)
    basis = np.eye(tokens)
    for pivot, direction in enumerate(directions[:count], sinks):
        v = np.where(np.arange(tokens) < pivot, 0, direction)
        if v.any():
            v[pivot] += np.linalg.norm(v) * (-1 if v[pivot] < 0 else 1)
            basis -= np.outer(basis @ v, v) * (2 / (v @ v))
    return basis, weights


def notes_of(notes, arrays):
    """Yields each array's step, its means, and (head, token, values) for each row kept apart."""
    at = 8 * len(arrays)
    for number, array in enumerate(arrays):
        step, contents = struct.unpack_from("<fI", notes, 8 * number)
        heads, means, rows = array.shape[-3], 0, []
        if contents % 2:
            means = 256 * step * np.frombuffer(notes, np.int8, heads * array.dim, at).astype(float)
            at += 4 * ceil_div(heads * array.dim, 4)
        for dtype in ["<i2"] * (heads if contents & 2 else 0) + ["i1"] * (contents // 4):
            where, unit = struct.unpack_from("<If", notes, at)
            integers = np.frombuffer(notes, dtype, array.dim, at + 8)
            rows.append((*divmod(where, 256), unit * integers))
            at += 8 + 4 * ceil_div(integers.nbytes, 4)
        yield step, means, rows


def blocks_in(data):
    """Yields each block's sequence, first token, basis piece, and each layer's arrays and parts."""
    header, pieces = pieces_of(data)
    layout, pieces = header.layout, iter(pieces)
    for first, sequence in product(range(0, layout.tokens, 256), range(layout.arrays[0].sequences)):
        basis, layers = next(pieces), []
        for layer, features in enumerate(layout.features):
            tiles = ceil_div(features, 128 * header.transform.tile_strips)
            own = [array for array in layout.arrays if array.layer == layer]
            layers.append((own, parts_of(next(pieces), tiles)))
        yield sequence, first, basis, layers


def rows_apart(data):
    """Gives (layer, kind, sequence, head, token) of each row that the notes hold."""
    return {
        (array.layer, array.kind, sequence, head, first + token)
        for sequence, first, _, layers in blocks_in(data)
        for arrays, (notes, *_) in layers
        for array, (_, _, rows) in zip(arrays, notes_of(notes, arrays), strict=True)
        for head, token, _ in rows
    }


def decode(data, profile=None):
    """Gives each array as `[sequences, heads, tokens, dim]`, with any fp8 scale applied."""
    header = pieces_of(data)[0]
    layout, strips = header.layout, header.transform.tile_strips
    out = {a: np.zeros((a.sequences, a.shape[-3], a.tokens, a.dim)) for a in layout.arrays}
    ropes = dict(
        zip(layout.arrays, (a.rope for a in (profile or header).layout.arrays), strict=True)
    )
    for sequence, first, piece, layers in blocks_in(data):
        start, tokens = layout.start + first, min(layout.tokens - first, 256)
        (basis, weights), earlier = basis_of(piece, start, tokens), []
        for layer, (arrays, (notes, *tiles)) in enumerate(layers):
            mixed = np.hstack([decode_tile(tile, tokens, strips) for tile in tiles])
            mixed = mixed[:, : layout.features[layer]]
            if profile:
                reduce, expand = (x.numpy() for x in profile.matrices("cpu", torch.float64)[layer])
                prediction = np.hstack([mixed[:, :0], *earlier[-profile.depth :]]) @ reduce
                earlier.append(mixed := np.hstack([prediction, mixed]) @ expand)
            x, column = basis @ mixed / weights[:, None], 0
            for array, (step, mean, rows) in zip(arrays, notes_of(notes, arrays), strict=True):
                own, scale = (
                    slice(column, column := column + array.shape[-3] * array.dim),
                    array.scale or 1,
                )
                if profile:
                    mean = profile.mean("cpu").numpy()[profile.columns[layer] :][own]
                values = (step * x[:, own] + mean) * (1 if profile else scale)
                values = values.reshape(tokens, -1, array.dim).swapaxes(0, 1)
                if rope := ropes[array]:
                    values = rope.rotate(values, start=start)
                for head, token, row in rows:
                    values[head, token] = row * scale
                out[array][sequence, :, first : first + tokens] = values
    return [torch.from_numpy(values) for values in out.values()]
