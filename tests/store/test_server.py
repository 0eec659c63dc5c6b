"""The tier in a Valkey or Redis server or cluster, against real servers on loopback."""

import contextlib
import signal

import pytest
from support import servers
from support.caches import assert_same
from support.servers import Server, certificate, wait_until
from support.stores import IDS, SPAN, head, opened

from kvcodec import KVCodecError, cli
from kvcodec.store.tiers import open_tier

pytestmark = pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
PASSWORD, ENCODED = "p@ss/w:rd?", "p%40ss%2Fw%3Ard%3F"


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server") as running:
        yield running


def require_shared(url, small, **options):
    with opened(url, lossless=True, **options) as writer:
        assert writer.put(IDS, small) == 256
    with opened(url, lossless=True, **options) as reader:
        assert reader.lookup([*IDS[:100], *IDS]) == 96
        assert_same(reader.get(IDS), small)
        assert reader.put(IDS, small) == 0
    assert not writer.stats().errors and not reader.stats().errors


def require_misses(url, small):
    with opened(url) as store:
        store.put(IDS, small)
        store.flush()
        assert (store.lookup(IDS), store.get(IDS)) == (0, None)
        assert store.stats().errors


def test_stores_share_a_server(server, small, capsys, monkeypatch):
    monkeypatch.setattr("kvcodec.store.tiers.server._SLICE_BYTES", 1000)
    require_shared(server.url, small)
    assert opened(f"{server.url}/1", lossless=True).lookup(IDS) == 0
    server.client.set("kvcodec:not ours", "kept")
    assert cli.main(["store", "stats", server.url]) == 0
    assert cli.main(["store", "verify", server.url]) == 0
    assert cli.main(["store", "prune", server.url, "--max-bytes", "0"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("256 tokens", "ok, 8 entries", "removed 8 entries"))
    assert server.client.keys() == [b"kvcodec:not ours"]


@pytest.mark.parametrize("fault", ["evicted", "changed", "emptied", "a list"])
def test_a_bad_key_shortens_the_hit(server, small, fault):
    with opened(server.url, lossless=True) as store:
        store.put(IDS[:96], head(small, 96))
        store.flush()
        earlier = set(server.client.keys())
        store.put(IDS[:128], head(small, 128))
        store.flush()
        (name,) = set(server.client.keys()) - earlier
        store.put(IDS, small)
        store.flush()
        if fault == "changed":
            server.client.setrange(name, 5000, "damage")
        elif fault == "emptied":
            server.client.set(name, "")
        else:
            server.client.delete(name)
        if fault == "a list":
            server.client.rpush(name, "x")
        assert_same(store.get(IDS), head(small, 96))
        assert store.stats().damaged == (fault != "evicted")
        assert store.put(IDS, small) == SPAN
        store.flush()
        assert_same(store.get(IDS), small)


def test_use_renews_the_time_to_live_also_from_a_nearer_tier(server, small):
    with opened(["memory://", f"{server.url}?ttl=1h"]) as store:
        store.put(IDS, small)
        store.flush()
        names = server.client.keys()
        assert len(names) == 8 and all(3500 < server.client.ttl(name) <= 3600 for name in names)
        server.client.expire(names[0], 100)
        store.get(IDS)
        store.flush()
        assert server.client.ttl(names[0]) > 3500


def test_a_restarted_server_is_refilled_from_a_nearer_tier(server, small):
    with opened(server.url) as alone, opened(["memory://", server.url]) as stacked:
        stacked.put(IDS, small)
        stacked.flush()
        expected = alone.get(IDS)
        server.kill()
        assert alone.get(IDS) is None and alone.stats().errors
        assert_same(stacked.get(IDS), expected)
        stacked.flush()
        server.start()
        assert alone.get(IDS) is None
        assert stacked.put(IDS, small) == 0
        stacked.flush()
        assert_same(alone.get(IDS), expected)


def test_a_server_that_hangs_is_left_alone_for_a_while(server, small, caplog):
    with opened(server.url, timeout=0.3) as store:
        store.put(IDS, small)
        store.flush()
        server.process.send_signal(signal.SIGSTOP)
        assert (store.lookup(IDS), store.get(IDS)) == (0, None)
        assert store.stats().errors == 1  # so only one call waited
        store.put(IDS, small, salt="other")
        store.flush()
        assert store.stats().dropped == 8
        assert caplog.text.count("is passed over") == 1
        server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: store.lookup(IDS) == 256)


def test_a_full_server_drops_saves_and_still_serves(server, small):
    with opened(server.url, lossless=True) as store:
        store.put(IDS[:64], head(small, 64))
        store.flush()
        server.client.config_set("maxmemory", 1)
        store.put(IDS, small)
        store.flush()
        assert store.stats().dropped == 6
        assert_same(store.get(IDS), head(small, 64))


