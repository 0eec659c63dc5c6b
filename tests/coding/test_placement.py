"""Ranges, layers, chunks, strides and pages, held against a whole decode on the CPU."""

import numpy as np
import pytest
import torch
from support.caches import arrays, assert_same, real, rotated, same_bits

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, compress, decompress, decompress_into

TOKENS, ROPE = 1100, Rope(1e4)


@pytest.fixture
def stored(codec):
    keys = [rotated(real(2, TOKENS, 32, skip=64 * i), ROPE, 7).bfloat16() for i in range(3)]
    values = [real(2, TOKENS, 32, skip=999 + 64 * i).bfloat16() for i in range(3)]
    data = compress(KVCache(keys, values, rope=ROPE, start=7), codec=codec)
    whole = decompress(data)
    return data, torch.stack([torch.stack(whole.keys), torch.stack(whole.values)])


def blank(*shape, device, dtype=torch.bfloat16):
    return torch.full(shape, 77, dtype=dtype, device=device)


@pytest.mark.parametrize(
    "wanted", [(0, 1100), (0, 1), (127, 129), (1000, 1030), (500, 500)], ids=str
)
def test_token_ranges_and_layers(stored, wanted, device):
    data, whole = stored
    part = decompress(data, tokens=wanted, layers=[2, 0], device=device)
    assert (part.start, part.tokens) == (7 + wanted[0], wanted[1] - wanted[0])
    got = torch.stack([torch.stack(part.keys), torch.stack(part.values)])
    assert same_bits(got, whole[:, [2, 0], :, slice(*wanted)])


def test_a_full_size_destination_gets_only_the_rows_asked_for(stored, device):
    data, whole = stored
    out, expected = blank(*whole.shape, device=device), blank(*whole.shape, device="cpu")
    decompress_into(data, *out, tokens=(100, 300), layers=[1])
    expected[:, 1, :, 100:300] = whole[:, 1, :, 100:300]
    assert same_bits(out, expected)


@pytest.mark.parametrize(
    "view",
    [
        lambda buffer: buffer[:, :, :2, :TOKENS, :32],
        lambda buffer: buffer[:, :, 1:, 3 : 3 + TOKENS, 1:33],
        lambda buffer: buffer[:, :, ::2, :TOKENS, ::2],
        lambda buffer: buffer.view(2, 3, 64, -1, 3).transpose(2, 4)[:, :, :2, :TOKENS, :32],
    ],
)
def test_strided_destinations(stored, view, device):
    data, whole = stored
    out, expected = (blank(2, 3, 3, TOKENS + 4, 64, device=where) for where in (device, "cpu"))
    decompress_into(data, *view(out))
    view(expected).copy_(whole)
    assert same_bits(out, expected)


def test_numpy_destinations(stored):
    out = np.zeros((2, 3, 2, TOKENS, 32), np.float32)
    decompress_into(stored[0], *out[..., ::-1, :])
    assert same_bits(torch.from_numpy(out).flip(3).bfloat16(), stored[1])


PAGE_ORDERS = {
    "heads first": (0, 1, 2, 3),
    "tokens first": (0, 2, 1, 3),
    "transposed": (1, 0, 3, 2),
}


