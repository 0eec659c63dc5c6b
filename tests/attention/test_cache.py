"""What a quantised cache holds: its formats, its packed bytes, edits and refusals."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from gguf import GGMLQuantizationType, quants
from support.attention import (
    FORMATS,
    TOLERANCE,
    cache_for,
    error,
    in_calls,
    same_contents,
    tensors,
    worst_error,
)
from support.caches import ROOT, rms

from kvcodec import KVCodecError
from kvcodec.attention import QuantizedCache, Tiling


def filled(k, v, **settings):
    layer = cache_for(k, **settings)
    layer.append(k, v)
    return layer


def awkward(dim, device):
    """Returns real keys, and rows that are zero, constant, tiny, huge, or full of ties."""
    k = tensors(1, 2, 1, 40, dim)[1].contiguous()
    k[0, 0, 0], k[0, 0, 1], k[0, 0, 2] = 0, 2.5, -0.0
    k[0, 0, 3:7] *= torch.tensor([1e-7, 1e-40, 1e-5, 5000])[:, None]
    k[0, 0, 7] = torch.arange(dim) % 31 / 2
    k[0, 0, 8] = torch.tensor([-3.0, 3.0]).repeat(dim // 2)
    k[0, 0, 9] = torch.tensor([65000.0, -65000.0]).repeat(dim // 2)
    return k.to(device)


def by_definition(x, format):
    """Computes the codes, scales and values of docs/formats/attention.md, a block at a time."""
    codes, scales, values = [], [], []
    for block in np.split(x, range(32, x.shape[-1], 32), -1):
        low, high = block.min(-1, keepdims=True), block.max(-1, keepdims=True)
        if format == "q8":
            d, m, top = (np.maximum(-low, high) / np.float32(127)).astype("f2"), 0, 127
            scales.append(d)
        else:
            d, m, top = ((high - low) / np.float32(15)).astype("f2"), low.astype("f2"), 15
            scales.append(np.stack([d, m], -1))
        with np.errstate(all="ignore"):
            code = np.where(
                d == 0, 0, np.rint((block - m) / d).clip(-127 if top == 127 else 0, top)
            )
        codes.append(code.astype("i1"))
        values.append(code * d + m)
    return np.concatenate(codes, -1), np.concatenate(scales, 3), np.concatenate(values, -1)


@pytest.mark.parametrize("dim", [64, 80])
@pytest.mark.parametrize("format", ["q8", "q4"])
def test_codes_scales_and_values_follow_the_definition(format, dim, backend):
    k = awkward(dim, backend)
    layer = filled(k, k, format=format)
    packed = {name: x.cpu().numpy() for name, x in layer.export_packed().items()}
    codes, scales, values = by_definition(k.cpu().numpy(), format)
    if format == "q4":
        codes = codes[..., ::2].astype("u1") | codes[..., 1::2].astype("u1") << 4
    for name, back in zip(("keys", "values"), layer.dequantize(), strict=True):
        assert np.array_equal(packed[name], codes)
        assert np.array_equal(packed[f"{name}.scales"], scales)
        assert np.array_equal(back.cpu().numpy(), values)
    assert layer.attend(k[:, :, -1:]).isfinite().all()


@pytest.mark.parametrize("dim", [64, 80])
def test_formats_with_one_scale_to_a_head_follow_the_definition(dim, backend):
    k = awkward(dim, backend)
    layer, x = filled(k, k, format=("q6_h", "q5_h")), k.cpu().numpy()
    packed = {name: each.cpu().numpy() for name, each in layer.export_packed().items()}
    low, high = x.min(-1, keepdims=True), x.max(-1, keepdims=True)
    for name, bits, back in zip(("keys", "values"), (6, 5), layer.dequantize(), strict=True):
        zero, sharing = 2 ** (bits - 1), 4 // (bits - 4)
        d = (np.where(high > -low, high, low) / np.float32(-zero)).astype("f2")
        with np.errstate(all="ignore"):
            codes = (np.where(d == 0, 0, np.rint(x / d).clip(-zero, zero - 1)) + zero).astype("u1")
        nibbles = np.zeros((*x.shape[:-1], dim + -(-dim // (16 * sharing)) * 16), "u1")
        nibbles[..., :dim] = codes & 15
        for channel in range(dim):
            run, fragment = divmod(channel // 16, sharing)
            high_bits = codes[..., channel] >> 4 << (bits - 4) * fragment
            nibbles[..., dim + 16 * run + channel % 16] |= high_bits
        assert np.array_equal(packed[name], nibbles[..., ::2] | nibbles[..., 1::2] << 4)
        assert np.array_equal(packed[f"{name}.scales"], d)
        assert np.array_equal(back.cpu().numpy(), (codes.astype("f4") - zero) * d)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_q4_0_is_ggmls_byte_for_byte(backend):
    k = awkward(96, backend)
    layer = filled(k, k, format="q4_0")
    theirs = quants.quantize(k.cpu().numpy(), GGMLQuantizationType.Q4_0)
    back = quants.dequantize(theirs, GGMLQuantizationType.Q4_0)
    for name, ours in zip(("keys", "values"), layer.dequantize(), strict=True):
        assert np.array_equal(layer.export_packed()[name].cpu().numpy(), theirs)
        assert np.array_equal(ours.cpu().numpy(), back)


@pytest.mark.parametrize("dim", [48, 128, 256])
def test_smoothed_bytes_are_the_same_on_every_device(dim, backend, monkeypatch):
    _, k, v = tensors(1, 1, 1, 70, dim, backend)
    layer = filled(k, v, smooth=True, recent=3)
    packed, back = layer.export_packed(), layer.dequantize()
    monkeypatch.undo()
    plain = filled(k.cpu(), v.cpu(), smooth=True, recent=3)
    assert same_contents(packed, plain.export_packed())
    assert torch.equal(torch.stack(back).cpu(), torch.stack(plain.dequantize()))
    assert rms(back[0], k) < 0.08


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_range_dequantises_to_any_type(dtype, backend):
    _, k, v = tensors(2, 1, 1, 50, 64, backend)
    layer = cache_for(k, 60, sinks=2, recent=3)
    layer.append(k, v, lengths=[50, 20])
    whole, blocks = layer.dequantize()[1], layer.dequantize(exact=False)[1]
    copied = (whole != blocks).any(-1)[:, 0].nonzero().tolist()
    assert copied == [[0, j] for j in (0, 1, 47, 48, 49)] + [[1, j] for j in (0, 1, 17, 18, 19)]
    assert torch.equal(whole[0, :, 47:], v[0, :, 47:].half().float())
    assert not whole[1, :, 20:].any()
    assert torch.equal(
        layer.dequantize(dtype=dtype, tokens=(15, 49))[1], whole[:, :, 15:49].to(dtype)
    )
    assert layer.dequantize(tokens=(7, 7))[0].shape == (2, 1, 0, 64)


@pytest.mark.parametrize(
    ("format", "bits"), [*zip(FORMATS, (16, 8.5, 5, 4.5, 5.125, 6.125), strict=True)]
)
def test_memory_is_the_formats_bits(format, bits):
    layer = QuantizedCache(2, 3, 128, 1000, format=format)
    assert bits <= 8 * layer.nbytes / (2 * 2 * 3 * 128 * 1000) < 1.01 * bits


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("settings", [{}, {"sinks": 3, "recent": 9, "smooth": True}], ids=str)
def test_packed_bytes_carry_a_cache_to_another(format, settings, device):
    _, k, v = tensors(3, 2, 1, 60, 80)
    source = cache_for(k, format=format, **settings)
    source.append(k, v, lengths=[50, 0, 20])
    packed = safetensors.torch.load(safetensors.torch.save(source.export_packed()))
    exported = copy.deepcopy(packed)
    for name in packed.keys() & {"keys", "values", "keys.scales", "values.scales"}:
        packed[name][2, :, 20:].view(torch.uint8).fill_(0xFF)
    target = filled(k.to(device) + 1, v.to(device), format=format, **settings)
    target.import_packed(packed)
    assert same_contents(target.export_packed(), exported)
    source.append(k[:, :, 50:], v[:, :, 50:])
    target.append(k[:, :, 50:].to(device), v[:, :, 50:].to(device))
    assert same_contents(target.export_packed(), source.export_packed())


def test_a_stored_export_still_imports():
    stored = safetensors.torch.load_file(ROOT / "tests/data/golden/packed-q4-q4_0.safetensors")
    _, k, v = tensors(1, 1, 1, 48, 80)
    layer = cache_for(k, format=("q4", "q4_0"), recent=2, smooth=True)
    layer.import_packed(stored)
    assert max(map(rms, layer.dequantize(), (k, v))) < 0.08
    assert same_contents(layer.export_packed(), stored)


def test_a_stored_export_with_means_of_its_values_can_be_continued(backend):
    stored = safetensors.torch.load_file(ROOT / "tests/data/golden/packed-q4-q4_0.safetensors")
    assert stored["means"][:, :, 1].abs().max() > 0.1
    q, k, v = tensors(1, 1, 1, 100, 80, backend)
    layer = cache_for(k, format=("q4", "q4_0"), recent=2, smooth=True)
    layer.import_packed(stored)
    rest = [x[:, :, 48:] for x in (q, k, v)]
    assert worst_error(layer, layer.attend(*rest), rest[0], k, v) < TOLERANCE
    assert max(map(rms, layer.dequantize(), (k, v))) < 0.08


def test_a_stored_export_of_version_2_still_imports():
    stored = safetensors.torch.load_file(ROOT / "tests/data/golden/packed-2-q6_h-q5_h.safetensors")
    _, k, v = tensors(1, 1, 1, 70, 80)
    layer = cache_for(k, format=("q6_h", "q5_h"), smooth=True)
    layer.import_packed(stored)
    assert stored["anchors"].any()
    assert max(map(rms, layer.dequantize(), (k, v))) < 0.04
    assert same_contents(layer.export_packed(), stored)


def test_another_programs_blocks_need_no_copies():
    q, k, _ = tensors(1, 2, 1, 40, 64)
    blocks = torch.from_numpy(quants.quantize(k.contiguous().numpy(), GGMLQuantizationType.Q4_0))
    layer = cache_for(k, format="q4_0", sinks=2, recent=4)
    layer.import_packed({"keys": blocks, "values": blocks})
    back = layer.dequantize(exact=False)
    assert rms(back[0], k) < 0.25
    assert worst_error(layer, layer.attend(q[:, :, -1:]), q[:, :, -1:], *back) < TOLERANCE


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: p.pop("keys.scales"), "needs tensors"),
        (lambda p: p.update(means=p["keys"]), "needs tensors"),
        (lambda p: p.update(values=p["values"][:, :, 1:]), "values must be"),
        (lambda p: p.update(keys=p["keys"].float()), "keys must be"),
        (lambda p: p["lengths"].fill_(21), "length"),
        (lambda p: p["values.scales"][0, 0, 7].fill_(torch.inf), "NaN"),
        (lambda p: p["recent"].fill_(torch.nan), "NaN"),
    ],
)
def test_bad_packed_bytes_change_nothing(damage, message):
    _, k, v = tensors(1, 1, 1, 20, 64)
    packed, layer = filled(v, k, recent=2).export_packed(), filled(k, v, recent=2)
    before = layer.export_packed()
    damage(packed)
    with pytest.raises(KVCodecError, match=message):
        layer.import_packed(packed)
    assert same_contents(layer.export_packed(), before)


def test_bad_anchors_are_refused():
    layer = filled(*tensors(1, 1, 1, 70, 64)[1:], smooth=True)
    packed = layer.export_packed()
    anchors = packed["anchors"]
    for bad, message in [(anchors[:, :, :1], "anchors must be"), (anchors / 0, "NaN")]:
        with pytest.raises(KVCodecError, match=message):
            layer.import_packed(packed | {"anchors": bad})
    del packed["gains"]
    with pytest.raises(KVCodecError, match="needs tensors.*gains"):
        layer.import_packed(packed)


def test_a_refused_call_changes_nothing(backend):
    q, k, v = tensors(2, 2, 2, 45, 64, backend)
    layer = cache_for(k, recent=4, smooth=True)
    layer.append(k[:, :, :30], v[:, :, :30])
    before, (nq, nk, nv) = layer.export_packed(), (x[:, :, 30:] for x in (q, k, v))
    huge, nan = nk.bfloat16(), nv.clone()
    huge[1, 0, 6, 9], nan[0, 1, 14, 0] = 1e5, torch.nan
    for call, message in [
        (lambda: layer.attend(q, k, v), "full"),
        (lambda: layer.attend(nq, huge, nv), "keys of sequence 1, head 0, new token 6"),
        (lambda: layer.append(nk, nan), "values of sequence 0, head 1, new token 14"),
        (lambda: layer.append(nk.index_fill(2, torch.tensor(9, device=backend), 6e4), nv), "fp16"),
        (lambda: layer.attend(q), "more queries"),
        (lambda: layer.attend(nq, nk, nv, lengths=[1, 16]), "lengths"),
        (lambda: layer.append(nk, nv, lengths=[-1, 1]), "lengths"),
        (lambda: layer.append(nk, nv, lengths=[1.0, 1.0]), "2 integers"),
        (lambda: layer.attend(nq, nk), "both"),
        (lambda: layer.attend(nq[:, :3], nk, nv), "multiple of 2"),
        (lambda: layer.attend(nq[:, :, 1:], nk, nv), r"q must be \[2, a multiple of 2, 15, 64\]"),
        (lambda: layer.append(nk[0], nv[0]), "k must be"),
        (lambda: layer.append(nk, nv.double()), "float64"),
        (lambda: layer.append(nk.to("meta"), nv), "k is on meta"),
        (lambda: layer.attend(nq, nk, nv, window=0), "window"),
        (lambda: layer.attend(nq, nk, nv, tiling=Tiling(keys=48)), "keys"),
        (lambda: layer.truncate([3, 31]), "length"),
        (lambda: layer.select([0, 2]), "index"),
    ]:
        with pytest.raises(KVCodecError, match=message):
            call()
        assert same_contents(layer.export_packed(), before)
    assert worst_error(layer, layer.attend(nq, nk, nv), nq, k, v) < TOLERANCE
    assert layer.attend(q[:, :, :0], k[:, :, :0], v[:, :, :0]).shape == (2, 4, 0, 64)


@pytest.mark.parametrize(
    "settings",
    [{"dim": 72}, {"dim": 512}, {"batch": 0}, {"format": "q5"}, {"sinks": -1}, {"device": "mps"}],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(KVCodecError, match=next(iter(settings))):
        QuantizedCache(**{"batch": 1, "kv_heads": 1, "dim": 64, "capacity": 8} | settings)


@pytest.mark.parametrize("keep", [118, 20, 0])
def test_truncating_leaves_no_trace(keep, backend):
    q, k, v = tensors(1, 1, 1, 150, 64, backend)
    layer = cache_for(k, recent=10, smooth=True)
    layer.append(k[:, :, :keep], v[:, :, :keep])
    layer.append(v[:, :, keep:], k[:, :, keep:])
    layer.truncate(keep)
    rest = [x[:, :, keep:] for x in (q, k, v)]
    assert worst_error(layer, layer.attend(*rest), rest[0], k, v) < TOLERANCE
    assert same_contents(
        layer.export_packed(), filled(k, v, recent=10, smooth=True).export_packed()
    )


def test_a_cut_beyond_the_ring_falls_back_on_the_blocks(device):
    _, k, v = tensors(1, 1, 1, 150, 64, device)
    layer = filled(k, v, recent=10)
    layer.truncate(60)
    assert rms(layer.dequantize()[0], layer.dequantize(exact=False)[0]) < 1e-3


@pytest.mark.parametrize("settings", [{}, {"smooth": True, "recent": 20}], ids=str)
def test_a_sliding_layer_needs_only_its_last_tokens(settings, backend):
    q, k, v = tensors(2, 1, 2, 330, 64, backend)
    whole, short = cache_for(k, **settings), cache_for(k, **settings)
    for layer in (whole, short):
        layer.append(k[:, :, :300], v[:, :, :300], lengths=[300, 170])
    short.start = 5
    short.keep_last(50, capacity=140)
    assert (short.lengths, short.starts, short.start) == ([108, 106], [197, 69], 69)
    short.import_packed(short.export_packed())
    assert short.starts == [197, 69]
    assert short.nbytes < 0.7 * whole.nbytes
    for held, kept in zip(whole.dequantize(), short.dequantize(), strict=True):
        assert rms(held[0, :, 192:], kept[0]) < 1e-3
        assert rms(held[1, :, 64:170], kept[1, :, :106]) < 1e-3
    new = [x[:, :, 300:] for x in (q, k, v)]
    assert error(short.attend(*new, window=51), whole.attend(*new, window=51)) < TOLERANCE
    short.select([0])
    short.keep_last(70, capacity=0)
    assert (short.lengths, short.starts, short.capacity) == ([74], [261], 74)


def test_selecting_and_growing_keep_each_sequence(device):
    q, k, v = tensors(3, 2, 2, 70, 64, device)
    layer = filled(k[:, :, :40], v[:, :, :40], recent=5, smooth=True)
    layer.select([2, 0, 1])
    layer.select([0, 0, 1, 2])
    layer.reserve(70)
    q, k, v = (x[[2, 2, 0, 1]] for x in (q, k, v))
    out = in_calls(layer, *(x[:, :, 40:] for x in (q, k, v)), [29, 1])
    assert worst_error(layer, out, q[:, :, 40:], k, v) < TOLERANCE
