"""A store of compressed prompt prefixes, found by their token ids."""

from kvcodec.store.prefix_store import PrefixStore
from kvcodec.store.statistics import Statistics

__all__ = ["PrefixStore", "Statistics"]
