// TKV1's scalar range decoder for the CPU, where mispredicted branches and the chain from one
// `range` to the next set the pace. gpu/tkv1/model.h describes the coder. No read goes past the
// substream's last byte.
#pragma once
#include "tkv1/model.h"
#include "tkv1/tables.h"

typedef struct {
  uint32_t code, range;
  int64_t at;  // the next byte, counted from `last`; reading past it repeats it
  const uint8_t* last;
} RangeDecoder;

// `length` is at least 4.
INLINE RangeDecoder open_decoder(const uint8_t* bytes, uint64_t length) {
  uint32_t first;
  memcpy(&first, bytes, 4);
  return (RangeDecoder){__builtin_bswap32(first), 0xffffffff, 5 - (int64_t)length,
                        bytes + length - 1};
}

// A valid substream is consumed exactly, and leaves `code` at 0.
INLINE int ended_exactly(const RangeDecoder* decoder) {
  return decoder->code == 0 && decoder->at == 1;
}

// Shifts a byte in if the range is below RANGE_MIN. On x86, compilers would make a branch of that.
// `at & at >> 63` is min(at, 0).
INLINE void renormalise(RangeDecoder* decoder) {
  const uint32_t code = decoder->code << 8 | decoder->last[decoder->at & decoder->at >> 63];
  const uint32_t range = decoder->range << 8;
#ifdef __x86_64__
  __asm__("cmp $0x1000000, %1; cmovb %3, %0; cmovb %4, %1; adc $0, %2"
          : "+&r"(decoder->code), "+&r"(decoder->range), "+r"(decoder->at)
          : "r"(code), "r"(range)
          : "cc");
#else
  if (decoder->range < RANGE_MIN) decoder->code = code, decoder->range = range, decoder->at++;
#endif
}

// Decodes a bit, without a branch: it is 0 if the code lies below `bound`. The range becomes that
// bit's part.
INLINE uint32_t split_at(RangeDecoder* decoder, uint32_t bound) {
  const uint32_t bit = decoder->code >= bound, code = decoder->code - bound;
#ifdef __x86_64__
  decoder->range -= bound;
  __asm__("cmp %2, %0; cmovae %3, %0; cmovb %2, %1"
          : "+&r"(decoder->code), "+r"(decoder->range)
          : "r"(bound), "r"(code)
          : "cc");
#else
  decoder->range = bit ? decoder->range - bound : bound;
  decoder->code = bit ? code : decoder->code;
#endif
  return bit;
}

INLINE uint32_t decode_bypass(RangeDecoder* decoder) {
  const uint32_t bit = split_at(decoder, decoder->range >> 16 << 15);  // times PROBABILITY_HALF
  renormalise(decoder);
  return bit;
}

INLINE uint32_t finish_bit(RangeDecoder* decoder, uint32_t* model, uint32_t bit) {
  *model = update_model(*model, bit);
  renormalise(decoder);
  if (UNLIKELY(decoder->range < RANGE_MIN)) renormalise(decoder);
  return bit;
}

INLINE uint32_t decode_bit(RangeDecoder* decoder, uint32_t* model) {
  return finish_bit(decoder, model,
                    split_at(decoder, (decoder->range >> 16) * probability_of_zero(*model)));
}

// Decodes a bit that the caller will branch on anyway. Branching first lets the processor run
// ahead.
INLINE uint32_t decode_and_branch(RangeDecoder* decoder, uint32_t* model) {
  const uint32_t bound = (decoder->range >> 16) * probability_of_zero(*model);
  if (decoder->code < bound) {
    decoder->range = bound;
    return finish_bit(decoder, model, 0);
  }
  decoder->code -= bound;
  decoder->range -= bound;
  return finish_bit(decoder, model, 1);
}

// Decodes the binary decisions of one residual (gpu/tkv1/tables.h). Gives TKV1_LIMIT for one that
// no valid stream has.
INLINE int64_t decode_residual(RangeDecoder* decoder, uint32_t* context) {
  if (decode_and_branch(decoder, context)) return 0;
  const int64_t negative = decode_bypass(decoder);
  int level = 0;
  while (decode_and_branch(decoder, context + 1 + level))
    if (++level == TKV1_LEVELS) return TKV1_LIMIT;
  int64_t magnitude = level ? 2 + decode_bit(decoder, context + 1 + TKV1_LEVELS + level) : 1;
  for (int i = 1; i < level; i++) magnitude = 2 * magnitude + decode_bypass(decoder);
  return (1 - 2 * negative) * magnitude;
}
