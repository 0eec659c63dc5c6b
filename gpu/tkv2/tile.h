// A TKV2 tile: its extent, and the model that its lanes read from the table piece.
//
// A lane is four channels of one head, which are two RoPE pairs, and has one rANS state
// (common/rans.h). Lanes are numbered through all heads. A tile is a strip of 32 consecutive lanes
// by a block of 256 tokens, and is coded on its own; the last strip and block may be smaller. For
// example, 8 heads of 128 channels by 1,000 tokens are 8 strips by 4 blocks.
//
// The headers in this folder are written once for the GPU and for every CPU path, against the
// vector layer that is included before them (common/warp.cuh, or native/vectors.h). A
// `Uints x[VECS]` has a number for each lane: on the GPU that is one register in each thread of a
// warp, and on the CPU it is VECS vectors. All lanes always take the same branches, except inside
// EACH_LANE. The reference is tests/support/tkv2_reference.py.
#pragma once
#include "common/rows.h"
#include "tkv2/jobs.h"

#define LANES 32
#define SINK_BITS 4  // a sink's values have this many raw bits more, for a step 16 times finer
// A symbol that a table lacks is coded as the escape. Its zigzag form follows in raw bits: first
// the length less one, in this many bits, and then the number.
#define ESCAPE_LENGTH_BITS 5
#define CLASSES_PER_OCTAVE 3  // going up this many classes doubles the deviation
#define CLASS_CODE_BITS 5     // the low bits of a model byte; the others choose rho, or give a sign
#define MAX_CLASS_CODE 31
// A lane is on the D4 lattice if all its channels have at least this class, which is a deviation of
// 1.6 steps. D4 is the integer points with an even sum, so it needs a finer step for the same
// error.
#define LATTICE_CLASS 9
#define LATTICE_SCALE 0.875f

// By convention, `i` is a channel of a lane, `k` is a vector, and `l` is a lane. The last two loops
// are for rare or scalar code, which is not worth unrolling on the CPU.
#define EACH_CHANNEL(i) UNROLL for (int i = 0; i < 4; i++)
#define EACH_CHANNEL_BACKWARDS(i) UNROLL for (int i = 3; i >= 0; i--)
#define EACH_VEC(k) UNROLL for (int k = 0; k < VECS; k++)
#define EACH_CHANNEL_VEC(i, k) \
  EACH_CHANNEL(i)              \
    EACH_VEC(k)
#define EACH_CHANNEL_SELDOM(i) UNROLL_ON_GPU for (int i = 0; i < 4; i++)
#define EACH_CHANNEL_LANE(i, l) \
  EACH_CHANNEL_SELDOM(i)        \
    EACH_LANE(l)

typedef struct {
  const Tkv2Job* job;
  uint32_t index;          // among its piece's tiles, by block and then by strip
  uint32_t first, tokens;  // `first` counts from the array's first token
  uint32_t first_lane, lanes;
} Tile;

INLINE uint32_t strips_of(const Tkv2Job* job) {
  return (job->heads * job->quads + LANES - 1) / LANES;
}
INLINE uint32_t blocks_of(uint32_t tokens) { return (tokens + TKV2_BLOCK - 1) / TKV2_BLOCK; }
INLINE uint32_t skipped_blocks(const Tkv2Job* job) { return (job->t0 - job->first) / TKV2_BLOCK; }
INLINE uint32_t padded(uint32_t bytes) { return (bytes + 7) & ~7u; }

// Counts the tiles that hold any of the job's tokens [t0, t1). `tile_of` numbers these from 0.
INLINE uint32_t tiles_of(const Tkv2Job* job) {
  return (blocks_of(job->t1 - job->first) - skipped_blocks(job)) * strips_of(job);
}

INLINE Tile tile_of(const Tkv2Job* job, uint32_t number) {
  const uint32_t strips = strips_of(job), index = skipped_blocks(job) * strips + number;
  const uint32_t before = index / strips * TKV2_BLOCK, first_lane = index % strips * LANES;
  const uint32_t first = job->first + before, tokens = MIN(job->tokens - before, TKV2_BLOCK);
  const uint32_t lanes = MIN(job->heads * job->quads - first_lane, LANES);
  const Tile tile = {job, index, first, tokens, first_lane, lanes};
  return tile;
}

// The functions that follow number a tile's heads from this one, and its lanes from its first.
INLINE uint32_t first_head(const Tile* tile) { return tile->first_lane / tile->job->quads; }

// Lanes that do not exist count as the last one.
INLINE uint32_t head_of(const Tile* tile, uint32_t lane) {
  return (tile->first_lane + MIN(lane, tile->lanes - 1)) / tile->job->quads - first_head(tile);
}

INLINE uint32_t heads_in(const Tile* tile) { return head_of(tile, LANES - 1) + 1; }

