"""Attention in float64, written for plainness. Tests and benchmarks hold the rest against it."""

import torch
from torch import Tensor


def attention(
    q: Tensor,
    coded: tuple[Tensor, Tensor],
    exact: tuple[Tensor, Tensor] | None = None,
    *,
    sinks: int = 0,
    recent: int = 0,
    scale: float | None = None,
    window: int | None = None,
    window_sinks: int = 0,
    softcap: float | None = None,
) -> Tensor:
    """For one sequence's newest tokens. All tensors are `[heads, tokens, dim]`.

    Args:
        coded: all keys and values, as their blocks give them.
        exact: as they were appended.
    """
    heads, length, dim = coded[0].shape
    rows = q.double().unflatten(0, (heads, -1))
    keys, values = (x.double()[:, None] for x in coded)
    kept_keys, kept_values = (
        (x.half().double()[:, None] for x in exact) if exact else (keys, values)
    )
    j = torch.arange(length, device=q.device)
    p = j[length - q.shape[1] :, None]
    kept = (j < sinks) | (j > p - recent)
    logits = torch.where(kept, rows @ kept_keys.mT, rows @ keys.mT)
    logits *= dim**-0.5 if scale is None else scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    seen = j <= p
    if window is not None:
        seen &= (j > p - window) | (j < window_sinks)
    weights = logits.where(seen, -torch.inf).softmax(-1)
    return ((weights * kept) @ kept_values + (weights * ~kept) @ values).flatten(0, 1)
