"""Makes a transformer's KV cache small, and brings it back fast. The default is lossy."""

from typing import TYPE_CHECKING, Any

from kvcodec import tkv1
from kvcodec.cache import KVCache
from kvcodec.codec import (
    compress,
    compress_into,
    decompress,
    decompress_into,
    max_size,
    plan,
    verify,
)
from kvcodec.describe import Info, info
from kvcodec.errors import KVCodecError
from kvcodec.files import load, save
from kvcodec.planning import Plan
from kvcodec.rope import Rope
from kvcodec.store import PrefixStore

if TYPE_CHECKING:
    from kvcodec.profile import Profile, calibrate

__version__ = "0.2.0"
__all__ = [
    "Info",
    "KVCache",
    "KVCodecError",
    "Plan",
    "PrefixStore",
    "Profile",
    "Rope",
    "calibrate",
    "compress",
    "compress_into",
    "decompress",
    "decompress_into",
    "info",
    "load",
    "max_size",
    "plan",
    "save",
    "tkv1",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name in ("Profile", "calibrate"):  # only on demand, since they import torch
        from kvcodec import profile

        return getattr(profile, name)
    raise AttributeError(f"module 'kvcodec' has no attribute {name!r}")