// The lanes that a head has in a tile.
typedef struct {
  uint32_t first_lane, lanes;
  uint32_t number;  // how many tiles hold earlier lanes of the head
} HeadPart;

INLINE HeadPart part_of(const Tile* tile, uint32_t head) {
  const uint32_t quads = tile->job->quads, begin = (first_head(tile) + head) * quads;
  const uint32_t first = MAX(begin, tile->first_lane) - tile->first_lane,
                 end = begin + quads - tile->first_lane;
  const HeadPart part = {first, MIN(end, LANES) - first, tile->first_lane / LANES - begin / LANES};
  return part;
}

// Finds the sizes of the tile's part of a head's rows, from the tile's first token on.
INLINE Tkv2RowSize* row_sizes_of(const Tkv2Work* work, const Tile* tile, uint32_t head) {
  const Tkv2Job* job = tile->job;
  const uint64_t line =
      (uint64_t)(first_head(tile) + head) * job->row_parts + part_of(tile, head).number;
  return work->row_sizes + job->first_row_size + line * job->array_tokens + tile->first;
}

// Gives 1 / x for a power of two from 2^-126 to 2^126, by negating its exponent.
INLINE float reciprocal_of_power(float x) { return float_of(2 * bits_of(1) - bits_of(x)); }

INLINE int is_zero_row(Tkv2RowSize size) { return !(size & 0xffff); }
INLINE float peak_of(Tkv2RowSize size) { return float_of(size << 16); }
INLINE float sum_of_peaks(Tkv2RowSize size) { return float_of(size & 0xffff0000); }

// Finds the two pairs of a lane, which must exist. Here lanes count from the array's first.
INLINE const Pair* pairs_of(const Tkv2Work* work, const Tkv2Job* job, uint32_t lane) {
  return work->pairs + job->pairs + 2 * (lane % job->quads);
}

// A lane's channels are its pairs' first ones, then their second ones; -1 where there is none.
INLINE int32_t channel_of(const Pair* pairs, int i) {
  return i < 2 ? pairs[i].first : pairs[i - 2].second;
}

// Gives the AR(1) coefficient, in sixteenths, for each of the eight codes: 0, 3, 6, 9, 11, 13, 14
// and 15. They are the constant's hex digits, from the right.
INLINE uint32_t rho_of(uint32_t code) { return 0xfedb9630u >> 4 * code & 15; }

INLINE uint32_t table_bytes_of(uint32_t lanes, uint32_t mean_bytes) {
  return padded(sizeof(Tkv2Table) + 4 * lanes * (mean_bytes + 1));
}

// The size of one frequency table, in the units of its offset in the family.
#define DECODING_TABLE (TKV2_CELLS * OFFSETS_PER_CELL)
#define ENCODING_TABLE (TKV2_ENTRIES * OFFSETS_PER_ENTRY)

typedef struct {
  Uints table[4][VECS];  // where each channel's frequency table starts in the family
  Uints shift[4][VECS];  // how many raw bits follow each channel's symbol
  uint32_t table_size;   // from one table's start to the next
  // Zero rows overwrite `table` and `shift`. These keep the originals, a byte to a channel.
  Uints base_tables[VECS], base_shifts[VECS];
  // If quantised, this is the mean in steps, as f32. If exact, it is twice the exponent field of
  // symbol 0, plus that symbol's sign.
  Uints mean[4][VECS];
  Uints rho[4][VECS];   // the AR(1) coefficient, in sixteenths
  Uints lattice[VECS];  // 1 for a lane on the D4 lattice, else 0
  Floats step[VECS];
  uint32_t sinks;      // how many of this tile's tokens are sinks
  uint32_t dropped;    // if exact, how many low bits are always 0, and not coded
  uint32_t max_shift;  // over all lanes and channels
  int quantised;
} Model;

