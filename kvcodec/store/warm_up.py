"""Codes a cache of zeros, so that kernels compile and unmet settings show before any real work."""

from dataclasses import replace

import numpy as np

from kvcodec import codec
from kvcodec.cache import KVCache
from kvcodec.codec.chunks import ChunkCompression, Room
from kvcodec.coding.options import CodingOptions
from kvcodec.layout import ArrayLayout
from kvcodec.runtime.arrays import Array, is_tensor
from kvcodec.store.loading import decode_keywords
from kvcodec.store.tiers.protocol import unpooled

# Zeros are far from what a profile predicts, so they need a very coarse step.
_KL = 1e6
_GPU_CHUNKS = 8  # They fill a batch, whose buffers torch's allocator then keeps.


def rehearse(like: KVCache, chunk_tokens: int, options: CodingOptions, gpu_bytes: int) -> int:
    """Saves and loads chunks shaped `like` a cache, but in one page. Returns their tokens."""

    def page(array: ArrayLayout) -> Array:
        own, shape = like.array(array), (1, array.shape[-3], 1, array.dim)
        return own.new_zeros(shape) if is_tensor(own) else np.zeros(shape, own.dtype)

    layout = like.layout()
    zeros = KVCache.assemble(replace(layout, attributes=layout.attributes._replace(start=0)), page)
    chunks = 1 if options.profile or str(zeros.keys[0].device) == "cpu" else _GPU_CHUNKS
    if options.profile:
        options = replace(options, kl=_KL, bits=None)
    slots = np.zeros(chunks * chunk_tokens, np.int64)
    compression = ChunkCompression(zeros, slots, chunk_tokens, options, known={})
    room = Room(unpooled, margin=0, gpu_bytes=gpu_bytes)
    data = list(compression.buffers(range(0, len(slots), chunk_tokens), room))
    codec.decompress_into(data, zeros.keys, zeros.values, slots=slots, **decode_keywords(options))
    return len(slots)
