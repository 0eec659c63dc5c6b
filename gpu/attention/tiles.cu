// FlashAttention's forward pass over quantised pages, with split-KV as in Flash-Decoding.
// Reference: kvcodec/attention/reference.py.
//
// A thread block takes WARPS·STRIPS·16 rows of one KV head, so with GQA a key is loaded once for
// all the query heads that share it. It takes one split of their keys: either of the quantised
// keys, or of the exact copies. Each warp runs an online softmax (softmax.cuh) over its own
// STRIPS·16 rows, and leaves a partial result for `end_step` in rows.cu to merge. Decoding is the
// case of one warp with one strip. call.h has the layouts of the inputs and outputs.
//
// Quantised keys and values arrive in tiles of TILE_KEYS, through a cp.async pipeline of STAGES
// stages. With EXPAND_IN_SHARED the warps dequantise each tile once, together; without, each warp
// dequantises it in registers. Shared memory holds the following, each aligned to 16 bytes, and
// kvcodec/attention/tiling.py computes its size:
//   QueryFragments[WARPS]
//   STAGES stages, each a tile's key pages and then its value pages
//   with EXPAND_IN_SHARED, one tile of keys and one of values as f16 pages
// A split of exact copies uses the stages' memory for one f16 page of keys and one of values.
//
// Where the splits are cut follows from the sequence's length, not from the capacity or a thread
// block's rows. What lies beyond a length may be NaN, and never reaches a result.
//
// Defines: DIM, KEY_FORMAT, VALUE_FORMAT, WARPS, STRIPS, TILE_KEYS, STAGES, EXPAND_IN_SHARED, and
// RESIDENT_BLOCKS, the number of thread blocks that must fit an SM.
#include "attention/softmax.cuh"

constexpr int THREADS = 32 * WARPS, WARP_ROWS = 16 * STRIPS, TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
constexpr int KEY_PAGE = page_bytes(KEY_FORMAT), VALUE_PAGE = page_bytes(VALUE_FORMAT);
constexpr int F16_PAGE = page_bytes(FORMAT_F16), BLOCK_ROWS = WARPS * WARP_ROWS;
constexpr int STAGE_BYTES = TILE_PAGES * (KEY_PAGE + VALUE_PAGE);

// The tiles [first, gap) and [resume, end). A gap opens between the sinks and a sliding window.
struct TileRange {
  int first, gap, resume, end;

  __device__ TileRange clamped(int low, int high) const {
    const int a = MAX(first, low), d = MAX(MIN(end, high), a), b = MIN(MAX(gap, a), d);
    return {a, b, MIN(MAX(resume, b), d), d};
  }
  __device__ int count() const { return gap - first + end - resume; }
  __device__ int at(int index) const {
    return first + index + (first + index < gap ? 0 : resume - gap);
  }
};

// The causal, sliding-window mask over one source of keys: the exact copies, or the quantised
// pages. A query reads each key from just one of them. `low` and `high` are the first and last
// position of some queries.
struct KeyMask {
  int sinks, recent, window, window_sinks;
  bool exact;

  __device__ bool sees(int position, int key) const {
    return (key <= position) & ((key > position - window) | (key < window_sinks)) &
           (exact == ((key < sinks) | (key > position - recent)));
  }
  // Returns whether all those queries see all the quantised keys in [key, end).
  __device__ bool is_unmasked(int low, int high, int key, int end) const {
    return key >= sinks && end - 1 <= low - recent && (key > high - window || end <= window_sinks);
  }
  // Returns the tiles that those queries may see. A tile of exact copies is one page.
  __device__ TileRange tiles(int low, int high) const {
    const int size = exact ? PAGE_TOKENS : TILE_KEYS, reach = exact ? recent : window;
    const int end = ceil_div(MAX(high + 1 - (exact ? 0 : recent), 0), size);
    const TileRange all = {exact ? 0 : sinks / size, ceil_div(exact ? sinks : window_sinks, size),
                           reach ? MAX(low - reach + 1, 0) / size : end, end};
    return all.clamped(0, end);
  }
};

