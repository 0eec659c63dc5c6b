"""The arithmetic that cuts work up for a GPU, which needs none."""

from itertools import pairwise

import numpy as np
import pytest

from kvcodec.coding import uploads
from kvcodec.coding.uploads import copies_of, cut_uploads
from kvcodec.runtime.cuda import Gpu
from kvcodec.runtime.native import lib
from kvcodec.tkv2.batching import (
    decoding_grid,
    encoding_batches,
    encoding_grid,
    measuring_grid,
    window_bytes,
)
from kvcodec.tkv2.family import cuda_encoding_table, decoding_table

MB = 1 << 20


def arrays_of(rng, count, max_piece):
    """For each job, the offsets of its table and of its piece's end. Arrays have 1 to 5 pieces."""
    tables, ends, size = [], [], 16  # An empty array comes first, which has a table and no job.
    for _ in range(count):
        table, size = size, size + 16
        for _ in range(rng.integers(1, 6)):
            size += 8 * int(rng.integers(1, max_piece // 8))
            tables.append(table)
            ends.append(size)
    return np.array(tables), np.array(ends)


@pytest.mark.parametrize("max_uploads", [1, 2, 16])
@pytest.mark.parametrize(("count", "max_piece"), [(1, 90 * MB), (64, MB), (3000, 40 * MB)])
def test_each_job_is_in_one_upload_with_its_table_and_its_piece(count, max_piece, max_uploads):
    tables, ends = arrays_of(np.random.default_rng(count), count, max_piece)
    uploads = cut_uploads(tables, int(ends[-1]), max_uploads)
    assert 1 <= len(uploads) <= max_uploads
    assert (len(uploads) > 1) == (count > 1 and max_uploads > 1)
    assert (uploads[0].first_job, uploads[0].start) == (0, 0)
    assert (uploads[-1].end_job, uploads[-1].end) == (len(tables), ends[-1])
    assert all((a.end_job, a.end) == (b.first_job, b.start) for a, b in pairwise(uploads))
    for first_job, end_job, start, end in uploads:
        assert start <= tables[first_job:end_job].min() and ends[first_job:end_job].max() <= end


@pytest.mark.parametrize("seed", range(20))
def test_an_uploads_copies_fill_it_with_its_bytes(seed, monkeypatch):
    monkeypatch.setattr(uploads, "MIN_UPLOAD_BYTES", 64)
    rng = np.random.default_rng(seed)
    tables, ends = arrays_of(rng, 12, 200)
    stored = rng.integers(1, 256, ends[-1], np.uint8)
    run_offsets = sorted({0, *rng.choice(ends, seed).tolist(), len(stored)})
    runs = np.split(stored, run_offsets[1:-1])
    for upload in cut_uploads(tables, len(stored), 5):
        buffer = np.zeros(upload.end - upload.start, np.uint8)
        for run, source, target, size in copies_of(upload.start, upload.end, run_offsets):
            assert source + size <= len(runs[run]) and target + size <= len(buffer)
            buffer[target : target + size] += runs[run][source : source + size]
        assert np.array_equal(buffer, stored[upload.start : upload.end])


@pytest.mark.parametrize(
    ("size", "reusable", "expected"),
    [(900 * MB, True, True), (20 * MB, False, True), (250 * MB, False, False)],
)
def test_small_bytes_and_a_plans_go_to_the_gpu_at_once(size, reusable, expected):
    assert uploads.is_one_upload(size, reusable=reusable) == expected


@pytest.mark.parametrize("held", [0, 100 * MB, 300 * MB, 10**12])
@pytest.mark.parametrize("max_uploads", [2, 4, 16])
def test_uploads_that_a_gpu_holds_together_do_not_overlap(max_uploads, held):
    tables, ends = arrays_of(np.random.default_rng(0), 64, 5 * MB)
    cut = cut_uploads(tables, int(ends[-1]), max_uploads)
    offsets, size = uploads.buffers_for(cut, held)
    sizes = [upload.end - upload.start for upload in cut]
    for index, upload_size in enumerate(sizes):
        buffer = index % len(offsets)
        assert offsets[buffer] + upload_size <= [*offsets[1:], size][buffer]
    assert size <= max(held, uploads.UPLOAD_BUFFERS * max(sizes))
    assert (len(offsets) == len(cut)) == (held >= ends[-1] or len(cut) <= uploads.UPLOAD_BUFFERS)


def test_a_quarter_of_the_raw_cache_may_always_be_held_for_its_checksums():
    assert uploads.held_bytes(1024 * MB, gpu_bytes=0) == 256 * MB
    assert uploads.held_bytes(1024 * MB, gpu_bytes=700 * MB) == 700 * MB


@pytest.mark.parametrize("shared", [99 << 10, 163 << 10, 227 << 10])
@pytest.mark.parametrize("tiles", [1, 131, 527, 529, 5000, 2**31 - 1])
def test_each_grid_fits_its_gpu(tiles, shared):
    gpu = Gpu(None, 90, 132, shared + 1024, shared)
    decoding, encoding = decoding_table(False).nbytes, cuda_encoding_table(False).nbytes
    window = window_bytes(decoding, gpu)
    assert window == (512 if shared < 100 << 10 else 1024)
    for grid, table_bytes, warp_bytes in [
        (decoding_grid(tiles, decoding, gpu, window), decoding, 2 * window),
        (encoding_grid(tiles, encoding, gpu), encoding, lib.TKV2_WRITER_BYTES),
        (measuring_grid(tiles, gpu), 0, lib.TKV2_MEASURE_BYTES),
    ]:
        assert grid.blocks == min(-(-tiles // 4), gpu.processors)  # tiles are dealt out in fours
        assert grid.threads in range(32, 1025, 32)
        assert table_bytes + grid.threads // 32 * warp_bytes <= grid.shared < shared


@pytest.mark.parametrize("first_job", [0, 9, 302])
@pytest.mark.parametrize("room", [2000, 20_000, 200_000])
def test_encoding_batches_cover_the_rest_and_keep_a_table_with_its_piece(first_job, room):
    tiles = np.tile([0, *[32] * 8], 64)  # each array has a table, and eight pieces
    first_tiles, raw_size = np.concatenate([[0], tiles.cumsum()]), 1024 * MB
    batches = encoding_batches(first_tiles, first_job, room, raw_size)
    assert [job for batch in batches for job in range(*batch)] == list(range(first_job, len(tiles)))
    for first, end in batches:
        assert tiles[end - 1] > 0
        assert 2 * room * (tiles[first:end].sum() - 32) <= 0.21 * raw_size
