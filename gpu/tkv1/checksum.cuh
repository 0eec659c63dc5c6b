// XXH3 (64 bits, seed 0) of more than 240 bytes at any address, by a thread block of XXH3_THREADS.
//
// common/xxh3.cuh explains the method, but takes only whole aligned words, which TKV1's pieces are
// not. This reads the aligned words that hold the bytes, and at most one more.
#pragma once
#include "common/xxh3.cuh"

INLINE uint64_t unaligned_word(const uint8_t* at) {
  const uint64_t* words = (const uint64_t*)((uint64_t)at & ~7ul);
  const uint32_t shift = (uint64_t)at % 8 * 8;
  return words[0] >> shift | words[1] << 1 << (63 - shift);
}

// All threads must make the call. Thread 0 gets the result.
INLINE uint64_t xxh3_of_bytes(const uint8_t* data, uint64_t size) {
  constexpr uint32_t BLOCKS = XXH3_THREADS / 8;  // at a time
  __shared__ uint64_t sums[XXH3_THREADS];
  const uint32_t i = threadIdx.x % 8;  // the thread's accumulator
  const uint64_t stripes = (size - 1) / 64, whole_blocks = stripes / 16;
  uint64_t accumulator = XXH3_STARTS[i];
  for (uint64_t first = 0; first <= whole_blocks; first += BLOCKS) {
    const uint64_t stripe = 16 * (first + threadIdx.x / 8);
    uint64_t products = 0, plain = 0;
    PARTLY_UNROLL for (uint32_t s = 0; s < 16; s++) {
      const uint64_t word = unaligned_word(data + 64 * MIN(stripe + s, stripes - 1) + 8 * i);
      if (stripe + s < stripes) products += keyed_product(word, XXH3_SECRET[s + i]), plain += word;
    }
    sums[threadIdx.x] = products + __shfl_xor_sync(0xffffffff, plain, 1);
    __syncthreads();
    for (uint32_t b = 0; threadIdx.x < 8 && b < BLOCKS && first + b <= whole_blocks; b++) {
      accumulator += sums[8 * b + i];
      if (first + b < whole_blocks) accumulator = scrambled(accumulator, i);
    }
    __syncthreads();
  }
  __shared__ uint64_t last_stripe[8];  // It may overlap the one before.
  if (threadIdx.x < 8) last_stripe[i] = unaligned_word(data + size - 64 + 8 * i);
  __syncthreads();
  if (threadIdx.x < 8) sums[i] = accumulator + last_stripe_term(last_stripe, i);
  __syncthreads();
  return merge_accumulators(sums, size);
}
