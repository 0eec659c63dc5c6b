import pytest
import torch
from support.caches import real, rms

from kvcodec.evaluation.baselines import BASELINES


def test_baselines_are_as_accurate_as_their_widths():
    x = real(2, 50, 80)
    x[0, 0] = 0
    errors = {name: rms(quantise(x), x) for name, (_, quantise) in BASELINES.items()}
    assert errors == pytest.approx(
        {"fp8": 0.026, "q8": 0.0052, "q4": 0.075, "q4_0": 0.082}, rel=0.15
    )
    assert torch.equal(
        BASELINES["q4_0"][1](torch.arange(-8.0, 8).repeat(2)), torch.arange(-8.0, 8).repeat(2)
    )
