"""Keeps the caller's torch settings out of the arithmetic of calibration."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def plain_torch() -> Iterator[None]:
    """Turns off autocast, inference mode and gradients, and puts new tensors on the CPU.

    All of these belong to the calling thread. The default dtype and TF32 belong to the process and
    must not be touched, so the code inside names its types, and takes f64 where precision matters.
    """
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        torch.device("cpu"),
    ):
        yield