// Starts to copy a tile's pages, from `position` on, but for those that start at `end` or later.
template <int PAGE_BYTES>
INLINE void copy_pages_async(uint8_t* stage, const uint8_t* pages, int position, int end) {
  const uint8_t* source = pages + (int64_t)(position / PAGE_TOKENS) * PAGE_BYTES + 16 * threadIdx.x;
  const int left =
      MIN(ceil_div(end - position, PAGE_TOKENS), TILE_PAGES) * PAGE_BYTES - 16 * threadIdx.x;
  UNROLL for (int at = 0; at < TILE_PAGES * PAGE_BYTES; at += 16 * THREADS) {
    if (at < left) cp_async_16(stage + 16 * threadIdx.x + at, source + at);
  }
}

// A masked key's weight is 0, but 0 times NaN is NaN: so values from token `first` on become 0.
INLINE void clear_values(uint8_t* pages, int first) {
  constexpr int PER_TOKEN = VALUE_FORMAT == FORMAT_F16 ? DIM : BLOCKS * scale_count(VALUE_FORMAT);
  for (int job = first * PER_TOKEN + threadIdx.x; job < TILE_KEYS * PER_TOKEN; job += THREADS) {
    const int token = job / PER_TOKEN % PAGE_TOKENS, which = job % PER_TOKEN;
    uint8_t* page = pages + job / PER_TOKEN / PAGE_TOKENS * VALUE_PAGE;
    if (VALUE_FORMAT == FORMAT_F16) {
      ((uint16_t*)page)[code_index(FORMAT_F16, VALUES, token, which)] = 0;
    } else {
      scales_of(page, VALUE_FORMAT, 0)[which * PAGE_TOKENS + token] = 0;
    }
  }
}

// Dequantises a tile into f16 pages in shared memory. The warps take its pages in turn.
template <int FORMAT, int KIND>
INLINE void expand_tile(uint8_t* expanded, const uint8_t* pages) {
  UNROLL for (int first = 0; first < TILE_PAGES * FRAGMENTS; first += WARPS * FRAGMENTS) {
    const int page = first / FRAGMENTS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (TILE_PAGES % WARPS && page >= TILE_PAGES) break;
    uint4 frags[FRAGMENTS];
    UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
      frags[frag] = load_fragment<FORMAT, KIND>(pages + page * page_bytes(FORMAT), frag, lane);
    }
    UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
      ((uint4*)(expanded + page * F16_PAGE))[32 * frag + lane] = frags[frag];
    }
  }
}

// Arranges the exact copies of 16 tokens as f16 pages, keys and then values. A token that has no
// copy becomes 0. A thread loads eight channels of one token at a time, which are 16 bytes.
INLINE void gather_exact(uint8_t* pages, const Layer& layer, const Step& step, int64_t head,
                         int first, TokenSpan span) {
  constexpr int STRIDE = THREADS / PAGE_TOKENS * 8, LOADS = ceil_div(DIM, STRIDE);
  const int token = threadIdx.x % PAGE_TOKENS, key = first + token;
  const int channel = threadIdx.x / PAGE_TOKENS * 8;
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
    uint16_t* page = (uint16_t*)(pages + kind * F16_PAGE);
    UNROLL for (int i = 0; i < 8; i++) {
      uint16_t* code = page + code_index(FORMAT_F16, kind, token, channel + i);
      UNROLL for (int n = 0; n < LOADS; n++) {
        const uint32_t words[4] = {loaded[n].x, loaded[n].y, loaded[n].z, loaded[n].w};
        if (channel + n * STRIDE < DIM)
          code[n * STRIDE * PAGE_TOKENS] = words[i / 2] >> 16 * (i % 2);
      }
    }
  }
}

