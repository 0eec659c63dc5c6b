// Stores the rows of a bundle's lanes. It does what `store_token` in gpu/tkv1/lane_output.h does,
// but a whole row at a time, in loops that the compiler makes vectors of.
#pragma once

// Stores f16 or bf16 in the runs of eight that `pairs` names, at its first or its second channels.
INLINE void store_halves(char* row, uint32_t dtype, const Pair* pairs, int second,
                         const float* values, uint32_t count) {
  typedef uint32_t Eight __attribute__((vector_size(32)));
  for (uint32_t i = 0; i < count; i += 8) {
    const __m256 floats = _mm256_loadu_ps(values + i);
    // As in `narrow`, ties go to even. The values are finite.
    const __m256i upper = (__m256i)(((Eight)floats + 0x7fff + ((Eight)floats >> 16 & 1)) >> 16);
    const __m128i halves = dtype == FLOAT16 ? _mm256_cvtps_ph(floats, _MM_FROUND_TO_NEAREST_INT)
                                            : _mm_packus_epi32(_mm256_castsi256_si128(upper),
                                                               _mm256_extracti128_si256(upper, 1));
    _mm_storeu_si128((__m128i*)(row + 2 * (second ? pairs[i].second : pairs[i].first)), halves);
  }
}

static void store_to_outputs(void* outputs, uint32_t member, uint32_t t, const uint32_t* states) {
  LaneOutput* out = (LaneOutput*)outputs + member;
  char* row;
  if (!find_row(out, t, &row)) return;
  const Scaling scaling = scaling_of(out, t);
  const uint32_t dtype = out->place->dtype;
  float a[TKV1_MAX_WIDTH / 2], b[TKV1_MAX_WIDTH / 2];
  uint32_t peak = 0;
  dequantise(&scaling, states, 1, 0, scaling.half, a, b, &peak);
  check_peak(out, &scaling, peak);
  if (!row || !is_in_eights(out, row)) {
    for (uint32_t i = 0; i < scaling.half; i++) store_pair(out, row, scaling.pairs[i], a[i], b[i]);
  } else if (dtype == FLOAT32) {
    for (uint32_t i = 0; i < scaling.half; i += 8) {
      memcpy(row + 4 * scaling.pairs[i].first, a + i, 8 * sizeof(float));
      memcpy(row + 4 * scaling.pairs[i].second, b + i, 8 * sizeof(float));
    }
  } else {
    store_halves(row, dtype, scaling.pairs, 0, a, scaling.half);
    store_halves(row, dtype, scaling.pairs, 1, b, scaling.half);
  }
}
