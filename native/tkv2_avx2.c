// The vector layer (vectors.h) for AVX2, where a tile's 32 rANS states are four registers.
#ifdef __x86_64__
#include <immintrin.h>

#include "tkv2_path.h"

// AVX2 cannot expand or compress by a mask, so byte shuffles do it, as in ryg_rans. For each mask
// of eight lanes, one deals consecutive words out to the lanes in it, and the other collects those
// lanes' words at the end of a register. An index of 0x80 gives a zero byte.
static uint8_t deal[256][32] __attribute__((aligned(32)));
static uint8_t collect[256][16] __attribute__((aligned(16)));

__attribute__((constructor)) static void make_shuffles(void) {
  memset(deal, 0x80, sizeof deal);
  for (int mask = 0; mask < 256; mask++)
    for (int lane = 0, word = 0; lane < 8; lane++) {
      if (!(mask >> lane & 1)) continue;
      for (int byte = 0; byte < 2; byte++) {
        deal[mask][4 * lane + byte] = 2 * word + byte;
        collect[mask][2 * (8 - __builtin_popcount(mask) + word) + byte] = 2 * lane + byte;
      }
      word++;
    }
}

BEGIN_TARGET("avx2,fma,f16c,popcnt")
#define PATH tkv2_avx2
#define WIDTH 8
#include "vectors.h"

typedef Uints Mask;
#define RAW(x) ((__m256i)(x))

INLINE Uints min(Uints a, Uints b) { return (Uints)_mm256_min_epu32(RAW(a), RAW(b)); }
INLINE Uints max(Uints a, Uints b) { return (Uints)_mm256_max_epu32(RAW(a), RAW(b)); }
INLINE Uints min_signed(Uints a, Uints b) { return (Uints)_mm256_min_epi32(RAW(a), RAW(b)); }
INLINE Mask less_than(Uints a, Uints b) { return (Uints)(a < b); }
INLINE Mask equal(Uints a, Uints b) { return (Uints)(a == b); }
INLINE Uints where(Mask mask, Uints a, Uints b) {
  return (Uints)_mm256_blendv_ps((__m256)b, (__m256)a, (__m256)mask);
}
INLINE int any_lane(Mask mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Uints round_even(Floats x) { return (Uints)_mm256_cvtps_epi32(x); }
INLINE Floats fmadd(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

INLINE Floats unsigned_to_floats(Uints x) {
  return fmadd(to_floats(x >> 16), splat_float(0x1p16f), to_floats(x & 0xffff));
}

INLINE Floats clamp(Floats x, float limit) {
  return _mm256_min_ps(_mm256_max_ps(x, splat_float(-limit)), splat_float(limit));
}

INLINE __m128i low_words(Uints x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(RAW(x & 0xffff)),
                          _mm256_extracti128_si256(RAW(x & 0xffff), 1));
}

INLINE Floats from_f16(Uints elements) { return _mm256_cvtph_ps(low_words(elements)); }

INLINE Uints to_f16(Floats x) {
  return (Uints)_mm256_cvtepu16_epi32(
      _mm256_cvtps_ph(clamp(x, largest_finite(FLOAT16)), _MM_FROUND_TO_NEAREST_INT));
}

INLINE Uints to_f16s(Floats low, Floats high) { return to_f16(low) | to_f16(high) << 16; }

INLINE Uints gather(const uint32_t* entries, Uints index) {
  return (Uints)_mm256_i32gather_epi32((const int*)entries, RAW(index), 4);
}

INLINE Uints expand_words(const uint16_t** at, Uints state) {
  const Mask low = equal(state >> 16, splat(0));
  const int mask = any_lane(low);
  const __m256i words = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)*at));
  *at += _mm_popcnt_u32(mask);
  return state << (low & 16) | (Uints)_mm256_shuffle_epi8(words, *(const __m256i*)deal[mask]);
}

INLINE size_t compress_words(uint16_t* end, Uints state, Mask full) {
  const int mask = any_lane(full);
  _mm_storeu_si128((__m128i*)(end - 8),
                   _mm_shuffle_epi8(low_words(state), *(const __m128i*)collect[mask]));
  return _mm_popcnt_u32(mask);
}

#include "tkv2_paths.h"
END_TARGET
#endif
