// MIX_ENCODE_TILES: entropy-codes a tile of `source`, which MIX_QUANTISE made, into the heap.
//
// This is mixing/decode_tile.h backwards, as rANS needs. A tile's size is known only at the end, so
// it is written in the task's room first.
#pragma once
#include "mixing/heap.h"
#include "tkv2/encode.h"

#define PREFETCHED_ROWS 6

// Writes the first `count` of 128 classes, and gives how they were coded.
INLINE ClassCode write_classes(WordWriter* writer, Uints* states, Family family,
                               const float* class_bounds, const uint8_t* classes, uint32_t count) {
  Uints symbols[4][VECS], sum = splat(0), squares = splat(0);
  EACH_CHANNEL_LANE(i, l) LANE(symbols[i], l) = 32 * i + l < count ? classes[32 * i + l] : 0;
  EACH_CHANNEL_VEC(i, k) sum += symbols[i][k];
  const uint32_t base = (reduce_add(sum) + count / 2) / count;
  EACH_CHANNEL_VEC(i, k) {
    const Mask counts = less_than(lane_numbers(k) + 32 * i, splat(count));
    symbols[i][k] = where(counts, symbols[i][k] - base, splat(0));
    squares += symbols[i][k] * symbols[i][k];
  }
  const float variance = (float)reduce_add(squares) / MIX_STRIP;
  uint32_t table = 0;
  while (table < TKV2_TABLES - 1 && variance > class_bounds[table]) table++;
  Model model;
  use_one_table(&model, table, ENCODING_TABLE);
  write_symbols(writer, states, &model, family, symbols);
  const ClassCode code = {(uint8_t)base, (uint8_t)table};
  return code;
}

INLINE void write_strip(WordWriter* writer, Uints* states, Family family, const Real* in,
                        int64_t stride, uint32_t rows, const uint8_t* row_classes,
                        const uint8_t* column_classes) {
  Uints columns[4][VECS];
  EACH_CHANNEL_LANE(i, l) LANE(columns[i], l) = column_classes[32 * i + l];
  const uint32_t widest = widest_class(columns);
  NO_UNROLL for (uint32_t row = rows; row--;) {
    Model model;
    Uints n[4][VECS], shifts[4][VECS];
    prefetch_strip(in + (MAX(row, PREFETCHED_ROWS) - PREFETCHED_ROWS) * stride);
    EACH_CHANNEL_VEC(i, k)
      n[i][k] = round_even(load_reals(in + row * stride + 32 * i, k) * (float)MIX_UNIT);
    if (choose_tables(&model, columns, widest, row_classes[row], ENCODING_TABLE, shifts)) {
      ensure_room(writer);
      UNROLL_ON_GPU for (int i = 3; i >= 0; i--) {
        EACH_VEC(k) n[i][k] += half_of(shifts[i][k]);
        write_bits(writer, states, shifts[i], n[i]);
        EACH_VEC(k) n[i][k] = (Uints)((Ints)n[i][k] >> (Ints)shifts[i][k]);
      }
    }
    write_symbols(writer, states, &model, family, n);
  }
}

// `room` has the launch's `room` bytes, `row_classes` has MIX_BLOCK, and `buffer` has WRITER_BYTES.
INLINE void encode_mixed_tile(const Task* task, Family family, uint8_t* room, uint8_t* row_classes,
                              uint8_t* buffer) {
  const TileExtent tile = extent_of(task);
  if (!tile.strips) return;
  const MixLaunch* launch = task->launch;
  const MixClasses* classes = launch->classes + part_number(task);
  const uint8_t* depths = classes->depths;
  TileHeader header = {classes->shrink, {depths[0], depths[1], depths[2]}, {{0, 0}}, {{0, 0}}};
  if (!(depths[0] | depths[1] | depths[2])) {
    claim_part(launch, part_number(task), 0);
    return;
  }
  sync_lanes();
  EACH_LANE(l)
    for (uint32_t row = l; row < MIX_BLOCK; row += LANES) row_classes[row] = classes->rows[row];
  sync_lanes();
  WordWriter writer;
  Uints states[VECS];
  open_writer(&writer, room, launch->room, buffer);
  EACH_VEC(k) states[k] = splat(RANS_L);
  const float* bounds = launch->work.class_bounds;
  NO_UNROLL for (uint32_t s = tile.strips; s--;) {
    if (!depths[s]) continue;
    const uint32_t column = task->layer->coefficient_column + (tile.first_strip + s) * MIX_STRIP;
    write_strip(&writer, states, family, first_row(task, launch->source, column),
                launch->source.stride, MIN(depths[s] * DEPTH_UNIT, tile.rows), row_classes,
                classes->columns[s]);
    header.columns[s] =
        write_classes(&writer, states, family, bounds, classes->columns[s], MIX_STRIP);
  }
  const uint32_t rows = MIN(MAX(MAX(depths[0], depths[1]), depths[2]) * DEPTH_UNIT, tile.rows);
  NO_UNROLL for (uint32_t group = ROW_GROUPS; group--;) {
    const uint32_t first = group * MIX_STRIP;
    if (first < rows)
      header.rows[group] = write_classes(&writer, states, family, bounds, row_classes + first,
                                         MIN(rows - first, MIX_STRIP));
  }
  const uint32_t first_word = close_writer(&writer);
  if (!first_word) {
    mark_unfit(task);
    claim_part(launch, part_number(task), 0);
    return;
  }
  const uint32_t begin = first_word - 4 * LANES - sizeof header;
  uint16_t* words = (uint16_t*)(room + begin + sizeof header);
  EACH_LANE(l) {
    words[2 * l] = LANE(states, l), words[2 * l + 1] = LANE(states, l) >> 16;
    if (l < begin % 8) room[begin - 1 - l] = 0;
  }
  ONE_LANE*(TileHeader*)(room + begin) = header;
  sync_lanes();
  uint64_t* part = claim_part(launch, part_number(task), launch->room - begin);
  if (part) copy_words(part, (const uint64_t*)room + begin / 8, launch->room / 8 - begin / 8);
}
