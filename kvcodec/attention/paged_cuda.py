"""Runs a `PagedCache`'s calls on the GPU: sizes the launches, and fills in the kernels' structs.

The host knows only how many tokens and sequences a step has. gpu/attention/paged_rows.cu shares out
the work, so grids and the workspace are sized here for the most that it can ask for.
"""

from functools import lru_cache, partial
from typing import NamedTuple

from torch import Tensor

from kvcodec.attention.formats import kernel_defines
from kvcodec.attention.launcher import Launcher
from kvcodec.attention.layer import AttentionParams
from kvcodec.attention.pages import PageLayout, PagePool, RaggedBatch, RaggedCall
from kvcodec.attention.planning import LOG2_E, lay_out, row_grid, warps_to_merge
from kvcodec.attention.smoothing import PAGE_TOKENS
from kvcodec.attention.structs import (
    Struct,
    describe,
    describe_ragged,
    describe_sink_logits,
    struct_type,
)
from kvcodec.attention.tiling import MAX_SPLITS, STRIP_ROWS, TileKernel, Tiling, tiles_for
from kvcodec.runtime.arithmetic import ceil_div
from kvcodec.runtime.cuda import Gpu, Grid, Launch
from kvcodec.runtime.native import lib, struct_dtype

# A sequence with up to this many rows is decoded, a strip to each thread block. With more, the
# prefill kernel wastes less on its empty rows than those blocks would on dequantising the same
# keys.
_MAX_DECODE_ROWS = 3 * STRIP_ROWS
_MANY_ROWS = 1 << 20  # The prefill kernel is always compiled as for a long prompt.

_PoolStruct, _StepStruct = struct_type("PagePool"), struct_type("RaggedStep")


class StepShape(NamedTuple):
    """All that the host knows of a step."""

    heads: int  # KV heads
    group: int  # query heads to each, or 0 if there are no queries
    tokens: int
    sequences: int
    max_query_tokens: int
    writes: bool


class RaggedPlan(NamedTuple):
    struct: bytes  # a `RaggedStep` with its numbers, but no addresses
    launches: list[Launch]
    offsets: dict[str, int]  # where each of its pointers into the workspace points
    workspace_bytes: int


def step(
    launcher: Launcher,
    pool: PagePool,
    batch: RaggedBatch,
    call: RaggedCall,
    params: AttentionParams,
) -> None:
    """Writes the call's keys and values, and then attends for its queries."""
    heads, table = pool.data.shape[1], batch.block_table
    shape = StepShape(
        heads=heads,
        group=0 if call.q is None else call.q.shape[1] // heads,
        tokens=call.tokens,
        sequences=table.shape[0],
        max_query_tokens=min(int(batch.max_query_tokens), call.tokens),
        writes=call.k is not None,
    )
    plan = plan_step(launcher.gpu, pool.layout, params, shape)
    struct = _StepStruct.from_buffer_copy(plan.struct)
    struct.block_table, struct.table_stride = table.data_ptr(), table.stride(0)
    struct.table_width = table.shape[1]
    struct.query_starts, struct.lengths = batch.query_starts.data_ptr(), batch.lengths.data_ptr()
    if batch.slots is not None:
        struct.slots = batch.slots.data_ptr()
    if call.k is not None and call.v is not None:
        describe_ragged(struct.new_kv[lib.KEYS], call.k)
        describe_ragged(struct.new_kv[lib.VALUES], call.v)
    if call.q is not None and call.out is not None:
        describe_ragged(struct.queries, call.q)
        describe_ragged(struct.out[0], call.out)
        # It is freed on return, but torch reuses it only in stream order, after the kernels.
        workspace = pool.data.new_empty(plan.workspace_bytes)
        base = workspace.data_ptr()
        for name, offset in plan.offsets.items():
            setattr(struct, name, base + offset)
    if call.sink_logits is not None:
        describe_sink_logits(struct.sink_logits, call.sink_logits)
    launcher.launch(plan.launches, _pool_struct(pool), struct)


def dequantize(
    launcher: Launcher, pool: PagePool, pages: Tensor, counts: Tensor, outs: tuple[Tensor, Tensor]
) -> None:
    """Fills `outs` with these pages' keys and values."""
    struct = _StepStruct(
        sequences=len(pages), block_table=pages.data_ptr(), lengths=counts.data_ptr()
    )
    for kind, out in enumerate(outs):
        describe(struct.out[kind], out.transpose(1, 2))
    jobs = len(pages) * pool.data.shape[1] * 2 * PAGE_TOKENS
    launch = _row_launch(pool.layout, "dequantise_pages", jobs)
    launcher.launch([launch], _pool_struct(pool), struct)


