// The parameters of the attention kernels. This file holds declarations only, because cffi reads it
// too: kvcodec/attention/cuda.py fills these structs by field name.
//
// A *row* is one query head of one token. With grouped-query attention (GQA), `group` query heads
// share a KV head, whose rows are ordered by token and then by query head. A *kind* is KEYS or
// VALUES. `heads` always counts KV heads. A *block* is a quantisation block, as in ggml.
#pragma once
#include "common/place.h"

enum { FORMAT_F16, FORMAT_Q8, FORMAT_Q4, FORMAT_Q4_0 };  // see docs/formats/attention.md
enum { KEYS, VALUES };

enum {
  BLOCK_CHANNELS = 32,    // This many channels share a scale, one to each lane of a warp.
  PAGE_TOKENS = 16,       // A page is as long as the inner axis of one MMA; see pages.cuh.
  WARMUP_TOKENS = 32,     // Smoothing takes its means from these first tokens, which stay exact.
  MAX_HEAD_DIM = 256,     // A warp's 16 output rows then take 128 of each lane's 255 registers.
  MAX_QUANTISED = 65000,  // This leaves room for a scale's rounding below fp16's 65504.
  ROW_WARPS = 8,          // A thread block of rows.cu has this many warps.
};

// The reasons for which a call is refused, and so changes nothing. Several can be set at once.
enum {
  REFUSED_BAD_COUNT = 1,     // One of `Step.counts` is negative or above `Step.tokens`.
  REFUSED_FULL = 2,          // The new tokens exceed the capacity.
  REFUSED_BAD_VALUE = 4,     // A key or value is NaN, or too large for its format.
  REFUSED_TOO_FEW_KEYS = 8,  // There are more queries than cached tokens.
  REFUSED_LEFT_RING = 16     // A query needs a recent token that the ring no longer holds.
};

// A tensor [batch, heads, tokens, dim]. Strides are in elements.
typedef struct {
  void* data;
  int64_t strides[4];
  int32_t dtype;
} StridedTensor;

typedef struct {
  int32_t length;
  int32_t ring_start;  // the first position that the ring still holds
} SequenceState;

// One layer's cache. Besides their quantised codes, the first `sinks` tokens and the latest `ring`
// tokens have exact copies in fp16. A query reads its latest `recent` tokens from that ring.
typedef struct {
  uint8_t* pages[2];         // [kind][batch, heads, pages, bytes]
  uint16_t* exact;           // fp16 [batch, heads, kind, sinks + ring, dim]
  float* means;              // [batch, heads, kind, dim] if there is smoothing, else null
  SequenceState* sequences;  // [batch]
  uint32_t* refusals;        // While any REFUSED_ bit is set, calls change nothing and give NaN.
  int32_t formats[2];
  int32_t batch, heads, capacity, sinks, recent, ring;
} Layer;

// The positions that a call's real tokens have in one sequence.
typedef struct {
  int32_t start, count;
} TokenSpan;

// One call. A long prompt's queries are cut into slices, and each slice has a Step of its own.
typedef struct {
  StridedTensor queries, new_kv[2];
  StridedTensor out[2];   // Attention writes the first; dequantise_rows writes one for each kind.
  const int32_t* counts;  // [batch]: how many of the tokens are real; or null if all are
  uint32_t* error_flag;   // a word of host memory that a refusal sets; or null

  // These point into the workspace. With smoothing, a query has two forms: a rotated one for the
  // quantised keys, and then a plain one for the exact copies.
  TokenSpan* spans;        // [batch]
  uint16_t* staged_kv;     // fp16 [batch, heads, kind, tokens, dim]: new tokens bound for the ring
  uint16_t* fp16_queries;  // [form, batch, heads, rows, dim]
  float* logit_factors;    // [form, batch, heads, rows, 2]: a and b, where the logit is a·qk + b
  float* split_stats;      // [batch, heads, rows, all splits, 2]: max m, and sum of 2^(logit - m)
  float* split_outputs;    // [batch, heads, rows, all splits, dim]: sum of 2^(logit - m)·value

  int32_t tokens;
  int32_t group;              // query heads to a KV head, or 0 if there are no queries
  int32_t first_token, rows;  // where this slice of the queries starts, and its rows to a KV head
  int32_t writes, commits;    // The first slice writes the new tokens, and the last commits them.
  int32_t window, window_sinks;
  float scale, softcap;          // Both are multiplied by log2(e), since the softmax is in base 2.
  int32_t splits, exact_splits;  // split-KV: of the quantised keys, and then of the exact copies
  int32_t merge_warps;           // how many warps merge one row's splits
} Step;
