// The tables of a TKV1 batch (docs/formats/tkv1.md). Declarations only: Python takes its layouts
// from here.
#pragma once
#include "common/place.h"

enum {
  TKV1_LEVELS = 24,  // a residual is below 2^24, so it has at most this many bits
  TKV1_CONTEXT_WORDS = 49,
  TKV1_CLASS_WORDS = 147,
  TKV1_CLASSES = 48,
  TKV1_ROPE = 1,
  TKV1_DECODE_ONLY = 2
};

typedef struct {
  uint32_t offset, length, first, tokens, chan, row, row_step, scratch;
  float unit;
  uint32_t sink, sink_div, width, flags;
  float theta;
  uint32_t first_pair, hd;
} Tkv1Lane;

typedef struct {
  int32_t mu;
  uint32_t rho, cls, dense;
} Tkv1Chan;

// Side tables, for what a lane's 16 words cannot say.

typedef struct {
  uint32_t offset, row, row_step, scratch;  // the upper 32 bits of the lane's words
  uint32_t entry, head;
  uint32_t hot_words;  // its hot models, and a word for each channel
} Tkv1LaneSide;

// Where a channel's hot models are. Each of its three contexts has 2 * depth words: `zero` at 0,
// unary[i] at 2i + 1 and mant[i] at 2i, for i < depth (mant[0] is never used).
// The table has one spare record at its end.
typedef struct {
  uint16_t offset, depth;
} Tkv1Hot;

// One added stream.
typedef struct {
  int64_t start;        // the position of its token 0
  int64_t listed_rows;  // where its rows are in `rows`, as [head][t1 - t0]; -1 if evenly spaced
  uint32_t t0, t1;      // only these tokens are stored
  uint32_t pairs;       // where its pairs are in `pairs`
  uint32_t place;       // which destination it has
  uint32_t runs;  // each lane's pairs come in eights, adjacent and starting on a multiple of 8
  uint32_t unused;
} Tkv1Entry;

typedef struct {
  const uint32_t* stream;
  const Tkv1Lane* lanes;
  const Tkv1Chan* chans;
  const uint32_t* prior;
  const Tkv1LaneSide* sides;
  const Tkv1Hot* hot;
  const Tkv1Entry* entries;
  const Pair* pairs;
  const int64_t* rows;
  SmallRows small;
} Tkv1Tables;

// One warp's work: `count` lanes from `order[first]` on, with shared memory from word `shared` on.
typedef struct {
  uint32_t first, count, shared;
} Tkv1Warp;

typedef struct {
  Tkv1Tables tables;
  const Tkv1Warp* warps;
  const uint32_t* order;
  uint32_t* scratch;
  uint32_t* status;  // faults, then the digest
  SlotMap slots;
  uint32_t first_place, decode_only;
} Tkv1Launch;
