"""Chunks that are coded together get the bytes that each would get alone."""

import numpy as np
import pytest
import torch
from support.caches import moved, real

import kvcodec
from kvcodec import CodingOptions, KVCache, KVCodecError, Rope
from kvcodec.codec.chunks import ChunkCompression, Room
from kvcodec.coding.sources import Source, sources_of
from kvcodec.container import Container
from kvcodec.store.tiers.protocol import unpooled
from kvcodec.tkv2.cpu import CpuEncoding
from kvcodec.tkv2.encoding import Mode

MARGIN = 64
SETTINGS = [{}, {"lossless": True}, {"max_error": 0.05}, {"bits": 3}, {"codec": "tkv1"}]


def cache_of(tokens, layers=2, heads=3, dim=64, dtype=torch.bfloat16, start=0):
    """Every token has its own scale, so that no two chunks are alike, and some rows are small."""
    scales = torch.linspace(1, 3, tokens)[:, None]
    scales[5::97], scales[9::131] = 0.01, 0
    keys, values = (
        [
            (real(heads, tokens, dim, skip=2 * layer + kind) * scales).to(dtype)
            for layer in range(layers)
        ]
        for kind in range(2)
    )
    values[-1] = None
    return KVCache(keys, values, rope=Rope(1e4), start=start, metadata={"model": "real"})


def alone(cache, start, size, **setting):
    rows = slice(start - cache.start, start - cache.start + size)
    chunk = KVCache.assemble(cache.layout(), lambda array: cache.array(array)[..., rows, :])
    chunk.start, chunk.metadata = start, {} if start else cache.metadata
    return kvcodec.compress(moved(chunk, "cpu"), **setting)


def together(cache, starts, size, slots=None, gpu_bytes=1 << 30, allocate=unpooled, **setting):
    chunks = ChunkCompression(cache, slots, size, CodingOptions(**setting), known={})
    buffers = chunks.buffers(starts, Room(allocate, MARGIN, gpu_bytes))
    return [buffer[MARGIN:].tobytes() for buffer in buffers]


def paged(cache):
    slots = torch.randperm(cache.tokens)

    def pool(array):
        rows = cache.array(array).transpose(0, 1)[slots.argsort().to(cache.keys[0].device)]
        return rows.unflatten(0, (-1, 2)).transpose(1, 2)

    return KVCache.assemble(cache.layout(), pool), slots


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
@pytest.mark.parametrize("in_pages", [False, True], ids=["rows", "pages"])
@pytest.mark.parametrize(("size", "origin"), [(256, 0), (2, 0), (48, 70_000), (1300, 0)])
def test_each_chunk_has_the_bytes_of_compress(device, setting, in_pages, size, origin):
    if size == 2 and "bits" in setting:
        setting = {"error": 0.3}  # So few tokens cannot pay for their tables.
    count = 3 if device == "cpu" else 12
    cache = moved(cache_of(count * size + 10, start=origin), device)
    starts = [origin + size * chunk for chunk in range(count) if chunk not in (1, 7)]
    expected = [alone(cache, start, size, **setting) for start in starts]
    source, slots = paged(cache) if in_pages else (cache, None)
    # These allow one batch, a few chunks in each, and not even one chunk.
    for gpu_bytes in (1 << 30, 5000 * size + 150_000, 0) if device == "cuda" else (0,):
        assert together(source, starts, size, slots, gpu_bytes, **setting) == expected


def test_the_job_table_of_a_batch_codes_each_chunk_as_if_alone():
    """The C code runs the table that the GPU gets."""

    class Batch(CpuEncoding):
        def _measure(self, jobs):
            self.jobs.table[:] = self.jobs_at(starts, origin=0)
            super()._measure(jobs)

    cache, starts = cache_of(1200), [0, 900, 300]
    _, whole = sources_of(cache, None)
    stored = [Container(alone(cache, start, 300)) for start in starts]
    arrays = stored[0].header.layout.arrays
    sources = [Source(array, own.array, None) for array, own in zip(arrays, whole, strict=True)]
    runs = Batch(sources, Mode(1024, chunks=3), threads=1).coded_runs(CodingOptions().setting)
    expected = [each.pieces(0, len(each.sizes)).tobytes() for each in stored]
    assert b"".join(run.data.tobytes() for run in runs) == b"".join(expected)


@pytest.mark.parametrize("setting", [{"lossless": True}, {"max_error": 1e-3}], ids=str)
def test_a_chunk_that_does_not_shrink_leaves_its_neighbours_right(device, setting):
    cache, starts = cache_of(8 * 256), range(0, 8 * 256, 256)
    noise = torch.randint(-(2**15), 2**15, (3, 256, 64), dtype=torch.int16).view(torch.bfloat16)
    cache.keys[1][:, 512:768] = noise if "lossless" in setting else 1000 * torch.randn(3, 256, 64)
    expected = [alone(cache, start, 256, **setting) for start in starts]
    assert together(moved(cache, device), starts, 256, gpu_bytes=3 << 20, **setting) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float8_e4m3fn])
def test_more_arrays_than_one_launch_carries(dtype):
    cache, starts = cache_of(5 * 64, layers=260, heads=1, dim=32, dtype=dtype), range(0, 320, 64)
    expected = [alone(cache, start, 64) for start in starts]
    assert together(moved(cache, "cuda"), starts, 64, gpu_bytes=25 << 20) == expected


def test_chunks_before_a_nan_are_given_and_then_it_is_refused(device):
    cache = cache_of(1024)
    cache.values[0][1, 600, 3] = torch.nan
    chunks = ChunkCompression(moved(cache, device), None, 256, CodingOptions(), known={})
    buffers = chunks.buffers(range(0, 1024, 256), Room(unpooled, 0, 1 << 30))
    assert [next(buffers).tobytes() for _ in range(2)] == [alone(cache, t, 256) for t in (0, 256)]
    with pytest.raises(KVCodecError, match="NaN or infinity in layer 0, head 1, token 88"):
        next(buffers)


def test_a_slot_beyond_the_pages_is_refused(device):
    source, slots = paged(moved(cache_of(1024), device))
    slots[900] = 5000
    with pytest.raises(KVCodecError, match="slot"):
        together(source, range(0, 1024, 256), 256, slots.to(device), gpu_bytes=1 << 20)


@pytest.mark.parametrize("room", [0, 1, 4, 5])
def test_it_ends_at_the_first_chunk_without_room(device, room):
    cache, starts, left = cache_of(8 * 256), range(0, 8 * 256, 256), iter(range(room))

    def allocate(size):
        return None if next(left, None) is None else np.empty(size, np.uint8)

    given = together(moved(cache, device), starts, 256, gpu_bytes=1 << 20, allocate=allocate)
    assert given == [alone(cache, start, 256) for start in starts[:room]]


@pytest.mark.gpu
def test_a_known_header_is_used_only_for_its_like():
    cache = moved(cache_of(512), "cuda")
    other_rope = KVCache(cache.keys, cache.values, rope=Rope(5e5))
    for data in (
        alone(cache, 256, 256),
        alone(cache, 256, 256, error=0.1),
        alone(other_rope, 256, 256),
        alone(cache_of(512, dtype=torch.float16), 256, 256),
        alone(cache, 0, 256),
    ):
        known = {256: Container(data).header}
        chunks = ChunkCompression(cache, None, 256, CodingOptions(), known)
        (buffer,) = chunks.buffers([256], Room(unpooled, 0, 1 << 30))
        assert buffer.tobytes() == alone(cache, 256, 256)
