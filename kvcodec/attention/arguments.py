"""Checks the arguments that `QuantizedCache` and `PagedCache` have in common."""

import torch
from torch import Tensor

from kvcodec.attention.formats import FRAGMENT_CHANNELS
from kvcodec.attention.layer import DTYPES, MAX_TOKENS, AttentionParams
from kvcodec.attention.tiling import Tiling, check_tiling
from kvcodec.errors import KVCodecError, brief, finite_number, positive_number, whole_number
from kvcodec.runtime.native import lib

_DEFAULT_TILING = Tiling()


def head_dim(dim: int) -> int:
    dim = whole_number("dim", dim, FRAGMENT_CHANNELS, lib.MAX_HEAD_DIM)
    if dim % FRAGMENT_CHANNELS:
        raise KVCodecError(f"dim must be a multiple of 16, not {dim}; pad the heads with zeros")
    return dim


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise KVCodecError(
            f"dtype must be torch's float32, float16 or bfloat16, not {brief(dtype)}"
        )


def check_floats(name: str, x: Tensor, device: torch.device) -> None:
    if not isinstance(x, Tensor) or x.dtype not in DTYPES or x.layout != torch.strided:
        found = x.dtype if isinstance(x, Tensor) else type(x).__name__
        raise KVCodecError(f"{name} must be a dense f32, f16 or bf16 tensor, not {found}")
    if x.device != device:
        raise KVCodecError(f"{name} is on {x.device}, but the cache is on {device}")


def checked_sink_logits(logits: Tensor, heads: int, device: torch.device) -> Tensor:
    """Returns them without their gradient, since they are usually a model's parameter."""
    check_floats("sink_logits", logits, device)
    if logits.shape != (heads,):
        raise KVCodecError(
            f"sink_logits must be [{heads}], one for each query head, not {list(logits.shape)}"
        )
    return logits.detach()


def attention_params(
    dim: int,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    window: int | None = None,
    window_sinks: int = 0,
    tiling: Tiling | None = None,
    keep: bool = True,
    check: bool = True,
) -> AttentionParams:
    return AttentionParams(
        scale=dim**-0.5 if scale is None else finite_number("scale", scale),
        softcap=0.0 if softcap is None else positive_number("softcap", softcap),
        window=MAX_TOKENS if window is None else _window_tokens("window", window, low=1),
        window_sinks=_window_tokens("window_sinks", window_sinks, low=0),
        keep=bool(keep),
        check=bool(check),
        tiling=_DEFAULT_TILING if tiling is None else check_tiling(tiling),
    )


def _window_tokens(name: str, tokens: int, low: int) -> int:
    """Checks a number of tokens that may exceed any length, and caps it for the kernels."""
    return min(whole_number(name, tokens, low, (1 << 63) - 1), MAX_TOKENS)


APPENDING = attention_params(dim=1)  # for a call without queries
