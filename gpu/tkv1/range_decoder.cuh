// TKV1's range decoder for a GPU thread. No branch in it depends on a decoded bit, so a warp stays
// together. native/tkv1_range_decoder.h has the same functions for the CPU.
//
// The stream is read in aligned 32-bit words, and must be padded to a whole one. No load goes past
// the word that holds the substream's last byte, however damaged the bytes are.
#pragma once
#include "tkv1/model.h"

// The bytes that follow `code` wait in `buffer`, and one more word in `next`, so that a load has
// several values' time to arrive.
typedef struct {
  uint32_t code, range;
  uint64_t buffer;          // the next bits, from the top down
  uint32_t held;            // how many bits that is
  uint32_t next, at, last;  // `next` is words[at], and words[last] is the substream's last
  const uint32_t* words;
} RangeDecoder;

// Leaves at least 32 bits in the buffer. The permutation swaps the bytes, as the stream is
// big-endian.
INLINE void fill_buffer(RangeDecoder* decoder) {
  if (decoder->held <= 32) {
    decoder->buffer |= (uint64_t)__byte_perm(decoder->next, 0, 0x0123) << (32 - decoder->held);
    decoder->held += 32;
    decoder->at++;
    decoder->next = decoder->words[MIN(decoder->at, decoder->last)];
  }
}

// Leaves two bytes, enough for one adaptive bit or 8 bypass bits. This is seldom needed, and as a
// loop it stays a branch; an `if` becomes ten predicated instructions that every thread pays for.
INLINE void ensure_bits(RangeDecoder* decoder) {
#pragma unroll 1
  while (UNLIKELY(decoder->held < 16)) {
    fill_buffer(decoder);
    asm volatile("" : "+r"(decoder->held));
  }
}

INLINE void shift_in(RangeDecoder* decoder, uint32_t bits) {
  decoder->code = __funnelshift_l((uint32_t)(decoder->buffer >> 32), decoder->code, bits);
  decoder->range <<= bits;
  decoder->buffer <<= bits;
  decoder->held -= bits;
}

// `length` is at least 4.
INLINE RangeDecoder open_decoder(const void* stream, uint64_t offset, uint32_t length) {
  const uint32_t skipped = offset & 3;
  RangeDecoder decoder = {};
  decoder.range = 0xffffffff;
  decoder.last = ((uint64_t)skipped + length - 1) >> 2;
  decoder.words = (const uint32_t*)stream + (offset >> 2);
  decoder.next = decoder.words[0];
  fill_buffer(&decoder);
  fill_buffer(&decoder);
  decoder.buffer <<= 8 * skipped;
  decoder.code = (uint32_t)(decoder.buffer >> 32);
  decoder.buffer <<= 32;
  decoder.held = 32 - 8 * skipped;
  return decoder;
}

// A valid substream is consumed exactly, and leaves `code` at 0.
INLINE int ended_exactly(const RangeDecoder* decoder, uint64_t offset, uint32_t length) {
  return decoder->code == 0 &&
         4 * (uint64_t)decoder->at - decoder->held / 8 == (offset & 3) + length;
}

INLINE uint32_t split_at(RangeDecoder* decoder, uint32_t bound) {
  const uint32_t bit = decoder->code >= bound;
  decoder->code -= bit ? bound : 0;
  decoder->range = bit ? decoder->range - bound : bound;
  return bit;
}

INLINE uint32_t decode_bypass(RangeDecoder* decoder) {
  const uint32_t bit = split_at(decoder, decoder->range >> 16 << 15);  // times PROBABILITY_HALF
  shift_in(decoder, (decoder->range < RANGE_MIN) * 8);
  return bit;
}

INLINE uint32_t decode_bit(RangeDecoder* decoder, uint32_t* model) {
  const uint32_t counters = *model;
  const uint32_t bit = split_at(decoder, (decoder->range >> 16) * probability_of_zero(counters));
  *model = update_model(counters, bit);
  shift_in(decoder, __clz(decoder->range) & 24);  // renormalises by all its leading zero bytes
  return bit;
}

// Only the CPU gains by knowing that the caller will branch on the bit.
#define decode_and_branch decode_bit
