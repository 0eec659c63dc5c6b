"""Quantised KV caches, which attention reads without dequantising them first.

A call on a `QuantizedCache` (cache.py) goes through ops.py to cpu.py or to cuda.py. The latter
launches the kernels of gpu/attention/ as planning.py and tiling.py lay them out.
"""

from kvcodec.attention.cache import QuantizedCache
from kvcodec.attention.repeat import repeat_kv
from kvcodec.attention.streams import compress, restore, to_cache
from kvcodec.attention.tiling import Tiling

__all__ = ["QuantizedCache", "Tiling", "compress", "repeat_kv", "restore", "to_cache"]
