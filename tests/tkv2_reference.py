"""TKV2 as docs/tkv2.md specifies it, in plain NumPy. It shares only the frequency tables."""

import struct

import numpy as np

from kvcodec.placement import pairs_of
from kvcodec.tkv2.family import frequencies

FORMATS = {  # bits in all, and in the mantissa
    "float32": (32, 23),
    "float16": (16, 10),
    "bfloat16": (16, 7),
    "float8_e4m3fn": (8, 3),
    "float8_e5m2": (8, 2),
}
RHO = np.array([0, 3, 6, 9, 11, 13, 14, 15])
ESCAPE = -128


class States:
    """A tile's rANS states, and the words that they share."""

    def __init__(self, tile, lanes):
        self.x = np.frombuffer(tile[: 4 * lanes], "<u4").astype(np.int64)
        self.words = list(np.frombuffer(tile[4 * lanes :], "<u2"))[::-1]

    def refill(self):
        for lane in np.flatnonzero(self.x < 2**16):
            self.x[lane] = self.x[lane] << 16 | int(self.words.pop())

    def bits(self, count):
        value = 0
        for at, part in ((0, np.minimum(count, 16)), (16, np.maximum(count - 16, 0))):
            value |= (self.x & (1 << part) - 1) << at
            self.x >>= part
            self.refill()
        return value

    def symbols(self, slots, present):
        """`slots` is `[lane][slot]` of (symbol, frequency, offset)."""
        symbol, frequency, offset = slots[np.arange(len(self.x)), self.x & 1023].T
        self.x = np.where(present, frequency * (self.x >> 10) + offset, self.x)
        self.refill()
        return symbol * present

    def row(self, slots, present):
        found = np.array([self.symbols(*channel) for channel in zip(slots, present, strict=True)])
        for symbols in found:
            escaped = symbols == ESCAPE
            zigzag = self.bits((self.bits(5 * escaped) + 1) * escaped)
            symbols[escaped] = (zigzag >> 1 ^ -(zigzag & 1))[escaped]
        return found


def slots_of(lossless):
    tables = [{ESCAPE: 1} | table for table in frequencies(lossless)]
    return np.array([[(s, f, i) for s, f in table.items() for i in range(f)] for table in tables])


def channels_of(array):
    """`[4][lane]`: each channel's number within its head, or -1."""
    pairs = pairs_of(array.rope, array.dim)[["first", "second"]].tolist()
    pairs = np.array(pairs + [(-1, -1)] * (len(pairs) % 2))
    interleaved = array.rope and array.rope.interleaved
    p, q = np.split(pairs, 2) if interleaved else (pairs[::2], pairs[1::2])
    return np.tile([p[:, 0], q[:, 0], p[:, 1], q[:, 1]], array.heads)


def decode_array(array, piece_tokens, table, pieces):
    """Un-rotated f32 values `[heads, tokens, dim]`; or the elements' bits, as integers."""
    step, mode, class_offset, means_form, extra = struct.unpack_from("<f4B", table)
    channels = channels_of(array)
    lanes, width, present = channels.shape[1], means_form & 15, channels >= 0
    means = np.frombuffer(table, f"<i{width}", 4 * lanes, 8).reshape(-1, 4).T.astype(np.int64)
    models = np.frombuffer(table, np.uint8, 4 * lanes, 8 + 4 * lanes * width).reshape(-1, 4).T
    codes, upper = (models & 31).astype(np.int64) * present, (models >> 5).astype(np.int64)
    classes = np.where(codes, codes + class_offset, 0)
    lattice = (classes >= 9).all(0) * int(mode == 1)
    classes[3] -= 3 * lattice
    shifts = np.where(classes < 20, 0, (classes - 17) // 3)
    slots = slots_of(mode == 3)[classes - 3 * shifts]
    size, mantissa = FORMATS[array.dtype]

    def tile_rows(states, own, first, tokens):
        here, above, shift = present[:, own], 0, shifts[:, own]
        lane_step = np.float32(step) * np.where(lattice[own], 0.875, 1).astype(np.float32)
        base = (means[:, own] / 2 ** (means_form >> 4)).astype(np.float32) * lane_step
        for token in range(first, first + tokens):
            n = states.row(slots[:, own], here)
            if mode >= 2:
                low = np.array([states.bits((mantissa - extra) * exists) for exists in here])
                exponent = means[:, own] + 2 ** (size - mantissa - 2) - 1 - (n >> 1)
                yield ((n ^ upper[:, own]) & 1) << size - 1 | exponent << mantissa | low << extra
                continue
            n = (n << shift) + np.array([states.bits(count) for count in shift]) - (1 << shift >> 1)
            if token < extra:
                n = n + (np.array([states.bits(4 * exists) for exists in here]) - 8) / 16
            else:
                predicted = (RHO[upper[:, own]] * above + 8) >> 4
                n[3] <<= lattice[own]
                above = n = n + predicted
                n[3] += n.sum(0) & lattice[own]
            yield (n * lane_step.astype(np.float64) + base).astype(np.float32)

    out = np.zeros(
        (array.heads, array.tokens, array.dim + 1), np.int64 if mode >= 2 else np.float32
    )
    heads, strips = np.arange(lanes) // (lanes // array.heads), -(-lanes // 32)
    for number, piece in enumerate(pieces):
        tokens = min(array.tokens - number * piece_tokens, piece_tokens)
        starts = np.frombuffer(piece, "<u4", -(-tokens // 256) * strips).tolist()
        ends = [start // 8 * 8 for start in starts[1:]] + [len(piece)]
        for tile, (start, end) in enumerate(zip(starts, ends, strict=True)):
            own = np.arange(lanes)[tile % strips * 32 :][:32]
            first = number * piece_tokens + tile // strips * 256
            states = States(bytes(piece[start:end]), len(own))
            rows = tile_rows(states, own, first, min(array.tokens - first, 256))
            for token, row in enumerate(rows, first):
                out[heads[own], token, channels[:, own]] = row
            assert not states.words
            assert (states.x == 2**16).all()
    return out[..., :-1]
