"""Opens the tier that a URL names."""

import os
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from kvcodec.errors import KVCodecError, brief
from kvcodec.store.tiers.disk import DiskTier
from kvcodec.store.tiers.memory import MemoryTier
from kvcodec.store.tiers.protocol import Tier
from kvcodec.store.units import byte_count

_KNOWN = "memory://, file:///dir, redis://host:port or, for TLS, rediss://host:port"


def open_tier(url: Any, max_bytes: int | None, timeout: float, *, create: bool = True) -> Tier:
    """A path stands for its directory. No message repeats a URL, which may hold a password."""
    if isinstance(url, os.PathLike):
        return DiskTier(Path(url), max_bytes, timeout, create)
    if not isinstance(url, str) or "://" not in url or "\0" in url:
        raise KVCodecError(f"a store's url is {_KNOWN}, or a list of those")
    scheme, _, rest = url.partition("://")
    if scheme in ("redis", "rediss", "valkey", "valkeys"):
        try:
            from kvcodec.store.tiers.server import ServerTier
        except ImportError:
            raise KVCodecError("the Valkey client is missing; install the `valkey` extra") from None
        return ServerTier(scheme, rest, timeout)
    if scheme not in ("memory", "file"):
        raise KVCodecError(f"a store's url is {_KNOWN}; {brief(scheme)} is not known")
    place, _, query = rest.partition("?")
    for name, value in parse_qsl(query, keep_blank_values=True):
        if name != "max_bytes":
            raise KVCodecError(f"{scheme}:// takes only the option max_bytes, not {brief(name)}")
        max_bytes = byte_count(name, value)
    if scheme == "memory":
        if place.strip("/"):
            raise KVCodecError("memory:// takes no name: each store has its own")
        return MemoryTier(max_bytes)
    path = unquote(place, errors="surrogateescape")
    if not path.startswith("/") or "\0" in path:
        raise KVCodecError("a directory's url has an absolute path, as in file:///var/cache/kv")
    return DiskTier(Path(path), max_bytes, timeout, create)
