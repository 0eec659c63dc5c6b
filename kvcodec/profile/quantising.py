"""A layer's coefficients as integers, and the TKV2 table that codes them in the fewest bits."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from kvcodec.coding.rate import TooFine
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.native import lib, new_struct
from kvcodec.tkv2 import family
from kvcodec.tkv2.jobs import BLOCK, lane_pairs, padded

AXES_AT_A_TIME = 8  # which suits tensor cores
ROUNDING = 0.42  # under a half, so that values near the middle of two integers take the cheaper one
_ERROR_PER_BIT = 0.13  # the squared error, in steps, that one bit is worth
# Attention cannot average away an error that all tokens share, so it counts this much more.
_SHARED_ERROR = 2
_MAX_COEFFICIENT = 30_000  # coefficients are decoded into fp16
_REACH = 127  # residuals beyond this are all costed alike
_MAX_HISTOGRAMS = 1 << 14  # at a time; each takes 3 kB, however few tokens it counts
# The rest follows from TKV2's format (docs/formats/tkv2.md).
_RHO = (0, 3, 6, 9, 11, 13, 14, 15)  # the AR(1) coefficients that a channel can have, in 16ths
_CLASSES = 32  # that a model byte can name; the code of rho is in the bits above
_MAX_MEAN, _MAX_MEAN_FRACTION = 127, 4  # a mean is a signed byte, with so many bits after the point
_TABLE_ENTRY_BITS, _STATE_BITS = 16, 7  # an axis's mean and model, and its share of an rANS state


class Quantised(NamedTuple):
    values: torch.Tensor  # f32 [sequences, tokens, axes]: integers, plus each axis's mean
    table: bytes


def rounded(x: torch.Tensor) -> torch.Tensor:
    return x.sign() * (x.abs() + ROUNDING).floor()


def is_within(x: torch.Tensor, limit: float) -> bool:
    """Tells, without a copy of `x`, whether every magnitude is under `limit`. A NaN is not."""
    return not x.numel() or all(-limit < end.item() < limit for end in x.aminmax())


@cache
def _costs() -> torch.Tensor:
    """Returns the bits that TKV2 spends on a residual, as `[residual + _REACH, class]`."""
    residuals, columns = np.arange(-_REACH, _REACH + 1), []
    for cls in range(_CLASSES):
        # Beyond the tables, each three classes reuse the last three with one more raw bit.
        shift = 0 if cls < family.TABLES else (cls - family.TABLES + 3) // 3
        counts = family.frequencies(False)[cls - 3 * shift]
        symbols = ((residuals + (1 << shift >> 1)) >> shift).tolist()
        columns.append([shift + _symbol_bits(symbol, counts) for symbol in symbols])
    return torch.tensor(columns, dtype=torch.float64, device="cpu").T


def _symbol_bits(symbol: int, frequencies: dict[int, int]) -> float:
    """A symbol without a frequency takes the escape, its length in 5 bits, and its own bits."""
    if symbol in frequencies:
        return math.log2(family.CELLS) - np.log2(frequencies[symbol])
    return math.log2(family.CELLS) + 5 + (2 * abs(symbol)).bit_length()


def _best_classes(residuals: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the fewest bits for the residuals of each sequence and axis, and their classes."""
    sequences, _, axes = residuals.shape
    if sequences > (at_a_time := max(_MAX_HISTOGRAMS // axes, 1)):
        parts = [_best_classes(part) for part in residuals.split(at_a_time)]
        return torch.cat([bits for bits, _ in parts]), torch.cat([each for _, each in parts])
    counts = residuals.new_zeros(sequences, 2 * _REACH + 1, axes)
    bins = residuals.clamp(-_REACH, _REACH).add_(_REACH).long()
    counts.scatter_add_(1, bins, residuals.new_ones(()).expand_as(bins))
    bits, classes = (counts.mT.double() @ _costs().to(counts.device)).min(-1)
    return bits.float(), classes


def _predicted(q: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Predicts each integer from the last token's. Returns the residuals, and the codes of rho."""
    previous = q.roll(1, 1)
    previous[:, ::BLOCK] = 0
    fitted = 16 * (q * previous).sum(1) / previous.square().sum(1).clamp_min(1)
    choices = torch.tensor(_RHO, device=q.device)
    codes = (fitted[..., None] - choices).abs().argmin(-1)
    return q - ((choices[codes][:, None] * previous + 8) / 16).floor(), codes


def quantise(coefficients: torch.Tensor) -> Quantised:
    """Keeps the leading axes, as far as they are worth their bits for these very tokens."""
    _, tokens, width = coefficients.shape
    if not is_within(coefficients, _MAX_COEFFICIENT):
        raise TooFine
    coefficients = torch.nn.functional.pad(coefficients, (0, -width % AXES_AT_A_TIME))
    true_means = coefficients.sum(1, keepdim=True) / tokens
    spare_bits = int(math.log2(_MAX_MEAN / (true_means.abs().max().item() + 1e-9)))
    fraction = min(max(spare_bits, 0), _MAX_MEAN_FRACTION)
    mean_codes = (true_means * 2**fraction).round().clamp(-_MAX_MEAN, _MAX_MEAN)
    means = mean_codes / 2**fraction
    q = rounded(coefficients - means)
    residuals, rho = _predicted(q)
    (plain_bits, plain_classes), (bits, classes) = _best_classes(q), _best_classes(residuals)
    better = bits < plain_bits
    bits, classes = bits.minimum(plain_bits), classes.where(better, plain_classes)
    models = classes + _CLASSES * rho * better  # rho has code 0 where predicting does not pay

    values = q + means
    fixed_bits = _TABLE_ENTRY_BITS + _STATE_BITS * ceil_div(tokens, BLOCK)
    saved = (coefficients.square() - (coefficients - values).square()).sum(1)
    saved += _SHARED_ERROR * tokens * means[:, 0].square()
    worth = (saved - _ERROR_PER_BIT * (bits + fixed_bits)).sum(0).cumsum(0)
    axes = AXES_AT_A_TIME * (int(worth[AXES_AT_A_TIME - 1 :: AXES_AT_A_TIME].argmax()) + 1)

    pairs = lane_pairs(None, axes).reshape(-1, 2)
    order = np.concatenate([pairs["first"], pairs["second"]], 1).reshape(-1)
    fields = torch.stack([mean_codes[:, 0].long(), models]).cpu().numpy()[..., order]
    head = new_struct("Tkv2Table", step=1, mode=lib.TKV2_PLAIN, means=1 | fraction << 4)
    table = head.tobytes() + fields.astype(np.uint8).tobytes()
    return Quantised(values[..., :axes], table.ljust(padded(len(table)), b"\0"))
