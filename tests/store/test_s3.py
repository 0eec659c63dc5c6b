"""A store on a real SeaweedFS: what it keeps there, and how many requests that takes."""

import contextlib
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.caches import SAMPLE, assert_same
from support.groups import assert_continues, grouped
from support.profiles import random_profile
from support.s3 import KEYS, READ_ONLY_KEYS, static_keys, tier_at, url_at
from support.sliding import wrapped
from support.stores import IDS, head, opened

from kvcodec import KVCache, KVCodecError
from kvcodec.store import stored_profile
from kvcodec.store.entry import HEADER_BYTES
from kvcodec.store.tiers import s3
from kvcodec.store.tiers.protocol import PART_BYTES, PrefixUse

NOWHERE = "endpoint=http://127.0.0.1:9"  # for URLs that are refused before any request


def write(tier, key, data):
    return tier.write(key, SimpleNamespace(data=np.frombuffer(data, np.uint8)), PrefixUse([key]))


def test_a_bucket_serves_another_store_and_fills_nearer_tiers(bucket, small, tmp_path):
    with opened(["memory://", bucket.url]) as store:
        assert store.put(IDS, small) == 256
        expected = store.get(IDS)
    with opened([tmp_path, bucket.url]) as store:
        assert store.lookup([*IDS, 1]) == 256 and store.lookup(IDS, salt="other") == 0
        assert_same(store.get(IDS), expected)
        assert store.stats().chunks_read == {bucket.url: 8} and not store.stats().errors
    on_disk = {f"entries/{path.name}": path.read_bytes() for path in tmp_path.glob("entries/*")}
    assert bucket.objects() == on_disk


@pytest.mark.parametrize("odd", ["a b/ü+%41#?&=[*]~", "entries/entries"])
def test_a_prefix_is_taken_as_it_is_and_foreign_objects_stay(seaweed, bucket, run_store, odd):
    prefix, key = f"{bucket.prefix}/{odd}", bytes(32)
    client, own = seaweed.client(prefix), f"entries/{key.hex()}.kvs"
    foreign = {"notes", "entries/notes", f"entries/deeper/{key.hex()}.kvs", "profiles/notes"}
    for name in foreign:
        client.put(name, b"foreign")
    with tier_at(seaweed.url(prefix + "/")) as tier:
        assert tier.name == seaweed.url(prefix) and write(tier, key, b"first")
        assert write(tier, key, b"second") and client.get(own).bytes() == b"first"
        assert [(each.key, each.size) for each in tier.listing()] == [(key, 5)]
    run_store("prune", seaweed.url(prefix), "--max-bytes", 0, "--unused-profiles")
    assert {each["path"] for each in client.list().collect()} == foreign


def test_a_listing_takes_a_page_at_a_time_and_batches_keep_their_order(bucket):
    keys, absent = [n.to_bytes(32, "big") for n in range(1003)], b"\xff" * 32
    sizes = dict(zip(keys[1:4], (1, HEADER_BYTES, 300_000), strict=True))
    data = {key: np.random.default_rng(0).bytes(sizes.get(key, 0)) for key in keys}
    with ThreadPoolExecutor(8) as threads:
        list(
            threads.map(lambda key: bucket.client.put(f"entries/{key.hex()}.kvs", data[key]), keys)
        )
    with tier_at(bucket.watched_url) as tier:
        listing = tier.listing()
        assert next(listing).key == keys[0] and len(bucket.gateway.requests) == 1
        assert [each.key for each in listing] == keys[1:] and len(bucket.gateway.requests) == 2
    with tier_at(bucket.url) as tier:
        some = keys[:4]
        assert tier.holds([*some, absent]) == [True] * 4 + [False]
        assert tier.headers([absent, *some]) == [None, *(data[k][:HEADER_BYTES] for k in some)]
        assert tier.read([absent, *some]) == [None, *(data[key] for key in some)]
        tier.remove([absent, *keys[1:]])
        assert [each.key for each in tier.listing()] == keys[:1]


@pytest.mark.parametrize("damage", ["flipped", "cut short", "empty", "too large"])
def test_a_damaged_object_is_removed_and_replaced(bucket, small, damage, monkeypatch):
    with opened(bucket.url) as store:
        store.put(IDS[:64], head(small, 64))
        store.flush()
        earlier = bucket.objects()
        store.put(IDS[:96], head(small, 96))
    sound = bucket.objects()
    (name,) = sound.keys() - earlier.keys()
    data = bytearray(sound[name])
    data[-100] ^= 1
    monkeypatch.setattr(s3, "MAX_BYTES", 1 << 20)
    changed = {"flipped": data, "cut short": data[:999], "empty": b"", "too large": data * 200}
    bucket.client.put(name, bytes(changed[damage]))
    with opened(bucket.url) as store:
        assert store.get(IDS).tokens == 64 and bucket.objects() == earlier
        assert (store.stats().damaged, store.stats().errors) == (1, 0)
        assert store.put(IDS[:96], head(small, 96)) == 32
    assert bucket.objects() == sound


