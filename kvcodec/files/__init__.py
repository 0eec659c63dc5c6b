"""Caches in files, ours and other programs' (docs/files.md)."""

import importlib
from typing import TYPE_CHECKING, Any

from kvcodec.files.loading import load, save

if TYPE_CHECKING:
    from kvcodec.files.packing import compress_file
    from kvcodec.files.unpacking import decompress_file, verify_file

__all__ = ["compress_file", "decompress_file", "load", "save", "verify_file"]

_ON_DEMAND = {
    "compress_file": "packing",
    "decompress_file": "unpacking",
    "verify_file": "unpacking",
}


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:  # the readers would slow every start-up
        return getattr(importlib.import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