// Thread blocks run through the heads, then the splits, then the rows. They start with the last
// rows, which have the most keys to read.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS)
    attend_tiles(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  SHARED_BYTES(shared);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int heads = layer.batch * layer.heads, all_splits = step.splits + step.exact_splits;
  const int head = blockIdx.x % heads, any_split = blockIdx.x / heads % all_splits;
  const int tile_row =
      (ceil_div(step.rows, BLOCK_ROWS) - 1 - blockIdx.x / heads / all_splits) * BLOCK_ROWS;
  const TokenSpan span = step.spans[head / layer.heads];
  const bool refused = *layer.refusals;
  const int end = span.start + span.count, first_position = span.start + step.first_token;
  const int low = first_position + tile_row / step.group;
  const int high =
      MIN(first_position + (MIN(tile_row + BLOCK_ROWS, step.rows) - 1) / step.group, end - 1);
  if ((low > high) | refused) return;

  const KeyMask mask = {layer.sinks, layer.recent, step.window, step.window_sinks,
                        any_split >= step.splits};
  // The splits divide the tiles of the whole call evenly. These rows may need only some of theirs.
  const TileRange whole = mask.tiles(span.start, end - 1);
  const int64_t split = mask.exact ? any_split - step.splits : any_split;
  const int splits = mask.exact ? step.exact_splits : step.splits;
  const TileRange range = mask.tiles(low, high).clamped(
      whole.at(whole.count() * split / splits), whole.at(whole.count() * (split + 1) / splits));

  uint8_t* const stages = shared + WARPS * sizeof(QueryFragments);
  const uint8_t *keys = page_of(layer, KEYS, head, 0), *values = page_of(layer, VALUES, head, 0);
  const auto start_stage = [&](int index) {
    if (index < range.count()) {
      uint8_t* stage = stages + index % STAGES * STAGE_BYTES;
      copy_pages_async<KEY_PAGE>(stage, keys, range.at(index) * TILE_KEYS, end);
      copy_pages_async<VALUE_PAGE>(stage + TILE_PAGES * KEY_PAGE, values,
                                   range.at(index) * TILE_KEYS, end);
    }
    cp_async_commit();  // An empty group counts too, so that every wait is for the right tile.
  };
  if (!mask.exact) NO_UNROLL for (int index = 0; index < STAGES - 1; index++) start_stage(index);

  const int first_row = tile_row + warp * WARP_ROWS;
  const int64_t row = (int64_t)head * step.rows + first_row;
  const int64_t query = row + (mask.exact && layer.means ? (int64_t)heads * step.rows : 0);
  QueryFragments& queries = ((QueryFragments*)shared)[warp];
  queries.load(step.fp16_queries + query * DIM, (const float2*)step.logit_factors + query,
               step.rows - first_row, lane);
  const auto mask_from = [&](int first_key) {
    return [&, first_key](int warp_row) {
      const int position = first_position + (first_row + warp_row) / step.group;
      return [&, first_key, position](int key) { return mask.sees(position, first_key + key); };
    };
  };

  OnlineSoftmax softmax;
  if (mask.exact) {
    NO_UNROLL for (int index = 0; index < range.count(); index++) {
      const int key = range.at(index) * PAGE_TOKENS;
      __syncthreads();
      gather_exact(stages, layer, step, head, key, span);
      __syncthreads();
      softmax.add_tile<FORMAT_F16, FORMAT_F16, 1>(queries, stages, stages + F16_PAGE, step.softcap,
                                                  true, mask_from(key), lane);
    }
  } else {
    NO_UNROLL for (int index = 0; index < range.count(); index++) {
      const int key = range.at(index) * TILE_KEYS;
      uint8_t *key_pages = stages + index % STAGES * STAGE_BYTES,
              *value_pages = key_pages + TILE_PAGES * KEY_PAGE;
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // This tile has arrived, and every warp is done with the one before.
      start_stage(index + STAGES - 1);
      if (key + TILE_KEYS > end) {
        clear_values(value_pages, end - key);
        __syncthreads();
      }
      if (EXPAND_IN_SHARED) {
        uint8_t* const expanded = stages + STAGES * STAGE_BYTES;
        expand_tile<KEY_FORMAT, KEYS>(expanded, key_pages);
        expand_tile<VALUE_FORMAT, VALUES>(expanded + TILE_PAGES * F16_PAGE, value_pages);
        key_pages = expanded, value_pages = expanded + TILE_PAGES * F16_PAGE;
        __syncthreads();
      }
      softmax.add_tile<EXPAND_IN_SHARED ? FORMAT_F16 : KEY_FORMAT,
                       EXPAND_IN_SHARED ? FORMAT_F16 : VALUE_FORMAT, TILE_PAGES>(
          queries, key_pages, value_pages, step.softcap,
          !mask.is_unmasked(low, high, key, key + TILE_KEYS), mask_from(key), lane);
    }
  }
  softmax.store((float2*)step.split_stats + row * all_splits + any_split,
                step.split_outputs + (row * all_splits + any_split) * DIM, all_splits,
                step.rows - first_row, lane);
}
