"""Times the commands that need no torch, and the refusal of files that are past a limit.

Bytecode is cached, as it is in an installed copy. Times are the best of several runs.
"""

import os
import struct
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import kvcodec

SAMPLE = Path(__file__).parent.parent / "samples/smollm2-135m.safetensors"
ENTRY = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'


def report(name, arguments, expected):
    best = float("inf")
    for _ in range(9):
        started = time.perf_counter()
        run = subprocess.run([sys.executable, *arguments], capture_output=True, env=environment)
        best = min(best, time.perf_counter() - started)
        assert expected in (run.stdout + run.stderr).decode(), run.stderr
    print(f"{name:36} {best:.2f} s")


def with_header(text):
    (path := Path(folder, "bad")).write_bytes(struct.pack("<Q", len(text)) + text)
    return ["-m", "kvcodec", "compress", path]


def zipped(members):
    with zipfile.ZipFile(path := Path(folder, "bad"), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
        if len(members) == 1:
            archive.filelist[0].file_size = 1 << 45
    return ["-m", "kvcodec", "compress", path]


with tempfile.TemporaryDirectory() as folder:
    environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
    kvcodec.files.compress_file(SAMPLE, packed := Path(folder, "a.kvc"))
    report("importing numpy and typer alone", ["-c", "import numpy, typer"], "")
    report("--help", ["-m", "kvcodec", "--help"], "Usage")
    report("compress --help", ["-m", "kvcodec", "compress", "--help"], "Usage")
    report("info", ["-m", "kvcodec", "info", packed], "ratio")
    report("a header of 100 MB", with_header(b"{}".ljust(10**8)), "the limit")
    for count, message in ((50_000, "tensors; split"), (250_000, "too many commas")):
        many = b"{%s}" % b",".join(ENTRY % i for i in range(count))
        report(f"{count:,} tensors", with_header(many), message)
    report("200,000 zip entries", zipped(dict.fromkeys(map(str, range(200_000)), "")), "split")
    report("a zip entry that claims 32 TiB", zipped({"k.npy": bytes(1000)}), "claims")
