// Sums and maxima over a block, whose size is a multiple of 32. Every thread gets the result.
#pragma once
#include "common/portable.h"

#define EACH_OF(i, count) for (uint32_t i = threadIdx.x; i < (count); i += blockDim.x)

template <typename Number, typename Combine>
INLINE Number team_reduce(Number x, Combine combine) {
  __shared__ Number of_warp[32];
  for (int distance = 16; distance; distance /= 2)
    x = combine(x, __shfl_xor_sync(0xffffffff, x, distance));
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  x = of_warp[0];
  for (uint32_t warp = 1; warp < blockDim.x / 32; warp++) x = combine(x, of_warp[warp]);
  return x;
}

INLINE double team_sum(double x) {
  return team_reduce(x, [](double a, double b) { return a + b; });
}

INLINE uint32_t team_most(uint32_t x) {
  return team_reduce(x, [](uint32_t a, uint32_t b) { return max(a, b); });
}
