"""Bytes on their way between the host and a GPU: checksums, staged copies, and new `bytes`."""

import ctypes
import mmap
import threading
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import torch
import xxhash
from support.caches import assert_same, moved, real

import kvcodec
from kvcodec import KVCodecError, compress, container, decompress
from kvcodec.coding import checksums, uploads
from kvcodec.coding.outputs import BytesOutput
from kvcodec.runtime import staging
from kvcodec.runtime.native import ffi, lib
from kvcodec.tkv2 import batching


@pytest.mark.parametrize("threads", [1, 5, 200])
def test_the_hosts_checksums_are_xxh3_at_any_address(threads):
    data = np.random.default_rng(0).integers(0, 256, 3 << 20, np.uint8)
    sizes = np.array([*range(16, 3200, 8), 1 << 20, (2 << 20) + 8])
    starts = np.arange(len(sizes))
    found = checksums.checksums_on_host(data.ctypes.data + starts, sizes, threads)
    pieces = (data[start : start + size] for start, size in zip(starts, sizes, strict=True))
    assert found.tolist() == list(map(xxhash.xxh3_64_intdigest, pieces))


@pytest.mark.parametrize(
    ("held", "for_gpu", "expected"),
    [
        (100, [70] * 9, 30),  # enough for decoding to start early
        (100, [0, 10, 95], 8),  # two turns, after which the rest had arrived
        (100, [100], 0),
        (30, [30], 70),  # all that the GPU has no room for
    ],
)
def test_the_host_checks_the_last_pieces_of_an_upload(held, for_gpu, expected, monkeypatch):
    monkeypatch.setattr(checksums, "_TURN_BYTES", 128)
    pieces = np.random.default_rng(0).integers(0, 256, (100, 64), np.uint8)
    offsets = 64 * np.arange(101)
    addresses = pieces.ctypes.data + offsets[:-1]
    found = checksums.last_checksums(addresses, offsets, held, iter(for_gpu).__next__, threads=2)
    assert found.tolist() == list(map(xxhash.xxh3_64_intdigest, pieces[100 - expected :]))


class LazyDriver:
    """Copies only when a thread waits, as a GPU may. Copy number `failing` gives error 700."""

    def __init__(self, failing):
        self.failing, self.copies, self.queued, self.depth = failing, [], {}, {}
        self.functions = {
            "push_context": ffi.callback("int(void*)", lambda _: self.enter(1)),
            "pop_context": ffi.callback("int(void**)", lambda _: self.enter(-1)),
            "copy": ffi.callback("int(uint64_t, uint64_t, uint64_t, void*)", self.copy, error=1),
            "synchronize": ffi.callback("int(void*)", self.synchronize, error=1),
        }

    def enter(self, change):
        self.depth[threading.get_native_id()] = (
            self.depth.get(threading.get_native_id(), 0) + change
        )
        return 0

    def copy(self, target, source, size, _):
        assert self.depth[threading.get_native_id()] == 1
        self.copies.append(size)
        self.queued[threading.get_native_id()] = (target, source, size)
        return 700 if size == self.failing else 0

    def synchronize(self, _):
        ctypes.memmove(*self.queued.pop(threading.get_native_id()))
        return 0


@pytest.mark.parametrize("to_gpu", [False, True])
@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("failing", [None, 950])
def test_staged_copies_move_each_part_once_or_report_the_error(failing, threads, to_gpu):
    sizes = range(900, 1000)
    source = np.random.default_rng(0).integers(1, 256, sum(sizes), np.uint8)
    target, buffers = np.zeros_like(source), np.zeros((threads, 1000), np.uint8)
    starts, driver = np.cumsum([0, *sizes]).tolist(), LazyDriver(failing)
    parts = [
        (target.ctypes.data + at, source.ctypes.data + at, size)
        for at, size in zip(starts, sizes, strict=False)
    ]
    fields = {"buffers": ffi.from_buffer("uint8_t[]", buffers), "buffer_bytes": 1000}
    fields |= driver.functions | {"threads": threads, "to_gpu": to_gpu}
    status = lib.copy_staged(ffi.new("Staging*", fields), ffi.new("Transfer[]", parts), len(parts))
    assert status == (700 if failing else 0) and set(driver.depth.values()) == {0}
    if not failing:
        assert sorted(driver.copies) == list(sizes) and np.array_equal(target, source)


