// FlashAttention's loop over tiles of quantised keys, which tiles.cu and paged_tiles.cu share.
// Reference: kvcodec/attention/reference.py.
//
// A thread block takes WARPS·STRIPS·16 rows of one KV head, so with GQA a key is loaded once for
// all the query heads that share it. It takes one split of their keys, as in Flash-Decoding. Each
// warp runs an online softmax (softmax.cuh) over its own STRIPS·16 rows, and leaves a partial
// result for rows.cuh to merge. Decoding is the case of one warp with one strip.
//
// Keys and values arrive in tiles of TILE_KEYS, which divides a page, through a cp.async pipeline
// of STAGES stages. With EXPAND_IN_SHARED the warps dequantise each tile once, together; without,
// each warp dequantises it in registers. Shared memory holds the following, each aligned to 16
// bytes, and kvcodec/attention/tiling.py computes its size:
//   QueryFragments[WARPS]
//   STAGES stages, each a tile's key slabs, its value slabs, and its page's header if ANCHORED
//   with EXPAND_IN_SHARED, one tile of keys and one of values as f16 slabs
//
// What lies beyond a sequence's length may be NaN, and never reaches a result.
//
// Defines: DIM, KEY_FORMAT, VALUE_FORMAT, ANCHORED, WARPS, STRIPS, TILE_KEYS, STAGES,
// EXPAND_IN_SHARED, and RESIDENT_BLOCKS, the number of thread blocks that must fit an SM.
#pragma once
#include "attention/softmax.cuh"

constexpr int THREADS = 32 * WARPS, WARP_ROWS = 16 * STRIPS, BLOCK_ROWS = WARPS * WARP_ROWS;
constexpr int TILE_SLABS = TILE_KEYS / SLAB_TOKENS;
constexpr int STAGE_VALUES = TILE_SLABS * KeyFormat::SLAB_BYTES;
constexpr int STAGE_HEADER = STAGE_VALUES + TILE_SLABS * ValueFormat::SLAB_BYTES;
constexpr int STAGE_BYTES = STAGE_HEADER + (ANCHORED ? HEADER_BYTES : 0);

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
  // Returns the tiles of this range that fall to one of `splits` even shares of `whole`.
  __device__ TileRange share(const TileRange& whole, int64_t split, int splits) const {
    const int tiles = whole.count();
    return clamped(whole.at(tiles * split / splits), whole.at(tiles * (split + 1) / splits));
  }
};

// The causal, sliding-window mask over one source of keys: the exact copies, or the quantised
// slabs. A query reads each key from just one of them. `low` and `high` are the first and last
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
  // Returns the tiles that those queries may see. A tile of exact copies is one slab.
  __device__ TileRange tiles(int low, int high) const {
    const int size = exact ? SLAB_TOKENS : TILE_KEYS, reach = exact ? recent : window;
    const int end = ceil_div(MAX(high + 1 - (exact ? 0 : recent), 0), size);
    const TileRange all = {exact ? 0 : sinks / size, ceil_div(exact ? sinks : window_sinks, size),
                           reach ? MAX(low - reach + 1, 0) / size : end, end};
    return all.clamped(0, end);
  }
};

// A thread block's rows. Row 0 of the sequence's queries belongs to the token at `first_position`.
struct BlockRows {
  int first_position, group;
  int first_row;  // of this thread block
  int low, high;  // the positions of its first and last real row

  // The sequence has `rows` rows in this launch. Those from position `end` on are padding.
  __device__ BlockRows(int first_position, int group, int first_row, int rows, int end)
      : first_position(first_position),
        group(group),
        first_row(first_row),
        low(first_position + first_row / group),
        high(MIN(first_position + (MIN(first_row + BLOCK_ROWS, rows) - 1) / group, end - 1)) {}

  __device__ int first_of_warp() const { return first_row + threadIdx.x / 32 * WARP_ROWS; }

  // Returns the `row_mask` of OnlineSoftmax::add_tile, for a tile that begins at `first_key`.
  __device__ auto row_mask(const KeyMask& mask, int first_key) const {
    return [this, &mask, first_key](int warp_row) {
      const int position = first_position + (first_of_warp() + warp_row) / group;
      return [&mask, first_key, position](int key) { return mask.sees(position, first_key + key); };
    };
  }
};

// Starts to copy the first `bytes` of at most MAX_BYTES.
template <int MAX_BYTES>
INLINE void copy_async(uint8_t* stage, const uint8_t* source, int bytes) {
  const int own = 16 * threadIdx.x;
  UNROLL for (int at = 0; at < MAX_BYTES; at += 16 * THREADS) {
    if (at < bytes - own) cp_async_16(stage + own + at, source + own + at);
  }
}

