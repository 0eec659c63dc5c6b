// TKV1's vector coder for AVX2. tkv1_bundle.h lists what this layer provides.
#ifdef __x86_64__
#include <immintrin.h>

#include "tkv1/quantise.h"
#include "tkv1_path.h"
#include "tkv2_path.h"

BEGIN_TARGET("avx2,fma,f16c")
#define PATH tkv1_avx2
#define MIN_LANES 9
#define WIDTH 8

typedef uint32_t Uints __attribute__((vector_size(4 * WIDTH)));
typedef Uints Mask;
#define RAW(x) ((__m256i)(x))

INLINE Uints min(Uints a, Uints b) { return (Uints)_mm256_min_epu32(RAW(a), RAW(b)); }
INLINE Uints max(Uints a, Uints b) { return (Uints)_mm256_max_epu32(RAW(a), RAW(b)); }
INLINE Mask equal(Mask among, Uints a, Uints b) { return among & (Mask)(a == b); }
INLINE Mask at_least(Mask among, Uints a, Uints b) { return equal(among, max(a, b), a); }
INLINE Mask exceeds(Uints a, int32_t b) {
  return (Mask)_mm256_cmpgt_epi32(RAW(a), _mm256_set1_epi32(b));
}
INLINE Mask every_lane(void) { return ~(Mask){0}; }
INLINE Mask negative_lanes(Uints x) { return (Mask)_mm256_srai_epi32(RAW(x), 31); }
INLINE Mask except(Mask a, Mask b) { return a & ~b; }
INLINE int any_lane(Mask mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE Uints where(Mask mask, Uints a, Uints b) {
  return (Uints)_mm256_blendv_ps((__m256)b, (__m256)a, (__m256)mask);
}
INLINE Uints add_where(Mask mask, Uints a, Uints b) { return a + (b & mask); }
INLINE Uints subtract_where(Mask mask, Uints a, Uints b) { return a - (b & mask); }
INLINE Uints magnitudes(Uints x) { return (Uints)_mm256_abs_epi32(RAW(x)); }
INLINE Uints shift_left(Uints x, Uints bits) { return (Uints)_mm256_sllv_epi32(RAW(x), RAW(bits)); }
INLINE Uints shift_right(Uints x, Uints bits) {
  return (Uints)_mm256_srlv_epi32(RAW(x), RAW(bits));
}
INLINE Uints multiply_halves(Uints a, Uints b) { return (Uints)_mm256_mulhi_epu16(RAW(a), RAW(b)); }

INLINE Uints zero_byte_bits(Uints x, int max_bytes) {
  const __m256i upper = _mm256_srli_epi32(RAW(x), 16);
  const Uints first = (Uints)_mm256_cmpgt_epi32(_mm256_set1_epi32(256), upper) & 8;
  return max_bytes == 1 ? first : first + ((Uints)_mm256_cmpeq_epi32(upper, RAW((Uints){0})) & 8);
}

INLINE Uints swap_lane_bytes(Uints x) {
  const __m128i order = _mm_set_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203);
  return (Uints)_mm256_shuffle_epi8(RAW(x), _mm256_broadcastsi128_si256(order));
}

// Transposes the 4 x 4 words in each 128 bits of four vectors.
INLINE void transpose_fours(const __m256i* in, __m256i* out) {
  const __m256i a = _mm256_unpacklo_epi32(in[0], in[1]), b = _mm256_unpackhi_epi32(in[0], in[1]);
  const __m256i c = _mm256_unpacklo_epi32(in[2], in[3]), d = _mm256_unpackhi_epi32(in[2], in[3]);
  out[0] = _mm256_unpacklo_epi64(a, c), out[1] = _mm256_unpackhi_epi64(a, c);
  out[2] = _mm256_unpacklo_epi64(b, d), out[3] = _mm256_unpackhi_epi64(b, d);
}

INLINE void load_eights(const uint32_t* base, const uint32_t* offsets, Uints out[8]) {
  UNROLL_VECTORS for (int word = 0; word < 8; word += 4) {
    __m256i rows[4];
    UNROLL_VECTORS for (int i = 0; i < 4; i++) rows[i] = _mm256_loadu2_m128i(
        (const __m128i*)(base + offsets[4 + i] + word), (const __m128i*)(base + offsets[i] + word));
    transpose_fours(rows, (__m256i*)out + word);
  }
}

INLINE void store_eights(uint32_t* base, const uint32_t* offsets, const Uints in[8]) {
  UNROLL_VECTORS for (int word = 0; word < 8; word += 4) {
    __m256i rows[4];
    transpose_fours((const __m256i*)in + word, rows);
    UNROLL_VECTORS for (int i = 0; i < 4; i++) _mm256_storeu2_m128i(
        (__m128i*)(base + offsets[4 + i] + word), (__m128i*)(base + offsets[i] + word), rows[i]);
  }
}

#include "tkv1_paths.h"
END_TARGET
#endif
