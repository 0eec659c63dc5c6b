"""Learns to guess, from a token's rows, how much later predictions will lean on it.

A token that is `n` times as important as the mean would best get a step `sqrt(n)` times finer. The
guesses are made by a network with one hidden layer, over a few layers' rows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kvcodec.profile.encoding import MAX_WEIGHT_CODE, MIN_WEIGHT_CODE

_HIDDEN = 64  # units, of which the last is constant, and gives the output its bias
# Training is brief, since a network that fits the calibration text well misjudges other text.
_STEPS, _WARM_UP_STEPS, _BATCH_ROWS, _LEARNING_RATE, _WEIGHT_DECAY = 80, 20, 8192, 1.5e-3, 0.05
# The guess counts with this power. At 1, a wrong guess costs more than a right one gains.
_TRUST = 0.6
_LOG_RANGE = (-4, 5)  # of the guesses while training, so that one outlier cannot derail it


class Network(NamedTuple):
    """Gives `relu(rows @ first + bias) @ last`: a weight's code, not yet bounded or rounded."""

    first: Tensor
    bias: Tensor
    last: Tensor

    def weights(self, rows: Tensor) -> Tensor:
        """Returns what the encoder would multiply each of these centred rows by, as `[rows, 1]`."""
        hidden = torch.cat([part.float() @ self.first.float() for part in rows.split(_BATCH_ROWS)])
        codes = (hidden + self.bias).relu() @ self.last.float()
        return 2 ** (codes.clamp(MIN_WEIGHT_CODE, MAX_WEIGHT_CODE).round() / 2)


def train(rows: Tensor, importance: Tensor) -> Network:
    """Fits the logarithm of the importance that can be expected of a row.

    Args:
        rows: centred, `[tokens, features]`.
        importance: each token's, with a mean of about 1; or NaN if it is not to be learnt from.
    """
    random, device = torch.Generator().manual_seed(0), rows.device
    (known,) = importance.isfinite().nonzero(as_tuple=True)
    importance = importance / importance[known].mean().clamp_min(1e-30)
    deviations = torch.cat([part.float().square().mean(0) for part in rows.split(1024, 1)]).sqrt()
    deviations = deviations.clamp_min(1e-2 * deviations.mean()).clamp_min(1e-4)
    with torch.enable_grad():
        start = torch.rand(rows.shape[1], _HIDDEN - 1, generator=random, dtype=torch.float32)
        first = ((2 * start - 1) / math.sqrt(rows.shape[1])).to(device).requires_grad_()
        bias, last, offset = (
            first.new_zeros(n).requires_grad_() for n in (_HIDDEN - 1, _HIDDEN - 1, 1)
        )
        optimiser = torch.optim.AdamW([first, bias, last, offset], weight_decay=_WEIGHT_DECAY)
        for step in range(_STEPS):
            share = min((step + 1) / _WARM_UP_STEPS, 1) * (1 - step / _STEPS)
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * share
            batch = known[torch.randperm(len(known), generator=random)[:_BATCH_ROWS].to(device)]
            hidden = (rows[batch].float() @ (first / deviations[:, None]) + bias).relu()
            guess = hidden @ last + offset
            optimiser.zero_grad()
            # This loss is least where exp(guess) is the mean importance of such rows.
            loss = importance[batch] * (-guess.clamp(*_LOG_RANGE)).exp() + guess
            loss.mean().backward()
            optimiser.step()
    pad = torch.nn.functional.pad
    codes_per_guess = _TRUST / math.log(2)
    return Network(
        pad(first.detach() / deviations[:, None], (0, 1)).half(),
        pad(bias.detach(), (0, 1), value=1).half(),
        (codes_per_guess * torch.cat([last, offset]).detach()[:, None]).half(),
    )
