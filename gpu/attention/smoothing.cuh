// Smoothing, which keeps a few large channels from setting the scale of all the others.
// Reference: kvcodec/attention/smoothing.py, whose bits these functions match, and which explains
// it.
//
// All 32 lanes must call each function together.
#pragma once
#include "attention/vector.cuh"

// Applies the orthonormal Hadamard rotation, which is its own inverse, to runs of the largest power
// of two that divides DIM. The first butterflies cross lanes, and the rest stay in each lane.
INLINE void hadamard(Vector& v) {
  constexpr int size = DIM & -DIM;
  UNROLL for (int distance = 1; distance < MIN(size, 32); distance *= 2) {
    EACH_BLOCK(i) {
      const float other = __shfl_xor_sync(ALL_LANES, v.x[i], distance);
      v.x[i] = LANE & distance ? other - v.x[i] : v.x[i] + other;
    }
  }
  UNROLL for (int distance = 1; distance < size / 32; distance *= 2) {
    EACH_BLOCK(i) {
      if (i & distance) continue;
      const float a = v.x[i], b = v.x[i | distance];
      v.x[i] = a + b, v.x[i | distance] = a - b;
    }
  }
  const float norm = sqrtf(1.0f / size);
  EACH_BLOCK(i) v.x[i] *= norm;
}

// Returns the anchor of a page that begins with this key: rotated, and rounded to fp16. It is 0 if
// fp16 cannot hold it.
INLINE Vector anchor_of(Vector key) {
  // A float's upper bits grow with its logarithm, so their mean is a geometric mean. The sums are
  // small integers, and so exact in any order.
  float total = 0, count = 0;
  EACH_BLOCK(i) {
    const uint32_t upper = bits_of(fabsf(key.x[i])) >> 16;
    total += upper, count += upper != 0;
  }
  const uint32_t mean = warp_sum(total) / fmaxf(warp_sum(count), 1);
  const float threshold = ANCHOR_THRESHOLD * float_of(mean << 16);
  const bool finite = all_within(key, FP16_MAX);
  EACH_BLOCK(i) {
    const float x = key.x[i];
    key.x[i] = fabsf(x) > threshold ? x - threshold * threshold / x : 0;
  }
  hadamard(key);
  const bool fits = finite & all_within(key, FP16_MAX);
  EACH_BLOCK(i) key.x[i] = fits ? from_half(to_half(key.x[i])) : 0;
  return key;
}
