// RoPE in f32, with the same bits in C and CUDA because it calls no library's sine or cosine.
// The reference is `Rope.rotate`, in f64.
#pragma once
#include "common/portable.h"

typedef struct {
  float cos, sin;
} Rotation;

#define RADIANS_PER_PHASE 1.4629180792671596e-9f  // 2 pi / 2^32

// Gives the angle of a pair at `position`, in 2^-32 revolutions. As an f32, it would be off by 0.03
// at position 1,000,000. In 2^-64 revolutions it is exact, and the product wraps once a revolution.
INLINE uint32_t phase_at(uint64_t frequency, uint64_t position) {
  return (uint32_t)(frequency * position >> 32);
}

INLINE Rotation rotation_by(uint32_t phase) {
  // The angle is the nearest multiple of pi / 2, plus x.
  const uint32_t quadrant = (phase + (1u << 29)) >> 30;
  const float x = (float)(int32_t)(phase - (quadrant << 30)) * RADIANS_PER_PHASE;
  const float xx = x * x;  // |x| <= pi / 4, where these Taylor series are good to 3e-8
  const float s =
      x + x * xx * (-1.0f / 6 + xx * (1.0f / 120 + xx * (-1.0f / 5040 + xx * (1.0f / 362880))));
  const float c = 1 + xx * (-0.5f + xx * (1.0f / 24 + xx * (-1.0f / 720 + xx * (1.0f / 40320))));
  // Quadrants 0 to 3 give (c, s), (-s, c), (-c, -s) and (s, -c). XOR swaps and negates them
  // without a branch.
  const uint32_t swap = (bits_of(s) ^ bits_of(c)) & -(quadrant & 1);
  const Rotation rotation = {float_of(bits_of(c) ^ swap ^ (quadrant + 1) >> 1 << 31),
                             float_of(bits_of(s) ^ swap ^ quadrant >> 1 << 31)};
  return rotation;
}

INLINE Rotation rotation_at(uint64_t frequency, uint64_t position) {
  return rotation_by(phase_at(frequency, position));
}

INLINE void rotate(float* a, float* b, float cos, float sin) {
  const float first = *a * cos - *b * sin;
  *b = *b * cos + *a * sin;
  *a = first;
}