def test_no_more_than_a_header_is_kept_of_an_object_that_is_too_large(bucket, monkeypatch):
    monkeypatch.setattr(s3, "MAX_BYTES", 1000)
    with tier_at(bucket.url) as tier:
        write(tier, bytes(32), bytes(1001))
        assert tier.read([bytes(32)], allocate=pytest.fail) == [bytes(HEADER_BYTES)]


def test_a_bucket_gives_the_profile_back(bucket, run_store):
    cache = KVCache(*torch.randn(2, 3, 3, 64, 64).unbind())
    profile = random_profile(cache, max_rank=64)  # It has 1.2 MB, and so is read in two parts.
    with opened(bucket.url, profile=profile) as store:
        store.put(range(64), cache)
    assert stored_profile(bucket.url).hash == profile.hash
    assert json.loads(run_store("stats", bucket.url, "--json"))["entries"] == 2
    name = f"profiles/{profile.hash}.profile"
    bucket.client.put(name, bucket.objects()[name][:-1] + b"?")
    run_store("verify", bucket.url, status=1)
    with opened(bucket.url, profile=profile) as store:
        assert store.get(range(64)).tokens == 64
    run_store("verify", bucket.url)


def test_a_large_copy_moves_in_parts_and_appears_only_whole(bucket):
    def failing():
        yield from parts[:9]
        raise OSError("the source is gone")

    digest, parts = "0" * 32, [bytes([number]) * PART_BYTES for number in range(17)]
    with tier_at(bucket.url) as tier:
        with pytest.raises(OSError, match="the source is gone"):
            tier.profiles.write(digest, 17 * PART_BYTES, failing())
        assert tier.profiles.size(digest) is None and not tier.profiles.hashes()
        tier.profiles.write(digest, 17 * PART_BYTES, parts)
        assert list(tier.profiles.read(digest)) == parts and tier.profiles.hashes() == [digest]


def test_read_only_credentials_load_and_compress_nothing(bucket, small, monkeypatch):
    with opened(bucket.url) as store:
        store.put(IDS[:64], head(small, 64))
    for name, value in READ_ONLY_KEYS.items():
        monkeypatch.setenv(name, value)
    with opened(bucket.watched_url) as store:
        assert store.put(IDS, small) == store.put(IDS, small) == 0 and store.get(IDS).tokens == 64
        assert (store.stats().dropped, store.stats().errors) == (12, 0)
    assert [method for method, _ in bucket.gateway.requests].count("PUT") == 1
    with opened(["memory://", bucket.url]) as store:
        assert store.put(IDS, small) == 192
        store.flush()
        assert store.stats().dropped == 6 and len(bucket.objects()) == 2


def test_look_ups_saves_loads_and_checks_have_all_their_requests_in_flight(bucket, sample):
    """No request is passed on until 32 of its kind wait, so one after another they would fail."""
    cache, barriers = KVCache(sample.keys[:8], sample.values[:8]), {}

    def in_flight(method, call):
        barriers[method] = threading.Barrier(32, timeout=10)
        with opened(bucket.watched_url, chunk_tokens=8, lossless=True, timeout=20) as store:
            result = call(store)
        assert not barriers.pop(method).broken and not store.stats().errors
        return result

    def wait_for_others(method, path, head):
        if method in barriers and "/entries/" in path and "range:" not in head:
            with contextlib.suppress(threading.BrokenBarrierError):
                barriers[method].wait()

    bucket.gateway.answer = wait_for_others
    assert in_flight("PUT", lambda store: store.put(IDS, cache)) == 256
    bucket.gateway.requests.clear()
    assert in_flight("HEAD", lambda store: store.lookup(IDS)) == 256
    assert len(bucket.gateway.requests) == 33
    assert_same(in_flight("GET", lambda store: store.get(IDS)), cache)
    assert in_flight("GET", lambda store: store.put(IDS, cache)) == 0


@pytest.mark.parametrize(
    "model", [{"windows": (None,) * 3}, {"wrapped": True}, {"wrapped": True, "states": True}]
)
def test_tails_windows_and_states_hit_beyond_the_first_wave(bucket, model):
    ids = list(range(143))  # 35 chunks and a tail
    with opened(bucket.url, chunk_tokens=4, lossless=True) as store:
        store.put(ids, grouped(ids, **model), tail=True)
    with opened(bucket.url, chunk_tokens=4, lossless=True) as store:
        assert store.lookup(ids + [7] * 200) == 143
        assert_continues(store.get(ids + [7] * 200), ids, 143, **model)


@pytest.mark.parametrize("tail", [False, True])
def test_a_long_prompt_that_misses_early_takes_few_requests(bucket, tail):
    ids = list(range(4000))
    with opened(bucket.url, chunk_tokens=4) as store:
        store.put(ids[:8], grouped(ids[:8], (None,) * 3), tail=tail)
    with opened(bucket.watched_url, chunk_tokens=4) as store:
        assert store.lookup(ids) == 8
    assert len(bucket.gateway.requests) <= (131 if tail else 66)  # for 1,000 chunks


