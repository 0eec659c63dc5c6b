// The lane encoder's range encoder, for a GPU thread or in C. As in tkv1/range_decoder.h, no branch
// depends on a coded bit, and a call that is not `active` changes nothing. The reference is in
// native/tkv1_encode.c.
//
// The substream is one long number, which is written as 32-bit words, highest first, each in the
// machine's byte order. A word of 0 comes before them. Words beyond `room` are only counted.
#pragma once
#include "tkv1/model.h"

// `low` holds the 32 bits that `range` spans. Above them, `high` has `pending` finished bits, at
// most 56, and a carry. The word before those waits in `last`, for that carry.
typedef struct {
  uint64_t high;
  uint32_t low, range, pending;
  uint32_t last, at, room;  // `last` belongs in words[at]
  uint32_t* words;
} RangeEncoder;

INLINE RangeEncoder open_encoder(uint32_t* words, uint32_t room) {
  const RangeEncoder encoder = {0, 0, 0xffffffff, 0, 0, 0, room, words};
  return encoder;
}

// Moves 32 of the pending bits out.
INLINE void put_word(RangeEncoder* encoder) {
  const uint32_t rest = encoder->pending - 32;
  const uint64_t top = encoder->high >> rest;
  const uint32_t carry = top >> 32, last = encoder->last + carry;
  if (encoder->at < encoder->room) {
    uint32_t* word = encoder->words + encoder->at;
    *word = last;
    // The whole number is below 2^32 * 256^shifts, so a carry never runs off the front.
    if (UNLIKELY(last < carry)) {
      NO_UNROLL while (!++*--word) {}
    }
  }
  encoder->at++;
  encoder->last = top;
  encoder->high = (uint32_t)encoder->high & ((1u << rest) - 1);
  encoder->pending = rest;
}

// Leaves at most 24 bits pending.
INLINE void flush_words(RangeEncoder* encoder) {
  if (encoder->pending >= 32) put_word(encoder);
}

// Leaves room for 24 more pending bits: for two adaptive bits, which cost under 10.8 each, and two
// bypass bits. Soon after `flush_words` there nearly always is.
INLINE void ensure_room(RangeEncoder* encoder) {
  if (UNLIKELY(encoder->pending > 32)) put_word(encoder);
}

INLINE void shift_out(RangeEncoder* encoder, uint32_t bits) {
  const uint32_t middle = encoder->high, top = encoder->high >> 32;
  encoder->high =
      (uint64_t)funnel_left(top, middle, bits) << 32 | funnel_left(middle, encoder->low, bits);
  encoder->low <<= bits;
  encoder->range <<= bits;
  encoder->pending += bits;
}

// `bit` is 0 unless the call is active.
INLINE void take_part(RangeEncoder* encoder, uint32_t bound, uint32_t bit, uint32_t active) {
  add_with_carry(&encoder->high, &encoder->low, choose(bit, bound, 0));
  encoder->range = choose(bit, encoder->range - bound, choose(active, bound, encoder->range));
}

INLINE void encode_bypass(RangeEncoder* encoder, uint32_t bit, uint32_t active) {
  take_part(encoder, encoder->range >> 16 << 15, bit, active);  // times PROBABILITY_HALF
  shift_out(encoder, choose(encoder->range < RANGE_MIN, 8, 0));
}

// `counters` is what the model holds. Loading it is left to the caller, who can do so early.
INLINE void encode_bit(RangeEncoder* encoder, uint32_t* model, uint32_t counters, uint32_t bit,
                       uint32_t active) {
  take_part(encoder, (encoder->range >> 16) * probability_of_zero(counters), bit, active);
  *model = choose(active, update_model(counters, bit), counters);
  shift_out(encoder, renormalising_shift(encoder->range));
}

// Writes the rest, and gives the substream's length in bytes.
INLINE uint32_t close_encoder(RangeEncoder* encoder) {
  flush_words(encoder);
  const uint32_t length = 4 * encoder->at + encoder->pending / 8 + 4;
  // The 32 bits of `low` follow the pending ones, and then zeros up to a whole word.
  while (4 * encoder->at < length + 4) {
    shift_out(encoder, 8);
    flush_words(encoder);
  }
  return length;
}

// Gives byte `index` of a substream that was written to `words`.
INLINE uint8_t coded_byte(const uint32_t* words, uint32_t index) {
  return words[1 + index / 4] >> (24 - index % 4 * 8);
}