@lru_cache(maxsize=1024)
def plan_step(
    gpu: Gpu, layout: PageLayout, params: AttentionParams, shape: StepShape
) -> RaggedPlan:
    """Plans a step. All layers of that shape share the result, and must not change it."""
    heads, group, tokens, sequences, max_query_tokens, writes = shape
    struct = _StepStruct(
        sequences=sequences, tokens=tokens, max_query_tokens=max_query_tokens, group=group
    )
    rows, max_rows = tokens * group, max_query_tokens * group  # both for one KV head
    launches = [_row_launch(layout, "begin_ragged", 1 + heads * (2 * tokens * writes + rows))]
    if not group:
        return RaggedPlan(bytes(struct), launches, offsets={}, workspace_bytes=0)

    # These are the most sequences that each kernel can get, and the most rows of one of them.
    phases = {lib.DECODE: (min(sequences, tokens), min(max_rows, _MAX_DECODE_ROWS))}
    if max_rows > _MAX_DECODE_ROWS:
        phases[lib.PREFILL] = min(sequences, rows // _MAX_DECODE_ROWS), max_rows
    struct.partials = rows
    for phase, (count, longest) in phases.items():
        tiles = phase_kernel(gpu, layout, phase, params.tiling)
        busy_items = max(tiles.busy_blocks // heads, 1)
        struct.tilings[phase].block_rows, struct.tilings[phase].busy_items = tiles.rows, busy_items
        # A sequence has one split, and the phase's sequences together `busy_items` more items.
        row_tiles = min(count * ceil_div(longest, tiles.rows), count + rows // tiles.rows)
        struct.partials += busy_items * min(longest, tiles.rows)
        grid = Grid(heads * (row_tiles + busy_items), tiles.threads, tiles.shared)
        launches.append(Launch("attention/paged_tiles.cu", "attend_pages", tiles.defines, grid))

    struct.window, struct.max_decode_rows = params.window, _MAX_DECODE_ROWS
    struct.scale, struct.softcap = params.scale * LOG2_E, params.softcap * LOG2_E
    struct.max_splits = params.tiling.splits or MAX_SPLITS
    usual_splits = min(
        struct.tilings[lib.DECODE].busy_items // max(sequences, 1), struct.max_splits
    )
    struct.merge_warps = warps_to_merge(heads * rows, usual_splits)
    launches.append(_row_launch(layout, "end_ragged", heads * rows * struct.merge_warps))
    sizes = {  # Each is the bytes of an element, times the shape that call.h gives.
        "plans": struct_dtype("SequencePlan").itemsize * sequences,
        "first_items": 4 * 2 * (sequences + 1),
        "fp16_queries": 2 * heads * rows * layout.dim,
        "logit_factors": 4 * heads * rows * 2,
        "split_stats": 4 * heads * struct.partials * 2,
        "split_outputs": 4 * heads * struct.partials * layout.dim,
    }
    return RaggedPlan(bytes(struct), launches, *lay_out(sizes))


def phase_kernel(gpu: Gpu, layout: PageLayout, phase: int, decoding: Tiling) -> TileKernel:
    """Returns the kernel for DECODE, as `decoding` overrides it, or for PREFILL."""
    choose = partial(tiles_for, gpu, layout.dim, layout.formats, anchored=True)
    if phase == lib.PREFILL:
        tiles = choose(_MANY_ROWS, Tiling())
    else:
        tiles = choose(STRIP_ROWS, decoding)
        # An uneven batch ends when its slowest warp does, and a warp is faster with whole pages.
        # They are taken unless their shared memory leaves room for fewer warps.
        whole_pages = choose(STRIP_ROWS, decoding._replace(keys=decoding.keys or PAGE_TOKENS))
        tiles = whole_pages if whole_pages.busy_blocks == tiles.busy_blocks else tiles
    return tiles._replace(defines=(*tiles.defines, f"PHASE={phase}"))


def _row_launch(layout: PageLayout, name: str, jobs: int) -> Launch:
    return Launch("attention/paged_rows.cu", name, kernel_defines(*layout), row_grid(jobs))


def _pool_struct(pool: PagePool) -> Struct:
    (pages, heads, _), (page_stride, head_stride, _) = pool.data.shape, pool.data.stride()
    return _PoolStruct(
        data=pool.data.data_ptr(),
        page_stride=page_stride,
        head_stride=head_stride,
        pages=pages,
        heads=heads,
    )
