// The vector layer of gpu/tkv2/tile.h for the CPU: what all instruction sets have in common.
// gpu/common/warp.cuh is the GPU's. The includer defines WIDTH, and after this header:
//
//   Mask, below, equal, pick, any_lane    unsigned comparisons, and their use
//   least, most, least_signed
//   nearest(x)                            the nearest integer, halves to even
//   fused(a, b, c)                        a * b + c, rounded once
//   within(x, limit), from_f16, to_f16s   `to_` functions clamp, and put `low` in the low half
//   gather(entries, index)
//   take_words(at, state), give_words(end, state, full)   see `refill` and `spill` in words.h
#pragma once
#include "common/rows.h"

#define VECS (32 / WIDTH)
#define OWN 32  // lanes whose scalars one thread keeps
#define OWNED(l) (l)
#define FIRST_OWN_LANE 0
#define EACH_LANE(l) for (uint32_t l = 0; l < 32; l++)
#define ONE_LANE
#define LANE(vectors, l) ((__typeof__((vectors)[0][0])*)(vectors))[l]
#if WIDTH > 4  // eight times everything would take minutes to compile
#undef UNROLL
#define UNROLL _Pragma("GCC unroll 4")
#endif

typedef uint32_t Uints __attribute__((vector_size(4 * WIDTH)));
typedef int32_t Ints __attribute__((vector_size(4 * WIDTH)));
typedef float Reals __attribute__((vector_size(4 * WIDTH)));

INLINE void sync_lanes(void) {}
INLINE Uints splat(uint32_t x) { return (Uints){0} + x; }
INLINE Reals as_reals(Uints x) { return (Reals)x; }
INLINE Uints as_uints(Reals x) { return (Uints)x; }
INLINE Reals splat_real(float x) { return as_reals(splat(bits_of(x))); }
INLINE Reals to_reals(Uints x) { return __builtin_convertvector((Ints)x, Reals); }  // as signed

// These three are over the lanes of one vector, which on the GPU are the whole warp's.
#define REDUCTION(name, combined)                 \
  INLINE uint32_t name(Uints x) {                 \
    uint32_t a = 0;                               \
    for (int i = 0; i < WIDTH; i++) a = combined; \
    return a;                                     \
  }
REDUCTION(highest, MAX(a, x[i]))
REDUCTION(total, a + x[i])
REDUCTION(union_of, a | x[i])

INLINE Uints bit_length(Uints x) {  // of a number that is not 0
  const Uints top = x & ~(x >> 1), halved = as_uints(to_reals(top >> 1)) >> 23;  // cannot round up
  return ((halved - 125) & (Uints)(halved != 0)) | ((Uints)(halved == 0) & 1);
}

typedef const uint32_t* Family;
#define OFFSETS_PER_ENTRY 1  // in the offset by which `look_up` is given a table

// For x < divisor * 2^22, where an f32 division is off by at most one.
INLINE Uints quotient(Family family, Uints x, Uints divisor) {
  (void)family;
  const Reals estimate = (to_reals(x >> 1) * 2 + to_reals(x & 1)) / to_reals(divisor);
  const Ints guess = __builtin_convertvector(estimate, Ints),
             rest = (Ints)(x - (Uints)guess * divisor);
  return (Uints)(guess + (rest >> 31) - (rest >= (Ints)divisor));
}

// The two words that each lane has in a coupled row.
typedef struct {
  int64_t at[2][32];
  uint32_t lanes;
  uint32_t runs;  // a bit for each vector whose lanes' words lie side by side
} Couples;

INLINE void open_couples(Couples* couples, const int64_t* first, const int64_t* second,
                         uint32_t lanes, void* queue) {
  (void)queue;
  memcpy(couples->at[0], first, sizeof couples->at[0]);
  memcpy(couples->at[1], second, sizeof couples->at[1]);
  couples->lanes = lanes, couples->runs = (1u << lanes / WIDTH) - 1;
  for (uint32_t l = 1; l < lanes; l++)
    if (l % WIDTH && (first[l] != first[l - 1] + 4 || second[l] != second[l - 1] + 4))
      couples->runs &= ~(1u << l / WIDTH);
}

// Each row of a source is queued ROWS_AHEAD rows before it is loaded. Here that is just a hint.
#define ROWS_AHEAD 8
#define QUEUE_BYTES 8

INLINE void queue_couples(const Couples* couples, char* const* addresses, uint32_t row,
                          int wanted) {
  for (uint32_t l = 0; wanted && l < couples->lanes; l += 16)
    for (int w = 0; w < 2; w++) __builtin_prefetch(addresses[row] + couples->at[w][l]);
}

INLINE void load_couples(const Couples* couples, char* const* addresses, uint32_t own,
                         Uints words[2][VECS]) {
  const char* row = addresses[own];
  UNROLL for (int k = 0; k < VECS; k++) UNROLL for (int w = 0; w < 2; w++) {
    const int64_t* at = couples->at[w] + k * WIDTH;
    if (UNLIKELY(!(couples->runs >> k & 1))) {
      uint32_t apart[WIDTH] = {0};
      for (uint32_t i = 0; i < WIDTH && k * WIDTH + i < couples->lanes; i++)
        memcpy(apart + i, row + at[i], 4);
      memcpy(&words[w][k], apart, sizeof apart);
    } else {
      memcpy(&words[w][k], row + *at, sizeof(Uints));
    }
  }
}

INLINE void store_couples(const Couples* couples, char* row, Uints words[2][VECS]) {
  UNROLL for (int k = 0; k < VECS; k++) UNROLL for (int w = 0; w < 2; w++) {
    const int64_t* at = couples->at[w] + k * WIDTH;
    const Uints vector = words[w][k];
    if (UNLIKELY(!(couples->runs >> k & 1))) {
      for (uint32_t i = 0; i < WIDTH && k * WIDTH + i < couples->lanes; i++)
        *(uint32_t*)(row + at[i]) = vector[i];
    } else {
      memcpy(row + *at, &vector, sizeof vector);
    }
  }
}
