// The vector layer of gpu/tkv2/tile.h for the CPU: what all instruction sets have in common.
// gpu/common/warp.cuh is the GPU's. A vector has WIDTH lanes of 32 bits, and C's operators work on
// it lane by lane. The includer defines WIDTH before this header, and these after it:
//
//   Mask, less_than, equal              unsigned comparisons
//   where(mask, a, b), any_lane(mask)   `a` in the lanes of the mask, else `b`; whether it has any
//   min, max, min_signed
//   round_even(x)                       the nearest integer, ties to even
//   unsigned_to_floats(x)               the nearest f32
//   fmadd(a, b, c)                      a * b + c, rounded once
//   clamp(x, limit)                     x within +-limit
//   from_f16(x), to_f16s(low, high)     `to_f16s` clamps, and puts `low` in the low half
//   gather(entries, index)
//   expand_words(at, state)             does `renormalise` (words.h), and moves `*at` on
//   compress_words(end, state, full)    stores the low words of the full lanes so that they finish
//                                       at `end`, and counts them
#pragma once
#include "common/rans.h"
#include "common/rows.h"

#define VECS (32 / WIDTH)  // the vectors that hold a number for each lane of a tile
// Inside EACH_LANE(l), code is scalar. A thread has OWN_LANES lanes, from FIRST_OWN_LANE on: all of
// them here, and one on the GPU. `x[OWNED(l)]` is lane l's entry in an array of OWN_LANES scalars,
// and `LANE(x, l)` is its number in an array of VECS vectors. ONE_LANE runs a statement once a
// tile.
#define OWN_LANES 32
#define OWNED(l) (l)
#define FIRST_OWN_LANE 0
#define EACH_LANE(l) for (uint32_t l = 0; l < 32; l++)
#define ONE_LANE
#define LANE(vectors, l) ((__typeof__((vectors)[0][0])*)(vectors))[l]
#if WIDTH > 4  // unrolling the portable path's eight vectors would take minutes to compile
#undef UNROLL
#define UNROLL _Pragma("GCC unroll 4")
#endif

typedef uint32_t Uints __attribute__((vector_size(4 * WIDTH)));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef float Floats __attribute__((vector_size(4 * WIDTH)));

// `sync_lanes` makes the lanes' stores visible to each other. The `as_` functions keep the bits.
INLINE void sync_lanes(void) {}
INLINE Uints splat(uint32_t x) { return (Uints){0} + x; }
INLINE Floats as_floats(Uints x) { return (Floats)x; }
INLINE Uints as_uints(Floats x) { return (Uints)x; }
INLINE Floats splat_float(float x) { return as_floats(splat(bits_of(x))); }
INLINE Floats to_floats(Uints x) { return __builtin_convertvector((Ints)x, Floats); }  // as signed

// These two are hints that only the GPU's compiler needs.
INLINE Uints keep_in_register(Uints x) { return x; }
INLINE uint32_t same_in_all_lanes(uint32_t x) { return x; }

// These three reduce over the lanes of one vector, which on the GPU are the whole warp's.
#define REDUCTION(name, combined)                 \
  INLINE uint32_t name(Uints x) {                 \
    uint32_t a = 0;                               \
    for (int i = 0; i < WIDTH; i++) a = combined; \
    return a;                                     \
  }
REDUCTION(reduce_max, MAX(a, x[i]))
REDUCTION(reduce_add, a + x[i])
REDUCTION(reduce_or, a | x[i])

// Counts the bits of a number that is not 0, by the exponent of its half as an f32. The bit below
// the leading one is cleared first, so that the conversion cannot round up.
INLINE Uints bit_length(Uints x) {
  const Uints top = x & ~(x >> 1), halved = as_uints(to_floats(top >> 1)) >> 23;
  return ((halved - 125) & (Uints)(halved != 0)) | ((Uints)(halved == 0) & 1);
}

typedef const uint32_t* Family;  // the frequency tables, one after another
// A table is given by its offset in the family, which counts cells or entries.
#define OFFSETS_PER_CELL 1
#define OFFSETS_PER_ENTRY 1

// Where each lane's two 32-bit words lie in a row of 16-bit elements (BY_WORDS in gpu/tkv2/rows.h).
typedef struct {
  int64_t at[2][32];  // offsets from the row's address
  uint32_t lanes;
  uint32_t runs;      // a bit for each vector whose lanes' words lie side by side
  uint32_t all_runs;  // likewise, whatever `use_all_lanes` was told
} WordPair;

INLINE void open_word_pair(WordPair* word_pair, const int64_t* first, const int64_t* second,
                           uint32_t lanes) {
  memcpy(word_pair->at[0], first, sizeof word_pair->at[0]);
  memcpy(word_pair->at[1], second, sizeof word_pair->at[1]);
  word_pair->lanes = lanes, word_pair->runs = (1u << lanes / WIDTH) - 1;
  for (uint32_t l = 1; l < lanes; l++)
    if (l % WIDTH && (first[l] != first[l - 1] + 4 || second[l] != second[l - 1] + 4))
      word_pair->runs &= ~(1u << l / WIDTH);
  word_pair->all_runs = word_pair->runs;
}

// For a full tile, makes the loads and stores that follow serve all lanes, or none.
INLINE void use_all_lanes(WordPair* word_pair, int wanted) {
  word_pair->lanes = wanted ? 32 : 0, word_pair->runs = wanted ? word_pair->all_runs : 0;
}

// Only the GPU gains by loading several rows at once. Here each row of a source is prefetched well
// before it is loaded, with a hint for each cache line, which holds the words of 16 lanes.
#define ROWS_IN_FLIGHT 1

INLINE void prefetch_word_pairs(const WordPair* word_pair, char* const* rows) {}

INLINE void prefetch_word_pair(const WordPair* word_pair, const char* row) {
  UNROLL for (uint32_t l = 0; l < 32; l += 16) UNROLL for (int w = 0; w < 2; w++)
      __builtin_prefetch((const void*)((uintptr_t)row + word_pair->at[w][l]));
}

INLINE void load_word_pair(const WordPair* word_pair, const char* row, Uints words[2][VECS]) {
  UNROLL for (int k = 0; k < VECS; k++) UNROLL for (int w = 0; w < 2; w++) {
    const int64_t* at = word_pair->at[w] + k * WIDTH;
    if (UNLIKELY(!(word_pair->runs >> k & 1))) {
      uint32_t gathered[WIDTH] = {0};
      for (uint32_t i = 0; i < WIDTH && k * WIDTH + i < word_pair->lanes; i++)
        memcpy(gathered + i, row + at[i], 4);
      memcpy(&words[w][k], gathered, sizeof gathered);
    } else {
      memcpy(&words[w][k], row + *at, sizeof(Uints));
    }
  }
}

INLINE void store_word_pair(const WordPair* word_pair, char* row, Uints words[2][VECS]) {
  UNROLL for (int k = 0; k < VECS; k++) UNROLL for (int w = 0; w < 2; w++) {
    const int64_t* at = word_pair->at[w] + k * WIDTH;
    const Uints vector = words[w][k];
    if (UNLIKELY(!(word_pair->runs >> k & 1))) {
      for (uint32_t i = 0; i < WIDTH && k * WIDTH + i < word_pair->lanes; i++)
        *(uint32_t*)(row + at[i]) = vector[i];
    } else {
      memcpy(row + *at, &vector, sizeof vector);
    }
  }
}
