"""Compares two ways of running a prompt, for the experiments of `hf_check`.

The caches and logits must agree as far as rounding lets them. How far that is differs widely
between models, so it is measured too, by moving every embedding by one rounding error.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn import Module

from kvcodec.integrations import hf, hf_layers
from kvcodec.integrations.hf_calls import cache_in

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

# Differences up to this many times the measured effect of a rounding error count as rounding.
_NOISE_FACTOR = 4
_NEGLIGIBLE = 1e-4  # as a share of a row's usual norm; most f32 models differ by about 1e-6
_MIN_EPSILON = 2**-20  # eight times f32's, since one ulp is mostly rounded away in the next sum
_MASKED_LOGIT = 1e15  # a logit at least this large in magnitude stands for a forbidden token
_UNREPEATABLE = "a model whose cache depends on earlier calls, or on chance"

# What two runs are compared by: each layer's keys and values, the recurrent states, and the last
# logits, each as `[tokens, channels]`.
Rows = list[Tensor]


class Trial:
    """Runs a prompt whole with `call`, and compares other runs with it on the `last` tokens."""

    def __init__(self, model: PreTrainedModel, call: Callable[[], ModelOutput], last: int) -> None:
        self._model, self._call, self._last = model, call, last
        self.whole = self._run()

    def fault(
        self, other: Rows, obstacle: str, over_tokens: Callable[[Tensor], Tensor] = torch.max
    ) -> str | None:
        """Returns `obstacle` if `other` differs from the whole run by more than rounding."""
        epsilon = _epsilon(self._model)
        floor = max(_NEGLIGIBLE, 2 * epsilon)
        differences = self._distances(other, over_tokens)
        if max(differences) <= floor:
            return None
        # Without this, a drift from one call to the next would be measured as rounding.
        if max(self._distances(self._run(), torch.median)) > 2 * floor:
            return _UNREPEATABLE
        with _nudged_embeddings(self._model, epsilon):
            noises = self._distances(self._run(), torch.max)
        pairs = zip(differences, noises, strict=True)
        differs = any(difference > max(floor, _NOISE_FACTOR * noise) for difference, noise in pairs)
        return obstacle if differs else None

    def _run(self) -> Rows:
        with forked_rng(self._model):
            return rows_of(self._model, self._call(), self._last)

    def _distances(self, other: Rows, over_tokens: Callable[[Tensor], Tensor]) -> list[float]:
        """Returns each array's distance from the whole run's, relative to its rows' mean norm."""
        if [x.shape for x in other] != [x.shape for x in self.whole]:
            return [math.inf] * len(self.whole)
        return [
            float(over_tokens((x - y).norm(dim=1)) / x.norm(dim=1).mean().clamp(min=1e-30))
            for x, y in zip(self.whole, other, strict=True)
        ]


def rows_of(model: PreTrainedModel, output: ModelOutput, last: int) -> Rows:
    """Returns the first sequence's last rows, in f32 on the CPU. Masked logits and NaN are zero."""
    cache = hf.from_transformers(cache_in(output), model.config)
    arrays = [cache.array(array)[0, :, -last:] for array in cache.layout().arrays]
    # A state that is lost may sway the next few tokens too little to show in them.
    states = [
        x[0].reshape(1, -1) for name, x in cache.states.items() if hf_layers.is_recurrent(name)
    ]
    rows = [*(x.transpose(0, 1).flatten(1) for x in arrays), *states, output.logits[-1][:1]]
    rows = [x.to("cpu", torch.float32) for x in rows]
    return [x.where(x.abs() < _MASKED_LOGIT, 0) for x in rows]


def _epsilon(model: PreTrainedModel) -> float:
    """Measures the machine epsilon of a matrix product, which autocast and TF32 change too."""
    x = torch.linspace(1, 2, 64 * 64, dtype=torch.float32, device=model.device).view(64, 64)
    product = x.to(model.dtype) @ torch.eye(64, dtype=model.dtype, device=model.device)
    return max(2 * float((product - x).abs().max()), _MIN_EPSILON)


def _nudged_embeddings(model: PreTrainedModel, epsilon: float) -> AbstractContextManager[object]:
    """Returns a context in which this thread's embeddings are off by a relative `epsilon`."""
    thread = threading.get_ident()

    def nudge(module: Module, inputs: object, x: Tensor) -> Tensor:
        if threading.get_ident() != thread:
            return x
        generator = torch.Generator().manual_seed(0)
        signs = torch.randint(2, x.shape, generator=generator, device="cpu").to(x.device) * 2 - 1
        return x + x * signs * epsilon

    return model.get_input_embeddings().register_forward_hook(nudge)


def forked_rng(model: Module) -> AbstractContextManager[None]:
    """Returns a context that puts torch's generators back, so a seeded call samples as before."""
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    return torch.random.fork_rng(devices=gpus, device_type="cuda")
