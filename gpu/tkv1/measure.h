// Measures one pair of one head for the channel statistics, as a CUDA thread or in C.
//
// The format fixes the order of the sums, so a thread walks all tokens, twice. Neighbouring threads
// read neighbouring channels. The reference is `tkv1_sums` in native/tkv1_statistics.c.
#pragma once
#include "tkv1/source.h"

#define TOKENS_AT_ONCE 16  // A GPU has few such threads, so each needs many loads in flight.

typedef struct {
  const Tkv1Array* array;
  const Place* place;
  SlotMap slots;
  char* head;
  Pair pair;
} PairSource;

// Reads TOKENS_AT_ONCE tokens from `first` on. Those past the end repeat the last.
INLINE void read_tokens(const PairSource* from, uint32_t dtype, uint32_t first,
                        float values[2][TOKENS_AT_ONCE]) {
  const char* rows[TOKENS_AT_ONCE];
  uint32_t elements[2][TOKENS_AT_ONCE];
  const uint32_t left = from->array->tokens - 1 - first;
#ifdef __CUDA_ARCH__
  // The warp's threads may be in different heads, but they share the rows' offsets in a head.
  const uint32_t own = first + MIN(threadIdx.x % TOKENS_AT_ONCE, left);
  const int64_t offset = source_row(from->place, from->slots, from->head, own) - from->head;
  UNROLL for (int i = 0; i < TOKENS_AT_ONCE; i++) rows[i] =
      from->head + __shfl_sync(0xffffffff, offset, i);
#else
  for (uint32_t i = 0; i < TOKENS_AT_ONCE; i++)
    rows[i] = source_row(from->place, from->slots, from->head, first + MIN(i, left));
#endif
  UNROLL for (int i = 0; i < TOKENS_AT_ONCE; i++)
      load_pair(rows[i], from->place, dtype, from->pair, elements[0] + i, elements[1] + i);
  UNROLL for (int i = 0; i < TOKENS_AT_ONCE; i++) {
    UNROLL for (int c = 0; c < 2; c++) values[c][i] = source_value(elements[c][i], dtype);
  }
  if (from->array->rope) {
    const uint64_t position = (uint64_t)from->array->start + first;
    UNROLL for (uint32_t i = 0; i < TOKENS_AT_ONCE; i++)
        unrotate(values[0] + i, values[1] + i, from->pair.frequency, position + i);
  }
}

typedef struct {
  double mean, c0, c1, peak;
} ChannelMoments;

INLINE void measure_tokens(const PairSource* from, uint32_t dtype, ChannelMoments moments[2]) {
  const uint32_t tokens = from->array->tokens;
  float values[2][TOKENS_AT_ONCE], peak[2] = {0, 0};
  double mean[2] = {0, 0}, c0[2] = {0, 0}, c1[2] = {0, 0}, last[2] = {0, 0};
  for (uint64_t first = 0; first < tokens; first += TOKENS_AT_ONCE) {
    read_tokens(from, dtype, first, values);
    const uint32_t left = tokens - first;
    UNROLL for (uint32_t i = 0; i < TOKENS_AT_ONCE; i++) UNROLL for (int c = 0; c < 2; c++) {
      const float value = i < left ? values[c][i] : 0;
      mean[c] += value, peak[c] = fmaxf(peak[c], fabsf(value));
    }
  }
  UNROLL for (int c = 0; c < 2; c++) mean[c] /= tokens;
  for (uint64_t first = 0; first < tokens; first += TOKENS_AT_ONCE) {
    read_tokens(from, dtype, first, values);
    const uint32_t left = tokens - first;
    UNROLL for (uint32_t i = 0; i < TOKENS_AT_ONCE; i++) UNROLL for (int c = 0; c < 2; c++) {
      const double deviation = i < left ? values[c][i] - mean[c] : 0;
      c0[c] += deviation * deviation;
      c1[c] += deviation * last[c];
      last[c] = deviation;
    }
  }
  UNROLL for (int c = 0; c < 2; c++) {
    const ChannelMoments measured = {mean[c], c0[c], c1[c], peak[c]};
    moments[c] = measured;
  }
}

// Measures pair `number` of an array, counted through its heads. On a GPU whole warps must make the
// call, so a number beyond the last repeats that one's work, and stores nothing.
INLINE void measure_pair(const Tkv1MeasureLaunch* launch, const Tkv1Array* array,
                         const Place* place, uint32_t number) {
  const uint32_t count = array->heads * array->pair_count, own = MIN(number, count - 1);
  const uint32_t head = own / array->pair_count, pair = own % array->pair_count;
  const PairSource from = {array, place, launch->sources.slots, head_address(place, head),
                           launch->sources.pairs[array->pairs + pair]};
  ChannelMoments moments[2];
  if (place->dtype == BFLOAT16)  // The usual types get loops of their own.
    measure_tokens(&from, BFLOAT16, moments);
  else if (place->dtype == FLOAT16)
    measure_tokens(&from, FLOAT16, moments);
  else
    measure_tokens(&from, place->dtype, moments);
  if (number >= count) return;
  UNROLL for (int c = 0; c < 2; c++) {
    const uint64_t j = array->first_channel + (2 * head + c) * array->pair_count + pair;
    launch->moments.mean[j] = moments[c].mean, launch->moments.peak[j] = moments[c].peak;
    launch->moments.c0[j] = moments[c].c0, launch->moments.c1[j] = moments[c].c1;
  }
}
