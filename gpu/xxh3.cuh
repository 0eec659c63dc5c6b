// XXH3 (64 bits, seed 0) by a block of XXH3_THREADS threads, for aligned input of 16, 24, 32... bytes.
// The reference is the xxhash package.
//
// Long input is hashed in blocks of 1024 bytes. What a block adds to the eight accumulators does not
// depend on their state, so the threads work those sums out side by side. Only the scrambling
// between blocks is serial.
#pragma once
#include "portable.h"

#define XXH3_THREADS 1024

// The algorithm's default secret, as little-endian words.
__device__ const uint64_t XXH3_SECRET[25] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072, 0x78e5c0cc4ee679cb,
    0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0, 0xcb00c391bb52283c, 0xa32e531b8b65d088,
    0x4ef90da297486471, 0xd8acdea946ef1938, 0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a,
    0x647378d9c97e9fc8, 0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af, 0};
constexpr uint64_t XXH3_PRIME = 0x9e3779b185ebca87;

INLINE uint64_t secret_at(uint32_t byte) {
  const uint64_t low = XXH3_SECRET[byte / 8], high = XXH3_SECRET[byte / 8 + 1];
  return byte % 8 ? low >> byte % 8 * 8 | high << (64 - byte % 8 * 8) : low;
}

INLINE uint64_t folded_product(uint64_t a, uint64_t b) { return a * b ^ __umul64hi(a, b); }

INLINE uint64_t mix_pair(const uint64_t* pair, uint32_t secret) {
  return folded_product(pair[0] ^ secret_at(secret), pair[1] ^ secret_at(secret + 8));
}

INLINE uint64_t avalanche(uint64_t hash) {
  hash = (hash ^ hash >> 37) * 0x165667919e3779f9;
  return hash ^ hash >> 32;
}

INLINE uint64_t xxh3_short(const uint64_t* data, uint32_t words) {
  if (words == 2) {
    const uint64_t low = data[0] ^ secret_at(24) ^ secret_at(32), high = data[1] ^ secret_at(40) ^ secret_at(48);
    const uint64_t swapped = (uint64_t)__byte_perm(low, 0, 0x0123) << 32 | __byte_perm(low >> 32, 0, 0x0123);
    return avalanche(16 + swapped + high + folded_product(low, high));
  }
  uint64_t hash = 8 * words * XXH3_PRIME;
  if (words <= 16) {
    for (uint32_t i = 0; 4 * i < words; i++)
      hash += mix_pair(data + 2 * i, 32 * i) + mix_pair(data + words - 2 * i - 2, 32 * i + 16);
    return avalanche(hash);
  }
  for (uint32_t i = 0; i < 8; i++) hash += mix_pair(data + 2 * i, 16 * i);
  hash = avalanche(hash);
  for (uint32_t i = 8; i < words / 2; i++) hash += mix_pair(data + 2 * i, 16 * (i - 8) + 3);
  return avalanche(hash + mix_pair(data + words - 2, 119));
}

// What the stripe at `words` adds to accumulator `i`.
INLINE uint64_t stripe_term(const uint64_t* words, uint32_t i, uint64_t key) {
  const uint64_t keyed = words[i] ^ key;
  return words[i ^ 1] + (keyed & 0xffffffff) * (keyed >> 32);
}

// The result is in thread 0.
INLINE uint64_t xxh3(const uint64_t* data, uint64_t words) {
  if (words <= 30) return xxh3_short(data, words);
  constexpr uint32_t BLOCKS = XXH3_THREADS / 8;  // at a time
  __shared__ uint64_t sums[XXH3_THREADS];
  const uint64_t starts[8] = {0xc2b2ae3d,         XXH3_PRIME, 0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
                              0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, 0x9e3779b1};
  const uint32_t i = threadIdx.x % 8;
  const uint64_t stripes = (words - 1) / 8, whole_blocks = stripes / 16, scramble_key = XXH3_SECRET[16 + i];
  uint64_t accumulator = starts[i];
  for (uint64_t first = 0; first <= whole_blocks; first += BLOCKS) {
    const uint64_t stripe = 16 * (first + threadIdx.x / 8);
    uint64_t sum = 0;
    UNROLL for (uint32_t s = 0; s < 16; s++)
      if (stripe + s < stripes) sum += stripe_term(data + 8 * (stripe + s), i, XXH3_SECRET[s + i]);
    __syncthreads();
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < 8)
      for (uint32_t b = 0; b < BLOCKS && first + b <= whole_blocks; b++) {
        accumulator += sums[8 * b + i];
        if (first + b < whole_blocks) accumulator = (accumulator ^ accumulator >> 47 ^ scramble_key) * 0x9e3779b1;
      }
  }
  __syncthreads();
  if (threadIdx.x < 8) sums[i] = accumulator + stripe_term(data + words - 8, i, secret_at(121 + 8 * i));
  __syncthreads();
  uint64_t hash = 8 * words * XXH3_PRIME;
  if (threadIdx.x == 0)
    for (uint32_t pair = 0; pair < 4; pair++) hash += mix_pair(sums + 2 * pair, 11 + 16 * pair);
  __syncthreads();
  return avalanche(hash);
}
