// The checksums of a container's pieces, a block to a piece.
#include "common/xxh3.cuh"

// Each span is a piece's offset from `bytes` and its size. The size is replaced by the checksum.
extern "C" __global__ void __launch_bounds__(XXH3_THREADS)
    checksums(const uint8_t* bytes, uint64_t* spans) {
  uint64_t* span = spans + 2 * blockIdx.x;
  const uint64_t checksum = xxh3((const uint64_t*)(bytes + span[0]), span[1] / 8);
  __syncthreads();
  if (threadIdx.x == 0) span[1] = checksum;
}