def test_hits_in_a_nearer_tier_seldom_ask_the_bucket_and_refill_it(bucket, small, monkeypatch):
    with opened(["memory://", bucket.watched_url]) as store:

        def requests_of_a_hit():
            store.flush()
            bucket.gateway.requests.clear()
            assert store.get(IDS).tokens == 256
            store.flush()
            return len(bucket.gateway.requests)

        store.put(IDS, small)
        assert [requests_of_a_hit() for _ in range(3)] == [8, 0, 0]
        bucket.client.delete(list(stored := bucket.objects()))
        later = SimpleNamespace(monotonic=lambda: time.monotonic() + 61)
        monkeypatch.setattr(s3, "time", later)
        assert requests_of_a_hit() == 16 and bucket.objects() == stored


def test_undeclared_windows_hit_within_a_wave_of_the_prompts_end(bucket):
    ids, cache = list(range(150)), wrapped(150, 140)
    with opened(bucket.url, chunk_tokens=4, lossless=True) as store:
        store.put(ids, cache)
        store.flush()
        assert_same(store.get(ids + [7] * 128), cache)
        assert store.lookup(ids + [7] * 132) == 0


def test_the_endpoint_in_the_url_overrides_the_variables(seaweed, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://127.0.0.1:{bucket.gateway.port}")
    with tier_at(bucket.url) as tier:
        assert write(tier, bytes(32), b"entry") and not bucket.gateway.requests
    heads = []
    bucket.gateway.answer = lambda method, path, head: heads.append(head)
    with tier_at(f"s3://bucket/{bucket.prefix}?region=eu-north-1") as tier:
        assert tier.holds([bytes(32)]) == [True] and "/eu-north-1/s3/" in heads[0]


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"s3://?{NOWHERE}", "s3://bucket/prefix"),
        (f"s3://KEY:SECRET@bucket/kv?{NOWHERE}", "never in a url"),
        (f"s3://KEY:SECRET/more@bucket/kv?{NOWHERE}", "never in a url"),
        (f"s3://bucket?{NOWHERE}&secret_access_key=SECRET", "never in a url"),
        ("s3://bucket?endpoint=http://KEY:SECRET@127.0.0.1:9", "never in a url"),
        ("s3://bucket?endpoint=127.0.0.1:9", "endpoint must be"),
        ("s3://bucket?endpoint=http://127.0.0.1:99999", "endpoint must be"),
        (f"s3://bucket?{NOWHERE}&region=a/b", "region must be"),
        *(
            (f"s3://bucket/{p}?{NOWHERE}", "a prefix")
            for p in ("a//b", "..", "%0A", "%FF", "a" * 901)
        ),
    ],
)
def test_a_bad_url_is_refused_and_not_repeated(url, cause):
    with static_keys(), pytest.raises(KVCodecError, match=cause) as refused:
        opened(url)
    assert "KEY:" not in str(refused.value) and "SECRET" not in str(refused.value).split()


def test_half_a_key_or_a_missing_obstore_is_explained(monkeypatch):
    with static_keys(), monkeypatch.context() as patch:
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(KVCodecError, match="are set together") as refused:
            opened(url_at(9))
        assert KEYS["AWS_ACCESS_KEY_ID"] not in str(refused.value)
        patch.setitem(sys.modules, "obstore.store", None)
        with pytest.raises(KVCodecError, match=r"kvcodec\[s3\]"):
            opened(url_at(9))


LIFE_CYCLE = """
import asyncio, atexit, os, sys
import kvcodec
from kvcodec import PrefixStore

url, cache = sys.argv[1], kvcodec.load(sys.argv[2])
PrefixStore("memory://", "model").close()
assert "obstore" not in sys.modules
store = PrefixStore(url, "model", chunk_tokens=128)

def in_a_child():
    if not os.fork():
        try:
            print(PrefixStore(url, "model").lookup(range(256)), flush=True)
        except kvcodec.KVCodecError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

async def in_a_loop():
    return store.lookup(range(256))

in_a_child()
print(asyncio.run(in_a_loop()), flush=True)
in_a_child()
atexit.register(store.put, range(256), cache, salt="at exit")
store.put(range(256), cache, salt="never flushed")
"""


def test_forks_event_loops_and_exit(bucket):
    command = [sys.executable, "-c", LIFE_CYCLE, bucket.url, SAMPLE]
    early, in_a_loop, late = subprocess.check_output(command, text=True, timeout=60).splitlines()
    assert early == in_a_loop == "0" and "the spawn method" in late
    with opened(bucket.url, chunk_tokens=128) as store:
        assert [store.lookup(range(256), salt=s) for s in ("at exit", "never flushed")] == [256] * 2
