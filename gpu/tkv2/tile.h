// A TKV2 tile: its extent, and its lanes' models.
//
// The tkv2_*.h files are written once for the GPU and for every CPU path, against the vector layer
// that is included before them (warp.cuh, or native/vectors_*.h). A tile has 32 lanes. A `Uints
// x[VECS]` has a number for each: on the GPU that is one register of each thread in a warp, and on
// the CPU VECS vectors. All lanes always take the same branches, except inside EACH_LANE. The plain
// twin is tests/support/tkv2_reference.py.
#pragma once
#include "common/rows.h"
#include "tkv2/jobs.h"

#define LANES 32
#define PRECISION 10
#define STATE_FLOOR 65536u  // a state lies in [2^16, 2^32), and starts and ends here
#define SINK_BITS 4
#define ESCAPE_LENGTH_BITS 5
#define LATTICE_CLASS 9  // the least that all four channels of a lattice lane have
#define LATTICE_SCALE 0.875f

#define EACH_CHANNEL(i) UNROLL for (int i = 0; i < 4; i++)
#define EACH_CHANNEL_SELDOM(i) UNROLL_ON_GPU for (int i = 0; i < 4; i++)
#define EACH_VEC(k) UNROLL for (int k = 0; k < VECS; k++)

typedef struct {
  const Tkv2Job* job;
  uint32_t index;          // among its piece's tiles
  uint32_t first, tokens;  // counted like the job's
  uint32_t first_lane, lanes;
} Tile;

INLINE uint32_t strips_of(const Tkv2Job* job) {
  return (job->heads * job->quads + LANES - 1) / LANES;
}
INLINE uint32_t blocks_of(uint32_t tokens) { return (tokens + TKV2_BLOCK - 1) / TKV2_BLOCK; }
INLINE uint32_t skipped_blocks(const Tkv2Job* job) { return (job->t0 - job->first) / TKV2_BLOCK; }
INLINE uint32_t padded(uint32_t bytes) { return (bytes + 7) & ~7u; }

INLINE uint32_t tiles_of(const Tkv2Job* job) {
  return (blocks_of(job->t1 - job->first) - skipped_blocks(job)) * strips_of(job);
}

INLINE Tile tile_of(const Tkv2Job* job, uint32_t number) {
  const uint32_t strips = strips_of(job), index = skipped_blocks(job) * strips + number;
  const uint32_t before = index / strips * TKV2_BLOCK, first_lane = index % strips * LANES;
  const Tile tile = {job,
                     index,
                     job->first + before,
                     MIN(job->tokens - before, TKV2_BLOCK),
                     first_lane,
                     MIN(job->heads * job->quads - first_lane, LANES)};
  return tile;
}

// The heads that a tile reaches into are numbered from 0, and so are its lanes, in all of these.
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

// The sizes of the tile's part of a head's rows, from the tile's first token on.
INLINE Tkv2RowSize* row_sizes_of(const Tkv2Work* work, const Tile* tile, uint32_t head) {
  const Tkv2Job* job = tile->job;
  const uint64_t line =
      (uint64_t)(first_head(tile) + head) * job->row_parts + part_of(tile, head).number;
  return work->row_sizes + job->first_row_size + line * job->array_tokens + tile->first;
}

INLINE int is_zero_row(Tkv2RowSize size) { return !(size & 0xffff); }
INLINE float peak_of(Tkv2RowSize size) { return float_of(size << 16); }
INLINE float sum_of_peaks(Tkv2RowSize size) { return float_of(size & 0xffff0000); }

// The two pairs of a lane that exists.
INLINE const Pair* pairs_of(const Tkv2Work* work, const Tkv2Job* job, uint32_t lane) {
  return work->pairs + job->pairs + 2 * (lane % job->quads);
}

// A lane's channels are its pairs' first ones, then their second ones; -1 where there is none.
INLINE int32_t channel_of(const Pair* pairs, int i) {
  return i < 2 ? pairs[i].first : pairs[i - 2].second;
}

// In sixteenths, for each of the eight codes.
INLINE uint32_t rho_of(uint32_t code) { return 0xfedb9630u >> 4 * code & 15; }

INLINE uint32_t table_bytes_of(uint32_t lanes, uint32_t mean_bytes) {
  return padded(sizeof(Tkv2Table) + 4 * lanes * (mean_bytes + 1));
}

typedef struct {
  Uints table[4][VECS];  // where each channel's table starts in the family
  Uints shift[4][VECS];
  uint32_t table_size;  // from one table's start to the next
  Uints usual_tables[VECS],
      usual_shifts[VECS];  // a byte a channel, since zero rows change the above
  // In steps, as f32. For elements' bits: twice the exponent of symbol 0, plus its sign.
  Uints mean[4][VECS];
  Uints rho[4][VECS];
  Uints lattice[VECS];  // 1 or 0
  Reals step[VECS];
  uint32_t sinks;    // in this tile
  uint32_t dropped;  // low bits
  uint32_t most_shift;
  int quantised;
} Model;

