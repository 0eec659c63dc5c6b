// Attention over pages, on tensor cores. Reference: attention/reference.py.
//
// A block takes a tile of one KV head's rows, so a key is expanded once for all the query heads
// that share it, and one part of their keys: a split of the coded keys, or of the exact copies. It
// leaves a partial softmax for `end_step` to merge. Decoding is the case of one warp with one strip
// of rows. Splits follow from the sequence's length alone, not from the capacity or the row tile.
//
// Defines: DIM, KEY_FORMAT, VALUE_FORMAT, and the fields of `Tiling` in attention/tiling.py, which
// also mirrors the use of shared memory.
#include "attention/softmax.cuh"

constexpr int THREADS = 32 * WARPS, WARP_ROWS = 16 * STRIPS, TILE_PAGES = TILE_KEYS / PAGE_TOKENS;
constexpr int KEY_PAGE = page_bytes(KEY_FORMAT), VALUE_PAGE = page_bytes(VALUE_FORMAT);
constexpr int HALF_PAGE = page_bytes(FORMAT_F16);
constexpr int STAGE_BYTES = TILE_PAGES * (KEY_PAGE + VALUE_PAGE);

// The tiles from `first` to `end`, less those from `gap` to `resume`.
struct Walk {
  int first, gap, resume, end;

  __device__ Walk within(int low, int high) const {
    const int a = MAX(first, low), d = MAX(MIN(end, high), a), b = MIN(MAX(gap, a), d);
    return {a, b, MIN(MAX(resume, b), d), d};
  }
  __device__ int count() const { return gap - first + end - resume; }
  __device__ int at(int index) const {
    return first + index + (first + index < gap ? 0 : resume - gap);
  }
};

// Which keys the queries at positions `low` to `high` read from one source.
struct Sight {
  int sinks, recent, window, window_sinks;
  bool exact;

  __device__ bool sees(int position, int key) const {
    return (key <= position) & ((key > position - window) | (key < window_sinks)) &
           (exact == ((key < sinks) | (key > position - recent)));
  }
  __device__ bool all_see_coded(int low, int high, int key, int end) const {
    return key >= sinks && end - 1 <= low - recent && (key > high - window || end <= window_sinks);
  }
  __device__ Walk walk(int low, int high) const {
    const int size = exact ? PAGE_TOKENS : TILE_KEYS, reach = exact ? recent : window;
    const int end = divide_up(MAX(high + 1 - (exact ? 0 : recent), 0), size);
    const Walk all = {exact ? 0 : sinks / size, divide_up(exact ? sinks : window_sinks, size),
                      reach ? MAX(low - reach + 1, 0) / size : end, end};
    return all.within(0, end);
  }
};

// Whole pages, from `position` on, that start before `end`.
template <int PAGE_BYTES>
INLINE void fetch_pages(uint8_t* stage, const uint8_t* pages, int position, int end) {
  const uint8_t* source = pages + (int64_t)(position / PAGE_TOKENS) * PAGE_BYTES + 16 * threadIdx.x;
  const int left =
      MIN(divide_up(end - position, PAGE_TOKENS), TILE_PAGES) * PAGE_BYTES - 16 * threadIdx.x;
  UNROLL for (int at = 0; at < TILE_PAGES * PAGE_BYTES; at += 16 * THREADS) {
    if (at < left) fetch(stage + 16 * threadIdx.x + at, source + at);
  }
}

// A masked key's weight is 0, but 0 times NaN is NaN: so values from token `first` on become 0.
INLINE void clear_values(uint8_t* pages, int first) {
  constexpr int EACH = VALUE_FORMAT == FORMAT_F16 ? DIM : BLOCKS * scale_count(VALUE_FORMAT);
  for (int job = first * EACH + threadIdx.x; job < TILE_KEYS * EACH; job += THREADS) {
    const int token = job / EACH % PAGE_TOKENS, which = job % EACH;
    uint8_t* page = pages + job / EACH / PAGE_TOKENS * VALUE_PAGE;
    if (VALUE_FORMAT == FORMAT_F16) {
      ((uint16_t*)page)[code_index(FORMAT_F16, VALUES, token, which)] = 0;
    } else {
      scales_of(page, VALUE_FORMAT, 0)[which * PAGE_TOKENS + token] = 0;
    }
  }
}

// The warps share out a tile's cells, and leave them as f16 pages.
template <int FORMAT, int KIND>
INLINE void expand_tile(uint8_t* halves, const uint8_t* pages) {
  UNROLL for (int first = 0; first < TILE_PAGES * CELLS; first += WARPS * CELLS) {
    const int page = first / CELLS + threadIdx.x / 32, lane = threadIdx.x % 32;
    if (TILE_PAGES % WARPS && page >= TILE_PAGES) break;
    uint4 cells[CELLS];
    UNROLL for (int cell = 0; cell < CELLS; cell++) {
      cells[cell] = expand<FORMAT, KIND>(pages + page * page_bytes(FORMAT), cell, lane);
    }
    UNROLL for (int cell = 0; cell < CELLS; cell++) {
      ((uint4*)(halves + page * HALF_PAGE))[32 * cell + lane] = cells[cell];
    }
  }
}

