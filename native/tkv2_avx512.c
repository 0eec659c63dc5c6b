// The vector layer (vectors.h) for AVX-512, where a tile's 32 rANS states are two registers.
#ifdef __x86_64__
#include <immintrin.h>

#include "tkv2_path.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,fma,popcnt")
#define PATH tkv2_avx512
#define WIDTH 16
#include "vectors.h"

typedef __mmask16 Mask;
#define RAW(x) ((__m512i)(x))

INLINE Uints min(Uints a, Uints b) { return (Uints)_mm512_min_epu32(RAW(a), RAW(b)); }
INLINE Uints max(Uints a, Uints b) { return (Uints)_mm512_max_epu32(RAW(a), RAW(b)); }
INLINE Uints min_signed(Uints a, Uints b) { return (Uints)_mm512_min_epi32(RAW(a), RAW(b)); }
INLINE Mask less_than(Uints a, Uints b) { return _mm512_cmplt_epu32_mask(RAW(a), RAW(b)); }
INLINE Mask equal(Uints a, Uints b) { return _mm512_cmpeq_epu32_mask(RAW(a), RAW(b)); }
INLINE Uints where(Mask mask, Uints a, Uints b) {
  return (Uints)_mm512_mask_blend_epi32(mask, RAW(b), RAW(a));
}
INLINE int any_lane(Mask mask) { return mask; }
INLINE Uints round_even(Floats x) { return (Uints)_mm512_cvtps_epi32(x); }
INLINE Floats unsigned_to_floats(Uints x) { return _mm512_cvtepu32_ps(RAW(x)); }
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats from_f16(Uints elements) {
  return _mm512_cvtph_ps(_mm512_cvtepi32_epi16(RAW(elements)));
}

INLINE Floats clamp(Floats x, float limit) {
  return _mm512_min_ps(_mm512_max_ps(x, splat_float(-limit)), splat_float(limit));
}

INLINE Uints to_f16(Floats x) {
  return (Uints)_mm512_cvtepu16_epi32(
      _mm512_cvtps_ph(clamp(x, largest_finite(FLOAT16)), _MM_FROUND_TO_NEAREST_INT));
}

INLINE Uints to_f16s(Floats low, Floats high) { return to_f16(low) | to_f16(high) << 16; }

INLINE Uints gather(const uint32_t* entries, Uints index) {
  return (Uints)_mm512_i32gather_epi32(RAW(index), entries, 4);
}

INLINE Uints expand_words(const uint16_t** at, Uints state) {
  const Mask low = less_than(state, splat(RANS_L));
  const __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)*at));
  *at += _mm_popcnt_u32(low);
  const __m512i shifted = _mm512_mask_slli_epi32(RAW(state), low, RAW(state), 16);
  return (Uints)shifted | (Uints)_mm512_maskz_expand_epi32(low, words);
}

// The 32 numbers from entry n on pick the low words of the first n lanes, to finish at word 16.
static const uint16_t last_words[48] = {[16] = 0, 2,  4,  6,  8,  10, 12, 14,
                                        16,       18, 20, 22, 24, 26, 28, 30};

INLINE size_t compress_words(uint16_t* end, Uints state, Mask full) {
  const int count = _mm_popcnt_u32(full);
  // With a zeroing mask, some processors would wait for the register's old contents.
  const __m512i lanes = _mm512_mask_compress_epi32(RAW(state), full, RAW(state));
  const __m512i words = _mm512_permutexvar_epi16(_mm512_loadu_si512(last_words + count), lanes);
  _mm256_storeu_si256((__m256i*)(end - 16), _mm512_castsi512_si256(words));
  return count;
}

#include "tkv2_paths.h"
END_TARGET
#endif
