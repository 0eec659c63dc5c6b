// One head's vector of one token, held by a warp: loading, smoothing and quantising it.
// Reference: kvcodec/attention/formats.py, whose bits these functions match.
//
// All 32 lanes must call each function together. Tensors may have any strides, and need only their
// elements' alignment. docs/formats/attention.md defines the formats.
#pragma once
#include "attention/pages.cuh"

// Lane l holds channel l of each quantisation block. Channels beyond the head's dimension are 0.
struct Vector {
  float x[BLOCKS];
};
#define LANE ((int)threadIdx.x % 32)
#define EACH_BLOCK(i) UNROLL for (int i = 0; i < BLOCKS; i++)
// This loops over the lane's channels that lie within the head.
#define EACH_HELD(i, channel) \
  EACH_BLOCK(i)               \
    if (const int channel = BLOCK_CHANNELS * i + LANE; channel < DIM)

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

// Applies the orthonormal Hadamard rotation, which is its own inverse, to runs of the largest power
// of two that divides DIM. The first butterflies cross lanes, and the rest stay in each lane.
INLINE void hadamard(Vector& v) {
  constexpr int size = DIM & -DIM;
  UNROLL for (int distance = 1; distance < MIN(size, 32); distance *= 2) {
    EACH_BLOCK(i) {
      const float other = __shfl_xor_sync(ALL_LANES, v.x[i], distance);
      v.x[i] = LANE & distance ? other - v.x[i] : v.x[i] + other;
    }
  }
  UNROLL for (int distance = 1; distance < size / 32; distance *= 2) {
    EACH_BLOCK(i) {
      if (i & distance) continue;
      const float a = v.x[i], b = v.x[i | distance];
      v.x[i] = a + b, v.x[i | distance] = a - b;
    }
  }
  const float norm = sqrtf(1.0f / size);
  EACH_BLOCK(i) v.x[i] *= norm;
}

INLINE float* means_of(const Layer& layer, int kind, int64_t head) {
  return layer.means + (2 * head + kind) * DIM;
}

// Centres and rotates a vector, so that no outlier channel sets its block's scale.
INLINE void smooth(Vector& v, const float* means) {
  EACH_HELD(i, c) v.x[i] -= means[c];
  hadamard(v);
}

// Undoes `smooth` for a sum of vectors whose weights add up to `weight`.
INLINE void unsmooth(Vector& v, float weight, const float* means) {
  hadamard(v);
  EACH_HELD(i, c) v.x[i] += weight * means[c];
}

INLINE int nearest_code(float x, float d, float low, float high) {
  return d == 0 ? 0 : (int)fminf(fmaxf(rintf(x / d), low), high);
}

// Returns this lane's code, and sets the block's scales. In a block of 16 channels, the upper lanes
// must repeat the values of the lower ones.
INLINE int quantise_block(int format, float x, uint16_t* d, uint16_t* m) {
  if (format == FORMAT_Q4) {
    const float low = 0.0f - warp_max(-x);  // adding to 0 turns -0 into 0
    *d = to_half((warp_max(x) + 0.0f - low) / 15), *m = to_half(low);
    return nearest_code(x - from_half(*m), from_half(*d), 0, 15);
  }
  const float peak = warp_max(fabsf(x));
  if (format == FORMAT_Q8) {
    *d = to_half(peak / 127);
    return nearest_code(x, from_half(*d), -127, 127);
  }
  // ggml takes the first peak's sign, and multiplies by the inverse of the scale before rounding.
  const int first = __ffs(__ballot_sync(ALL_LANES, fabsf(x) == peak)) - 1;
  const float scale = __shfl_sync(ALL_LANES, x, first) / -8;
  const float code = x * (scale == 0 ? 0 : 1 / scale) + 8.5f;
  *d = to_half(scale);
  // A subnormal scale has no finite inverse, so `code` may be infinite or NaN. That becomes 0.
  return fabsf(code) < 256 ? MIN((int)code, 15) : 0;
}

// Writes a vector's codes and scales as the page's `token`.
INLINE void quantise(const Vector& v, uint8_t* page, int format, int kind, int token) {
  if (format == FORMAT_F16) {
    EACH_HELD(i, c) ((uint16_t*)page)[code_index(format, kind, token, c)] = to_half(v.x[i]);
    return;
  }
  EACH_BLOCK(i) {
    const int channel = BLOCK_CHANNELS * i + LANE, at = code_index(format, kind, token, channel);
    const float x = __shfl_sync(ALL_LANES, v.x[i], channel < DIM ? LANE : LANE - 16);
    uint16_t d, m = 0;
    const int code = quantise_block(format, x, &d, &m), next = __shfl_xor_sync(ALL_LANES, code, 1);
    if (channel < DIM && format == FORMAT_Q8) page[at] = code;
    if (channel < DIM && format != FORMAT_Q8 && LANE % 2 == 0) page[at / 2] = code | next << 4;
    if (LANE < scale_count(format)) {
      scales_of(page, format, i)[LANE * PAGE_TOKENS + token] = LANE ? m : d;
    }
  }
}

INLINE Vector dequantise(const uint8_t* page, int format, int kind, int token) {
  Vector v = {};
  EACH_HELD(i, c) {
    const int at = code_index(format, kind, token, c);
    if (format == FORMAT_F16) {
      v.x[i] = from_half(((const uint16_t*)page)[at]);
      continue;
    }
    const uint16_t* scales = scales_of(page, format, i) + token;
    const int code = format == FORMAT_Q8 ? (int8_t)page[at] : page[at / 2] >> 4 * (at & 1) & 15;
    v.x[i] = (code - (format == FORMAT_Q4_0 ? 8 : 0)) * from_half(scales[0]);
    if (format == FORMAT_Q4) v.x[i] += from_half(scales[PAGE_TOKENS]);
  }
  return v;
}
