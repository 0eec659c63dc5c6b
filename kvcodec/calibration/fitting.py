"""Fits a profile's matrices to observations (docs/profiles.md).

First a network learns to weigh the tokens. Then each layer takes three steps:

1. Predict its rows from the layers before it, by reduced-rank ridge regression.
2. Weigh the residual by the Fisher matrices, so that errors cost the same in every direction.
3. Decorrelate the weighted residual by its principal axes. The coefficients are what is stored.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.calibration import importance
from kvcodec.calibration.observations import Observations, head_means, shrunk
from kvcodec.runtime.threads import Progress

# The length of a step of 1 is `_UNIT / sqrt(features)`, in units where errors `e` cost a KL of
# `|e|² / 2`. That is near fp8's divergence, and the predictors are fitted for that step.
_UNIT = 0.26
# Each head's eigenvalues gain this share of the mean over all heads. The heads that seem least
# important do more harm on other text than their Fisher matrices say: on SmolLM2-135M, the floor
# makes caches an eighth smaller at the same divergence.
_FISHER_FLOOR = 0.1
# But a head may seem unimportant only because its values are huge. So it gains at most so many
# times its own mean, and at least this share of the floor.
_MAX_RAISE, _MIN_FLOOR_SHARE = 30, 1e-3
# If the mean is over so many times the median, a few heads make it up, and the same share of the
# median is tried too. That makes pythia-160m's caches a fifth smaller, but a lower floor makes
# those of SmolLM2-1.7B larger.
_MAX_SKEW = 20
# Added to a magnitude that is then rounded down, this imitates the encoder's rounding.
_ROUNDING = 0.42
# The ridge, as a share of each input's energy. It keeps the rounding differences between decoders
# from growing through the layers; a larger one predicts less well.
_RIDGE = 2e-3
_RANK_MULTIPLE = 8  # Tensor cores want the sides of fp16 matrices to be multiples of this.


class Preset(NamedTuple):
    depth: int  # the number of earlier layers that predict a layer
    rank: float  # the rank of the prediction, as a share of the layer's features


def floors_to_try(seen: Observations) -> list[float]:
    """Returns the floors under the Fisher matrices that may suit this model."""
    heads = torch.cat([head_means(fisher).cpu() for fisher in seen.fisher])
    mean, median = heads.mean().item(), heads.median().item()
    levels = [mean, median] if mean > _MAX_SKEW * median > 0 else [mean]
    return [_FISHER_FLOOR * level for level in levels]


def fit(
    seen: Observations,
    preset: Preset,
    sampled: Sequence[int],
    floor: float,
    device: str,
    progress: Progress,
) -> dict[str, Tensor]:
    """Returns a profile's tensors. Its network reads the `sampled` layers."""
    unit = _UNIT / (seen.ranks * sum(rows.shape[1] for rows in seen.rows)) ** 0.5
    fishers = [_with_floor(fisher, floor) for fisher in seen.fisher]
    means, earlier = [], _Earlier(preset.depth, len(seen.rows[0]), device)
    tensors, token_weights = _weighing(seen, sampled, device)
    for layer, rows in enumerate(seen.rows):
        x = rows.to(device, torch.float32)
        means.append(x.mean(0))
        x -= means[-1]
        own = [fishers[i] for i, array in enumerate(seen.layout.arrays) if array.layer == layer]
        weigh = _weights(own).to(device) / unit
        unweigh = weigh.inverse()

        rank = int(x.shape[1] * preset.rank) // _RANK_MULTIPLE * _RANK_MULTIPLE
        reduce, kept = earlier.predictor(x, weigh, rank)
        reduce, predict = reduce.half(), (kept.T @ unweigh).half()
        residual = x - earlier.rows @ reduce.float() @ predict.float()

        residual *= token_weights
        directions = _principal_axes(weigh.T @ (residual.T @ residual).double() @ weigh)
        analysis, axes = weigh @ directions, (directions.T @ unweigh).half()
        coefficients = residual @ analysis.float()
        # Later layers are predicted from what a decoder will hold, with its rounding errors.
        rounded = coefficients.sign() * (coefficients.abs() + _ROUNDING).floor()
        earlier.add(x - (coefficients - rounded) @ axes.float() / token_weights)
        tensors[f"layers.{layer}.reduce"] = reduce.cpu()
        tensors[f"layers.{layer}.expand"] = torch.cat([predict, axes]).cpu()
        progress(layer + 1, len(seen.rows))
    tensors["mean"] = torch.cat(means).cpu()
    return tensors


def _weighing(
    seen: Observations, sampled: Sequence[int], device: str
) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the tensors of the network of importance, and the weight that it gives each row."""
    each = (seen.rows[layer].to(device, torch.float32) for layer in sampled)
    rows = torch.cat([(x - x.mean(0)).bfloat16() for x in each], 1)
    network = importance.train(rows, seen.importance.to(device))
    tensors = {f"importance.{name}": x.cpu() for name, x in network._asdict().items()}
    return tensors, network.weights(rows)


def _with_floor(fisher: Tensor, floor: float) -> Tensor:
    """Raises an array's Fisher matrices, so that no head counts as far less than the usual one."""
    return shrunk(fisher, (_MAX_RAISE * head_means(fisher)).clamp(_MIN_FLOOR_SHARE * floor, floor))


def _principal_axes(covariance: Tensor) -> Tensor:
    """Returns the eigenvectors as columns, the strongest first."""
    return torch.linalg.eigh(covariance).eigenvectors.flip(1)


def _weights(fishers: list[Tensor]) -> Tensor:
    """Returns a block-diagonal matrix with a square root of each head's Fisher matrix."""
    roots = []
    for fisher in fishers:
        values, directions = torch.linalg.eigh(fisher)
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
