"""Caches in fixed-width blocks, which attention reads without expanding them first."""

from kvcodec.attention.cache import QuantizedCache
from kvcodec.attention.repeat import repeat_kv
from kvcodec.attention.streams import compress, restore, to_cache
from kvcodec.attention.tiling import Tiling

__all__ = ["QuantizedCache", "Tiling", "compress", "repeat_kv", "restore", "to_cache"]
