// Finds a thread's column of its warp's shared memory (tkv1/contexts.h).
#pragma once
#include "common/portable.h"

// The warp's memory starts at word `first`. All of its threads must make the call: the shuffle
// hides where the address comes from, or else it would be computed anew for every value.
INLINE uint32_t* own_shared_words(uint32_t first) {
  extern __shared__ uint32_t shared_words[];
  const uint32_t address = __cvta_generic_to_shared(shared_words + first + threadIdx.x % 32);
  return (uint32_t*)__cvta_shared_to_generic(__shfl_sync(0xffffffff, address, threadIdx.x % 32));
}
