"""Attention in float64, written for plainness. Tests and benchmarks compare the rest with it."""

import torch
from torch import Tensor


def attention(
    q: Tensor,
    quantised: tuple[Tensor, Tensor],
    exact: tuple[Tensor, Tensor] | None = None,
    *,
    sinks: int = 0,
    recent: int = 0,
    scale: float | None = None,
    window: int | None = None,
    window_sinks: int = 0,
    softcap: float | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """Returns causal attention for one sequence's newest tokens.

    All tensors are `[heads, tokens, dim]`. The options are those of `QuantizedCache` and `attend`.

    Args:
        quantised: all keys and values, dequantised.
        exact: all keys and values as they were appended. Sinks and recent tokens come from these.
    """
    heads, length, dim = quantised[0].shape
    rows = q.double().unflatten(0, (heads, -1))
    keys, values = (x.double()[:, None] for x in quantised)
    j = torch.arange(length, device=q.device)
    p = j[length - q.shape[1] :, None]
    is_exact = (j < sinks) | (j > p - recent)
    logits = rows @ keys.mT
    if exact:
        exact_keys, exact_values = (x.half().double()[:, None] for x in exact)
        logits = torch.where(is_exact, rows @ exact_keys.mT, logits)
    logits *= dim**-0.5 if scale is None else scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    seen = j <= p
    if window is not None:
        seen &= (j > p - window) | (j < window_sinks)
    weights = softmax(logits.where(seen, -torch.inf).flatten(0, 1), sink_logits).view_as(logits)
    if not exact:
        return (weights @ values).flatten(0, 1)
    return ((weights * is_exact) @ exact_values + (weights * ~is_exact) @ values).flatten(0, 1)


def softmax(logits: Tensor, sink_logits: Tensor | None) -> Tensor:
    """Returns the weights for `[heads, queries, keys]`. A head's learned sink takes a share too."""
    if sink_logits is None:
        return logits.softmax(-1)
    column = sink_logits.to(logits)[:, None, None].expand(*logits.shape[:2], 1)
    return torch.cat([logits, column], -1).softmax(-1)[..., :-1]
