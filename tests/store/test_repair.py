"""Sound entries are never lost, and one put after damage makes a prefix whole."""

import copy
import errno
import os
import shutil

import pytest
import torch
from support import servers
from support.caches import assert_same, real
from support.sliding import LONG, fp8, wrapped
from support.stores import DAMAGE, IDS, SPAN, bad_stream, files, flip, forge, head, opened

from kvcodec import KVCache, KVCodecError, cli
from kvcodec.store import saving
from kvcodec.store.tiers import disk


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        monkeypatch.setattr(saving, "SMALL_CACHE_BYTES", 0)
    return request.param


def stored(url, cache, ids=LONG):
    """Returns an open store that has written the cache."""
    store = opened(url, chunk_tokens=8, lossless=True)
    store.put(ids, cache)
    store.flush()
    return store


def restored(url):
    with opened(url, chunk_tokens=8, lossless=True) as store:
        return store.get(LONG)


def test_one_put_repairs_damage_of_every_kind_at_once(tmp_path, small):
    with opened(tmp_path, chunk_tokens=16) as store:
        store.put(IDS, small)
        whole = store.get(IDS)
        store.flush()
        paths = files(tmp_path)
        for path, damage in zip(paths[2:], DAMAGE.values(), strict=False):
            damage(path, paths[-1])
        assert store.get(IDS).tokens == 32
        assert store.put(IDS, small) == 16 * len(DAMAGE)
    assert_same(opened(tmp_path, chunk_tokens=16).get(IDS), whole)


@pytest.mark.parametrize("first", ["a load", "another store's load", "an eviction"])
def test_one_put_repairs_damage_beyond_where_loads_end(tmp_path, small, size, first):
    cache = head(small, 200)
    with stored(tmp_path, cache) as store:
        paths = files(tmp_path)
        for chunk in (1, 12, 13, 24):
            flip(paths[chunk])
        if first == "an eviction":
            paths[1].unlink()
        else:
            assert (store.get(LONG) if first == "a load" else restored(tmp_path)).tokens == 8
        assert store.put(LONG, cache) == 4 * 8
    assert_same(restored(tmp_path), cache)


def test_a_load_discards_every_bad_stream_that_it_has_read(tmp_path, small, size):
    with opened(tmp_path) as store:
        store.put(IDS, small)
        store.flush()
        for path in files(tmp_path)[2::2]:
            forge(path, bad_stream)
        assert store.get(IDS).tokens == 2 * SPAN
        assert store.put(IDS, small) == 3 * SPAN
        assert store.get(IDS).tokens == 256


@pytest.mark.parametrize("hit", [["near"], ["far"], ["near", "far"]], ids=" and ".join)
def test_one_put_repairs_every_tier_of_damage_that_no_load_has_met(tmp_path, small, hit):
    cache, tiers = head(small, 200), [tmp_path / "near", tmp_path / "far"]
    with stored(tiers, head(cache, 160), LONG[:160]) as store:
        for name in hit:
            for path in files(tmp_path / name)[::9]:
                flip(path)
        assert store.put(LONG, cache) == 40 + (3 * 8 if len(hit) == 2 else 0)
    for tier in tiers:
        assert_same(restored(tier), cache)


@pytest.mark.skipif(not servers.PROGRAM, reason=servers.MISSING)
@pytest.mark.parametrize("nearer", [[], ["memory://"]], ids=["alone", "behind memory"])
def test_one_put_repairs_a_server(tmp_path, small, nearer):
    cache = head(small, 200)
    with servers.Server(tmp_path) as server, stored([*nearer, server.url], cache) as store:
        for name in server.client.keys()[::3]:
            server.client.setrange(name, 500, "damage")
        store.put(LONG, cache)
        store.flush()
        assert_same(restored(server.url), cache)


