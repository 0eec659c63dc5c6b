// The work that Python gives to a TKV2 coder, on the CPU or the GPU (docs/formats/tkv2.md).
//
// A run is a list of jobs, one for each piece, and a job is cut into tiles (tkv2/tile.h). Encoding
// has four stages: measure each tile, tabulate each array, encode each tile, and pack each piece.
// This file holds declarations only, because cffi reads it to give Python the same layouts.
#pragma once
#include "common/place.h"

enum {
  TKV2_BLOCK = 256,   // tokens in a block, and so in a full tile
  TKV2_CELLS = 1024,  // cells in a rANS table; its frequencies add up to this
  // A family is a fixed set of frequency tables. There is a lossy one and a lossless one. One more
  // table follows these, for channels that do not exist: it codes symbol 0 in no bits.
  TKV2_TABLES = 20,
  // No table has cells for a symbol beyond +-TKV2_MAX_SYMBOL. An encoding table has an entry for
  // each symbol up to there, and a last one for all that are further out.
  TKV2_MAX_SYMBOL = 55,
  TKV2_ENTRIES = 112,
  // A GPU's encoder divides by each family's frequencies with these (common/family.cuh).
  TKV2_LOSSY_ADDEND = 0x18000000,
  TKV2_LOSSLESS_ADDEND = 0x40000000,
  // A class is how wide a channel's residuals are. Those beyond the tables add 1 to 16 raw bits.
  TKV2_CLASSES = 68,
  // A row is small if its size is under this share of the spread. An ordinary row's size is about
  // 1.4 spreads, so that is 30% of an ordinary row.
  TKV2_SMALL_PERCENT = 42,
  TKV2_COARSE_STEP = 2,  // in spreads; at steps beyond it, fewer and fewer rows count as small
  TKV2_STORED_HEAD = 8,  // the zero bytes that begin a stored piece, whose elements are not coded
  TKV2_MEASURE_BYTES = 4608,  // the shared memory that a warp needs for measuring
  TKV2_WRITER_BYTES = 1280,   // and for gathering its rANS words (common/words.cuh)
  TKV2_TILE_SET = 4,  // a thread block gets so many neighbouring tiles at a time (tkv2/launch.cuh)
  // The modes of a table. The first two are "quantised", and the last two "exact".
  TKV2_PLAIN = 0,     // values are rounded to multiples of the step
  TKV2_LATTICE = 1,   // likewise, but wide lanes are rounded to the D4 lattice
  TKV2_VERBATIM = 2,  // elements keep their bits, and use the lossy family
  TKV2_LOSSLESS = 3   // elements keep their bits, and use the lossless family
};

// The header of an array's table piece. Means and model bytes follow, four to a lane.
typedef struct {
  float step;
  uint8_t mode, class_offset;  // a model byte's nonzero class code is added to `class_offset`
  uint8_t means;               // the bytes in a mean, plus 16 times its bits after the binary point
  // In quantised modes, the number of sinks. In exact ones, how many low bits are always 0.
  uint8_t extra;
} Tkv2Table;

// Tokens [t0, t1) of one piece of one array. Tokens count from the array's first. For an encoder,
// a job of no tokens stands for the array's table piece, and precedes the array's other jobs.
typedef struct {
  int64_t piece, table;    // offsets from the work's `bytes`, both multiples of 8
  int64_t start;           // the RoPE position of token 0
  int64_t first_row_size;  // for encoders: where the array starts in the work's `row_sizes`
  uint32_t piece_bytes, table_bytes;
  uint32_t first, tokens;  // the piece holds tokens [first, first + tokens)
  uint32_t t0, t1;
  uint32_t first_tile;     // how many tiles the jobs before this one have
  int32_t row;             // the row number of token 0 in the Place
  uint32_t heads, quads;   // a head has `quads` lanes, of four channels each
  uint32_t pairs;          // where a head's 2 * quads pairs start in the work's `pairs`
  uint32_t place;          // the number of the array's Place
  uint32_t dim;            // channels in a head
  uint32_t array_tokens;   // for encoders: tokens in the whole array
  uint32_t first_channel;  // for encoders: where the array starts in the work's `channels`
  uint32_t row_parts;      // for encoders: how many tiles one row can reach into
  uint32_t summary;        // for encoders: the array's entry in the work's `summaries`
  // These are the array's own type, whether it has RoPE, whether the channels of a pair are
  // neighbours, and, for encoders, how many of its first tokens are sinks.
  uint8_t dtype, rotated, interleaved, sinks;
} Tkv2Job;

