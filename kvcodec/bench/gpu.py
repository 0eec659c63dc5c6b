"""Coding on the GPU, beside copying the uncompressed cache across the bus."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from kvcodec.bench.timing import Result, gpu_memory, gpu_time, wall_time
from kvcodec.bench.workload import require, require_sound
from kvcodec.cache import KVCache
from kvcodec.codec import compress, compress_into, decompress, decompress_into, plan
from kvcodec.codec.compression import Compression
from kvcodec.tkv1.coder import LANE_CH

LANE_WIDTHS = (128, 64, 32, 16, 8)
PAGE_SIZE, CHUNK = 16, 256


def run(cache: KVCache, device: str, codecs: list[str]) -> Iterator[Result]:
    with torch.cuda.device(device):
        bench = _Bench(cache)
        yield from bench.raw_copies()
        if "tkv2" in codecs:
            yield from bench.tkv2("tkv2", {})
            yield from bench.chunk()
            yield from bench.tkv2("tkv2 lossless", {"lossless": True})
        if "tkv1" in codecs:
            yield from bench.tkv1()


class _Bench:
    def __init__(self, cache: KVCache) -> None:
        self.cache, self.values = cache, cache.layout().size
        self.section = f"{torch.cuda.get_device_name()}: {self.values / 1e6:.1f}M values, {cache!r}"
        raw = torch.stack([torch.stack(cache.keys), torch.stack(cache.values or [])])
        self.host = torch.empty_like(raw, device="cpu", pin_memory=True).copy_(raw)
        _, layers, heads, tokens, dim = raw.shape
        pages = -(-tokens // PAGE_SIZE)
        # As engines have them: a page's tokens outermost, and a sequence's pages scattered.
        self.pool = raw.new_empty(2, layers, pages, PAGE_SIZE, heads, dim).transpose(3, 4)
        self.pages = [list(kind) for kind in self.pool]
        slots = torch.randperm(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
        self.slots = slots.flatten()[:tokens].cuda()

    def result(self, name: str, seconds: float, **rest: Any) -> Result:
        return Result(self.section, name, seconds, **{"values": self.values} | rest)

    def whole_call(self, name: str, call: Callable[[], object]) -> Result:
        return self.result(name, wall_time(call, 9), memory=gpu_memory(call) / self.host.nbytes)

    def raw_copies(self) -> Iterator[Result]:
        raw = self.host.cuda()
        yield self.result(
            "raw bf16, pinned memory to GPU", wall_time(partial(raw.copy_, self.host))
        )
        yield self.result(
            "raw bf16, GPU to pinned memory", wall_time(partial(self.host.copy_, raw))
        )

    def decoding(self, name: str, data: Any, decode_only: bool = True) -> Iterator[Result]:
        ready = plan(data)
        paged = partial(ready.run, *self.pages, slots=self.slots)
        self.require_restored(data, paged)
        yield self.result(name, gpu_time(paged), size=len(data))
        if decode_only:
            yield self.result("  decode only", gpu_time(partial(ready.run, decode_only=True)))
        ready.check()

    def require_restored(self, data: Any, restore: Callable[[], object]) -> None:
        """Holds the first and last layers against the CPU, and looks for rows that were missed."""
        self.pool.fill_(torch.nan)
        restore()
        layers = sorted({0, len(self.cache.keys) - 1})
        expected = decompress(data, layers=layers)
        slots = self.slots[: expected.tokens]
        rows = self.pool[:, :, slots // PAGE_SIZE, :, slots % PAGE_SIZE].movedim(0, 3)
        stacked = torch.stack([torch.stack(expected.keys), torch.stack(expected.values or [])])
        require(torch.equal(rows[:, layers].cpu(), stacked), "the GPU and the CPU differ")
        require(bool(rows.isfinite().all()), "some rows were not written")

    def tkv2(self, name: str, options: dict[str, Any]) -> Iterator[Result]:
        pinned = torch.empty(self.host.nbytes + (1 << 20), dtype=torch.uint8, pin_memory=True)
        data = pinned[: compress_into(pinned, self.cache, **options)]
        require_sound(self.cache, data)
        yield from self.decoding(f"{name} decode into bf16 pages", data)
        compression = Compression(self.cache, **options)
        seconds = gpu_time(lambda: sum(sum(run.sizes) for run in compression.coding()[1]))
        yield self.result("  encode, with statistics, compaction and checksums", seconds)
        save = partial(compress_into, pinned.cuda(), self.cache, **options)
        yield self.whole_call("  compress_into GPU memory", save)
        save = partial(compress_into, pinned, self.cache, **options)
        yield self.whole_call("  compress_into pinned memory", save)
        for verify in (False, True):
            restore = partial(decompress_into, data, *self.pages, slots=self.slots, verify=verify)
            self.require_restored(data, restore)
            yield self.whole_call(f"  decompress_into from pinned memory, {verify=}", restore)

    def chunk(self) -> Iterator[Result]:
        host = self.host[..., :CHUNK, :].contiguous().pin_memory()
        raw, values, slots = host.cuda(), host.numel(), self.slots[:CHUNK]
        data = _pinned(compress(KVCache(raw[0], raw[1], rope=self.cache.rope)))
        restore = partial(decompress_into, data, *self.pages, slots=slots, verify=False)
        self.require_restored(data, restore)
        name = f"one chunk of {len(slots)} tokens, raw bf16 from pinned memory"
        yield self.result(name, wall_time(partial(raw.copy_, host), 99), values=values)
        name = "  tkv2 decompress_into from pinned memory, verify=False"
        yield self.result(name, wall_time(restore, 99), values=values, size=len(data))

    def tkv1(self) -> Iterator[Result]:
        on_host = KVCache(self.host[0], self.host[1], rope=self.cache.rope)
        for width in sorted(LANE_WIDTHS, key=lambda width: width != LANE_CH):
            data = _pinned(compress(on_host, codec="tkv1", lane_ch=width))
            name = f"tkv1 decode into bf16 pages, {width} channels a lane"
            yield from self.decoding(name, data, decode_only=width == LANE_CH)
            if width == LANE_CH:
                planning = wall_time(partial(plan, data, verify=False))
                yield self.result("  plan, with the upload but no checksums", planning)


def _pinned(data: bytes) -> Any:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()