def test_a_large_put_after_a_hit_reads_at_most_the_head(tmp_path, small, monkeypatch):
    monkeypatch.setattr(saving, "SMALL_CACHE_BYTES", head(small, 160).nbytes - 1)
    read, asked = disk.DiskTier.read, []
    monkeypatch.setattr(
        disk.DiskTier, "read", lambda *given: asked.extend(given[1]) or read(*given)
    )
    with stored(tmp_path, head(small, 160), LONG[:160]) as store:
        assert store.put(LONG[:160], head(small, 160)) == 0 and not asked
        assert store.put(LONG, head(small, 200)) == 40 and len(asked) == 1


def test_a_new_stores_put_repairs_a_large_prefix_and_reads_it_once(tmp_path, small, monkeypatch):
    monkeypatch.setattr(saving, "SMALL_CACHE_BYTES", 0)
    stored(tmp_path, cache := head(small, 200)).close()
    for path in files(tmp_path)[3::9]:
        flip(path)
    with (
        stored(tmp_path, cache) as writer,
        opened(tmp_path, chunk_tokens=8, lossless=True) as reader,
    ):
        assert_same(reader.get(LONG), cache)
        monkeypatch.setattr(disk.DiskTier, "read", None)
        assert writer.put(LONG, cache) == reader.put(LONG, cache) == 0


def test_the_entries_known_to_be_sound_are_bounded(tmp_path, small, monkeypatch):
    monkeypatch.setattr(saving, "SMALL_CACHE_BYTES", 0)
    monkeypatch.setattr("kvcodec.store.stack._MAX_TRUSTED", 4)
    with stored(tmp_path, cache := head(small, 200)) as store:
        flip(files(tmp_path)[0])
        assert store.put(LONG, cache) == 8


@pytest.mark.parametrize("places", [[0], [1], [3, 14], [25], [26], [0, 2, 12, 25, 26]], ids=str)
def test_one_put_repairs_a_windows_chunks_parts_mark_and_window(tmp_path, size, places):
    cache = wrapped(200, 180)
    with stored(tmp_path, wrapped(16, 0), LONG[:16]) as store:
        store.put(LONG, cache)
        store.flush()
        paths = files(tmp_path)
        assert len(paths) == 27
        for place in places:
            flip(paths[place])
        if size == "large":
            assert getattr(store.get(LONG), "tokens", 0) <= 16
        store.put(LONG, cache)
    assert_same(restored(tmp_path), cache)


def make_unreadable(monkeypatch, path, code):
    """Makes opening `path` fail until the file is replaced, as a bad sector would."""
    real_open, twin = os.open, path.parent.parent / "twin"
    os.link(path, twin)

    def failing(name, *arguments, **options):
        if name == str(path) and path.exists() and path.samefile(twin):
            raise MemoryError if code is None else OSError(code, os.strerror(code))
        return real_open(name, *arguments, **options)

    monkeypatch.setattr(os, "open", failing)
    return twin


@pytest.mark.parametrize(("code", "chunk"), [(errno.EIO, 24), (errno.EACCES, 5)])
def test_an_unreadable_chunk_ends_the_hit_until_it_is_put_again(
    tmp_path, small, size, monkeypatch, capsys, code, chunk
):
    cache = head(small, 200)
    with stored(tmp_path, cache) as store:
        make_unreadable(monkeypatch, files(tmp_path)[chunk], code)
        assert_same(store.get(LONG), head(cache, 8 * chunk))
        assert cli.main(["store", "stats", str(tmp_path)]) == 0
        assert cli.main(["store", "verify", str(tmp_path)]) == 1
        assert cli.main(["store", "prune", str(tmp_path), "--damaged"]) == 0
        assert "1 of 25 entries could not be read" in capsys.readouterr().err
        assert len(files(tmp_path)) == 25 and store.stats().errors == 1
        assert store.put(LONG, cache) == 8
    assert_same(restored(tmp_path), cache)


@pytest.mark.parametrize("code", [errno.ENOMEM, errno.EMFILE, None])
def test_a_chunk_is_kept_if_resources_to_read_it_run_out(tmp_path, small, monkeypatch, code):
    with stored(tmp_path, head(small, 200)) as store:
        path = files(tmp_path)[5]
        twin = make_unreadable(monkeypatch, path, code)
        assert store.get(LONG).tokens == 40
        store.put(LONG, head(small, 200))
    assert path.samefile(twin) and not store.stats().damaged


