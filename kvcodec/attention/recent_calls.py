"""Lets a `QuantizedCache` make a call again on the GPU without checking and planning it again.

Python's time bounds a decoding step over a short context, and each step's calls differ from the
last one's in their addresses alone.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from kvcodec.attention import cuda, launcher
from kvcodec.attention.layer import Call
from kvcodec.attention.ops import empty_result

_MAX_KINDS = 8  # A model's step makes a few kinds of call on one cache, and prompts make more.


class RecentCalls:
    """One layer's latest kinds of call. They hold its addresses, and end when it moves."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, cuda.PreparedStep] = {}

    def __reduce__(self) -> tuple[type["RecentCalls"], tuple[()]]:
        """A copy of a cache has other addresses, so it starts with none."""
        return RecentCalls, ()

    @staticmethod
    def key(call: Call, *options: object) -> Hashable | None:
        """Returns all that the checks and the kernels' parameters depend on, but for the layer."""
        if torch.compiler.is_compiling():
            return None
        try:
            key = (
                options,
                *[
                    None if x is None else (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
                    for x in call
                ],
                torch.is_grad_enabled(),
            )
            hash(key)
        except (AttributeError, TypeError, RuntimeError):  # The checks will name what is wrong.
            return None
        return key

    def run(self, key: Hashable, call: Call) -> Tensor | None:
        """Returns the call's result, or None if no call with that key is known."""
        step = self._steps.pop(key, None)  # No other thread can then use it meanwhile.
        if step is None or call.q is None or not (gpu := launcher.launcher_for(call.q)):
            return None
        out = empty_result(call.q, call.k)
        step.run(gpu, call, out)
        self._steps[key] = step
        return out

    def add(self, key: Hashable, step: cuda.PreparedStep) -> None:
        if len(self._steps) >= _MAX_KINDS:
            self._steps = {}
        self._steps[key] = step
