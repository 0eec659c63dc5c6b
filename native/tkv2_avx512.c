// The vector layer for AVX-512: a tile's states are two registers.
#ifdef __x86_64__
#include <immintrin.h>

#include "tkv2_path.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,popcnt")
#define PATH tkv2_avx512
#define WIDTH 16
#include "vectors.h"

typedef __mmask16 Mask;
#define RAW(x) ((__m512i)(x))

INLINE Uints least(Uints a, Uints b) { return (Uints)_mm512_min_epu32(RAW(a), RAW(b)); }
INLINE Uints most(Uints a, Uints b) { return (Uints)_mm512_max_epu32(RAW(a), RAW(b)); }
INLINE Uints least_signed(Uints a, Uints b) { return (Uints)_mm512_min_epi32(RAW(a), RAW(b)); }
INLINE Mask below(Uints a, Uints b) { return _mm512_cmplt_epu32_mask(RAW(a), RAW(b)); }
INLINE Mask equal(Uints a, Uints b) { return _mm512_cmpeq_epu32_mask(RAW(a), RAW(b)); }
INLINE Uints pick(Mask mask, Uints a, Uints b) {
  return (Uints)_mm512_mask_blend_epi32(mask, RAW(b), RAW(a));
}
INLINE int any_lane(Mask mask) { return mask; }
INLINE Uints nearest(Reals x) { return (Uints)_mm512_cvtps_epi32(x); }
INLINE Reals fused(Reals a, Reals b, Reals c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Reals from_f16(Uints codes) { return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(RAW(codes))); }

INLINE Reals within(Reals x, float limit) {
  return _mm512_min_ps(_mm512_max_ps(x, splat_real(-limit)), splat_real(limit));
}

INLINE Uints to_f16(Reals x) {
  return (Uints)_mm512_cvtepu16_epi32(
      _mm512_cvtps_ph(within(x, largest_finite(FLOAT16)), _MM_FROUND_TO_NEAREST_INT));
}

INLINE Uints to_f16s(Reals low, Reals high) { return to_f16(low) | to_f16(high) << 16; }

INLINE Uints gather(const uint32_t* entries, Uints index) {
  return (Uints)_mm512_i32gather_epi32(RAW(index), entries, 4);
}

INLINE Uints take_words(const uint16_t** at, Uints state) {
  const Mask low = below(state, splat(65536));
  const __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)*at));
  *at += _mm_popcnt_u32(low);
  return pick(low, state << 16 | (Uints)_mm512_maskz_expand_epi32(low, words), state);
}

INLINE size_t give_words(uint16_t* end, Uints state, Mask full) {
  const int count = _mm_popcnt_u32(full);
  const __m256i words = _mm512_cvtepi32_epi16(_mm512_maskz_compress_epi32(full, RAW(state)));
  _mm256_mask_storeu_epi16(end - count, (1u << count) - 1, words);
  return count;
}

#include "tkv2_paths.h"
END_TARGET
#endif
