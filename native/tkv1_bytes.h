// How TKV1's encoders on the CPU put a substream's bytes out.
#pragma once
#include "common/portable.h"

// A residual is at most 26 adaptive bits, which cost under 11 each, and 23 bypass bits.
#define MAX_BYTES_PER_VALUE 40
#define LENGTH_ROOM 10  // for the length before a substream: the longest varint

// Gives the room that a token of `width` values may need, with the pending bytes and the last four.
INLINE int64_t room_for_token(int64_t width) { return MAX_BYTES_PER_VALUE * width + 8; }

// Writes four bytes, of which the caller keeps as many as are finished, and adds a carry to those
// before them. There is room on both sides, so neither needs a branch.
INLINE void put_bytes(uint8_t* at, uint32_t carry, uint32_t bytes) {
  uint8_t* before = at - 1;
  const uint32_t sum = *before + carry;
  *before = sum;
  // The whole number is below 2^32 * 256^shifts, so a carry never runs off the front.
  if (UNLIKELY(sum > 255))
    while (!++*--before) {
    }
  memcpy(at, &bytes, 4);
}
