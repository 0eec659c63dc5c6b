// RoPE in f32, with the same bits in C and CUDA. The reference is `Rope.rotate`, in f64.
#pragma once
#include "common/portable.h"

typedef struct {
  float cos, sin;
} Turn;

// An f32 angle is off by 0.03 at position 1,000,000. Counted in 2^-64 turns it is exact, and whole
// turns drop out of the product by themselves.
INLINE Turn turn_at(uint64_t frequency, uint64_t position) {
  const uint32_t phase = (uint32_t)(frequency * position >> 32);
  const uint32_t quadrant = (phase + (1u << 29)) >> 30;
  const float x =
      (float)(int32_t)(phase - (quadrant << 30)) * 1.4629180792671596e-9f;  // 2 pi / 2^32
  const float xx = x * x;  // |x| <= pi / 4, where these Taylor series are good to 3e-8
  const float s =
      x + x * xx * (-1.0f / 6 + xx * (1.0f / 120 + xx * (-1.0f / 5040 + xx * (1.0f / 362880))));
  const float c = 1 + xx * (-0.5f + xx * (1.0f / 24 + xx * (-1.0f / 720 + xx * (1.0f / 40320))));
  const uint32_t swap = (bits_of(s) ^ bits_of(c)) & -(quadrant & 1);
  const Turn turn = {float_of(bits_of(c) ^ swap ^ (quadrant + 1) >> 1 << 31),
                     float_of(bits_of(s) ^ swap ^ quadrant >> 1 << 31)};
  return turn;
}

INLINE void rotate(float* a, float* b, float cos, float sin) {
  const float first = *a * cos - *b * sin;
  *b = *b * cos + *a * sin;
  *a = first;
}
