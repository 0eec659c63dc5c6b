"""How the server tier moves bytes: in place, few at a time, and never waiting on a trickle."""

import contextlib
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from support import servers
from support.servers import Link, Server, certificate, listening

from kvcodec.store.tiers import open_tier
from kvcodec.store.tiers.protocol import PrefixUse, unpooled

pytestmark = pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
MIB = 1 << 20
KEY = bytes(32)
NAME = b"kvcodec:" + KEY.hex().encode()


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    cert, key = certificate(folder, "server", "IP:127.0.0.1")
    tls = {"tls_cert_file": cert, "tls_key_file": key, "tls_auth_clients": "no"}
    with Server(folder, tls_port="{spare}", maxmemory_policy="allkeys-lru", **tls) as running:
        running.cert = cert
        yield running


@pytest.fixture
def server(shared_server):
    shared_server.client.flushall()
    shared_server.client.config_set("maxmemory", 0)
    shared_server.client.config_resetstat()
    return shared_server


@pytest.fixture(params=["in slices", "whole"])
def reading(request, monkeypatch):
    """Chooses how large entries are read, whichever server is installed."""
    whole = request.param == "whole"
    monkeypatch.setattr("kvcodec.store.tiers.server_nodes._is_zero_copy", lambda _: whole)


def tier_at(url, timeout=10):
    return contextlib.closing(open_tier(url, None, timeout))


@contextlib.contextmanager
def linked(server, timeout, tls=False):
    """Yields a tier, and the link through which it reaches the server."""
    with listening(link := Link(server.spare if tls else server.port)) as port:
        url = f"://127.0.0.1:{port}"
        url = f"rediss{url}?ssl_ca_certs={server.cert}" if tls else f"redis{url}"
        with tier_at(url, timeout) as tier:
            yield tier, link


def noise(size):
    return np.random.default_rng(size).integers(256, size=size, dtype=np.uint8)


def write(tier, key, data):
    assert tier.write(key, SimpleNamespace(data=data), PrefixUse([key]))


@pytest.mark.parametrize(
    ("reading", "tls"),
    [("in slices", False), ("whole", False), ("whole", True)],
    indirect=["reading"],
)
def test_threads_read_entries_of_any_size_into_the_given_buffers(server, reading, tls):
    sizes = [1, 2, 4095, 4096, MIB - 1, MIB, MIB + 1, 2 * MIB, 3 * MIB + 3, *range(100, 700)]
    entries = {size.to_bytes(32, "big"): noise(size) for size in sizes}

    def read(_):
        given = []
        *results, absent = tier.read(
            [*entries, KEY], lambda n: given.append(unpooled(n)) or given[-1]
        )
        assert absent is None
        for result, buffer, data in zip(results, given, entries.values(), strict=True):
            assert result.obj is buffer and np.array_equal(buffer, data)

    with linked(server, 10, tls) as (tier, _), ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda key: write(tier, key, entries[key]), entries))
        list(threads.map(read, range(5)))


def test_an_entry_is_not_copied_on_its_way(server, reading):
    data, buffer = noise(8 * MIB), unpooled(8 * MIB)
    with tier_at(server.url) as tier:
        assert tier.can_write()
        tracemalloc.start()
        try:
            write(tier, KEY, data)
            tier.read([KEY], lambda _: buffer)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert np.array_equal(buffer, data) and peak < MIB // 4


@pytest.mark.parametrize("replacement", [None, MIB, 3 * MIB + 6])
def test_an_entry_that_changes_during_a_read_is_a_miss(server, reading, replacement):
    def allocate(size):
        server.client.delete(NAME)
        if replacement:
            server.client.set(NAME, bytes(replacement))
        return unpooled(size)

    server.client.set(NAME, bytes(3 * MIB + 5))
    with tier_at(server.url) as tier:
        assert tier.read([KEY], allocate) == [None]


def test_an_entry_without_a_buffer_spoils_no_other(server):
    other = bytes([1] * 32)
    with tier_at(server.url) as tier:
        write(tier, KEY, noise(2))
        write(tier, other, noise(1))
        refused, result = tier.read([KEY, other], lambda n: unpooled(n if n == 1 else 1 << 60))
    assert isinstance(refused, MemoryError) and result == noise(1).data


