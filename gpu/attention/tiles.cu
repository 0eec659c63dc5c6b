// Attention over a QuantizedCache, between the kernels of rows.cu. tiles.cuh has the loop over
// quantised keys, and the defines. Reference: kvcodec/attention/reference.py.
//
// A thread block's split is either of the quantised keys or of the exact copies. The latter uses
// the stages' memory for one f16 slab of keys and one of values. Where the splits are cut follows
// from the sequence's length, not from the capacity or a thread block's rows.
#include "attention/layer.cuh"
#include "attention/tiles.cuh"

// Arranges the exact copies of 16 tokens as f16 slabs, keys and then values. A token that has no
// copy becomes 0. A thread loads eight channels of one token at a time, which are 16 bytes.
INLINE void gather_exact(uint8_t* slabs, const Layer& layer, const Step& step, int64_t head,
                         int first, TokenSpan span) {
  constexpr int STRIDE = THREADS / SLAB_TOKENS * 8, LOADS = ceil_div(DIM, STRIDE);
  const int token = threadIdx.x % SLAB_TOKENS, key = first + token;
  const int channel = threadIdx.x / SLAB_TOKENS * 8;
  const bool sink = key < layer.sinks, recent = layer.recent && key > span.start - layer.recent;
  const bool held = key < span.start + span.count && (sink || recent);
  const bool staged = !sink && step.new_kv[KEYS].data && key >= span.start;
  UNROLL for (int kind = KEYS; kind <= VALUES; kind++) {
    uint4 loaded[LOADS] = {};
    if (held) {
      const uint16_t* row = staged ? staged_row(layer, step, kind, head, key - span.start)
                                   : exact_row(layer, kind, head, key);
      UNROLL for (int n = 0; n < LOADS; n++) {
        if (channel + n * STRIDE < DIM) loaded[n] = *(const uint4*)(row + channel + n * STRIDE);
      }
    }
    // A stride is whole fragments, so it moves every code by the same amount.
    uint16_t* slab = (uint16_t*)(slabs + kind * F16::SLAB_BYTES);
    UNROLL for (int i = 0; i < 8; i++) {
      uint16_t* code = slab + code_index(16, kind, token, channel + i);
      UNROLL for (int n = 0; n < LOADS; n++) {
        const uint32_t words[4] = {loaded[n].x, loaded[n].y, loaded[n].z, loaded[n].w};
        if (channel + n * STRIDE < DIM)
          code[n * STRIDE * SLAB_TOKENS] = words[i / 2] >> 16 * (i % 2);
      }
    }
  }
}

// A head's tiles lie one after another, so there is no page to look up.
struct ContiguousTiles {
  TileAddress first;

  __device__ int page(int) const { return 0; }
  __device__ TileAddress tile(int, int position) const {
    const int64_t slab = position / SLAB_TOKENS;
    return {first.keys + slab * KeyFormat::SLAB_BYTES,
            first.values + slab * ValueFormat::SLAB_BYTES,
            first.header + slab / (PAGE_TOKENS / SLAB_TOKENS) * HEADER_BYTES};
  }
};

// Thread blocks run through the heads, then the splits, then the rows. They start with the last
// rows, which have the most keys to read.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attend_tiles(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  SHARED_BYTES(shared);
  const int heads = layer.batch * layer.heads, all_splits = step.splits + step.exact_splits;
  const int head = blockIdx.x % heads, any_split = blockIdx.x / heads % all_splits;
  const int row_tile = ceil_div(step.rows, BLOCK_ROWS) - 1 - blockIdx.x / heads / all_splits;
  const TokenSpan span = step.spans[head / layer.heads];
  const bool refused = *layer.refusals;
  const int end = span.start + span.count;
  const BlockRows rows(span.start + step.first_token, step.group, row_tile * BLOCK_ROWS, step.rows,
                       end);
  if ((rows.low > rows.high) | refused) return;

  const KeyMask mask = {layer.sinks, layer.recent, step.window, step.window_sinks,
                        any_split >= step.splits};
  // The splits divide the tiles of the whole call evenly. These rows may need only some of theirs.
  const TileRange range =
      mask.tiles(rows.low, rows.high)
          .share(mask.tiles(span.start, end - 1), mask.exact ? any_split - step.splits : any_split,
                 mask.exact ? step.exact_splits : step.splits);

  uint8_t* const stages = shared + WARPS * sizeof(QueryFragments);
  ContiguousTiles source = {
      {slab_of(layer, KEYS, head, 0), slab_of(layer, VALUES, head, 0), header_of(layer, head, 0)}};
  TilePipeline<ContiguousTiles> pipeline = {source, stages, range, end};
  if (!mask.exact) pipeline.start();

  const int64_t row = (int64_t)head * step.rows + rows.first_of_warp();
  const int64_t query = row + (mask.exact && layer.means ? (int64_t)heads * step.rows : 0);
  const int row_count = step.rows - rows.first_of_warp();
  QueryFragments& queries = ((QueryFragments*)shared)[threadIdx.x / 32];
  queries.load(step.fp16_queries + query * DIM, (const float2*)step.logit_factors + query,
               row_count, LANE);

  OnlineSoftmax softmax;
  if (mask.exact) {
    NO_UNROLL for (int index = 0; index < range.count(); index++) {
      const int key = range.at(index) * SLAB_TOKENS;
      __syncthreads();
      gather_exact(stages, layer, step, head, key, span);
      __syncthreads();
      softmax.add_tile<F16, F16, 1, false>(queries, stages, stages + F16::SLAB_BYTES, {},
                                           step.softcap, true, rows.row_mask(mask, key), LANE);
    }
  } else {
    pipeline.attend(softmax, queries, rows, mask, step.softcap);
  }
  softmax.store((float2*)step.split_stats + row * all_splits + any_split,
                step.split_outputs + (row * all_splits + any_split) * DIM, all_splits, row_count,
                LANE);
}
