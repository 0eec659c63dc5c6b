"""Measures the commands' time and memory on safetensors files of up to 4 GB, beside zstd.

Usage: python benchmarks/large_files.py [FOLDER]

It needs Linux, and 12 GB free in the folder, which is by default the temporary one.
"""

import filecmp
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors import safe_open

import kvcodec
from kvcodec.bench.workload import grown

SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"
ZSTD = """
import os, sys, zstandard
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb") as out:
    zstandard.ZstdCompressor(1, threads=-1).copy_stream(source, out)
    os.fsync(out.fileno())
"""


def run(name, *arguments):
    """Runs Python, and prints its peak private memory and its peak with mapped files included."""
    before = sum(os.times()[2:4])
    started, peaks = time.perf_counter(), {"RssAnon": 0, "VmHWM": 0}
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for field, size in re.findall(r"(RssAnon|VmHWM):\s+(\d+)", status):
                peaks[field] = max(peaks[field], int(size) * 1024 // 10**6)
            time.sleep(0.01)
        assert process.returncode == 0
        seconds, output = time.perf_counter() - started, process.stdout.read()
    times = f"{seconds:6.1f} s, {sum(os.times()[2:4]) - before:5.1f} s of CPU"
    print(f"  {name:22} {times}, {peaks['RssAnon']} MB private, {peaks['VmHWM']} MB resident")
    return output


def measure(folder, layers, tokens, lossless):
    source, packed, back = (Path(folder, n) for n in ("a.safetensors", "a.kvc", "b.safetensors"))
    layer = grown(kvcodec.load(SAMPLE), 1, tokens, "cpu")
    kvcodec.save(kvcodec.KVCache(layer.keys * layers, layer.values * layers), source)
    print(f"{source.stat().st_size / 1e9:.2f} GB: {layers} layers of {tokens:,} tokens")
    command = ["-m", "kvcodec", "compress", source, packed, "--json", "-f"]
    restore = ["-m", "kvcodec", "decompress", packed, back, "-f"]
    assert 0.06 < json.loads(run("compress", *command))["relative_error"] < 0.075
    run("decompress", *restore)
    from_file = safe_open(back, "pt").get_tensor(f"layers.{layers - 1}.values")
    assert torch.equal(from_file, kvcodec.load(packed, layers=[layers - 1]).values[0])
    back.unlink()
    if lossless:
        run("compress --lossless", *command, "--lossless")
        run("decompress", *restore)
        assert filecmp.cmp(source, back, shallow=False)
        run("zstd -1, compressing", "-c", ZSTD, source, back)


parent = sys.argv[1] if len(sys.argv) > 1 else None
for layers, tokens in [(32, 8192), (32, 16384), (32, 32768), (4, 262144)]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        measure(folder, layers, tokens, lossless=tokens == 32768)
