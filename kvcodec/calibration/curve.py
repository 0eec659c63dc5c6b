"""Measures how far each step moves the model's predictions, on text that the fit did not see."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch

from kvcodec.cache import KVCache
from kvcodec.calibration.observations import own_heads
from kvcodec.codec import compress, decompress
from kvcodec.coding.rate import TooFine
from kvcodec.evaluation.model import Model, keys_and_values_of, map_arrays
from kvcodec.evaluation.yardstick import divergence
from kvcodec.profile import Profile
from kvcodec.runtime.threads import Progress

UNIT_CURVE = [[1.0, 1.0]]  # With it, `kl` is the square of the step.
# Models differ severalfold in what a step does to them, so coarser steps are tried until one gives
# several times q4_0's divergence.
_STEPS, _LAST_KL = (0.5, 1, 2, 4, 8, 16, 32), 0.1
# A model in bf16 rounds otherwise after any change of its cache, which makes a divergence of its
# own. A step this fine shows that alone, and it is taken off the others.
_NOISE_STEP = 1 / 32
_MIN_RISE = 1.01  # between points; a flat stretch could not be inverted to find a step
_MIN_KL = 1e-12


class Curve(NamedTuple):
    """What each step does to the text windows."""

    points: list[list[float]]  # `[step, KL divergence]`, both rising
    sizes: dict[float, float]  # the mean bytes of a window at each step, the finest first

    def size_at(self, step: float) -> float:
        """Interpolates between the steps that were tried. It is infinite if none could be coded."""
        if not self.sizes:
            return math.inf
        steps, sizes = np.log(list(self.sizes.items())).T
        return math.exp(np.interp(math.log(step), steps, sizes))


def measure(
    model: Model,
    profile: Profile,
    windows: Sequence[torch.Tensor],
    context: int,
    shard: tuple[int, int],
    progress: Progress,
) -> Curve:
    """`profile` must have the `UNIT_CURVE`."""
    found: dict[float, list[float]] = {step: [] for step in (_NOISE_STEP, *_STEPS)}
    sizes = dict.fromkeys(found, 0.0)
    for done, ids in enumerate(windows, 1):
        cache, continuation = model.prefill(ids[:, :context]), ids[:, context:]
        expected = model.logits(continuation, cache).log_softmax(-1)
        own = map_arrays(lambda x: own_heads(x, shard), keys_and_values_of(cache))
        # Each rank is taken to do as much harm as this one.
        share = own.layout().size / cache.layout().size
        for step in list(found):
            try:
                data = compress(own, profile=profile, kl=step**2)
            except TooFine:
                del found[step]
                continue
            sizes[step] += len(data) / len(windows)
            back = decompress(data, profile=profile, device=_device_for(own))
            got = model.logits(continuation, _with_heads(cache, back, shard)).log_softmax(-1)
            found[step].append(divergence(expected, got) / share)
            if done == 1 and step != _NOISE_STEP and found[step][0] > _LAST_KL:
                found = {finer: each for finer, each in found.items() if finer <= step}
                break
        progress(done, len(windows))
    # Other documents fare worse than unseen parts of those that were fitted on, so the worse half
    # of the windows stands in for them.
    totals = {step: fmean(sorted(each)[len(each) // 2 :]) for step, each in found.items()}
    noise = totals.pop(_NOISE_STEP, 0.0)
    # A divergence that is mostly noise says little. The curve goes on as the step's square there.
    points = [[step, kl - noise] for step, kl in totals.items() if kl > max(2 * noise, _MIN_KL)]
    curve = points[:1] or [[max(totals, default=_STEPS[-1]), max(noise, _MIN_KL)]]
    for point in points:
        if point[1] > _MIN_RISE * curve[-1][1]:
            curve.append(point)
    return Curve(curve, {step: sizes[step] for step in found})


def _device_for(cache: KVCache[torch.Tensor]) -> torch.device | str:
    return cache.keys[0].device if cache.keys[0].is_cuda else "cpu"


def _with_heads(
    cache: KVCache[torch.Tensor], own: KVCache[torch.Tensor], shard: tuple[int, int]
) -> KVCache[torch.Tensor]:
    """Returns a copy of a cache in which one rank's heads are replaced."""
    changed = map_arrays(torch.Tensor.clone, cache)
    for array in cache.layout().arrays:
        own_heads(changed.array(array), shard).copy_(own.array(array))
    return changed
