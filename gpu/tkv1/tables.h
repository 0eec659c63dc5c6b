// The tables of a TKV1 batch (docs/formats/tkv1.md), which kvcodec/tkv1/tables.py fills in.
//
// A lane is one substream: `width` channels of one head, over one block of tokens. Tkv1Lane and
// Tkv1Chan are laid out as in the crate. This file holds declarations only, because cffi reads it
// to give Python the same layouts.
#pragma once
#include "common/place.h"

// A residual q is coded in binary decisions, much like Exp-Golomb in CABAC. With its "level"
// k = floor(log2 |q|), they are: whether q is 0 (model `zero`), its sign (bypass), k in unary
// (models unary[0..k]), the bit under its leading one (model mant[k]), and the rest (bypass).
enum {
  TKV1_LEVELS = 24,
  TKV1_LIMIT = 16777216,    // 2^24; residuals and the GPU layout's integers have smaller magnitudes
  TKV1_CONTEXT_WORDS = 49,  // a context's models are `zero`, 24 of unary and 24 of mant
  // A class has three contexts. A channel's "activity", min(|its last residual|, 2), picks one.
  TKV1_CLASS_WORDS = 147,
  TKV1_CLASSES = 48,     // a class is how wide a channel's residuals are, in quarters of an octave
  TKV1_MAX_WIDTH = 128,  // the channels in a lane of a batch
  // A lane's coders take residuals of these first levels without a branch (tkv1/lane.h). Their
  // bursts are laid out for this number.
  TKV1_EAGER_LEVELS = 4,
  // Beside its hot models, a lane keeps so many words for each channel.
  TKV1_DECODER_STATE_WORDS = 1,
  TKV1_ENCODER_STATE_WORDS = 2,
  // It has at most this many hot words in all, so that a warp's fit the 99 KB that the smallest
  // supported GPUs give a thread block.
  TKV1_MAX_HOT_WORDS = 768,
  TKV1_SPARE_HOT = 2,   // see Tkv1Hot
  TKV1_ROPE = 1,        // in a lane's flags: apply RoPE
  TKV1_DECODE_ONLY = 2  // in a lane's flags: add the values to the digest instead of storing them
};

typedef struct {
  // The lane has `length` bytes at `offset` in the stream, `tokens` tokens from `first` on, and its
  // channels from `chan` on. Token first + t goes to row + t * row_step. Its cold models start at
  // word `scratch`.
  uint32_t offset, length, first, tokens, chan, row, row_step, scratch;
  float unit;  // a value is its integer times this
  uint32_t sink, sink_div, width, flags;
  float theta;              // only for the crate's layout; the decoder uses each Pair's frequency
  uint32_t first_pair, hd;  // its first RoPE pair within the head, and the head's channels
} Tkv1Lane;

typedef struct {
  int32_t mu;  // the mean, in units
  // These are the AR(1) coefficient in sixteenths, the class, and the class's number in order of
  // appearance within the lane.
  uint32_t rho, cls, dense;
} Tkv1Chan;

// The side tables that follow hold what a lane's 16 words cannot say.

typedef struct {
  uint32_t offset, row, row_step, scratch;  // the upper 32 bits of the lane's words
  uint32_t entry, head;                     // its Tkv1Entry, and its head there
  uint32_t hot_words;  // the size of its hot models, plus a word for each channel
} Tkv1LaneSide;

// What coding a channel's value needs: its Tkv1Chan's `mu` and `rho`, and where its hot models
// (tkv1/contexts.h) are. Each of its three contexts has 2 * depth words: `zero` at 0, unary[i] at
// 2i + 1 and mant[i] at 2i, for i < depth (mant[0] is never used). In a lane, either every depth is
// at least TKV1_EAGER_LEVELS, or none is. The table has TKV1_SPARE_HOT records more at its end,
// because the coders load so many channels ahead.
typedef struct {
  int32_t mu;
  uint32_t rho, offset, depth;
} Tkv1Hot;

// One added stream.
typedef struct {
  int64_t start;        // the position of its token 0
  int64_t listed_rows;  // where its rows are in `rows`, as [head][t1 - t0]; -1 if evenly spaced
  uint32_t t0, t1;      // only these tokens are stored
  uint32_t pairs;       // where its pairs are in `pairs`
  uint32_t place;       // which destination it has
  uint32_t runs;        // whether pairs come in aligned runs of 8 channels, for 16-byte stores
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
  SmallRows small;  // a decode-only run leaves these out of its digest
} Tkv1Tables;

// One warp's work: `count` lanes from `order[first]` on, with shared memory from word `shared` on.
typedef struct {
  uint32_t first, count, shared;
} Tkv1Warp;

typedef struct {
  Tkv1Tables tables;
  const Tkv1Warp* warps;
  const uint32_t* order;  // the lanes' numbers, 32 to a warp
  uint32_t* scratch;      // holds the cold models
  uint32_t* status;       // the faults, then the digest
  SlotMap slots;
  uint32_t first_place, decode_only;  // as in SmallRowsLaunch
} Tkv1Launch;
