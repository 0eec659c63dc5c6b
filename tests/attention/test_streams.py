"""Restoring quantised caches from compressed bytes, and compressing them again."""

from collections import Counter

import pytest
import torch
from support.attention import cache_for, tensors
from support.caches import rms
from support.profiles import random_profile

import kvcodec
from kvcodec import KVCache, KVCodecError, attention
from kvcodec.codec import planning
from kvcodec.container.transforms import MixRecord

TILE_TOKENS = {"tkv2": 256, "tkv1": 128}


def noise(starts, end):
    """Its tokens are sums of a few patterns, since mixing would decline plain noise."""
    shares = torch.randn(1, end, 3)
    keys, values = ([shares[:, t:] @ torch.randn(3, 32) / 2 for t in starts] for _ in range(2))
    return KVCache(keys, values, start=starts)


class Decoded:
    """Counts how often each tile is decoded, and notes the most values of one decode."""

    def __init__(self, monkeypatch):
        self.tiles, self.max_values, self._decoder_for = Counter(), 0, planning.decoder_for
        monkeypatch.setattr(planning, "decoder_for", self._count)
        monkeypatch.setattr("kvcodec.attention.streams._MIN_SLICE_VALUES", 0)

    def _count(self, selection, *more):
        tokens = (a.heads * a.dim * len(range(*selection.clip(a))) for a in selection.arrays)
        self.max_values = max(self.max_values, sum(tokens))
        t0, t1 = (selection.whole.start + t for t in (selection.t0, selection.t1))
        for header in selection.headers:
            layers, size = selection.layers, TILE_TOKENS[header.codec]
            if header.couples_arrays:  # A layer is predicted from those before it.
                layers = range(max(layers) + 1)
            for array in header.layout.arrays[::2]:
                end = array.start + array.tokens
                firsts = range(array.start, min(end, t1), size)
                reached = [first for first in firsts if min(first + size, end) > t0]
                if array.layer in layers:
                    self.tiles.update((array.layer, first) for first in reached)
                if array.layer == 0 and isinstance(header.transform, MixRecord):
                    self.tiles.update(("basis", first) for first in reached)
        return self._decoder_for(selection, *more)


def assert_restored(layers, whole, skipped=(0, 0, 0)):
    starts = whole.layout().starts[::2]
    for layer, k, v, start, n in zip(
        layers, whole.keys, whole.values, starts, skipped, strict=True
    ):
        assert (layer.start, layer.lengths) == (start + n, [k.shape[-2] - n])
        for restored, decoded in zip(layer.dequantize(), (k, v), strict=True):
            assert rms(restored[0], decoded[..., n:, :]) < 5e-3


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("kind", ["tkv2", "tkv1", "mix", "profile"])
def test_restoring_decodes_each_tile_once_and_a_slice_at_a_time(kind, chunked, device, monkeypatch):
    is_plain = kind in TILE_TOKENS
    caches = [noise([5, 105, 1005] if is_plain else [5] * 3, 1300 if chunked else 2600)]
    if chunked:  # The first chunk ends inside a tile.
        caches += [noise([start] * 3, end) for start, end in ((1300, 1340), (1340, 2600))]
    profile = random_profile(caches[0]) if kind == "profile" else None
    options = {"codec": kind} if is_plain else {"mix": kind == "mix", "profile": profile}
    data = [kvcodec.compress(cache, **options) for cache in caches]
    if kind == "mix" and chunked:
        data[1] = kvcodec.compress(caches[1])
    assert kvcodec.info(data[0]).mixed != is_plain
    decoded = Decoded(monkeypatch)
    whole = kvcodec.decompress(data, dtype="f32", device=device, profile=profile)
    every_tile, all_values = decoded.tiles.copy(), decoded.max_values
    decoded.tiles, decoded.max_values = Counter(), 0
    given = {"device": device, "profile": profile, "format": "f16"}
    layers = attention.restore(data, capacity=3000, **given)
    assert decoded.tiles == every_tile and set(every_tile.values()) == {1}
    assert decoded.max_values < all_values / 6
    assert [layer.capacity for layer in layers] == [3000] * 3
    assert_restored(layers, whole)

    decoded.tiles.clear()
    layers = attention.restore(data, keep_last=[None, 9999, 70], **given)
    assert decoded.tiles < every_tile
    assert layers[2].capacity == 70
    assert_restored(layers, whole, skipped=(0, 0, whole.keys[2].shape[1] - 70))


def test_a_slice_may_have_several_chunks_and_sequences():
    keys, values = torch.randn(2, 3, 2, 1, 100, 16)
    data = [
        kvcodec.compress(
            KVCache(list(keys[..., t : t + 10, :]), list(values[..., t : t + 10, :]), start=t),
            lossless=True,
        )
        for t in range(0, 100, 10)
    ]
    for layer, k, v in zip(attention.restore(data, format="f16"), keys, values, strict=True):
        assert torch.equal(torch.stack(layer.dequantize()), torch.stack([k, v]).half().float())


def test_a_quantised_cache_compresses(small, device):
    layers = attention.restore(kvcodec.compress(small, lossless=True), device=device, smooth=True)
    data = attention.compress(layers, rope=small.rope)
    back = kvcodec.decompress(data)
    assert len(data) < 0.7 * sum(layer.nbytes for layer in layers)
    assert back.rope == small.rope
    assert rms(back.keys[1][0], small.keys[1]) < 0.15 * small.keys[1].float().std()


def test_streams_refuse_what_does_not_fit(small):
    with pytest.raises(KVCodecError, match="keys and values"):
        attention.restore(kvcodec.compress(KVCache(small.keys)))
    with pytest.raises(KVCodecError, match="capacity"):
        attention.restore(kvcodec.compress(small), capacity=100)
    for keep_last in (5, [5], [5, 5, -1]):
        with pytest.raises(KVCodecError, match="keep_last"):
            attention.restore(kvcodec.compress(small), keep_last=keep_last)
    _, k, v = tensors(2, 1, 1, 9, 64)
    layer = cache_for(k)
    layer.append(k, v, lengths=[9, 4])
    with pytest.raises(KVCodecError, match="sequence="):
        attention.compress(layer)
    assert kvcodec.info(attention.compress(layer, sequence=1)).tokens == 4
