// The vector layer in plain C with the compiler's generic vectors, for any processor.
#pragma once
#define WIDTH 4
#include "vectors.h"

#define LANEWISE(Type, expression)                          \
  Type result;                                              \
  for (int i = 0; i < WIDTH; i++) result[i] = (expression); \
  return result

typedef Uints Mask;

INLINE Mask below(Uints a, Uints b) { return (Uints)(a < b); }
INLINE Mask equal(Uints a, Uints b) { return (Uints)(a == b); }
INLINE Uints pick(Mask mask, Uints a, Uints b) { return (a & mask) | (b & ~mask); }
INLINE int any_lane(Mask mask) { return union_of(mask) != 0; }
INLINE Uints least(Uints a, Uints b) { return pick(below(a, b), a, b); }
INLINE Uints most(Uints a, Uints b) { return pick(below(a, b), b, a); }
INLINE Uints least_signed(Uints a, Uints b) { return pick((Uints)((Ints)a < (Ints)b), a, b); }
INLINE Uints nearest(Reals x) { LANEWISE(Uints, (uint32_t)lrintf(x[i])); }
INLINE Reals fused(Reals a, Reals b, Reals c) { LANEWISE(Reals, fmaf(a[i], b[i], c[i])); }
INLINE Reals within(Reals x, float limit) { LANEWISE(Reals, MIN(MAX(x[i], -limit), limit)); }
INLINE Reals from_f16(Uints codes) { LANEWISE(Reals, value_of(codes[i], FLOAT16)); }
INLINE Uints gather(const uint32_t* entries, Uints index) { LANEWISE(Uints, entries[index[i]]); }

INLINE Uints to_f16s(Reals low, Reals high) {
  low = within(low, largest_finite(FLOAT16)), high = within(high, largest_finite(FLOAT16));
  LANEWISE(Uints, pack_halves(low[i], high[i], FLOAT16));
}

INLINE Uints take_words(const uint16_t** at, Uints state) {
  const Mask low = below(state, splat(65536));
  Uints words;
  for (int i = 0; i < WIDTH; i++) words[i] = **at, *at += low[i] & 1;
  return pick(low, state << 16 | words, state);
}

INLINE size_t give_words(uint16_t* end, Uints state, Mask full) {
  uint16_t* at = end;
  for (int i = WIDTH - 1; i >= 0; i--) at[-1] = state[i], at -= full[i] & 1;
  return end - at;
}