// What tkv2/measure.h finds in one tile. The arrays are [channel of the lane][lane], and cover the
// counted tokens. A token's "jump" is its largest change from the counted token before it.
typedef struct {
  float mean[4][32];
  float squares[4][32];  // the sum of squared deviations from the mean, times scale^2
  float changes[4][32];  // the sum of squared changes from one token to the next, times scale^2
  float scale;           // a power of two that keeps those squares within f32's range
  uint32_t rows;         // how many tokens were counted
  float median_jump;     // over the tokens that do not repeat the one before
  uint32_t moving;       // how many of those there are
  uint32_t peak;         // the f32 bits of the largest magnitude in any token, counted or not
  float min_size;        // the size of the smallest row that is not zero
  uint32_t has_zeros;    // whether any row is all zeros
  uint32_t used_bits;    // the OR of the bits of all values, if the source is f32
} Tkv2Moments;

// Describes the part of a row that lies in one tile. A lane's peak is its largest magnitude,
// rounded up to bf16, and a row's "size" is the mean of its lanes' peaks. The upper half of this
// word is the sum of the peaks, and the lower half is the largest of them, both as bf16.
typedef uint32_t Tkv2RowSize;

// One channel's statistics over a whole array. The correlation is between neighbouring tokens.
typedef struct {
  float mean, deviation, correlation;
} Tkv2Channel;

// What tkv2/tabulate.h reports of one array.
typedef struct {
  float spread, peak;    // `peak` is the largest magnitude, and is not finite if any value is not
  uint32_t table_bytes;  // the size of its table piece
} Tkv2Summary;

// How finely to code. At most one field is not 0. A decoder reads only `lossless`.
typedef struct {
  double step_per_spread, max_error;  // the first serves `error` and `bits`
  uint32_t lossless;
} Tkv2Setting;

// What all the jobs of a run share.
typedef struct {
  uint8_t* bytes;  // holds the table pieces and, for a decoder, the token pieces
  const Tkv2Job* jobs;
  const Pair* pairs;
  const uint32_t* family;  // by cell for a decoder, and by symbol for an encoder
  SlotMap slots;
  uint32_t decode_only;  // whether to add the values to the digest instead of storing them
  Tkv2Setting setting;
  // Only encoders use the rest.
  const float* class_bounds;  // the variance at which each class gives way to the next
  Tkv2Moments* moments;       // one for each tile
  Tkv2Channel* channels;      // four for each lane of each array
  Tkv2Summary* summaries;     // one for each array; the arrays of several chunks share a Place
  Tkv2RowSize* row_sizes;     // [heads][row_parts][tokens] for each array
  // A row is small if its size is below its head's limit, which is entry first_channel / 4 + head.
  float* small_limits;
} Tkv2Work;

// The input of profile/rows.h. There, a job's `first_channel` is its array's first column among
// the features of all layers.
typedef struct {
  // The products, as [sequences][t1 - t0][row_stride]: f16 on the GPU, and f32 on the CPU.
  const void* rows;
  const float* mean;                 // [features]
  const float* first_rows;           // [sequences][features]; they stand in for position 0
  const float* steps;                // [t1 - t0]
  int64_t row_stride, first_column;  // in elements; column 0 of `rows` is feature `first_column`
  uint32_t sequences, features;
} ProfileRows;

// A GPU launch, for jobs [first_job, end_job), which have tiles [first_tile, end_tile).
// `first_place` is the number of the launch's first Place (common/places.cuh).
typedef struct {
  Tkv2Work work;
  uint32_t first_job, end_job, first_tile, end_tile, first_place;
  uint32_t room;     // for encoders: the bytes that each tile has in `scratch`; a multiple of 8
  uint32_t* status;  // the faults, then the digest or, for encoders, 1 if a value is not finite
  // Only encoders use the rest.
  uint32_t array_tiles;  // how many tiles the first array has
  uint8_t* scratch;      // gets each tile at the end of its room
  uint32_t* tile_bytes;  // gets what `encode_tile` returns for each tile
  uint8_t* packed;       // gets the pieces, back to back
  uint64_t* index;       // gets a copy of `status`, then each piece's size and checksum
} Tkv2Launch;
