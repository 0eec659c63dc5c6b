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
#ifdef __CUDA_ARCH__
  uint32_t doubled;  // One instruction takes both halves from 2 * 65536 + 1: the bytes are -1, -1.
  asm("dp2a.lo.u32.s32 %0, %1, 0xffff, 131073;" : "=r"(doubled) : "r"(model));
  return doubled >> 1;
#else
  return 65536 - (((model & 0xffff) + (model >> 16)) >> 1);
#endif
}

// A zero takes `counter >> shift` from a counter. A one adds `(65535 - counter) >> shift`, which is
// `65535 >> shift` less that same amount. So a one does what a zero does, and then adds this.
#define MODEL_RISE (65535 >> 4 | 65535 >> 7 << 16)

// Updates both counters at once.
INLINE uint32_t update_model(uint32_t model, uint32_t bit) {
  return model - (model >> 4 & 0xfff) - (model >> 23 << 16) + choose(bit, MODEL_RISE, 0);
}

// Renormalising shifts a range by its leading zero bytes, of which there are at most two.
INLINE uint32_t renormalising_shift(uint32_t range) {
#ifdef V_CMP
  return range < RANGE_MIN ? (range < 65536 ? 16 : 8) : 0;
#endif
  return leading_zeros(range) & 24;
}
