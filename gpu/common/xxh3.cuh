// XXH3 (64 bits, seed 0), computed by one thread block of XXH3_THREADS threads.
//
// The input is aligned to 8 bytes, and is two or more whole 8-byte words. The reference is the
// xxhash package. All constants, offsets into the secret and length limits are those of the XXH3
// specification, and so are the words "stripe" (64 bytes) and "block" (16 stripes).
//
// What a block adds to the eight accumulators does not depend on their state, so eight threads
// take each block, side by side with the others. Only the scrambling between blocks is serial.
#pragma once
#include "common/portable.h"

#define XXH3_THREADS 1024

// The default secret, as little-endian words. A last word of 0 lets `secret_at` read past the end.
__device__ const uint64_t XXH3_SECRET[25] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
#define PRIME32_1 0x9e3779b1
constexpr uint64_t PRIME64_1 = 0x9e3779b185ebca87;
// The accumulators start from these, which are the specification's primes.
__device__ const uint64_t XXH3_STARTS[8] = {
    0xc2b2ae3d,         PRIME64_1,  0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
    0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, PRIME32_1};

INLINE uint64_t secret_at(uint32_t byte) {
  const uint64_t low = XXH3_SECRET[byte / 8], high = XXH3_SECRET[byte / 8 + 1];
  return byte % 8 ? low >> byte % 8 * 8 | high << (64 - byte % 8 * 8) : low;
}

INLINE uint64_t mul128_fold64(uint64_t a, uint64_t b) { return a * b ^ __umul64hi(a, b); }

INLINE uint64_t mix16(const uint64_t* pair, uint32_t secret) {
  return mul128_fold64(pair[0] ^ secret_at(secret), pair[1] ^ secret_at(secret + 8));
}

INLINE uint64_t avalanche(uint64_t hash) {
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
  return hash ^ hash >> 32;
}

// Hashes up to 240 bytes, in XXH3's three cases: up to 16, up to 128, and more.
INLINE uint64_t xxh3_short(const uint64_t* data, uint32_t words) {
  if (words == 2) {
    const uint64_t low = data[0] ^ secret_at(24) ^ secret_at(32),
                   high = data[1] ^ secret_at(40) ^ secret_at(48);
    const uint64_t swapped =
        (uint64_t)__byte_perm(low, 0, 0x0123) << 32 | __byte_perm(low >> 32, 0, 0x0123);
    return avalanche(16 + swapped + high + mul128_fold64(low, high));
  }
  uint64_t hash = 8 * words * PRIME64_1;
  if (words <= 16) {
    for (uint32_t i = 0; 4 * i < words; i++)
      hash += mix16(data + 2 * i, 32 * i) + mix16(data + words - 2 * i - 2, 32 * i + 16);
    return avalanche(hash);
  }
  for (uint32_t i = 0; i < 8; i++) hash += mix16(data + 2 * i, 16 * i);
  hash = avalanche(hash);
  for (uint32_t i = 8; i < words / 2; i++) hash += mix16(data + 2 * i, 16 * (i - 8) + 3);
  return avalanche(hash + mix16(data + words - 2, 119));
}

INLINE uint64_t keyed_product(uint64_t word, uint64_t key) {
  return (uint64_t)(uint32_t)(word ^ key) * (uint32_t)((word ^ key) >> 32);
}

// All threads must make the call. Thread 0 gets the result.
INLINE uint64_t xxh3(const uint64_t* data, uint64_t words) {
  if (words <= 30) return xxh3_short(data, words);
  constexpr uint32_t BLOCKS = XXH3_THREADS / 8;  // at a time
  __shared__ uint64_t sums[XXH3_THREADS], keys[24];
  const uint32_t i = threadIdx.x % 8;
  const uint64_t stripes = (words - 1) / 8, whole_blocks = stripes / 16,
                 scramble_key = XXH3_SECRET[16 + i];
  uint64_t accumulator = XXH3_STARTS[i];
  if (threadIdx.x < 24) keys[threadIdx.x] = XXH3_SECRET[threadIdx.x];
  __syncthreads();
  for (uint64_t first = 0; first <= whole_blocks; first += BLOCKS) {
    const uint64_t stripe = 16 * (first + threadIdx.x / 8);
    uint64_t products = 0, plain = 0;  // the plain words go to the neighbouring accumulator
    UNROLL for (uint32_t half = 0; half < 16; half += 8) {
      uint64_t loaded[8];  // all at once, so that the loads overlap
      UNROLL for (uint32_t s = 0; s < 8; s++) loaded[s] =
          data[8 * MIN(stripe + half + s, stripes - 1) + i];
      UNROLL for (uint32_t s = 0; s < 8; s++) {
        if (stripe + half + s < stripes)
          products += keyed_product(loaded[s], keys[half + s + i]), plain += loaded[s];
      }
    }
    products += __shfl_xor_sync(0xffffffff, plain, 1);
    __syncthreads();
    sums[threadIdx.x] = products;
    __syncthreads();
    if (threadIdx.x < 8) {
      const uint32_t scrambled = MIN(whole_blocks - first, BLOCKS);
#pragma unroll 8
      for (uint32_t b = 0; b < scrambled; b++) {
        accumulator += sums[8 * b + i];
        accumulator = (accumulator ^ accumulator >> 47 ^ scramble_key) * PRIME32_1;
      }
      if (scrambled < BLOCKS) accumulator += sums[8 * scrambled + i];
    }
  }
  __syncthreads();
  if (threadIdx.x < 8)
    sums[i] = accumulator + data[words - 8 + (i ^ 1)] +
              keyed_product(data[words - 8 + i], secret_at(121 + 8 * i));
  __syncthreads();
  uint64_t hash = 8 * words * PRIME64_1;
  if (threadIdx.x == 0)
    for (uint32_t pair = 0; pair < 4; pair++) hash += mix16(sums + 2 * pair, 11 + 16 * pair);
  __syncthreads();
  return avalanche(hash);
}