def test_reading_makes_a_nearly_full_server_evict_nothing(server):
    keys = [bytes([number] * 32) for number in range(6)]
    with tier_at(server.url) as tier, ThreadPoolExecutor(12) as threads:
        for key in keys:
            write(tier, key, noise(6 * MIB))
        server.client.config_set("maxmemory", server.client.info()["used_memory"] + 12 * MIB)
        hits = threads.map(lambda _: sum(each is not None for each in tier.read(keys)), range(12))
        assert set(hits) == {6}
    assert not server.client.info()["evicted_keys"]


def test_only_valkey_9_is_asked_for_whole_entries_and_only_up_to_16_mib(server):
    version = server.client.info().get("valkey_version", "0")
    with tier_at(server.url) as tier:
        for size in (16 * MIB, 16 * MIB + 1):
            server.client.set(NAME, bytes(size))
            assert tier.read([KEY])[0].nbytes == size
    slices = server.client.info("commandstats")["cmdstat_getrange"]["calls"]
    assert slices == (17 if int(version.split(".")[0]) >= 9 else 16 + 17)


@pytest.mark.parametrize("reading", ["in slices"], indirect=True)
def test_threads_ask_for_8_mib_together_and_give_up_together(server, reading):
    def read(_):
        def allocate(size):
            sizes_known.wait()
            return unpooled(size)

        with pytest.raises(TimeoutError):
            tier.read([KEY], allocate)

    server.client.set(NAME, bytes(8 * MIB))
    with linked(server, 0.5) as (tier, link), ThreadPoolExecutor(12) as threads:
        sizes_known = threading.Barrier(12, lambda: link.pace.update(replies=100), timeout=30)
        list(threads.map(read, range(12)))
    assert server.client.info("commandstats")["cmdstat_getrange"]["calls"] == 8  # of 1 MiB each


CALLS = {
    "a read": ("replies", 4000, lambda tier: tier.read([KEY])),
    "small replies": ("replies", 4, lambda tier: tier.holds([KEY] * 100)),
    "a write": ("requests", 1000, lambda tier: write(tier, KEY, noise(MIB))),
}


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_a_trickle_is_given_up(server, call, tls):
    direction, pace, run = CALLS[call]
    server.client.set(NAME, bytes(200_000))
    with linked(server, 0.3, tls) as (tier, link):
        assert tier.can_write()
        link.pace[direction] = pace
        with pytest.raises(TimeoutError):
            run(tier)
        link.pace.clear()
        assert tier.holds([bytes([1] * 32), KEY]) == [False, True]  # No old reply is left over.


@pytest.mark.parametrize(("tls", "pace"), [(False, 1), (True, 10)], ids=["login", "TLS"])
def test_a_trickling_handshake_is_given_up(server, tls, pace):
    with listening(link := Link(server.spare if tls else server.port)) as port:
        link.pace["replies"] = pace
        url = f"{'rediss' if tls else 'redis'}://kv:guess@127.0.0.1:{port}"
        with tier_at(url, 0.2) as tier, pytest.raises(TimeoutError):
            tier.can_write()


def test_a_slow_link_may_take_several_timeouts_for_an_entry(server):
    data = noise(4 * MIB)  # At this pace, it takes at least 1.3 s each way.
    with linked(server, 0.5) as (tier, link):
        link.pace.update(requests=1 << 16, replies=1 << 16)
        write(tier, KEY, data)
        assert tier.read([KEY]) == [data.data]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (b"$1000000000000\r\n", "too long"),
        (b"*1000000000000\r\n" + b"$4000000\r\n%b\r\n" % bytes(4_000_000) * 3, "too long"),
        (b"+" + bytes(10_000), "too long"),
        (b"*1\r\n" * 2000, "not that of"),
        (b"HTTP/1.1 400 Bad Request\r\n", "not that of"),
        (b"$many\r\n", "invalid literal"),
        (b"$1\r\nab\r\n", "longer than it says"),
        (b":1\r\n" * 3, "more replies"),
        (b"$5\r\nab", "closed"),
        (b"*1\r\n*2\r\n:0\r\n:16383\r\n+OK\r\n", "map of the cluster"),
        (b"-LOADING the dataset\r\n", "LOADING"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_reply_is_refused(reply, cause):
    def answer(connection):
        connection.recv(1000)
        connection.sendall(reply)

    with (
        listening(answer) as port,
        tier_at(f"redis://127.0.0.1:{port}") as tier,
        pytest.raises(ConnectionError, match=cause),
    ):
        tier.read([KEY])


def test_a_forked_child_makes_its_own_connection(server):
    with tier_at(server.url) as tier:
        assert tier.can_write()
        if not (child := os.fork()):
            try:
                tier.can_write()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        assert tier.can_write()
    assert server.client.info()["total_connections_received"] == 2
