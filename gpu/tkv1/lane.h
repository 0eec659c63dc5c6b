// Decodes one lane of a TKV1 batch, as a CUDA thread or in C: adaptive binary arithmetic decoding,
// AR(1) prediction, RoPE and the stores. `decode_lane`, at the end, is the entry. tkv1/tables.h
// gives the layout and the binarisation. The reference is native/tkv1_decode.c followed by
// `Rope.rotate`.
//
// A branch costs a warp more than a binary decision does, and among its 32 residuals some nearly
// always need each of the first few decisions. So those are decoded in a straight line, in which a
// thread that does not need one is merely not `active`.
//
// The host has checked the tables. The stream's bytes and the slot map are not trusted.
#pragma once
#include "tkv1/contexts.h"
#include "tkv1/lane_output.h"
#include "tkv1/range_decoder.h"

typedef struct {
  uint32_t magnitude;  // 2^24 or more if the stream is damaged
  uint32_t negative;
} Residual;

// The models of the first `depth` levels are hot, at `context`.
INLINE Residual decode_residual(RangeDecoder* decoder, uint32_t* context, uint32_t depth,
                                ColdModels cold, const Tkv1Chan* chan, uint32_t activity) {
  // The window then lasts for five adaptive bits and two bypass bits: all that are not in a loop.
  fill_window(decoder);
  const uint32_t nonzero = !decode_bit(decoder, context, 1);
  const uint32_t negative = decode_bypass(decoder, nonzero);
  uint32_t level = 0, more = nonzero, mant = 0;
  UNROLL for (uint32_t i = 0; i < TKV1_EAGER_LEVELS; i++) {
    const uint32_t is_hot = !i || i < depth;
    const uint32_t bit = decode_bit(decoder, hot_unary(context, i), more & is_hot);
    level += bit, more = bit | (more & !is_hot);
  }
  if (more) {
    NO_UNROLL while (level < depth) {
      ensure_bits(decoder, 32);  // for this bit, and then for `mant` and a bypass bit
      if (!decode_bit(decoder, hot_unary(context, level), 1)) break;
      level++;
    }
    if (UNLIKELY(level == depth)) {
      uint32_t* models = cold_context(cold, chan, activity);
      NO_UNROLL for (; level < TKV1_LEVELS; level++) {
        fill_window(decoder);
        if (!decode_bit(decoder, models + 1 + level, 1)) break;
      }
      if (level < TKV1_LEVELS) mant = decode_bit(decoder, models + 1 + TKV1_LEVELS + level, 1);
    }
  }
  const uint32_t has_hot_mant = level - 1 < depth - 1;
  mant |= decode_bit(decoder, hot_mant(context, choose(has_hot_mant, level, 0)), has_hot_mant);
  const uint32_t top_bits = 4 * nonzero + 2 * mant + decode_bypass(decoder, level > 1);
  Residual residual = {top_bits << level >> 2, negative};
  NO_UNROLL for (; level > 2; level--) {
    ensure_bits(decoder, 8);
    residual.magnitude |= decode_bypass(decoder, 1) << (level - 3);
  }
  return residual;
}

// Decodes one token, and gives the faults. A channel's `state` is its last integer << 2 | activity.
INLINE uint32_t decode_token(RangeDecoder* decoder, uint32_t* hot, uint32_t* state, ColdModels cold,
                             const Tkv1Chan* chans, const Tkv1Hot* layout, uint32_t width,
                             int32_t scale) {
  uint32_t faults = 0;
  // These are loaded a channel ahead, since the first model's address needs them.
  Tkv1Hot next_layout = load_layout(layout);
  int32_t next_state = *state;
  for (uint32_t c = 0; c < width; c++) {
    const int32_t last = next_state >> 2, mu = chans[c].mu, rho = chans[c].rho;
    const uint32_t activity = next_state & 3, depth = next_layout.depth;
    uint32_t* context = hot_context(hot, next_layout, activity);
    next_layout = load_layout(layout + c + 1), next_state = state[(c + 1) * HOT_STRIDE];
    const Residual residual = decode_residual(decoder, context, depth, cold, chans + c, activity);
    // The integer is the AR(1) prediction plus the residual. Its magnitude must be below 2^24.
    const int32_t signed_scale = choose(residual.negative, -scale, scale);
    const int64_t value =
        mu + (rho * (last - mu) >> 4) + (int64_t)(int32_t)residual.magnitude * signed_scale;
    const int valid = ((uint64_t)(value + 0xffffff) < 0x1ffffff) & (residual.magnitude < TKV1_LIMIT);
    faults |= valid ? 0 : FAULT_STREAM;
    state[c * HOT_STRIDE] = valid ? (uint32_t)value << 2 | MIN(residual.magnitude, 2) : 0;
  }
  return faults;
}

// Decodes lane `index` into `place`. `state` has room for the lane's `hot_words`: a word for each
// channel, and then the hot models. `scratch` has room for its classes' models.
INLINE Outcome decode_lane(const Tkv1Tables* tables, uint32_t index, const Place* place,
                           SlotMap slots, int decode_only, uint32_t* state, uint32_t* scratch) {
  const Tkv1Lane* lane = tables->lanes + index;
  const Tkv1Chan* chans = tables->chans + lane->chan;
  const Tkv1Hot* layout = tables->hot + lane->chan;
  const uint32_t width = lane->width;

  uint32_t started[STARTED_WORDS] = {0};
  const ColdModels cold = {scratch, tables->prior, started};
  uint32_t* hot = state + width * HOT_STRIDE;
  start_hot_models(hot, tables->prior, chans, layout, width);
  for (uint32_t c = 0; c < width; c++)
    state[c * HOT_STRIDE] = (uint32_t)chans[c].mu << 2;  // which predicts mu itself

  const uint64_t offset = join_words(tables->sides[index].offset, lane->offset);
  RangeDecoder decoder = open_decoder(tables->stream, offset, lane->length);
  LaneOutput out = open_output(tables, index, place, slots, decode_only);
  // Tokens outside the range are decoded too: only its end shows that a lane is valid.
  for (uint32_t t = 0; t < lane->tokens; t++) {
    out.outcome.faults |= decode_token(&decoder, hot, state, cold, chans, layout, width,
                                       lane->first + t < lane->sink ? 1 : lane->sink_div);
    char* row;
    if (find_row(&out, t, &row)) store_token(&out, t, row, state, HOT_STRIDE);
  }
  if (!ended_exactly(&decoder, offset, lane->length)) out.outcome.faults |= FAULT_STREAM;
  return out.outcome;
}
