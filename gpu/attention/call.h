// What the attention kernels are told. Declarations only: Python takes its layouts from here.
#pragma once
#include "common/place.h"

enum { FORMAT_F16, FORMAT_Q8, FORMAT_Q4, FORMAT_Q4_0 };
enum { KEYS, VALUES };

enum {
  BLOCK_CHANNELS = 32,  // share a scale
  PAGE_TOKENS = 16,     // are stored together; see attention_pages.cuh
  WARM_UP = 32,         // tokens that smoothing takes its means from, and so keeps exact
  WIDEST_HEAD = 256,
  LARGEST_CODED = 65000,  // leaves room for a scale's rounding below fp16's 65504
  ROW_WARPS = 8,          // in a block of attention_rows.cu
};

// Why a call changed nothing. Several can be set at once.
enum {
  REFUSED_COUNT = 1,
  REFUSED_FULL = 2,
  REFUSED_VALUE = 4,
  REFUSED_SHORT = 8,
  REFUSED_RING = 16
};

// A tensor [batch, heads, tokens, dim]. Strides are in elements.
typedef struct {
  void* data;
  int64_t strides[4];
  int32_t dtype;
} Strided;

typedef struct {
  int32_t length;
  int32_t oldest;  // the first position that the ring still holds
} Position;

// One layer's cache.
typedef struct {
  uint8_t* pages[2];    // keys and values: [batch, heads, pages, bytes]
  uint16_t* exact;      // fp16 [batch, heads, kind, sinks + ring, dim]
  float* means;         // [batch, heads, kind, dim] if there is smoothing, else null
  Position* positions;  // [batch]
  uint32_t* refusals;   // while any is set, calls change nothing and give NaN
  int32_t formats[2];
  int32_t batch, heads, capacity, sinks, recent, ring;
} Layer;

// The positions of a call's tokens in one sequence.
typedef struct {
  int32_t start, count;
} Stretch;

// One call. A *row* is one query head of one token; a KV head's rows are ordered by token.
// attention/cuda.py packs the addresses by position.
typedef struct {
  Strided queries, fresh[2], out[2];
  const int32_t* counts;  // [batch] how many of the tokens are real, or null for all
  uint32_t* alarm;        // in host memory, set with a refusal; or null

  // Scratch. Queries come in two forms if there is smoothing: for coded keys, and for exact ones.
  Stretch* stretches;  // [batch]
  uint16_t* copies;    // fp16 [batch, heads, kind, tokens, dim] of the new tokens, for the ring
  uint16_t* halves;    // fp16 [form, batch, heads, rows, dim] of the queries
  float* factors;      // [form, batch, heads, rows, 2]: a logit is q·k times one, plus the other
  float* weights;      // [batch, heads, rows, parts, 2]: the top logit; the sum of 2^(logit - top)
  float* partials;     // [batch, heads, rows, parts, dim]: the values, weighted likewise

  int32_t tokens;
  int32_t group;              // query heads to a KV head
  int32_t first_token, rows;  // the slice of queries at hand; no rows if there are no queries
  int32_t writes, commits;    // whether this slice is the one that stores the new tokens
  int32_t window, window_sinks;
  float scale, softcap;
  int32_t splits, exact_splits;  // parts that a row's keys are cut into: coded, then exact ones
  int32_t team;                  // warps that merge a row's parts
} Step;
