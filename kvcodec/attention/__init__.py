"""Quantised KV caches, which attention reads without dequantising them first.

A `QuantizedCache` (cache.py) owns its memory. Its calls go through ops.py to cpu.py or to cuda.py,
which launches the kernels of gpu/attention/ as planning.py and tiling.py lay them out. A
`PagedCache` (paged.py) works in a serving engine's pages, through paged_cpu.py or paged_cuda.py.
"""

from kvcodec.attention.cache import QuantizedCache
from kvcodec.attention.paged import PagedCache
from kvcodec.attention.pages import PAGE_LAYOUT_VERSION, RaggedBatch
from kvcodec.attention.repeat import repeat_kv
from kvcodec.attention.streams import compress, restore, to_cache
from kvcodec.attention.tiling import Tiling

__all__ = [
    "PAGE_LAYOUT_VERSION",
    "PagedCache",
    "QuantizedCache",
    "RaggedBatch",
    "Tiling",
    "compress",
    "repeat_kv",
    "restore",
    "to_cache",
]
