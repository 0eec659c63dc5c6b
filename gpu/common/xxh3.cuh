// XXH3 (64 bits, seed 0), computed by one thread block of XXH3_THREADS threads. common/xxh3.h
// explains the terms.
//
// What a block adds to the eight accumulators does not depend on their state, so the warps take
// blocks side by side. Only the scrambling between blocks is serial. The first warp does that for
// one round of blocks, while the others sum up the next.
//
// The bytes come from an "input", of which each thread has its own copy. It has three methods:
//
//   load(index)        gives the 8-byte word of that index. A thread's indices only ever rise.
//   keep(index, word)  is called with each loaded word, once the loads around it are under way.
//   last_stripe(i)     gives word i of the last 64 bytes. Its thread loads nothing else.
#pragma once
#include "common/xxh3.h"

#define XXH3_THREADS 1024
#define XXH3_WARP_BLOCKS 3  // A warp has so many blocks in flight.
#define XXH3_ROUND_BLOCKS (XXH3_WARP_BLOCKS * (XXH3_THREADS / 32 - 1))
#define XXH3_BLOCK_WORDS (8 * XXH3_BLOCK_STRIPES)

// A warp sums up XXH3_WARP_BLOCKS blocks from word `first` on, as far as they lie before word
// `end`. Thread t takes word t % 8 of every fourth stripe. `sums` gets eight words for each block.
template <typename Input>
INLINE void sum_blocks(Input& input, uint64_t first, uint64_t end, const uint64_t* keys,
                       uint64_t* sums) {
  const uint32_t lane = threadIdx.x % 32;
  const int32_t left = (int32_t)MIN(end - MIN(first, end), 1u << 30) - (int32_t)lane;
  uint64_t words[XXH3_WARP_BLOCKS][4];  // all at once, so that the loads overlap
  UNROLL for (int b = 0; b < XXH3_WARP_BLOCKS; b++) UNROLL for (int r = 0; r < 4; r++) {
    const int32_t at = b * XXH3_BLOCK_WORDS + 32 * r;
    words[b][r] = at < left ? input.load(first + lane + at) : 0;
  }
  UNROLL for (int b = 0; b < XXH3_WARP_BLOCKS; b++) {
    uint64_t sum = 0, plain = 0;  // the plain words go to the neighbouring accumulator
    UNROLL for (int r = 0; r < 4; r++) {
      const int32_t at = b * XXH3_BLOCK_WORDS + 32 * r;
      if (at < left) {
        sum += keyed_product(words[b][r], keys[r]);
        input.keep(first + lane + at, words[b][r]);
      }
      plain += words[b][r];
    }
    sum += __shfl_xor_sync(0xffffffff, plain, 1);
    sum += __shfl_xor_sync(0xffffffff, sum, 8);
    sum += __shfl_xor_sync(0xffffffff, sum, 16);
    if (lane < 8) sums[8 * b + lane] = sum;
  }
}

// Hashes more than 240 bytes. All threads must make the call. Thread 0 gets the result.
template <typename Input>
INLINE uint64_t xxh3_long(Input input, uint64_t bytes) {
  __shared__ uint64_t sums[2][8 * XXH3_ROUND_BLOCKS], last_stripe[8];
  const uint32_t i = threadIdx.x % 8, warp = threadIdx.x / 32;
  // The block after the whole ones, which may be empty, is added but not scrambled.
  const uint64_t stripes = (bytes - 1) / 64, whole_blocks = stripes / XXH3_BLOCK_STRIPES;
  uint64_t accumulator = XXH3_STARTS[i], keys[4];
  UNROLL for (int r = 0; r < 4; r++) keys[r] = XXH3_SECRET[4 * r + threadIdx.x % 32 / 8 + i];
  if (threadIdx.x < 8) last_stripe[i] = input.last_stripe(i);
  uint32_t turn = 0;
  for (uint64_t first = 0; first <= whole_blocks; first += XXH3_ROUND_BLOCKS, turn ^= 1) {
    const uint32_t own = (warp - 1) * XXH3_WARP_BLOCKS;
    if (warp)
      sum_blocks(input, (first + own) * XXH3_BLOCK_WORDS, 8 * stripes, keys, sums[turn] + 8 * own);
    __syncthreads();
    if (threadIdx.x >= 8) continue;
    const uint32_t whole = MIN(whole_blocks - first, XXH3_ROUND_BLOCKS);
#pragma unroll 8
    for (uint32_t b = 0; b < whole; b++)
      accumulator = scrambled(accumulator + sums[turn][8 * b + i], i);
    if (whole < XXH3_ROUND_BLOCKS) accumulator += sums[turn][8 * whole + i];
  }
  if (threadIdx.x < 8) sums[turn][i] = accumulator + last_stripe_term(last_stripe, i);
  __syncthreads();
  const uint64_t hash = threadIdx.x == 0 ? merge_accumulators(sums[turn], bytes) : 0;
  __syncthreads();
  return hash;
}

struct AlignedWords {
  const uint64_t *data, *end;
  __device__ uint64_t load(uint64_t index) const { return data[index]; }
  __device__ void keep(uint64_t, uint64_t) const {}
  __device__ uint64_t last_stripe(uint32_t i) const { return (end - 8)[i]; }
};

// Does the same for two or more whole, aligned words.
INLINE uint64_t xxh3(const uint64_t* data, uint64_t words) {
  if (words <= XXH3_SHORT_WORDS) return xxh3_short(data, words);
  return xxh3_long(AlignedWords{data, data + words}, 8 * words);
}
