"""Decoding on the GPU, beside copying the uncompressed cache there."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from kvcodec.bench.timing import Result, gpu_time, wall_time
from kvcodec.bench.workload import require, require_default_error
from kvcodec.cache import KVCache
from kvcodec.codec import compress, decompress, decompress_into, plan
from kvcodec.quality import measure_errors
from kvcodec.tkv1.coder import LANE_CH

LANE_WIDTHS = (128, 64, 32, 16, 8)


def run(cache: KVCache, device: str) -> Iterator[Result]:
    with torch.cuda.device(device):
        layout = cache.layout()
        section = f"{torch.cuda.get_device_name()}: {layout.size / 1e6:.1f}M values, {cache!r}"
        for name, seconds, size in _measurements(cache):
            yield Result(section, name, seconds, layout.size, size)


def _measurements(cache: KVCache) -> Iterator[tuple[str, float, int | None]]:
    raw = torch.stack([torch.stack(cache.keys), torch.stack(cache.values or [])])
    host = torch.empty_like(raw, device="cpu", pin_memory=True).copy_(raw)
    out = torch.empty_like(raw)
    keys, values = (list(kind) for kind in out)
    yield "raw bf16 from pinned memory", gpu_time(partial(out.copy_, host, non_blocking=True)), None

    on_host = KVCache(host[0], host[1], rope=cache.rope)
    for width in sorted(LANE_WIDTHS, key=lambda width: width != LANE_CH):
        data = _pinned(compress(on_host, codec="tkv1", lane_ch=width))
        ready = plan(data)
        out.fill_(torch.nan)
        ready.run(keys, values)
        ready.check()
        _require_right(cache, data, out, thorough=width == LANE_CH)
        seconds = gpu_time(partial(ready.run, keys, values))
        yield f"tkv1 decode with RoPE into bf16, {width} channels a lane", seconds, len(data)
        if width == LANE_CH:
            yield "  decode only", gpu_time(partial(ready.run, decode_only=True)), None
            planning = partial(plan, data, verify=False)
            yield "  plan, with the upload but no checksums", wall_time(planning), None
            whole = partial(decompress_into, data, keys, values, verify=False)
            yield "  decompress_into from pinned memory, verify=False", wall_time(whole), None
        ready.check()


def _pinned(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()


def _require_right(cache: KVCache, data: Any, out: Any, thorough: bool) -> None:
    last = decompress(data, layers=[len(cache.keys) - 1])
    expected = torch.stack([*last.keys, *(last.values or [])])
    require(torch.equal(out[:, -1].cpu(), expected), "the GPU and the CPU differ")
    require(bool(out.isfinite().all()), "some values were not written")
    if thorough:
        require_default_error(measure_errors(cache, data))
