// MIX_DECODE_TILES: decodes a tile of coefficients into `target`, in units of MIX_UNIT steps.
//
// A tile is a header, a 32-bit rANS state for each lane, and 16-bit words. It is valid only if it
// ends with every state at RANS_L and no word left. A tile of no bytes is all zeros. Every row that
// the layer has room for is written, also beyond the block's tokens. A basis goes to `integers`.
// The reference is `decode_tile` in tests/support/mixing_reference.py.
#pragma once
#include "mixing/notes.h"
#include "tkv2/decode.h"

INLINE void read_classes(WordReader* reader, Uints* states, Family family, ClassCode code,
                         Uints classes[4][VECS]) {
  Model model;
  use_one_table(&model, MIN(code.table, TKV2_TABLES - 1), DECODING_TABLE);
  read_symbols(reader, states, &model, family, classes);
  EACH_CHANNEL_VEC(i, k) classes[i][k] = (classes[i][k] + code.base) & 255;
}

INLINE void read_strip(WordReader* reader, Uints* states, Family family, ClassCode code,
                       const uint8_t* row_classes, uint32_t rows, float unit, Real* out,
                       int64_t stride) {
  Uints columns[4][VECS];
  read_classes(reader, states, family, code, columns);
  const uint32_t widest = widest_class(columns);
  NO_UNROLL for (uint32_t row = 0; row < rows; row++, out += stride) {
    Model model;
    Uints n[4][VECS], shifts[4][VECS], bits[VECS];
    const int is_wide =
        choose_tables(&model, columns, widest, row_classes[row], DECODING_TABLE, shifts);
    read_symbols(reader, states, &model, family, n);
    if (UNLIKELY(is_wide)) {
      ensure_words(reader);
      EACH_CHANNEL_SELDOM(i) {
        read_bits(reader, states, shifts[i], bits);
        EACH_VEC(k) n[i][k] = (n[i][k] << shifts[i][k]) + bits[k] - half_of(shifts[i][k]);
      }
    }
    EACH_CHANNEL_VEC(i, k) store_reals(out + 32 * i, k, to_floats(n[i][k]) * unit);
  }
}

// `depths` has a byte for each strip. It is read only once, since the caller's bytes could change.
INLINE uint32_t coded_rows(uint32_t depths, uint32_t strip, uint32_t rows) {
  return MIN((depths >> 8 * strip & 255) * DEPTH_UNIT, rows);
}

// Decodes the strips of a tile whose header has been checked. Gives whether the rest is valid.
INLINE int read_tile(PartBytes part, Family family, uint32_t depths, uint32_t rows, Real* out,
                     int64_t stride, uint8_t* row_classes, uint8_t* buffer) {
  const TileHeader* header = (const TileHeader*)part.begin;
  const uint16_t* words = (const uint16_t*)(header + 1);
  WordReader reader;
  Uints states[VECS], classes[4][VECS], unfinished = splat(0);
  EACH_LANE(l) LANE(states, l) = words[2 * l] | (uint32_t)words[2 * l + 1] << 16;
  open_reader(&reader, words + 2 * LANES, (const uint16_t*)part.end, buffer);
  const uint32_t deepest = MAX(MAX(coded_rows(depths, 0, rows), coded_rows(depths, 1, rows)),
                               coded_rows(depths, 2, rows));
  NO_UNROLL for (uint32_t group = 0; group * MIX_STRIP < deepest; group++) {
    read_classes(&reader, states, family, header->rows[group], classes);
    EACH_CHANNEL_LANE(i, l) row_classes[group * MIX_STRIP + 32 * i + l] = LANE(classes[i], l);
  }
  sync_lanes();
  const float unit = (float)(SHRINK_PARTS - header->shrink) / (SHRINK_PARTS * MIX_UNIT);
  NO_UNROLL for (uint32_t s = 0; s < MIX_TILE_STRIPS; s++) {
    if (depths >> 8 * s & 255)
      read_strip(&reader, states, family, header->columns[s], row_classes,
                 coded_rows(depths, s, rows), unit, out + s * MIX_STRIP, stride);
  }
  EACH_VEC(k) unfinished |= states[k] ^ RANS_L;
  return close_reader(&reader) & !reduce_max(unfinished);
}

// Counts the rows that a strip may have.
INLINE uint32_t room_in(StripCounts counts, uint32_t strip) {
  return strip >= counts.strips ? 0 : strip < counts.deep_strips ? MIX_BLOCK : MIX_LEADING_ROWS;
}

// Gives the faults. `row_classes` has room for MIX_BLOCK bytes, and `buffer` for READER_BYTES.
INLINE uint32_t decode_mixed_tile(const Task* task, Family family, uint8_t* row_classes,
                                  uint8_t* buffer) {
  const TileExtent tile = extent_of(task);
  if (!tile.strips) return 0;
  const MixLayer* layer = task->layer;
  const MixMatrix matrix = is_basis(layer) ? task->launch->integers : task->launch->target;
  Real* out = first_row(task, matrix, layer->coefficient_column + tile.first_strip * MIX_STRIP);
  const StripCounts room = {(uint16_t)layer->strips, (uint16_t)layer->deep_strips};
  const StripCounts claimed = is_basis(layer) ? room : claimed_strips(task);
  const PartBytes part = find_part(task, 1 + task->unit);
  int valid = part.begin != 0;
  uint32_t depths = 0;
  if (valid && part.begin != part.end) {
    const TileHeader* header = (const TileHeader*)part.begin;
    valid = (uint64_t)(part.end - part.begin) >= sizeof(TileHeader) + 4 * LANES &&
            header->shrink <= MAX_TILE_SHRINK;
    for (uint32_t s = 0; valid && s < MIX_TILE_STRIPS; s++) {
      depths |= (uint32_t)header->depths[s] << 8 * s;
      const uint32_t strip = tile.first_strip + s;
      const uint32_t most =
          s < tile.strips ? MIN(room_in(room, strip), room_in(claimed, strip)) : 0;
      valid = coded_rows(depths, s, tile.rows) <= most;
    }
    valid = valid &&
            read_tile(part, family, depths, tile.rows, out, matrix.stride, row_classes, buffer);
  }
  for (uint32_t s = 0; s < tile.strips; s++)
    clear_rows(out + s * MIX_STRIP, matrix.stride, valid ? coded_rows(depths, s, tile.rows) : 0,
               MIN(room_in(room, tile.first_strip + s), height_of(task)));
  // Notes are checked here, so that bytes can be verified without the profile that restores them.
  if (!task->unit && !is_basis(layer)) valid &= are_notes_valid(task);
  return valid ? 0 : FAULT_STREAM;
}
