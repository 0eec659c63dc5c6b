"""The static rANS frequency tables. They are part of the format, so only integers go into them."""

import numpy as np

from kvcodec.runtime.arrays import Floats, Words
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import made_once

CELLS: int = lib.TKV2_CELLS  # what a table's frequencies add up to
TABLES: int = lib.TKV2_TABLES
MAX_SYMBOL: int = lib.TKV2_MAX_SYMBOL
ESCAPE = -128
SYMBOLS = range(-127, 128)

# Lossy table t, from 1 on, weighs symbol s by (width / (width + 64 s²))^power. That is Student's t,
# with heavier tails in the narrow tables. The first number is its deviation, for encoders.
LOSSY = (
    *((0.09, 21, 4), (0.16, 32, 4), (0.25, 46, 4), (0.36, 65, 4)),
    *((0.5, 169, 6), (0.7, 289, 6), (0.95, 520, 6)),
    *((1.25, 1700, 10), (1.6, 2785, 10), (2.0, 4352, 10), (2.52, 6909, 10)),
    *((3.17, 10933, 10), (4.0, 17408, 10), (5.04, 27637, 10), (6.35, 43871, 10)),
    *((8.0, 69632, 10), (10.08, 110548, 10), (12.7, 175484, 10), (16.0, 278530, 10)),
)
# A lossless table is for numbers with a mean and a deviation, in 256ths of their RMS, and for that
# RMS, in 64ths of the power of two below it.
_MEANS_AND_DEVIATIONS = ((26, 255), (123, 224), (189, 172), (224, 121), (245, 76), (253, 40))
_RMS = (72, 91, 114)
_ONE = 1 << 64  # of the fixed-point weights
_ZERO_TABLE_DEVIATION = 0.03  # that of table 0, where all but one symbol in 1,024 are 0


def _bell(width: int, square: int, power: int) -> int:
    return _ONE * width**power // (width + square) ** power


def _float_weights(mean: int, deviation: int) -> dict[int, int]:
    """Symbol 2d + sign stands for the octave from 2^-d on. It is sampled at 16 points."""
    weights = {}
    for down in range(-8, 24):
        spacing = 1 << (39 - down)  # 2^-d / 32, in units of 2^-44
        for sign in (0, 1):
            points = ((1 - 2 * sign) * (33 + 2 * i) * spacing - (mean << 30) for i in range(16))
            width = 9 * (deviation << 30) ** 2
            weights[2 * down + sign] = spacing * sum(_bell(width, x * x, 6) for x in points)
    return weights


def _frequencies(weights: dict[int, int]) -> dict[int, int]:
    """Shares out all cells but the escape's. Symbols due under an eighth of one get none."""
    total = sum(weights.values())
    due = {s: w for s, w in sorted(weights.items()) if 8 * CELLS * w >= total}
    counts = {s: max(CELLS * w // total - 2, 1) for s, w in due.items()}
    for _ in range(CELLS - 1 - sum(counts.values())):  # the lowest symbol wins a tie
        counts[max(due, key=lambda s: due[s] // (2 * counts[s] + 1))] += 1
    return counts


@made_once
def frequencies(lossless: bool) -> list[dict[int, int]]:
    """Returns each table's frequencies, by symbol. The escape has cell 0, and symbols follow."""
    if lossless:
        shapes = [(m * rms, d * rms) for m, d in _MEANS_AND_DEVIATIONS for rms in _RMS]
        weights = [_float_weights(*shape) for shape in shapes] + [dict.fromkeys(range(-32, 32), 1)]
    else:
        weights = [{s: _bell(w, 64 * s * s, power) for s in SYMBOLS} for _, w, power in LOSSY]
    return [{0: CELLS - 1}, *map(_frequencies, weights)]


@made_once
def decoding_table(lossless: bool) -> Words:
    """Returns `[table][cell]`: a symbol, the cell's offset among its cells, and its frequency.

    native/words.h reads it. A last table codes symbol 0 in no bits at all.
    """
    rows = []
    for counts in [{ESCAPE: 1} | table for table in frequencies(lossless)] + [{0: CELLS}]:
        symbols, sizes = np.array(list(counts)), np.array(list(counts.values()))
        offsets = np.arange(CELLS) - np.repeat(sizes.cumsum() - sizes, sizes)
        rows.append(np.repeat(symbols << 24 | sizes, sizes) | offsets << 12)
    return np.concatenate(rows).astype(np.uint32)


@made_once
def cuda_decoding_table(lossless: bool) -> Words:
    """Returns the same cells as a GPU takes them, which gpu/common/family.cuh describes."""
    cells = decoding_table(lossless).astype(np.int64)
    frequency, offset = cells & 0xFFF, cells >> 12 & 0xFFF
    # Byte 1 ends in the frequency's top bits. Each 8 added to it takes 1 off its value modulo 9.
    byte_1 = (frequency >> 8) + 8 * (((frequency >> 8) - offset) % 9)
    byte_2 = (offset - byte_1) // 9 % 256
    return (cells & 0xFF0000FF | byte_2 << 16 | byte_1 << 8).astype(np.uint32)


@made_once
def encoding_table(lossless: bool) -> Words:
    """Returns `[table][symbol + MAX_SYMBOL]`: a frequency, and the cumulative frequency before it.

    Symbols without cells, and the last place, have the escape's entry.
    """
    entries = np.full((TABLES + 1, lib.TKV2_ENTRIES), 1 << 16)
    for row, counts in zip(entries, frequencies(lossless), strict=False):
        sizes = np.array(list(counts.values()))
        row[np.array(list(counts)) + MAX_SYMBOL] = sizes << 16 | 1 + sizes.cumsum() - sizes
    entries[TABLES, MAX_SYMBOL] = CELLS << 16
    return entries.reshape(-1).astype(np.uint32)


@made_once
def cuda_encoding_table(lossless: bool) -> Words:
    """Returns the same entries as a GPU takes them, each an `Entry` of gpu/common/family.cuh."""
    entries = encoding_table(lossless).astype(np.int64)
    frequency, cumulative = entries >> 16, entries & 0xFFFF
    addend = lib.TKV2_LOSSLESS_ADDEND if lossless else lib.TKV2_LOSSY_ADDEND
    shift = np.maximum(np.ceil(np.log2(frequency)).astype(np.int64) - 1, 0)
    # Rounded down, a reciprocal is exact if the addend covers what the largest quotient loses.
    rounded_down = (2 ** (32 + shift) - 1) // frequency
    loss = (2 ** (32 + shift) - rounded_down * frequency) * (2**32 // CELLS - 1)
    reciprocal = rounded_down + (loss > addend)
    is_escape = (frequency == 1) & (cumulative == 0)
    fields = (CELLS - frequency) << 22 | (cumulative % 16) << 16 | is_escape << 7 | shift
    signed_byte_2 = (fields >> 16).astype(np.int8)
    fields |= (cumulative - signed_byte_2) // 16 % 256 << 8
    return np.stack([reciprocal, fields], 1).astype(np.uint32)


@made_once
def class_bounds() -> Floats:
    """Returns, for each class, the variance of residuals above which the next suits them better."""
    deviations = [_ZERO_TABLE_DEVIATION, *(deviation for deviation, _, _ in LOSSY)]
    while len(deviations) <= lib.TKV2_CLASSES:
        deviations.append(2 * deviations[-3])
    return (np.array(deviations[:-1]) * deviations[1:]).astype(np.float32)
