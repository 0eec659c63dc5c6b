// Small operations on words that TKV1's coders need as single instructions, in C and in CUDA.
#pragma once
#include "common/portable.h"

#ifdef __CUDA_ARCH__

// Keeps a loop that is seldom entered as a branch. As predicated instructions, every thread would
// pay for it.
#define KEEP_BRANCH(word) asm volatile("" : "+r"(word))

// Gives `a` if the flag is 1, and `b` if it is 0.
INLINE uint32_t choose(uint32_t flag, uint32_t a, uint32_t b) { return flag ? a : b; }
INLINE uint32_t swap_bytes(uint32_t word) { return __byte_perm(word, 0, 0x0123); }

// Shifts `high` left by under 32 bits, and fills it up from the top of `low`.
INLINE uint32_t funnel_left(uint32_t high, uint32_t low, uint32_t bits) {
  return __funnelshift_l(low, high, bits);
}

// The word is not 0. `__clz` would take a second instruction to allow for that.
INLINE uint32_t leading_zeros(uint32_t word) {
  uint32_t zeros;
  asm("bfind.shiftamt.u32 %0, %1;" : "=r"(zeros) : "r"(word));
  return zeros;
}

// Adds to the number of 96 bits that `high` and `low` make.
INLINE void add_with_carry(uint64_t* high, uint32_t* low, uint32_t addend) {
  uint32_t middle = *high, top = *high >> 32;
  asm("add.cc.u32 %0, %0, %3; addc.cc.u32 %1, %1, 0; addc.u32 %2, %2, 0;"
      : "+r"(*low), "+r"(middle), "+r"(top)
      : "r"(addend));
  *high = (uint64_t)top << 32 | middle;
}

#else

#define KEEP_BRANCH(word)

// Coded bits are unpredictable, and C compilers would make a branch of `?:`.
INLINE uint32_t choose(uint32_t flag, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -flag); }
INLINE uint32_t swap_bytes(uint32_t word) { return __builtin_bswap32(word); }

INLINE uint32_t funnel_left(uint32_t high, uint32_t low, uint32_t bits) {
  return ((uint64_t)high << 32 | low) << bits >> 32;
}

INLINE uint32_t leading_zeros(uint32_t word) { return __builtin_clz(word); }

INLINE void add_with_carry(uint64_t* high, uint32_t* low, uint32_t addend) {
  *low += addend;
  *high += *low < addend;
}

#endif
