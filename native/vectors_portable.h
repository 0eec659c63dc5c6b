// The vector layer (vectors.h) in plain C with the compiler's generic vectors, for any processor.
// It is also the plainest statement of what each operation does.
#pragma once
#define WIDTH 4
#include "vectors.h"

#define LANEWISE(Type, expression)                          \
  Type result;                                              \
  for (int i = 0; i < WIDTH; i++) result[i] = (expression); \
  return result

typedef Uints Mask;

INLINE Mask less_than(Uints a, Uints b) { return (Uints)(a < b); }
INLINE Mask equal(Uints a, Uints b) { return (Uints)(a == b); }
INLINE Uints where(Mask mask, Uints a, Uints b) { return (a & mask) | (b & ~mask); }
INLINE int any_lane(Mask mask) { return reduce_or(mask) != 0; }
INLINE Uints min(Uints a, Uints b) { return where(less_than(a, b), a, b); }
INLINE Uints max(Uints a, Uints b) { return where(less_than(a, b), b, a); }
INLINE Uints min_signed(Uints a, Uints b) { return where((Uints)((Ints)a < (Ints)b), a, b); }
INLINE Uints round_even(Floats x) { LANEWISE(Uints, (uint32_t)lrintf(x[i])); }
INLINE Floats unsigned_to_floats(Uints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats fmadd(Floats a, Floats b, Floats c) { LANEWISE(Floats, fmaf(a[i], b[i], c[i])); }
INLINE Floats clamp(Floats x, float limit) { LANEWISE(Floats, MIN(MAX(x[i], -limit), limit)); }
INLINE Floats from_f16(Uints elements) { LANEWISE(Floats, element_to_value(elements[i], FLOAT16)); }
INLINE Uints gather(const uint32_t* entries, Uints index) { LANEWISE(Uints, entries[index[i]]); }

INLINE Uints to_f16s(Floats low, Floats high) {
  low = clamp(low, largest_finite(FLOAT16)), high = clamp(high, largest_finite(FLOAT16));
  LANEWISE(Uints, pack_halves(low[i], high[i], FLOAT16));
}

INLINE Uints expand_words(const uint16_t** at, Uints state) {
  const Mask low = less_than(state, splat(RANS_L));
  Uints words;
  for (int i = 0; i < WIDTH; i++) words[i] = **at, *at += low[i] & 1;
  return where(low, state << 16 | words, state);
}

INLINE size_t compress_words(uint16_t* end, Uints state, Mask full) {
  uint16_t* at = end;
  for (int i = WIDTH - 1; i >= 0; i--) at[-1] = state[i], at -= full[i] & 1;
  return end - at;
}
