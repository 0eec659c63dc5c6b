"""Decodes TKV2 and small rows in plain NumPy, as docs/formats/tkv2.md specifies them.

It is the reference for gpu/tkv2/, and shares only the frequency tables and the pairs with kvcodec.
"""

import struct
from functools import cache

import numpy as np
import torch

from kvcodec.coding.placement import pairs_of
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.tkv2.family import frequencies

FORMATS = {  # bits in all, and in the mantissa
    "float32": (32, 23),
    "float16": (16, 10),
    "bfloat16": (16, 7),
    "float8_e4m3fn": (8, 3),
    "float8_e5m2": (8, 2),
}
RHO = np.array([0, 3, 6, 9, 11, 13, 14, 15])  # the AR(1) coefficients, in sixteenths
ESCAPE = -128


class States:
    """A tile's interleaved rANS states, one to a lane, and the words that they share."""

    def __init__(self, tile, lanes):
        self.x = np.frombuffer(tile[: 4 * lanes], "<u4").astype(np.int64)
        self.words = list(np.frombuffer(tile[4 * lanes :], "<u2"))[::-1]

    def renormalise(self):
        for lane in np.flatnonzero(self.x < 2**16):
            self.x[lane] = self.x[lane] << 16 | int(self.words.pop())

    def bits(self, count):
        """Reads `count` raw bits in each lane, in two steps: the low 16, then the rest."""
        value = np.zeros_like(self.x)
        if not np.any(count):
            return value
        for at, part in ((0, np.minimum(count, 16)), (16, np.maximum(count - 16, 0))):
            value |= (self.x & (1 << part) - 1) << at
            self.x >>= part
            self.renormalise()
        return value

    def symbols(self, cells, tables, present):
        """Takes one rANS step, in which each lane uses its one of the `tables`.

        `cells` is `[table][cell]` of (symbol, frequency, offset). The offset is the cell's number
        less its symbol's cumulative frequency.
        """
        symbol, frequency, offset = cells[tables, self.x & 1023].T
        self.x = np.where(present, frequency * (self.x >> 10) + offset, self.x)
        self.renormalise()
        return symbol * present

    def row(self, cells, tables, present):
        """Reads one token's symbols, as `[4][lane]`, and resolves their escapes."""
        found = np.array([self.symbols(cells, *each) for each in zip(tables, present, strict=True)])
        for symbols in found:
            if (escaped := symbols == ESCAPE).any():
                zigzag = self.bits((self.bits(5 * escaped) + 1) * escaped)
                symbols[escaped] = (zigzag >> 1 ^ -(zigzag & 1))[escaped]
        return found


@cache
def cells_of(lossless):
    tables = [{ESCAPE: 1} | table for table in frequencies(lossless)]
    return np.array([[(s, f, i) for s, f in table.items() for i in range(f)] for table in tables])


def channels_of(array):
    """Gives each channel's number within its head, or -1 if it is absent, as `[4][lane]`."""
    pairs = pairs_of(array.rope, array.dim)[["first", "second"]].tolist()
    pairs = np.array(pairs + [(-1, -1)] * (len(pairs) % 2))
    interleaved = array.rope and array.rope.interleaved
    p, q = np.split(pairs, 2) if interleaved else (pairs[::2], pairs[1::2])
    return np.tile([p[:, 0], q[:, 0], p[:, 1], q[:, 1]], array.heads)


class Trailer:
    """A tile's trailer. `heads` has the head of each of the tile's lanes.

    Attributes:
        zeros: `[lane][token]`, whether the lane's row is zero.
        small: (token, lanes, their values as `[4][lane]`) for each small row.
    """

    def __init__(self, tile, present, heads, tokens):
        footer = struct.unpack("<I4B", tile[-8:] if present else bytes(8))
        self.size, has_zeros, has_small, self.shrink, self.signs = footer
        heads, self.small = heads - heads[0], []
        mask_bytes, end = 4 * ceil_div(tokens, 32) * (heads[-1] + 1), len(tile) - 8

        def mask_before(end):
            bits = np.frombuffer(tile[end - mask_bytes : end], np.uint8)
            return np.unpackbits(bits, bitorder="little").reshape(heads[-1] + 1, -1).astype(bool)

        self.zeros = np.zeros((len(heads), 256), bool)
        if has_zeros:
            self.zeros = mask_before(end - mask_bytes * has_small)[heads]
        at = len(tile) - self.size
        if not has_small:
            return
        for head, token in np.argwhere(mask_before(end)):
            lanes = np.flatnonzero(heads == head)
            multiples = np.frombuffer(tile, np.int8, 4 * len(lanes), at + 4).reshape(-1, 4).T
            self.small.append((token, lanes, multiples * np.frombuffer(tile, "<f4", 1, at)))
            at += 4 + multiples.size


