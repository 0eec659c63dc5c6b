// Finding a row of a Place, and converting its elements. The reference is torch's indexing and
// `to`.
#pragma once
#include "common/place.h"

#define F32_INFINITY 0x7f800000u  // magnitudes from here on are not finite

typedef struct {
  uint32_t faults;
  uint32_t digest;  // the sum of the f32 bit patterns that a decode-only run did not store
} Outcome;

INLINE char* head_address(const Place* place, uint32_t head) {
  return (char*)place->data + head / place->heads * place->outer_stride +
         head % place->heads * place->head_stride;
}

// The address of a row of the head at `head`, or null if it is to be skipped.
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

// `peak` keeps the largest magnitude's bits, which are highest of all for a NaN.
INLINE float clamped(float value, float limit, uint32_t* peak) {
  *peak = MAX(*peak, bits_of(value) & 0x7fffffff);
  return MIN(MAX(value, -limit), limit);
}

// Up to a step beyond the limit is the quantiser's overshoot. More is a value that the type lacks.
INLINE int overflows(float peak, float limit, float step) {
  return !(peak <= limit + limit / 256 + step);
}

// Rounds to the nearest even in a smaller format, which must be able to hold the value.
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

// The inverse of `narrow`, for finite numbers.
INLINE float widen(uint32_t code, int exponent_bits, int mantissa_bits) {
  const uint32_t bias = (1u << (exponent_bits - 1)) - 1, width = exponent_bits + mantissa_bits;
  const uint32_t magnitude = code & ((1u << width) - 1);
  const float value = magnitude >> mantissa_bits
                          ? float_of((magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23))
                          : (float)magnitude * float_of((128 - bias - mantissa_bits) << 23);
  return float_of(bits_of(value) | code >> width << 31);
}

// An element's bits are its "code".

INLINE uint32_t code_bits(uint32_t dtype) {
  return dtype == FLOAT32 ? 32 : dtype <= BFLOAT16 ? 16 : 8;
}

INLINE uint32_t mantissa_bits(uint32_t dtype) {
  return dtype == FLOAT32       ? 23
         : dtype == FLOAT16     ? 10
         : dtype == BFLOAT16    ? 7
         : dtype == FLOAT8_E5M2 ? 2
                                : 3;
}

// The first magnitude that is not finite. E4M3 has no infinity, so there it is a NaN.
INLINE uint32_t infinite_code(uint32_t dtype) {
  const uint32_t all = (1u << (code_bits(dtype) - 1)) - 1;
  return dtype == FLOAT8_E4M3FN ? all : all >> mantissa_bits(dtype) << mantissa_bits(dtype);
}

INLINE float value_of(uint32_t code, uint32_t dtype) {
  if (dtype == FLOAT32 || dtype == BFLOAT16) return float_of(code << (32 - code_bits(dtype)));
  const uint32_t sign = code >> (code_bits(dtype) - 1),
                 magnitude = code ^ sign << (code_bits(dtype) - 1);
  if (UNLIKELY(magnitude >= infinite_code(dtype))) {
    const int infinite = magnitude == infinite_code(dtype) && dtype != FLOAT8_E4M3FN;
    return float_of(sign << 31 | (infinite ? 0x7f800000 : 0x7fc00000));
  }
  return dtype == FLOAT16       ? widen(code, 5, 10)
         : dtype == FLOAT8_E5M2 ? widen(code, 5, 2)
                                : widen(code, 4, 3);
}

// Two values as one word of a 16-bit type, `low` at the lower address.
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
INLINE uint32_t code_of(float value, uint32_t dtype) {
  return dtype == FLOAT32       ? bits_of(value)
         : dtype <= BFLOAT16    ? pack_halves(value, 0, dtype) & 0xffff
         : dtype == FLOAT8_E5M2 ? narrow(value, 5, 2)
                                : narrow(value, 4, 3);
}

// For a destination of another type. Unlike a lossy value, this one may be infinite or a NaN.
INLINE uint32_t converted(uint32_t code, uint32_t from, const Place* to, uint32_t* faults) {
  const float value = value_of(code, from), limit = largest_finite(to->dtype);
  const uint32_t magnitude = bits_of(value) & 0x7fffffff, sign = code_bits(to->dtype) - 1;
  if (magnitude >= F32_INFINITY)
    return bits_of(value) >> 31 << sign |
           (magnitude > F32_INFINITY ? (1u << sign) - 1 : infinite_code(to->dtype));
  if (overflows(fabsf(value * to->gain), limit, 0)) *faults |= FAULT_OVERFLOW;
  return code_of(MIN(MAX(value * to->gain, -limit), limit), to->dtype);
}

INLINE uint32_t load_code(const char* at, uint32_t dtype) {
  return dtype == FLOAT32    ? *(const uint32_t*)at
         : dtype <= BFLOAT16 ? *(const uint16_t*)at
                             : *(const uint8_t*)at;
}

INLINE void store_code(char* at, uint32_t dtype, uint32_t code) {
  if (dtype == FLOAT32)
    *(uint32_t*)at = code;
  else if (dtype <= BFLOAT16)
    *(uint16_t*)at = code;
  else
    *(uint8_t*)at = code;
}

INLINE float load_element(const char* at, uint32_t dtype) {
  return value_of(load_code(at, dtype), dtype);
}

INLINE void store_element(char* at, uint32_t dtype, float value) {
  store_code(at, dtype, code_of(value, dtype));
}

typedef struct __attribute__((aligned(16))) {
  uint32_t words[4];
} Vector;

// Eight adjacent channels of f32, f16 or bf16, in 16-byte stores.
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
