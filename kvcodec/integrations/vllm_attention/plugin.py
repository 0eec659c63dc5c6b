"""The entry point that vLLM calls in each of its processes, whether or not kvcodec is asked for.

So it only registers names. The backend is imported once a layer has one of them as its cache dtype.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from kvcodec.integrations.vllm_attention.dtypes import CACHE_DTYPES

if TYPE_CHECKING:
    from vllm.v1.kv_cache_interface import KVQuantMode


class _CacheDType:
    """Answers vLLM's questions about a cache dtype: its pages are bytes that only we can read."""

    def torch_dtype(self) -> torch.dtype:
        return torch.uint8

    def quant_mode(self) -> "KVQuantMode":
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM


def _also_choosing_kvcodec(choose: Callable[..., str]) -> Callable[..., str]:
    """Wraps a platform's choice of a backend, and changes it only for kvcodec's cache dtypes."""

    def choose_backend(*args: object, **kwargs: object) -> str:
        layer = kwargs.get("attn_selector_config")
        if getattr(layer, "kv_cache_dtype", None) not in CACHE_DTYPES:
            return choose(*args, **kwargs)
        from kvcodec.integrations.vllm_attention.backend import select_backend

        return select_backend(layer)

    return choose_backend


def register() -> None:
    from vllm.config import cache

    # A vLLM that takes no cache dtypes from outside refuses ours as it does any unknown one.
    if not hasattr(cache, "register_kv_cache_dtype") or cache.is_known_kv_cache_dtype("kvcodec"):
        return
    from vllm.platforms import current_platform

    for name in CACHE_DTYPES:
        cache.register_kv_cache_dtype(name)(type(name, (_CacheDType,), {"name": name}))
    # vLLM has no hook by which a cache dtype picks its backend. A second flag would not do
    # either, since the CPU platform ignores --attention-backend.
    current_platform.get_attn_backend_cls = _also_choosing_kvcodec(
        current_platform.get_attn_backend_cls
    )
