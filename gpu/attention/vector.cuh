// Moves a Vector between a warp's registers and a tensor, or a row in fp16.
//
// Tensors may have any strides, and need only their elements' alignment.
#pragma once
#include "attention/slabs.cuh"

INLINE int64_t offset_of(const StridedTensor& tensor, int sequence, int head, int token) {
  return sequence * tensor.strides[0] + head * tensor.strides[1] + token * tensor.strides[2];
}

INLINE Vector load(const StridedTensor& tensor, int sequence, int head, int token) {
  const int64_t first = offset_of(tensor, sequence, head, token), stride = tensor.strides[3];
  Vector v = {};
  if (tensor.dtype == FLOAT32) {
    EACH_HELD(i, c) v.x[i] = ((const float*)tensor.data)[first + c * stride];
    return v;
  }
  uint16_t bits[BLOCKS] = {};
  EACH_HELD(i, c) bits[i] = ((const uint16_t*)tensor.data)[first + c * stride];
  EACH_BLOCK(i) v.x[i] = tensor.dtype == FLOAT16 ? from_half(bits[i]) : from_bfloat(bits[i]);
  return v;
}

INLINE void store(const Vector& v, const StridedTensor& tensor, int sequence, int head, int token) {
  EACH_HELD(i, c) {
    const int64_t at = offset_of(tensor, sequence, head, token) + c * tensor.strides[3];
    const float x = v.x[i];
    if (tensor.dtype == FLOAT32) {
      ((float*)tensor.data)[at] = x;
    } else {  // the quantiser's error must not carry a value past fp16's largest
      ((uint16_t*)tensor.data)[at] = tensor.dtype == BFLOAT16 ? to_bfloat(x)
                                     : fabsf(x) > FP16_MAX    ? to_half(copysignf(FP16_MAX, x))
                                                              : to_half(x);
    }
  }
}

INLINE Vector load_halves(const uint16_t* row) {
  Vector v = {};
  EACH_HELD(i, c) v.x[i] = from_half(row[c]);
  return v;
}

INLINE void store_halves(const Vector& v, uint16_t* row) {
  EACH_HELD(i, c) row[c] = to_half(v.x[i]);
}

// Returns whether every channel is within ±limit, which NaN is not.
INLINE bool all_within(const Vector& v, float limit) {
  bool fits = true;
  EACH_BLOCK(i) fits &= fabsf(v.x[i]) <= limit;
  return __ballot_sync(ALL_LANES, !fits) == 0;
}
