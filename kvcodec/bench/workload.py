"""Grows a large cache from a real one's values, since random numbers compress nothing like them."""

import numpy as np
import torch

from kvcodec.cache import KVCache
from kvcodec.codec.quality import measure_errors
from kvcodec.coding.rate import DEFAULT_ERROR, SINKS, step_for_error
from kvcodec.coding.sources import sources_of
from kvcodec.errors import KVCodecError
from kvcodec.rope import Rope
from kvcodec.runtime.arrays import Buffer, as_tensor
from kvcodec.tkv2.coder import spreads

HEADS, DIM, ROPE = 8, 128, Rope(5e5)  # Llama-3-8B's
# The noise, in default steps, keeps repeated rows from coding alike but hardly changes the rate.
_NOISE = 0.3
_MIN_TOKENS = SINKS + 16


def grown(
    real: KVCache, layers: int, tokens: int, device: str, noise: float = _NOISE
) -> KVCache[torch.Tensor]:
    """Returns a bf16 cache with Llama-3-8B's heads and RoPE.

    Each array repeats a real one's un-rotated channels and tokens, with fresh `noise`.
    """
    _, sources = sources_of(real, None)
    sources = [source for source in sources if source.layout.tokens >= _MIN_TOKENS]
    if not sources:
        raise KVCodecError(f"the benchmark needs a cache of at least {_MIN_TOKENS} tokens")
    generator = torch.Generator(device).manual_seed(0)
    angles = torch.from_numpy(np.arange(tokens)[:, None] * ROPE.pairs(DIM)[2]).to(device)
    cos, sin = angles.cos().float(), angles.sin().float()

    def array(layer: int, kind: str) -> torch.Tensor:
        alike = [source for source in sources if source.layout.kind == kind] or sources
        # Take the real layer at the same relative depth.
        source = alike[(2 * layer + 1) * len(alike) // (2 * layers)]
        x = source.unrotated()
        deviation = noise * step_for_error(DEFAULT_ERROR, spreads([source], 1)[0])
        # This is [tokens, 2, pairs], so the two channels of a RoPE pair stay together.
        pairs = as_tensor(x).to(device).unflatten(2, (2, -1)).permute(1, 2, 0, 3).flatten(2)
        rows = torch.arange(tokens, device=device)
        rows[SINKS:] = SINKS + (rows[SINKS:] - SINKS) % (len(pairs) - SINKS)
        columns = torch.arange(HEADS * DIM // 2, device=device) % pairs.shape[2]
        y = pairs[rows][..., columns].unflatten(2, (HEADS, -1)).permute(1, 2, 0, 3)
        a, b = y + deviation * torch.randn(y.shape, generator=generator, device=device)
        halves = (a * cos - b * sin, b * cos + a * sin) if kind == "keys" else (a, b)
        return torch.cat(halves, -1).bfloat16().contiguous()

    keys, values = ([array(i, kind) for i in range(layers)] for kind in ("keys", "values"))
    return KVCache(keys, values, rope=ROPE)


def stacked(cache: KVCache[torch.Tensor]) -> torch.Tensor:
    """Returns a cache as one tensor, `[2, layers, heads, tokens, dim]`."""
    arrays = [cache.array(array) for array in cache.layout().arrays]
    return torch.stack([torch.stack(arrays[0::2]), torch.stack(arrays[1::2])])


def require(holds: bool, what: str) -> None:
    """Stops the benchmark, with `what` as the reason, unless a check holds."""
    if not holds:
        raise KVCodecError(f"the benchmark's check failed, so nothing was timed: {what}")


def require_sound(cache: KVCache, data: Buffer) -> None:
    """Checks that `data` decodes to the cache with no more than about the default error."""
    worst = measure_errors(cache, data).worst_relative
    require(worst < 1.25 * DEFAULT_ERROR, f"the error is {worst}")
