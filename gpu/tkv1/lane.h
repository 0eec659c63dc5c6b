// Decodes one lane of a TKV1 batch, as a CUDA thread or in C: adaptive binary arithmetic decoding,
// AR(1) prediction, RoPE and the stores. `decode_lane`, at the end, is the entry. tkv1/tables.h
// gives the layout and the binarisation. The reference is native/tkv1_decode.c followed by
// `Rope.rotate`.
//
// A branch costs a warp more than a binary decision does, and among its 32 residuals some nearly
// always need each decision of the first TKV1_EAGER_LEVELS levels. So those are decoded in a
// straight line, in which a thread that does not need one is merely not `active`.
//
// The host has checked the tables. The stream's bytes and the slot map are not trusted.
#pragma once
#include "tkv1/contexts.h"
#include "tkv1/lane_output.h"
#include "tkv1/quantise.h"
#include "tkv1/range_decoder.h"

typedef struct {
  uint32_t magnitude;  // 2^24 if the stream is damaged
  uint32_t negative;
  uint32_t is_large;  // if so, its level is beyond those decoded, and `magnitude` is still unknown
} Residual;

// Decodes a residual of the eager levels. The models are hot, at `context`.
INLINE Residual decode_small(RangeDecoder* decoder, uint32_t* context) {
  uint32_t above[TKV1_EAGER_LEVELS];  // whether the residual's level is above each of these
  start_bursts(decoder);
  const uint32_t nonzero = !decode_bit(decoder, context, 1);
  Residual residual = {nonzero, decode_bypass(decoder, nonzero)};
  above[0] = decode_bit(decoder, hot_unary(context, 0), nonzero);
  end_burst(decoder);
  above[1] = decode_bit(decoder, hot_unary(context, 1), above[0]);
  above[2] = decode_bit(decoder, hot_unary(context, 2), above[1]);
  end_burst(decoder);
  uint32_t* mant = hot_mant(context, choose(above[2], 3, choose(above[1], 2, 1)));
  residual.is_large = above[3] = decode_bit(decoder, hot_unary(context, 3), above[2]);
  UNROLL for (int i = 0; i < TKV1_EAGER_LEVELS - 1; i++) {
    const uint32_t active = above[i] & !residual.is_large;
    const uint32_t bit = i ? decode_bypass(decoder, active) : decode_bit(decoder, mant, active);
    add_if(active, &residual.magnitude, residual.magnitude);
    add_if(bit, &residual.magnitude, 1);
  }
  end_burst(decoder);
  return residual;
}

// Decodes only whether a residual is 0, and its sign.
INLINE Residual decode_sign(RangeDecoder* decoder, uint32_t* context) {
  start_bursts(decoder);
  const uint32_t nonzero = !decode_bit(decoder, context, 1);
  const Residual residual = {0, decode_bypass(decoder, nonzero), nonzero};
  end_burst(decoder);
  return residual;
}

// Decodes the magnitude of a residual of channel `c`, whose level is known to be at least `level`.
INLINE uint32_t decode_large(RangeDecoder* decoder, uint32_t level, uint32_t* context,
                             uint32_t depth, ColdModels cold, uint32_t c, uint32_t activity) {
  uint32_t magnitude = 1;
  NO_UNROLL while (level < depth && decode_bit_alone(decoder, hot_unary(context, level))) level++;
  if (UNLIKELY(level == depth)) {
    uint32_t* models = cold_context(cold, c, activity);
    NO_UNROLL while (level < TKV1_LEVELS && decode_bit_alone(decoder, models + 1 + level)) level++;
    if (level == TKV1_LEVELS) return TKV1_LIMIT;
    magnitude = 2 + decode_bit_alone(decoder, models + 1 + TKV1_LEVELS + level);
  } else if (level) {
    magnitude = 2 + decode_bit_alone(decoder, hot_mant(context, level));
  }
  return append_bypass_bits(decoder, magnitude, MAX(level, 1) - 1);
}

