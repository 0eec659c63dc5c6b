// Small operations on words that TKV1's coders need as single instructions, in C and in CUDA.
//
// A flag is 0 or 1. The functions that end in `_if` change nothing unless theirs is 1, though in C
// they touch their memory either way. They must not branch, since coded bits are unpredictable, but
// compilers would: hence the masks, and the PTX.
#pragma once
#include "common/portable.h"

#ifdef __CUDA_ARCH__

#define IF_FLAG(operand, instruction) \
  "{.reg .pred p; setp.ne.u32 p, " operand ", 0; @p " instruction ";}"

// Gives `a` if the flag is 1, and otherwise `b`.
INLINE uint32_t choose(uint32_t flag, uint32_t a, uint32_t b) { return flag ? a : b; }

INLINE void add_if(uint32_t flag, uint32_t* sum, uint32_t addend) {
  asm(IF_FLAG("%1", "add.u32 %0, %0, %2") : "+r"(*sum) : "r"(flag), "r"(addend));
}

INLINE void subtract_if(uint32_t flag, uint32_t* rest, uint32_t amount) {
  asm(IF_FLAG("%1", "sub.u32 %0, %0, %2") : "+r"(*rest) : "r"(flag), "r"(amount));
}

// Sets `*target` to `choose(choice, a, b)`.
INLINE void choose_if(uint32_t flag, uint32_t* target, uint32_t choice, uint32_t a, uint32_t b) {
  asm("{.reg .pred q; setp.ne.u32 q, %2, 0;" IF_FLAG("%1", "selp.b32 %0, %3, %4, q") "}"
      : "+r"(*target)
      : "r"(flag), "r"(choice), "r"(a), "r"(b));
}

// `at` is in global memory that the kernel does not write.
INLINE void load_if(uint32_t flag, uint32_t* target, const uint32_t* at) {
  asm(IF_FLAG("%1", "ld.global.nc.L2::128B.u32 %0, [%2]") : "+r"(*target) : "r"(flag), "l"(at));
}

// The word has been computed by now, so the compiler predicates the store instead of branching.
INLINE void store_if(uint32_t flag, uint32_t* at, uint32_t word) {
  asm volatile("" : "+r"(word));
  if (flag) *at = word;
}

// Adds `(~word & MASK) >> BITS` in two instructions, where the compiler would take three.
#define ADD_COMPLEMENT(sum, word, MASK, BITS)                                            \
  asm("{.reg .b32 t; lop3.b32 t, %1, %2, 0, 0x0c; shr.u32 t, t, %3; add.u32 %0, %0, t;}" \
      : "+r"(sum)                                                                        \
      : "r"(word), "n"(MASK), "n"(BITS))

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

// A dot product with the bytes 0, 1 leaves the shifter, which is the busiest unit, alone.
INLINE uint32_t upper_half(uint32_t word) { return __dp2a_lo(word, 0x0100u, 0u); }

// Gives `minuend` less both halves of the word, as a dot product with the bytes -1, -1.
INLINE uint32_t less_halves(uint32_t minuend, uint32_t word) {
  asm("dp2a.lo.u32.s32 %0, %1, 0xffff, %0;" : "+r"(minuend) : "r"(word));
  return minuend;
}

#else

INLINE uint32_t choose(uint32_t flag, uint32_t a, uint32_t b) { return b ^ ((a ^ b) & -flag); }
INLINE void add_if(uint32_t flag, uint32_t* sum, uint32_t addend) { *sum += addend & -flag; }
INLINE void subtract_if(uint32_t flag, uint32_t* rest, uint32_t amount) { *rest -= amount & -flag; }

INLINE void choose_if(uint32_t flag, uint32_t* target, uint32_t choice, uint32_t a, uint32_t b) {
  *target = choose(flag, choose(choice, a, b), *target);
}

INLINE void load_if(uint32_t flag, uint32_t* target, const uint32_t* at) {
  *target = choose(flag, *at, *target);
}

INLINE void store_if(uint32_t flag, uint32_t* at, uint32_t word) { *at = choose(flag, word, *at); }

#define ADD_COMPLEMENT(sum, word, MASK, BITS) ((sum) += (~(word) & (MASK)) >> (BITS))

INLINE uint32_t swap_bytes(uint32_t word) { return __builtin_bswap32(word); }

INLINE uint32_t funnel_left(uint32_t high, uint32_t low, uint32_t bits) {
  return ((uint64_t)high << 32 | low) << bits % 32 >> 32;
}

INLINE uint32_t leading_zeros(uint32_t word) { return __builtin_clz(word); }
INLINE uint32_t upper_half(uint32_t word) { return word >> 16; }

INLINE uint32_t less_halves(uint32_t minuend, uint32_t word) {
  return minuend - (word & 0xffff) - (word >> 16);
}

#endif
