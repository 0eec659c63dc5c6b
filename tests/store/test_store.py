"""`PrefixStore` on the memory and disk tiers: hits, misses, eviction and refusals."""

import json
import logging
import threading

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support.caches import (
    ROOT,
    arrays,
    assert_same,
    moved,
    real,
    rms,
    same_bits,
)
from support.stores import (
    DAMAGE,
    IDS,
    SPAN,
    chunk_bytes,
    files,
    flip,
    head,
    opened,
    pages,
    rows,
    stacked,
)

import kvcodec
from kvcodec import KVCache, KVCodecError, PrefixStore


def test_the_longest_whole_prefix_comes_back(url, small, device):
    small.metadata = {"model": "smol"}
    with opened(url, lossless=True) as store:
        assert store.get(IDS) is None
        assert store.put(IDS, moved(small, device)) == 256
        for _ in ("perhaps from the queue", "from the tier"):
            assert_same(store.get(IDS, device=device), small)
            store.flush()
        for ids, stored in [(IDS[:100], 96), (IDS * 2, 256), ([*IDS[:70], 5, *IDS[71:]], 64)]:
            assert store.lookup(ids) == stored
            assert same_bits(stacked(store.get(ids, device=device)), stacked(head(small, stored)))
        assert store.lookup(IDS, end=255) == store.get(IDS, end=255).tokens == 255
        for ids in ([], IDS[:31], IDS[SPAN:], [5, *IDS[1:]]):
            assert (store.lookup(ids), store.get(ids)) == (0, None)
        for ids in (np.array(IDS, np.uint16), torch.tensor([IDS], device=device), tuple(IDS)):
            assert store.lookup(ids) == 256


def test_the_default_is_lossy_and_small(url, small, codec):
    with PrefixStore(url, "model", codec=codec) as store:
        store.put(IDS, small)
        direct = kvcodec.decompress(kvcodec.compress(small, codec=codec))
        assert_same(store.get(IDS), direct)
        assert store.stats().ratio > 3.5


def test_whatever_changes_a_cache_is_a_miss(tmp_path, small):
    salts = [
        None,
        "",
        b"",
        0,
        "a",
        b"a",
        ["a", "b"],
        ["ab"],
        {"a": "b"},
        {"image": b"\1"},
        "\ud800",
    ]
    with opened(tmp_path, shard=(0, 2)) as store:
        for salt in salts:
            assert store.lookup(IDS, salt=salt) == 0
            store.put(IDS[:64], head(small, 64), salt=salt)
            assert store.lookup(IDS, salt=salt) == 64
    assert opened(tmp_path, shard=[0, 2], error=0.07, threads=2).lookup(IDS) == 64
    for other in [
        {"namespace": "../model"},
        {"shard": (1, 2)},
        {"shard": (0, 4)},
        {"shard": None},
        {"error": 0.1},
        {"lossless": True},
        {"codec": "tkv1"},
        {"chunk_tokens": 64},
    ]:
        assert opened(tmp_path, **{"shard": (0, 2)} | other).get(IDS) is None


def test_a_profile_is_part_of_the_key(tmp_path, device):
    golden = ROOT / "tests/data/golden/profile_v1"
    profile = kvcodec.Profile.load(golden / "profile.safetensors")
    cache = kvcodec.load(golden / "decoded.safetensors")
    ids, span = IDS[: cache.tokens], cache.tokens // 2
    with opened(tmp_path, profile=profile, chunk_tokens=span, kl=1e-4) as store:
        store.put(ids, moved(cache, device))
        back = store.get(ids, device=device)
    for a, b in zip(arrays(back), arrays(head(cache, 2 * span)), strict=True):
        assert rms(a, b) < 0.3 * b.float().std()
    assert opened(tmp_path, chunk_tokens=span).lookup(ids) == 0
    assert opened(tmp_path, profile=profile, chunk_tokens=span).lookup(ids) == 0
    with safe_open(golden / "profile.safetensors", "pt") as file:
        description = json.loads(file.metadata()["kvcodec.profile"])
    tensors = load_file(golden / "profile.safetensors")
    for shift, stored in [(0, 2 * span), (1, 0)]:  # the same profile again, and another
        other = kvcodec.Profile(description, tensors | {"mean": tensors["mean"] + shift})
        assert opened(tmp_path, profile=other, chunk_tokens=span, kl=1e-4).lookup(ids) == stored


def test_a_scheduler_sees_what_every_shard_has(tmp_path, small):
    for rank, tokens in enumerate((256, 100)):
        with opened(tmp_path, shard=(rank, 2)) as worker:
            worker.put(IDS[:tokens], head(small, tokens))
    scheduler = opened(tmp_path)
    assert scheduler.lookup(IDS, shards=[(0, 2)]) == 256
    assert scheduler.lookup(IDS, shards=[(0, 2), (1, 2)]) == 96
    assert scheduler.lookup(IDS, shards=[(0, 2), (2, 2)]) == 0


