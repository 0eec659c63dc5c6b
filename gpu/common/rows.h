// Finds a row of a Place, and converts its elements, alike in C and CUDA.
//
// An "element" is a number's bits in the array's own type, in the low bits of a word. A "value" is
// an f32. Elements must be aligned to their size. The slot map is not trusted: a slot outside the
// pages is reported, and never followed. The reference is torch's indexing and `Tensor.to`.
#pragma once
#include "common/place.h"

#define F32_INFINITY 0x7f800000u  // magnitudes from here on are not finite
#define F32_NAN 0x7fc00000u

// What one thread adds to a run's `status` (common/place.h).

typedef struct {
  uint32_t faults;
  uint32_t digest;  // the sum of the f32 bit patterns that a decode-only run did not store
} Outcome;

INLINE char* head_address(const Place* place, uint32_t head) {
  return (char*)place->data + head / place->heads * place->outer_stride +
         head % place->heads * place->head_stride;
}

// Gives the address of a row of the head that starts at `head`, or null if it is to be skipped.
INLINE char* row_address(const Place* place, SlotMap slots, char* head, int64_t row,
                         uint32_t* faults) {
  row += place->shift;
  if (!slots.data) return head + row * place->token_stride;
  const int64_t slot =
      slots.width == 8 ? ((const int64_t*)slots.data)[row] : ((const int32_t*)slots.data)[row];
  if ((uint64_t)slot >= (uint64_t)place->pages * place->page_size) {
    if (slot != -1) *faults |= FAULT_SLOT;
    return 0;
  }
  const uint32_t page = (uint32_t)slot / place->page_size;
  return head + page * place->outer_stride +
         ((uint32_t)slot - page * place->page_size) * place->token_stride;
}

INLINE float largest_finite(uint32_t dtype) {
  return dtype == FLOAT32       ? float_of(0x7f7fffff)
         : dtype == BFLOAT16    ? float_of(0x7f7f0000)
         : dtype == FLOAT16     ? 65504.0f
         : dtype == FLOAT8_E5M2 ? 57344.0f
                                : 448.0f;
}

// Clamps a value to +-limit. `peak` keeps the bits of the largest magnitude so far, for
// `overflows`. Magnitudes are ordered like their bits, and a NaN's are the highest of all.
INLINE float clamp_with_peak(float value, float limit, uint32_t* peak) {
  *peak = MAX(*peak, bits_of(value) & 0x7fffffff);
  return MIN(MAX(value, -limit), limit);
}

// Tells a value that the type cannot hold from a quantiser's overshoot, which may be clamped.
// Overshoot is at most `step`, plus one rounding of bf16, which is 1/256 of the value.
INLINE int overflows(float peak, float limit, float step) {
  return !(peak <= limit + limit / 256 + step);
}

// Rounds to a smaller floating-point format, ties to even. The format must be able to hold the
// value. 23 and 127 are the mantissa bits and the exponent bias of f32.
INLINE uint32_t narrow(float value, int exponent_bits, int mantissa_bits) {
  const uint32_t bias = (1u << (exponent_bits - 1)) - 1, dropped = 23 - mantissa_bits;
  const uint32_t magnitude = bits_of(value) & 0x7fffffff;
  const uint32_t sign = bits_of(value) >> 31 << (exponent_bits + mantissa_bits);
  if (exponent_bits < 8 && magnitude < (128 - bias) << 23) {
    // Adding a number whose last place is the smallest subnormal makes the adder do the rounding.
    const uint32_t anchor = (128 - bias + dropped) << 23;
    return sign | (bits_of(float_of(magnitude) + float_of(anchor)) - anchor);
  }
  const uint32_t half = (1u << (dropped - 1)) - 1 + (magnitude >> dropped & 1);
  return sign | (magnitude - ((127 - bias) << 23) + half) >> dropped;
}

// This is the inverse of `narrow`, for finite numbers.
INLINE float widen(uint32_t element, int exponent_bits, int mantissa_bits) {
  const uint32_t bias = (1u << (exponent_bits - 1)) - 1, width = exponent_bits + mantissa_bits;
  const uint32_t magnitude = element & ((1u << width) - 1);
  const float value = magnitude >> mantissa_bits
                          ? float_of((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23))
                          : (float)magnitude * float_of((128 - bias - mantissa_bits) << 23);
  return float_of(bits_of(value) | element >> width << 31);
}

INLINE uint32_t element_bits(uint32_t dtype) {
  return dtype == FLOAT32 ? 32 : dtype <= BFLOAT16 ? 16 : 8;
}

