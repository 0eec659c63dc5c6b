"""The arithmetic that cuts work up for a GPU, which needs none."""

from itertools import pairwise

import numpy as np
import pytest

from kvcodec.coding import uploads
from kvcodec.coding.uploads import copies_of, cut_uploads
from kvcodec.runtime.cuda import Gpu
from kvcodec.tkv2.batching import decoding_grid, encoding_batches
from kvcodec.tkv2.family import decoding_table

MB = 1 << 20


def arrays_of(rng, count, max_piece):
    """For each job, the offsets of its table and of its piece's end. Arrays have 1 to 5 pieces."""
    tables, ends, size = [], [], 0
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
        for run, source, target, size in copies_of(upload, run_offsets):
            assert source + size <= len(runs[run]) and target + size <= len(buffer)
            buffer[target : target + size] += runs[run][source : source + size]
        assert np.array_equal(buffer, stored[upload.start : upload.end])


@pytest.mark.parametrize(
    ("size", "verify", "reusable", "expected"),
    [
        (900 * MB, False, True, True),
        (20 * MB, False, False, True),
        (250 * MB, False, False, False),
        (250 * MB, True, False, True),
        (700 * MB, True, False, False),
    ],
)
def test_what_a_gpu_holds_at_once_of_a_gigabytes_cache(size, verify, reusable, expected):
    assert uploads.is_one_upload(size, 1024 * MB, verify=verify, reusable=reusable) == expected


@pytest.mark.parametrize("shared", [99 << 10, 227 << 10])
@pytest.mark.parametrize("tiles", [1, 131, 133, 5000, 2**31 - 1])
def test_a_decoding_grid_fits_its_gpu(tiles, shared):
    gpu, table_bytes = Gpu(None, 90, 132, shared + 1024, shared), decoding_table(False).nbytes
    grid = decoding_grid(tiles, table_bytes, gpu)
    assert grid.blocks == min(tiles, gpu.processors)
    assert grid.threads in range(32, 1025, 32)
    assert table_bytes + 40 * grid.threads <= grid.shared <= shared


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
