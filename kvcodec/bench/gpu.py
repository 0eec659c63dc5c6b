"""Times coding on the GPU, beside copying the uncompressed cache across the bus."""

import mmap
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from kvcodec.bench.kernel_time import kernel_time
from kvcodec.bench.timing import Call, Result, gpu_memory, gpu_time, wall_time
from kvcodec.bench.workload import require, require_sound, stacked
from kvcodec.cache import KVCache
from kvcodec.codec import compress, compress_into, decompress, decompress_into, plan
from kvcodec.codec.compression import Compression
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.tkv1.steps import LANE_CH

LANE_WIDTHS = (128, 64, 32, 16, 8)
PAGE_SIZE, CHUNK = 16, 256  # in tokens


def run(cache: KVCache[torch.Tensor], device: str, codecs: Sequence[str]) -> Iterator[Result]:
    with torch.cuda.device(device):
        bench = GpuBench(cache)
        yield from bench.raw_copies()
        if "tkv2" in codecs:
            yield from bench.tkv2("tkv2", lossless=False)
            yield from bench.chunk()
            yield from bench.tkv2("tkv2 lossless", lossless=True)
        if "tkv1" in codecs:
            yield from bench.tkv1()


class GpuBench:
    """A cache on the GPU, its raw copy in pinned memory, and a pool of pages to decode into."""

    def __init__(self, cache: KVCache[torch.Tensor]) -> None:
        self.cache, raw = cache, stacked(cache)
        section = f"{torch.cuda.get_device_name()}: {raw.numel() / 1e6:.1f}M values, {cache!r}"
        self.result = partial(Result, section, values=raw.numel())
        self.host = torch.empty_like(raw, device="cpu", pin_memory=True).copy_(raw)
        _, layers, heads, tokens, dim = raw.shape
        pages = ceil_div(tokens, PAGE_SIZE)
        # As in an engine, a page's tokens are outermost, and a sequence's pages are scattered.
        self.pool = raw.new_empty(2, layers, pages, PAGE_SIZE, heads, dim).transpose(3, 4)
        self.pages = [list(kind) for kind in self.pool]
        slots = torch.randperm(pages)[:, None] * PAGE_SIZE + torch.arange(PAGE_SIZE)
        self.slots = slots.flatten()[:tokens].cuda()

    def whole_call(self, name: str, call: Call) -> Result:
        return self.result(name, wall_time(call, 9), memory=gpu_memory(call) / self.host.nbytes)

    def raw_copies(self) -> Iterator[Result]:
        raw = self.host.cuda()
        upload, download = partial(raw.copy_, self.host), partial(self.host.copy_, raw)
        yield self.result("raw bf16, pinned memory to GPU", wall_time(upload))
        yield self.result("raw bf16, GPU to pinned memory", wall_time(download))

    def decoding(self, name: str, data: torch.Tensor, *, decode_only: bool) -> Iterator[Result]:
        """Times a plan's kernels, and with `decode_only` also times them without their stores."""
        ready = plan(data)
        paged = partial(ready.run, *self.pages, slots=self.slots)
        self.require_restored(data, paged)
        yield self.result(name, gpu_time(paged), size=len(data))
        if decode_only:
            yield self.result("  decode only", gpu_time(partial(ready.run, decode_only=True)))
        ready.check()

    def require_restored(self, data: torch.Tensor | bytes, restore: Call) -> None:
        """Compares the first and last layers with the CPU's, and looks for unwritten rows."""
        self.pool.fill_(torch.nan)
        restore()
        layers = sorted({0, len(self.cache.keys) - 1})
        expected = decompress(data, layers=layers)
        slots = self.slots[: expected.tokens]
        rows = self.pool[:, :, slots // PAGE_SIZE, :, slots % PAGE_SIZE].movedim(0, 3)
        require(rows[:, layers].cpu().equal(stacked(expected)), "the GPU and the CPU differ")
        require(bool(rows.isfinite().all()), "some rows were not written")

    def tkv2(self, name: str, *, lossless: bool) -> Iterator[Result]:
        # The extra megabyte is for headers, in case the data does not shrink.
        pinned = torch.empty(self.host.nbytes + (1 << 20), dtype=torch.uint8, pin_memory=True)
        data = pinned[: compress_into(pinned, self.cache, lossless=lossless)]
        require_sound(self.cache, data)
        yield from self.decoding(f"{name} decode into bf16 pages", data, decode_only=True)
        compression = Compression(self.cache, lossless=lossless)
        seconds = gpu_time(lambda: sum(sum(run.sizes) for run in compression.coding()[1]))
        yield self.result("  encode, with statistics, compaction and checksums", seconds)
        save = partial(compress_into, pinned.cuda(), self.cache, lossless=lossless)
        yield self.whole_call("  compress_into GPU memory", save)
        save = partial(compress_into, pinned, self.cache, lossless=lossless)
        yield self.whole_call("  compress_into pinned memory", save)
        for verify in (False, True):
            restore = partial(decompress_into, data, *self.pages, slots=self.slots, verify=verify)
            self.require_restored(data, restore)
            yield self.whole_call(f"  decompress_into from pinned memory, {verify=}", restore)
        yield from self.pageable(lossless=lossless)

    def pageable(self, *, lossless: bool) -> Iterator[Result]:
        """Times the calls for ordinary host memory, which a GPU cannot reach by itself."""
        save = partial(compress, self.cache, lossless=lossless)
        data = save()
        yield self.whole_call("  compress to bytes", save)
        restore = partial(
            decompress_into, keys=self.pages[0], values=self.pages[1], slots=self.slots
        )
        with tempfile.TemporaryFile() as file:
            file.write(data)
            file.flush()

            def from_new_mapping() -> None:
                restore(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))

            for name, call in (("bytes", partial(restore, data)), ("an mmap", from_new_mapping)):
                self.require_restored(data, call)
                yield self.whole_call(f"  decompress_into from {name}, verify=True", call)

    def chunk(self) -> Iterator[Result]:
        """Times one chunk, where the host's overhead matters most, beside its raw copy."""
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
        for width in sorted(LANE_WIDTHS, key=lambda width: width != LANE_CH):  # default first
            data = _pinned(compress(self.cache, codec="tkv1", lane_ch=width))
            name = f"tkv1 decode into bf16 pages, {width} channels a lane"
            yield from self.decoding(name, data, decode_only=width == LANE_CH)
            if width != LANE_CH:
                continue
            planning = wall_time(partial(plan, data, verify=False))
            yield self.result("  plan, with the upload but no checksums", planning)
            pinned = torch.zeros_like(data, pin_memory=True)
            save = partial(compress_into, pinned, self.cache, codec="tkv1")
            save()
            same = pinned.numpy().tobytes() == compress(on_host, codec="tkv1")
            require(same, "the GPU and the CPU write different bytes")
            seconds = kernel_time(save)
            yield self.result("  encode, with statistics, compaction and checksums", seconds)
            yield self.whole_call("  compress_into pinned memory", save)


def _pinned(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory()
