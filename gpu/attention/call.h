// The parameters of the attention kernels. This file holds declarations only, because cffi reads it
// too: cuda.py and paged_cuda.py in kvcodec/attention fill these structs by field name.
//
// A *row* is one query head of one token. With grouped-query attention (GQA), `group` query heads
// share a KV head, whose rows are ordered by token and then by query head. A *kind* is KEYS or
// VALUES. `heads` always counts KV heads. A *block* is a quantisation block, as in ggml.
#pragma once
#include "common/place.h"

enum { KEYS, VALUES };

enum {
  BLOCK_CHANNELS = 32,    // This many channels share a scale, one to each lane of a warp.
  SLAB_TOKENS = 16,       // A slab is as long as the inner axis of one MMA; see slabs.cuh.
  PAGE_TOKENS = 64,       // A page's keys share an anchor; see smoothing.cuh.
  LARGE_CHANNEL = 3,      // in geometric means; it left the least of SmolLM2's keys to quantise
  UNIT_GAIN = 128,        // A key's gain is a byte, in which this stands for the whole anchor.
  WARMUP_TOKENS = 32,     // Smoothing takes its means from these first tokens, which stay exact.
  MAX_HEAD_DIM = 256,     // A warp's 16 output rows then take 128 of each lane's 255 registers.
  MAX_QUANTISED = 65000,  // This leaves room for a scale's rounding below fp16's 65504.
  ROW_WARPS = 8,          // A thread block of rows.cuh has this many warps.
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

// QuantizedCache's kernels, rows.cu and tiles.cu, take a Layer and a Step.

typedef struct {
  int32_t length;
  int32_t ring_start;  // the first position that the ring still holds
} SequenceState;

// One layer's cache. Besides their quantised codes, the first `sinks` tokens and the latest `ring`
// tokens have exact copies in fp16. A query reads its latest `recent` tokens from that ring.
typedef struct {
  uint8_t* slabs[2];         // [kind][batch, heads, slabs, bytes]
  uint16_t* exact;           // fp16 [batch, heads, kind, sinks + ring, dim]
  float* means;              // [batch, heads, kind, dim] if there is smoothing, else null
  uint8_t* headers;          // [batch, heads, pages, bytes] if there is smoothing; see slabs.cuh
  SequenceState* sequences;  // [batch]
  uint32_t* refusals;        // While any REFUSED_ bit is set, calls change nothing and give NaN.
  int32_t batch, heads, capacity, sinks, recent, ring;
} Layer;

// The positions that a call's real tokens have in one sequence.
typedef struct {
  int32_t start, count;
} TokenSpan;

// One call. A long prompt's queries are cut into slices, and each slice has a Step of its own.
typedef struct {
  StridedTensor queries, new_kv[2];
  StridedTensor out[2];  // Attention writes the first; dequantise_rows writes one for each kind.
  StridedTensor sink_logits;  // [1, query heads, 1, 1], or with no data
  const int32_t* counts;      // [batch]: how many of the tokens are real; or null if all are
  uint32_t* error_flag;       // a word of host memory that a refusal sets; or null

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

// PagedCache's kernels, paged_rows.cu and paged_tiles.cu, take a PagePool and a RaggedStep.

// One layer's pages. Each holds one KV head's header, then its slabs of keys, then those of values.
typedef struct {
  uint8_t* data;
  int64_t page_stride, head_stride;  // in bytes
  int32_t pages, heads;
} PagePool;

// A sequence with few rows goes to the DECODE kernel, and one with many to the PREFILL kernel.
enum { DECODE, PREFILL };

// How one of those kernels was compiled and launched.
typedef struct {
  int32_t block_rows;
  int32_t busy_items;  // This many work items, for each KV head, keep the GPU busy.
} RaggedTiling;

// A sequence's share of a step. A *work item* is one thread block's rows and split of the keys.
typedef struct {
  TokenSpan span;         // Its count is 0 if there is nothing to attend for.
  int32_t first_token;    // where its tokens begin among the step's
  int32_t splits;         // -1 if the batch describes this sequence wrongly
  int32_t first_partial;  // where its [rows, splits] begin among a KV head's partial results
} SequencePlan;

// One step of a ragged batch. Its tensors are [1, heads, tokens, dim], sequence after sequence.
typedef struct {
  StridedTensor queries, new_kv[2];
  StridedTensor out[2];       // Attention writes the first; dequantise_pages one for each kind.
  StridedTensor sink_logits;  // [1, query heads, 1, 1], or with no data

  const int32_t* block_table;   // [sequences, table_width]
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* lengths;       // [sequences], with this step's tokens
  const int64_t* slots;         // [tokens] or null. A token with a negative one is not written.
  int64_t table_stride;

  // These point into the workspace. The last four are as in Step.
  SequencePlan* plans;     // [sequences]
  int32_t* first_items;    // [DECODE or PREFILL, sequences + 1]: where each one's work items begin
  uint16_t* fp16_queries;  // [heads, tokens·group, dim]
  float* logit_factors;    // [heads, tokens·group, 2]
  float* split_stats;      // [heads, partials, 2]
  float* split_outputs;    // [heads, partials, dim]

  int32_t sequences, table_width, tokens, max_query_tokens;
  int32_t group;  // query heads to a KV head, or 0 if there are no queries
  int32_t window;
  float scale, softcap;  // as in Step
  RaggedTiling tilings[2];
  int32_t max_decode_rows, max_splits, partials, merge_warps;
} RaggedStep;
