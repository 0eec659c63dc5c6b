// Attention over a PagedCache, between the kernels of paged_rows.cu. tiles.cuh has the loop over
// the keys, and the defines. Reference: kvcodec/attention/reference.py.
//
// It is compiled twice, with PHASE as DECODE and as PREFILL, and each serves the sequences that the
// plan gave it. The grid has room for the most work items that a batch of this size can have.
#include "attention/paged.cuh"
#include "attention/tiles.cuh"

// Finds one head's tiles through a sequence's block table. A page outside the pool is not read.
struct PagedTiles {
  const PagePool& pool;
  const int32_t* table;
  int head;
  bool strayed;

  __device__ int page(int position) const { return table[(uint32_t)position / PAGE_TOKENS]; }
  __device__ TileAddress tile(int page, int position) {
    strayed |= !in_pool(pool, page);
    uint8_t* bytes = page_at(pool, in_pool(pool, page) ? page : 0, head);
    return {slab_in(bytes, KEYS, position), slab_in(bytes, VALUES, position), bytes};
  }
};

// Thread blocks run through the heads, then a sequence's splits, then its rows, and then the
// sequences. They start with the last rows, which have the most keys to read.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attend_pages(const __grid_constant__ PagePool pool, const __grid_constant__ RaggedStep step) {
  SHARED_BYTES(shared);
  const int head = blockIdx.x % pool.heads, item = blockIdx.x / pool.heads;
  const int32_t* first_items = step.first_items + PHASE * (step.sequences + 1);
  const int sequence = range_of(first_items, step.sequences, item);
  if (sequence == step.sequences) return;

  const SequencePlan plan = step.plans[sequence];
  const int own_item = item - first_items[sequence], split = own_item % plan.splits;
  const int all_rows = plan.span.count * step.group, end = plan.span.start + plan.span.count;
  const int row_tile = ceil_div(all_rows, BLOCK_ROWS) - 1 - own_item / plan.splits;
  const BlockRows rows(plan.span.start, step.group, row_tile * BLOCK_ROWS, all_rows, end);
  const KeyMask mask = {0, 0, step.window, 0, false};
  const TileRange range = mask.tiles(rows.low, rows.high)
                              .share(mask.tiles(plan.span.start, end - 1), split, plan.splits);

  PagedTiles source = {pool, step.block_table + sequence * step.table_stride, head, false};
  TilePipeline<PagedTiles> pipeline = {source, shared + WARPS * sizeof(QueryFragments), range, end};
  pipeline.start();

  const int row = rows.first_of_warp();
  const int64_t query = ((int64_t)head * step.tokens + plan.first_token) * step.group + row;
  QueryFragments& queries = ((QueryFragments*)shared)[threadIdx.x / 32];
  queries.load(step.fp16_queries + query * DIM, (const float2*)step.logit_factors + query,
               all_rows - row, LANE);

  OnlineSoftmax softmax;
  pipeline.attend(softmax, queries, rows, mask, step.softcap);
  if (source.strayed)
    EACH_ROW(strip, half) softmax.row_sum[strip][half] = QUIET_NAN;
  const int64_t partial =
      (int64_t)head * step.partials + plan.first_partial + row * plan.splits + split;
  softmax.store((float2*)step.split_stats + partial, step.split_outputs + partial * DIM,
                plan.splits, all_rows - row, LANE);
}
