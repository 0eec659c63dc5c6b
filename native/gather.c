// Reads a cache's rows for TKV1's encoder: all of them as f32 with RoPE undone, and the small ones
// as they are. api.h gives the layouts. The reference is torch's indexing followed by `Rope.rotate`.
#include <stdlib.h>

#include "api.h"
#include "tkv1/source.h"

#define ROWS_AT_ONCE 64  // Few rows are small, so so many are first counted in vectors.

INLINE int64_t find_in_head(const uint16_t* peaks, const uint16_t* sizes, int64_t tokens,
                            int64_t stride, uint16_t limit, int64_t first_row, int64_t* found,
                            int64_t* nonzero) {
  int64_t count = 0;
  for (int64_t first = 0; first < tokens; first += ROWS_AT_ONCE) {
    const int64_t end = MIN(first + ROWS_AT_ONCE, tokens);
    uint16_t live = 0, below = 0;
    for (int64_t t = first; t < end; t++)
      live += peaks[t * stride] != 0, below += sizes[t * stride] < limit;  // ordered like their bits
    *nonzero += live;
    for (int64_t t = first; below && t < end; t++)
      if (sizes[t * stride] < limit && peaks[t * stride]) found[count++] = first_row + t;
  }
  return count;
}

int64_t list_small_rows(const RowSizes* rows, const float* limits, int64_t* found, int64_t* nonzero) {
  int64_t count = *nonzero = 0;
  for (int64_t head = 0; head < rows->heads; head++) {
    const uint16_t *peaks = rows->peaks + head * rows->head_stride,
                   *sizes = rows->sizes + head * rows->head_stride;
    const uint16_t limit = bits_of(limits[head]) >> 16;
    const int64_t tokens = rows->tokens, first = head * tokens;
    if (rows->stride == 2 && sizes == peaks + 1)  // The usual layout gets a loop of its own.
      count += find_in_head(peaks, peaks + 1, tokens, 2, limit, first, found + count, nonzero);
    else
      count += find_in_head(peaks, sizes, tokens, rows->stride, limit, first, found + count, nonzero);
  }
  return count;
}

void read_small_rows(const SmallRow* rows, int64_t count, const Place* place, SlotMap slots,
                     int8_t* multiples) {
  for (int64_t i = 0; i < count; i++) read_small_row(rows + i, place, slots, multiples, 0, 1);
}

INLINE void gather_row(const char* row, int64_t stride, uint32_t dtype, const Pair* pairs,
                       int64_t count, float* out) {
  for (int64_t i = 0; i < count; i++) {
    out[i] = load_value(row + pairs[i].first * stride, dtype);
    out[count + i] = pairs[i].second < 0 ? 0 : load_value(row + pairs[i].second * stride, dtype);
  }
}

int gather_rows(const Place* place, SlotMap slots, const Pair* pairs, int64_t pair_count,
                int64_t start, int64_t heads, int64_t tokens, float* out) {
  int64_t rotated = pair_count;  // with partial RoPE, the pairs after these are left alone
  while (rotated && !pairs[rotated - 1].frequency) rotated--;
  Rotation* rotations = malloc((rotated + 1) * sizeof(Rotation));
  if (!rotations) return NO_MEMORY;
  uint32_t faults = 0;
  for (int64_t t = 0; t < tokens; t++) {
    for (int64_t i = 0; i < rotated; i++) rotations[i] = rotation_at(pairs[i].frequency, start + t);
    for (int64_t head = 0; head < heads; head++) {
      const char* row = row_address(place, slots, head_address(place, head), t, &faults);
      if (!row) return free(rotations), DAMAGED;
      float* y = out + (head * tokens + t) * 2 * pair_count;
      if (place->dtype == BFLOAT16)  // the usual type gets a loop of its own
        gather_row(row, place->channel_stride, BFLOAT16, pairs, pair_count, y);
      else
        gather_row(row, place->channel_stride, place->dtype, pairs, pair_count, y);
      for (int64_t i = 0; i < rotated; i++)
        rotate(y + i, y + pair_count + i, rotations[i].cos, -rotations[i].sin);
    }
  }
  free(rotations);
  return DONE;
}
