"""Everything that belongs in a key keeps entries apart, and the store's bounds hold."""

import shutil

import pytest
from support.caches import assert_same, real
from support.sliding import LONG, wrapped
from support.stores import IDS, files, head, opened

from kvcodec import KVCache, KVCodecError
from kvcodec.store import entry, stack
from kvcodec.store.keys import label


def test_labels_that_look_alike_differ():
    values = [1, "1", "0x1", 1.0, True, b"1", "31", [1], {"int": "0x1"}, {"bytes": "31"}, None, []]
    assert len({label("a salt", value) for value in values}) == len(values)


def test_the_lane_width_is_part_of_the_key(tmp_path, small):
    with opened(tmp_path, codec="tkv1", lane_ch=16) as store:
        store.put(IDS[:32], head(small, 32))
    for lane_ch, hit in [(16, 32), (32, 0), (None, 0)]:
        assert opened(tmp_path, codec="tkv1", lane_ch=lane_ch).lookup(IDS) == hit


@pytest.mark.parametrize("other", [{"shard": 1}, {"chunk_tokens": 64}, {"namespace": "other"}])
@pytest.mark.parametrize("length", [20, 70], ids=["a window alone", "with parts"])
def test_a_wrapped_cache_shares_no_entry_with_another_stores(tmp_path, other, length):
    for options in ({}, other):
        with opened(tmp_path, **options) as store:
            assert store.put(LONG[:length], wrapped(length, 10)) == length


def test_parts_of_different_layers_are_kept_apart():
    rows = [real(1, 70, 16, skip=16 * layer) for layer in range(2)]
    with opened("memory://", lossless=True) as store:
        for length, starts in [(40, [10, 0]), (70, [0, 10])]:
            cache = KVCache(
                [x[:, s:length] for x, s in zip(rows, starts, strict=True)], start=starts
            )
            store.put(LONG[:length], cache)
            assert_same(store.get(LONG), cache)


def test_an_entry_under_another_prompts_name_is_not_served(tmp_path, small):
    """Its positions and shapes are right, so only the key inside it tells."""
    with opened(tmp_path) as store:
        for salt in "ab":
            store.put(IDS[:32], head(small, 32), salt=salt)
            store.flush()
        shutil.copy(*files(tmp_path))
        assert store.get(IDS, salt="a") is None and store.stats().damaged == 1


def test_an_entry_that_could_not_be_read_back_is_refused(small, monkeypatch):
    monkeypatch.setattr(entry, "MAX_BYTES", 1000)
    with pytest.raises(KVCodecError, match="smaller chunk_tokens"):
        opened("memory://").put(IDS, small)


@pytest.mark.parametrize(("tier", "least_cost"), [("memory", 2048), ("disk", 4096)])
def test_tiny_entries_are_charged_for_their_overhead(tmp_path, tier, least_cost):
    url = "memory://" if tier == "memory" else tmp_path
    with opened(url, chunk_tokens=1, max_bytes=10 * least_cost) as store:
        store.put(IDS[:40], KVCache([real(1, 40, 2)]))
        store.flush()
        assert 5 < store.lookup(IDS) <= 10


def test_the_record_of_failed_loads_is_bounded(monkeypatch):
    monkeypatch.setattr(stack, "_MAX_SUSPECTS", 4)
    tiers, keys = (
        stack.TierStack([], timeout=1, queue_bytes=0, chunk_tokens=16),
        [bytes([i]) for i in range(10)],
    )
    for key in keys:
        tiers.suspects.remember(key)
    assert keys[-1] in tiers.suspects and sum(key in tiers.suspects for key in keys) <= 4
