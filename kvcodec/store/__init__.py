"""Stores of compressed prompt prefixes, in memory, in a directory or on a server.

`ChunkStore` saves, finds and loads chunks by their hashes, and `PrefixStore` names them by token
ids instead. Beneath them, `keys` names the entries, `saving` and `loading` turn caches into entries
and back, `windows` does both for sliding windows, and `stack` moves entries to and from the
`tiers`. `upkeep` serves the `kvcodec store` command.
"""

from kvcodec.store.chunk_store import ChunkStore
from kvcodec.store.prefix_store import PrefixStore
from kvcodec.store.statistics import Statistics

__all__ = ["ChunkStore", "PrefixStore", "Statistics"]
