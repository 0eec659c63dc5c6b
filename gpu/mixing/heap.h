// The heap in which an encoder's tasks leave the parts of pieces, in any order, and MIX_PACK, which
// puts those in order. If the heap runs out, `heap_used` tells the host how much was needed.
#pragma once
#include "mixing/tile.h"

// Records a part's size, and gives its room, padded at the front; or null if the heap is full.
INLINE uint64_t* claim_part(const MixLaunch* launch, uint64_t number, uint32_t bytes) {
  const uint32_t words = padded(bytes) / 8, at = claim(launch->heap_used, words);
  const MixPart part = {at, bytes};
  ONE_LANE launch->parts[number] = part;
  return (uint64_t)at + words <= launch->heap_words ? launch->heap + at : 0;
}

INLINE void copy_words(uint64_t* to, const uint64_t* from, uint32_t count) {
#ifdef __CUDACC__
  for (uint32_t word = FIRST_OWN_LANE; word < count; word += 32 * 8) {
    uint64_t loaded[8];  // all at once, so that the loads overlap
    UNROLL for (uint32_t i = 0; i < 8; i++) loaded[i] = from[MIN(word + 32 * i, count - 1)];
    UNROLL for (uint32_t i = 0; i < 8; i++) {
      if (word + 32 * i < count) to[word + 32 * i] = loaded[i];
    }
  }
#else
  memcpy(to, from, 8 * (size_t)count);
#endif
}

INLINE uint32_t words_in(const MixPart* parts, uint32_t count) {
  Uints words[VECS], sum = splat(0);
  EACH_LANE(l) {
    LANE(words, l) = 0;
    for (uint32_t i = l; i < count; i += LANES) LANE(words, l) += padded(parts[i].bytes) / 8;
  }
  EACH_VEC(k) sum += words[k];
  return reduce_add(sum);
}

// Puts the task's piece together at `piece`, and gives its size in words. The heap must not have
// run out. Part 0 has left room for the directory.
INLINE uint32_t pack_piece(const Task* task, uint64_t* piece) {
  const MixLaunch* launch = task->launch;
  const MixPart* parts = launch->parts + part_number(task) - 1;
  const uint32_t count = 1 + tiles_in(launch, task->layer);
  const uint32_t directory = directory_bytes(launch, task->layer);
  EACH_WARP(number, 0, count) {
    const uint32_t at = words_in(parts, number), words = padded(parts[number].bytes) / 8;
    const uint32_t skipped = number ? 0 : directory / 8;
    copy_words(piece + at + skipped, launch->heap + parts[number].at + skipped, words - skipped);
    ONE_LANE {
      ((uint32_t*)piece)[number] = number ? 8 * (at + words) - parts[number].bytes : directory;
      if (!number && count % 2) ((uint32_t*)piece)[count] = 0;
    }
  }
  sync_warps();
  return words_in(parts, count);
}
