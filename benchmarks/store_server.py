"""Measures reading from a server on loopback, beside the most that bare sockets get from it.

Usage: python benchmarks/store_server.py [rounds]

It starts the valkey-server or redis-server on the PATH, and stores 8,192 tokens of Llama-3-8B's
shape as 32 entries. Each round runs every reader once. The bare ones parse and check nothing, and
receive every entry into the same buffer. A first round, which is not timed, compares all bytes.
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
from kvcodec.store.stack import TierStack
from kvcodec.store.tiers import open_tier

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
from support.servers import PROGRAM, Server  # noqa: E402

LAYERS, TOKENS, PROMPTS = 32, 2048, 4  # Four short prompts need less memory than a long one.
CONNECTIONS = (1, 2, 4, 8)
TIER_THREADS = (1, 4, 8)
TIMEOUT, QUEUE_BYTES = 30, 1 << 30
# The bytes that a bare reader asks for at a time, and how many requests it keeps in flight.
# None stands for a GET of the whole entry.
REQUESTS = ((None, 1), (None, 2), (1 << 18, 8), (1 << 20, 2), (1 << 20, 8), (1 << 21, 4))


def fill(server):
    """Returns the entries that a store has written, by name, as the official client reads them."""
    cache = grown(kvcodec.load(ROOT / "samples/smollm2-135m.safetensors"), LAYERS, TOKENS, "cpu")
    with kvcodec.PrefixStore(server.url, "server", timeout=TIMEOUT) as store:
        for salt in range(PROMPTS):
            store.put(range(TOKENS), cache, salt=salt)
            store.flush()
    require(server.client.dbsize() == 32, "chunks are missing")
    return {name: server.client.get(name) for name in server.client.scan_iter()}


def plan(entries, buffer, slice_bytes):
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
            requests.append((text, buffer.data[offset:end], part))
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


def key_of(name):
    return bytes.fromhex(name.removeprefix(b"kvcodec:").decode())


def read_from_tier(tier, entries, buffer, check):
    """Reads and checks one entry at a time, as each of a store's reading threads does."""
    for name, expected in entries.items():
        (data,) = tier.read([key := key_of(name)], lambda size: buffer[:size])
        entry = Entry.checked(key, data)
        if check:
            require(entry.data.tobytes() == expected, "the tier read other bytes")


def fetch(tiers, entries, check):
    """Takes checked entries from the store's own reader, as a load does."""
    fetched = tiers.fetch([key_of(name) for name in entries])
    for each, expected in zip(fetched, entries.values(), strict=True):
        if check:
            require(each.entry.data.tobytes() == expected, "the store read other bytes")


def connect(server):
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return connection


def main(rounds):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Server(folder))
        entries = fill(server)
        names, total = list(entries), sum(map(len, entries.values()))
        most = max(*CONNECTIONS, *TIER_THREADS)
        threads = stack.enter_context(ThreadPoolExecutor(most))
        sockets = [stack.enter_context(connect(server)) for _ in range(most)]
        room = max(map(len, entries.values())) + 4096  # Bare readers receive the framing too.
        buffers = [np.empty(room, np.uint8) for _ in range(most)]
        tier = open_tier(server.url, None, TIMEOUT)
        tiers = stack.enter_context(
            contextlib.closing(TierStack([tier], TIMEOUT, QUEUE_BYTES, 256))
        )

        def shares(count):
            return [{name: entries[name] for name in names[i::count]} for i in range(count)]

        bare, ours = {}, {}  # Each maps a reader's label to its tasks, which run side by side.
        for count in CONNECTIONS:
            for slice_bytes, depth in REQUESTS:
                what = f"GETRANGE of {slice_bytes >> 10} KiB" if slice_bytes else "GET"
                bare[f"bare, connections: {count}, {depth} x {what}"] = [
                    partial(read_bare, sockets[i], plan(share, buffers[i], slice_bytes), depth)
                    for i, share in enumerate(shares(count))
                ]
        ours["the store's reader, checked"] = [partial(fetch, tiers, entries)]
        for count in TIER_THREADS:
            ours[f"the tier alone, checked, threads: {count}"] = [
                partial(read_from_tier, tier, share, buffers[i])
                for i, share in enumerate(shares(count))
            ]

        rates = defaultdict(list)
        for check in [True, *[False] * rounds]:
            for label, tasks in (bare | ours).items():
                started = time.perf_counter()
                for future in [threads.submit(task, check) for task in tasks]:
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
