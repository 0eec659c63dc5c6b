// Reads a cache's rows as f32.
#include <stdlib.h>

#include "api.h"
#include "common/rope.h"
#include "common/rows.h"

INLINE void gather_row(const char* row, int64_t stride, uint32_t dtype, const Pair* pairs,
                       int64_t count, float* out) {
  for (int64_t i = 0; i < count; i++) {
    out[i] = load_element(row + pairs[i].first * stride, dtype);
    out[count + i] = pairs[i].second < 0 ? 0 : load_element(row + pairs[i].second * stride, dtype);
  }
}

int gather_rows(const Place* place, SlotMap slots, const Pair* pairs, int64_t pair_count,
                int64_t start, int64_t heads, int64_t tokens, float* out) {
  int64_t turning = pair_count;
  while (turning && !pairs[turning - 1].frequency) turning--;
  Turn* turns = malloc((turning + 1) * sizeof(Turn));
  if (!turns) return NO_MEMORY;
  uint32_t faults = 0;
  for (int64_t t = 0; t < tokens; t++) {
    for (int64_t i = 0; i < turning; i++) turns[i] = turn_at(pairs[i].frequency, start + t);
    for (int64_t head = 0; head < heads; head++) {
      const char* row = row_address(place, slots, head_address(place, head), t, &faults);
      if (!row) return free(turns), DAMAGED;
      float* y = out + (head * tokens + t) * 2 * pair_count;
      if (place->dtype == BFLOAT16)  // the usual type gets a loop of its own
        gather_row(row, place->channel_stride, BFLOAT16, pairs, pair_count, y);
      else
        gather_row(row, place->channel_stride, place->dtype, pairs, pair_count, y);
      for (int64_t i = 0; i < turning; i++)
        rotate(y + i, y + pair_count + i, turns[i].cos, -turns[i].sin);
    }
  }
  free(turns);
  return DONE;
}
