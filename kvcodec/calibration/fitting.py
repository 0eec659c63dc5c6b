"""Fits a profile's matrices to observations (docs/profiles.md).

Each layer takes three steps:

1. Predict its rows from the layers before it, by reduced-rank ridge regression.
2. Weigh the residual by the Fisher matrices, so that errors cost the same in every direction.
3. Decorrelate the weighted residual by its principal axes. The coefficients are what is stored.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.calibration.observations import Observations
from kvcodec.profile.quantising import rounded
from kvcodec.runtime.threads import Progress

# The length of a step of 1 is `_UNIT / sqrt(features)`, in units where errors `e` cost a KL of
# `|e|² / 2`. That is near fp8's divergence, and the predictors are fitted for that step.
_UNIT = 0.26
# A head's Fisher eigenvalues move this far towards their mean, and gain this share of the mean over
# all heads. So no direction and no head counts as free just because the text did not exercise it.
_SHRINKAGE, _FISHER_FLOOR = 0.1, 1e-4
# The ridge, as a share of each input's energy. It keeps the rounding differences between decoders
# from growing through the layers; a larger one predicts less well.
_RIDGE = 2e-3
_MIN_RISE = 1.01  # between points of the curve; a flat stretch could not be inverted to find a step
_RANK_MULTIPLE = 8  # Tensor cores want the sides of fp16 matrices to be multiples of this.

# A profile's curve gives the expected KL divergence at each of these steps.
_CURVE_STEPS = [2 ** (n / 2) for n in range(-6, 9)]
_CURVE_ROWS = 2048  # About this many rows are rounded at each step, to save time.
# The Fisher matrices predict too small a divergence `p`, the more so at coarse steps, where errors
# are shared between tokens and spoil the prediction. The curve holds `a p + b p²` instead, with
# these `a` and `b`, which were fitted to the divergences measured on SmolLM2-135M.
_KL_LINEAR_GAIN, _KL_QUADRATIC_GAIN = 2.6, 250


class Preset(NamedTuple):
    depth: int  # the number of earlier layers that predict a layer
    rank: float  # the rank of the prediction, as a share of the layer's features


def fit(
    seen: Observations, preset: Preset, device: str, progress: Progress
) -> tuple[dict[str, Tensor], list[list[float]]]:
    """Returns a profile's tensors, and its curve of `[step, KL divergence]` points."""
    unit = _UNIT / (seen.ranks * sum(rows.shape[1] for rows in seen.rows)) ** 0.5
    diagonals = torch.cat([fisher.diagonal(0, 1, 2).flatten() for fisher in seen.fisher])
    floor = _FISHER_FLOOR * diagonals.mean().item()
    tensors, means, earlier = {}, [], _Earlier(preset.depth, len(seen.rows[0]), device)
    distortions = torch.zeros(len(_CURVE_STEPS), dtype=torch.float64)
    for layer, rows in enumerate(seen.rows):
        x = rows.to(device, torch.float32)
        means.append(x.mean(0))
        x -= means[-1]
        fishers = [seen.fisher[i] for i, a in enumerate(seen.layout.arrays) if a.layer == layer]
        weigh = _weights(fishers, floor).to(device) / unit
        unweigh = weigh.inverse()

        rank = int(x.shape[1] * preset.rank) // _RANK_MULTIPLE * _RANK_MULTIPLE
        reduce, kept = earlier.predictor(x, weigh, rank)
        reduce, predict = reduce.half(), (kept.T @ unweigh).half()
        residual = x - earlier.rows @ reduce.float() @ predict.float()

        directions = _principal_axes(weigh.T @ (residual.T @ residual).double() @ weigh)
        analysis, axes = weigh @ directions, (directions.T @ unweigh).half()
        coefficients = residual @ analysis.float()
        # Later layers are predicted from what a decoder will hold, with its rounding errors.
        earlier.add(x - (coefficients - rounded(coefficients)) @ axes.float())

        sample = coefficients[:: max(len(x) // _CURVE_ROWS, 1)]
        errors = (sample - rounded(sample / step) * step for step in _CURVE_STEPS)
        distortions += torch.stack([error.square().mean(0).sum() for error in errors]).cpu()
        tensors[f"layers.{layer}.reduce"] = reduce.cpu()
        tensors[f"layers.{layer}.expand"] = torch.cat([predict, axes]).cpu()
        progress(layer + 1, len(seen.rows))
    tensors["mean"] = torch.cat(means).cpu()
    return tensors, _curve(seen.ranks * unit**2 / 2 * distortions)


def _curve(predicted: Tensor) -> list[list[float]]:
    """Corrects the Fisher matrices' divergences, and keeps the points at which they still rise."""
    divergences = (predicted * (_KL_LINEAR_GAIN + _KL_QUADRATIC_GAIN * predicted)).tolist()
    curve = [[_CURVE_STEPS[0], max(divergences[0], 1e-12)]]
    for step, kl in zip(_CURVE_STEPS, divergences, strict=True):
        if kl > _MIN_RISE * curve[-1][1]:
            curve.append([step, kl])
    return curve


def _principal_axes(covariance: Tensor) -> Tensor:
    """Returns the eigenvectors as columns, the strongest first."""
    return torch.linalg.eigh(covariance).eigenvectors.flip(1)


def _weights(fishers: list[Tensor], floor: float) -> Tensor:
    """Returns a block-diagonal matrix with a square root of each head's Fisher matrix."""
    roots = []
    for fisher in fishers:
        values, directions = torch.linalg.eigh(fisher)
        values = values.lerp(values.mean(1, keepdim=True), _SHRINKAGE) + max(floor, 1e-20)
        roots += list(directions * values.sqrt()[:, None])
    return torch.block_diag(*roots)


class _Earlier:
    """The last few layers' rows side by side, and their Gram matrix."""

    def __init__(self, depth: int, count: int, device: str) -> None:
        self._depth, self._widths = depth, list[int]()
        self.rows = torch.zeros(count, 0, dtype=torch.float32, device=device)
        self._gram = torch.zeros(0, 0, dtype=torch.float32, device=device)

    def add(self, rows: Tensor) -> None:
        """Appends a layer and drops the oldest. Only the new products are computed."""
        self._widths.append(rows.shape[1])
        dropped = self._widths.pop(0) if len(self._widths) > self._depth else 0
        kept = self._gram[dropped:, dropped:]
        self.rows = torch.cat([self.rows[:, dropped:], rows], 1)
        new = self.rows.T @ rows
        self._gram = torch.cat([torch.cat([kept, new[: len(kept)]], 1), new.T])

    def predictor(self, x: Tensor, weigh: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Returns `(reduce, axes)`, where `rows @ reduce @ axes.T` predicts `x @ weigh`.

        The `rank` axes are those along which the prediction explains the most.
        """
        gram, (count, features) = self._gram.double(), self.rows.shape
        strength = _RIDGE + (features / count) ** 2  # more if there are few rows to learn from
        # The two small terms keep the system solvable if an input, or every input, is constant.
        ridge = strength * gram.diag() + 1e-6 * gram.trace() / max(features, 1) + 1e-12
        full = torch.linalg.solve(gram + ridge.diag(), (self.rows.T @ x).double()) @ weigh
        directions = _principal_axes(full.T @ gram @ full)[:, : rank if features else 0]
        return full @ directions, directions
