// Computes the XXH3 checksums of a container's pieces, one thread block to a piece.
//
// `spans` has two words for each piece: its address, and its size. The kernel replaces the size
// with the checksum. A piece is aligned to 8 bytes, and its size is a multiple of 8 and at
// least 16. The reference is the xxhash package.
#include "common/xxh3.cuh"

extern "C" __global__ void __launch_bounds__(XXH3_THREADS) checksums(uint64_t* spans) {
  uint64_t* span = spans + 2 * blockIdx.x;
  const uint64_t checksum = xxh3((const uint64_t*)span[0], span[1] / 8);
  __syncthreads();
  if (threadIdx.x == 0) span[1] = checksum;
}