@pytest.mark.parametrize("expected", [0, 5000, 10**6])
def test_new_bytes_hold_what_was_written_whatever_size_was_expected(expected):
    data = np.random.default_rng(0).bytes(9000)
    out = BytesOutput(threads=1)
    out.expected = expected
    for start in [*range(100, 9000, 100), 0]:  # A container's front comes last.
        out.write(start, data[start : start + 100])
    out.finish()
    assert type(out.result()) is bytes and out.result() == data


def test_many_small_pieces_after_a_large_one_take_little_room():
    states = {f"state{number}": torch.zeros(4) for number in range(300)}
    cache = kvcodec.KVCache([real(8, 1024, 128)], states=states)
    compress(cache)
    tracemalloc.start()
    try:
        compress(cache, threads=2)
        assert tracemalloc.get_traced_memory()[1] < 4 * cache.keys[0].nbytes
    finally:
        tracemalloc.stop()


@pytest.fixture
def small_parts(monkeypatch):
    """Makes the sample pass through as many uploads, turns and batches as a large cache does."""
    monkeypatch.setattr(uploads, "MIN_UPLOAD_BYTES", 1 << 16)
    monkeypatch.setattr(batching, "MIN_WORKING_BYTES", 1 << 19)
    monkeypatch.setattr(checksums, "_TURN_BYTES", 1 << 14)
    monkeypatch.setattr(staging, "PART_BYTES", 12_345)


def held_in(memory, data):
    if memory == "mmap":
        mapped = mmap.mmap(-1, len(data))
        mapped.write(data)
        return mapped
    tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return {"bytes": lambda: bytes(data), "pinned": tensor.pin_memory, "gpu": tensor.cuda}[memory]()


@pytest.mark.gpu
@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("gpu_bytes", [0, 1 << 30])
@pytest.mark.parametrize("lossless", [False, True])
@pytest.mark.parametrize("memory", ["bytes", "mmap", "pinned", "gpu"])
def test_no_row_is_written_if_any_piece_is_damaged(memory, lossless, gpu_bytes, sample):
    data = compress(sample, lossless=lossless)
    out = torch.zeros(2, 30, 3, 256, 64, dtype=torch.bfloat16, device="cuda")
    for end in container.Container(data).bounds[:0:-7]:
        damaged = bytearray(data)
        damaged[end - 3] ^= 1
        with pytest.raises(KVCodecError, match="checksum"):
            kvcodec.decompress_into(held_in(memory, damaged), *out, gpu_bytes=gpu_bytes)
        assert not out.any()
    expected = decompress(data)
    for verify in (True, False):
        kvcodec.decompress_into(held_in(memory, data), *out, gpu_bytes=gpu_bytes, verify=verify)
        assert out.cpu().equal(torch.stack(expected.keys + expected.values).view_as(out))
        out.zero_()


@pytest.mark.gpu
@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("threads", [1, 3, 64])
def test_chunks_in_several_kinds_of_memory_pass_to_and_from_a_gpu(threads, sample):
    kinds, stored = ["bytes", "pinned", "mmap", "pinned"], []
    for start, end in pairwise([0, 0, 64, 128, 256]):  # The first has tables, but no tokens.
        keys, values = ([x[:, start:end] for x in kind] for kind in (sample.keys, sample.values))
        chunk = kvcodec.KVCache(keys, values, rope=sample.rope, start=start)
        stored.append(compress(moved(chunk, "cuda"), threads=threads))
        assert stored[-1] == compress(chunk)
    for order in (kinds, kinds[::-1], [*kinds[:3], "gpu"]):
        back = decompress(list(map(held_in, order, stored)), device="cuda", threads=threads)
        assert_same(moved(back, "cpu"), decompress(stored))
