"""A large cache made of a real one's values. Random numbers would compress nothing like them."""

from typing import Any

import numpy as np
import torch

from kvcodec.cache import KVCache
from kvcodec.codec.quality import measure_errors
from kvcodec.coding.rate import DEFAULT_ERROR, SINKS, step_for_error
from kvcodec.coding.sources import sources_of
from kvcodec.errors import KVCodecError
from kvcodec.rope import Rope
from kvcodec.runtime.arrays import as_tensor
from kvcodec.tkv2.coder import spreads

HEADS, DIM, ROPE = 8, 128, Rope(5e5)  # Llama-3-8B's
NOISE = 0.3  # in steps


def grown(real: KVCache, layers: int, tokens: int, device: str) -> KVCache:
    """bf16. Each array repeats a real one's un-rotated channels and tokens, with fresh noise."""
    _, sources = sources_of(real, None)
    sources = [source for source in sources if source.layout.tokens >= SINKS + 16]
    if not sources:
        raise KVCodecError(f"the benchmark needs a cache of at least {SINKS + 16} tokens")
    generator = torch.Generator(device).manual_seed(0)
    angles = torch.from_numpy(np.arange(tokens)[:, None] * ROPE.pairs(DIM)[2]).to(device)
    cos, sin = angles.cos().float(), angles.sin().float()

    def array(layer: int, kind: str) -> Any:
        alike = [source for source in sources if source.layout.kind == kind] or sources
        source = alike[(2 * layer + 1) * len(alike) // (2 * layers)]
        x = source.unrotated()
        noise = NOISE * step_for_error(DEFAULT_ERROR, spreads([source], 1)[0])
        pairs = as_tensor(x).to(device).unflatten(2, (2, -1)).permute(1, 2, 0, 3).flatten(2)
        rows = torch.arange(tokens, device=device)
        rows[SINKS:] = SINKS + (rows[SINKS:] - SINKS) % (len(pairs) - SINKS)
        columns = torch.arange(HEADS * DIM // 2, device=device) % pairs.shape[2]
        y = pairs[rows][..., columns].unflatten(2, (HEADS, -1)).permute(1, 2, 0, 3)
        a, b = y + noise * torch.randn(y.shape, generator=generator, device=device)
        halves = (a * cos - b * sin, b * cos + a * sin) if kind == "keys" else (a, b)
        return torch.cat(halves, -1).bfloat16().contiguous()

    keys, values = ([array(i, kind) for i in range(layers)] for kind in ("keys", "values"))
    return KVCache(keys, values, rope=ROPE)


def require(holds: bool, what: str) -> None:
    if not holds:
        raise KVCodecError(f"the benchmark's check failed, so nothing was timed: {what}")


def require_sound(cache: KVCache, data: Any) -> None:
    """Of bytes that are lossless or at the default error."""
    worst = measure_errors(cache, data).worst_relative
    require(worst < 1.25 * DEFAULT_ERROR, f"the error is {worst}")
