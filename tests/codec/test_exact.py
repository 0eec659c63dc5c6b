"""States and exact rows in a .kvc, windows, and slots for each layer."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.caches import ROOT, pieces_of, real, resealed, rms, same_bits
from support.groups import assert_same_exact, grouped
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError
from kvcodec.runtime.arrays import EXACT_ITEM_SIZES

IDS = list(range(3, 67))
SETTINGS = [{}, {"lossless": True}, {"mix": True}, {"bits": 6}, {"codec": "tkv1"}, "profile"]


def hybrid(device="cpu"):
    return grouped(IDS, states=True, rows=4, device=device)


def options_for(setting, cache):
    return {"profile": random_profile(cache)} if setting == "profile" else setting


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_states_and_exact_rows_come_back_bit_for_bit_at_any_setting(setting, device):
    cache = hybrid(device)
    options = options_for(setting, cache)
    data = kvcodec.compress(cache, **options)
    back = kvcodec.decompress(data, device=device, profile=options.get("profile"))
    assert_same_exact(back, cache)
    assert (back.window, back.states["count"].device.type) == ([12, None, None], device)
    assert rms(back.values[2], cache.values[2]) < 0.15
    assert len(data) <= kvcodec.max_size(cache, **options)
    kvcodec.verify(data)


@pytest.mark.parametrize("dtype", EXACT_ITEM_SIZES)
def test_every_type_shape_and_bit_pattern_is_kept(dtype, device):
    dtype, states = getattr(torch, dtype), {}
    for shape in [(), (0, 3), (7,), (3, 2049), (1, 2, 1100, 64), (5, 128)]:
        data = torch.randint(2 if dtype == torch.bool else 256, (*shape, dtype.itemsize))
        states[str(shape)] = data.to(device, torch.uint8).view(dtype).squeeze(-1)
    states["strided"] = states["(5, 128)"].T[::2]
    cache = KVCache([real(1, 4, 8).to(device)], states=states)
    data = kvcodec.compress(cache)
    assert_same_exact(kvcodec.decompress(data, device=device), cache)
    assert len(data) <= kvcodec.max_size(cache)


def test_a_real_state_shrinks_a_little():
    state = real(8, 128, 128).bfloat16()
    assert (
        len(kvcodec.compress(KVCache([real(1, 1, 8)], states={"s": state}))) < 0.75 * state.nbytes
    )


def test_a_range_has_its_exact_rows_and_states_only_if_it_reaches_the_end(device):
    cache, chunks = hybrid(), []
    for start, end in ((0, 32), (32, 64)):
        chunk = cache.converted(lambda a, cut=slice(start, end): cache.array(a)[:, cut])
        chunk.start, chunk.states = start, grouped(IDS[:end], states=True).states
        chunk.exact_rows = {"index": cache.exact_rows["index"][:, start // 4 : end // 4]}
        chunks.append(kvcodec.compress(chunk))
    for data in (kvcodec.compress(cache), chunks):
        middle, end = (kvcodec.decompress(data, tokens=(8, t), device=device) for t in (40, 64))
        assert same_bits(middle.exact_rows["index"], cache.exact_rows["index"][:, 2:10])
        assert not middle.states
        assert same_bits(end.states["recurrent"], cache.states["recurrent"])
        assert not kvcodec.decompress(data, layers=[0, 1, 2]).exact_layouts()
        with pytest.raises(KVCodecError, match="stands for 4 tokens"):
            kvcodec.decompress(data, tokens=(0, 6))


def test_no_destination_is_left_unfilled_and_no_state_is_left_behind(device):
    cache, data = hybrid(device), kvcodec.compress(hybrid())
    out = cache.converted(lambda array: torch.zeros_like(cache.array(array)))
    out.states = {name: torch.zeros_like(x) for name, x in cache.states.items()}
    out.exact_rows = {"index": torch.zeros(1, 5, 16, dtype=torch.uint8, device=device).mT}
    given = {"states": out.states, "exact_rows": out.exact_rows}
    for changes, message in [
        ({"states": None}, r"without states\['recurrent'\]"),
        ({"states": out.states | {"other": out.keys[0]}}, "'other', which is not stored"),
        ({"states": out.states | {"count": out.states["count"].int()}}, r"must be \[\] int64"),
        ({"exact_rows": [out.keys[0]]}, "must be a dict"),
    ]:
        with pytest.raises(KVCodecError, match=message):
            kvcodec.decompress_into(data, out.keys, out.values, **given | changes)
    with pytest.raises(KVCodecError, match="pass layers="):
        kvcodec.plan(data, device=device)
    kvcodec.decompress_into(data, out.keys, out.values, **given)
    assert_same_exact(out, cache)


def test_numpy_arrays_are_sources_and_destinations():
    state, keys = np.arange(6, dtype=">i4").reshape(2, 3), np.ones((1, 2, 4), np.float32)
    out = np.zeros((3, 2), np.int32).T
    data = kvcodec.compress(KVCache([keys], states={"s": state}))
    kvcodec.decompress_into(data, [keys], states={"s": out})
    assert (out == state).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"window": 0}, "window must be a whole number"),
        ({"window": [4, 4]}, "2 entries for 1 layers"),
        ({"states": {"s": 1.0}}, "is a float, not an array"),
        ({"states": {"a\nb": torch.ones(1)}}, "printable"),
        ({"states": {"s": torch.ones(1, dtype=torch.complex64)}}, "not supported"),
        ({"exact_rows": {"r": torch.ones(4)}}, "number of axes"),
        ({"exact_rows": {"r": torch.ones(3, 2)}}, "3 rows for 4 tokens"),
    ],
)
def test_bad_fields_are_refused(fields, message):
    with pytest.raises(KVCodecError, match=message):
        kvcodec.compress(KVCache([real(1, 4, 8)], **fields))


def test_damage_and_false_claims_are_refused():
    data = kvcodec.compress(hybrid())
    header, pieces = pieces_of(data)
    flipped = bytearray(data)
    flipped[-20] ^= 1
    for check in (kvcodec.verify, kvcodec.decompress):
        with pytest.raises(KVCodecError, match="fails its checksum"):
            check(flipped)
    index, recurrent, count = header.exact
    huge = replace(header, exact=(index, recurrent._replace(shape=(1024, 1024)), count))
    with pytest.raises(KVCodecError, match="damaged"):
        kvcodec.decompress(resealed(huge, pieces))


def test_info_describes_the_groups_and_counts_their_bytes():
    described = kvcodec.info(kvcodec.compress(cache := hybrid()))
    fields = json.loads(json.dumps(described.to_dict()))
    assert (described.raw_size, fields["window"]) == (cache.nbytes, [12, None, None])
    assert fields["states"]["count"] == {"shape": [], "dtype": "int64"}
    assert fields["exact_rows"] == {"index": {"shape": [1, 16, 5], "dtype": "uint8"}}


def test_the_golden_file_still_opens(device):
    golden = ROOT / "tests/data/golden/groups_v2"
    back = kvcodec.load(golden / "cache.kvc", device=device)
    expected = grouped(IDS[:20], wrapped=True, states=True, rows=4)
    assert_same_exact(back, expected)
    assert (back.start, back.window) == ([9, 0, 0], [12, None, None])


@pytest.mark.parametrize("setting", SETTINGS, ids=str)
def test_each_layer_may_have_its_own_slots(setting, device):
    cache = grouped(list(range(300)), device=device)
    cache.keys[1][:, 77] = cache.values[1][:, 77] = 0.01  # Small rows take a way of their own.
    options = options_for(setting, cache)
    shared, own = torch.randperm(320)[:300], torch.randperm(640)[:300].to(device)
    maps, sizes = [shared, own, shared], [(20, 16), (20, 32), (40, 8)]

    def pools():
        return [
            torch.zeros(n, 2, size, 32, dtype=torch.bfloat16, device=device) for n, size in sizes
        ]

    def places(layer):
        return maps[layer] // sizes[layer][1], slice(None), maps[layer] % sizes[layer][1]

    paged = KVCache(pools(), pools(), rope=cache.rope, window=cache.window)
    for array in cache.layout().arrays:
        paged.array(array)[places(array.layer)] = cache.array(array).transpose(0, 1)
    data, profile = kvcodec.compress(paged, slots=maps, **options), options.get("profile")
    assert data == kvcodec.compress(cache, **options)
    expected = kvcodec.decompress(data, device=device, profile=profile)
    for layers in (None, [2, 1]):
        keys, values = pools(), pools()
        kvcodec.decompress_into(data, keys, values, slots=maps, layers=layers, profile=profile)
        for layer in layers or range(3):
            assert rms(keys[layer][places(layer)].transpose(0, 1), expected.keys[layer]) < 0.01
    for bad, message in [(maps[:2], "2 slot maps for 3"), ([own] * 3, "beyond the 20 pages of 16")]:
        with pytest.raises(KVCodecError, match=message):
            kvcodec.decompress_into(data, keys, values, slots=bad, profile=profile)
