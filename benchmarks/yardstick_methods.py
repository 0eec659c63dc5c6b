"""A method for the yardstick of `kvcodec eval` that several benchmarks use."""

import kvcodec

CHUNK = 256


def in_chunks(**options):
    """Returns a method that compresses each chunk of a cache on its own, as a store does."""

    def method(cache):
        chunks = []
        for start in range(0, cache.tokens, CHUNK):
            keys, values = (
                [x[..., start : start + CHUNK, :] for x in xs] for xs in (cache.keys, cache.values)
            )
            chunk = kvcodec.KVCache(keys, values, rope=cache.rope, start=start)
            chunks.append(kvcodec.compress(chunk, **options))
        device = cache.keys[0].device
        back = kvcodec.decompress(chunks, device=device, profile=options.get("profile"))
        return back, 8 * sum(map(len, chunks)) / cache.layout().size

    return method
