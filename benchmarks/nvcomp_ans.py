"""Times TKV2 beside nvCOMP's ANS, on the same GPU and the same cache.

nvCOMP is handed ready-made bytes, the rounded values less their means, and gives bytes back. TKV2
also measures, un-rotates, rounds and predicts, and restores rotated bf16 into pages.

Needs the wheel nvidia-libnvcomp-cu13, version 6. Usage: python benchmarks/nvcomp_ans.py
"""

import ctypes
from functools import partial
from pathlib import Path

import nvidia.libnvcomp
import torch

import kvcodec
from kvcodec.bench.gpu import GpuBench
from kvcodec.bench.timing import Result, gpu_time
from kvcodec.bench.workload import grown, require_sound
from kvcodec.codec.compression import Compression
from kvcodec.runtime.arithmetic import round_up

SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"
CHUNK = 1 << 16  # the bytes of what nvCOMP calls a chunk, which it codes independently
library = ctypes.CDLL(str(Path(nvidia.libnvcomp.__path__[0]) / "lib64/libnvcomp.so.6"))


class Options(ctypes.Structure):
    """All zeros are the defaults, for single bytes."""

    _fields_ = (("words", ctypes.c_int32 * 16),)


def call(name, *arguments):
    given = [a.data_ptr() if torch.is_tensor(a) else a for a in arguments]
    given = [ctypes.c_size_t(a) if isinstance(a, int) else a for a in given]
    status = getattr(library, f"nvcompBatchedANS{name}")(*given)
    assert status == 0, f"{name} gave {status}"


def size_from(name, *before, after=()):
    size = ctypes.c_size_t()
    call(name, *before, Options(), ctypes.byref(size), *after)
    return size.value


def addresses(rows):
    return rows.data_ptr() + rows.stride(0) * torch.arange(len(rows), device="cuda")


def residuals(x):
    """Rounds an array at the default error, and subtracts each channel's mean."""
    n = (x.float() / (0.07 * 12**0.5 * x.float().var(1).mean().sqrt())).round()
    return (n - n.mean(1, keepdim=True).round()).clamp(-128, 127).to(torch.int8)


def nvcomp(symbols):
    """Returns the seconds of encoding and of decoding, and the compressed size."""
    chunks, total, stream = len(symbols), symbols.numel(), torch.cuda.current_stream().cuda_stream
    room = round_up(size_from("CompressGetMaxOutputChunkSize", CHUNK), 16)
    needs = (
        size_from(f"{way}GetTempSize", chunks, CHUNK, after=(total, stream))
        for way in ("Compress", "Decompress")
    )
    temp = symbols.new_empty(max(*needs, 1))
    packed, back = symbols.new_empty(chunks, room), torch.zeros_like(symbols)
    full, sizes, got = torch.full((3, chunks), CHUNK, device="cuda")
    statuses = torch.zeros(chunks, dtype=torch.int32, device="cuda")
    common = (temp, len(temp))
    last = (Options(), statuses, stream)
    sources, middles, targets = map(addresses, (symbols, packed, back))
    encode = partial(
        call, "CompressAsync", sources, full, CHUNK, chunks, *common, middles, sizes, *last
    )
    decode = partial(
        call, "DecompressAsync", middles, sizes, full, got, chunks, *common, targets, *last
    )
    seconds = gpu_time(encode), gpu_time(decode)
    assert torch.equal(back, symbols)
    return *seconds, sizes.sum().item()


def tkv2(cache):
    bench, data = GpuBench(cache), kvcodec.compress(cache)
    require_sound(cache, data)
    decode = partial(kvcodec.plan(data).run, *bench.pages, slots=bench.slots)
    bench.require_restored(data, decode)
    compression = Compression(cache)

    def encode():
        return sum(sum(run.sizes) for run in compression.coding()[1])

    return gpu_time(encode), gpu_time(decode), len(data)


cache = grown(kvcodec.load(SAMPLE), 32, 8192, "cuda")
symbols = torch.stack([residuals(x) for x in cache.keys + cache.values]).view(-1, CHUNK)
print(torch.cuda.get_device_name())
for name, (encode, decode, size) in {"nvCOMP ANS": nvcomp(symbols), "tkv2": tkv2(cache)}.items():
    for way, seconds in (("encode", encode), ("decode", decode)):
        print(Result("", f"{name} {way}", seconds, symbols.numel(), size))
