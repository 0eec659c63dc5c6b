"""Lets a `QuantizedCache` make a call again on the GPU without checking and planning it again.

Python's time bounds a decoding step over a short context, and each step's calls differ from the
last one's in their addresses alone.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from kvcodec.attention import cuda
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

    def run(self, call: Call, options: tuple[object, ...]) -> tuple[Hashable | None, Tensor | None]:
        """Returns the call's key if it can have one, and its result if that key is known.

        The key has all that the checks and the kernels' parameters depend on, but for the layer.
        """
        key: tuple[object, ...] = options, torch.is_grad_enabled()
        try:
            for x in call:
                if x is None:
                    key += (None,)
                else:
                    key += x.shape, x.stride(), x.dtype, x.device, x.requires_grad
            step = self._steps.pop(key, None)  # No other thread can then use it meanwhile.
        except (AttributeError, TypeError, RuntimeError):  # The checks will name what is wrong.
            return None, None
        if step is None:
            return key, None
        out = empty_result(call.q, call.k)
        step.run(call, out)
        self._steps[key] = step
        return key, out

    def add(self, key: Hashable, step: cuda.PreparedStep) -> None:
        if len(self._steps) >= _MAX_KINDS:
            self._steps = {}
        self._steps[key] = step
