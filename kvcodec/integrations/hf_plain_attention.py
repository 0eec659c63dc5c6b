"""What the "kvcodec" attention does with any cache but a quantised one, or with none."""

from typing import Any

import torch
from torch import Tensor

from kvcodec.integrations.hf import import_transformers

_transformers: Any = import_transformers()


def plain_mask(**given: Any) -> Tensor | None:
    """Makes the mask of "sdpa", which is boolean or None, or that of "eager" where it must be."""
    config = given.get("config")
    model_class = _transformers.MODEL_MAPPING.get(type(config), None)
    # DeepSeek V4, which does not support "sdpa", joins an additive mask of its own to this one.
    is_additive = not getattr(model_class, "_supports_sdpa", True)
    # Gemma 4's sharing layers may have only the last queries. Without a mask, "sdpa" would take
    # those for the first, and the model guards against that only under that very name.
    has_sharers = given["q_length"] > 1 and getattr(config, "num_kv_shared_layers", 0)
    name = "eager" if is_additive or has_sharers else "sdpa"
    return _transformers.AttentionMaskInterface()[name](**given)


def plain_attention(
    module: object, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Attends as "sdpa" does, but also applies a soft cap and learned sinks."""
    cap, sinks = options.get("softcap"), options.get("s_aux")
    if not cap and sinks is None:  # "sdpa" refuses those, or silently ignores them.
        return _transformers.AttentionInterface()["sdpa"](module, q, k, v, mask, **options)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = q @ k.mT * (options.get("scaling") or q.shape[-1] ** -0.5)
    if cap:
        logits = cap * torch.tanh(logits / cap)
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if mask is None and is_causal and q.shape[2] > 1:
        mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=q.device).tril()
    if mask is not None:
        lowest = torch.finfo(logits.dtype).min
        logits = logits.where(mask, lowest) if mask.dtype == torch.bool else logits + mask
    if sinks is not None:  # A sink is one more logit of each head, with no value.
        logits = torch.cat([logits, sinks[:, None, None].expand(*logits.shape[:-1], 1)], -1)
    weights = logits.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(q.dtype)
    out = torch.dropout(weights, options.get("dropout", 0.0), train=True) @ v
    return out.transpose(1, 2).contiguous(), None
