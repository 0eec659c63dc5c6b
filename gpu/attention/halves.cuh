// The PTX that attention needs. A "pair" is two fp16 in a word. tests/support/emulator has plain
// twins.
#pragma once
#include "common/portable.h"

#ifdef __CUDACC__

#define SHARED_BYTES(name) extern __shared__ __align__(16) uint8_t name[]

INLINE float from_half(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
INLINE uint16_t to_half(float value) {
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
INLINE uint16_t to_bfloat(float value) {
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
INLINE uint32_t to_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE uint32_t twice(uint16_t half) {
  uint32_t pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}
INLINE uint32_t pair_subtract(uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE uint32_t pair_multiply(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE uint32_t pair_fma(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// (word & mask) | fill, in one instruction.
INLINE uint32_t mask_and_fill(uint32_t word, uint32_t mask, uint32_t fill) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(fill));
  return word;
}
INLINE float power_of_two(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// c += a·b for a [16, 16] and b [16, 8]. Lane 4g + t holds rows g and g + 8 of a and c, and
// column g of b; along the inner axis, 2t, 2t + 1 and those plus 8; and columns 2t, 2t + 1 of c.
INLINE void multiply_add(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Copies 16 bytes to shared memory in the background, as part of the open group.
INLINE void fetch(void* shared, const void* global) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint32_t)__cvta_generic_to_shared(shared)),
      "l"(global)
      : "memory");
}
INLINE void close_fetches() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int LEFT_OPEN>
INLINE void await_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(LEFT_OPEN) : "memory");
}

#endif

#define ALL_LANES 0xffffffffu
#define MINUS_INFINITY float_of(0xff800000u)

INLINE float from_bfloat(uint16_t bits) { return float_of((uint32_t)bits << 16); }

// Over each aligned run of `LANES` lanes. They all get the same bits.
template <int LANES = 32>
INLINE float lanes_max(float x) {
  UNROLL for (int d = 1; d < LANES; d *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, d));
  return x;
}
template <int LANES = 32>
INLINE float lanes_sum(float x) {
  UNROLL for (int d = 1; d < LANES; d *= 2) x += __shfl_xor_sync(ALL_LANES, x, d);
  return x;
}
