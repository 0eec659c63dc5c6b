// TKV1's range decoder for the CPU, where mispredicted branches and the chain from one `range` to
// the next set the pace. gpu/tkv1/reader.cuh has the same functions for the GPU.
#pragma once
#include "tkv1/model.h"

typedef struct {
  uint32_t code, range;
  int64_t at;  // the next byte, counted from `last`; reading past it repeats it
  const uint8_t* last;
} BitReader;

// The CPU takes bytes as it needs them.
INLINE void top_up(BitReader* reader) { (void)reader; }
INLINE void ensure_bits(BitReader* reader) { (void)reader; }

// `length` is at least 4.
INLINE BitReader open_reader(const void* stream, uint64_t offset, uint64_t length) {
  const uint8_t* bytes = (const uint8_t*)stream + offset;
  uint32_t first;
  memcpy(&first, bytes, 4);
  return (BitReader){__builtin_bswap32(first), 0xffffffff, 5 - (int64_t)length, bytes + length - 1};
}

// A sound substream is consumed exactly, and leaves `code` at 0.
INLINE int ended_soundly(const BitReader* reader, uint64_t offset, uint64_t length) {
  (void)offset, (void)length;
  return reader->code == 0 && reader->at == 1;
}

// Takes in a byte if the range is below 2^24. On x86, compilers would make a branch of it.
INLINE void normalise(BitReader* reader) {
  const uint32_t code = reader->code << 8 | reader->last[reader->at & reader->at >> 63];
  const uint32_t range = reader->range << 8;
#ifdef __x86_64__
  __asm__("cmp $0x1000000, %1; cmovb %3, %0; cmovb %4, %1; adc $0, %2"
          : "+&r"(reader->code), "+&r"(reader->range), "+r"(reader->at)
          : "r"(code), "r"(range)
          : "cc");
#else
  if (reader->range < 1u << 24) reader->code = code, reader->range = range, reader->at++;
#endif
}

INLINE uint32_t split_at(BitReader* reader, uint32_t bound) {
  const uint32_t bit = reader->code >= bound, code = reader->code - bound;
#ifdef __x86_64__
  reader->range -= bound;
  __asm__("cmp %2, %0; cmovae %3, %0; cmovb %2, %1"
          : "+&r"(reader->code), "+r"(reader->range)
          : "r"(bound), "r"(code)
          : "cc");
#else
  reader->range = bit ? reader->range - bound : bound;
  reader->code = bit ? code : reader->code;
#endif
  return bit;
}

INLINE uint32_t read_even(BitReader* reader) {
  const uint32_t bit = split_at(reader, reader->range >> 16 << 15);
  normalise(reader);
  return bit;
}

INLINE uint32_t finish_bit(BitReader* reader, uint32_t* model, uint32_t bit) {
  *model = adapted(*model, bit);
  normalise(reader);
  if (UNLIKELY(reader->range < 1u << 24)) normalise(reader);
  return bit;
}

INLINE uint32_t read_modelled(BitReader* reader, uint32_t* model) {
  return finish_bit(reader, model,
                    split_at(reader, (reader->range >> 16) * chance_of_zero(*model)));
}

// For a bit that the caller branches on anyway: branching first lets the processor run ahead.
INLINE uint32_t read_to_branch(BitReader* reader, uint32_t* model) {
  const uint32_t bound = (reader->range >> 16) * chance_of_zero(*model);
  if (reader->code < bound) {
    reader->range = bound;
    return finish_bit(reader, model, 0);
  }
  reader->code -= bound;
  reader->range -= bound;
  return finish_bit(reader, model, 1);
}
