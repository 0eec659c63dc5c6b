"""Caches with windows, states, exact rows and tails in a store."""

import itertools
import random
import shutil

import pytest
import torch
from support.caches import ROOT, same_bits
from support.groups import assert_continues, assert_same_exact, grouped
from support.profiles import random_profile
from support.stores import DAMAGE, files, flip, opened

from kvcodec import KVCache, KVCodecError
from kvcodec.store import ChunkStore

IDS = random.Random(0).choices(range(1, 100), k=400)
MODELS = {
    "plain": {"windows": (None, None)},
    "a window": {},
    "a short window": {"windows": (None, 3)},
    "two windows": {"windows": (6, 21, None)},
    "only windows": {"windows": (12, 12)},
    "states": {"windows": (None, None), "states": True},
    "exact rows": {"windows": (None, None), "rows": 1},
    "everything": {"states": True, "rows": 1},
}


def store_at(url, **options):
    return opened(url, **{"chunk_tokens": 8, "lossless": True} | options)


def other_after(length, more=30):
    return IDS[:length] + [100 + each for each in IDS[length : length + more]]


def hit(store, ids, model, tolerance=0.0, device="cpu", **arguments):
    """Returns the length of the hit, once its numbers are checked and the look-up agrees."""
    back = store.get(ids, device=device, **arguments)
    length = back.layout().ends[0] if back else 0
    if back:
        assert_continues(back, ids, length, tolerance, **model)
    assert store.lookup(ids, **arguments) == length
    return length


def test_a_hit_may_end_at_any_chunk_whose_window_is_stored(device):
    with store_at("memory://") as store:
        assert store.put(IDS[:45], grouped(IDS[:45], device=device)) == 40
        assert [hit(store, other_after(n), {}, device=device) for n in (7, 20, 33, 45)] == [
            0,
            16,
            32,
            40,
        ]
        assert hit(store, IDS, {}, end=29) == 29


def test_a_wrapped_cache_hits_at_its_end_until_the_windows_before_it_are_stored_too():
    with store_at("memory://") as store:
        assert store.put(IDS[:45], grouped(IDS[:45], wrapped=True)) == 45
        assert [hit(store, other_after(n), {}) for n in (33, 44, 45)] == [0, 0, 45]
        store.put(IDS[:43], grouped(IDS[:43], wrapped=True))  # It has more of the same chunk.
        assert [hit(store, other_after(n), {}) for n in (43, 45)] == [43, 45]
        store.put(IDS[:35], grouped(IDS[:35]))
        assert hit(store, other_after(33), {}) == 32


def test_states_end_a_hit_only_where_they_were_put(device):
    model = MODELS["states"]
    with store_at("memory://") as store:
        for length in (16, 45):
            store.put(IDS[:length], grouped(IDS[:length], **model, device=device))
        assert [hit(store, other_after(n), model, device=device) for n in (15, 44, 45)] == [
            0,
            16,
            45,
        ]
        assert hit(store, IDS, model, end=44) == 16
        assert [store.branch_point(other_after(n)) for n in (7, 35, 60)] == [0, 32, 40]
        assert store.put(IDS[:32], grouped(IDS[:32], **model)) == 0  # Only the states are new.
        assert hit(store, other_after(35), model) == 32


def test_a_store_that_knows_of_states_serves_no_cache_without_them(tmp_path):
    model = MODELS["states"]
    with store_at(tmp_path, has_states=True) as store:
        store.put(IDS[:24], grouped(IDS[:24], model["windows"]))
        assert (hit(store, IDS, model), store.branch_point(IDS)) == (0, 24)
        store.put(IDS[:16], grouped(IDS[:16], **model))
    files(tmp_path)[0].unlink()  # the description of the groups
    with store_at(tmp_path) as store:
        assert hit(store, IDS, model) == 0


