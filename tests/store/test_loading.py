"""Loads that are read by several threads, and decoded a group of chunks at a time."""

import shutil
import sys
import threading
import types

import numpy as np
import pytest
import torch
from support.caches import assert_same, moved, real, same_bits
from support.sliding import LONG, fp8
from support.stores import DAMAGE, IDS, chunk_bytes, files, head, opened, pages, rows, stacked

from kvcodec import KVCache, codec
from kvcodec.bench.timing import gpu_memory
from kvcodec.store import loading, read_ahead
from kvcodec.store.tiers import disk


@pytest.fixture
def piecemeal(monkeypatch):
    """Has small entries treated like large ones: read one by one, and decoded in small groups."""
    monkeypatch.setattr(read_ahead, "LARGE_ENTRY_BYTES", 0)
    monkeypatch.setattr(read_ahead, "_READ_BYTES", 0)
    monkeypatch.setattr(loading, "_MAX_GROUP_BYTES", 60_000)


def test_any_range_comes_back_right(tmp_path, small, device, piecemeal):
    small.metadata, expected = {"model": "smol"}, stacked(small).to(device)
    with opened(tmp_path, lossless=True, chunk_tokens=8) as store:
        store.put(IDS, small)
    for tiers in (tmp_path, ["memory://?max_bytes=100kB", tmp_path]):
        with opened(tiers, lossless=True, chunk_tokens=8, gpu_bytes=10_000) as store:
            assert_same(store.get(IDS, device=device), small)
            for start, end in [(0, 256), (3, 250), (77, 201), (64, 65)]:
                pool, slots = pages(device)
                assert store.get_into(IDS, *pool, slots=slots, start=start, end=end) == end - start
                assert same_bits(rows(pool, slots[start:end]), expected[..., start:end, :])
                assert pool.isfinite().sum() == expected[..., start:end, :].numel()
                assert same_bits(
                    stacked(store.get(IDS, device=device, end=end)), expected[..., :end, :]
                )


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("chunk", [0, 8, 13])
def test_damage_in_any_group_ends_the_hit_there(tmp_path, small, device, piecemeal, damage, chunk):
    with opened(tmp_path, chunk_tokens=16) as store:
        store.put(IDS, small)
        whole = store.get(IDS, device=device)
        store.flush()
        DAMAGE[damage](*files(tmp_path)[chunk : chunk + 2])
        if (chunk, damage) == (0, "other shapes"):
            return  # The first chunk decides the shapes, so it cannot have others.
        if not (hit := store.get(IDS, device=device)):
            assert chunk == 0
        else:
            assert_same(hit, head(whole, 16 * chunk))
            assert hit.keys[0].is_contiguous()
        assert store.stats().damaged == 1


def test_a_group_of_another_scale_is_not_joined_to_those_before(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "_MAX_GROUP_BYTES", 0)
    for name, tokens, scale in (("mixed", 200, 0.25), ("other", 16, 0.5)):
        with opened(tmp_path / name, chunk_tokens=8, lossless=True) as store:
            store.put(LONG[:tokens], fp8(tokens, scale))
    shutil.copytree(tmp_path / "other/entries", tmp_path / "mixed/entries", dirs_exist_ok=True)
    with opened(tmp_path / "mixed", chunk_tokens=8, lossless=True) as store:
        assert_same(store.get(LONG), fp8(16, 0.5))


def test_reading_runs_beside_decoding_and_a_bounded_way_ahead(
    tmp_path, small, piecemeal, monkeypatch
):
    with opened(tmp_path, chunk_tokens=2) as store:
        store.put(IDS, small)
    readers, read_at_each_decode = [], []
    read, decode = disk.DiskTier.read, codec.decompress_into
    monkeypatch.setattr(
        disk.DiskTier, "read", lambda *a: readers.append(threading.get_ident()) or read(*a)
    )

    def slowly(chunks, *given, **keywords):
        threading.Event().wait(0.02)
        read_at_each_decode.append(len(readers) - chunks[-1].header.layout.start // 2 - 1)
        decode(chunks, *given, **keywords)

    monkeypatch.setattr(codec, "decompress_into", slowly)
    with opened(tmp_path, chunk_tokens=2) as store:
        assert store.get(IDS).tokens == 256
    assert 0 < max(read_at_each_decode) <= 16 and len(set(readers)) > 2


def test_readers_work_while_another_thread_imports_torch(tmp_path, small, monkeypatch):
    with opened(tmp_path) as store:
        store.put(IDS, small)
    out = np.zeros((2, 3, 3, 256, 64), np.float32)
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    assert opened(tmp_path).get_into(IDS, *out) == 256 and out.any()


def test_an_entry_that_was_read_joins_the_memory_tier_as_it_is(tmp_path, small, monkeypatch):
    with opened(tmp_path) as store:
        store.put(IDS, small)
    read, buffers = disk.DiskTier.read, []
    monkeypatch.setattr(disk.DiskTier, "read", lambda *a: buffers.extend(got := read(*a)) or got)
    with opened(["memory://", tmp_path], max_bytes=9 * chunk_bytes(small)) as store:
        assert store.get(IDS) and store.get(IDS) and len(buffers) == 8
        for buffer in buffers:
            buffer[-1] = 123
        assert {each.data[-1] for each in store._stack.memories[0]._entries.values()} == {123}


@pytest.mark.gpu
@pytest.mark.parametrize("setting", [{}, {"lossless": True}], ids=str)
def test_gpu_memory_does_not_grow_with_the_prompt(url, setting, no_collector):
    tokens, limit = 40_960, 40 << 20
    arrays = [real(8, 256, 128, skip=n).bfloat16().cuda().repeat(1, 160, 1) for n in range(16)]
    cache = moved(KVCache(arrays[:8], arrays[8:]), "cuda")
    out = torch.zeros_like(stacked(cache))
    with opened(url, chunk_tokens=256, gpu_bytes=limit, timeout=30, **setting) as store:
        assert gpu_memory(lambda: store.put(range(tokens), cache)) < 1.05 * limit
        store.flush()
        assert gpu_memory(lambda: store.get_into(range(tokens), *out)) < 1.05 * limit
        assert store.stats().tokens_restored == tokens
    assert (out - stacked(cache)).float().std() <= (0 if setting else 0.08)
