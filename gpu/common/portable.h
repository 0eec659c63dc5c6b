// Lets one header compile both as C and as CUDA, so that tests without a GPU run the kernels' code.
// `bits_of` and `float_of` reinterpret an f32's bits, and `count_ones` is a population count.
#pragma once

#ifdef __CUDACC__

#ifdef __CUDACC_RTC__  // NVRTC has no standard headers
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long int64_t;
typedef unsigned long uint64_t;
#else
#include <stdint.h>
#endif

#define INLINE static __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_ON_GPU UNROLL  // keeps an array in registers in rare code, which C leaves rolled
#define PARTLY_UNROLL _Pragma("unroll 4")
#define WIDELY_UNROLL _Pragma("unroll 16")  // for a loop that mostly waits for its loads
#define NO_UNROLL _Pragma("unroll 1")
INLINE uint32_t bits_of(float value) { return __float_as_uint(value); }
INLINE float float_of(uint32_t bits) { return __uint_as_float(bits); }
INLINE uint32_t count_ones(uint32_t bits) { return __popc(bits); }

#else

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef ONLY_DECODERS  // The fuzzer's sanitizers would take minutes to compile every inlined copy.
#define INLINE static inline
#else
#define INLINE static inline __attribute__((always_inline))
#endif
#define UNROLL
#define UNROLL_ON_GPU
#define PARTLY_UNROLL
#define WIDELY_UNROLL
#define NO_UNROLL
INLINE uint32_t bits_of(float value) {
  uint32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}
INLINE float float_of(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}
INLINE uint32_t count_ones(uint32_t bits) { return __builtin_popcount(bits); }

#endif

#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
