// The adaptive model of TKV1's binary arithmetic coder (docs/formats/tkv1.md).
//
// A model estimates the probability of a one, in 65536ths, as the mean of two 16-bit counters. It
// is stored as `fast | slow << 16`. After each bit, `fast` moves 1/16 of the way towards that bit,
// and `slow` moves 1/128. The range coder is LZMA's: a zero takes the lower part of the range.
#pragma once
#include "tkv1/bits.h"

#define PROBABILITY_HALF 32768  // that of a bypass bit, which has no model
#define RANGE_MIN (1u << 24)    // below this, the coder renormalises by shifting a byte through

// The format clamps the probability to [32, 65504], but the clamp never acts: `fast` stays within
// [15, 65520] and `slow` within [64, 65472], so their mean is within [39, 65496].
INLINE uint32_t probability_of_zero(uint32_t model) {
  return less_halves(2 * 65536 + 1, model) >> 1;
}

// A one adds `(65535 - counter) >> shift` to a counter. A zero takes `counter >> shift` from it,
// which is the same as doing what a one does, and then taking `65535 >> shift`.
#define MODEL_FALL (65535 >> 4 | 65535 >> 7 << 16)

// Updates both counters at once.
INLINE uint32_t update_model(uint32_t model, uint32_t bit) {
  uint32_t updated = model;
  ADD_COMPLEMENT(updated, model, 0x0000fff0, 4);
  ADD_COMPLEMENT(updated, model, 0xff800000, 7);
  subtract_if(!bit, &updated, MODEL_FALL);
  return updated;
}

// Renormalising shifts a range by its leading zero bytes. After an adaptive bit there are at most
// two, and after a bypass bit at most one.
INLINE uint32_t renormalising_shift(uint32_t range) { return leading_zeros(range) & 24; }
INLINE uint32_t bypass_shift(uint32_t range) { return choose(range < RANGE_MIN, 8, 0); }

// An adaptive bit narrows the range by a factor of under 2^10.8, and a bypass bit by about 2. So a
// "burst" of up to two of each kind, or of a residual's 22 bypass bits, shifts it by at most this
// many bits.
#define BURST_BITS 24