// Gives 0 if the table is not sound. `table_size` is the number of entries in a table of the
// family.
INLINE int read_model(Model* model, const Tkv2Work* work, const Tile* tile, uint32_t table_size) {
  const Tkv2Job* job = tile->job;
  const Tkv2Table head = *(const Tkv2Table*)(work->bytes + job->table);
  const uint32_t lanes = job->heads * job->quads, width = head.means & 15;
  const uint32_t mantissa = mantissa_bits(job->dtype);
  const int quantised = model->quantised = head.mode <= TKV2_LATTICE;
  if ((width != 1 && width != 2 && width != 4) ||
      job->table_bytes != table_bytes_of(lanes, width) || head.mode > TKV2_LOSSLESS ||
      (head.mode == TKV2_LOSSLESS) != work->setting.lossless ||
      head.class_offset + 31 >= TKV2_CLASSES ||
      (quantised ? bits_of(head.step) - 1 >= F32_INFINITY - 1 : head.extra > mantissa))
    return 0;
  model->sinks = quantised && !tile->first ? head.extra : 0;
  model->dropped = head.extra, model->table_size = table_size * OFFSETS_PER_ENTRY;
  const uint8_t* means = work->bytes + job->table + sizeof(Tkv2Table);
  const uint8_t* bytes = means + 4 * lanes * width;
  const uint32_t bias = (1u << (code_bits(job->dtype) - mantissa - 2)) - 1;
  const float fraction = float_of((127 - (head.means >> 4)) << 23);
  EACH_LANE(l) {
    const uint32_t lane = tile->first_lane + (l < tile->lanes ? l : 0);
    uint32_t classes[4], narrowest = TKV2_CLASSES, present = 0;
    EACH_CHANNEL_SELDOM(i) {
      const uint32_t c = 4 * lane + i, code = bytes[c] & 31;
      const int32_t mean = width == 1   ? ((const int8_t*)means)[c]
                           : width == 2 ? ((const int16_t*)means)[c]
                                        : ((const int32_t*)means)[c];
      const uint32_t here = l < tile->lanes && channel_of(pairs_of(work, job, lane), i) >= 0;
      present |= here << i;
      classes[i] = here && code ? head.class_offset + code : 0;
      narrowest = MIN(narrowest, classes[i]);
      LANE(model->mean[i], l) = !here       ? 0
                                : quantised ? bits_of((float)mean * fraction)
                                            : 2 * (mean + bias) + (bytes[c] >> 5 & 1);
      LANE(model->rho[i], l) = rho_of(bytes[c] >> 5);
    }
    const uint32_t lattice = head.mode == TKV2_LATTICE && narrowest >= LATTICE_CLASS;
    classes[3] -= 3 * lattice;  // its residuals are halved
    LANE(model->lattice, l) = lattice;
    LANE(model->step, l) = lattice ? head.step * LATTICE_SCALE : head.step;
    EACH_CHANNEL_SELDOM(i) {
      const uint32_t shift = classes[i] < TKV2_TABLES ? 0 : (classes[i] - (TKV2_TABLES - 3)) / 3;
      const int here = present >> i & 1;
      LANE(model->table[i], l) = here ? classes[i] - 3 * shift : TKV2_TABLES;
      LANE(model->shift[i], l) = !here ? 0 : quantised ? shift : mantissa - head.extra;
    }
  }
  Uints most_shift = splat(0);
  EACH_VEC(k) {
    model->usual_tables[k] = model->usual_shifts[k] = splat(0);
    EACH_CHANNEL(i) {
      most_shift = most(most_shift, model->shift[i][k]);
      model->usual_tables[k] |= model->table[i][k] << 8 * i;
      model->usual_shifts[k] |= model->shift[i][k] << 8 * i;
      model->table[i][k] *= model->table_size;
    }
  }
  model->most_shift = highest(most_shift);
  return 1;
}

// Integers wrap around at 2^32, which only a damaged stream makes them do.
INLINE Uints predict(const Model* model, int i, int k, Uints above) {
  return (Uints)((Ints)(model->rho[i][k] * above + 8) >> 4);
}

// What is added to a residual so that dropping its `shift` low bits rounds it.
INLINE Uints half_of(Uints shift) { return splat(1) << shift >> 1; }

// `count` for the channels that exist, and 0 for the others.
INLINE Uints where_present(const Model* model, int i, int k, uint32_t count) {
  return pick(equal(model->table[i][k], splat(TKV2_TABLES * model->table_size)), splat(0),
              splat(count));
}

// A quantised channel's `shift`. Few tiles have any, so the loops keep all four in one register.
INLINE Uints shift_of(const Model* model, int i, int k) {
  return model->usual_shifts[k] >> 8 * i & where_present(model, i, k, 255);
}
