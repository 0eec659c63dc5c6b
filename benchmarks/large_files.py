"""Measures the commands' time and memory on safetensors files of up to 4 GB, beside zstd.

Usage: python benchmarks/large_files.py [FOLDER] [--turns N] [--shape LAYERS TOKENS]

It needs Linux, the zstd program, and 12 GB free in the folder, which is by default the temporary
one. The commands take turns, and each is timed whole. The peer is the zstandard module at level 1,
with all threads, and with a final fsync as ours have. The zstd program does not sync its output.
"""

import argparse
import filecmp
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from safetensors import safe_open

import kvcodec
from kvcodec.bench.workload import grown

SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"
SHAPES = [(32, 8192), (32, 16384), (32, 32768), (4, 262144)]  # layers and tokens
LOSSLESS_SHAPE = (32, 32768)
KVCODEC = (sys.executable, "-m", "kvcodec")
PEER = "zstandard, level 1"
ZSTD = """
import os, sys, zstandard
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb") as out:
    zstandard.ZstdCompressor(1, threads=-1).copy_stream(source, out)
    os.fsync(out.fileno())
"""


class Turn(NamedTuple):
    seconds: float
    cpu_seconds: float
    private_mb: int
    resident_mb: int  # with mapped files


def run(turns, *command):
    """Runs a program, adds its figures to `turns`, and returns what it printed."""
    os.sync()  # No program pays for the writes of the one before.
    before = sum(os.times()[2:4])
    started, peaks = time.perf_counter(), {"RssAnon": 0, "VmHWM": 0}
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            for field, size in re.findall(r"(RssAnon|VmHWM):\s+(\d+)", status):
                peaks[field] = max(peaks[field], int(size) * 1024 // 10**6)
            time.sleep(0.01)
        assert process.returncode == 0
        seconds, output = time.perf_counter() - started, process.stdout.read()
    turns.append(Turn(seconds, sum(os.times()[2:4]) - before, peaks["RssAnon"], peaks["VmHWM"]))
    return output


def take_turns(results, source, layers, lossless):
    """Runs each command once, and checks our results. No output exists beforehand."""
    packed, back, zipped = (source.with_name(n) for n in ("a.kvc", "b.safetensors", "a.zst"))
    compress = (*KVCODEC, "compress", source, packed, "--json")
    decompress = (*KVCODEC, "decompress", packed, back)
    peers = {
        PEER: (sys.executable, "-c", ZSTD, source, zipped),
        "zstd -1": ("zstd", "-1", "-q", source, "-o", zipped),
        "zstd -1 -T0": ("zstd", "-1", "-T0", "-q", source, "-o", zipped),
    }
    for name, command in peers.items():
        run(results[name], *command)
        zipped.unlink()
    assert 0.06 < json.loads(run(results["compress"], *compress))["relative_error"] < 0.075
    run(results["decompress"], *decompress)
    with safe_open(back, "pt") as restored:
        from_file = restored.get_tensor(f"layers.{layers - 1}.values")
        assert torch.equal(from_file, kvcodec.load(packed, layers=[layers - 1]).values[0])
    back.unlink()
    packed.unlink()
    if lossless:
        run(results["compress --lossless"], *compress, "--lossless")
        run(results["decompress, lossless"], *decompress)
        assert filecmp.cmp(source, back, shallow=False)
        back.unlink()
        packed.unlink()


def measure(folder, layers, tokens, turns):
    source, results = Path(folder, "a.safetensors"), defaultdict(list)
    layer = grown(kvcodec.load(SAMPLE), 1, tokens, "cpu")
    kvcodec.save(kvcodec.KVCache(layer.keys * layers, layer.values * layers), source)
    print(f"{source.stat().st_size / 1e9:.2f} GB: {layers} layers of {tokens:,} tokens")
    for _ in range(turns):
        take_turns(results, source, layers, lossless=(layers, tokens) == LOSSLESS_SHAPE)
    peer_seconds = median(turn.seconds for turn in results[PEER])
    for name, own in results.items():
        seconds, cpu_seconds, private_mb, resident_mb = zip(*own, strict=True)
        print(
            f"  {name:21} {median(seconds):5.1f} s, {median(seconds) / peer_seconds:.2f}x the peer,"
            f" {median(cpu_seconds):4.1f} s of CPU, {max(private_mb)} MB private,"
            f" {max(resident_mb)} MB resident; turns:",
            *(f"{each:.1f}" for each in seconds),
            flush=True,
        )


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", nargs="?")
parser.add_argument("--turns", type=int, default=5)
parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("LAYERS", "TOKENS"))
arguments = parser.parse_args()
for layers, tokens in arguments.shape or SHAPES:
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        measure(folder, layers, tokens, arguments.turns)
