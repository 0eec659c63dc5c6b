"""Attention over quantised caches against float64: on the CPU, emulated, and on a GPU."""

import shutil

import pytest
import torch
from support.attention import (
    FORMATS,
    TOLERANCE,
    cache_for,
    error,
    expected,
    in_calls,
    same_contents,
    tensors,
    worst_error,
)

from kvcodec import KVCodecError
from kvcodec.attention import Tiling, cuda, planning
from kvcodec.attention.tiling import REGISTERS, SHARED
from kvcodec.runtime import cuda as runtime_cuda


@pytest.mark.parametrize(
    ("dim", "format", "group"),
    [
        (64, "q4", 3),
        (80, ("q4_0", "q8"), 1),
        (96, ("q8", "f16"), 2),
        (128, "q4_0", 4),
        (256, ("f16", "q4"), 2),
        (80, ("q6_h", "q5_h"), 2),
    ],
)
def test_a_prompt_and_decoding_steps_match_float64(dim, format, group, backend):
    q, k, v = tensors(2, 1, group, 75, dim, backend)
    layer = cache_for(k, format=format)
    out = in_calls(layer, q, k, v, [72, 1, 1, 1])
    assert worst_error(layer, out, q, k, v) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 80, 96, 128, 256])
@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_dimension_at_length(dim, format):
    q, k, v = tensors(2, 2, 4, 1500, dim, "cuda")
    layer = cache_for(k, format=format, sinks=4, recent=40, smooth=format == "q4")
    out = in_calls(layer, q, k, v, [1200, 296, 3, 1])
    # Over this many rows, rounding the inputs to fp16 alone moves the reference by 4.3e-3.
    assert worst_error(layer, out, q, k, v) < 2 * TOLERANCE


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"sinks": 4}, {"scale": -0.2}),
        ({"recent": 1}, {"softcap": 3.0}),
        ({"sinks": 3, "recent": 20}, {}),
        ({"smooth": True}, {"softcap": 5.0}),
        ({"smooth": True, "sinks": 37, "recent": 9}, {"window": 50, "window_sinks": 2}),
        ({}, {"window": 1}),
        ({}, {"softcap": 1e9}),
        ({}, {"window": 17, "window_sinks": 5}),
        ({"sinks": 20, "recent": 70}, {"window": 30, "window_sinks": 4}),
    ],
    ids=str,
)
def test_sinks_rings_and_windows_however_the_calls_are_cut(settings, options, backend):
    q, k, v = tensors(1, 2, 2, 200, 64, backend)
    contents = []
    for sizes in ([200], [1, 2, 28, 1, 11, 150, 1, 1, 5]):  # One call outruns the ring.
        layer = cache_for(k, **settings)
        out = in_calls(layer, q, k, v, sizes, **options)
        assert worst_error(layer, out, q, k, v, **options) < TOLERANCE
        contents.append(layer.export_packed())
    assert same_contents(*contents)


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
def test_a_kernel_that_ignores_the_recent_tokens_fails_the_comparison(
    backend, tmp_path, monkeypatch
):
    shutil.copytree(runtime_cuda.source_folder(), tmp_path / "gpu")
    kernel = tmp_path / "gpu/attention/tiles.cu"
    right, wrong = "mask = {layer.sinks, layer.recent,", "mask = {layer.sinks, 0,"
    assert right in kernel.read_text()
    kernel.write_text(kernel.read_text().replace(right, wrong))
    monkeypatch.setattr(runtime_cuda, "source_folder", lambda: tmp_path / "gpu")
    monkeypatch.setattr(runtime_cuda, "_module", runtime_cuda._module.__wrapped__)
    monkeypatch.setattr(runtime_cuda, "kernel", runtime_cuda.kernel.__wrapped__)
    q, k, v = tensors(1, 1, 1, 16, 64, backend)
    layer = cache_for(k, recent=8)
    out = layer.attend(q, k, v)
    # The upper bound, twice the values' spread, tells a four-bit error from NaN or garbage.
    assert 10 * TOLERANCE < worst_error(layer, out, q, k, v) < 2


@pytest.mark.parametrize("format", ["q4", ("q8", "f16")], ids=str)
def test_a_ragged_batch_never_reads_beyond_a_length(format, backend):
    q, k, v = tensors(4, 1, 2, 71, 64 if format == "q4" else 96, backend)
    layer = cache_for(k, format=format, sinks=2, recent=5, smooth=format == "q4")
    layer._layer.headers.fill_(0xFF)
    for slabs in layer._layer.slabs:
        slabs[:, :, 2:] = 0xFF  # NaN, as fp16
    layer._layer.exact.fill_(torch.nan)
    lengths = [70, 33, 0, 5]
    padded = [x[:, :, :70].clone() for x in (q, k, v)]
    for x in padded:
        for sequence, length in enumerate(lengths):
            x[sequence, :, length:] = torch.nan
    first = layer.attend(*padded, lengths=lengths)
    newest = [torch.stack([x[i, :, n : n + 1] for i, n in enumerate(lengths)]) for x in (q, k, v)]
    second = layer.attend(*newest, lengths=torch.tensor([1, 1, 1, 0], device=backend))
    assert layer.lengths == [71, 34, 1, 5]
    for i, (before, after) in enumerate(zip(lengths, layer.lengths, strict=True)):
        out = torch.cat([first[i, :, :before], second[i, :, : after - before]], 1)
        assert error(out, expected(layer, *(x[i, :, :after] for x in (q, k, v)), i)) < TOLERANCE
        assert not first[i, :, before:].any()
    assert not second[3].any()


