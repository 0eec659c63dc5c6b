"""Measures each call's peak memory on the CPU, beyond its input and output. It needs Linux."""

import ctypes
import re
from pathlib import Path

import torch

import kvcodec
from kvcodec.bench.workload import grown, require_sound

SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def report(name, call, *arguments, **options):
    ctypes.CDLL(None).malloc_trim(0)  # or the call could hide in memory freed earlier
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    result = call(*arguments, **options)
    print(f"{name:32} {(resident('VmHWM') - before) / cache.nbytes:6.1%} of the raw size")
    return result


cache = grown(kvcodec.load(SAMPLE), 8, 8192, "cpu")
out = torch.ones(cache.nbytes, dtype=torch.uint8)
keys, values = ([torch.ones_like(x) for x in kind] for kind in (cache.keys, cache.values))
print(cache)
for name, options in {"lossy": {}, "lossless": {"lossless": True}}.items():
    data = out[: report(f"{name} compress_into", kvcodec.compress_into, out, cache, **options)]
    report(f"{name} decompress_into", kvcodec.decompress_into, data, keys, values)
    require_sound(cache, data)
