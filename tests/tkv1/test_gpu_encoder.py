"""The GPU's encoder must write the CPU's bytes. Without a GPU, its kernels' C twins stand in."""

import ctypes
from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.caches import moved, real, rotated

import kvcodec
from kvcodec import KVCache, KVCodecError, Rope, container
from kvcodec.coding import outputs
from kvcodec.runtime import cuda, device
from kvcodec.runtime.native import lib, new_struct
from kvcodec.tkv1 import coder, cuda_batch, cuda_encoding, steps

ROPE = Rope(1e4)
PLACES = device.PLACE_CAPACITIES[0]
IDLE = SimpleNamespace(synchronize=lambda: None, cuda_stream=0)  # as a stream, and as an event


class HostWork(device.DeviceWork):
    """Has host memory, which starts out as rubbish, in place of a GPU's."""

    def __init__(self, name, places):
        self.device, self.stream, self.defines = name, IDLE, ()
        self._torch, self._capacity, self._buffers = torch, PLACES, []

    def temporary(self, size):
        return torch.full((max(-(-size // 4), 1),), -2, dtype=torch.int32)

    def fetch(self, words):
        return device.Download(words.clone(), IDLE)

    def enter_stream(self):
        return 0


def stand_in(monkeypatch, twins):
    """Sends arrays on the host through the GPU's encoder."""

    def launch(name, grid, stream, *parameters):
        if name != "tkv1_checksums":
            arguments = [np.array(grid, np.uint32), *parameters]
            getattr(twins, name)(*(ctypes.c_void_p(each.ctypes.data) for each in arguments))
            return
        packed, pieces = (int(parameters[0][field][0]) for field in ("packed", "pieces"))
        for piece, following in pairwise(
            (ctypes.c_uint64 * 2 * (grid.blocks + 1)).from_address(pieces)
        ):
            if (size := following[0] - piece[0]) > lib.TKV1_SHORT_PIECE_BYTES:
                piece[1] = container.checksum(ctypes.string_at(packed + piece[0], size))

    def kernel(_device, _file, name, _defines):
        return SimpleNamespace(launch=partial(launch, name))

    def encoding(_device, sources, threads):
        if not sources[0].layout.tokens:
            return coder.CpuEncoding(sources, threads)
        return coder.CudaEncoding(sources, "cpu")

    def copy(_device, target, source, size, _stream):
        ctypes.memmove(target, source, size)

    monkeypatch.setattr(coder, "_encoding", encoding)
    monkeypatch.setattr(cuda, "kernel", kernel)
    monkeypatch.setattr(cuda, "copy", copy)
    monkeypatch.setattr(cuda, "Current", nullcontext)
    monkeypatch.setattr(cuda, "is_pageable", lambda *_: False)
    monkeypatch.setattr(cuda, "gpu", lambda _: cuda.Gpu(None, 86, 3, 100 << 10, 99 << 10))
    for module in (device, outputs):
        monkeypatch.setattr(module, "pinned", lambda count, dtype: torch.empty(count, dtype=dtype))
    monkeypatch.setattr(device, "copy_stream", lambda *_: IDLE)
    for module in (cuda_batch, cuda_encoding):
        monkeypatch.setattr(module, "DeviceWork", HostWork)


@pytest.fixture(params=["twins", pytest.param("cuda", marks=pytest.mark.gpu)])
def on_gpu(request):
    """Compresses a cache with the GPU's encoder."""

    def compress(cache, **options):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(coder.CpuEncoding, "_encode", None)
            if request.param == "twins":
                stand_in(monkeypatch, request.getfixturevalue("twins"))
            else:
                keys, values = ([x.cuda() for x in xs or ()] for xs in (cache.keys, cache.values))
                cache = KVCache(keys, values or None, rope=cache.rope, start=cache.start)
            return kvcodec.compress(cache, codec="tkv1", **options)

    return compress


@pytest.fixture
def check(on_gpu, monkeypatch):
    monkeypatch.setenv("KVCODEC_CPU", "portable")  # The plain encoder is the reference.

    def same_bytes(cache, **options):
        assert on_gpu(cache, **options) == kvcodec.compress(cache, codec="tkv1", **options)

    return same_bytes


@pytest.fixture
def launches(monkeypatch):
    """Lists the parts of each batch that is coded."""
    seen = []

    def record(measured, jobs):
        seen.append([job.part for job in jobs])
        return cuda_batch.Batch(measured, jobs)

    monkeypatch.setattr(cuda_encoding, "Batch", record)
    return seen


def repeated_token(tokens):
    """Its errors are not spread evenly, and at `error=0.1` the first step is too coarse."""
    x = real(2, tokens, 16)
    x[:, tokens // 2 :] = x[:, 39:40]
    return x


@pytest.mark.parametrize(
    "options",
    [{}, {"error": 0.6}, {"error": 1e-4}, {"max_error": 0.05}, {"bits": 3}, {"lane_ch": 64}],
    ids=str,
)
def test_a_real_cache(small, options, check):
    check(small, **options)


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str
)
def test_every_type(dtype, check):
    check(KVCache([real(2, 140, 32).to(dtype)], [real(2, 140, 32, skip=9).to(dtype)], rope=ROPE))


@pytest.mark.parametrize(
    "shape",
    [(1, 1, 2), (3, 17, 7), (2, 3, 129, 24), (1, 1025, 16), (1, 4500, 4), (5, 9, 256)],
    ids=str,
)
def test_ragged_shapes(shape, check):
    check(KVCache([real(*shape).bfloat16()], [real(*shape, skip=50).bfloat16()]))


@pytest.mark.parametrize(
    "rope",
    [Rope(1e4, interleaved=True), Rope(1e4, dim=16), Rope(5e5)],
    ids=["pairs", "part", "all"],
)
@pytest.mark.parametrize("start", [2, 2**31 + 5])
def test_rope_is_undone_alike(rope, start, check):
    keys = rotated(real(2, 150, 64) + 3, rope, start).bfloat16()
    check(KVCache([keys], rope=rope, start=start))


def test_strided_sources(check):
    x = real(2, 32, 150).bfloat16().transpose(1, 2)
    check(KVCache([x], [real(150, 2, 32).bfloat16().transpose(0, 1)], rope=ROPE))


@pytest.mark.parametrize("each_layer", [False, True])
def test_pages(small, each_layer, check):
    keys, values = (
        [x.unflatten(1, (16, 16)).transpose(0, 1) for x in xs] for xs in (small.keys, small.values)
    )
    maps = [torch.cat([torch.arange(4), 4 + torch.randperm(252)[:190]]) for _ in keys]
    check(KVCache(keys, values, rope=small.rope), slots=maps if each_layer else maps[0])


@pytest.mark.parametrize("lane_ch", [2, 16, 128])
def test_every_class_and_residuals_of_every_size(lane_ch, check):
    x = real(2, 150, 128) * 2 ** (torch.arange(128) % 64 / 4 - 6)
    x[:, 5::17] *= 2 ** torch.arange(9.0)[:, None]
    check(KVCache([x]), max_error=0.5, lane_ch=lane_ch)


def test_the_costliest_values(check):
    x = torch.zeros(6, 2000, 32)  # Its classes stay low, so each value below is a surprise.
    x[:, 40:120] = 2 ** torch.arange(6.0)[:, None, None] // 2
    x[:, 20:128:9, ::7] = torch.randint(-40, 41, (6, 12, 5)).float()
    check(KVCache([x]), max_error=0.5)


def test_long_substreams(check):
    check(KVCache([real(2, 130, 128)]), error=1e-3, lane_ch=128)


@pytest.mark.parametrize("sink_div", [2, 98])
def test_ties_round_as_in_a_division(sink_div, check, monkeypatch):
    monkeypatch.setattr(steps, "_step", lambda *_: (98.0, sink_div))
    x = 49 * torch.randint(-20, 21, (2, 60, 32))  # 49 times its rounded reciprocal is not 1.
    check(KVCache([torch.cat([x, -x], 1).half()]))


@pytest.mark.parametrize("ones", range(14))
def test_a_carry_runs_through_any_number_of_words(ones, twins):
    moves, number = [(0x7FFFFFFF, 8), *[(0xFF, 8)] * ones, (0x100, 16), (5, 24), (7, 16)], 0
    for addend, bits in moves:
        number = number + addend << bits
    table, out = np.array(moves, np.uint32), ctypes.create_string_buffer(256)
    length = twins.encode_moves(ctypes.c_void_p(table.ctypes.data), len(moves), out)
    assert out[:length] == number.to_bytes(4 + sum(bits for _, bits in moves) // 8, "big")


def test_a_far_value_and_constant_arrays(check):
    far = real(2, 140, 16)
    far[1, 2, 3] = 3e5  # `sink_div` is then no power of two, and f32's rounding counts
    almost = torch.ones(2, 140, 16)
    almost[:, 1] = 2
    for options in ({}, {"bits": 2}):
        check(KVCache([far, almost], [torch.zeros_like(far), torch.ones_like(far)]), **options)


def test_too_large_an_error_is_coded_again(check, launches):
    check(KVCache([real(2, 300, 16), repeated_token(300)]), error=0.1)
    assert len(launches) > 1


def test_a_substream_that_outgrows_its_room_is_coded_again(check, launches):
    x = torch.zeros(1, 25_600, 4)
    x[:, 128:256] = real(1, 128, 4)
    check(KVCache([x]), max_error=1e-3)
    assert len(launches) == 2


@pytest.mark.parametrize("options", [{"error": 0.1}, {"max_error": 0.1}], ids=str)
def test_arrays_that_take_several_batches(options, check, launches, monkeypatch):
    monkeypatch.setattr(cuda_encoding, "BATCH_VALUES", 2 * 16 * 1500)
    check(KVCache([real(2, 2200, 16), repeated_token(2200), real(1, 2200, 2)]), **options)
    assert {part.first_block for parts in launches for part in parts} == {0, 8, 16}


def test_more_arrays_than_a_launch_carries(check):
    layers = device.PLACE_CAPACITIES[1] // 2 + 3
    arrays = list(real(2 * layers, 1, 6, 4))
    check(KVCache(arrays[:layers], arrays[layers:], rope=ROPE))


def test_the_same_refusals(on_gpu, monkeypatch):
    x = real(2, 20, 16)
    with pytest.raises(KVCodecError, match="too far for TKV1's 24-bit"):
        on_gpu(KVCache([x]), max_error=1e-9)
    with pytest.raises(KVCodecError, match="leave f32's range"):
        on_gpu(KVCache([x.sign() * 3e38], rope=ROPE))
    x[1, 7, 3] = torch.nan
    with pytest.raises(KVCodecError, match="head 1, token 7"):
        on_gpu(KVCache([x]))
    monkeypatch.setattr(steps, "_step", lambda *_: (1e-6, 16))
    with pytest.raises(KVCodecError, match="smallest step"):
        on_gpu(KVCache([real(2, 20, 16)]))


@pytest.mark.gpu
def test_pieces_of_every_length_and_alignment_get_their_checksums():
    sizes = [*range(241, 400), *range(1020, 1030), 2048, 131_072, 131_073, 132_097, 299_000]
    starts = np.cumsum([0, *sizes]).tolist()
    data = torch.randint(256, (starts[-1] + 16,), dtype=torch.uint8)
    packed, pieces = data.cuda(), torch.tensor([[start, 0] for start in starts], device="cuda")
    launch = new_struct("Tkv1EncodeLaunch", packed=packed.data_ptr(), pieces=pieces.data_ptr())
    kernel = cuda.kernel("cuda:0", cuda_batch.KERNELS, "tkv1_checksums", (f"PLACES={PLACES}",))
    kernel.launch(cuda.Grid(len(sizes), device.CHECKSUM_THREADS), 0, launch)
    expected = [container.checksum(data[start:end].numpy()) for start, end in pairwise(starts)]
    assert pieces[:-1, 1].cpu().numpy().view(np.uint64).tolist() == expected


@pytest.mark.gpu
@pytest.mark.parametrize("slot", [32, -1, 2**40])
def test_a_slot_that_does_not_exist_is_refused(slot):
    pool, slots = real(2, 3, 16, 32).cuda(), torch.tensor([0, slot, 1], device="cuda")
    with pytest.raises(KVCodecError, match="slot does not exist"):
        kvcodec.compress(KVCache([pool]), codec="tkv1", slots=slots)


@pytest.mark.gpu
def test_a_cache_on_two_devices_and_every_kind_of_output(small):
    expected = kvcodec.compress(small, codec="tkv1")
    keys = [small.keys[0], *(x.cuda() for x in small.keys[1:])]
    values = [x.cuda() for x in small.values]
    assert kvcodec.compress(KVCache(keys, values, rope=small.rope), codec="tkv1") == expected
    out = torch.empty(len(expected), dtype=torch.uint8)
    for buffer in (out, out.pin_memory(), out.cuda()):
        with torch.cuda.stream(torch.cuda.Stream()):
            kvcodec.compress_into(buffer.zero_(), moved(small, "cuda"), codec="tkv1")
        assert buffer.cpu().numpy().tobytes() == expected


@pytest.mark.gpu
def test_gpu_memory_does_not_grow_with_the_cache(monkeypatch):
    monkeypatch.setattr(cuda_encoding, "BATCH_VALUES", 1 << 20)
    x = real(8, 16_384, 128).bfloat16().cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kvcodec.compress(KVCache([x], [x]), codec="tkv1")
    assert torch.cuda.max_memory_allocated() - before < 2 * x.nbytes / 6
