"""Object storage that throttles, refuses, hangs, trickles or dies gives misses, and no secrets."""

import contextlib
import logging
import threading
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
from support import s3
from support.s3 import KEYS, Seaweed, refusal, tier_at, url_at
from support.servers import Link, listening, wait_until
from support.stores import IDS, head, opened

from kvcodec.store.tiers.protocol import PrefixUse

KEY, MIB = bytes(32), 1 << 20
NAME = f"entries/{KEY.hex()}.kvs"
TOO_SLOW = "too little progress|timed out"
TOKEN = "SessionToken6Wd"


@pytest.fixture(scope="module", autouse=True)
def doomed(tmp_path_factory):
    """A server for the last test to kill. It gets ready while the others run."""
    if not s3.PROGRAM:
        pytest.skip(s3.MISSING)
    with Seaweed(tmp_path_factory.mktemp("doomed"), waits=False) as server:
        yield server


@pytest.fixture
def filled(bucket, small):
    """Has the first two chunks of `small`."""
    with opened(bucket.url) as store:
        store.put(IDS[:64], head(small, 64))
    return bucket


def write(tier, size):
    return tier.write(KEY, SimpleNamespace(data=np.ones(size, np.uint8)), PrefixUse([KEY]))


@pytest.mark.parametrize("only_reads", [False, True])
@pytest.mark.parametrize(
    ("status", "code"),
    [(503, "SlowDown"), (429, "TooManyRequests"), (403, "AccessDenied"), (404, "NoSuchBucket")],
)
def test_a_refusal_is_an_error_and_removes_nothing(filled, small, caplog, status, code, only_reads):
    def refuse(method, path, head):
        is_read = method == "GET" and "range:" not in head
        return refusal(status, code) if is_read or not only_reads else None

    before, filled.gateway.answer = filled.objects(), refuse
    with opened(filled.watched_url) as store:
        assert store.get(IDS) is None and store.stats().errors and str(status) in caplog.text
        store.put(IDS[:64], head(small, 64))
        store.flush()
        assert not store.stats().damaged and filled.objects() == before
        assert not {"POST", "DELETE"} & {method for method, _ in filled.gateway.requests}
        filled.gateway.delay(0)
        assert store.get(IDS).tokens == 64


def test_brief_throttling_is_retried_and_lasting_throttling_gets_few_requests(filled):
    gateway, refusals = filled.gateway, [refusal(503, "SlowDown"), refusal(429, "TooManyRequests")]
    each_refusal = iter(refusals)
    gateway.answer = lambda *_: next(each_refusal, None)
    with opened(filled.watched_url) as store:
        assert store.lookup(IDS[:64]) == 64 and not store.stats().errors
    gateway.answer = lambda *_: refusals[0]
    with tier_at(filled.watched_url) as tier:
        for keys in ([KEY], [bytes([n]) * 32 for n in range(30)]):
            gateway.requests.clear()
            with pytest.raises(OSError, match="503 SlowDown"):
                tier.holds(keys)
            assert len(gateway.requests) == 3  # one, and its two retries


def test_a_missing_bucket_is_an_error(seaweed, caplog, run_store):
    with opened(url := url_at(seaweed.port, bucket="missing")) as store:
        assert store.lookup(IDS) == 0 and store.stats().errors and "NoSuchBucket" in caplog.text
    assert "NoSuchBucket" in run_store("stats", url, status=1)


@pytest.mark.parametrize("fault", ["echoed", "wrong secret", "newline"])
def test_credentials_reach_no_log_or_exception(bucket, small, monkeypatch, caplog, capfd, fault):
    def echo(method, path, head):  # S3 does repeat the request when its signature is wrong.
        return refusal(403, "SignatureDoesNotMatch", f"<Request>{head}</Request>")

    caplog.set_level(logging.DEBUG)
    if fault == "wrong secret":
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", KEYS["AWS_SECRET_ACCESS_KEY"] + "x")
    else:
        monkeypatch.setenv("AWS_SESSION_TOKEN", TOKEN + ("\n" if fault == "newline" else ""))
        bucket.gateway.answer = echo
    with opened(bucket.watched_url) as store:
        assert store.put(IDS, small) == 0 and store.get(IDS) is None
        shown = [caplog.text, repr(store.stats())]
    with tier_at(bucket.watched_url) as tier:
        calls = [tier.can_write, lambda: tier.read([KEY]), lambda: tier.remove([KEY])]
        calls += [lambda: list(tier.listing()), lambda: tier.profiles.write("0" * 32, 1, [b"x"])]
        for call in calls:
            with pytest.raises(OSError, match=r"SignatureDoesNotMatch|newline") as failed:
                call()
            shown.append(str(failed.value.__context__))
            report = traceback.TracebackException.from_exception(failed.value, capture_locals=True)
            shown += report.format()
        shown += [repr(vars(tier)), *capfd.readouterr()]
    assert not [secret for secret in (*KEYS.values(), TOKEN) if secret in "".join(shown)]


