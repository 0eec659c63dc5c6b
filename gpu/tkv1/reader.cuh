// TKV1's range decoder for a GPU thread: no branch depends on a decoded bit, so a warp stays
// together. native/tkv1_reader.h has the same functions for the CPU.
#pragma once
#include "tkv1/model.h"

// The bytes that follow `code` wait in `window`, and one more word in `next`, so that a load has
// several values' time to arrive. Loads stop at the word that holds the substream's last byte.
typedef struct {
  uint32_t code, range;
  uint64_t window;  // the next bits, from the top down
  uint32_t held;    // how many
  uint32_t next, at, last;
  const uint32_t* words;
} BitReader;

// Leaves at least 32 bits in the window.
INLINE void top_up(BitReader* reader) {
  if (reader->held <= 32) {
    reader->window |= (uint64_t)__byte_perm(reader->next, 0, 0x0123) << (32 - reader->held);
    reader->held += 32;
    reader->at++;
    reader->next = reader->words[MIN(reader->at, reader->last)];
  }
}

// Leaves two bytes, enough for one modelled bit or 8 even ones. This is seldom needed, and as a
// loop it stays a branch; an `if` becomes ten predicated instructions that every thread pays for.
INLINE void ensure_bits(BitReader* reader) {
#pragma unroll 1
  while (UNLIKELY(reader->held < 16)) {
    top_up(reader);
    asm volatile("" : "+r"(reader->held));
  }
}

INLINE void shift_in(BitReader* reader, uint32_t bits) {
  reader->code = __funnelshift_l((uint32_t)(reader->window >> 32), reader->code, bits);
  reader->range <<= bits;
  reader->window <<= bits;
  reader->held -= bits;
}

// `length` is at least 4.
INLINE BitReader open_reader(const void* stream, uint64_t offset, uint32_t length) {
  const uint32_t skipped = offset & 3;
  BitReader reader = {0,
                      0xffffffff,
                      0,
                      0,
                      0,
                      0,
                      (uint32_t)(((uint64_t)skipped + length - 1) >> 2),
                      (const uint32_t*)stream + (offset >> 2)};
  reader.next = reader.words[0];
  top_up(&reader);
  top_up(&reader);
  reader.window <<= 8 * skipped;
  reader.code = (uint32_t)(reader.window >> 32);
  reader.window <<= 32;
  reader.held = 32 - 8 * skipped;
  return reader;
}

// A sound substream is consumed exactly, and leaves `code` at 0.
INLINE int ended_soundly(const BitReader* reader, uint64_t offset, uint32_t length) {
  return reader->code == 0 && 4 * (uint64_t)reader->at - reader->held / 8 == (offset & 3) + length;
}

INLINE uint32_t split_at(BitReader* reader, uint32_t bound) {
  const uint32_t bit = reader->code >= bound;
  reader->code -= bit ? bound : 0;
  reader->range = bit ? reader->range - bound : bound;
  return bit;
}

INLINE uint32_t read_even(BitReader* reader) {
  const uint32_t bit = split_at(reader, reader->range >> 16 << 15);
  shift_in(reader, (reader->range < 1u << 24) * 8);
  return bit;
}

INLINE uint32_t read_modelled(BitReader* reader, uint32_t* model) {
  const uint32_t counters = *model;
  const uint32_t bit = split_at(reader, (reader->range >> 16) * chance_of_zero(counters));
  *model = adapted(counters, bit);
  shift_in(reader, __clz(reader->range) & 24);
  return bit;
}

INLINE uint32_t read_to_branch(BitReader* reader, uint32_t* model) {
  return read_modelled(reader, model);
}
