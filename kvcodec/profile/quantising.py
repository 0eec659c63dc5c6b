"""A layer's coefficients as integers, and the TKV2 table that codes them in the fewest bits."""

import math
import struct
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcodec.coding.rate import TooFine
from kvcodec.runtime.native import lib
from kvcodec.tkv2 import family
from kvcodec.tkv2.jobs import BLOCK, lane_pairs, padded

AXES_AT_A_TIME = 8  # which suits matrix units
ROUNDING = 0.42  # under a half, so that values near the middle of two integers take the cheaper one
_ERROR_PER_BIT = 0.13  # the squared error, in steps, that one bit is worth
_SHARED_ERROR = (
    2  # how much more an error counts if all tokens have it: attention cannot average it away
)
_LARGEST = 30_000  # coefficients are decoded into fp16
_REACH = 127  # residuals beyond this are all costed alike
_RHO = (0, 3, 6, 9, 11, 13, 14, 15)
_CLASSES = 32
_MOST_HISTOGRAMS = 1 << 14  # at a time; each takes 3 kB, however few tokens it counts


class Quantised(NamedTuple):
    values: Any  # f32 [sequences, tokens, axes]: integers, plus each axis's mean
    table: bytes


def rounded(x: Any) -> Any:
    return x.sign() * (x.abs() + ROUNDING).floor()


def is_within(x: Any, limit: float) -> bool:
    """Whether every magnitude is under `limit`, which a NaN is not. Makes no copy of `x`."""
    return not x.numel() or all(-limit < end.item() < limit for end in x.aminmax())


@cache
def _costs() -> Any:
    """Bits for `[residual + _REACH, class]`."""
    residuals, columns = np.arange(-_REACH, _REACH + 1), []
    for cls in range(_CLASSES):
        shift = 0 if cls < family.TABLES else (cls - family.TABLES + 3) // 3
        counts = family.frequencies(False)[cls - 3 * shift]
        symbols = ((residuals + (1 << shift >> 1)) >> shift).tolist()
        escaped = lambda symbol: 15 + (2 * abs(symbol)).bit_length()  # noqa: E731
        columns.append(
            [shift + (10 - np.log2(counts[s]) if s in counts else escaped(s)) for s in symbols]
        )
    return torch.tensor(columns, dtype=torch.float64, device="cpu").T


def _best_classes(residuals: Any) -> tuple[Any, Any]:
    """For each sequence and axis: the bits that its residuals take, and the class for that."""
    sequences, _, axes = residuals.shape
    if sequences > (most := max(_MOST_HISTOGRAMS // axes, 1)):
        parts = [_best_classes(part) for part in residuals.split(most)]
        return torch.cat([bits for bits, _ in parts]), torch.cat([each for _, each in parts])
    counts = residuals.new_zeros(sequences, 2 * _REACH + 1, axes)
    bins = residuals.clamp(-_REACH, _REACH).add_(_REACH).long()
    counts.scatter_add_(1, bins, residuals.new_ones(()).expand_as(bins))
    bits, classes = (counts.mT.double() @ _costs().to(counts.device)).min(-1)
    return bits.float(), classes


def _predicted(q: Any) -> tuple[Any, Any]:
    """The residuals if each integer is predicted from the last token's, and the codes of `rho`."""
    above = q.roll(1, 1)
    above[:, ::BLOCK] = 0
    fitted = 16 * (q * above).sum(1) / above.square().sum(1).clamp_min(1)
    choices = torch.tensor(_RHO, device=q.device)
    codes = (fitted[..., None] - choices).abs().argmin(-1)
    return q - ((choices[codes][:, None] * above + 8) / 16).floor(), codes


def quantise(coefficients: Any) -> Quantised:
    """Keeps the leading axes, as far as they are worth their bits for these very tokens."""
    _, tokens, width = coefficients.shape
    if not is_within(coefficients, _LARGEST):
        raise TooFine
    coefficients = torch.nn.functional.pad(coefficients, (0, -width % AXES_AT_A_TIME))
    true_means = coefficients.sum(1, keepdim=True) / tokens
    fraction = min(max(int(math.log2(127 / (true_means.abs().max().item() + 1e-9))), 0), 4)
    mean_codes = (true_means * 2**fraction).round().clamp(-127, 127)
    means = mean_codes / 2**fraction
    q = rounded(coefficients - means)
    residuals, rho = _predicted(q)
    (plain_bits, plain_classes), (bits, classes) = _best_classes(q), _best_classes(residuals)
    better = bits < plain_bits
    bits, classes, rho = (
        bits.minimum(plain_bits),
        classes.where(better, plain_classes),
        rho * better,
    )

    values = q + means
    fixed_bits = 16 + 7 * -(-tokens // BLOCK)  # an axis's table entry, and its share of the states
    saved = (coefficients.square() - (coefficients - values).square()).sum(1)
    saved += _SHARED_ERROR * tokens * means[:, 0].square()
    worth = (
        (saved - _ERROR_PER_BIT * (bits + fixed_bits))
        .sum(0)
        .cumsum(0)[AXES_AT_A_TIME - 1 :: AXES_AT_A_TIME]
    )
    axes = AXES_AT_A_TIME * (int(worth.argmax()) + 1)

    pairs = lane_pairs(None, axes).reshape(-1, 2)
    order = np.concatenate([pairs["first"], pairs["second"]], 1).reshape(-1)
    fields = torch.stack([mean_codes[:, 0].long(), classes + 32 * rho]).cpu().numpy()[..., order]
    table = (
        struct.pack("<f4B", 1, lib.TKV2_PLAIN, 0, 1 + 16 * fraction, 0)
        + fields.astype(np.uint8).tobytes()
    )
    return Quantised(values[..., :axes], table.ljust(padded(len(table)), b"\0"))