@pytest.mark.parametrize(
    ("name", "other", "message"),
    [
        ("states", MODELS["plain"], "has_states=True"),
        ("exact rows", MODELS["plain"], "exact rows"),
        ("a window", {"windows": (20, None, None)}, "other windows"),
    ],
)
def test_a_cache_of_other_groups_does_not_change_what_hits_hold(name, other, message):
    with store_at("memory://") as store:
        store.put(IDS[:32], grouped(IDS[:32], **MODELS[name]))
        with pytest.raises(KVCodecError, match=message):
            store.put(IDS[:20], grouped(IDS[:20], **other), tail=True)
        assert hit(store, IDS, MODELS[name]) == 32


def test_a_load_that_fails_leaves_the_callers_states_alone(tmp_path):
    model = MODELS["states"]
    with store_at(tmp_path) as store:
        store.put(IDS[:16], grouped(IDS[:16], **model))
    flip(next(path for path in files(tmp_path) if b'"start":8' in path.read_bytes()))
    out, own = grouped(IDS[:16], **model), grouped(IDS[:8], **model)
    with store_at(tmp_path) as store:
        assert store.get_into(IDS, out.keys, out.values, start=8, states=own.states) == 0
    assert_same_exact(own, grouped(IDS[:8], **model))


def test_a_tail_is_kept_only_when_asked_for_and_no_token_is_in_two():
    model = MODELS["plain"]
    with store_at("memory://") as store:
        assert store.put(IDS[:13], grouped(IDS[:13], **model)) == 8
        assert hit(store, IDS, model) == 8
        added = [store.put(IDS[:n], grouped(IDS[:n], **model), tail=True) for n in (13, 15, 15, 3)]
        assert added == [5, 2, 0, 3]
        assert [hit(store, other_after(n), model) for n in (2, 5, 14, 15)] == [0, 3, 13, 15]
        assert hit(store, IDS, model, end=11) == 11


@pytest.mark.parametrize("name", MODELS)
def test_any_order_of_puts_and_losses_gives_right_hits(name, tmp_path):
    model, chance = MODELS[name], random.Random(name)
    with store_at(tmp_path) as store:
        for _ in range(40):
            ids = other_after(chance.choice([11, 26, 60]), 40)[: chance.randrange(1, 50)]
            store.put(ids, grouped(ids, **model, wrapped=chance.random() < 0.6), tail=True)
            store.flush()
            assert hit(store, [*ids, 7], model) >= len(ids)
            for path in chance.sample(files(tmp_path), chance.randrange(2)):
                chance.choice([flip, lambda path: path.unlink()])(path)
            probe = other_after(chance.choice([11, 26, 60]), 40)
            # Without the description of the groups, whole chunks come with all their tokens.
            if back := store.get(probe, end=chance.randrange(len(probe))):
                assert_continues(
                    back, probe, back.layout().ends[0], **model, wrapped=back.start != 0
                )


@pytest.mark.parametrize("damage", ["a flipped bit", "other positions", "no cache"])
def test_whichever_entry_is_damaged_the_hit_is_right_and_a_put_repairs_it(damage, tmp_path):
    model = MODELS["everything"]
    puts = [(IDS[:n], grouped(IDS[:n], **model, wrapped=True)) for n in (8, 35, 37)]
    with store_at(tmp_path / "sound") as store:
        for given in puts:
            store.put(*given)
    names = [path.name for path in files(tmp_path / "sound") if path.stat().st_size > 64]
    lengths = []
    for name, other in itertools.pairwise([*names, names[0]]):
        entries = shutil.copytree(tmp_path / "sound", tmp_path / name) / "entries"
        DAMAGE[damage](entries / name, entries / other)
        with store_at(entries.parent) as store:
            lengths.append(hit(store, IDS, model))
            store.put(*puts[-1])
            assert hit(store, IDS, model) == 37
    assert set(lengths) == {0, 8, 35, 37}


