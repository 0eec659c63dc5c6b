// A tile of coefficients, as its quantiser, its encoder and its decoder all see it.
//
// A tile is all rows of up to three strips. Lane `l` has columns l, 32 + l, 64 + l and 96 + l of a
// strip, as TKV2's four channels, so that TKV2's rANS and frequency tables serve here too. But the
// class of a coefficient is the sum of its row's and its column's. The reference is
// tests/support/mixing_reference.py.
#pragma once
#include "mixing/lanes.h"

#define CLASS_BIAS 64    // added to a row's and to a column's class, so that neither is negative
#define SHRINK_PARTS 64  // `shrink` counts in these parts of the step
#define MAX_TILE_SHRINK 32
#define DEPTH_UNIT 8                        // rows
#define ROW_GROUPS (MIX_BLOCK / MIX_STRIP)  // the rows' classes are coded 128 at a time

// How 128 classes are coded: as their differences from `base`, all with one frequency table.
typedef struct {
  uint8_t base, table;
} ClassCode;

typedef struct {
  uint8_t shrink, depths[MIX_TILE_STRIPS];  // as in MixClasses
  ClassCode rows[ROW_GROUPS], columns[MIX_TILE_STRIPS];
} TileHeader;

typedef struct {
  uint32_t first_strip, strips;  // `strips` is 0 if the task's layer has no such tile
  uint32_t rows;
} TileExtent;

INLINE uint32_t strips_in(const MixLayer* layer) {
  return (layer->width + MIX_STRIP - 1) / MIX_STRIP;
}

INLINE uint32_t tiles_in(const MixLaunch* launch, const MixLayer* layer) {
  return is_basis(layer) ? 1 : (strips_in(layer) + launch->tile_strips - 1) / launch->tile_strips;
}

// A piece's directory has a u32 for its notes, and one for each tile.
INLINE uint32_t directory_bytes(const MixLaunch* launch, const MixLayer* layer) {
  return padded(4 * (1 + tiles_in(launch, layer)));
}

// The basis's first row holds the weights, from which its first reflector follows.
INLINE TileExtent extent_of(const Task* task) {
  const int basis = is_basis(task->layer);
  const uint32_t all = strips_in(task->layer), each = basis ? all : task->launch->tile_strips;
  const uint32_t first = MIN(task->unit * each, all);
  const TileExtent extent = {first, MIN(all - first, each),
                             basis ? MAX(reflectors_of(task->block), 1) : task->block->tokens};
  return extent;
}

// The basis's notes have this for each layer, so that a decoder can leave out products of zeros.
typedef struct {
  uint16_t strips;       // up to the last that has any row
  uint16_t deep_strips;  // up to the last that has more than MIX_LEADING_ROWS
} StripCounts;

// Gives where the task's tile is among an encoder's `classes` and `parts`. The notes precede it.
INLINE uint64_t part_number(const Task* task) {
  return (uint64_t)task->block_number * task->launch->block_parts + task->layer->first_part + 1 +
         task->unit;
}

// Takes the biased classes of columns and of a row, and gives the coefficients' own.
INLINE Uints class_of(Uints columns, uint32_t row) {
  return max(columns + row, splat(2 * CLASS_BIAS)) - 2 * CLASS_BIAS;
}

INLINE uint32_t widest_class(Uints columns[4][VECS]) {
  Uints widest = splat(0);
  EACH_CHANNEL_VEC(i, k) widest = max(widest, columns[i][k]);
  return reduce_max(widest);
}

// Sets the model's tables for one row, and gives whether any is wide. A wide class uses one of the
// last three tables, and `shifts` raw bits, as in TKV2. `table_size` is in entries.
INLINE int choose_tables(Model* model, Uints columns[4][VECS], uint32_t widest, uint32_t row,
                         uint32_t table_size, Uints shifts[4][VECS]) {
  const int is_wide = widest + row >= 2 * CLASS_BIAS + TKV2_TABLES;
  EACH_CHANNEL_VEC(i, k) model->table[i][k] = class_of(columns[i][k], row);
  if (UNLIKELY(is_wide))
    EACH_CHANNEL_VEC(i, k) {
      const uint32_t narrow = TKV2_TABLES - CLASSES_PER_OCTAVE;
      const Uints cls = min(model->table[i][k], splat(TKV2_CLASSES - 1));
      shifts[i][k] = (max(cls, splat(narrow)) - narrow) * 43 >> 7;  // divides up to 50 by 3
      model->table[i][k] = cls - CLASSES_PER_OCTAVE * shifts[i][k];
    }
  EACH_CHANNEL_VEC(i, k) model->table[i][k] *= table_size;
  return is_wide;
}

INLINE void use_one_table(Model* model, uint32_t table, uint32_t table_size) {
  EACH_CHANNEL_VEC(i, k) model->table[i][k] = splat(table * table_size);
}

INLINE void clear_rows(Real* out, int64_t stride, uint32_t first, uint32_t end) {
  for (uint32_t row = first; row < end; row++)
    EACH_CHANNEL_VEC(i, k) store_reals(out + row * stride + 32 * i, k, splat_float(0));
}
