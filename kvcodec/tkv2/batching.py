"""How work is cut up for a GPU: batches of encoding, and launches.

This is arithmetic alone, so that it is tested without a GPU.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.arrays import Integers
from kvcodec.runtime.cuda import WARP_THREADS, Gpu, Grid
from kvcodec.runtime.native import lib
from kvcodec.runtime.threads import Job

MIN_WORKING_BYTES = 32 << 20
# A batch's coded tiles, together with the pieces made of them, take this share of the raw cache.
_WORKING_SHARE = 0.21
# A warp reads its rANS words through two windows (gpu/common/words.cuh). Larger ones are faster.
_MIN_WINDOW_BYTES, _MAX_WINDOW_BYTES = 512, 1024
_ADDRESS_BYTES = 8 * WARP_THREADS  # A warp holds a row's address for each of its threads.
_STATIC_SHARED_BYTES = 16  # of a thread block, for its count of tiles
_STATISTICS_BYTES = 6 << 10  # about what measuring and tabulating keep for each tile
_MIN_WARPS, _MAX_WARPS = 8, 32  # of a thread block; several load its tables sooner than one


def _fitting_warps(table_bytes: int, warp_bytes: int, gpu: Gpu) -> int:
    return (gpu.shared_per_block - _STATIC_SHARED_BYTES - table_bytes) // warp_bytes


def _tile_grid(
    tiles: int, table_bytes: int, warp_bytes: int, gpu: Gpu, set_size: int = lib.TKV2_TILE_SET
) -> Grid:
    """Gives a processor one thread block, with a warp for each tile while shared memory lasts."""
    sets = ceil_div(tiles, set_size)
    blocks = min(sets, gpu.processors)
    max_warps = min(_fitting_warps(table_bytes, warp_bytes, gpu), _MAX_WARPS)
    warps = min(max(set_size * ceil_div(sets, max(blocks, 1)), _MIN_WARPS), max_warps)
    return Grid(blocks, WARP_THREADS * warps, shared=table_bytes + warps * warp_bytes)


def window_bytes(table_bytes: int, gpu: Gpu) -> int:
    """Returns the larger size of window if that costs no warps."""
    warps = _fitting_warps(table_bytes, 2 * _MAX_WINDOW_BYTES + _ADDRESS_BYTES, gpu)
    return _MAX_WINDOW_BYTES if warps >= _MAX_WARPS else _MIN_WINDOW_BYTES


def decoding_grid(tiles: int, table_bytes: int, gpu: Gpu, window: int) -> Grid:
    return _tile_grid(tiles, table_bytes, 2 * window + _ADDRESS_BYTES, gpu)


def mixed_decoding_grid(tasks: int, table_bytes: int, gpu: Gpu) -> Grid:
    """A mix's decoder (gpu/mixing/decode.cu) deals its tasks out one by one."""
    return _tile_grid(tasks, table_bytes, 2 * _MIN_WINDOW_BYTES + _ADDRESS_BYTES, gpu, set_size=1)


def measuring_grid(tiles: int, gpu: Gpu) -> Grid:
    return _tile_grid(tiles, 0, lib.TKV2_MEASURE_BYTES, gpu)


def encoding_grid(tiles: int, table_bytes: int, gpu: Gpu) -> Grid:
    return _tile_grid(tiles, table_bytes, lib.TKV2_WRITER_BYTES + _ADDRESS_BYTES, gpu)


def encoding_batches(first_tiles: Integers, first_job: int, room: int, raw_size: int) -> list[Job]:
    """Cuts the jobs from `first_job` on into batches that fit, with `room` bytes for each tile."""
    first, end = int(first_tiles[first_job]), int(first_tiles[-1])
    count = int(2 * room * (end - first) // max(raw_size * _WORKING_SHARE, MIN_WORKING_BYTES)) + 1
    cuts = [first + (end - first) * batch // count for batch in range(1, count)]
    ranges = job_ranges(first_tiles, cuts)
    return [(max(first, first_job), end) for first, end in ranges if end > first_job]


def chunks_in_a_batch(chunks: int, tiles_each: int, room: int, gpu_bytes: int, gpu: Gpu) -> int:
    """Returns as many as give each warp a tile, or as `gpu_bytes` allows, which may be none."""
    fitting = gpu_bytes // (tiles_each * (2 * room + _STATISTICS_BYTES))
    return min(chunks, fitting, max(gpu.processors * _MAX_WARPS // tiles_each, 1))


def job_ranges(first_tiles: Integers, tile_cuts: Sequence[int]) -> list[Job]:
    """Returns ranges of whole jobs that cover all of them, and meet near the given tiles.

    A table has no tiles, so it stays with the piece after it.
    """
    cuts = np.searchsorted(first_tiles, tile_cuts).tolist()
    return list(pairwise(sorted({0, *cuts, len(first_tiles) - 1})))
