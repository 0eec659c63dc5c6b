"""Small stores, and ways to damage their entries."""

import gc
import os

import numpy as np
import torch

import kvcodec
from kvcodec import KVCache, PrefixStore
from kvcodec.store.entry import HEADER_BYTES, Entry
from support.caches import pieces_of, resealed

SPAN = 32
IDS = list(range(1000, 1256))


def opened(url, namespace="model", **options):
    """Opens a store with short chunks and one coding thread."""
    return PrefixStore(url, namespace, **{"chunk_tokens": SPAN, "threads": 1} | options)


def head(cache, t1, t0=0):
    """Returns positions `[t0, t1)` of a cache."""
    keys, values = ([x[..., t0:t1, :] for x in kind] for kind in (cache.keys, cache.values))
    return KVCache(keys, values, rope=cache.rope, start=t0)


def files(folder):
    """Lists a directory's entries, most recently used first, which for one prefix is in order."""
    return sorted((folder / "entries").iterdir(), key=lambda path: -path.stat().st_mtime_ns)


def live_entries():
    """Lists every entry in the process, with any that earlier tests left."""
    return [each for each in gc.get_objects() if issubclass(type(each), Entry)]


def pages(device, fill=torch.nan):
    """Returns pools of pages for the `small` cache's keys and values, and 256 scattered slots."""
    pool = torch.full((2, 3, 20, 16, 3, 64), fill, dtype=torch.bfloat16, device=device)
    slots = (torch.randperm(20)[:16, None] * 16 + torch.arange(16)).flatten().to(device)
    return pool.transpose(3, 4), slots


def rows(pool, slots):
    """Gathers the rows at `slots` into the shape that `stacked` gives."""
    return pool[:, :, slots // 16, :, slots % 16].movedim(0, 3)


def stacked(cache):
    """Returns `[keys or values, layers, heads, tokens, dim]`."""
    return torch.stack([torch.stack(cache.keys), torch.stack(cache.values)])


def flip(path):
    """Flips one bit in the middle of a file."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def forge(path, change):
    """Replaces an entry's .kvc by `change(kvc)`, and gives the entry a checksum that is right."""
    key, kvc = bytes.fromhex(path.stem), path.read_bytes()[HEADER_BYTES:]
    entry = Entry.made(key, np.frombuffer(bytearray(HEADER_BYTES) + change(kvc), np.uint8))
    entry.seal()
    path.write_bytes(entry.data)


def bad_stream(kvc):
    """Returns a .kvc whose checksums are right, but whose first stream does not decode."""
    header, pieces = pieces_of(kvc)
    pieces[1][-64:] = bytes(64)
    pieces[1][40:200] = bytes(160)
    return resealed(header, pieces)


# Each takes the path of the entry to damage, and that of another entry.
DAMAGE = {
    "a flipped bit": lambda path, other: flip(path),
    "cut short": lambda path, other: os.truncate(path, 1000),
    "empty": lambda path, other: os.truncate(path, 0),
    "huge": lambda path, other: os.truncate(path, 1 << 40),
    "a pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "another's bytes": lambda path, other: path.write_bytes(other.read_bytes()),
    "other positions": lambda path, other: forge(path, lambda _: other.read_bytes()[HEADER_BYTES:]),
    "no cache": lambda path, other: forge(path, lambda _: b""),
    "a bad stream": lambda path, other: forge(path, bad_stream),
    "other shapes": lambda path, other: forge(
        path, lambda kvc: kvcodec.compress(kvcodec.decompress(kvc, layers=[0]))
    ),
}


def chunk_bytes(small):
    """Returns about what one chunk of the `small` cache takes of a tier's budget."""
    return len(kvcodec.compress(head(small, 64, 32))) + 4096
