"""The places that hold a store's entries, with one module for each, and the URLs that name them.

To add a tier, subclass `protocol.Tier` in a new module, or `protocol.SharedTier` if its entries
outlive the process, and give it a scheme in `open_tier`.
"""

import os
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from kvcodec.errors import KVCodecError, brief
from kvcodec.store.tiers.disk import DiskTier
from kvcodec.store.tiers.memory import MemoryTier
from kvcodec.store.tiers.protocol import Tier
from kvcodec.store.tiers.s3 import S3Tier
from kvcodec.store.tiers.server import ServerTier
from kvcodec.store.units import byte_count

_KNOWN = "memory://, file:///dir, redis://host:port (rediss:// for TLS) or s3://bucket/prefix"
_DELIMITERS = ":/?@,&=+%"  # Any other character in a URL stands for itself.


def open_tier(url: object, max_bytes: int | None, timeout: float, *, create: bool = True) -> Tier:
    """Opens the tier that a URL names. A path object names a directory.

    No message repeats a URL, since it may hold a password. Without `create`, a directory must
    already be a store's.
    """
    if isinstance(url, os.PathLike):
        return DiskTier(Path(url), max_bytes, timeout, create=create)
    if not isinstance(url, str) or "://" not in url or "\0" in url:
        raise KVCodecError(f"a store's url is {_KNOWN}, or a list of those")
    scheme, _, rest = url.partition("://")
    # Unquoted, a `#`, bracket or tab in a password or a path would be cut off, refused or dropped.
    parts = urlsplit("//" + quote(rest, _DELIMITERS, errors="surrogateescape"), scheme)
    query = parse_qsl(parts.query, keep_blank_values=True, errors="surrogateescape")
    if scheme in ("redis", "rediss", "valkey", "valkeys"):
        return ServerTier(parts, query, timeout)
    if scheme == "s3":
        return S3Tier(parts, query, timeout)
    if scheme not in ("memory", "file"):
        raise KVCodecError(f"a store's url is {_KNOWN}; {brief(scheme)} is not known")
    for name, value in query:
        if name != "max_bytes":
            raise KVCodecError(f"{scheme}:// takes only the option max_bytes, not {brief(name)}")
        max_bytes = byte_count(name, value)
    path = unquote(parts.netloc + parts.path, errors="surrogateescape")
    if scheme == "memory":
        if path.strip("/"):
            raise KVCodecError("memory:// takes no name: each store has its own")
        return MemoryTier(max_bytes)
    if not path.startswith("/") or "\0" in path:
        raise KVCodecError("a directory's url has an absolute path, as in file:///var/cache/kv")
    return DiskTier(Path(path), max_bytes, timeout, create=create)