def pool(order, page_size, device):
    shape = [2400 // page_size, 2, page_size, 32]
    memory = blank(2, 3, *(shape[axis] for axis in order), device=device)
    return memory.permute(0, 1, *(2 + order.index(axis) for axis in range(4)))


@pytest.mark.parametrize("order", PAGE_ORDERS.values(), ids=PAGE_ORDERS)
@pytest.mark.parametrize(("page_size", "slot_type"), [(16, torch.int64), (3, torch.int32)])
@pytest.mark.parametrize("short_map", [False, True])
def test_paged_destinations(stored, order, page_size, slot_type, short_map, device):
    data, whole = stored
    slots = torch.randperm(2400)[:TOKENS]
    slots[::9] = -1
    given = (slots[90:1050] if short_map else slots).to(device, slot_type)
    out, expected = pool(order, page_size, device), pool(order, page_size, "cpu")
    decompress_into(data, *out, slots=given, tokens=(90, 1050))
    for token, slot in list(enumerate(slots.tolist()))[90:1050]:
        if slot >= 0:
            expected[:, :, slot // page_size, :, slot % page_size] = whole[:, :, :, token]
    assert same_bits(out, expected)


@pytest.mark.parametrize("order", PAGE_ORDERS.values(), ids=PAGE_ORDERS)
def test_paged_sources_never_read_unused_rows(stored, order, codec, device):
    whole = stored[1].to(device)
    slots = torch.randperm(2400)[:TOKENS].to(device)
    pages = pool(order, 16, device).fill_(torch.nan)
    pages[:, :, slots // 16, :, slots % 16] = whole.movedim(3, 0)
    paged = compress(KVCache(*pages, rope=ROPE), slots=slots, codec=codec)
    assert paged == compress(KVCache(*whole, rope=ROPE), codec=codec)


@pytest.mark.parametrize("bad", [2400, -2, 2**40])
def test_slots_out_of_range(stored, bad, codec, device):
    slots = torch.arange(TOKENS, device=device)
    slots[5] = bad
    out = pool((0, 1, 2, 3), 16, device)
    for given in (slots, slots.tolist()):
        with pytest.raises(KVCodecError, match="slot"):
            decompress_into(stored[0], *out, slots=given)
        with pytest.raises(KVCodecError, match="slot"):
            compress(KVCache(*out), slots=given, codec=codec)
    assert (out[:, :, 70:] == 77).all()


def test_a_destination_of_more_than_2_to_the_31_elements(codec, device):
    x = real(2, 3, 64).bfloat16()
    data = compress(KVCache([x]), codec=codec)
    pages = torch.empty(2**20 + 1, 2, 16, 64, dtype=torch.bfloat16, device=device)
    slots = [0, 5, len(pages) * 16 - 1]
    decompress_into(data, [pages], slots=slots)
    assert same_bits(pages[-1, :, -1], decompress(data).keys[0][:, 2])
    back = decompress(compress(KVCache([pages]), slots=slots, codec=codec, max_error=0.01))
    assert (back.keys[0][:, 2] - pages[-1, :, -1].cpu()).abs().max() < 0.03


def test_wrong_destinations_are_refused_before_anything_is_written(stored, device):
    data, whole = stored
    keys, values = (list(kind) for kind in blank(*whole.shape, device=device))
    last = values[2]
    wrong = [last[:, 1:], last[:1], last[..., 1:], last.int(), last[:1].expand_as(last), None]
    for candidate in [[*values[:2], tensor] for tensor in wrong] + [values[:2], None]:
        with pytest.raises(KVCodecError):
            decompress_into(data, keys, candidate)
    with pytest.raises(KVCodecError, match="with slots"):
        decompress_into(data, keys, values, slots=range(TOKENS))
    assert all((tensor == 77).all() for tensor in keys + values)


@pytest.mark.parametrize(
    "options",
    [{"tokens": (5, 4)}, {"tokens": (0, 1101)}, {"tokens": 5}, {"layers": [3]}, {"layers": [1, 1]}],
    ids=str,
)
def test_bad_selections(stored, options):
    with pytest.raises(KVCodecError):
        decompress(stored[0], **options)


def test_a_range_counts_positions_when_layers_differ(codec, device):
    cache = KVCache([real(1, 200, 16), real(1, 50, 16)], start=[10, 160], rope=ROPE)
    data = compress(cache, codec=codec)
    whole, part = decompress(data), decompress(data, tokens=(140, 170), device=device)
    assert part.start == [150, 160]
    assert same_bits(part.keys[0], whole.keys[0][:, 140:170])
    assert same_bits(part.keys[1], whole.keys[1][:, :20])
    assert decompress(data, tokens=(0, 9), device=device).keys[1].shape == (1, 0, 16)


def test_consecutive_chunks(stored, codec, device):
    whole = stored[1]
    chunks = [
        compress(KVCache(*whole[..., a:b, :], rope=ROPE, start=7 + a), codec=codec)
        for a, b in [(0, 256), (256, 512), (512, 512), (512, 700)]
    ]
    apart = [arrays(decompress(chunk)) for chunk in chunks]
    joined = decompress(chunks, tokens=(200, 600), device=device)
    assert joined.start == 207
    for array, *parts in zip(arrays(joined), *apart, strict=True):
        assert same_bits(array, torch.cat(parts, 1)[:, 200:600])
    other = compress(KVCache(whole[0, :, :, :9], start=263), codec=codec)
    for wrong, cause in [(chunks[::3], "not consecutive"), ([chunks[0], other], "differs")]:
        with pytest.raises(KVCodecError, match=cause):
            kvcodec.plan(wrong, device=device)


def test_a_plan_runs_many_times_without_its_bytes(stored, device):
    data = bytearray(stored[0])
    ready = kvcodec.plan(data, device=device)
    data[:] = bytes(len(data))
    for dtype in (torch.bfloat16, torch.float32):
        expected = decompress(stored[0], dtype=dtype)
        out = blank(*stored[1].shape, device=device, dtype=dtype)
        ready.run(*out)
        ready.check()
        assert_same(KVCache(*out, rope=ROPE, start=7), expected)


@pytest.mark.parametrize("slots", [None, range(9)])
def test_a_destination_that_would_stay_unfilled_is_refused(slots, codec, device):
    x = real(2, 9, 8)
    keys, values = blank(2, 2, 1, 2, 9, 8, device=device)
    for stored_values, given in [(None, values), ([x, None], values), (None, [None, values[1]])]:
        data = compress(KVCache([x, x], stored_values), codec=codec)
        with pytest.raises(KVCodecError, match="no values in layer"):
            decompress_into(data, keys, given, slots=slots)
        with pytest.raises(KVCodecError, match="no values in layer"):
            kvcodec.plan(data, device=device).run(keys, given, slots=slots)
        assert (keys == 77).all()
    decompress_into(data, keys, [None, None], slots=slots)
    data = compress(KVCache([x, x], [x, None]), codec=codec)
    decompress_into(data, keys, [values[0], None], slots=slots)
    decompress_into(data, keys, values, slots=slots, layers=[0])
    assert (values[0] != 77).all()


def test_a_destination_without_memory_is_refused_after_one_with(codec):
    x = real(2, 9, 8)
    data = compress(KVCache([x], [x]), codec=codec)
    decompress_into(data, [x.clone()], [x.clone()])
    with pytest.raises(KVCodecError, match="is on meta"):
        decompress_into(data, [x.clone()], [torch.empty_like(x, device="meta")])


def test_decode_only_does_all_the_work_and_stores_nothing(stored, device):
    data, whole = stored
    ready, out = kvcodec.plan(data, device=device), blank(*whole.shape, device=device)
    ready.run(*out, decode_only=True)
    patterns = torch.stack(arrays(decompress(data, dtype="f32"))).view(torch.int32)
    assert ready.check() == patterns.sum().item() % 2**32
    assert (out == 77).all()


@pytest.mark.parametrize("slots", [None, list(range(9))])
def test_one_destination_for_two_arrays_is_refused_unless_they_are_alike(slots, codec, device):
    x, y, (out, other) = real(2, 9, 8), real(2, 9, 8, skip=99), blank(2, 1, 2, 9, 8, device=device)
    slips = [
        (KVCache([x, y]), [out] * 2, None),
        (KVCache([x, y]), out.expand(2, *out.shape), None),
        (KVCache([x], [y]), [out], [out]),
    ]
    for cache, keys, values in slips:
        with pytest.raises(KVCodecError, match="one destination"):
            decompress_into(compress(cache, codec=codec), keys, values, slots=slots)
        assert (out == 77).all()
    shared = compress(KVCache([x, y, x]), codec=codec)  # as layers that share a cache are
    decompress_into(shared, [out, other, out], None, slots=slots)
    assert (out.cpu() - x).abs().max() < 0.5 and (other.cpu() - y).abs().max() < 0.5
