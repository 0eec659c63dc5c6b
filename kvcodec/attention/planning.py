"""Works out the launches of a call on the GPU from its shapes alone, with no need of a GPU.

A decoding step takes the GPU about 0.1 ms, so a plan is made once and serves all later steps and
layers of that shape. It holds only numbers and names; cuda.py adds the addresses for each call.
The counts of jobs here mirror those in gpu/attention/rows.cu.
"""

import math
from functools import lru_cache
from typing import NamedTuple

from kvcodec.attention.formats import kernel_defines
from kvcodec.attention.layer import AttentionParams, LayerSpec
from kvcodec.attention.slabs import SLAB_TOKENS
from kvcodec.attention.tiling import tiles_for
from kvcodec.runtime.arithmetic import ceil_div, round_up
from kvcodec.runtime.cuda import WARP_THREADS, Gpu, Grid, Launch
from kvcodec.runtime.native import lib, new_struct

_ROWS_PER_SLICE = 1 << 17  # of all heads together; this bounds the workspace of a long prompt
# Up to this many rows, a whole thread block merges each one, which shortens a decoding step. With
# more rows, one warp for each is enough to fill the GPU.
_FEW_ROWS = 2048
# The exact copies get up to one split for this many splits of the quantised keys. More of them
# would gather the copies sooner, but lengthen the merge.
_SPLITS_PER_EXACT_SPLIT = 4
_ALIGNMENT = 256  # of each array in the workspace, as cudaMalloc would give it
LOG2_E = math.log2(math.e)


class Slice(NamedTuple):
    """The launches for some consecutive tokens' queries. Only a long prompt has several slices."""

    fields: dict[str, float]  # the numbers in `Step` of gpu/attention/call.h
    struct: bytes  # a `Step` with just those, which is quicker to copy than to fill
    prepare: list[Launch]  # These may refuse the call.
    finish: list[Launch]  # These attend, merge the splits, and commit the new tokens.


class StepPlan(NamedTuple):
    slices: list[Slice]
    offsets: dict[str, int]  # where each of `Step`'s pointers into the workspace points
    workspace_bytes: int


@lru_cache(maxsize=1024)
def plan_step(
    gpu: Gpu, spec: LayerSpec, params: AttentionParams, *, tokens: int, group: int, appends: bool
) -> StepPlan:
    """Plans a call of `tokens` tokens. Callers share the result, and must not change it.

    Args:
        group: the query heads to a KV head, or 0 if there are no queries.
        appends: whether the call brings keys and values.
    """
    heads, dim = spec.batch * spec.heads, spec.dim
    slice_tokens, splits, exact_splits = tokens, 0, 0
    if group:
        slice_tokens = min(tokens, max(_ROWS_PER_SLICE // (heads * group), 1))
        tiles = tiles_for(
            gpu, dim, spec.formats, slice_tokens * group, params.tiling, anchored=bool(spec.warmup)
        )
        exact_slabs = ceil_div(spec.sinks, SLAB_TOKENS) + ceil_div(spec.recent, SLAB_TOKENS)
        splits = params.tiling.splits or tiles.splits(
            heads, slice_tokens * group, exact_copies=exact_slabs > 0
        )
        exact_splits = min(exact_slabs, ceil_div(splits, _SPLITS_PER_EXACT_SPLIT))
    max_rows, all_splits = heads * slice_tokens * group, splits + exact_splits
    merge_warps = warps_to_merge(max_rows, splits)

    slices = []
    for first in range(0, tokens, slice_tokens):
        rows = min(slice_tokens, tokens - first) * group
        writes = appends and first == 0
        commits = appends and params.keep and first + slice_tokens >= tokens
        write_jobs = 2 * heads * tokens if writes else 0
        merge_jobs = round_up(heads * rows * merge_warps, lib.ROW_WARPS)
        commit_jobs = 2 * heads * min(tokens, spec.ring) + spec.batch + heads if commits else 0
        prepare = (
            [row_launch(spec, "fit_means", heads)] if writes and spec.warmup and tokens > 1 else []
        )
        prepare.append(row_launch(spec, "begin_step", write_jobs + heads * rows + spec.batch))
        finish = [tiles.launch(heads, all_splits, rows)] if group else []
        finish.append(row_launch(spec, "end_step", merge_jobs + commit_jobs))
        fields = {
            "tokens": tokens,
            "group": group,
            "first_token": first,
            "rows": rows,
            "writes": writes,
            "commits": commits,
            "window": params.window,
            "window_sinks": params.window_sinks,
            "scale": params.scale * LOG2_E,
            "softcap": params.softcap * LOG2_E,
            "splits": splits,
            "exact_splits": exact_splits,
            "merge_warps": merge_warps,
        }
        struct = new_struct("Step", **fields).tobytes()
        slices.append(Slice(fields=fields, struct=struct, prepare=prepare, finish=finish))

    query_forms = 2 if spec.warmup else 1
    sizes = {  # Each is the bytes of an element, times the shape that call.h gives.
        "spans": 8 * spec.batch,
        "staged_kv": 2 * heads * 2 * tokens * dim if appends and spec.recent else 0,
        "fp16_queries": 2 * query_forms * max_rows * dim,
        "logit_factors": 4 * query_forms * max_rows * 2,
        "split_stats": 4 * max_rows * all_splits * 2,
        "split_outputs": 4 * max_rows * all_splits * dim,
    }
    offsets, end = lay_out(sizes)
    return StepPlan(slices=slices, offsets=offsets, workspace_bytes=end)


def row_launch(spec: LayerSpec, name: str, jobs: int) -> Launch:
    """Returns the launch of a kernel in rows.cu."""
    return Launch("attention/rows.cu", name, kernel_defines(spec.dim, spec.formats), row_grid(jobs))


def row_grid(jobs: int) -> Grid:
    """Returns a grid with a warp for each job."""
    return Grid(ceil_div(jobs, lib.ROW_WARPS), threads=WARP_THREADS * lib.ROW_WARPS)


def warps_to_merge(rows: int, splits: int) -> int:
    """Returns how many warps share the merge of each row."""
    return lib.ROW_WARPS if splits >= lib.ROW_WARPS and rows <= _FEW_ROWS else 1


def lay_out(sizes: dict[str, int]) -> tuple[dict[str, int], int]:
    """Returns the offsets of arrays of these sizes in a workspace, and the workspace's size."""
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name], end = end, end + round_up(size, _ALIGNMENT)
    return offsets, end
