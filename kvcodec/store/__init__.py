"""Stores of compressed prompt prefixes, in memory, a directory, a server or a bucket.

`ChunkStore` saves, finds and loads chunks by their hashes, and `PrefixStore` names them by token
ids instead. Beneath them, `keys` names the entries, `saving` and `loading` turn caches into entries
and back, and `windows` does both for sliding windows. `stack` reads entries from the `tiers`, and
`writing` hands entries to them. `background` runs `put_async`, `explaining` tells why a
prompt misses, and `monitor` takes the metrics. `catalogue`, `copying` and `upkeep` serve the
`kvcodec store` command. `profile_keeper` leaves a copy of the profile beside the entries, and
`stored_profiles` reads such copies back.
"""

from kvcodec.store.background import PendingPut
from kvcodec.store.chunk_store import ChunkStore
from kvcodec.store.explaining import Explanation
from kvcodec.store.keys import TenantSalt
from kvcodec.store.prefix_store import PrefixStore
from kvcodec.store.statistics import Statistics
from kvcodec.store.stored_profiles import stored_profile

__all__ = [
    "ChunkStore",
    "Explanation",
    "PendingPut",
    "PrefixStore",
    "Statistics",
    "TenantSalt",
    "stored_profile",
]
