"""Hashes whole files, to compare one with what it was, or with what a .kvc restores."""

from functools import partial
from typing import BinaryIO

import xxhash

_READ_BYTES = 1 << 20


def digest_of(file: BinaryIO) -> bytes:
    """Returns the hash of all bytes of a seekable file."""
    file.seek(0)
    digest = xxhash.xxh3_128()
    for part in iter(partial(file.read, _READ_BYTES), b""):
        digest.update(part)
    return digest.digest()