// Decodes one token, and gives the faults. A channel's `state` is its last integer << 2 | activity.
// `eager` is a constant.
INLINE uint32_t decode_token(RangeDecoder* decoder, uint32_t* hot, uint32_t* state, ColdModels cold,
                             const Tkv1Hot* layout, uint32_t width, uint32_t scale, int eager) {
  uint32_t max_residual = 0, max_integer = 0;
  uint32_t* context = hot_context(hot, layout[0], *state & 3);
  int32_t prediction = predict(layout[0], (int32_t)*state >> 2);
  Tkv1Hot next = load_layout(layout + 1);
  NO_UNROLL for (uint32_t c = 0; c < width; c++, state += HOT_STRIDE) {
    const int32_t next_state = state[HOT_STRIDE];
    Residual residual = eager ? decode_small(decoder, context) : decode_sign(decoder, context);
    if (UNLIKELY(residual.is_large | is_behind(decoder))) {
      catch_up(decoder);
      if (residual.is_large)
        residual.magnitude = decode_large(decoder, eager ? TKV1_EAGER_LEVELS : 0, context,
                                          layout[c].depth, cold, c, *state & 3);
    }
    const uint32_t integer =
        prediction + residual.magnitude * choose(residual.negative, -scale, scale);
    max_residual = MAX(max_residual, residual.magnitude);
    max_integer = MAX(max_integer, integer + (TKV1_LIMIT - 1));
    *state = 4 * integer + MIN(residual.magnitude, 2);
    // Loads from global memory start here, and are used here a value later. The branch above keeps
    // the compiler from moving them any closer to their use.
    context = hot_context(hot, next, next_state & 3), prediction = predict(next, next_state >> 2);
    next = load_layout(layout + c + 2);
    take_word(decoder);
  }
  return is_valid_token(max_residual, max_integer, scale) ? 0 : FAULT_STREAM;
}

// Decodes lane `index` into `place`. `state` has room for the lane's `hot_words`: a word for each
// channel, and then the hot models. `scratch` has room for its classes' models.
INLINE Outcome decode_lane(const Tkv1Tables* tables, uint32_t index, const Place* place,
                           SlotMap slots, int decode_only, uint32_t* state, uint32_t* scratch) {
  const Tkv1Lane* lane = tables->lanes + index;
  const Tkv1Hot* layout = tables->hot + lane->chan;
  const uint32_t width = lane->width;

  uint32_t started[STARTED_WORDS] = {0};
  const ColdModels cold = {scratch, tables->prior, started, tables->chans + lane->chan};
  uint32_t* hot = state + width * HOT_STRIDE;
  start_hot_models(hot, cold, layout, width);
  for (uint32_t c = 0; c < width; c++)
    state[c * HOT_STRIDE] = (uint32_t)layout[c].mu << 2;  // which predicts mu itself

  const uint64_t offset = join_words(tables->sides[index].offset, lane->offset);
  RangeDecoder decoder = open_decoder(tables->stream, offset, lane->length);
  LaneOutput out = open_output(tables, index, place, slots, decode_only);
  // Tokens outside the range are decoded too: only its end shows that a lane is valid.
  const int shallow = is_shallow(layout);
  for (uint32_t t = 0; t < out.lane.tokens; t++) {
    const uint32_t scale = out.lane.first + t < out.lane.sink ? 1 : out.lane.sink_div;
    out.outcome.faults |= shallow
                              ? decode_token(&decoder, hot, state, cold, layout, width, scale, 0)
                              : decode_token(&decoder, hot, state, cold, layout, width, scale, 1);
    char* row;
    if (find_row(&out, t, &row)) store_token(&out, t, row, state, HOT_STRIDE);
  }
  if (!ended_exactly(&decoder, offset, lane->length)) out.outcome.faults |= FAULT_STREAM;
  return out.outcome;
}
