// Reads a cache's rows for TKV1's encoder: all of them as f32 with RoPE undone, and the small ones
// as they are. api.h gives the layouts. The reference is torch's indexing followed by
// `Rope.rotate`.
#include <stdlib.h>

#include "api.h"
#include "tkv1/source.h"

#define ROWS_AT_ONCE 64      // Few rows are small, so so many are first counted in vectors.
#define PREFETCH_BYTES 4096  // A survey that a GPU has just written is in no cache.

// Gives whether any of the rows is below the limit, and counts those that are not zero.
INLINE int count_rows(const uint16_t* peaks, const uint16_t* sizes, int64_t count, int64_t stride,
                      uint16_t limit, int64_t* nonzero) {
  uint16_t live = 0, below = 0;
  for (int64_t t = 0; t < count; t++) {
    live += peaks[t * stride] != 0;
    below += sizes[t * stride] < limit;  // Sizes are ordered like their bits.
  }
  *nonzero += live;
  return below;
}

int64_t list_small_rows(const uint16_t* peaks, const uint16_t* sizes, const float* limits,
                        int64_t heads, int64_t tokens, int64_t head_stride, int64_t stride,
                        SmallCandidate* found, int64_t* nonzero) {
  int64_t total = *nonzero = 0;
  for (int64_t head = 0; head < heads; head++) {
    const uint16_t limit = bits_of(limits[head]) >> 16;
    for (int64_t first = 0; first < tokens; first += ROWS_AT_ONCE) {
      const int64_t at = head * head_stride + first * stride;
      const int64_t count = MIN(tokens - first, ROWS_AT_ONCE);
      const uint16_t *peak = peaks + at, *size = sizes + at;
      for (int line = 0; line < 4; line++)
        __builtin_prefetch((char*)((uintptr_t)peak + PREFETCH_BYTES + 64 * line));
      const int is_usual = count == ROWS_AT_ONCE && stride == 2 && size == peak + 1;
      if (!(is_usual ? count_rows(peak, peak + 1, ROWS_AT_ONCE, 2, limit, nonzero)
                     : count_rows(peak, size, count, stride, limit, nonzero)))
        continue;
      for (int64_t t = first; t < first + count; t++, peak += stride, size += stride)
        if (*size < limit && *peak)
          found[total++] =
              (SmallCandidate){head, t, element_to_value(*size, BFLOAT16) / limits[head], *peak};
    }
  }
  return total;
}

void read_small_rows(const SmallRow* rows, int64_t count, const Place* place, SlotMap slots,
                     int8_t* multiples) {
  for (int64_t i = 0; i < count; i++) read_small_row(rows + i, place, slots, multiples, 0, 1);
}

// Tells whether the pairs are two runs of adjacent channels.
static int is_two_runs(const Pair* pairs, int64_t count) {
  for (int64_t i = 0; i < count; i++)
    if (pairs[i].first != pairs->first + i || pairs[i].second != pairs->second + i) return 0;
  return pairs->second >= 0;
}

// The compiler makes vectors of these loops, where `dtype` is a constant.
INLINE void gather_runs(const char* row, uint32_t dtype, const Pair* pairs, int64_t count,
                        float* restrict out) {
  const int64_t item = element_bits(dtype) / 8;
  const char *first = row + pairs->first * item, *second = row + pairs->second * item;
  for (int64_t i = 0; i < count; i++) out[i] = load_value(first + i * item, dtype);
  for (int64_t i = 0; i < count; i++) out[count + i] = load_value(second + i * item, dtype);
}

INLINE void gather_pairs(const char* row, const Place* place, uint32_t dtype, const Pair* pairs,
                         int64_t count, float* restrict out) {
  for (int64_t i = 0; i < count; i++) {
    uint32_t first, second;
    load_pair(row, place, dtype, pairs[i], &first, &second);
    out[i] = element_to_value(first, dtype), out[count + i] = element_to_value(second, dtype);
  }
}

// The usual types and layouts get loops of their own.
static void gather_row(const char* row, const Place* place, int in_runs, const Pair* pairs,
                       int64_t count, float* out) {
  if (in_runs && place->dtype == BFLOAT16)
    gather_runs(row, BFLOAT16, pairs, count, out);
  else if (in_runs && place->dtype == FLOAT32)
    gather_runs(row, FLOAT32, pairs, count, out);
  else if (place->dtype == BFLOAT16)
    gather_pairs(row, place, BFLOAT16, pairs, count, out);
  else if (place->dtype == FLOAT16)
    gather_pairs(row, place, FLOAT16, pairs, count, out);
  else
    gather_pairs(row, place, place->dtype, pairs, count, out);
}

int gather_rows(const Place* place, SlotMap slots, const Pair* pairs, int64_t pair_count,
                int64_t start, int64_t heads, int64_t tokens, float* out) {
  int64_t rotated = pair_count;  // with partial RoPE, the pairs after these are left alone
  while (rotated && !pairs[rotated - 1].frequency) rotated--;
  float* cosines = malloc((2 * rotated + 1) * sizeof(float));
  if (!cosines) return NO_MEMORY;
  float* sines = cosines + rotated;
  const int in_runs =
      8 * place->channel_stride == element_bits(place->dtype) && is_two_runs(pairs, pair_count);
  uint32_t faults = 0;
  for (int64_t t = 0; t < tokens; t++) {
    for (int64_t i = 0; i < rotated; i++) {
      const Rotation rotation = rotation_at(pairs[i].frequency, start + t);
      cosines[i] = rotation.cos, sines[i] = -rotation.sin;
    }
    for (int64_t head = 0; head < heads; head++) {
      const char* row = row_address(place, slots, head_address(place, head), t, &faults);
      if (!row) return free(cosines), DAMAGED;
      float* y = out + (head * tokens + t) * 2 * pair_count;
      gather_row(row, place, in_runs, pairs, pair_count, y);
      for (int64_t i = 0; i < rotated; i++) rotate(y + i, y + pair_count + i, cosines[i], sines[i]);
    }
  }
  free(cosines);
  return DONE;
}