def test_a_hung_server_is_a_miss_and_is_then_left_alone(filled, small):
    released = threading.Event()
    filled.gateway.answer = lambda *_: released.wait(30) and None
    with opened(["memory://", filled.watched_url], timeout=0.5) as store:
        assert store.lookup(IDS) == 0 and store.stats().errors == 1
        asked = len(filled.gateway.requests)
        assert store.put(IDS, small) == 256 and store.get(IDS).tokens == 256
        store.flush()
        assert len(filled.gateway.requests) == asked
    released.set()


def test_a_server_that_hangs_during_a_large_upload_is_noticed_by_a_small_request(bucket):
    released = threading.Event()
    bucket.gateway.answer = lambda *_: released.wait(30) and None
    with tier_at(bucket.watched_url, 0.2) as tier, pytest.raises(OSError, match=TOO_SLOW):
        write(tier, 8 * MIB)
    wait_until(lambda: sorted(method for method, _ in bucket.gateway.requests) == ["GET", "PUT"])
    released.set()


@contextlib.contextmanager
def paced(seaweed, bucket, **pace):
    """Yields a tier whose timeout is 0.5 s, in which its link moves 25 times each `pace`."""
    with listening(link := Link(seaweed.port)) as port:
        link.pace = pace
        with tier_at(url_at(port, bucket.prefix), 0.5) as tier:
            yield tier


def test_a_slow_link_works(seaweed, bucket):
    with paced(seaweed, bucket, requests=1 << 16, replies=1 << 16) as tier:
        assert write(tier, 2 * MIB) and tier.read([KEY]) == [b"\1" * (2 * MIB)]


def test_a_slow_link_costs_only_one_download_twice(seaweed, bucket):
    bucket.client.put(NAME, bytes(3 * MIB))
    with paced(bucket.gateway, bucket, replies=1 << 16) as tier:
        for requests in (2, 3):
            assert tier.read([KEY]) == [bytes(3 * MIB)] and len(bucket.gateway.requests) == requests


@pytest.mark.parametrize(
    ("pace", "call"),
    [
        ({"replies": 4}, lambda tier: tier.holds([KEY])),
        ({"replies": 2000}, lambda tier: tier.read([KEY])),
        ({"requests": 2000}, lambda tier: write(tier, MIB // 2)),
    ],
    ids=["a look-up", "a read", "a write"],
)
def test_a_link_that_trickles_is_down(seaweed, bucket, pace, call):
    if "replies" in pace:
        bucket.client.put(NAME, bytes(MIB // 2))
    with paced(seaweed, bucket, **pace) as tier, pytest.raises(OSError, match=TOO_SLOW):
        call(tier)


def test_a_reply_that_breaks_off_is_not_damage():
    def break_off(connection):
        connection.recv(1 << 16)
        connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 5000\r\n\r\n" + bytes(100))

    broken_off = pytest.raises(OSError, match=r"failed|cut short")
    with listening(break_off) as port, tier_at(url_at(port)) as tier, broken_off:
        tier.read([KEY])


def test_a_killed_server_gives_misses_and_hits_again_once_it_is_back(doomed, small, caplog):
    doomed.wait_for_writes()
    with opened(doomed.url("kv"), timeout=10) as store:
        store.put(IDS[:64], head(small, 64))
        store.flush()
        assert store.get(IDS).tokens == 64 and not store.stats().errors
        doomed.kill()
        assert store.lookup(IDS) == 0 and store.get(IDS) is None and store.put(IDS, small) == 0
        assert store.stats().errors >= 3 and doomed.url("kv") in caplog.text
        doomed.start()
        wait_until(lambda: store.lookup(IDS) == 64)
        wait_until(lambda: (cache := store.get(IDS)) and cache.tokens == 64)
        assert not store.stats().damaged
