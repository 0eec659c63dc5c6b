"""Measures reading from a server on loopback, beside the most that bare sockets get from it.

Usage: python benchmarks/store_server.py [rounds]

It starts the valkey-server or redis-server on the PATH, and stores 8,192 tokens of Llama-3-8B's
shape as 32 entries. Each round runs every reader once. The bare ones parse and check nothing.
"""

import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import kvcodec
from kvcodec.bench.workload import grown, require
from kvcodec.store.entry import Entry
from kvcodec.store.tiers import open_tier

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from support.servers import PROGRAM, Server  # noqa: E402

LAYERS, TOKENS, PROMPTS = 32, 2048, 4  # Four short prompts need less memory than a long one.
CONNECTIONS = (1, 2, 4, 8)
THREADS = (1, 4, 8)
# The bytes that a bare reader asks for at a time, and how many requests it keeps in flight.
# None stands for a GET of the whole entry.
REQUESTS = ((None, 1), (None, 2), (1 << 18, 8), (1 << 20, 2), (1 << 20, 8), (1 << 21, 4))


def fill(server):
    """Returns the entries that a store has written, by name, as the official client reads them."""
    cache = grown(kvcodec.load(ROOT / "samples/smollm2-135m.safetensors"), LAYERS, TOKENS, "cpu")
    with kvcodec.PrefixStore(server.url, "server", timeout=30) as store:
        for salt in range(PROMPTS):
            store.put(range(TOKENS), cache, salt=salt)
            store.flush()
    require(server.client.dbsize() == 32, "chunks are missing")
    return {name: server.client.get(name) for name in server.client.scan_iter()}


def plan(entries, buffers, slice_bytes):
    """Lists each request, the buffer for its whole reply, and the bytes that it asks for."""
    requests = []
    for name, data in entries.items():
        offset = 0
        for start in range(0, len(data), slice_bytes or len(data)):
            part = memoryview(data)[start : start + (slice_bytes or len(data))]
            text = b"GET %b\r\n" % name
            if slice_bytes:
                text = b"GETRANGE %b %d %d\r\n" % (name, start, start + len(part) - 1)
            end = offset + len(b"$%d\r\n\r\n" % len(part)) + len(part)
            requests.append((text, buffers[name].data[offset:end], part))
            offset = end
    return requests


def read_bare(connection, requests, depth, check):
    connection.sendall(b"".join(text for text, _, _ in requests[:depth]))
    for following, (_, reply, part) in enumerate(requests, depth):
        received = connection.recv_into(reply, 0, socket.MSG_WAITALL)
        if following < len(requests):
            connection.sendall(requests[following][0])
        if check:
            same = bytes(reply) == b"$%d\r\n%b\r\n" % (len(part), part)
            require(received == len(reply) and same, "a bare socket read other bytes")


def read_checked(tier, name, buffer, expected, check):
    """Reads and checks one entry, as each of a store's reading threads does."""
    key = bytes.fromhex(name.removeprefix(b"kvcodec:").decode())
    (data,) = tier.read([key], lambda size: buffer[:size])
    entry = Entry.checked(key, data)
    if check:
        require(entry.data.tobytes() == expected, "kvcodec read other bytes")


def main(rounds):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Server(folder))
        entries = fill(server)
        names, total = list(entries), sum(map(len, entries.values()))
        # All readers use the same buffers, which have room for the replies' framing.
        buffers = {name: np.ones(len(data) + 4096, np.uint8) for name, data in entries.items()}
        pools = {n: stack.enter_context(ThreadPoolExecutor(n)) for n in {*CONNECTIONS, *THREADS}}
        sockets = []
        for _ in range(max(CONNECTIONS)):
            sockets.append(
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            )
            sockets[-1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        tier = stack.enter_context(contextlib.closing(open_tier(server.url, None, timeout=30)))

        bare, ours = {}, {}  # Each maps a reader's label to its threads and their tasks.
        for count in CONNECTIONS:
            shares = [{name: entries[name] for name in names[i::count]} for i in range(count)]
            for slice_bytes, depth in REQUESTS:
                what = f"GETRANGE of {slice_bytes >> 10} KiB" if slice_bytes else "GET"
                tasks = [
                    partial(read_bare, connection, plan(share, buffers, slice_bytes), depth)
                    for connection, share in zip(sockets, shares, strict=False)
                ]
                bare[f"bare, connections: {count}, {depth} x {what}"] = pools[count], tasks
        for count in THREADS:
            tasks = [partial(read_checked, tier, n, buffers[n], entries[n]) for n in names]
            ours[f"kvcodec, checked, threads: {count}"] = pools[count], tasks

        rates = defaultdict(list)
        for check in [True, *[False] * rounds]:
            for label, (pool, tasks) in (bare | ours).items():
                if check:
                    for buffer in buffers.values():
                        buffer.fill(0)  # Otherwise the last reader's bytes could pass the check.
                started = time.perf_counter()
                for future in [pool.submit(task, check) for task in tasks]:
                    future.result()
                if not check:
                    rates[label].append(total / (time.perf_counter() - started) / 1e9)

    median = {label: statistics.median(each) for label, each in rates.items()}
    strongest = max(bare, key=median.get)
    print(subprocess.check_output([PROGRAM, "--version"], text=True).split(" sha=")[0])
    print(f"{len(names)} entries of {total / len(names) / 1e6:.1f} MB; {rounds} rounds")
    for label in (strongest, *ours):
        print(
            f"{label:50} {median[label]:.2f} GB/s in the median, {max(rates[label]):.2f} at best: "
            f"{median[label] / median[strongest]:.0%}"
        )
    print(f"(load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores)")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 9)