// Arranges the copies of 16 tokens as f16 pages, keys and then values. A token with none becomes 0.
INLINE void gather_exact(uint8_t* pages, const Layer& layer, const Step& step, int64_t head,
                         int first, TokenSpan span) {
  constexpr int STRIDE = THREADS / PAGE_TOKENS * 8, LOADS = divide_up(DIM, STRIDE);
  const int token = threadIdx.x % PAGE_TOKENS, key = first + token;
  const int channel = threadIdx.x / PAGE_TOKENS * 8;
  const bool sink = key < layer.sinks, recent = layer.recent && key > span.start - layer.recent;
  const bool held = key < span.start + span.count && (sink || recent);
  const bool fresh = !sink && step.new_kv[KEYS].data && key >= span.start;
  UNROLL for (int kind = KEYS; kind <= VALUES; kind++) {
    uint4 loaded[LOADS] = {};
    if (held) {
      const uint16_t* row = fresh ? copy_row(layer, step, kind, head, key - span.start)
                                  : exact_row(layer, kind, head, key);
      UNROLL for (int n = 0; n < LOADS; n++) {
        if (channel + n * STRIDE < DIM) loaded[n] = *(const uint4*)(row + channel + n * STRIDE);
      }
    }
    // A stride is whole cells, so it moves every code by the same amount.
    uint16_t* page = (uint16_t*)(pages + kind * HALF_PAGE);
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

// Blocks run through the heads, then the parts, then the row tiles from the last, which has most
// keys to read.
extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    attend_tiles(const __grid_constant__ Layer layer, const __grid_constant__ Step step) {
  SHARED_BYTES(shared);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int heads = layer.batch * layer.heads, parts = step.splits + step.exact_splits;
  const int head = blockIdx.x % heads, part = blockIdx.x / heads % parts;
  const int tile_row = (divide_up(step.rows, WARPS * WARP_ROWS) - 1 - blockIdx.x / heads / parts) *
                       WARPS * WARP_ROWS;
  const TokenSpan span = step.spans[head / layer.heads];
  const bool refused = *layer.refusals;
  const int end = span.start + span.count, origin = span.start + step.first_token;
  const int low = origin + tile_row / step.group;
  const int high =
      MIN(origin + (MIN(tile_row + WARPS * WARP_ROWS, step.rows) - 1) / step.group, end - 1);
  if ((low > high) | refused) return;

  const Sight sight = {layer.sinks, layer.recent, step.window, step.window_sinks,
                       part >= step.splits};
  const Walk whole = sight.walk(span.start, end - 1);
  const int64_t split = sight.exact ? part - step.splits : part;
  const int splits = sight.exact ? step.exact_splits : step.splits;
  const Walk walk = sight.walk(low, high).within(whole.at(whole.count() * split / splits),
                                                 whole.at(whole.count() * (split + 1) / splits));

  uint8_t* const stages = shared + WARPS * sizeof(Queries);
  const uint8_t *keys = page_of(layer, KEYS, head, 0), *values = page_of(layer, VALUES, head, 0);
  const auto fetch_tile = [&](int index) {
    if (index < walk.count()) {
      uint8_t* stage = stages + index % STAGES * STAGE_BYTES;
      fetch_pages<KEY_PAGE>(stage, keys, walk.at(index) * TILE_KEYS, end);
      fetch_pages<VALUE_PAGE>(stage + TILE_PAGES * KEY_PAGE, values, walk.at(index) * TILE_KEYS,
                              end);
    }
    close_fetches();
  };
  if (!sight.exact) NO_UNROLL for (int index = 0; index < STAGES - 1; index++) fetch_tile(index);

  const int first_row = tile_row + warp * WARP_ROWS;
  const int64_t row = (int64_t)head * step.rows + first_row;
  const int64_t query = row + (sight.exact && layer.means ? (int64_t)heads * step.rows : 0);
  Queries& queries = ((Queries*)shared)[warp];
  queries.load(step.fp16_queries + query * DIM, (const float2*)step.logit_factors + query,
               step.rows - first_row, lane);
  const auto sight_from = [&](int first_key) {
    return [&, first_key](int warp_row) {
      const int position = origin + (first_row + warp_row) / step.group;
      return [&, first_key, position](int key) { return sight.sees(position, first_key + key); };
    };
  };

  Softmax softmax;
  if (sight.exact) {
    NO_UNROLL for (int index = 0; index < walk.count(); index++) {
      const int key = walk.at(index) * PAGE_TOKENS;
      __syncthreads();
      gather_exact(stages, layer, step, head, key, span);
      __syncthreads();
      softmax.advance<FORMAT_F16, FORMAT_F16, 1>(queries, stages, stages + HALF_PAGE, step.softcap,
                                                 true, sight_from(key), lane);
    }
  } else {
    NO_UNROLL for (int index = 0; index < walk.count(); index++) {
      const int key = walk.at(index) * TILE_KEYS;
      uint8_t *key_pages = stages + index % STAGES * STAGE_BYTES,
              *value_pages = key_pages + TILE_PAGES * KEY_PAGE;
      await_fetches<STAGES - 2>();
      __syncthreads();  // this tile has arrived, and every warp is done with the one before
      fetch_tile(index + STAGES - 1);
      if (key + TILE_KEYS > end) {
        clear_values(value_pages, end - key);
        __syncthreads();
      }
      if (SHARE_KEYS) {
        uint8_t* const halves = stages + STAGES * STAGE_BYTES;
        expand_tile<KEY_FORMAT, KEYS>(halves, key_pages);
        expand_tile<VALUE_FORMAT, VALUES>(halves + TILE_PAGES * HALF_PAGE, value_pages);
        key_pages = halves, value_pages = halves + TILE_PAGES * HALF_PAGE;
        __syncthreads();
      }
      softmax.advance<SHARE_KEYS ? FORMAT_F16 : KEY_FORMAT, SHARE_KEYS ? FORMAT_F16 : VALUE_FORMAT,
                      TILE_PAGES>(queries, key_pages, value_pages, step.softcap,
                                  !sight.all_see_coded(low, high, key, key + TILE_KEYS),
                                  sight_from(key), lane);
    }
  }
  softmax.store((float2*)step.split_stats + row * parts + part,
                step.split_outputs + (row * parts + part) * DIM, parts, step.rows - first_row,
                lane);
}
