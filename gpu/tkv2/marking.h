// Finds a tile's zero rows and small rows by the sizes that tkv2/measure.h recorded, and writes
// them into the tile's trailer (tkv2/trailer.h). `mark_rows`, at the end, is the entry.
//
// While the masks are made, a lane takes one token in each 32. While small rows are written, it
// takes its own four channels. kvcodec/coding/small_rows.py makes the same choice for TKV1.
#pragma once
#include "tkv2/trailer.h"

#define MAX_MASK_WORDS (TKV2_BLOCK / 32)

// Gives the size below which a row of this head is small. A very coarse step ruins every row, so
// there the limit falls in proportion, and any number of bits can still be reached.
INLINE float small_limit(const Tkv2Work* work, const Tile* tile, uint32_t head, float step) {
  const Tkv2Job* job = tile->job;
  const float coarse = TKV2_COARSE_STEP * work->summaries[job->summary].spread;
  const float limit = work->small_limits[job->first_channel / 4 + first_head(tile) + head];
  return step > coarse ? limit * (coarse / step) : limit;
}

// Fills in the mask of the small rows or, if `step` is 0, that of the zero rows. Gives whether it
// marked any. A small row's unit must be under half the step, or there would be little to gain. In
// the first `sinks` tokens, it must be under their finer step.
INLINE int find_marks(const Tkv2Work* work, const Tile* tile, float step, uint32_t sinks,
                      uint32_t* mask) {
  uint32_t any = 0;
  NO_UNROLL for (uint32_t head = 0; head < heads_in(tile); head++) {
    const Tkv2RowSize* row_sizes = row_sizes_of(work, tile, head);
    Uints sizes[MAX_MASK_WORDS][VECS];  // all at once, so that the loads overlap
    UNROLL_ON_GPU for (uint32_t w = 0; w < MAX_MASK_WORDS; w++) {
      EACH_LANE(l) LANE(sizes[w], l) = row_sizes[MIN(32 * w + l, tile->tokens - 1)];
    }
    const float limit = step ? small_limit(work, tile, head, step) * part_of(tile, head).lanes : 0;
    UNROLL_ON_GPU for (uint32_t w = 0; w < MAX_MASK_WORDS; w++) {
      Uints bits[VECS];
      EACH_LANE(l) {
        const uint32_t t = 32 * w + l, size = LANE(sizes[w], l), is_zero = is_zero_row(size);
        const float largest_unit = t < sinks ? step / (1 << SINK_BITS) : step / 2;
        const uint32_t is_small = (is_zero ^ 1) & (sum_of_peaks(size) < limit) &
                                  (peak_of(size) < SMALL_ROW_UNITS * largest_unit);
        LANE(bits, l) = ((step ? is_small : is_zero) & (t < tile->tokens)) << l;
      }
      EACH_VEC(k) bits[0] |= bits[k];
      const uint32_t word = reduce_or(bits[0]);
      any |= word;
      if (32 * w < tile->tokens) ONE_LANE mask[head * mask_words(tile) + w] = word;
    }
  }
  sync_lanes();
  return any != 0;
}

// A small row is stored as the cache has it, with RoPE applied.
INLINE void write_small_rows(const Tkv2Work* work, const Tile* tile, const Place* place,
                             const Trailer* trailer) {
  const Tkv2Job* job = tile->job;
  EACH_LANE(l) {
    if (l >= tile->lanes) continue;
    const Pair* pairs = pairs_of(work, job, tile->first_lane + l);
    char* head = head_address(place, (tile->first_lane + l) / job->quads);
    const Tkv2RowSize* sizes = row_sizes_of(work, tile, head_of(tile, l));
    SmallRowCursor cursor = start_small_rows(tile, trailer, l);
    // A channel that does not exist loads channel 0, so that no branch keeps the loads apart.
    int64_t offsets[4];
    uint32_t present = 0;
    EACH_CHANNEL(i) {
      offsets[i] = MAX(channel_of(pairs, i), 0) * place->channel_stride;
      present |= (channel_of(pairs, i) < 0 ? 0 : 255u) << 8 * i;
    }
    while (next_small_row(&cursor)) {
      uint32_t word = 0, faults = 0;  // the slots were checked when the rows were measured
      const char* row =
          row_address(place, work->slots, head, job->row + tile->first + cursor.token, &faults);
      float values[4] = {0};
      if (row && place->dtype == BFLOAT16)  // With the type known, the four loads overlap.
        EACH_CHANNEL(i) values[i] = load_value(row + offsets[i], BFLOAT16);
      else if (row)
        EACH_CHANNEL_SELDOM(i) values[i] = load_value(row + offsets[i], place->dtype);
      const float unit = peak_of(sizes[cursor.token]) / SMALL_ROW_UNITS;
      EACH_CHANNEL_SELDOM(i) {
        const float units = fminf(fmaxf(values[i] / unit, -SMALL_ROW_UNITS), SMALL_ROW_UNITS);
        word |= ((int32_t)rintf(units) & 255u) << 8 * i;
      }
      trailer->rows[cursor.unit_at + cursor.offset] = word & present;
      if (cursor.offset == 1) trailer->rows[cursor.unit_at] = bits_of(unit);
    }
  }
}

// Writes all of the trailer but its footer, at the end of `out`. `moments` are the tile's. Gives 0
// if less than `spare` bytes of the room would be left.
INLINE int mark_rows(Trailer* trailer, const Tkv2Work* work, const Tile* tile,
                     const Tkv2Moments* moments, const Place* place, uint8_t* out, uint32_t room,
                     uint32_t spare) {
  const float max_limit = TKV2_SMALL_PERCENT / 100.0f * work->summaries[tile->job->summary].spread;
  const int may_be_small = moments->min_size < max_limit && !work->setting.lossless;
  if (!may_be_small && !moments->has_zeros) return 1;
  if (sizeof(Footer) + 2 * mask_bytes(tile) + spare > room) return 0;
  uint32_t bytes = sizeof(Footer);
  uint32_t* mask = (uint32_t*)(out + room - bytes - mask_bytes(tile));
  const Tkv2Table header = *(const Tkv2Table*)(work->bytes + tile->job->table);
  if (may_be_small && header.mode <= TKV2_LATTICE &&
      find_marks(work, tile, header.step, tile->first ? 0 : header.extra, mask)) {
    trailer->small = mask, trailer->footer.has_small = 1;
    bytes += mask_bytes(tile), mask -= mask_bytes(tile) / 4;
  }
  if (moments->has_zeros && find_marks(work, tile, 0, 0, mask)) {
    trailer->zeros = mask, trailer->footer.has_zeros = 1;
    bytes += mask_bytes(tile);
  }
  if (!trailer->small && !trailer->zeros) return 1;
  const uint32_t words = trailer->small ? small_row_words(tile, trailer->small, heads_in(tile)) : 0;
  bytes += 4 * words;
  if (padded(bytes) + spare > room) return 0;
  trailer->footer.bytes = padded(bytes), trailer->rows = (uint32_t*)(out + room - padded(bytes));
  if (bytes % 8) ONE_LANE trailer->rows[words] = 0;
  if (trailer->small) write_small_rows(work, tile, place, trailer);
  // Without this, the GPU's compiler takes the lanes for diverged in all the loops that follow.
  sync_lanes();
  return 1;
}
