"""Data and comparisons that the tests share."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch

import kvcodec
from kvcodec import KVCache, container

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "samples/smollm2-135m.safetensors"
VECTORS = ROOT / "tests/data/vectors"
INDEX = json.loads((VECTORS / "index.json").read_text())
CODECS = ["tkv2", "tkv1"]


def vector(name):
    path = VECTORS / name
    return path.read_bytes() if path.suffix == ".tkv" else np.load(path)


@cache
def _real_values():
    pool = torch.cat(kvcodec.load(SAMPLE).values[4:])[:, 4:].float().transpose(0, 1).flatten(1)
    return (pool - pool.mean(0)) / pool.std(0)


def real(*shape, skip=0):
    """f32 `[..., tokens, dim]` of a real model's values, with a spread near 1."""
    *heads, tokens, dim = shape
    pool = _real_values()
    columns = (skip + torch.arange(int(np.prod(heads)) * dim)) % pool.shape[1]
    x = pool[:tokens, columns][torch.arange(tokens) % len(pool)]
    return x.reshape(tokens, *heads, dim).movedim(0, -2).contiguous()


def rotated(x, rope, start=0):
    return torch.from_numpy(rope.rotate(x.double().numpy(), start=start)).float()


def arrays(cache):
    return [cache.array(array) for array in cache.layout().arrays]


def moved(cache, device):
    return KVCache.assemble(cache.layout(), lambda array: cache.array(array).to(device))


def round_trip(cache, device, **options):
    """Compresses and decompresses on `device`, and brings the result to the CPU."""
    data = kvcodec.compress(moved(cache, device), **options)
    return moved(kvcodec.decompress(data, device=device), "cpu")


def rms(a, b):
    return (a.double().cpu() - b.double().cpu()).square().mean().sqrt().item()


def same_bits(a, b):
    def bits(x):
        return x.cpu().reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)

    return a.dtype == b.dtype and a.shape == b.shape and torch.equal(bits(a), bits(b))


def assert_same(a, b):
    assert a.layout().to_json() == b.layout().to_json()
    assert all(map(same_bits, arrays(a), arrays(b)))


def pieces_of(data):
    stored = container.Container(data)
    count = len(stored.bounds) - 1
    return stored.header, [bytearray(stored.pieces(i, i + 1)) for i in range(count)]


def resealed(header, pieces):
    """A .kvc whose checksums are right, whatever the pieces hold."""
    sizes, sums = list(map(len, pieces)), [container.checksum(bytes(p)) for p in pieces]
    return header.front(sizes, sums) + b"".join(pieces)