@pytest.mark.parametrize(
    "setting", [{}, {"mix": True}, {"bits": 6}, {"codec": "tkv1"}, "profile"], ids=str
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_attention_is_lossy_and_the_rest_exact_at_every_setting(setting, wrapped, device):
    model = {"windows": (100, None, 100), "states": True, "rows": 1}
    setting = {"profile": random_profile(grouped(IDS))} if setting == "profile" else setting
    with opened("memory://", chunk_tokens=64, **setting) as store:
        for length in (270, 271, 330):
            cache = grouped(IDS[:length], **model, wrapped=wrapped, device=device)
            store.put_async(IDS[:length], cache).wait()
            assert hit(store, IDS, model, tolerance=0.15, device=device) == length
        assert not same_bits(store.get(IDS).keys[0], cache.keys[0][:, -99:])


def test_rows_that_stay_in_a_window_are_compressed_at_most_twice_over_many_turns():
    model = {"windows": (150, None)}
    with opened("memory://", chunk_tokens=64) as store:
        store.put(IDS[:200], grouped(IDS[:200], **model, wrapped=True))
        for length in range(204, 330, 4):
            back, cache = store.get(IDS), grouped(IDS[:length], **model, wrapped=True)
            for old, new in zip(back.keys + back.values, cache.keys + cache.values, strict=True):
                new[:, :-4] = old[:, 4 - new.shape[1] :]
            store.put(IDS[:length], cache)
        assert hit(store, IDS, model, tolerance=0.07 * 2**0.5) == 328


def test_pages_with_slots_for_each_layer(device):
    model = {"states": True, "rows": 4}
    cache, slots = grouped(IDS[:44], **model, device=device), torch.randperm(48)[:44]
    sliding = torch.randperm(48)[:44].where(torch.arange(44) >= 28, -1)
    maps = [sliding, slots, slots]

    def pools():
        return [torch.zeros(12, 2, 4, 32, dtype=torch.bfloat16, device=device) for _ in maps]

    keys, values = pools(), pools()
    for pool, rows, own in zip(keys + values, cache.keys + cache.values, maps * 2, strict=True):
        pool[own[own >= 0] // 4, :, own[own >= 0] % 4] = rows[:, own >= 0].transpose(0, 1)
    exact = {"states": cache.states, "exact_rows": cache.exact_rows}
    with store_at("memory://") as store:
        store.put(
            IDS[:44],
            KVCache(keys, values, window=cache.window, rope=cache.rope, **exact),
            slots=maps,
        )
        assert hit(store, IDS, model) == 44
        out = KVCache(
            pools(),
            pools(),
            **{k: {n: 0 * x for n, x in each.items()} for k, each in exact.items()},
        )
        given = {
            "slots": maps,
            "window": cache.window,
            "states": out.states,
            "exact_rows": out.exact_rows,
        }
        for lacking in ("states", "exact_rows"):
            with pytest.raises(KVCodecError, match=lacking):
                store.get_into(IDS, out.keys, out.values, **given | {lacking: None})
        assert store.get_into(IDS, out.keys, out.values, **given) == 44
    assert_same_exact(out, cache)
    assert all(map(same_bits, out.keys[1:] + out.values[1:], keys[1:] + values[1:]))
    needed = sliding[32:]  # The window begins at 33, in the chunk from 32 on.
    assert same_bits(out.keys[0][needed // 4, :, needed % 4], keys[0][needed // 4, :, needed % 4])


def test_a_caller_gets_every_row_that_its_own_windows_need():
    whole = grouped(IDS[:40])
    with store_at("memory://") as store:
        store.put(IDS[:40], whole)
        for window, first in [(None, 0), ([12, None, None], 24), (20, 16)]:
            out = whole.converted(lambda array: torch.zeros_like(whole.array(array)))
            assert store.get_into(IDS, out.keys, out.values, window=window) == 40
            assert not out.keys[0][:, :first].any()
            assert same_bits(out.keys[0][:, first:], whole.keys[0][:, first:])
            assert same_bits(out.keys[1], whole.keys[1])
        store.put(IDS[:40], grouped(IDS[:40], wrapped=True), salt=1)
        hits = [store.get_into(IDS, out.keys, out.values, salt=1, window=n) for n in (None, 13, 12)]
        assert hits == [0, 0, 40]


def test_plain_chunks_do_not_serve_a_caller_who_needs_states():
    plain = grouped(IDS[:16], (None, None))
    with store_at("memory://") as store:
        store.put(IDS[:16], plain)
        assert store.get_into(IDS, plain.keys, plain.values, states={"s": torch.zeros(1)}) == 0


def test_a_list_of_starts_means_nothing_once_the_windows_are_declared():
    whole = grouped(IDS[:32], (None, None))
    with store_at("memory://") as store:
        store.put(IDS[:16], grouped(IDS[:16], (None, None)))
        later = whole.converted(lambda array: whole.array(array)[:, 16:])
        later.start = [16, 16]
        assert store.put(IDS[:32], later) == 16
        assert hit(store, IDS, {"windows": (None, None)}) == 32


def test_an_entry_of_another_fp8_scale_ends_the_hit():
    def scaled(length, scale):
        return KVCache([grouped(IDS[:length]).keys[0].to(torch.float8_e4m3fn)], key_scale=scale)

    with store_at("memory://") as store:
        store.put(IDS[:12], scaled(12, 2.0), tail=True)
        store._stack.remove_copies(*first_chunk(store))
        store.put(IDS[:8], scaled(8, 3.0))
        assert (store.get(IDS).tokens, store.get(IDS).key_scale) == (8, 3.0)


def first_chunk(store):
    entries = store._stack.memories[0]._entries
    return next((key, each.header) for key, each in entries.items() if each.tokens == 8)


def test_shards_agree_on_a_length_at_which_all_have_states(tmp_path):
    model = MODELS["states"]
    for shard, lengths in enumerate([(8, 16, 32), (8, 24)]):
        with store_at(tmp_path, shard=shard) as store:
            for length in lengths:
                store.put(IDS[:length], grouped(IDS[:length], **model))
    with store_at(tmp_path) as store:
        assert [store.lookup(IDS, shards=shards) for shards in ([0], [1], [0, 1])] == [32, 24, 8]


def test_a_chunk_store_has_states_at_its_chunks_ends():
    hashes, model = [bytes([n]) for n in range(4)], MODELS["everything"]
    with ChunkStore("memory://", "model", chunk_tokens=8, lossless=True) as store:
        store.put(hashes[:3], grouped(IDS[:24], **model, wrapped=True))
        assert (store.lookup(hashes), store.lookup(hashes[:2])) == (24, 0)
        assert_continues(store.get(hashes), IDS, 24, **model)


def test_the_metadata_comes_back():
    for model, wrapped in itertools.product(MODELS.values(), (False, True)):
        cache = grouped(IDS[:29], **model, wrapped=wrapped)
        cache.metadata = {"a": [1]}
        with store_at("memory://") as store:
            store.put(IDS[:29], cache)
            assert store.get(IDS).metadata == {"a": [1]}


def test_the_golden_entries_still_hit(tmp_path):
    with store_at(
        shutil.copytree(ROOT / "tests/data/golden/groups_v2/store", tmp_path / "a")
    ) as store:
        assert hit(store, IDS, MODELS["everything"]) == 29


def test_a_released_window_entry_hits_and_is_continued_by_new_entries(tmp_path):
    with store_at(shutil.copytree(ROOT / "tests/data/golden/window_v1", tmp_path / "a")) as store:
        assert hit(store, IDS, {}) == 29
        assert store.put(IDS[:35], grouped(IDS[:35], wrapped=True)) == 35 - 24  # Its parts serve.
        assert [hit(store, other_after(n), {}) for n in (30, 35)] == [29, 35]
