"""`PieceUploads` on a simulated GPU, whose streams lag as far behind as their waits allow."""

import ctypes
from collections import deque
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from support.caches import real

from kvcodec import KVCache, KVCodecError, compress, container
from kvcodec.coding import checksums, pieces, uploads
from kvcodec.coding.options import DecodingOptions
from kvcodec.container.pieces import needed_pieces, piece_sizes
from kvcodec.container.selection import Selection
from kvcodec.runtime import cuda, staging
from kvcodec.tkv2.decoding import checked_offsets, decoding_jobs


class Stream:
    def __init__(self, rng):
        self.rng, self.queue, self.done, self.cuda_stream = rng, deque(), 0, self

    def run_until(self, count):
        while self.done < count:
            self.queue.popleft()()
            self.done += 1

    def synchronize(self):
        self.run_until(self.done + len(self.queue))

    def record_event(self):
        return Event(self, self.done + len(self.queue))

    def wait_event(self, event):
        self.queue.append(partial(event.stream.run_until, event.count))

    def wait_stream(self, other):
        self.wait_event(other.record_event())


class Event:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def query(self):
        if self.stream.rng.random() < 0.3:
            self.stream.run_until(self.count)
        return self.stream.done >= self.count


class Gpu:
    device, free = "cuda:0", 1 << 40

    def __init__(self, rng, monkeypatch, is_pageable):
        self.stream, copying = Stream(rng), Stream(rng)
        monkeypatch.setattr(pieces, "copy_stream", lambda *_: copying)
        monkeypatch.setattr(pieces, "checksums_on_gpu", self.checksums)
        monkeypatch.setattr(cuda, "is_pageable", lambda *_: is_pageable)
        monkeypatch.setattr(staging, "copy", self.copy)

    def allocate(self, size):
        if size > self.free:
            raise KVCodecError("no room")
        self.memory = torch.zeros(size, dtype=torch.uint8)
        return self.memory

    def lend_to(self, stream):
        pass

    def at(self, address, size):
        start = address - self.memory.data_ptr()
        assert 0 <= start <= len(self.memory) - size
        return self.memory.numpy()[start : start + size]

    def copy(self, _device, transfers, stream, _threads, to_gpu):
        for target, source, size in transfers:
            data = np.frombuffer(ctypes.string_at(source, size), np.uint8)
            stream.queue.append(partial(np.copyto, self.at(target, size), data))

    def checksums(self, _gpu, addresses, sizes):
        self.stream.synchronize()
        found = [container.checksum(piece.data) for piece in map(self.at, addresses, sizes)]
        return np.array(found, np.uint64)


@pytest.fixture(scope="module")
def chunks():
    """The first and the third have tables, but no tokens."""
    layers = [real(1 + layer % 3, 1500, 16, skip=layer) for layer in range(6)]
    return [
        compress(KVCache([x[:, start:end] for x in layers], start=start))
        for start, end in pairwise([0, 0, 300, 300, 1500])
    ]


def settled(chunks, seed, monkeypatch, gpu_bytes=None):
    """Returns the GPU, the uploads, and each job's pieces as (offset, size, checksum)."""
    monkeypatch.setattr(uploads, "MIN_UPLOAD_BYTES", 1 << 10)
    monkeypatch.setattr(checksums, "_TURN_BYTES", 1 << 11)
    rng = np.random.default_rng(seed)
    gpu, selection = Gpu(rng, monkeypatch, is_pageable=rng.random() < 0.5), Selection(chunks)
    needed, jobs = needed_pieces(selection), decoding_jobs(selection)
    sizes = piece_sizes(selection, needed)
    offsets = checked_offsets(sizes, jobs.min_sizes)
    cut = partial(uploads.cut_uploads, offsets[jobs.tables], int(offsets[-1]), 1 + seed % 12)
    gpu_bytes = gpu_bytes or int(rng.integers(2 * offsets[-1]))
    options = DecodingOptions(gpu.device, True, 2, reusable=False, gpu_bytes=gpu_bytes)
    monkeypatch.setattr(uploads, "_HELD_SHARE", 0)
    result = pieces.PieceUploads(gpu, selection, needed, options)
    result.start(offsets, cut, len(jobs.pieces))
    result.settle(selection)
    stored = needed.picked([each.checksums for each in selection.containers])
    spans = list(zip(offsets.tolist(), sizes.tolist(), stored.tolist(), strict=False))
    return (
        gpu,
        result,
        [[spans[t], spans[p]] for t, p in zip(jobs.tables, jobs.pieces, strict=True)],
    )


def require_intact(gpu, result, jobs):
    result.join_arrived()
    intact = []

    def decode(base, own_jobs):
        for spans in own_jobs:
            intact.append(
                all(
                    container.checksum(gpu.at(base + at, size).data) == checksum
                    for at, size, checksum in spans
                )
            )

    for base, upload in zip(result.arrivals(), result.uploads, strict=True):
        gpu.stream.queue.append(partial(decode, base, jobs[upload.first_job : upload.end_job]))
    gpu.stream.synchronize()
    assert intact == [True] * len(jobs)


@pytest.mark.parametrize("seed", range(36))
def test_each_job_finds_its_pieces_when_its_turn_comes(chunks, seed, monkeypatch):
    require_intact(*settled(chunks, seed, monkeypatch))


def test_most_bytes_are_on_their_way_before_the_uploads_are_cut(chunks, monkeypatch):
    monkeypatch.setattr(uploads, "MIN_UPLOAD_BYTES", 1 << 10)
    gpu, selection = Gpu(None, monkeypatch, is_pageable=False), Selection(chunks)
    options = DecodingOptions(gpu.device, True, 2, reusable=False)
    pieces.PieceUploads(gpu, selection, needed_pieces(selection), options)
    gpu.stream.synchronize()
    stored = np.concatenate([each.pieces(0, len(each.sizes)) for each in selection.containers])
    assert np.array_equal(gpu.memory[: len(stored) // 2], stored[: len(stored) // 2])


@pytest.mark.parametrize("seed", [11, 23, 35, 47, 59])
def test_a_gpu_without_room_for_all_bytes_gets_them_in_parts(chunks, seed, monkeypatch):
    monkeypatch.setattr(Gpu, "free", sum(map(len, chunks)) * 3 // 4)
    require_intact(*settled(chunks, seed, monkeypatch, gpu_bytes=1 << 30))


def test_tables_alone_are_one_upload_however_large(chunks, monkeypatch):
    monkeypatch.setattr(pieces, "is_one_upload", lambda *_, **__: False)
    _, result, jobs = settled(chunks[:1], 0, monkeypatch)
    assert (len(result.uploads), jobs) == (1, [])


def test_damage_to_any_piece_is_found_before_the_first_job(chunks, monkeypatch):
    for number, chunk in enumerate(chunks):
        for end in container.Container(chunk).bounds[1:]:
            damaged = bytearray(chunk)
            damaged[end - 1] ^= 1
            with pytest.raises(KVCodecError, match=f"in chunk {number} fails its checksum"):
                settled([*chunks[:number], damaged, *chunks[number + 1 :]], end, monkeypatch)