def test_attending_after_append_needs_the_ring_to_cover_the_queries(backend):
    q, k, v = tensors(1, 1, 2, 100, 64, backend)
    layer = cache_for(k, recent=16, sinks=2)
    layer.append(k, v)
    for count in (1, 33):
        newest = q[:, :, -count:]
        assert worst_error(layer, layer.attend(newest), newest, k, v) < TOLERANCE
    with pytest.raises(KVCodecError, match="ring no longer covers"):
        layer.attend(q[:, :, -34:])
    assert layer.lengths == [100]


def test_learned_sinks_take_a_share_of_the_softmax(backend):
    q, k, v = tensors(1, 2, 2, 70, 64, backend)
    sinks = torch.nn.Parameter(torch.tensor([3, -torch.inf, 200, 0.5], device=backend))
    layer = cache_for(k, smooth=True, recent=5)
    out = in_calls(layer, q, k, v, [69, 1], sink_logits=sinks, window=40)
    assert worst_error(layer, out, q, k, v, sink_logits=sinks, window=40) < TOLERANCE
    assert not out[0, 2].abs().max() > 1e-30
    share = (q[0, 0, 0] @ k[0, 0, 0] / 8 - 3).sigmoid()  # The first query has one key.
    assert error(out[0, 0, 0], share * v[0, 0, 0]) < TOLERANCE


def test_tokens_that_are_not_kept_can_be_attended_to_again(backend):
    q, k, v = tensors(1, 1, 2, 150, 64, backend)
    layer = cache_for(k, smooth=True, recent=10)
    for step in zip(*(x.split([20, 129, 1], 2) for x in (q, k, v)), strict=True):
        before = layer.export_packed()
        first = layer.attend(*step, keep=False)
        assert same_contents(layer.export_packed(), before)
        assert torch.equal(first, layer.attend(*step))
    assert layer.lengths == [150]


def test_long_prompts_are_attended_in_slices(backend, monkeypatch):
    monkeypatch.setattr(planning, "_ROWS_PER_SLICE", 70)
    monkeypatch.setattr(cuda, "plan_step", planning.plan_step.__wrapped__)
    q, k, v = tensors(1, 1, 2, 140, 64, backend)
    layer = cache_for(k, recent=7, smooth=True)
    assert worst_error(layer, in_calls(layer, q, k, v, [10, 130]), q, k, v) < TOLERANCE
    assert layer.lengths == [140]


def test_the_bits_depend_on_neither_the_capacity_nor_the_run(backend):
    q, k, v = tensors(1, 1, 4, 130, 64, backend)
    outs = [
        in_calls(cache_for(k, capacity, recent=3), q, k, v, [129, 1])
        for capacity in (130, 130, 4000)
    ]
    assert torch.equal(outs[0], outs[1])
    assert torch.equal(outs[0], outs[2])


@pytest.mark.parametrize(
    "backend", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("splits", [1, 3, 9])
def test_tile_shapes_agree_bit_for_bit(splits, backend):
    q, k, v = tensors(1, 1, 3, 260, 64, backend)
    layer, q = cache_for(k, sinks=4, recent=20), q[:, :, -30:] * 3
    layer.append(k, v)
    shapes = [(4, 2, 64, 2, SHARED), (4, 1, 64, 2, SHARED), (1, 1, 64, 3, REGISTERS)]
    outs = [layer.attend(q, window=150, tiling=Tiling(*shape, splits)) for shape in shapes]
    # Tripled queries sharpen the softmax, and triple what rounding to fp16 does to each logit.
    assert worst_error(layer, outs[0], q, k, v, window=150) < 3 * TOLERANCE
    assert all(torch.equal(out, outs[0]) for out in outs)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_result_has_the_queries_type(dtype, backend):
    q, k, v = tensors(1, 2, 2, 40, 64, backend, dtype)
    layer = cache_for(k, recent=4)
    out = layer.attend(q, k.mT.contiguous().mT, v)
    assert (out.dtype, out.shape) == (dtype, q.shape)
    rounding = out.abs().max().item() * torch.finfo(dtype).eps / 2  # of the result to its type
    assert worst_error(layer, out, q, k, v) < TOLERANCE + rounding


def test_queries_beyond_fp16_work_and_nan_shows(backend):
    q, k, v = tensors(1, 1, 2, 20, 64, backend)
    layer = cache_for(k)
    out = layer.attend(q * 1e9, k, v, scale=1e-10)
    assert worst_error(layer, out, q, k, v, scale=0.1) < TOLERANCE
    q[0, 1, -1, 5] = torch.nan
    assert layer.attend(q[:, :, -1:]).isnan().all(-1).flatten().tolist() == [False, True]


def test_smoothing_hides_a_large_constant_in_the_keys(backend):
    q, k, v = tensors(1, 1, 2, 200, 64, backend)
    errors = {}
    for constant, smooth in ((0, False), (300, False), (300, True)):
        shifted = k.clone()
        shifted[..., 5::16] += constant
        layer = cache_for(k, smooth=smooth)
        layer.append(shifted, v)
        errors[constant, smooth] = (layer.dequantize()[0] - shifted)[:, :, 32:].std().item()
        # Unless smoothing takes the constant away, the kernels round keys near 300 to fp16's step
        # of 0.25 there. That alone makes an error of 0.011.
        bound = 6 * TOLERANCE if constant and not smooth else TOLERANCE
        assert worst_error(layer, layer.attend(q[:, :, -2:]), q[:, :, -2:], shifted, v) < bound
    assert errors[300, True] < errors[0, False] < errors[300, False] / 5
