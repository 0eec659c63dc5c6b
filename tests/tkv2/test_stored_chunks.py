"""Chunks that are gathered into stored pieces, without an attempt to code them."""

import pytest
import torch

import kvcodec
from kvcodec import KVCache, KVCodecError
from kvcodec.codec.chunks import ChunkCompression, Room
from kvcodec.coding.outputs import BufferOutput
from kvcodec.coding.sources import sources_of
from kvcodec.container import Container, Run, write
from kvcodec.store.tiers.protocol import unpooled
from kvcodec.tkv2.cuda_stored import Incompressible, StoredChunks

ORIGIN = 7800
POOLS = [(torch.bfloat16, 3, 23), (torch.float8_e4m3fn, 1, 47), (torch.float32, 2, 8)]


def noise(tokens, device):
    """Returns pools of random bits in a padded order, and their slots. Two layers share a map."""
    pages, seeded = tokens // 2 + 1, torch.Generator().manual_seed(0)
    pools = [
        torch.randint(256, (pages, 2, heads, 2, dim * dtype.itemsize), generator=seeded)
        .to(device, torch.uint8)[:, 1]
        .view(dtype)
        for dtype, heads, dim in POOLS
    ]
    first, second = (torch.randperm(2 * pages, generator=seeded)[:tokens] for _ in range(2))
    return KVCache(pools, None, start=ORIGIN), [first, second, first]


def compressed(cache, slots, start, size):
    part = KVCache([pool.cpu() for pool in cache.keys], None, start=start)
    own = [each[start - ORIGIN :][:size] for each in slots]
    return kvcodec.compress(part, slots=own, lossless=True)


def bits(data):
    return [keys.view(torch.uint8).tolist() for keys in kvcodec.decompress(data).keys]


def gathered_on_the_cpu(cache, slots, starts, headers):
    chunks = StoredChunks(headers[0], sources_of(cache, slots)[1], starts)
    out = torch.zeros(len(starts), sum(chunks.sizes), dtype=torch.uint8)
    chunks.gather(0, out[:2])
    chunks.gather(2, out[2:])
    for header, row in zip(headers, out, strict=True):
        buffer = unpooled(header.front_bytes + len(row))
        pieces = [piece.numpy().tobytes() for piece in row.split(chunks.sizes)]
        write(BufferOutput(buffer), header, [Run.of(pieces)])
        yield buffer.tobytes()


@pytest.mark.parametrize("size", [3, 256, 1300])
def test_chunks_keep_their_bits_and_are_those_that_the_encoder_ends_up_with(size, device):
    cache, slots = noise(5 * size, device)
    starts = [ORIGIN + size * chunk for chunk in (0, 1, 3, 4)]
    expected = [compressed(cache, slots, start, size) for start in starts]
    headers = [Container(each).header for each in expected]
    for gpu_bytes in (1 << 30, 1200 * size, 0) if device == "cuda" else (0,):
        if device == "cuda":
            chunks = ChunkCompression(cache, slots, size, Incompressible(), known={})
            found = [
                each.tobytes() for each in chunks.buffers(starts, Room(unpooled, 0, gpu_bytes))
            ]
        else:
            found = list(gathered_on_the_cpu(cache, slots, starts, headers))
        assert list(map(bits, found)) == list(map(bits, expected))
        if size <= headers[0].piece_tokens:  # The encoder keeps the table of a longer array.
            assert found == expected


@pytest.mark.parametrize("slot", [-1, 10**6])
def test_a_slot_that_does_not_exist_is_refused(slot):
    cache, slots = noise(8, "cpu")
    header = Container(compressed(cache, slots, ORIGIN, 4)).header
    _, sources = sources_of(cache, slots)
    sources[1].own_slots.array[5] = slot
    StoredChunks(header, sources, [ORIGIN])
    with pytest.raises(KVCodecError, match="slot"):
        StoredChunks(header, sources, [ORIGIN + 4])
