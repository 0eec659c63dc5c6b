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

// Keeps the channels that stand out from the rest, a little shrunk, and sets the others to 0.
INLINE void keep_large_channels(Vector& v) {
  // A float's upper bits grow with its logarithm, so their mean is a geometric mean. The sums are
  // small integers, and so exact in any order.
  float total = 0, count = 0;
  EACH_BLOCK(i) {
    const uint32_t upper = bits_of(fabsf(v.x[i])) >> 16;
    total += upper, count += upper != 0;
  }
  const uint32_t mean = warp_sum(total) / fmaxf(warp_sum(count), 1);
  const float threshold = LARGE_CHANNEL * float_of(mean << 16);
  EACH_BLOCK(i) v.x[i] = fabsf(v.x[i]) > threshold ? v.x[i] - threshold * threshold / v.x[i] : 0;
}

// Returns a vector as an anchor: rotated, and rounded to fp16. It is 0 if fp16 cannot hold it.
INLINE Vector anchor_of(Vector v) {
  hadamard(v);
  const bool fits = all_within(v, FP16_MAX);
  EACH_BLOCK(i) v.x[i] = fits ? from_half(to_half(v.x[i])) : 0;
  return v;
}

// Subtracts from a rotated key the multiple of the anchor that leaves the least, and notes that
// gain in the page's header.
INLINE void subtract_anchor(Vector& key, const Vector& anchor, uint8_t* header, int position) {
  float along = 0, norm = 0;
  EACH_BLOCK(i) along += key.x[i] * anchor.x[i], norm += anchor.x[i] * anchor.x[i];
  // Without an anchor this is NaN, which fmaxf makes 0.
  const float gain = fminf(fmaxf(rintf(warp_sum(along) / warp_sum(norm) * UNIT_GAIN), 0), 255);
  if (LANE == 0) header[GAINS_AT + position % PAGE_TOKENS] = gain;
  EACH_BLOCK(i) key.x[i] -= gain / UNIT_GAIN * anchor.x[i];
}

INLINE void add_anchor(Vector& key, const uint8_t* header, int position) {
  const float gain = header[GAINS_AT + position % PAGE_TOKENS];
  EACH_HELD(i, c) key.x[i] += gain / UNIT_GAIN * from_half(((const uint16_t*)header)[c]);
}
