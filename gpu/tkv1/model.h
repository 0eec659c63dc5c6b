// The adaptive model of TKV1's binary arithmetic coder (docs/formats/tkv1.md).
//
// A model estimates the probability of a one, in 65536ths, as the mean of two 16-bit counters. It
// is stored as `fast | slow << 16`. After each bit, `fast` moves 1/16 of the way towards that bit,
// and `slow` moves 1/128. The range coder is LZMA's: a zero takes the lower part of the range.
#pragma once
#include "common/portable.h"

#define PROBABILITY_HALF 32768  // that of a bypass bit, which has no model
#define RANGE_MIN (1u << 24)    // below this, the coder renormalises by shifting a byte through

// The format clamps the probability to [32, 65504], but the clamp never acts: `fast` stays within
// [15, 65520] and `slow` within [64, 65472], so their mean is within [39, 65496].
INLINE uint32_t probability_of_zero(uint32_t model) {
  return 65536 - (((model & 0xffff) + (model >> 16)) >> 1);
}

// Updates both counters at once. After a one they move up by a share of 65535 - counter, which is
// the same as moving their complements down. The masks keep each shifted counter in its half.
INLINE uint32_t update_model(uint32_t model, uint32_t bit) {
  const uint32_t flip = -bit, counters = model ^ flip;
  return (counters - ((counters >> 4 & 0xfff) | (counters >> 7 & 0x1ff0000))) ^ flip;
}
