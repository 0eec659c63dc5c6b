"""Saves and loads go on after a replica has taken its primary's place."""

import contextlib
import select
import socket
import threading

import pytest
from support import servers
from support.caches import assert_same
from support.servers import Server, wait_until
from support.stores import IDS, head, opened

from kvcodec import KVCodecError

pytestmark = pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)


@contextlib.contextmanager
def several(folder, count, **settings):
    settings |= {"repl_diskless_sync_delay": 0}
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Server(folder / str(i), **settings)) for i in range(count)]


def url_of(*named):
    return "redis://" + ",".join(f"127.0.0.1:{server.port}" for server in named)


def follows(replica):
    return replica.client.info("replication").get("master_link_status") == "up"


def follow(replica, primary):
    replica.client.replicaof("127.0.0.1", primary.port)
    wait_until(lambda: follows(replica))


def save(store, cache, salt):
    store.put(IDS[:64], head(cache, 64), salt=salt)
    store.flush()


@pytest.mark.parametrize("named", ["only the old primary", "both, to a user without ROLE"])
def test_saves_follow_a_primary_that_steps_down(tmp_path, small, named):
    with several(tmp_path, 2) as (first, second):
        url = url_of(first)
        if named.startswith("both"):
            url = url_of(first, second).replace("//", "//kv:own@")
            for server in (first, second):
                server.client.execute_command("ACL SETUSER kv on >own ~kvcodec:* +@read +@write")
        follow(second, first)
        with opened(url, lossless=True) as store:
            save(store, small, 0)
            for turn, (old, new) in enumerate([(first, second), (second, first)], 1):
                wait_until(lambda new=new, turn=turn: new.client.dbsize() == 2 * turn)
                new.client.replicaof("NO", "ONE")
                follow(old, new)
                save(store, small, turn)
                assert new.client.dbsize() == 2 * turn + 2
            for salt in range(3):
                assert_same(store.get(IDS, salt=salt), head(small, 64))
        assert not store.stats().errors and not store.stats().dropped


@contextlib.contextmanager
def proxy(targets):
    """Yields a port whose new connections lead to the last of `targets`, as a DNS name would."""
    listener, peers, done = socket.create_server(("127.0.0.1", 0)), {}, threading.Event()

    def relay():
        while not done.is_set():
            for ready in select.select([listener, *peers], [], [], 0.02)[0]:
                if ready is listener:
                    near = listener.accept()[0]
                    far = socket.create_connection(("127.0.0.1", targets[-1].port))
                    peers.update({near: far, far: near})
                elif data := ready.recv(1 << 16):
                    peers[ready].sendall(data)
                else:
                    del peers[ready]
                    ready.close()

    thread = threading.Thread(target=relay)
    thread.start()
    try:
        yield listener.getsockname()[1]
    finally:
        done.set()
        thread.join()
        for each in (listener, *peers):
            each.close()


def test_saves_follow_an_address_that_moves_to_the_new_primary(tmp_path, small):
    with several(tmp_path, 2) as (old, new):
        old.client.execute_command("ACL SETUSER default -role")
        with proxy(targets := [old]) as port, opened(f"redis://127.0.0.1:{port}") as store:
            save(store, small, "before")
            follow(old, new)
            targets.append(new)
            save(store, small, "after")
        assert new.client.dbsize() == 2 and not store.stats().dropped


def test_a_replica_serves_loads_until_another_is_promoted(tmp_path, small):
    with several(tmp_path, 3) as (primary, replica, successor):
        follow(replica, primary)
        follow(successor, primary)
        with opened(url_of(primary, replica, successor) + "?ttl=1h", lossless=True) as store:
            save(store, small, "before")
            wait_until(lambda: replica.client.dbsize() == successor.client.dbsize() == 2)
            primary.kill()
            save(store, small, "in between")
            assert store.stats().dropped
            for _ in range(3):
                assert_same(store.get(IDS, salt="before"), head(small, 64))
                store.flush()
            successor.client.replicaof("NO", "ONE")
            save(store, small, "after")
            assert successor.client.dbsize() == 4


@pytest.mark.parametrize("joins", ["before", "later"])
def test_the_promoted_replica_of_a_one_shard_cluster_is_found(tmp_path, small, monkeypatch, joins):
    def join():
        replica.cluster("MEET", "127.0.0.1", primary.port, primary.spare)
        name = primary.cluster("MYID")
        wait_until(lambda: name in replica.cluster("NODES"))
        replica.cluster("REPLICATE", name)
        wait_until(lambda: follows(replica) and b" slave " in primary.cluster("NODES"))

    if joins == "later":
        monkeypatch.setattr("kvcodec.store.tiers.server_nodes._REPLICA_SEARCH_SECONDS", 0)
    with several(tmp_path, 2, cluster_enabled="yes", cluster_port="{spare}") as (primary, replica):
        primary.cluster("ADDSLOTSRANGE", 0, 16383)
        if joins == "before":
            join()
        wait_until(lambda: b"cluster_state:ok" in primary.cluster("INFO"))
        with opened(url_of(primary), lossless=True) as store:
            save(store, small, "before")
            if joins == "later":
                join()
                assert store.lookup(IDS, salt="before") == 64
            wait_until(lambda: replica.client.dbsize() == 2)
            primary.kill()
            replica.cluster("FAILOVER", "TAKEOVER")
            wait_until(lambda: store.lookup(IDS, salt="before") == 64)
            save(store, small, "after")
            assert replica.client.dbsize() == 4


def test_closing_beside_loads_gives_hits_or_refusals(tmp_path, small):
    outcomes = set()

    def load(store, started):
        try:
            while True:
                outcomes.add(store.get(IDS).tokens)
                started.set()
        except Exception as error:
            outcomes.add(type(error))
            started.set()

    with Server(tmp_path) as server:
        for _ in range(5):
            with opened(server.url) as store:
                store.put(IDS, small)
                store.flush()
                started = threading.Event()
                threads = [threading.Thread(target=load, args=(store, started)) for _ in range(4)]
                for thread in threads:
                    thread.start()
                started.wait()
            for thread in threads:
                thread.join()
        assert outcomes == {256, KVCodecError}
        wait_until(lambda: len(server.client.client_list()) == 1)
