"""Codes a cache of noise, so that kernels compile and unmet settings show before any real work."""

from dataclasses import replace

import numpy as np

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.codec.chunks import ChunkCompression, Room
from kvcodec.coding.destinations import new_tensor
from kvcodec.coding.options import CodingOptions
from kvcodec.layout import ArrayLayout
from kvcodec.runtime.arrays import Array, device_of, is_tensor
from kvcodec.store.groups import without_tokens
from kvcodec.store.loading import decode_keywords
from kvcodec.store.tiers.protocol import unpooled

# Noise is far from what a profile predicts, so it needs a very coarse step.
_KL = 1e6
_PAGE_TOKENS = 2  # With one, the cache would be constant, and `mix` would leave it to TKV2.
_GPU_CHUNKS = 8  # They fill a batch, whose buffers torch's allocator then keeps.


def rehearse(like: KVCache, chunk_tokens: int, options: CodingOptions, gpu_bytes: int) -> int:
    """Saves and loads chunks shaped `like` a cache, but in one page. Returns their tokens."""

    def page(array: ArrayLayout) -> Array:
        own, shape = like.array(array), (1, array.shape[-3], _PAGE_TOKENS, array.dim)
        values = random.standard_normal(shape, np.float32)
        return own.new_tensor(values) if is_tensor(own) else values.astype(own.dtype)

    layout, random = like.layout(), np.random.default_rng(0)
    noise = KVCache.assemble(replace(layout, attributes=layout.attributes._replace(start=0)), page)
    chunks = 1 if str(noise.keys[0].device) == "cpu" else _GPU_CHUNKS
    if options.profile:
        options = replace(options, kl=_KL, bits=None)
    slots = np.arange(chunks * chunk_tokens) % _PAGE_TOKENS
    compression = ChunkCompression(noise, slots, chunk_tokens, options, known={})
    room = Room(unpooled, margin=0, gpu_bytes=gpu_bytes)
    data = list(compression.buffers(range(0, len(slots), chunk_tokens), room))
    codec.decompress_into(data, noise.keys, noise.values, slots=slots, **decode_keywords(options))
    if arrays := like.exact_layouts():  # Their number decides which kernels are compiled.
        device = device_of(noise.keys[0])
        for kind in {array.kind for array in arrays}:
            own = {
                a.name: new_tensor(a.shape, a.dtype, device).zero_()
                for a in arrays
                if a.kind == kind
            }
            if (coded := without_tokens(room, options.threads, states=own)) is not None:
                codec.decompress(coded, device=device, threads=options.threads)
    return len(slots)
