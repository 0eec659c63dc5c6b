"""A full directory keeps a prefix's beginning, although its chunks are written side by side."""

import types
from itertools import permutations

from support.directories import before_each, key_of, numbers_in, tier_in, write

from kvcodec.store.tiers import disk
from kvcodec.store.tiers.disk_eviction import Candidates
from kvcodec.store.tiers.protocol import PrefixUse, unpooled


def prefix_of(chunks):
    return PrefixUse([key_of(number) for number in range(chunks)])


def overtake(monkeypatch, method, action):
    """Runs `action` after the next call of a method of `Candidates`. A list gets its result."""
    function, results = getattr(Candidates, method), []

    def overtaken(*given):
        monkeypatch.setattr(Candidates, method, function)
        result = function(*given)
        results.append(action())
        return result

    monkeypatch.setattr(Candidates, method, overtaken)
    return results


def test_a_prefix_keeps_its_beginning_in_whatever_order_it_is_written(tmp_path):
    for trial, order in enumerate(permutations(range(5))):
        tier, use = tier_in(folder := tmp_path / str(trial), entries=3), prefix_of(5)
        for number in order:
            write(tier, number, use=use)
        assert numbers_in(folder) == [0, 1, 2], order


def test_a_later_chunks_writer_does_not_take_an_earlier_ones_room(tmp_path, monkeypatch):
    tier, use = tier_in(tmp_path, entries=3), prefix_of(5)
    assert write(tier, 1, 2, 3, use=use)
    written = overtake(monkeypatch, "refill", lambda: write(tier, 4, use=use))
    assert write(tier, 0, use=use)
    assert written == [False] and numbers_in(tmp_path) == [0, 1, 2]


def test_a_large_early_entry_displaces_many_later_ones_and_no_earlier_one(tmp_path):
    tier, use, size = tier_in(tmp_path, entries=50), prefix_of(51), 40 * 4096
    assert write(tier, 0, *range(2, 51), use=use)
    assert tier.write(key_of(1), types.SimpleNamespace(data=unpooled(size), size=size), use)
    assert numbers_in(tmp_path) == list(range(12))


def test_a_long_prefixs_end_is_found_without_asking_for_each_chunk(tmp_path, monkeypatch):
    tier, use, asked = tier_in(tmp_path, entries=3), prefix_of(500), []
    assert write(tier, 1, 2, 3, use=use)
    before_each(monkeypatch, disk.DiskTier, "_path", lambda _, key: asked.append(key))
    assert write(tier, 0, use=use)
    assert numbers_in(tmp_path) == [0, 1, 2] and len(asked) < 10


def test_a_chunk_that_arrives_after_the_end_was_found_gives_way_first(tmp_path, monkeypatch):
    tier, use = tier_in(tmp_path, entries=3), prefix_of(5)
    assert write(tier, 1, 2, 4, use=use)
    written = overtake(monkeypatch, "listed_among", lambda: write(tier, 3, use=use))
    assert write(tier, 0, use=use)
    assert written == [True] and numbers_in(tmp_path) == [0, 1, 2]
