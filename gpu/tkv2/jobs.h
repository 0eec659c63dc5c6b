// What a TKV2 coder is given to do (docs/formats/tkv2.md). Declarations only: Python takes its
// layouts from here.
#pragma once
#include "common/place.h"

enum {
  TKV2_BLOCK = 256,  // tokens in a tile
  TKV2_CELLS = 1024,
  TKV2_TABLES = 20,         // in a family; one more follows them, for channels that do not exist
  TKV2_CLASSES = 68,        // those beyond the tables add 1 to 16 raw bits
  TKV2_SMALL_PERCENT = 42,  // of the spread: the size of a row that has 30% of the usual one
  TKV2_COARSE_STEP = 2,     // in spreads. Beyond it, fewer and fewer rows count as small
  TKV2_STORED_HEAD = 8,     // zero bytes, which begin a piece that holds the elements as they are
  TKV2_PLAIN = 0,           // a table's mode: rounded integers,
  TKV2_LATTICE = 1,         // the same with wide lanes on the D4 lattice,
  TKV2_VERBATIM = 2,        // the elements' bits, inside a lossy stream,
  TKV2_LOSSLESS = 3         // and the same with the lossless family
};

// The start of an array's table piece. Means and model bytes follow, four to a lane.
typedef struct {
  float step;
  uint8_t mode, class_offset;
  uint8_t means;  // bytes in each; plus 16 times its bits after the binary point
  uint8_t extra;  // sink tokens; or, for elements' bits, how many low ones are always 0
} Tkv2Table;

// Tokens [t0, t1) of one piece of one array. Tokens count from the array's first.
typedef struct {
  int64_t piece, table;    // offsets from `bytes`, both multiples of 8
  int64_t start;           // the position of token 0
  int64_t first_row_size;  // where its array's are in `row_sizes`; only encoders need it
  uint32_t piece_bytes, table_bytes;
  uint32_t first, tokens;  // that the piece holds
  uint32_t t0, t1;
  uint32_t first_tile;    // how many tiles the jobs before it have
  int32_t row;            // the number of token 0's row
  uint32_t heads, quads;  // a head has a lane for each quad of channels
  uint32_t pairs;         // where its 2 * quads pairs are in `pairs`
  uint32_t place;
  uint32_t dim;
  uint32_t array_tokens;   // only encoders need this
  uint32_t first_channel;  // and where its channels are in `channels`
  uint32_t row_parts;      // and how many tiles a row can reach into
  uint8_t dtype, rotated, interleaved, sinks;
} Tkv2Job;

// Sums over the counted rows of a tile, as [channel of the quad][lane].
typedef struct {
  float mean[4][32];
  float squares[4][32];  // of deviations from the mean, times scale^2
  float changes[4][32];  // of differences between one counted row and the next, likewise
  float scale;
  uint32_t rows;
  float usual_jump;  // the median of a row's largest change, among the rows that are no repeats
  uint32_t moving;   // how many those are
  uint32_t peak;     // the bits of the largest magnitude in any row
  float least_size;  // the least mean of lane peaks among its rows that are not zero
  uint32_t has_zeros;
  uint32_t used_bits;  // the OR of all f32 patterns
} Tkv2Moments;

// The part of a row that lies in one tile. A lane's peak is its largest magnitude, rounded up to
// bf16. The upper half has the sum of the lanes' peaks and the lower half the highest, both as
// bf16.
typedef uint32_t Tkv2RowSize;

typedef struct {
  float mean, deviation, correlation;
} Tkv2Channel;

typedef struct {
  float spread, peak;  // `peak` is not finite if any value is not
  uint32_t table_bytes;
} Tkv2Summary;

// At most one of these is not 0.
typedef struct {
  double step_per_spread, max_error;
  uint32_t lossless;
} Tkv2Setting;

typedef struct {
  uint8_t* bytes;
  const Tkv2Job* jobs;
  const Pair* pairs;
  const uint32_t* family;  // slots for decoding, or symbols for encoding
  SlotMap slots;
  uint32_t decode_only;
  Tkv2Setting setting;
  // Only encoders use the rest.
  const float* class_bounds;  // the variance at which each class gives way to the next
  Tkv2Moments* moments;       // for each tile
  Tkv2Channel* channels;
  Tkv2Summary* summaries;  // for each place
  // An array's are [heads][row_parts][tokens]. Null if the tables were given, and nothing was
  // measured.
  Tkv2RowSize* row_sizes;
  // A row is small if the mean of its lanes' peaks is below its head's limit, which is entry
  // first_channel / 4 + head.
  float* small_limits;
} Tkv2Work;

// A profile's products, as [sequences][t1 - t0][row_stride]: f16 on the GPU, and f32 on the CPU.
// A job's `first_channel` is its array's first column among the features of all layers.
typedef struct {
  const void* rows;
  const float* mean;        // [features]
  const float* first_rows;  // [sequences][features]; they stand in for position 0
  const float* steps;       // [t1 - t0]
  int64_t row_stride, first_column;
  uint32_t sequences, features;
  SmallRows small;
} ProfileRows;

// A GPU launch, for jobs [first_job, end_job), which have tiles [first_tile, end_tile).
typedef struct {
  Tkv2Work work;
  uint32_t first_job, end_job, first_tile, end_tile, first_place;
  uint32_t room;  // in `scratch`, for each tile; a multiple of 8
  uint32_t* status;
  // Only encoders use the rest.
  uint8_t* scratch;
  uint32_t* tile_bytes;
  uint8_t* packed;  // gets the pieces, back to back
  uint64_t* index;  // gets each one's size and checksum
} Tkv2Launch;