def test_pages_are_saved_and_filled(url, small, device):
    (pool, slots), expected = pages(device), stacked(small).to(device)
    pool[:, :, slots // 16, :, slots % 16] = expected.movedim(3, 0)
    with opened(url, lossless=True) as store:
        assert store.put(IDS[:100], KVCache(*pool, rope=small.rope), slots=slots[:100]) == 96
        tail = KVCache(*pool, rope=small.rope, start=80)
        assert store.put(IDS[:230], tail, slots=slots[80:230].tolist()) == 128
        pool.zero_()
        store.flush()
        for start, end, restored in [(0, None, 224), (40, 201, 161), (224, None, 0), (9, 9, 0)]:
            pool, slots = pages(device)
            assert store.get_into(IDS, *pool, slots=slots, start=start, end=end) == restored
            span = slice(start, start + restored)
            assert same_bits(rows(pool, slots[span]), expected[..., span, :])
            assert pool.isfinite().sum() == expected[..., span, :].numel()


def test_plain_tensors_are_filled(url, small, device):
    out = torch.zeros(2, 3, 1, 3, 300, 64, dtype=torch.bfloat16, device=device)
    with opened(url, lossless=True) as store:
        store.put(IDS[:64], head(small, 64))
        store.put(IDS, KVCache(*stacked(small)[:, :, None], rope=small.rope))  # with a batch axis
        assert store.get_into(IDS, *out, start=10, end=250) == 240
        assert same_bits(out[:, :, 0, :, 10:250], stacked(small)[..., 10:250, :])
        assert not out[..., :10, :].any() and not out[..., 250:, :].any()
        with pytest.raises(KVCodecError, match="room for the 256 tokens"):
            store.get_into(IDS, *out[..., :100, :])
        with pytest.raises(KVCodecError, match="destination"):
            store.get_into(IDS, *out[..., :32])
        with pytest.raises(KVCodecError, match="100 slots"):
            store.get_into(IDS, *pages(device)[0], slots=range(100))
        assert (store.lookup(IDS), store.stats().damaged) == (256, 0)


def test_fifty_turns_add_no_loss(url):
    truth = KVCache([real(2, 1000, 32)], [real(2, 1000, 32, skip=64)])
    ids, first = list(range(1000)), None
    with opened(url, chunk_tokens=16) as store:
        for end in range(20, 1001, 20):
            cache = KVCache(*stacked(head(truth, end)))
            held = store.get_into(ids[:end], cache.keys, cache.values)
            assert store.put(ids[:end], cache) == end // 16 * 16 - held
            first = first or store.get(ids)
        assert_same(store.get(ids[:16]), first)
        assert rms(stacked(store.get(ids)), stacked(head(truth, 992))) < 0.08


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_shortens_the_hit_until_it_is_put_again(tmp_path, small, damage, caplog):
    with opened(tmp_path) as store:
        store.put(IDS, small)
        whole = store.get(IDS)
        store.flush()
        DAMAGE[damage](*files(tmp_path)[3:5])
        assert_same(store.get(IDS), head(whole, 96))
        assert store.stats().damaged == 1
        assert "is not served" in caplog.text
        assert store.put(IDS, small) == SPAN
        assert_same(store.get(IDS), whole)


def test_a_chunk_that_goes_after_the_look_up_is_reported(tmp_path, small, caplog):
    caplog.set_level(logging.INFO, "kvcodec.store")
    with opened(tmp_path) as store:
        store.put(IDS, small)
        store.flush()
        assert store.lookup(IDS) == 256
        files(tmp_path)[5].unlink()
        pool, slots = pages("cpu")
        assert store.get_into(IDS, *pool, slots=slots, start=64) == 96
        assert rows(pool, slots[160:]).isnan().all()
        assert store.stats().missing == 1
        assert "token 160 of 256 is missing" in caplog.text


def test_the_least_recently_used_goes_first_and_tail_before_head(url, small):
    cache, ids = head(small, 128), IDS[:128]
    with opened(url, max_bytes=int(10.2 * chunk_bytes(small))) as store:
        for salt in "ab":
            store.put(ids, cache, salt=salt)
        store.flush()
        store.get(ids, salt="a")
        store.put(ids, cache, salt="c")
        store.flush()
        held = [store.lookup(ids, salt=salt) for salt in "abc"]
        assert held[0] == held[2] == 128 and held[1] in (64, 96)
        assert store.stats().evicted == 4 - held[1] // SPAN


def test_a_prefix_beyond_the_budget_keeps_its_head(url, small):
    with opened(f"{url}?max_bytes={int(3.3 * chunk_bytes(small))}") as store:
        for salt in "aab":
            store.put(IDS, small, salt=salt)
            store.flush()
            assert store.lookup(IDS, salt=salt) == 96
        assert store.stats().dropped == 15


def test_tiers_fill_each_other_without_coding_again(tmp_path, small):
    near, far = tmp_path / "near", tmp_path / "far"
    with opened(far) as store:
        store.put(IDS, small)
    with opened(["memory://", near, far]) as store:
        expected = store.get(IDS)
        store.flush()
        assert [p.read_bytes() for p in files(near)] == [p.read_bytes() for p in files(far)]
        assert_same(store.get(IDS), expected)
        assert store.stats().chunks_read == {far.as_uri(): 8, "memory://": 8}
        files(far)[2].unlink()
        assert store.put(IDS, small) == 0
    flip(files(near)[0])
    with opened([near, far]) as store:
        assert_same(store.get(IDS), expected)
        assert store.stats().damaged == 1
    assert opened(near).get(IDS).tokens == opened(far).get(IDS).tokens == 256


def test_threads_share_a_store(url, small):
    failures, hits = [], []

    def work(seed):
        try:
            for turn in range(12):
                salt = (seed + turn) % 5
                cache = KVCache([small.keys[0][:, :96] + salt])
                store.put(IDS[:96], cache, salt=salt)
                if back := store.get(IDS, salt=salt):
                    assert same_bits(back.keys[0], cache.keys[0][:, : back.tokens])
                    hits.append(salt)
        except BaseException as error:
            failures.append(error)

    with opened(url, lossless=True, max_bytes="120kB", queue_bytes="40kB") as store:
        threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not failures and len(hits) > 12
        assert store.stats().evicted and not store.stats().errors


def test_statistics(url, small):
    with opened(url) as store:
        store.get(IDS)
        store.put(IDS[:128], head(small, 128))
        store.flush()
        store.get(IDS)
        stats = store.stats()
    assert (stats.hits, stats.misses, stats.hit_rate, stats.tokens_stored) == (1, 1, 0.25, 128)
    assert stats.bytes_read == stats.bytes_stored == round(small.nbytes / 2 / stats.ratio)
    assert stats.latency["get"].calls == 2
    assert 0 < stats.to_dict()["latency"]["put"]["median"] < 60


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "/tmp/cache"}, "file:///dir"),
        ({"url": []}, "file:///dir"),
        ({"url": "gs://bucket"}, "'gs' is not known"),
        ({"url": "file://cache"}, "absolute path"),
        ({"url": "memory://?size=1"}, "only the option max_bytes"),
        ({"url": (ROOT / "README.md").as_uri()}, "cannot keep a store"),
        ({"namespace": ""}, "needs a namespace"),
        ({"shard": object()}, "the shard holds only"),
        ({"max_bytes": "lots"}, "such as 500MB"),
        ({"max_bytes": -1}, "max_bytes"),
        ({"chunk_tokens": 0}, "chunk_tokens"),
        ({"timeout": 0}, "timeout"),
        ({"error": 0.1, "bits": 3}, "exclude each other"),
        ({"kl": 0.01}, "only a profile"),
        ({"eror": 0.1}, "no option 'eror'"),
    ],
)
def test_bad_settings_are_refused_at_once(options, cause):
    with pytest.raises(KVCodecError, match=cause):
        opened(**{"url": "memory://"} | options)


def test_bad_calls_are_refused(small):
    store, endless = opened("memory://"), []
    endless.append(endless)
    broken = KVCache([torch.full((1, 256, 8), torch.nan)])
    for call, cause in [
        (lambda: store.put(IDS[:-1], small), "255 token ids"),
        (lambda: store.put(IDS, small.keys), "expected a KVCache"),
        (lambda: store.put(IDS, KVCache([torch.ones(2, 1, 256, 8)])), "is a batch"),
        (lambda: store.put(IDS, broken), "NaN"),
        (lambda: store.lookup("some text"), "integers"),
        (lambda: store.lookup([0.5]), "integers"),
        (lambda: store.lookup([IDS, IDS]), "one sequence"),
        (lambda: store.lookup(IDS, salt=endless), "nest"),
        (lambda: store.lookup(IDS, shards=[]), "at least one"),
        (lambda: store.get(IDS, end=257), "end"),
        (lambda: store.get_into(IDS, None), "list of tensors"),
    ]:
        with pytest.raises(KVCodecError, match=cause):
            call()
    assert store.lookup(IDS) == 0
    store.close()
    with pytest.raises(KVCodecError, match="closed"):
        store.get(IDS)
