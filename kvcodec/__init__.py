"""Makes a transformer's KV cache small, and brings it back fast. The default is lossy."""

from typing import TYPE_CHECKING

from kvcodec import rope_search, tkv1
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
from kvcodec.codec.planning import Plan
from kvcodec.coding.options import CodingOptions
from kvcodec.container.describe import Info, info
from kvcodec.errors import KVCodecError
from kvcodec.files import load, save
from kvcodec.rope import Rope
from kvcodec.store import PrefixStore

if TYPE_CHECKING:
    from kvcodec.calibration import calibrate
    from kvcodec.profile import Profile

__version__ = "0.2.0"
__all__ = [
    "CodingOptions",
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
    "rope_search",
    "save",
    "tkv1",
    "verify",
]


def __getattr__(name: str) -> object:
    if name in ("Profile", "calibrate"):  # only on demand, since they import torch
        from kvcodec import profile

        return getattr(profile, name)
    raise AttributeError(f"module 'kvcodec' has no attribute {name!r}")
