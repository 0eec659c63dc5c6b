// Reads a cache's rows as f32, with RoPE undone, for TKV1's encoder. api.h gives the layout.
// The reference is torch's indexing followed by `Rope.rotate`.
#include <stdlib.h>

#include "api.h"
#include "common/rope.h"
#include "common/rows.h"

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