@pytest.mark.parametrize("cache", [wrapped(200, 0), wrapped(200, 180)], ids=["chunks", "window"])
@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        torch.OutOfMemoryError(),
        KVCodecError("1,000 bytes do not fit on cpu"),
        KVCodecError("cuda:0 has no room for 1,000 more bytes"),
    ],
    ids=repr,
)
def test_running_out_of_memory_is_not_damage(tmp_path, monkeypatch, cache, error):
    def fail(*_, **__):
        raise copy.copy(error)  # The parameter outlives the test, and so would its traceback.

    with stored(tmp_path, cache) as store:
        with monkeypatch.context() as patch:
            for module in ("parts", "coders"):  # One restores, and the other checks.
                patch.setattr(f"kvcodec.codec.{module}.coder_for_reading", fail)
            with pytest.raises(type(error)):
                store.get(LONG)
            assert cli.main(["store", "prune", str(tmp_path), "--damaged"]) == 1
            if not isinstance(error, torch.OutOfMemoryError):  # a put checks on the CPU
                files(tmp_path)[3].unlink()
                assert store.put(LONG, cache) == 8
        assert_same(store.get(LONG), cache)
        assert not store.stats().damaged


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (fp8(16, 0.5), fp8(200, 0.25)),
        (KVCache([real(2, 16, 16).half()]), KVCache([real(2, 200, 16)])),
        (KVCache([real(2, 16, 16)]), KVCache([real(2, 200, 16)] * 2)),
        (wrapped(16, 0), wrapped(200, 180, torch.bfloat16)),
        (
            wrapped(16, 4, torch.float8_e4m3fn, key_scale=0.5),
            wrapped(200, 180, torch.float8_e4m3fn, key_scale=0.25),
        ),
    ],
    ids=["scale", "dtype", "layers", "a window's dtype", "a window's scale"],
)
def test_a_cache_that_cannot_continue_a_prefix_is_refused(tmp_path, size, first, second):
    with stored(tmp_path, first, LONG[:16]) as store:
        with pytest.raises(KVCodecError, match="name them in salt="):
            store.put(LONG, second)
        assert store.put(LONG, second, salt="its own")
        assert_same(store.get(LONG), first)
        assert_same(store.get(LONG, salt="its own"), second)
        assert not store.stats().damaged


@pytest.mark.parametrize("winner", [0.5, 0.25])
def test_chunks_of_two_scales_are_kept_apart_until_a_put_decides(tmp_path, size, winner):
    """Two writers that race can leave such a prefix."""
    tiers = [tmp_path / "near", tmp_path / "far"]
    stored(tiers, fp8(200, 0.25)).close()
    stored(tmp_path / "other", fp8(16, 0.5), LONG[:16]).close()
    for tier in tiers:
        shutil.copytree(tmp_path / "other/entries", tier / "entries", dirs_exist_ok=True)
    with opened(tiers, chunk_tokens=8, lossless=True) as store:
        assert_same(store.get(LONG), fp8(16, 0.5))
        assert len(files(tiers[0])) == 25 and not store.stats().damaged
        assert store.put(LONG, fp8(200, winner)) == (184 if winner == 0.5 else 16)
    for tier in tiers:
        assert_same(restored(tier), fp8(200, winner))


def test_a_window_is_not_joined_to_parts_of_another_scale(tmp_path, size):
    mine, other = (wrapped(200, 180, torch.float8_e4m3fn, key_scale=s) for s in (0.5, 0.25))
    stored(tmp_path / "other", other).close()
    with stored(tmp_path, mine) as store:
        shutil.copy(files(tmp_path / "other")[-1], tmp_path / "entries")
        assert store.get(LONG) is None and not store.stats().damaged
        store.put(LONG, mine)
        assert_same(store.get(LONG), mine)
