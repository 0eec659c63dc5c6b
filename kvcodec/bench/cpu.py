"""The whole public calls on the CPU, beside zstd on the same bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import zstandard

from kvcodec.bench.timing import Result, wall_time
from kvcodec.bench.workload import require, require_sound
from kvcodec.cache import KVCache
from kvcodec.codec import compress, decompress_into
from kvcodec.tkv2.cpu import PATHS, chosen_path

SETTINGS: dict[str, dict[str, Any]] = {
    "tkv2": {},
    "tkv2 lossless": {"lossless": True},
    "tkv1": {"codec": "tkv1"},
}


def run(cache: KVCache, codecs: list[str]) -> Iterator[Result]:
    values = cache.layout().size
    result = partial(Result, f"CPU ({PATHS[chosen_path()]}): {values / 1e6:.1f}M values, {cache!r}")
    raw = torch.stack([torch.stack(cache.keys), torch.stack(cache.values or [])])
    out = torch.empty_like(raw)
    raw_bytes, out_bytes = (x.view(torch.uint8).view(-1).numpy().data for x in (raw, out))

    packed = zstandard.compress(raw_bytes, 1)
    expand = lambda: zstandard.ZstdDecompressor().stream_reader(packed).readinto(out_bytes)  # noqa: E731
    expand()
    require(torch.equal(raw, out), "zstd's round trip differs")
    calls: dict[str, Any] = {
        "compress": partial(zstandard.compress, raw_bytes, 1),
        "decompress": expand,
    }
    for way, call in calls.items():
        yield result(f"zstd level 1 {way}, 1 thread", wall_time(call), values, len(packed))

    for name, options in SETTINGS.items():
        if name.split()[0] not in codecs:
            continue
        data = compress(cache, **options)
        require_sound(cache, data)
        ways: dict[str, Any] = {
            "compress": partial(compress, cache, **options),
            "decompress_into": partial(decompress_into, data, list(out[0]), list(out[1])),
        }
        for way, call in ways.items():
            for threads, label in ((1, "1 thread"), (2, "2 threads")):
                seconds = wall_time(partial(call, threads=threads), 3 if name == "tkv1" else 9)
                yield result(f"{name} {way}, {label}", seconds, values, len(data))
