// The tables of TKV1's encoder on a GPU, which kvcodec/tkv1/cuda_encoding.py fills in.
//
// This file holds declarations only, because cffi reads it to give Python the same layouts.
#pragma once
#include "tkv1/tables.h"

// An array to be coded. The array's number is also that of its Place.
typedef struct {
  int64_t start;           // the position of its token 0
  uint64_t first_channel;  // where its heads * 2 * pair_count channels are in the moments
  uint32_t pairs;          // where its pairs are in `pairs`
  uint32_t pair_count;     // in a head
  uint32_t heads, tokens;
  uint32_t rope;  // whether any pair turns
  uint32_t unused;
} Tkv1Array;

// What the channel statistics are made from (docs/formats/tkv1.md), after RoPE is undone. Each
// array has an entry for each channel.
typedef struct {
  double *mean, *c0, *c1;
  double* peak;  // the largest magnitude
} Tkv1Moments;

// What both measuring and coding read.
typedef struct {
  const Tkv1Array* arrays;
  const Pair* pairs;
  SlotMap slots;
} Tkv1Sources;

// A thread measures one pair of one head. Each array gets `blocks_per_array` thread blocks.
typedef struct {
  Tkv1Sources sources;
  Tkv1Moments moments;
  uint32_t first_place, blocks_per_array;
} Tkv1MeasureLaunch;

// Some blocks of one array, and how to code them. A group is `width` channels of one head. Lane n
// of a job has group n / blocks and block n % blocks, so that a warp's lanes have the same channels
// where possible.
typedef struct {
  uint64_t first_result;  // its results are in the stream's order: [blocks][groups]
  uint64_t coded;         // the first word of its substreams, `room` apart, in the same order
  uint64_t scratch;       // the first word of its lanes' cold models, `scratch_words` apart
  uint32_t room, scratch_words;
  uint32_t array, chan;  // its Tkv1Array, and where its channels are in `chans` and `hot`
  uint32_t first_block, blocks, block_tokens;
  uint32_t width, sink, sink_div;
  float unit;
  uint32_t runs;  // as in a Tkv1Entry
} Tkv1Job;

typedef struct {
  int64_t squared_error;  // as in a Tkv1Tally
  // The substream is whole only if these bytes and one more word fit its room. 0 means that an
  // integer reached 2^24.
  uint32_t length;
  uint32_t job;
} Tkv1LaneResult;

// One warp's work: `count` lanes of a job from `first` on, with shared memory from word `shared` on.
typedef struct {
  uint32_t job, first, count, shared;
} Tkv1EncodingWarp;

typedef struct {
  Tkv1Sources sources;
  const Tkv1Job* jobs;
  const Tkv1EncodingWarp* warps;
  const Tkv1Chan* chans;
  const Tkv1Hot* hot;
  const uint32_t* prior;
  uint32_t *scratch, *coded;
  Tkv1LaneResult* results;
  uint32_t first_place, unused;
} Tkv1EncodeLaunch;

// A stream's header, which the host made.
typedef struct {
  uint64_t source, target, size;  // `size` bytes go from `header_bytes + source` to `packed + target`
} Tkv1HeaderCopy;

// A warp moves one substream, with its length in front, or else one header.
typedef struct {
  const Tkv1Job* jobs;
  const Tkv1LaneResult* results;
  const uint32_t* coded;
  const uint64_t* targets;  // for each result, where its length goes in `packed`
  const Tkv1HeaderCopy* headers;
  const uint8_t* header_bytes;
  uint8_t* packed;
  uint32_t lanes, header_count;
} Tkv1PackLaunch;

// A warp reads one small row.
typedef struct {
  SmallRows small;  // in any order
  int8_t* multiples;
  SlotMap slots;
  uint32_t first_place, unused;
} Tkv1SmallRowsLaunch;
