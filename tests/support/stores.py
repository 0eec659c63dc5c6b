"""Small stores, and ways to damage their entries."""

import os

import torch

import kvcodec
from kvcodec import KVCache, PrefixStore
from kvcodec.store.entry import HEADER_BYTES, Entry
from support.caches import pieces_of, resealed

SPAN = 32
IDS = list(range(1000, 1256))


def opened(url, namespace="model", **options):
    return PrefixStore(url, namespace, **{"chunk_tokens": SPAN, "threads": 1} | options)


def head(cache, t1, t0=0):
    keys, values = ([x[..., t0:t1, :] for x in kind] for kind in (cache.keys, cache.values))
    return KVCache(keys, values, rope=cache.rope, start=t0)


def files(folder):
    """Of one prefix: its head first."""
    return sorted((folder / "entries").iterdir(), key=lambda path: -path.stat().st_mtime_ns)


def pages(device, fill=torch.nan):
    pool = torch.full((2, 3, 20, 16, 3, 64), fill, dtype=torch.bfloat16, device=device)
    slots = (torch.randperm(20)[:16, None] * 16 + torch.arange(16)).flatten().to(device)
    return pool.transpose(3, 4), slots


def rows(pool, slots):
    return pool[:, :, slots // 16, :, slots % 16].movedim(0, 3)


def stacked(cache):
    return torch.stack([torch.stack(cache.keys), torch.stack(cache.values)])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def forge(path, change):
    """An entry whose checksums are all right."""
    key, kvc = bytes.fromhex(path.stem), path.read_bytes()[HEADER_BYTES:]
    data = memoryview(bytearray(HEADER_BYTES) + change(kvc))
    path.write_bytes(Entry.sealed(key, data).data)


def bad_stream(kvc):
    header, pieces = pieces_of(kvc)
    pieces[1][-64:] = bytes(64)
    pieces[1][40:200] = bytes(160)
    return resealed(header, pieces)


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
    return len(kvcodec.compress(head(small, 64, 32))) + 4096