def tiles_of(array, piece_tokens, pieces):
    """Yields each coded tile's first token, lanes, stream and trailer."""
    lanes = channels_of(array).shape[1]
    heads, strips = np.arange(lanes) // (lanes // array.heads), ceil_div(lanes, 32)
    for number, piece in enumerate(pieces):
        if is_stored(piece):
            continue
        tokens = min(array.tokens - number * piece_tokens, piece_tokens)
        starts = np.frombuffer(piece, "<u4", ceil_div(tokens, 256) * strips).tolist()
        ends = [start // 8 * 8 for start in starts[1:]] + [len(piece)]
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            own = np.arange(lanes)[index % strips * 32 :][:32]
            tile = bytes(piece[start // 2 * 2 : end])
            first = number * piece_tokens + index // strips * 256
            trailer = Trailer(tile, start % 2, heads[own], min(array.tokens - first, 256))
            yield first, own, tile[: len(tile) - trailer.size], trailer


def is_stored(piece):
    return not any(piece[:8])


def tile_rows(array, table, own, states, trailer, first):
    """Yields the tile's tokens, each as `[4][lane]`: un-rotated values, or elements' bits."""
    step, mode, class_offset, means_form, extra = struct.unpack_from("<f4B", table)
    channels = channels_of(array)
    lanes, width, present = channels.shape[1], means_form & 15, channels[:, own] >= 0
    means = np.frombuffer(table, f"<i{width}", 4 * lanes, 8).reshape(-1, 4).T[:, own]
    models = np.frombuffer(table, np.uint8, 4 * lanes, 8 + 4 * lanes * width).reshape(-1, 4).T
    means, models = means.astype(np.int64), models[:, own].astype(np.int64)
    codes, upper = (models & 31) * present, models >> 5
    classes = np.where(codes, codes + class_offset, 0)
    lattice = (classes >= 9).all(0) * int(mode == 1)
    classes[3] -= 3 * lattice
    shifts = np.where(classes < 20, 0, (classes - 17) // 3)
    cells, tables = cells_of(mode == 3), classes - 3 * shifts
    size, mantissa = FORMATS[array.dtype]
    share = np.float32(1 - trailer.shrink / 16)
    lane_step = np.float32(step) * np.where(lattice, 0.875, 1).astype(np.float32) * share
    base = (means / 2 ** (means_form >> 4)).astype(np.float32) / share * lane_step

    previous = 0
    for token in range(first, min(array.tokens, first + 256)):
        zero = trailer.zeros[:, token - first]
        here, shift = present & ~zero, shifts * ~zero
        n = states.row(cells, tables, here)
        if mode >= 2:
            counts = np.where(zero, trailer.signs, mantissa - extra) * present
            low = np.array([states.bits(count) for count in counts])
            exponent = means + 2 ** (size - mantissa - 2) - 1 - (n >> 1)
            bits = ((n ^ upper) & 1) << size - 1 | exponent << mantissa | low << extra
            yield np.where(zero, low << size - 1, bits)
            continue
        n = (n << shift) + np.array([states.bits(count) for count in shift]) - (1 << shift >> 1)
        if token < extra:
            n = n + (np.array([states.bits(4 * exists) for exists in here]) - 8) / 16
        else:
            n[3] <<= lattice
            n = n + ((RHO[upper] * previous + 8) >> 4)
            n[3] += n.sum(0) & lattice
            previous = n * ~zero
        yield np.where(zero, 0, n * lane_step.astype(np.float64) + base).astype(np.float32)


def decode_array(array, piece_tokens, table, pieces):
    """Gives un-rotated f32 values `[heads, tokens, dim]`, or the elements' bits, as integers."""
    is_bits = all(map(is_stored, pieces)) or table[4] >= 2
    out = np.zeros((array.heads, array.tokens, array.dim + 1), np.int64 if is_bits else np.float32)
    for number, piece in enumerate(pieces):
        if is_stored(piece):
            first = number * piece_tokens
            rows = out[:, first : first + piece_tokens, :-1]
            item = FORMATS[array.dtype][0] // 8
            bits = np.frombuffer(piece, f"<u{item}", rows.size, 8).reshape(rows.shape)
            rows[:] = bits if is_bits else unrotated(array, values_of(bits, array.dtype), first)

    channels = channels_of(array)
    heads = np.arange(channels.shape[1]) // (channels.shape[1] // array.heads)
    small, is_small = np.zeros_like(out), np.zeros(out.shape, bool)
    for first, own, stream, trailer in tiles_of(array, piece_tokens, pieces):
        states = States(stream, len(own))
        for token, row in enumerate(tile_rows(array, table, own, states, trailer, first), first):
            out[heads[own], token, channels[:, own]] = row
        assert not states.words
        assert (states.x == 2**16).all()
        for token, lanes, values in trailer.small:
            where = heads[own[lanes]], first + token, channels[:, own[lanes]]
            small[where], is_small[where] = values, True
    if is_small.any():
        return np.where(is_small[..., :-1], unrotated(array, small[..., :-1], 0), out[..., :-1])
    return out[..., :-1]


def values_of(bits, dtype):
    return torch.from_numpy(bits.copy()).view(getattr(torch, dtype)).float().numpy()


def unrotated(array, rows, first):
    """Undoes RoPE in stored pieces and small rows, which are as the cache has them."""
    return array.rope.rotate(rows, start=array.start + first, inverse=True) if array.rope else rows


def small_rows_in(header, pieces):
    """Yields (array, head, token, f32 values) for each small row that the container carries."""
    for number, piece in enumerate(pieces[i] for i in header.side_pieces["small_rows"]):
        count = int.from_bytes(piece[:4], "little")
        at = 4 + 10 * count
        for index, token, head, peak in struct.iter_unpack("<HHIH", piece[4:at]):
            dim = header.layout.arrays[index].dim
            unit = np.uint32(peak << 16).view(np.float32) / np.float32(127)
            values = np.frombuffer(piece, np.int8, dim, at) * unit
            yield index, head, number * header.piece_tokens + token, values
            at += dim
