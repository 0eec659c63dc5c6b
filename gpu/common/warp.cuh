// The vector layer of tkv2/tile.h for the GPU, where each thread of a warp is one lane.
//
// All 32 threads must make every call together. native/vectors.h and native/words.h are the CPU
// twin, and say what each operation does. `min` and `max` are CUDA's own.
//
// The coders are bound by how many instructions they issue. An SM's integer unit takes two cycles
// for a warp's shift, mask or comparison, so where a multiplication or a dot product gives the same
// result, this layer asks for that: it runs on another unit.
#pragma once
#include "common/portable.h"
#include "common/rans.h"

#define ALL_LANES 0xffffffffu
#define VECS 1
#define OWN_LANES 1
#define OWNED(l) 0
#define FIRST_OWN_LANE (threadIdx.x % 32)
#define EACH_LANE(l) for ([[maybe_unused]] uint32_t l = FIRST_OWN_LANE, once = 1; once; once = 0)
#define ONE_LANE if (FIRST_OWN_LANE == 0)
#define LANE(vectors, l) (vectors)[0]

typedef uint32_t Uints;
typedef int32_t Ints;
typedef float Floats;
typedef bool Mask;

INLINE void sync_lanes() { __syncwarp(); }
INLINE Uints splat(uint32_t x) { return x; }
INLINE Floats splat_float(float x) { return x; }
INLINE Floats as_floats(Uints x) { return __uint_as_float(x); }
INLINE Uints as_uints(Floats x) { return __float_as_uint(x); }
INLINE Floats to_floats(Uints x) { return (float)(int32_t)x; }
INLINE Uints round_even(Floats x) { return __float2int_rn(x); }
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return __fmaf_rn(a, b, c); }
INLINE Floats clamp(Floats x, float limit) { return fminf(fmaxf(x, -limit), limit); }
INLINE Mask less_than(Uints a, Uints b) { return a < b; }
INLINE Mask equal(Uints a, Uints b) { return a == b; }
INLINE Uints where(Mask mask, Uints a, Uints b) { return mask ? a : b; }
INLINE Uints min_signed(Uints a, Uints b) { return min((int32_t)a, (int32_t)b); }
INLINE Uints bit_length(Uints x) { return 32 - __clz(x); }
INLINE int any_lane(Mask mask) { return __any_sync(ALL_LANES, mask); }
INLINE Mask at_least(Floats a, Floats b) { return a >= b; }
INLINE uint32_t reduce_max(Uints x) { return __reduce_max_sync(ALL_LANES, x); }
INLINE uint32_t reduce_add(Uints x) { return __reduce_add_sync(ALL_LANES, x); }
INLINE uint32_t reduce_or(Uints x) { return __reduce_or_sync(ALL_LANES, x); }

// The compiler takes a shuffle's result for a new value, and so keeps it in a register for the loop
// that follows. It would otherwise compute `x` anew there, or load it from where it was spilled.
INLINE Uints keep_in_register(Uints x) { return __shfl_sync(ALL_LANES, x, FIRST_OWN_LANE); }

// This does the same for a number that all lanes share, and tells the compiler that they do.
INLINE uint32_t same_in_all_lanes(uint32_t x) { return __shfl_sync(ALL_LANES, x, 0); }

// In C++, the compiler would join the masks as integers.
INLINE int any_lane_of(Mask a, Mask b, Mask c) {
  uint32_t any;
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; setp.ne.or.u32 p, %2, 0, p;"
      "  setp.ne.or.u32 p, %3, 0, p; vote.sync.any.pred p, p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"((uint32_t)a), "r"((uint32_t)b), "r"((uint32_t)c));
  return any;
}

// Adds to `chosen` in the lanes of the mask, and to `other` in the rest. Predicates save the two
// selections.
INLINE void add_to_either(Mask mask, Uints* chosen, Uints* other, Uints x) {
  asm("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p add.u32 %0, %0, %2; @!p add.u32 %1, %1, %2; }"
      : "+r"(*chosen), "+r"(*other)
      : "r"(x), "r"((uint32_t)mask));
}

INLINE Floats magnitude(Floats x) { return fabsf(x); }

INLINE Floats max_magnitude(Floats peak, Floats x) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(peak) : "f"(fabsf(x)));
  return peak;
}

INLINE Floats from_f16(Uints element) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)element));
  return value;
}

INLINE Uints to_bf16s(Floats low, Floats high) {
  uint32_t word;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

INLINE Uints pack_bf16s(Floats low, Floats high) { return to_bf16s(low, high); }

INLINE Uints to_f16s(Floats low, Floats high) {
  uint32_t word;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

INLINE uint32_t shared_address(const void* pointer) {
  return (uint32_t)__cvta_generic_to_shared(pointer);
}

// A warp requests so many rows before it uses the first, to keep the memory busy.
#define ROWS_IN_FLIGHT 4

typedef struct {
  int32_t first, second;  // the words' offsets from a row's address, in words
  bool present;           // whether the tile has this lane
} WordPair;

INLINE void open_word_pair(WordPair* word_pair, const int64_t* first, const int64_t* second,
                           uint32_t lanes) {
  *word_pair = {(int32_t)keep_in_register(*first >> 2), (int32_t)keep_in_register(*second >> 2),
                FIRST_OWN_LANE < lanes};
}

// The compiler would turn a multiplication by a known power of two into shifts, or into several
// instructions if the result has 64 bits. It cannot know what constant memory will hold.
__constant__ int32_t BYTES_PER_WORD = 4;

INLINE const char* word_address(const char* row, int32_t words) {
  return row + (int64_t)words * BYTES_PER_WORD;
}

INLINE void use_all_lanes(WordPair* word_pair, int wanted) { word_pair->present = wanted; }

// Prefetching row by row costs a GPU more in instructions than it saves in waiting.
INLINE void prefetch_word_pair(const WordPair*, const char*) {}

// This brings ROWS_IN_FLIGHT rows into L2 with one instruction. Eight lanes take each row, and
// their words lie evenly over it.
INLINE void prefetch_word_pairs(const WordPair* word_pair, char* const* rows) {
  const int32_t word = FIRST_OWN_LANE & ROWS_IN_FLIGHT ? word_pair->second : word_pair->first;
  if (word_pair->present)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(
        word_address(rows[FIRST_OWN_LANE % ROWS_IN_FLIGHT], word)));
}

// These loads do not say that they are of global memory. The compiler must then start them before
// the stores to shared memory that follow, and cannot put them off until just before their use.
// They are streaming loads, so that rows leave L2 before the words that are coded from them.
INLINE void load_word_pair(const WordPair* word_pair, const char* row, Uints words[2][VECS]) {
  words[0][0] = words[1][0] = 0;
  if (!word_pair->present) return;
  asm volatile("ld.cs.u32 %0, [%2]; ld.cs.u32 %1, [%3];"
               : "=&r"(words[0][0]), "=r"(words[1][0])
               : "l"(word_address(row, word_pair->first)),
                 "l"(word_address(row, word_pair->second)));
}

// With a predicate in place of a branch, the work around the stores can overlap.
INLINE void store_word_pair(const WordPair* word_pair, char* row, Uints words[2][VECS]) {
  asm volatile(
      "{ .reg .pred present; setp.ne.u32 present, %4, 0;"
      "  @present st.global.u32 [%0], %2; @present st.global.u32 [%1], %3; }" ::"l"(
          word_address(row, word_pair->first)),
      "l"(word_address(row, word_pair->second)), "r"(words[0][0]), "r"(words[1][0]),
      "r"((uint32_t)word_pair->present));
}

#include "common/family.cuh"
#include "common/words.cuh"
