// Sums and maxima over a thread block (a CTA), whose size is a multiple of 32.
//
// All of its threads must make the call, which is also a barrier, and all get the result. The C
// twins are in native/tkv2.c, where one thread stands for the thread block.
#pragma once
#include "common/portable.h"

// Shares a loop out among the threads.
#define EACH_OF(i, count) for (uint32_t i = threadIdx.x; i < (count); i += blockDim.x)

// Combines the numbers of a warp. 0 must be neutral, as it is for sums and unsigned maxima.
template <typename Number, typename Combine>
INLINE Number warp_reduce(Number x, Combine combine) {
  UNROLL for (int distance = 16; distance; distance /= 2) x =
      combine(x, __shfl_xor_sync(0xffffffff, x, distance));
  return x;
}

template <typename Number, typename Combine>
INLINE Number cta_reduce(Number x, Combine combine) {
  __shared__ Number of_warp[32];
  const uint32_t lane = threadIdx.x % 32;
  x = warp_reduce(x, combine);
  __syncthreads();
  if (lane == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / 32 ? of_warp[lane] : 0, combine);
}

INLINE double cta_sum(double x) {
  return cta_reduce(x, [](double a, double b) { return a + b; });
}

INLINE uint32_t cta_max(uint32_t x) {
  return cta_reduce(x, [](uint32_t a, uint32_t b) { return max(a, b); });
}
