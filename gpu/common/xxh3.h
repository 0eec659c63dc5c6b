// The parts of XXH3 (64 bits, seed 0) that the GPU (common/xxh3.cuh) and the CPU share.
//
// A short input is two or more whole 8-byte words. The reference is the xxhash package. All
// constants, offsets into the secret and length limits are those of the XXH3 specification, and so
// are the words "stripe" (64 bytes) and "block". A long input's stripes are added to eight
// accumulators, which are scrambled after each block. Its last 64 bytes come at the end, with keys
// of their own.
#pragma once
#include "common/portable.h"

#define XXH3_SHORT_WORDS 30
#define XXH3_BLOCK_STRIPES 16

#ifdef __CUDACC__
#define CONSTANT_TABLE __device__ const
INLINE uint64_t high_product(uint64_t a, uint64_t b) { return __umul64hi(a, b); }
INLINE uint64_t swap_bytes(uint64_t x) {
  return (uint64_t)__byte_perm(x, 0, 0x0123) << 32 | __byte_perm(x >> 32, 0, 0x0123);
}
#else
#define CONSTANT_TABLE static const
INLINE uint64_t high_product(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
INLINE uint64_t swap_bytes(uint64_t x) { return __builtin_bswap64(x); }
#endif

// The default secret, as little-endian words. A last word of 0 lets `secret_at` read past the end.
CONSTANT_TABLE uint64_t XXH3_SECRET[25] = {
    0xbe4ba423396cfeb8, 0x1cad21f72c81017c, 0xdb979083e96dd4de, 0x1f67b3b7a4a44072,
    0x78e5c0cc4ee679cb, 0x2172ffcc7dd05a82, 0x8e2443f7744608b8, 0x4c263a81e69035e0,
    0xcb00c391bb52283c, 0xa32e531b8b65d088, 0x4ef90da297486471, 0xd8acdea946ef1938,
    0x3f349ce33f76faa8, 0x1d4f0bc7c7bbdcf9, 0x3159b4cd4be0518a, 0x647378d9c97e9fc8,
    0xc3ebd33483acc5ea, 0xeb6313faffa081c5, 0x49daf0b751dd0d17, 0x9e68d429265516d3,
    0xfca1477d58be162b, 0xce31d07ad1b8f88f, 0x280416958f3acb45, 0x7e404bbbcafbd7af};
#define PRIME32_1 0x9e3779b1
#define PRIME64_1 0x9e3779b185ebca87
// The accumulators start from these, which are the specification's primes.
CONSTANT_TABLE uint64_t XXH3_STARTS[8] = {
    0xc2b2ae3d,         PRIME64_1,  0xc2b2ae3d27d4eb4f, 0x165667b19e3779f9,
    0x85ebca77c2b2ae63, 0x85ebca77, 0x27d4eb2f165667c5, PRIME32_1};

INLINE uint64_t secret_at(uint32_t byte) {
  const uint64_t low = XXH3_SECRET[byte / 8], high = XXH3_SECRET[byte / 8 + 1];
  return byte % 8 ? low >> byte % 8 * 8 | high << (64 - byte % 8 * 8) : low;
}

INLINE uint64_t mul128_fold64(uint64_t a, uint64_t b) { return a * b ^ high_product(a, b); }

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
    return avalanche(16 + swap_bytes(low) + high + mul128_fold64(low, high));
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

INLINE uint64_t scrambled(uint64_t accumulator, uint32_t i) {
  return (accumulator ^ accumulator >> 47 ^ XXH3_SECRET[XXH3_BLOCK_STRIPES + i]) * PRIME32_1;
}

// Gives what the input's last eight words add to accumulator `i`.
INLINE uint64_t last_stripe_term(const uint64_t* stripe, uint32_t i) {
  return stripe[i ^ 1] + keyed_product(stripe[i], secret_at(121 + 8 * i));
}

INLINE uint64_t merge_accumulators(const uint64_t* accumulators, uint64_t bytes) {
  uint64_t hash = bytes * PRIME64_1;
  for (uint32_t pair = 0; pair < 4; pair++) hash += mix16(accumulators + 2 * pair, 11 + 16 * pair);
  return avalanche(hash);
}