def test_passwords(tmp_path, small, caplog, capsys):
    with Server(tmp_path, requirepass=PASSWORD) as server:
        at = f"@127.0.0.1:{server.port}"
        require_shared(f"valkey://:{ENCODED}{at}", small)
        server.client.execute_command("ACL SETUSER kv on >other ~kvcodec:* +@read +@write +select")
        require_shared(f"redis://kv:other{at}/2", small)
        require_misses(f"redis://:guessed{at}", small)
        require_misses(server.url, small)
        assert cli.main(["store", "stats", f"redis://:guessed{at}"]) == 1
    told = caplog.text + capsys.readouterr().err
    assert "password" in told and "guessed" not in told


def tier_at(url):
    return contextlib.closing(open_tier(url, None, timeout=2))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("CONFIG SET maxmemory 1", "OOM"),
        ("CONFIG SET min-replicas-to-write 1", "NOREPLICAS"),
        ("ACL SETUSER default -@write", "NOPERM"),
        ("REPLICAOF 127.0.0.1 {spare}", "READONLY"),
    ],
)
def test_a_server_that_takes_no_writes_says_so_beforehand(server, command, cause):
    with tier_at(server.url) as tier:
        assert tier.can_write() and not server.client.dbsize()
        server.client.execute_command(*command.format(spare=server.spare).split())
        with pytest.raises(OSError, match=cause):
            tier.can_write()


def test_a_connection_that_was_closed_while_idle_is_replaced(server):
    with tier_at(server.url) as tier:
        assert tier.can_write()
        assert server.client.client_kill_filter(_type="normal", skipme=True) == 1
        assert tier.can_write()


def test_tls(tmp_path, small):
    cert, key = certificate(tmp_path, "server", "IP:127.0.0.1")
    own, own_key = certificate(tmp_path, "client", "DNS:client")
    tls = {"tls_cert_file": cert, "tls_key_file": key, "tls_ca_cert_file": own}
    with Server(tmp_path, tls_port="{spare}", **tls) as server:
        mine = f"ssl_certfile={own}&ssl_keyfile={own_key}"
        trusting = f":{server.spare}?ssl_ca_certs={cert}&{mine}"
        require_shared(f"rediss://127.0.0.1{trusting}", small)
        require_misses(f"rediss://127.0.0.1:{server.spare}?{mine}", small)
        require_misses(f"rediss://localhost{trusting}", small)
        require_shared(f"rediss://localhost{trusting}&ssl_check_hostname=false", small, shard=1)


def test_a_cluster(tmp_path, small, capsys):
    with servers.cluster(tmp_path, requirepass=PASSWORD) as nodes:
        (closed,) = servers.free_ports(1)
        url = f"redis://kv:own@127.0.0.1:{closed},127.0.0.1:{nodes[0].port}"
        for node in nodes:
            rights = "~kvcodec:* +@read +@write +cluster|slots +asking"
            node.client.execute_command(f"ACL SETUSER kv on >own {rights}")
        require_shared(url, small, chunk_tokens=8)
        assert all(node.client.dbsize() for node in nodes)
        assert cli.main(["store", "verify", url]) == 0
        assert "ok, 32 entries" in capsys.readouterr().out

        with tier_at(url) as tier:
            for node in nodes:
                assert tier.can_write()
                node.client.config_set("maxmemory", 1)
                with pytest.raises(OSError, match="OOM"):
                    tier.can_write()
                node.client.config_set("maxmemory", 0)
        assert sum(node.client.dbsize() for node in nodes) == 32

        with opened(url, lossless=True, chunk_tokens=8, timeout=0.5) as store:
            assert store.lookup(IDS) == 256
            source, target = nodes[:2]
            name = source.client.randomkey()
            hash_slot = source.cluster("KEYSLOT", name)
            target.cluster("SETSLOT", hash_slot, "IMPORTING", source.cluster("MYID"))
            source.cluster("SETSLOT", hash_slot, "MIGRATING", target.cluster("MYID"))
            names = source.cluster("GETKEYSINSLOT", hash_slot, 99)
            source.client.migrate("127.0.0.1", target.port, names, 0, 5000, auth=PASSWORD)
            assert_same(store.get(IDS), small)  # while the hash slot moves
            for node in (target, source, nodes[2]):
                node.cluster("SETSLOT", hash_slot, "NODE", target.cluster("MYID"))
            assert_same(store.get(IDS), small)  # and after
            store.flush()
            assert not store.stats().errors

            source.process.send_signal(signal.SIGSTOP)
            assert store.lookup(IDS) == 0 and store.stats().errors == 1
            source.process.send_signal(signal.SIGCONT)
            wait_until(lambda: store.lookup(IDS) == 256)
            assert_same(store.get(IDS), small)


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("", "host:port"),
        (":secret/word@127.0.0.1", "percent-encode"),
        ("user:secret?x@127.0.0.1", "percent-encode"),
        ("secret@127.0.0.1", "follows a colon"),
        (":secret@127.0.0.1:99999", "host:port"),
        (":secret@127.0.0.1?max_bytes=1GB", "maxmemory"),
        (":secret@127.0.0.1?ssl_ca_certs=a.crt", "with rediss://"),
        (":secret@127.0.0.1?ttl=soon", "such as 90s"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(rest, cause):
    with pytest.raises(KVCodecError, match=cause) as caught:
        opened(f"redis://{rest}")
    assert "secret" not in str(caught.value)