INLINE uint32_t mantissa_bits(uint32_t dtype) {
  return dtype == FLOAT32       ? 23
         : dtype == FLOAT16     ? 10
         : dtype == BFLOAT16    ? 7
         : dtype == FLOAT8_E5M2 ? 2
                                : 3;
}

// Gives the first magnitude that is not finite. E4M3 has no infinity, so there it is a NaN.
INLINE uint32_t first_non_finite(uint32_t dtype) {
  const uint32_t all = (1u << (element_bits(dtype) - 1)) - 1;
  return dtype == FLOAT8_E4M3FN ? all : all >> mantissa_bits(dtype) << mantissa_bits(dtype);
}

INLINE float element_to_value(uint32_t element, uint32_t dtype) {
  if (dtype == FLOAT32 || dtype == BFLOAT16) return float_of(element << (32 - element_bits(dtype)));
  const uint32_t sign = element >> (element_bits(dtype) - 1);
  const uint32_t magnitude = element ^ sign << (element_bits(dtype) - 1);
  if (UNLIKELY(magnitude >= first_non_finite(dtype))) {
    const int infinite = magnitude == first_non_finite(dtype) && dtype != FLOAT8_E4M3FN;
    return float_of(sign << 31 | (infinite ? F32_INFINITY : F32_NAN));
  }
  return dtype == FLOAT16       ? widen(element, 5, 10)
         : dtype == FLOAT8_E5M2 ? widen(element, 5, 2)
                                : widen(element, 4, 3);
}

// Rounds two values to f16 or bf16, and packs them into a word with `low` at the lower address.
INLINE uint32_t pack_halves(float low, float high, uint32_t dtype) {
#ifdef __CUDACC__
  uint32_t word;
  if (dtype == BFLOAT16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  return dtype == BFLOAT16 ? narrow(low, 8, 7) | narrow(high, 8, 7) << 16
                           : narrow(low, 5, 10) | narrow(high, 5, 10) << 16;
#endif
}

// The value must be within the type's finite range.
INLINE uint32_t value_to_element(float value, uint32_t dtype) {
  return dtype == FLOAT32       ? bits_of(value)
         : dtype <= BFLOAT16    ? pack_halves(value, 0, dtype) & 0xffff
         : dtype == FLOAT8_E5M2 ? narrow(value, 5, 2)
                                : narrow(value, 4, 3);
}

// Converts an element to the type of `to`, and applies its gain. Unlike a lossy value, the element
// may be infinite or a NaN, and then stays so.
INLINE uint32_t convert_element(uint32_t element, uint32_t from, const Place* to,
                                uint32_t* faults) {
  const float value = element_to_value(element, from), limit = largest_finite(to->dtype);
  const uint32_t magnitude = bits_of(value) & 0x7fffffff, sign = element_bits(to->dtype) - 1;
  if (magnitude >= F32_INFINITY)
    return bits_of(value) >> 31 << sign |
           (magnitude > F32_INFINITY ? (1u << sign) - 1 : first_non_finite(to->dtype));
  if (overflows(fabsf(value * to->gain), limit, 0)) *faults |= FAULT_OVERFLOW;
  return value_to_element(MIN(MAX(value * to->gain, -limit), limit), to->dtype);
}

INLINE uint32_t load_element(const char* at, uint32_t dtype) {
  return dtype == FLOAT32    ? *(const uint32_t*)at
         : dtype <= BFLOAT16 ? *(const uint16_t*)at
                             : *(const uint8_t*)at;
}

INLINE void store_element(char* at, uint32_t dtype, uint32_t element) {
  if (dtype == FLOAT32)
    *(uint32_t*)at = element;
  else if (dtype <= BFLOAT16)
    *(uint16_t*)at = element;
  else
    *(uint8_t*)at = element;
}

INLINE float load_value(const char* at, uint32_t dtype) {
  return element_to_value(load_element(at, dtype), dtype);
}

INLINE void store_value(char* at, uint32_t dtype, float value) {
  store_element(at, dtype, value_to_element(value, dtype));
}

typedef struct __attribute__((aligned(16))) {
  uint32_t words[4];
} Vector;

// Stores eight adjacent channels of f32, f16 or bf16. The first must be aligned to 16 bytes.
INLINE void store_eight(char* row, int32_t channel, uint32_t dtype, const float* values) {
  Vector vector;
  if (dtype == FLOAT32) {
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int i = 0; i < 4; i++) vector.words[i] = bits_of(values[4 * half + i]);
      ((Vector*)(row + 4 * channel))[half] = vector;
    }
  } else {
    UNROLL for (int i = 0; i < 4; i++) vector.words[i] =
        pack_halves(values[2 * i], values[2 * i + 1], dtype);
    *(Vector*)(row + 2 * channel) = vector;
  }
}
