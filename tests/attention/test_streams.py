"""Restoring quantised caches from compressed bytes, and compressing them again."""

import pytest
from support.attention import cache_for, tensors
from support.caches import rms

import kvcodec
from kvcodec import KVCache, KVCodecError, attention


def test_a_stream_restores_a_slice_at_a_time(small, codec, device, monkeypatch):
    short = KVCache(
        [small.keys[0], small.keys[1][:, 100:]],
        [small.values[0], small.values[1][:, 100:]],
        rope=small.rope,
        start=[0, 100],
    )
    data = kvcodec.compress(short, codec=codec)
    whole, sizes, decompress = (
        kvcodec.decompress(data, dtype="f32", device=device),
        [],
        kvcodec.decompress,
    )

    def watched(*arguments, **options):
        part = decompress(*arguments, **options)
        sizes.append(part.nbytes)
        return part

    monkeypatch.setattr("kvcodec.codec.decompress", watched)
    layers = attention.restore(data, device=device, capacity=300, format="q8", recent=4)
    assert max(sizes) < whole.nbytes / 3
    for layer, k, v in zip(layers, whole.keys, whole.values, strict=True):
        assert (layer.capacity, layer.lengths) == (300, [k.shape[1]])
        direct = cache_for(k[None], format="q8", recent=4)
        direct.append(k[None], v[None])
        assert max(map(rms, layer.dequantize(), direct.dequantize())) < 1e-3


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
    _, k, v = tensors(2, 1, 1, 9, 64)
    layer = cache_for(k)
    layer.append(k, v, lengths=[9, 4])
    with pytest.raises(KVCodecError, match="sequence="):
        attention.compress(layer)
    assert kvcodec.info(attention.compress(layer, sequence=1)).tokens == 4
