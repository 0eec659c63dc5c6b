"""Times `kvcodec store list`, `copy` and `remove` on stores of many small entries.

Each command runs as a process of its own, whose peak memory is reported too. `--weed` adds a
SeaweedFS, and a Valkey or Redis server is used if one is installed.
"""

import argparse
import contextlib
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kvcodec
from kvcodec.store.entry import Entry, label_in
from kvcodec.store.keys import tenant_hash
from kvcodec.store.labels import salt_tag

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import s3, servers

TENANTS = 4


def fill(folder, count):
    """Stores one chunk, and then its bytes under other keys, which is far quicker than coding."""
    keys = np.random.default_rng(0).standard_normal((1, 16, 32), np.float32)
    with kvcodec.PrefixStore(folder, "model", chunk_tokens=16) as store:
        store.put(list(range(16)), kvcodec.KVCache([keys]))
    (path,) = (folder / "entries").iterdir()
    data = path.read_bytes()
    label = label_in(bytes.fromhex(path.stem), data)
    path.unlink()
    tenants = [tenant_hash(f"tenant {number}") for number in range(TENANTS)]
    for number in range(count):
        key = hashlib.sha256(str(number).encode()).digest()
        entry = Entry.made(key, np.frombuffer(bytearray(data), np.uint8))
        entry.set_label(key, label._replace(salt_tag=salt_tag(key, tenants[number % TENANTS])))
        entry.seal()
        path.with_stem(key.hex()).write_bytes(entry.data)


def run(*arguments):
    """Returns a command's JSON, its seconds and its peak memory in MB."""
    command = [sys.executable, "-m", "kvcodec", "store", *map(str, arguments), "--json"]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert not status, command
    return json.loads(printed), time.perf_counter() - started, usage.ru_maxrss / 1000


def measure(name, source, url, count):
    steps = {
        "copy": (["copy", source, url], "copied", count),
        "resume": (["copy", source, url], "present", count),
        "list": (["list", url], None, count),
        "remove": (["remove", url, "--salt", "tenant 0"], "removed", count // TENANTS),
    }
    for step, (arguments, field, expected) in steps.items():
        result, seconds, peak = run(*arguments)
        assert (result[field] if field else result)["entries"] == expected, result
        each = f"{seconds / count * 1e6:6.0f} us an entry"
        print(f"{name:9} {count:7} {step:6} {seconds:7.1f} s {each} {peak:5.0f} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--weed", action="store_true")
    options = parser.parse_args()
    for count in options.entries:
        with contextlib.ExitStack() as lastly:
            folder = Path(lastly.enter_context(tempfile.TemporaryDirectory()))
            fill(folder / "source", count)
            urls = {"directory": folder / "target"}
            if servers.PROGRAM:
                urls["server"] = lastly.enter_context(servers.Server(folder / "server")).url
            if options.weed:
                urls["s3"] = lastly.enter_context(s3.Seaweed(folder / "weed")).url("store")
            for name, url in urls.items():
                measure(name, folder / "source", url, count)


if __name__ == "__main__":
    main()