// A masked key's weight is 0, but 0 times NaN is NaN: so values from token `first` on become 0.
INLINE void clear_values(uint8_t* slabs, int first) {
  constexpr int FACTORS = ValueFormat::FACTORS;
  for (int job = first * FACTORS + threadIdx.x; job < TILE_KEYS * FACTORS; job += THREADS) {
    uint8_t* slab = slabs + job / FACTORS / SLAB_TOKENS * ValueFormat::SLAB_BYTES;
    ValueFormat::factor(slab, VALUES, job / FACTORS % SLAB_TOKENS, job % FACTORS) = 0;
  }
}

// Dequantises a tile into f16 slabs in shared memory. The warps take its slabs in turn.
template <class Format, int KIND>
INLINE void expand_tile(uint8_t* expanded, const uint8_t* slabs) {
  UNROLL for (int first = 0; first < TILE_SLABS; first += WARPS) {
    const int slab = first + threadIdx.x / 32;
    if (TILE_SLABS % WARPS && slab >= TILE_SLABS) break;
    uint4 frags[FRAGMENTS];
    UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
      frags[frag] = Format::template fragment<KIND>(slabs + slab * Format::SLAB_BYTES, frag, LANE);
    }
    UNROLL for (int frag = 0; frag < FRAGMENTS; frag++) {
      ((uint4*)(expanded + slab * F16::SLAB_BYTES))[32 * frag + LANE] = frags[frag];
    }
  }
}

// Where a tile lies in global memory.
struct TileAddress {
  const uint8_t *keys, *values, *header;
};

// Brings a range of tiles through the stages. `source.page(position)` finds the number of a page,
// and `source.tile(page, position)` a tile in it. The former runs one tile ahead, so that no copy
// waits for a block table.
template <class Source>
struct TilePipeline {
  Source& source;
  uint8_t* stages;
  TileRange range;
  int end;  // the sequence's length
  int next_page;

  __device__ __forceinline__ void look_ahead(int index) {
    if (index < range.count()) next_page = source.page(range.at(index) * TILE_KEYS);
  }

  __device__ __forceinline__ void start_stage(int index) {
    if (index < range.count()) {
      const int key = range.at(index) * TILE_KEYS;
      const int slabs = MIN(ceil_div(end - key, SLAB_TOKENS), TILE_SLABS);
      const TileAddress tile = source.tile(next_page, key);
      uint8_t* stage = stages + index % STAGES * STAGE_BYTES;
      copy_async<STAGE_VALUES>(stage, tile.keys, slabs * KeyFormat::SLAB_BYTES);
      copy_async<STAGE_HEADER - STAGE_VALUES>(stage + STAGE_VALUES, tile.values,
                                              slabs * ValueFormat::SLAB_BYTES);
      if (ANCHORED) copy_async<HEADER_BYTES>(stage + STAGE_HEADER, tile.header, HEADER_BYTES);
      look_ahead(index + 1);
    }
    cp_async_commit();  // An empty group counts too, so that every wait is for the right tile.
  }

  // Starts the first copies, which then run while the caller loads its queries.
  __device__ __forceinline__ void start() {
    look_ahead(0);
    NO_UNROLL for (int index = 0; index < STAGES - 1; index++) start_stage(index);
  }

  __device__ __forceinline__ void attend(OnlineSoftmax& softmax, const QueryFragments& queries,
                                         const BlockRows& rows, const KeyMask& mask,
                                         float softcap) {
    NO_UNROLL for (int index = 0; index < range.count(); index++) {
      const int key = range.at(index) * TILE_KEYS;
      uint8_t* const stage = stages + index % STAGES * STAGE_BYTES;
      cp_async_wait<STAGES - 2>();
      __syncthreads();  // This tile has arrived, and every warp is done with the one before.
      start_stage(index + STAGES - 1);
      if (key + TILE_KEYS > end) {
        clear_values(stage + STAGE_VALUES, end - key);
        __syncthreads();
      }
      const bool masked = !mask.is_unmasked(rows.low, rows.high, key, key + TILE_KEYS);
      const uint8_t* const header = stage + STAGE_HEADER;
      const TileAnchor anchor = {header, header + GAINS_AT + key % PAGE_TOKENS};
      if constexpr (EXPAND_IN_SHARED) {
        uint8_t *keys = stages + STAGES * STAGE_BYTES,
                *values = keys + TILE_SLABS * F16::SLAB_BYTES;
        expand_tile<KeyFormat, KEYS>(keys, stage);
        expand_tile<ValueFormat, VALUES>(values, stage + STAGE_VALUES);
        __syncthreads();
        softmax.add_tile<F16, F16, TILE_SLABS, ANCHORED>(queries, keys, values, anchor, softcap,
                                                         masked, rows.row_mask(mask, key), LANE);
      } else {
        softmax.add_tile<KeyFormat, ValueFormat, TILE_SLABS, ANCHORED>(
            queries, stage, stage + STAGE_VALUES, anchor, softcap, masked, rows.row_mask(mask, key),
            LANE);
      }
    }
  }
};
