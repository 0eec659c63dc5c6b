// The PTX instructions that attention needs, and reductions over a warp.
//
// NVRTC has no cuda_fp16.h, so an fp16 number is a uint16_t here, and a "half2" is two of them in a
// uint32_t. Reference: tests/support/emulator/device.h has a plain C++ twin of each instruction.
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
INLINE uint32_t to_half2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
INLINE uint32_t splat_half2(uint16_t half) {
  uint32_t pair;
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(half));
  return pair;
}
INLINE uint32_t sub_half2(uint32_t a, uint32_t b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE uint32_t mul_half2(uint32_t a, uint32_t b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
INLINE uint32_t fma_half2(uint32_t a, uint32_t b, uint32_t c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
// Computes (word & mask) | fill in one instruction. 0xea is that expression's truth table.
INLINE uint32_t and_or(uint32_t word, uint32_t mask, uint32_t fill) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(fill));
  return word;
}
INLINE float fast_exp2(float exponent) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
  return exponent;
}

// Computes c += a·b on the tensor cores, for a [16, 16] and b [16, 8] in fp16. The operands are MMA
// fragments, spread over the warp. Lane 4g + t holds rows g and g + 8 of a and c, and column g of
// b. Along the inner axis it holds 2t, 2t + 1, 2t + 8 and 2t + 9; of c, columns 2t and 2t + 1.
INLINE void mma_m16n8k16(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// Starts to copy 16 aligned bytes to shared memory. The copy joins the next group to be committed.
INLINE void cp_async_16(void* shared, const void* global) {
  asm volatile(
      "cp.async.cg.shared.global [%0], [%1], 16;" ::"r"((uint32_t)__cvta_generic_to_shared(shared)),
      "l"(global)
      : "memory");
}
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits until at most the PENDING newest of this thread's groups are still under way.
template <int PENDING>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

#endif

#define ALL_LANES 0xffffffffu
#define MINUS_INFINITY float_of(0xff800000u)
#define QUIET_NAN float_of(0x7fc00000u)
constexpr int FP16_MAX = 65504;
constexpr uint16_t FP16_NAN = 0x7e00;
constexpr float LOG2_E = 1.44269504f;

INLINE float from_bfloat(uint16_t bits) { return float_of((uint32_t)bits << 16); }

// These butterfly reductions cover each aligned run of LANES lanes, which all get the same bits.
template <int LANES = 32>
INLINE float warp_max(float x) {
  UNROLL for (int d = 1; d < LANES; d *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, d));
  return x;
}
template <int LANES = 32>
INLINE float warp_sum(float x) {
  UNROLL for (int d = 1; d < LANES; d *= 2) x += __shfl_xor_sync(ALL_LANES, x, d);
  return x;
}
