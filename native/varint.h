// Reads and writes unsigned LEB128: seven bits a byte, lowest first, with bit 7 set if more follow.
#pragma once
#include "api.h"

// Gives the number of bytes written, which is at most 10.
static inline int64_t write_varint(uint8_t* out, uint64_t value) {
  int64_t size = 0;
  for (; value >= 128; value >>= 7) out[size++] = value | 128;
  out[size] = value;
  return size + 1;
}

// Gives the offset after the number, or DAMAGED if it is cut short or has more than 64 bits.
static inline int64_t read_varint(const uint8_t* data, int64_t size, int64_t at, uint64_t* value) {
  *value = 0;
  for (int shift = 0; at < size; shift += 7) {
    const uint8_t byte = data[at++];
    if (shift == 63 && byte > 1) break;
    *value |= (uint64_t)(byte & 127) << shift;
    if (byte < 128) return at;
  }
  return DAMAGED;
}
