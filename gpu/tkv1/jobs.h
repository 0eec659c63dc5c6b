// The tables of TKV1's encoder on a GPU. kvcodec/tkv1/cuda_encoding.py and cuda_batch.py fill them
// in, with the help of native/tkv1_jobs.c.
//
// This file holds declarations only, because cffi reads it to give Python the same layouts.
#pragma once
#include "tkv1/tables.h"

enum {
  TKV1_BLOCK = 128,       // the tokens in a block of a .kvc's stream
  TKV1_PIECE_BLOCKS = 8,  // the blocks in a piece
  // XXH3 hashes up to this many bytes in another way, which is left to the host.
  TKV1_SHORT_PIECE_BYTES = 240,
  TKV1_TOO_FAR = 0x7fffffff  // the length of a lane in which an integer reached 2^24
};

// An array to be coded. The array's number is also that of its Place.
typedef struct {
  int64_t start;           // the position of its token 0
  uint64_t first_channel;  // where its heads * 2 * pair_count channels are in the moments
  uint32_t pairs;          // where its pairs are in `pairs`
  uint32_t pair_count;     // in a head
  uint32_t heads, tokens;
  uint32_t rope, is_keys;
} Tkv1Array;

// What the channel statistics are made from (docs/formats/tkv1.md), after RoPE is undone. Each of
// these has an entry for each channel of each array.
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

// Some whole pieces of one array, and how to code them. A group is `width` channels of one head.
// Lane n of a job has group n / blocks and block n % blocks, so that a warp's lanes have the same
// channels where possible. Its substreams are numbered as in the stream: [blocks][groups].
typedef struct {
  double step;
  float unit;
  uint32_t array, first_block, blocks;
  uint32_t width, sink, sink_div;
  uint32_t runs;         // as in a Tkv1Entry
  uint32_t max_length;   // a substream gets room for at least so many bytes
  uint32_t header_size;  // 0 unless `first_block` is; the header is then the job's first piece
  uint64_t header;       // where that is in `headers`
  // `tkv1_plan_batch` sets the rest.
  uint64_t first_substream, first_piece;  // in the batch
  uint64_t coded;                         // the first word of its substreams, `room` apart
  uint64_t scratch;  // the first word of its lanes' cold models, `scratch_words` apart
  uint32_t room, scratch_words;
  uint32_t chan;  // where its channels are in `chans` and `hot`
  uint32_t unused;
} Tkv1Job;

// One warp's work: `count` lanes of a job from `first` on, with shared memory from word `shared`
// on.
typedef struct {
  uint32_t job, first, count, shared;
} Tkv1EncodingWarp;

// One that did not fit its room has the length 0.
typedef struct {
  uint32_t length, job;
} Tkv1Substream;

// What a job's lanes add up to. It starts as zeros.
typedef struct {
  uint64_t squared_error;  // as in a Tkv1Tally
  uint64_t max_length;     // of a substream, whether or not that had room
} Tkv1JobTally;

// A piece ends where the next starts, so the table has one record more.
typedef struct {
  uint64_t start, checksum;
} Tkv1Piece;

// The arguments of the three kernels that code a batch.
typedef struct {
  Tkv1Sources sources;
  const Tkv1Job* jobs;
  const Tkv1EncodingWarp* warps;
  const Tkv1Chan* chans;
  const Tkv1Hot* hot;
  const uint32_t* prior;
  const uint8_t* headers;
  uint32_t *scratch, *coded;
  Tkv1Substream* substreams;
  Tkv1JobTally* tallies;
  // For each substream, the bytes that it takes with its length and any header before it. They are
  // summed up in place before packing, and then tell where each ends in `packed`.
  int64_t* sizes;
  uint8_t* packed;
  Tkv1Piece* pieces;
  uint32_t substream_count, piece_count;
  uint32_t first_place, unused;
} Tkv1EncodeLaunch;

// A warp reads one small row.
typedef struct {
  SmallRows small;  // in any order
  int8_t* multiples;
  SlotMap slots;
  uint32_t first_place, unused;
} Tkv1SmallRowsLaunch;
