"""Writes this folder's files with the installed mlx-lm, from the sample's keys and values."""

from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx_lm.models import cache

HERE = Path(__file__).parent
SAMPLE = mx.load(str(HERE.parents[3] / "samples/smollm2-135m.safetensors"))


def filled(layer, number):
    """With 10 tokens at once, then 30 one by one."""
    layer.step = 16
    for first, end in [(0, 10), *((token, token + 1) for token in range(10, 40))]:
        arrays = (SAMPLE[f"layers.{number}.{kind}"] for kind in ("keys", "values"))
        layer.update_and_fetch(*(x[None, :1, first:end] for x in arrays))
    return layer


CACHES = {
    "plain": [cache.KVCache(), cache.RotatingKVCache(24), cache.RotatingKVCache(64, keep=4)],
    "mixed": [cache.RotatingKVCache(24, keep=4), cache.QuantizedKVCache(), cache.KVCache()],
}
for name, layers in CACHES.items():
    path = HERE / f"{name}-{mlx_lm.__version__}.safetensors"
    cache.save_prompt_cache(str(path), list(map(filled, layers, range(3))), {"model": "SmolLM2"})
