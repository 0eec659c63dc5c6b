"""`explain` tells why a prompt misses."""

import json
import shutil

import pytest
from support.caches import ROOT
from support.stores import IDS, chunk_bytes, files, flip, head, opened

import kvcodec
from kvcodec.store import ChunkStore, explaining
from kvcodec.store.history import History

GOLDEN = ROOT / "tests/data/golden"


def verdict(store, ids=IDS, **keywords):
    explanation = store.explain(ids, **keywords)
    return explanation.reason, explanation.tokens


def test_hit_too_short_and_never_stored(url, small):
    with opened(url) as store:
        assert verdict(store) == ("never stored", 0)
        store.put(IDS[:100], head(small, 100))
        store.flush()
        assert verdict(store, IDS[:100]) == ("hit", 96)
        assert verdict(store, IDS[:96], end=95) == ("hit", 95)
        assert verdict(store) == ("never stored", 96)
        assert verdict(store, salt="other") == ("never stored", 0)
        assert verdict(store, IDS[:31]) == verdict(store, []) == ("too short", 0)
        store.put(IDS[:20], head(small, 20), tail=True)
        assert verdict(store, IDS[:31]) == ("hit", 20)
        assert json.loads(json.dumps(store.explain(IDS).to_dict()))["tokens"] == 96
        assert not store.stats().misses and not store.stats().latency.get("lookup")


def test_evicted(url, small):
    with opened(url, max_bytes=round(4.5 * chunk_bytes(small))) as store:
        for salt, tokens in (("a", 96), ("b", 64), ("c", 64)):
            store.put(IDS[:tokens], head(small, tokens), salt=salt)
            store.flush()
        assert verdict(store, salt="a") == ("evicted", 0)
        assert verdict(store, IDS[:64], salt="c") == ("hit", 64)


def test_a_new_prompt_of_a_salt_that_is_all_gone_was_never_stored(tmp_path, small, run_store):
    with opened(tmp_path) as store:
        store.put(IDS[:70], head(small, 70), tail=True)
        store.flush()
        run_store("prune", tmp_path, "--max-bytes", 0)
        assert verdict(store, [0] * 70) == ("never stored", 0)
        assert verdict(store, [0] * 7) == ("too short", 0)
        assert verdict(store) == ("evicted", 0)


def test_removed_by_another_process(place, small, run_store):
    with opened(place.url) as writer, opened(place.url) as reader:
        writer.put(IDS, small)
        writer.put([0] * 9, head(small, 9), tail=True)
        writer.flush()
        reader.get(IDS)
        run_store("remove", place.url, "--model", "model")
        assert verdict(writer) == verdict(reader) == verdict(writer, [0] * 9) == ("evicted", 0)


def test_a_gap_shows_an_eviction_to_a_new_store(tmp_path, small):
    with opened(tmp_path) as store:
        store.put(IDS, small)
    files(tmp_path)[2].unlink()
    assert verdict(opened(tmp_path)) == ("evicted", 64)


def test_a_dropped_save_is_no_eviction(tmp_path, small):
    with opened(tmp_path, max_bytes=0) as store:
        store.put(IDS, small)
        assert verdict(store) == ("never stored", 0) and "dropped" in str(store.explain(IDS))


def test_damaged_until_it_is_put_again(tmp_path, small):
    with opened(tmp_path) as store:
        store.put(IDS, small)
        store.flush()
        flip(files(tmp_path)[3])
        store.get(IDS)
        assert verdict(store) == ("damaged", 96)
        store.put(IDS, small)
        assert verdict(store) == ("hit", 256)


def test_unreachable(new_place, small):
    place = new_place("server")
    with opened(["memory://", place.url]) as store:
        store.put(IDS[:64], head(small, 64))
        store.flush()
        place.server.kill()
        assert verdict(store) == ("unreachable", 64) and place.url in store.explain(IDS).detail
        assert verdict(store, IDS[:64]) == ("hit", 64)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"error": 0.123}, "error=0.123"),
        ({"error": 0.1, "mix": True}, "mix"),
        ({"chunk_tokens": 16, "lossless": True}, "lossless, chunk_tokens=16"),
        ({"codec": "tkv1", "lane_ch": 16}, "codec=tkv1, lane_ch=16"),
    ],
)
def test_another_setting(tmp_path, small, options, named):
    with opened(tmp_path) as store:
        assert verdict(store) == ("never stored", 0)
        with opened(tmp_path, **options) as other:
            other.put(IDS[:64], head(small, 64))
        assert verdict(store) == ("another setting", 0) and named in store.explain(IDS).detail
        assert verdict(store, salt="other") == ("never stored", 0)
    assert verdict(opened(tmp_path, "another model")) == ("never stored", 0)


def test_another_profile(place):
    profile = kvcodec.Profile.load(GOLDEN / "profile_v1/profile.safetensors")
    cache = head(kvcodec.load(GOLDEN / "profile_v1/cache.kvc", profile=profile), 16)
    with opened(place.url, chunk_tokens=8) as plain:
        with opened(place.url, chunk_tokens=8, profile=profile) as store:
            store.put(IDS[:16], cache, salt="a")
            plain.put(IDS[:16], cache, salt="b")
            plain.flush()
            assert verdict(store, salt="b") == ("another profile", 0)
        assert verdict(plain, salt="a") == ("another profile", 0)
        assert profile.hash in plain.explain(IDS, salt="a").detail


def test_the_usual_settings_are_found_without_labels(tmp_path):
    shutil.copytree(GOLDEN / "store_v1", tmp_path, dirs_exist_ok=True)
    with opened(tmp_path, "golden", chunk_tokens=4, shard=(0, 2)) as store:
        assert verdict(store, salt=b"tenant") == ("another setting", 0)


def test_a_large_store_is_only_sampled(tmp_path, small, monkeypatch):
    monkeypatch.setattr(explaining, "_SAMPLE_ENTRIES", 2)
    monkeypatch.setattr(explaining, "_SAMPLE_BATCH", 2)
    with opened(tmp_path, error=0.2) as store:
        store.put(IDS, small)
    store = opened(tmp_path)
    assert verdict(store) == ("another setting", 0)
    monkeypatch.setattr(explaining, "batches", None)  # The sample is not taken again so soon.
    assert "only a sample" in store.explain(IDS, salt="other").detail


def test_no_state_and_an_evicted_one(tmp_path, small):
    cache = head(small, 100)
    cache.states = {"state": small.values[0][0, 0]}
    with opened(tmp_path) as store:
        store.put(IDS[:100], cache)
        store.flush()
        assert verdict(store, IDS[:110]) == ("hit", 100)
        assert verdict(store, IDS[:70] + [0] * 30) == ("no state", 0)
        for path in files(tmp_path):  # The description is the first.
            path.unlink()
            assert verdict(store, IDS[:110]) == ("evicted", 0)


def test_by_the_callers_own_hashes(tmp_path, small):
    with ChunkStore(tmp_path, "model", chunk_tokens=128, error=0.2) as store:
        store.put([b"a", b"b"], small)
        assert verdict(store, [b"a", b"c"]) == ("never stored", 128)
    for size, reason in ((128, "another setting"), (64, "never stored")):
        assert verdict(ChunkStore(tmp_path, "model", chunk_tokens=size), [b"a"]) == (reason, 0)


def test_a_history_forgets_its_oldest_keys():
    history, keys = History(limit=8), [bytes([n]) * 32 for n in range(20)]
    for key in keys:
        history.add([key])
    assert 4 <= len(known := history.among(keys)) <= 8 and known == keys[-len(known) :]
