// TKV1's adaptive binary model.
#pragma once
#include "common/portable.h"

// A model is `fast | slow << 16`. The format clamps p to [32, 65504], but the clamp never acts:
// `fast` stays within [15, 65520] and `slow` within [64, 65472], so p is within [39, 65496].
INLINE uint32_t chance_of_zero(uint32_t model) {
  return 65536 - (((model & 0xffff) + (model >> 16)) >> 1);
}

// Updates both counters at once. After a one they move up by a share of 65535 - counter, which is
// the same as moving their complements down.
INLINE uint32_t adapted(uint32_t model, uint32_t bit) {
  const uint32_t flip = -bit, counters = model ^ flip;
  return (counters - ((counters >> 4 & 0xfff) | (counters >> 7 & 0x1ff0000))) ^ flip;
}
