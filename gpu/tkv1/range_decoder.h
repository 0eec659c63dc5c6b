// The lane decoder's range decoder, for a GPU thread or in C. No branch in it depends on a decoded
// bit, so a warp stays together. A call that is not `active` changes nothing, and gives 0. The
// reference is native/tkv1_range_decoder.h.
//
// The stream is read in aligned 32-bit words, and must be padded to a whole one. No load goes past
// the word that holds the substream's last byte, however damaged the bytes are.
#pragma once
#include "tkv1/model.h"

// The bytes that follow `code` wait in a window of 64 bits, which is cut from three words of the
// stream. A fourth is on its way, so that its load has at least one value's time to arrive.
typedef struct {
  uint32_t code, range;
  uint32_t window, window_rest;  // the next bits, from the top down
  uint32_t held[3];              // big-endian
  uint32_t used;                 // how many bits from the top of held[0] on have gone into `code`
  uint32_t next, at, last;       // `next` is words[at], and words[last] is the substream's last
  const uint32_t* words;
} RangeDecoder;

INLINE void take_word(RangeDecoder* decoder) {
  decoder->held[0] = decoder->held[1], decoder->held[1] = decoder->held[2];
  decoder->held[2] = swap_bytes(decoder->next);
  decoder->used -= 32;
  decoder->at++;
  decoder->next = decoder->words[MIN(decoder->at, decoder->last)];
}

// Leaves 64 bits in the window. An adaptive bit costs under 10.8 of them and a bypass bit about
// one, and the range can be up to a byte ahead of that sum.
INLINE void fill_window(RangeDecoder* decoder) {
  if (decoder->used >= 32) take_word(decoder);
  NO_UNROLL while (UNLIKELY(decoder->used >= 32)) {
    take_word(decoder);
    KEEP_BRANCH(decoder->used);
  }
  decoder->window = funnel_left(decoder->held[0], decoder->held[1], decoder->used);
  decoder->window_rest = funnel_left(decoder->held[1], decoder->held[2], decoder->used);
}

// Leaves at least `bits` in the window, where that is at most 32.
INLINE void ensure_bits(RangeDecoder* decoder, uint32_t bits) {
  if (UNLIKELY(decoder->used > 64 - bits)) fill_window(decoder);
}

// `length` is at least 4.
INLINE RangeDecoder open_decoder(const void* stream, uint64_t offset, uint32_t length) {
  const uint32_t skipped = offset & 3;
  RangeDecoder decoder = {0, 0xffffffff};
  decoder.last = ((uint64_t)skipped + length - 1) >> 2;
  decoder.words = (const uint32_t*)stream + (offset >> 2);
  decoder.next = decoder.words[0];
  decoder.used = 3 * 32 + 8 * skipped;
  fill_window(&decoder);
  decoder.code = decoder.window;
  decoder.used += 32;
  return decoder;
}

// A valid substream is consumed exactly, and leaves `code` at 0.
INLINE int ended_exactly(const RangeDecoder* decoder, uint64_t offset, uint32_t length) {
  return decoder->code == 0 &&
         4 * ((uint64_t)decoder->at - 3) + decoder->used / 8 == (offset & 3) + length;
}

INLINE void shift_in(RangeDecoder* decoder, uint32_t bits) {
  decoder->range <<= bits;
  decoder->code = funnel_left(decoder->code, decoder->window, bits);
  decoder->window = funnel_left(decoder->window, decoder->window_rest, bits);
  decoder->window_rest <<= bits;
  decoder->used += bits;
}

INLINE uint32_t split_at(RangeDecoder* decoder, uint32_t bound, uint32_t active) {
  const uint32_t bit = active & (decoder->code >= bound);
  decoder->code -= choose(bit, bound, 0);
  decoder->range = choose(bit, decoder->range - bound, choose(active, bound, decoder->range));
  return bit;
}

INLINE uint32_t decode_bypass(RangeDecoder* decoder, uint32_t active) {
  const uint32_t bit = split_at(decoder, decoder->range >> 16 << 15, active);  // PROBABILITY_HALF
  shift_in(decoder, choose(decoder->range < RANGE_MIN, 8, 0));
  return bit;
}

// The model is read and written back even if the call is not active.
INLINE uint32_t decode_bit(RangeDecoder* decoder, uint32_t* model, uint32_t active) {
  const uint32_t counters = *model, bound = (decoder->range >> 16) * probability_of_zero(counters);
  const uint32_t bit = split_at(decoder, bound, active);
  *model = choose(active, update_model(counters, bit), counters);
  shift_in(decoder, renormalising_shift(decoder->range));
  return bit;
}
