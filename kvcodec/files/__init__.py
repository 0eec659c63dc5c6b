"""Reads and writes caches in files: .kvc, and those of other programs (docs/files.md).

`formats` picks a module in readers/, which says where the cache's arrays lie in the file's bytes.
`packing` codes those in place, and keeps all other bytes in a frame (`frames`). `unpacking` writes
both back to where they were.
"""

import importlib
from typing import TYPE_CHECKING

from kvcodec.files.loading import load, save

if TYPE_CHECKING:
    from kvcodec.files.packing import compress_file
    from kvcodec.files.unpacking import decompress_file, verify_file

__all__ = ["compress_file", "decompress_file", "load", "save", "verify_file"]


def __getattr__(name: str) -> object:
    if name in __all__:  # Importing the readers would slow every start-up.
        module = "packing" if name == "compress_file" else "unpacking"
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
