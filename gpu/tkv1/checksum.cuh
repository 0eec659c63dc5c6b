// An input of common/xxh3.cuh for bytes at any address, as TKV1's pieces are. It reads the aligned
// words that hold the bytes, and at most one more.
#pragma once
#include "common/xxh3.cuh"

INLINE uint64_t unaligned_word(const uint8_t* at) {
  const uint64_t* words = (const uint64_t*)((uint64_t)at & ~7ul);
  const uint32_t shift = (uint64_t)at % 8 * 8;
  return words[0] >> shift | words[1] << 1 << (63 - shift);
}

struct UnalignedBytes {
  const uint8_t *data, *end;
  __device__ uint64_t load(uint64_t index) const { return unaligned_word(data + 8 * index); }
  __device__ void keep(uint64_t, uint64_t) const {}
  __device__ uint64_t last_stripe(uint32_t i) const { return unaligned_word(end - 64 + 8 * i); }
};
