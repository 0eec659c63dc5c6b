"""`compress`, `decompress` and `plan`: they pick a coder and a device, and run them."""

from kvcodec.codec.calls import (
    compress,
    compress_into,
    decompress,
    decompress_into,
    max_size,
    plan,
    verify,
)

__all__ = [
    "compress",
    "compress_into",
    "decompress",
    "decompress_into",
    "max_size",
    "plan",
    "verify",
]
