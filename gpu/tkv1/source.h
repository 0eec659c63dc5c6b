// Reads a head of a cache as TKV1 codes it: pair by pair, in f32, with RoPE undone.
//
// The values must have the same bits as those of native/gather.c. The survey of the cache refuses
// bad slots. Here they read as slot 0, which every pool has.
#pragma once
#include "common/rope.h"
#include "common/rows.h"
#include "tkv1/jobs.h"

INLINE const char* source_row(const Place* place, SlotMap slots, char* head, uint32_t token) {
  uint32_t faults = 0;
  const char* row = row_address(place, slots, head, token, &faults);
  return row ? row : head;
}

// `dtype` is the place's, as a constant where that is faster. Padding is an element of 0.
INLINE void load_pair(const char* row, const Place* place, uint32_t dtype, Pair pair,
                      uint32_t* first, uint32_t* second) {
  *first = load_element(row + pair.first * place->channel_stride, dtype);
  *second = pair.second < 0 ? 0 : load_element(row + pair.second * place->channel_stride, dtype);
}

INLINE float half_to_value(uint32_t element) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16_t)element));
  return value;
#else
  return element_to_value(element, FLOAT16);
#endif
}

INLINE float source_value(uint32_t element, uint32_t dtype) {
  return dtype == FLOAT16 ? half_to_value(element) : element_to_value(element, dtype);
}

// Loads eight adjacent channels of f16 or bf16. The first must be aligned to 16 bytes.
INLINE void load_eight(const char* row, int32_t channel, uint32_t dtype, float* values) {
  const Vector vector = *(const Vector*)(row + 2 * channel);
  UNROLL for (int i = 0; i < 8; i++) {
    const uint32_t element = vector.words[i / 2] >> i % 2 * 16 & 0xffff;
    values[i] = dtype == FLOAT16 ? half_to_value(element) : element_to_value(element, BFLOAT16);
  }
}

INLINE void prefetch(const char* at) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
#else
  __builtin_prefetch(at);
#endif
}

INLINE void unrotate(float* a, float* b, uint64_t frequency, uint64_t position) {
  const Rotation rotation = rotation_at(frequency, position);
  rotate(a, b, rotation.cos, -rotation.sin);
}

// Rounds channels `begin`, `begin + stride` and so on of a small row (common/small_rows.h) to its
// unit. They are as the cache has them, with RoPE.
INLINE void read_small_row(const SmallRow* small, const Place* place, SlotMap slots,
                           int8_t* multiples, uint32_t begin, uint32_t stride) {
  const char* row = source_row(place, slots, head_address(place, small->head), small->row);
  for (uint32_t channel = begin; channel < small->dim; channel += stride) {
    const float value = load_value(row + channel * place->channel_stride, place->dtype);
    const float multiple = value / small->unit, limit = SMALL_ROW_UNITS;
    multiples[small->offset + channel] = (int8_t)rintf(MIN(MAX(multiple, -limit), limit));
  }
}
