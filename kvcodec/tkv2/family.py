"""The static frequency tables. They are part of the format, so only integers go into them."""

import numpy as np

from kvcodec.runtime.arrays import Floats, Words
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import made_once

SLOTS: int = lib.TKV2_CELLS
TABLES: int = lib.TKV2_TABLES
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
_ONE = 1 << 64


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
    """Shares out all slots but the escape's. Symbols due under an eighth of one get none."""
    total = sum(weights.values())
    due = {s: w for s, w in sorted(weights.items()) if 8 * SLOTS * w >= total}
    counts = {s: max(SLOTS * w // total - 2, 1) for s, w in due.items()}
    for _ in range(SLOTS - 1 - sum(counts.values())):  # the lowest symbol wins a tie
        counts[max(due, key=lambda s: due[s] // (2 * counts[s] + 1))] += 1
    return counts


@made_once
def frequencies(lossless: bool) -> list[dict[int, int]]:
    """For each table, each symbol's slots. The escape has slot 0; symbols follow in order."""
    if lossless:
        shapes = [(m * rms, d * rms) for m, d in _MEANS_AND_DEVIATIONS for rms in _RMS]
        weights = [_float_weights(*shape) for shape in shapes] + [dict.fromkeys(range(-32, 32), 1)]
    else:
        weights = [{s: _bell(w, 64 * s * s, power) for s in SYMBOLS} for _, w, power in LOSSY]
    return [{0: SLOTS - 1}, *map(_frequencies, weights)]


@made_once
def decoding_table(lossless: bool) -> Words:
    """`[table][slot]`, as in gpu/tkv2/decode.h. A last table codes symbol 0 in no bits at all."""
    rows = []
    for counts in [{ESCAPE: 1} | table for table in frequencies(lossless)] + [{0: SLOTS}]:
        symbols, sizes = np.array(list(counts)), np.array(list(counts.values()))
        offsets = np.arange(SLOTS) - np.repeat(sizes.cumsum() - sizes, sizes)
        rows.append(np.repeat(symbols << 24 | sizes, sizes) | offsets << 12)
    return np.concatenate(rows).astype(np.uint32)


@made_once
def encoding_table(lossless: bool) -> Words:
    """`[table][symbol + 127]`, as in gpu/tkv2/encode.h; then ceil(2^42 / f) for each frequency."""
    entries = np.full((TABLES + 1, 256), 1 << 16)
    for row, counts in zip(entries, frequencies(lossless), strict=False):
        sizes = np.array(list(counts.values()))
        row[np.array(list(counts)) + 127] = sizes << 16 | 1 + sizes.cumsum() - sizes
    entries[TABLES, 127] = SLOTS << 16
    reciprocals = -(-(2**42) // np.maximum(np.arange(SLOTS + 2), 1))
    return np.concatenate([entries.reshape(-1).astype(np.uint32), reciprocals.view(np.uint32)])


@made_once
def class_bounds() -> Floats:
    """The variance of residuals above which the next class suits them better."""
    deviations = [0.03, *(deviation for deviation, _, _ in LOSSY)]
    while len(deviations) <= lib.TKV2_CLASSES:
        deviations.append(2 * deviations[-3])
    return (np.array(deviations[:-1]) * deviations[1:]).astype(np.float32)
