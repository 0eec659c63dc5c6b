"""`ChunkStore`, as an engine with its own block hashes uses it."""

import hashlib

import pytest
import torch
from support.caches import assert_same, moved, same_bits
from support.sliding import wrapped
from support.stores import IDS, SPAN, files, flip, head, opened, pages, rows, stacked

from kvcodec import CodingOptions, KVCache, KVCodecError
from kvcodec.store import ChunkStore
from kvcodec.store.keys import Method, label

HASHES = [b"block %d" % number for number in range(256 // SPAN)]
LOSSLESS = CodingOptions(lossless=True, threads=1)


def chunk_store(url, namespace="model", **arguments):
    return ChunkStore(url, namespace, **{"chunk_tokens": SPAN, "options": LOSSLESS} | arguments)


def test_the_chunks_of_the_leading_hashes_come_back(url, small, device):
    with chunk_store(url) as store:
        assert (store.lookup(HASHES), store.get(HASHES), store.get([])) == (0, None, None)
        assert store.put(HASHES, moved(small, device)) == 256
        assert store.put(tuple(HASHES), moved(small, device)) == 0
        store.flush()
        assert_same(store.get(HASHES, device=device), small)
        branch = [*HASHES[:3], b"another", *HASHES[4:]]
        assert (store.lookup(branch), store.lookup(HASHES, end=70)) == (96, 70)
        assert_same(store.get(branch, device=device), head(small, 96))
        assert_same(store.get(HASHES, device=device, end=70), head(small, 70))
    assert (store.stats().hits, store.stats().tokens_stored) == (3, 256)


def test_pages_are_saved_step_by_step_and_filled(url, small, device):
    (pool, slots), expected = pages(device), stacked(small).to(device)
    pool[:, :, slots // 16, :, slots % 16] = expected.movedim(3, 0)
    with chunk_store(url) as store:
        for start, end in [(0, 96), (96, 224)]:
            new = KVCache(*pool, rope=small.rope, start=start)
            assert store.put(HASHES[: end // SPAN], new, slots=slots[start:end]) == end - start
        pool, slots = pages(device)
        assert store.get_into(HASHES, *pool, slots=slots, start=40) == 184
    assert same_bits(rows(pool, slots[40:224]), expected[..., 40:224, :])
    assert pool.isfinite().sum() == expected[..., 40:224, :].numel()


def test_a_hash_hits_only_in_its_own_place_and_store(tmp_path, small):
    with chunk_store(tmp_path) as store:
        store.put(HASHES, small)
        store.flush()
        assert store.get(HASHES[1:]) is store.get(HASHES, salt="tenant") is None
        assert store.lookup([b"block 0block 1", b""]) == 0
        assert store.put([b"same"] * 8, small) == 256
        assert_same(store.get([b"same"] * 8), small)
        assert store.lookup(HASHES) == 256 and not store.stats().damaged
    for other in [{"namespace": "other"}, {"shard": 1}, {"chunk_tokens": 16}, {"options": None}]:
        assert chunk_store(tmp_path, **other).lookup(HASHES) == 0
    assert chunk_store(tmp_path, shard=1).lookup(HASHES, shards=[None]) == 256


def test_hashes_are_not_taken_for_token_ids(tmp_path, small):
    with opened(tmp_path, lossless=True) as store:
        store.put(IDS, small)
    packed_ids = [chunk.numpy().tobytes() for chunk in torch.tensor(IDS).split(SPAN)]
    assert chunk_store(tmp_path).lookup(packed_ids) == 0


def test_a_key_is_made_as_the_manual_says(tmp_path, small):
    def sha(data):
        return hashlib.sha256(data).digest()

    with chunk_store(tmp_path, shard=1) as store:
        store.put(HASHES[:1], head(small, SPAN), salt="tenant")
    link = sha(Method.of(LOSSLESS, SPAN).root("model") + label("the salt", "tenant"))
    key = sha(b"c" + sha(b"h" + link + HASHES[0]) + label("the shard", 1))
    assert [path.stem for path in files(tmp_path)] == [key.hex()]


def test_a_damaged_chunk_ends_the_hit_until_it_is_put_again(tmp_path, small):
    with chunk_store(tmp_path) as store:
        store.put(HASHES, small)
        store.flush()
        flip(files(tmp_path)[3])
        assert_same(store.get(HASHES), head(small, 96))
        assert store.put(HASHES, small) == SPAN
        assert_same(store.get(HASHES), small)


def test_a_wrapped_cache_hits_at_its_own_length(url, device):
    cache = wrapped(96, 80)
    with chunk_store(url) as store:
        store.put(HASHES[:3], moved(cache, device))
        assert (store.lookup(HASHES), store.lookup(HASHES[:2])) == (96, 0)
        assert_same(store.get(HASHES, device=device), cache)


def test_bad_calls_are_refused(small):
    store = chunk_store("memory://")
    for hashes in (None, b"one hash", ["text"], IDS, [b"a", None], set(HASHES), iter(HASHES)):
        with pytest.raises(KVCodecError, match="one bytes object for each chunk"):
            store.lookup(hashes)
    for call, cause in [
        (lambda: store.put(HASHES[4:], head(small, 256, 128)), "128 tokens in the hashes' chunks"),
        (lambda: store.put(HASHES[:3], head(small, 100)), "pass whole chunks"),
        (lambda: store.put(HASHES, small.keys), "expected a KVCache"),
        (lambda: store.put(HASHES, KVCache(*pages("cpu")[0]), slots=[[0]]), "flat array"),
        (lambda: store.get(HASHES, end=257), "end"),
        (lambda: store.get_into(HASHES, None), "list of tensors"),
        (lambda: chunk_store("memory://", namespace=None), "needs a namespace"),
        (lambda: chunk_store("memory://", options={"error": 0.1}), "must be a CodingOptions"),
        (lambda: chunk_store("memory://", error=0.1), "not both"),
    ]:
        with pytest.raises(KVCodecError, match=cause):
            call()
    assert store.lookup(HASHES) == 0
    store.close()
    with pytest.raises(KVCodecError, match="closed"):
        store.put(HASHES, small)
