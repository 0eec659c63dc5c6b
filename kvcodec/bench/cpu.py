"""Times the whole public calls on the CPU, beside zstd on the same bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import zstandard

from kvcodec.bench.timing import Result, wall_time
from kvcodec.bench.workload import require, require_sound, stacked
from kvcodec.cache import KVCache
from kvcodec.codec import compress, decompress_into
from kvcodec.coding.options import CodingOptions
from kvcodec.tkv2.cpu import PATHS, chosen_path

_THREADS = {1: "1 thread", 2: "2 threads"}
_SETTINGS = {
    "tkv2": CodingOptions(),
    "tkv2 lossless": CodingOptions(lossless=True),
    "tkv1": CodingOptions(codec="tkv1"),
}


def run(cache: KVCache[torch.Tensor], codecs: Sequence[str]) -> Iterator[Result]:
    values = cache.layout().size
    section = f"CPU ({PATHS[chosen_path()]}): {values / 1e6:.1f}M values, {cache!r}"
    result = partial(Result, section, values=values)
    raw = stacked(cache)
    out = torch.empty_like(raw)
    raw_bytes, out_bytes = (x.view(torch.uint8).view(-1).numpy().data for x in (raw, out))

    def unpack() -> None:
        zstandard.ZstdDecompressor().stream_reader(packed).readinto(out_bytes)

    pack = partial(zstandard.compress, raw_bytes, level=1)
    packed = pack()
    unpack()
    require(torch.equal(raw, out), "zstd's round trip differs")
    yield result("zstd level 1 compress, 1 thread", wall_time(pack), size=len(packed))
    yield result("zstd level 1 decompress, 1 thread", wall_time(unpack), size=len(packed))

    for name, options in _SETTINGS.items():
        if options.codec not in codecs:
            continue
        data = compress(cache, options)
        require_sound(cache, data)
        repeats = 3 if options.codec == "tkv1" else 9  # TKV1 is far slower.
        for threads, label in _THREADS.items():
            save = partial(compress, cache, replace(options, threads=threads))
            yield result(f"{name} compress, {label}", wall_time(save, repeats), size=len(data))
        for threads, label in _THREADS.items():
            restore = partial(decompress_into, data, list(out[0]), list(out[1]), threads=threads)
            yield result(
                f"{name} decompress_into, {label}", wall_time(restore, repeats), size=len(data)
            )
