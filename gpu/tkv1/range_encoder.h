// The lane encoder's range encoder, for a GPU thread or in C. As in tkv1/range_decoder.h, no branch
// depends on a coded bit, and a call that is not `active` changes nothing. The reference is in
// native/tkv1_encode.c.
//
// Coding a bit has two halves. One narrows the range, and gives a Move. The other applies that to
// the substream, which is one long number. It is written as 32-bit words, highest first, each in
// the machine's byte order. A word of 0 comes before them. Words beyond `room` are only counted.
#pragma once
#include "tkv1/model.h"

// The number grows by `addend`, and is then shifted left by `bits`.
typedef struct {
  uint32_t addend, bits;
} Move;

// `bit` is 0 unless the call is active.
INLINE uint32_t take_part(uint32_t* range, uint32_t bound, uint32_t bit, uint32_t active) {
  choose_if(active, range, bit, *range - bound, bound);
  return choose(bit, bound, 0);
}

INLINE Move narrow_evenly(uint32_t* range, uint32_t bit, uint32_t active) {
  Move move = {take_part(range, upper_half(*range) * PROBABILITY_HALF, bit, active)};
  *range <<= move.bits = bypass_shift(*range);
  return move;
}

// The model is read even if the call is not active.
INLINE Move narrow_by(uint32_t* range, uint32_t* model, uint32_t bit, uint32_t active) {
  const uint32_t counters = *model;
  Move move = {take_part(range, upper_half(*range) * probability_of_zero(counters), bit, active)};
  store_if(active, model, update_model(counters, bit));
  *range <<= move.bits = renormalising_shift(*range);
  return move;
}

// `low` holds the 32 bits that `range` spans. Above them, `high` has `pending` finished bits, at
// most 24, and a carry. The word before those waits in `last`, for that carry.
typedef struct {
  uint32_t range, low, high, pending;
  uint32_t last, at, room;  // `last` belongs in words[at]
  uint32_t* words;
} RangeEncoder;

// Gives the words that a substream of `length` bytes needs.
INLINE uint32_t room_for(uint32_t length) { return 1 + (length + 3) / 4; }

INLINE RangeEncoder open_encoder(uint32_t* words, uint32_t room) {
  const RangeEncoder encoder = {0xffffffff, 0, 0, 0, 0, 0, room, words};
  return encoder;
}

// Takes the encoder's `low` after moves that shifted it by at most BURST_BITS together, and puts a
// word out if one is finished.
INLINE void finish_moves(RangeEncoder* encoder, uint64_t low, uint32_t bits) {
  const uint64_t high = ((uint64_t)encoder->high << bits) + (low >> 32);
  const uint32_t is_full = encoder->pending + bits >= 32, pending = (encoder->pending + bits) % 32;
  const uint64_t finished = high >> pending;  // if it is full, a word and its carry
  const uint32_t carry = finished >> 32, last = encoder->last + carry;
  const uint32_t has_room = encoder->at < encoder->room;
  uint32_t* word = encoder->words + MIN(encoder->at, encoder->room - 1);
  store_if(is_full & has_room, word, last);
  // The whole number is below 2^32 * 256^shifts, so a carry never runs off the front.
  if (UNLIKELY(has_room & (last < carry))) {
    NO_UNROLL while (!++*--word) {}
  }
  add_if(is_full, &encoder->at, 1);
  encoder->last = choose(is_full, finished, last);
  encoder->high = choose(is_full, high & ((1u << pending) - 1), high);
  encoder->low = low, encoder->pending = pending;
}

INLINE void apply_moves(RangeEncoder* encoder, const Move* moves, int count) {
  uint64_t low = encoder->low;
  uint32_t bits = 0;
  UNROLL for (int i = 0; i < count; i++) {
    low = (low + moves[i].addend) << moves[i].bits;
    bits += moves[i].bits;
  }
  finish_moves(encoder, low, bits);
}

INLINE void apply_move(RangeEncoder* encoder, Move move) { apply_moves(encoder, &move, 1); }

// Encodes the lowest `count` bits of a number as bypass bits, highest first, in one burst.
INLINE void encode_bypass_bits(RangeEncoder* encoder, uint32_t number, uint32_t count) {
  uint64_t low = encoder->low;
  uint32_t bits = 0;
  NO_UNROLL while (count--) {
    const Move move = narrow_evenly(&encoder->range, number >> count & 1, 1);
    low = (low + move.addend) << move.bits;
    bits += move.bits;
  }
  finish_moves(encoder, low, bits);
}

// Writes the rest, and gives the substream's length in bytes.
INLINE uint32_t close_encoder(RangeEncoder* encoder) {
  const uint32_t length = 4 * encoder->at + encoder->pending / 8 + 4;
  // The 32 bits of `low` follow the pending ones, and then zeros until all those have been put out.
  const Move one_byte = {0, 8};
  NO_UNROLL while (4 * encoder->at < length + 4) apply_move(encoder, one_byte);
  return length;
}

// Gives byte `index` of a substream that was written to `words`.
INLINE uint8_t coded_byte(const uint32_t* words, uint32_t index) {
  return words[1 + index / 4] >> (24 - index % 4 * 8);
}
