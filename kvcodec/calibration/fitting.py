"""From observations to matrices: predict a layer, weigh what is left, and decorrelate that."""

from typing import Any, NamedTuple

import torch

from kvcodec.calibration.observations import Observations
from kvcodec.profile.quantising import rounded
from kvcodec.runtime.threads import Progress

# A step of 1 is this long where errors `e` cost a KL of `|e|² / 2`, times the root of the number of
# features. It is near fp8's divergence, and predictors are fitted for it.
_UNIT = 0.26
_SHRINKAGE = 0.1  # of a head's sensitivities towards their mean: no direction is quite unfelt
_RIDGE = 2e-3
_CURVE_STEPS = [2 ** (n / 2) for n in range(-6, 9)]
_CURVE_ROWS = 2048
# The Fisher matrices promise too little divergence, the more so at coarse steps, where errors
# are shared between tokens and spoil the prediction. These fit what SmolLM2-135M really shows.
_EXCESS, _COARSE_EXCESS = 2.6, 250


class Preset(NamedTuple):
    depth: int  # how many earlier layers predict a layer
    rank: float  # along how many directions, as a share of its features


def fit(
    seen: Observations, preset: Preset, ranks: int, device: str, progress: Progress | None
) -> tuple[dict[str, Any], list[list[float]]]:
    """A profile's tensors and its curve. Each layer is predicted from what a decoder would hold."""
    unit = _UNIT / (ranks * sum(rows.shape[1] for rows in seen.rows)) ** 0.5
    floor = (
        1e-4
        * torch.cat([fisher.diagonal(0, 1, 2).flatten() for fisher in seen.fisher]).mean().item()
    )
    tensors: dict[str, Any] = {}
    means, earlier = [], _Earlier(preset.depth, len(seen.rows[0]), device)
    distortions = torch.zeros(len(_CURVE_STEPS), dtype=torch.float64)
    for layer, rows in enumerate(seen.rows):
        x = rows.to(device, torch.float32)
        means.append(x.mean(0))
        x -= means[-1]
        fishers = [
            f
            for f, array in zip(seen.fisher, seen.layout.arrays, strict=True)
            if array.layer == layer
        ]
        weigh = _weights(fishers, floor).to(device) / unit
        unweigh = weigh.inverse()
        reduce, kept = earlier.predictor(x, weigh, int(x.shape[1] * preset.rank) // 8 * 8)
        reduce, predict = reduce.half(), (kept.T @ unweigh).half()
        rest = x - earlier.rows @ reduce.float() @ predict.float()
        directions = _principal(weigh.T @ (rest.T @ rest).double() @ weigh)
        analysis, axes = weigh @ directions, (directions.T @ unweigh).half()
        coefficients = rest @ analysis.float()
        earlier.add(x - (coefficients - rounded(coefficients)) @ axes.float())
        sample = coefficients[:: max(len(x) // _CURVE_ROWS, 1)]
        errors = (sample - rounded(sample / step) * step for step in _CURVE_STEPS)
        distortions += torch.stack([error.square().mean(0).sum() for error in errors]).cpu()
        tensors[f"layers.{layer}.reduce"] = reduce.cpu()
        tensors[f"layers.{layer}.expand"] = torch.cat([predict, axes]).cpu()
        if progress:
            progress(layer + 1, len(seen.rows))
    promised = ranks * unit**2 / 2 * distortions
    divergences = (promised * (_EXCESS + _COARSE_EXCESS * promised)).tolist()
    curve = [[_CURVE_STEPS[0], max(divergences[0], 1e-12)]]
    for point in zip(_CURVE_STEPS, divergences, strict=True):
        curve += [list(point)] * (point[1] > 1.01 * curve[-1][1])
    return tensors | {"mean": torch.cat(means).cpu()}, curve


def _principal(covariance: Any) -> Any:
    """Its directions as columns, the strongest first."""
    return torch.linalg.eigh(covariance).eigenvectors.flip(1)


def _weights(fishers: list[Any], floor: float) -> Any:
    """A block for each head, which makes errors in all directions equally costly."""
    blocks = []
    for fisher in fishers:
        values, directions = torch.linalg.eigh(fisher)
        values = values.lerp(values.mean(1, keepdim=True), _SHRINKAGE) + max(floor, 1e-20)
        blocks += list(directions * values.sqrt()[:, None])
    return torch.block_diag(*blocks)


class _Earlier:
    """The last few layers' rows side by side, and their products with each other."""

    def __init__(self, depth: int, count: int, device: str) -> None:
        self._depth, self._widths = depth, list[int]()
        self.rows = torch.zeros(count, 0, dtype=torch.float32, device=device)
        self._gram = torch.zeros(0, 0, dtype=torch.float32, device=device)

    def add(self, rows: Any) -> None:
        self._widths.append(rows.shape[1])
        dropped = self._widths.pop(0) if len(self._widths) > self._depth else 0
        kept = self._gram[dropped:, dropped:]
        self.rows = torch.cat([self.rows[:, dropped:], rows], 1)
        new = self.rows.T @ rows
        self._gram = torch.cat([torch.cat([kept, new[: len(kept)]], 1), new.T])

    def predictor(self, x: Any, weigh: Any, rank: int) -> tuple[Any, Any]:
        """Predicts `x @ weigh` along the `rank` directions that pay most, and gives those."""
        gram, (count, features) = self._gram.double(), self.rows.shape
        strength = _RIDGE + (features / count) ** 2  # more if there are few rows to learn from
        ridge = strength * gram.diag() + 1e-6 * gram.trace() / max(features, 1) + 1e-12
        full = torch.linalg.solve(gram + ridge.diag(), (self.rows.T @ x).double()) @ weigh
        directions = _principal(full.T @ gram @ full)[:, : rank if features else 0]
        return full @ directions, directions