// Reads the tile's part of the table piece, which is not trusted. Gives 0 if it is not valid.
// `table_size` is DECODING_TABLE or ENCODING_TABLE.
INLINE int read_model(Model* model, const Tkv2Work* work, const Tile* tile, uint32_t table_size) {
  const Tkv2Job* job = tile->job;
  const Tkv2Table header = *(const Tkv2Table*)(work->bytes + job->table);
  const uint32_t lanes = job->heads * job->quads, width = header.means & 15;
  const uint32_t mantissa = mantissa_bits(job->dtype);
  const int quantised = model->quantised = header.mode <= TKV2_LATTICE;
  // The step is positive and finite just if its bits lie in [1, F32_INFINITY).
  if ((width != 1 && width != 2 && width != 4) ||
      job->table_bytes != table_bytes_of(lanes, width) || header.mode > TKV2_LOSSLESS ||
      (header.mode == TKV2_LOSSLESS) != work->setting.lossless ||
      header.class_offset + MAX_CLASS_CODE >= TKV2_CLASSES ||
      (quantised ? bits_of(header.step) - 1 >= F32_INFINITY - 1 : header.extra > mantissa))
    return 0;
  model->sinks = quantised && !tile->first ? header.extra : 0;
  model->dropped = header.extra, model->table_size = table_size;
  const uint8_t* means = work->bytes + job->table + sizeof(Tkv2Table);
  const uint8_t* bytes = means + 4 * lanes * width;
  const uint32_t bias = (1u << (element_bits(job->dtype) - mantissa - 2)) - 1;
  const float fraction = float_of((127 - (header.means >> 4)) << 23);
  EACH_LANE(l) {
    const uint32_t lane = tile->first_lane + (l < tile->lanes ? l : 0);
    const Pair* pairs = pairs_of(work, job, lane);
    uint32_t classes[4], narrowest = TKV2_CLASSES, present = 0, mean_words[4];
    // Whole words are loaded, without a branch, so that all loads overlap.
    const uint32_t model_bytes = ((const uint32_t*)bytes)[lane];
    EACH_CHANNEL_SELDOM(i) mean_words[i] = ((const uint32_t*)means)[(4 * lane + i) * width / 4];
    EACH_CHANNEL_SELDOM(i) {
      const uint32_t byte = model_bytes >> 8 * i & 255, code = byte & MAX_CLASS_CODE;
      const uint32_t spare = 32 - 8 * width;
      const int32_t mean = (int32_t)(mean_words[i] >> 8 * (i * width % 4) << spare) >> spare;
      const uint32_t here = (l < tile->lanes) & (channel_of(pairs, i) >= 0);
      present |= here << i;
      classes[i] = here && code ? header.class_offset + code : 0;
      narrowest = MIN(narrowest, classes[i]);
      LANE(model->mean[i], l) = !here       ? 0
                                : quantised ? bits_of((float)mean * fraction)
                                            : 2 * (mean + bias) + (byte >> CLASS_CODE_BITS & 1);
      LANE(model->rho[i], l) = rho_of(byte >> CLASS_CODE_BITS);
    }
    const uint32_t lattice = header.mode == TKV2_LATTICE && narrowest >= LATTICE_CLASS;
    classes[3] -= CLASSES_PER_OCTAVE * lattice;  // this channel's residuals are halved
    LANE(model->lattice, l) = lattice;
    LANE(model->step, l) = lattice ? header.step * LATTICE_SCALE : header.step;
    EACH_CHANNEL_SELDOM(i) {
      // A class beyond the tables uses one of the widest three, and a raw bit for each octave more.
      const uint32_t shift =
          classes[i] < TKV2_TABLES
              ? 0
              : (classes[i] - TKV2_TABLES + CLASSES_PER_OCTAVE) / CLASSES_PER_OCTAVE;
      const int here = present >> i & 1;
      LANE(model->table[i], l) = here ? classes[i] - CLASSES_PER_OCTAVE * shift : TKV2_TABLES;
      LANE(model->shift[i], l) = !here ? 0 : quantised ? shift : mantissa - header.extra;
    }
  }
  Uints max_shift = splat(0);
  EACH_VEC(k) {
    model->base_tables[k] = model->base_shifts[k] = splat(0);
    EACH_CHANNEL(i) {
      max_shift = max(max_shift, model->shift[i][k]);
      model->base_tables[k] |= model->table[i][k] << 8 * i;
      model->base_shifts[k] |= model->shift[i][k] << 8 * i;
      model->table[i][k] *= model->table_size;
    }
  }
  model->max_shift = reduce_max(max_shift);
  return 1;
}

// The AR(1) prediction of a channel's integer is rho / 16 times the previous one, rounded.
// Integers wrap around at 2^32, which only a damaged stream makes them do.
INLINE Uints predict(const Model* model, int i, int k, Uints prev) {
  return (Uints)((Ints)(model->rho[i][k] * prev + 8) >> 4);
}

// Gives what is added to a residual so that dropping its `shift` low bits rounds it.
INLINE Uints half_of(Uints shift) { return splat(1) << shift >> 1; }

// Gives `count` for the channels that exist, and 0 for the others.
INLINE Uints where_present(const Model* model, int i, int k, uint32_t count) {
  return where(equal(model->table[i][k], splat(TKV2_TABLES * model->table_size)), splat(0),
               splat(count));
}

// Gives the quantised channels' shifts at the current token, which are 0 in a zero row. Few tiles
// have any, so they are unpacked here each time: held ready, they would crowd the loop's registers.
INLINE void current_shifts(const Model* model, Uints shifts[4][VECS]) {
  EACH_VEC(k) {
    const Uints packed = keep_in_register(model->base_shifts[k] & where_present(model, 0, k, ~0u));
    EACH_CHANNEL(i) shifts[i][k] = packed >> 8 * i & 255;
  }
}
