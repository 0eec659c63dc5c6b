// The lane decoder's range decoder, for a GPU thread or in C. No branch in it depends on a decoded
// bit, so a warp stays together. A call that is not `active` changes nothing, and gives 0. The
// reference is native/tkv1_range_decoder.h.
//
// The stream is read in aligned 32-bit words, and must be padded to a whole one. No load goes past
// the word that holds the substream's last byte, however damaged the bytes are.
#pragma once
#include "tkv1/model.h"

// The bytes that follow `code` are in three words of the stream. A fourth is on its way, so that
// its load has at least one value's time to arrive. Bits are decoded in "bursts" (tkv1/model.h),
// which take their bytes from a window that is cut from those words.
typedef struct {
  uint32_t code, range;
  uint32_t window, shifted;  // the burst's next bits, from the top down, and how many it has taken
  uint32_t ahead[3];         // the bits from the burst's start on
  uint32_t held[3];          // big-endian
  uint32_t used;             // how many bits of `held` came before the burst
  uint32_t next, at, last;   // `next` is words[at], and words[last] is the substream's last
  const uint32_t* words;
} RangeDecoder;

// Moves on by a word if the first is used up.
INLINE void take_word(RangeDecoder* decoder) {
  const uint32_t spent = decoder->used >= 32;
  decoder->held[0] = choose(spent, decoder->held[1], decoder->held[0]);
  decoder->held[1] = choose(spent, decoder->held[2], decoder->held[1]);
  decoder->held[2] = choose(spent, swap_bytes(decoder->next), decoder->held[2]);
  subtract_if(spent, &decoder->used, 32);
  add_if(spent, &decoder->at, 1);
  load_if(spent, &decoder->next, decoder->words + MIN(decoder->at, decoder->last));
}

// Starts the first of up to three bursts. Under 32 bits must have been used.
INLINE void start_bursts(RangeDecoder* decoder) {
  const uint32_t *held = decoder->held, used = decoder->used;
  decoder->window = decoder->ahead[0] = funnel_left(held[0], held[1], used);
  decoder->ahead[1] = funnel_left(held[1], held[2], used);
  decoder->ahead[2] = held[2] << used;
}

// Ends a burst, and starts the next.
INLINE void end_burst(RangeDecoder* decoder) {
  uint32_t* ahead = decoder->ahead;
  decoder->window = ahead[0] = funnel_left(ahead[0], ahead[1], decoder->shifted);
  ahead[1] = funnel_left(ahead[1], ahead[2], decoder->shifted);
  decoder->used += decoder->shifted;
  decoder->shifted = 0;
}

// Tells whether the bursts took so much that one `take_word` will not do before the next ones.
INLINE uint32_t is_behind(const RangeDecoder* decoder) { return decoder->used >= 64; }

INLINE void catch_up(RangeDecoder* decoder) {
  NO_UNROLL while (is_behind(decoder)) take_word(decoder);
}

// `length` is at least 4.
INLINE RangeDecoder open_decoder(const void* stream, uint64_t offset, uint32_t length) {
  const uint32_t skipped = offset & 3;
  RangeDecoder decoder = {0, 0xffffffff};
  decoder.last = ((uint64_t)skipped + length - 1) >> 2;
  decoder.words = (const uint32_t*)stream + (offset >> 2);
  decoder.next = decoder.words[0];
  decoder.used = 3 * 32 + 8 * skipped;
  catch_up(&decoder);
  take_word(&decoder);
  start_bursts(&decoder);
  decoder.code = decoder.window;
  decoder.used += 32;
  take_word(&decoder);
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
  decoder->window <<= bits;
  decoder->shifted += bits;
}

INLINE uint32_t split_at(RangeDecoder* decoder, uint32_t bound, uint32_t active) {
  const uint32_t bit = active & (decoder->code >= bound);
  subtract_if(bit, &decoder->code, bound);
  choose_if(active, &decoder->range, bit, decoder->range - bound, bound);
  return bit;
}

INLINE uint32_t decode_bypass(RangeDecoder* decoder, uint32_t active) {
  const uint32_t bit = split_at(decoder, upper_half(decoder->range) * PROBABILITY_HALF, active);
  shift_in(decoder, bypass_shift(decoder->range));
  return bit;
}

// The model is read even if the call is not active.
INLINE uint32_t decode_bit(RangeDecoder* decoder, uint32_t* model, uint32_t active) {
  const uint32_t counters = *model;
  const uint32_t bit =
      split_at(decoder, upper_half(decoder->range) * probability_of_zero(counters), active);
  store_if(active, model, update_model(counters, bit));
  shift_in(decoder, renormalising_shift(decoder->range));
  return bit;
}

// Decodes a bit as a burst of its own.
INLINE uint32_t decode_bit_alone(RangeDecoder* decoder, uint32_t* model) {
  take_word(decoder);
  start_bursts(decoder);
  const uint32_t bit = decode_bit(decoder, model, 1);
  end_burst(decoder);
  return bit;
}

// Appends `count` bypass bits to a number, as one burst.
INLINE uint32_t append_bypass_bits(RangeDecoder* decoder, uint32_t number, uint32_t count) {
  take_word(decoder);
  start_bursts(decoder);
  NO_UNROLL for (; count; count--) number = 2 * number + decode_bypass(decoder, 1);
  end_burst(decoder);
  return number;
}
