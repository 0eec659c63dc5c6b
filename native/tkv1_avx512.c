// TKV1's vector coder for AVX-512. tkv1_bundle.h lists what this layer provides.
#ifdef __x86_64__
#include <immintrin.h>

#include "tkv1/quantise.h"
#include "tkv1_path.h"
#include "tkv2_path.h"

BEGIN_TARGET("avx512f,avx512bw,avx512vl,avx512dq,avx512cd,fma,f16c")
#define PATH tkv1_avx512
#define MIN_LANES 5
#define WIDTH 16

typedef uint32_t Uints __attribute__((vector_size(4 * WIDTH)));
typedef __mmask16 Mask;
#define RAW(x) ((__m512i)(x))

INLINE Mask at_least(Mask among, Uints a, Uints b) {
  return _mm512_mask_cmpge_epu32_mask(among, RAW(a), RAW(b));
}
INLINE Mask equal(Mask among, Uints a, Uints b) {
  return _mm512_mask_cmpeq_epu32_mask(among, RAW(a), RAW(b));
}
INLINE Mask exceeds(Uints a, int32_t b) {
  return _mm512_cmpgt_epi32_mask(RAW(a), _mm512_set1_epi32(b));
}
INLINE Mask every_lane(void) { return 0xffff; }
INLINE Mask negative_lanes(Uints x) { return _mm512_movepi32_mask(RAW(x)); }
INLINE Mask except(Mask a, Mask b) { return _kandn_mask16(b, a); }
INLINE int any_lane(Mask mask) { return mask; }
INLINE Uints where(Mask mask, Uints a, Uints b) {
  return (Uints)_mm512_mask_blend_epi32(mask, RAW(b), RAW(a));
}
INLINE Uints add_where(Mask mask, Uints a, Uints b) {
  return (Uints)_mm512_mask_add_epi32(RAW(a), mask, RAW(a), RAW(b));
}
INLINE Uints subtract_where(Mask mask, Uints a, Uints b) {
  return (Uints)_mm512_mask_sub_epi32(RAW(a), mask, RAW(a), RAW(b));
}
INLINE Uints min(Uints a, Uints b) { return (Uints)_mm512_min_epu32(RAW(a), RAW(b)); }
INLINE Uints max(Uints a, Uints b) { return (Uints)_mm512_max_epu32(RAW(a), RAW(b)); }
INLINE Uints magnitudes(Uints x) { return (Uints)_mm512_abs_epi32(RAW(x)); }
INLINE Uints shift_left(Uints x, Uints bits) { return (Uints)_mm512_sllv_epi32(RAW(x), RAW(bits)); }
INLINE Uints shift_right(Uints x, Uints bits) {
  return (Uints)_mm512_srlv_epi32(RAW(x), RAW(bits));
}
INLINE Uints multiply_halves(Uints a, Uints b) { return (Uints)_mm512_mulhi_epu16(RAW(a), RAW(b)); }
INLINE Uints zero_byte_bits(Uints x, int max_bytes) {
  return (Uints)_mm512_lzcnt_epi32(RAW(x)) & 24;
}

INLINE Uints swap_lane_bytes(Uints x) {
  const __m512i order = _mm512_set4_epi32(0x0c0d0e0f, 0x08090a0b, 0x04050607, 0x00010203);
  return (Uints)_mm512_shuffle_epi8(RAW(x), order);
}

// Transposes the 4 x 4 words in each 128 bits of four vectors.
INLINE void transpose_fours(const __m512i* in, __m512i* out) {
  const __m512i a = _mm512_unpacklo_epi32(in[0], in[1]), b = _mm512_unpackhi_epi32(in[0], in[1]);
  const __m512i c = _mm512_unpacklo_epi32(in[2], in[3]), d = _mm512_unpackhi_epi32(in[2], in[3]);
  out[0] = _mm512_unpacklo_epi64(a, c), out[1] = _mm512_unpackhi_epi64(a, c);
  out[2] = _mm512_unpacklo_epi64(b, d), out[3] = _mm512_unpackhi_epi64(b, d);
}

// Vector i of the eight that are loaded has the words of lane i % 4 + i / 4 * 8, and then those of
// the lane four further on.
#define FIRST_LANE(i) ((i) % 4 + (i) / 4 * 8)

INLINE void load_eights(const uint32_t* base, const uint32_t* offsets, Uints out[8]) {
  __m512i rows[8], fours[8];
  UNROLL_VECTORS for (int i = 0; i < 8; i++) {
    const __m256i low = _mm256_loadu_si256((const __m256i*)(base + offsets[FIRST_LANE(i)]));
    const __m256i high = _mm256_loadu_si256((const __m256i*)(base + offsets[FIRST_LANE(i) + 4]));
    rows[i] = _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
  }
  transpose_fours(rows, fours), transpose_fours(rows + 4, fours + 4);
  UNROLL_VECTORS for (int i = 0; i < 4; i++) {
    out[i] = (Uints)_mm512_shuffle_i32x4(fours[i], fours[4 + i], 0x88);
    out[4 + i] = (Uints)_mm512_shuffle_i32x4(fours[i], fours[4 + i], 0xdd);
  }
}

INLINE void store_eights(uint32_t* base, const uint32_t* offsets, const Uints in[8]) {
  const __m512i first = _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11);
  const __m512i second = _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15);
  __m512i rows[8], fours[8];
  UNROLL_VECTORS for (int i = 0; i < 4; i++) {
    fours[i] = _mm512_permutex2var_epi64(RAW(in[i]), first, RAW(in[4 + i]));
    fours[4 + i] = _mm512_permutex2var_epi64(RAW(in[i]), second, RAW(in[4 + i]));
  }
  transpose_fours(fours, rows), transpose_fours(fours + 4, rows + 4);
  UNROLL_VECTORS for (int i = 0; i < 8; i++) {
    _mm256_storeu_si256((__m256i*)(base + offsets[FIRST_LANE(i)]), _mm512_castsi512_si256(rows[i]));
    _mm256_storeu_si256((__m256i*)(base + offsets[FIRST_LANE(i) + 4]),
                        _mm512_extracti64x4_epi64(rows[i], 1));
  }
}

#include "tkv1_paths.h"
END_TARGET
#endif
