// Encodes one lane of a TKV1 stream in the GPU layout, as a CUDA thread or in C: RoPE undone, AR(1)
// prediction, rounding, and adaptive binary arithmetic coding. `encode_lane`, at the end, is the
// entry, and tkv1/jobs.h gives the layout. It must write the bytes of native/tkv1_encode.c.
//
// A token is first quantised, pair by pair, and then coded, channel by channel. The coding has the
// shape of tkv1/lane.h, for the same reason.
#pragma once
#include "tkv1/contexts.h"
#include "tkv1/pack.h"
#include "tkv1/quantise.h"
#include "tkv1/range_encoder.h"
#include "tkv1/source.h"

INLINE uint32_t magnitude_of(int32_t number) { return number < 0 ? -(uint32_t)number : number; }

#define SMALL_MOVES (2 * TKV1_EAGER_LEVELS + 1)  // the most that a residual of those levels has

// Narrows the range for a residual of the eager levels. Of a larger one it takes the decisions up
// to the last of their unary bits. The models are hot, at `context`.
INLINE void narrow_small(uint32_t* range, uint32_t magnitude, uint32_t negative, uint32_t* context,
                         Move moves[SMALL_MOVES]) {
  const uint32_t zeros = leading_zeros(magnitude | 1), level = 31 - zeros;
  // The leading one is at the top of this, and the bits under it follow.
  const uint32_t below = magnitude << zeros;
  *moves++ = narrow_by(range, context, !magnitude, 1);
  *moves++ = narrow_evenly(range, negative, magnitude != 0);
  UNROLL for (int i = 0; i < TKV1_EAGER_LEVELS; i++) {
    *moves++ = narrow_by(range, hot_unary(context, i), magnitude >= 2u << i, magnitude >= 1u << i);
  }
  uint32_t* mant = hot_mant(context, MIN(level, TKV1_EAGER_LEVELS - 1));
  UNROLL for (int i = 0; i < TKV1_EAGER_LEVELS - 1; i++) {
    const uint32_t active = (magnitude >= 2u << i) & (level < TKV1_EAGER_LEVELS);
    const uint32_t bit = active & ((below & 1u << (30 - i)) != 0);
    *moves++ = i ? narrow_evenly(range, bit, active) : narrow_by(range, mant, bit, active);
  }
}

// Encodes the magnitude of a residual of channel `c`, from unary bit `first` on.
INLINE void encode_large(RangeEncoder* encoder, uint32_t magnitude, uint32_t first,
                         uint32_t* context, uint32_t depth, ColdModels cold, uint32_t c,
                         uint32_t activity) {
  uint32_t* range = &encoder->range;
  const uint32_t level = 31 - leading_zeros(magnitude);
  const uint32_t mant_bit = 2 * magnitude >> level & 1;
  NO_UNROLL for (uint32_t i = first; i <= level && i < depth; i++) {
    apply_move(encoder, narrow_by(range, hot_unary(context, i), i < level, 1));
  }
  if (UNLIKELY(level >= depth)) {
    uint32_t* models = cold_context(cold, c, activity);
    NO_UNROLL for (uint32_t i = depth; i <= level; i++) {
      apply_move(encoder, narrow_by(range, models + 1 + i, i < level, 1));
    }
    apply_move(encoder, narrow_by(range, models + 1 + TKV1_LEVELS + level, mant_bit, 1));
  } else if (level) {
    apply_move(encoder, narrow_by(range, hot_mant(context, level), mant_bit, 1));
  }
  encode_bypass_bits(encoder, magnitude, MAX(level, 1) - 1);
}

// Encodes one token's residuals, whose words are as in LaneChannels. `eager` is a constant.
INLINE void encode_token(RangeEncoder* encoder, uint32_t* hot, const uint32_t* residuals,
                         ColdModels cold, const Tkv1Hot* layout, uint32_t width, int eager) {
  int32_t word = *residuals;
  uint32_t* context = hot_context(hot, layout[0], word & 3);
  Tkv1Hot next = load_layout(layout + 1);
  NO_UNROLL for (uint32_t c = 0; c < width; c++) {
    const uint32_t negative = word < 0, magnitude = magnitude_of(word >> 2);
    const int32_t next_word = residuals[(c + 1) * HOT_STRIDE];
    Move moves[SMALL_MOVES] = {{0, 0}};
    if (eager) {
      narrow_small(&encoder->range, magnitude, negative, context, moves);
    } else {
      moves[0] = narrow_by(&encoder->range, context, !magnitude, 1);
      moves[1] = narrow_evenly(&encoder->range, negative, magnitude != 0);
    }
    uint32_t bits = 0;
    UNROLL for (int i = 0; i < SMALL_MOVES; i++) bits += moves[i].bits;
    const uint32_t first_large = eager ? TKV1_EAGER_LEVELS : 0;
    if (UNLIKELY(bits > BURST_BITS || magnitude >> first_large)) {
      apply_moves(encoder, moves, 3);  // Each of these is a burst.
      apply_moves(encoder, moves + 3, 2);
      apply_moves(encoder, moves + 5, 4);
      if (magnitude >> first_large)
        encode_large(encoder, magnitude, first_large, context, layout[c].depth, cold, c, word & 3);
    } else {
      apply_moves(encoder, moves, SMALL_MOVES);
    }
    // As in tkv1/lane.h, this load has a value's time to arrive.
    word = next_word, context = hot_context(hot, next, word & 3);
    next = load_layout(layout + c + 2);
  }
}

// A lane's channels. Each has two words beside the hot models: its last integer, and its last
// residual << 2 | the activity that came before that.
typedef struct {
  const Tkv1Hot* layout;
  uint32_t *integers, *residuals;
  uint32_t half;  // of the lane's width
  Quantiser quantiser;
  double squared_errors[2];  // in units: of the pairs' first channels, and of their second ones
  uint32_t max_residual, max_integer;  // of the token, for `is_valid_token`
} LaneChannels;

INLINE void quantise_channel(LaneChannels* lane, uint32_t side, uint32_t pair, float value,
                             int binary) {
  const uint32_t c = side * lane->half + pair, at = c * HOT_STRIDE;
  const uint32_t activity = MIN(magnitude_of((int32_t)lane->residuals[at] >> 2), 2);
  const int32_t prediction = predict(load_layout(lane->layout + c), lane->integers[at]);
  const Quantised made = quantise(&lane->quantiser, value, prediction, binary);
  lane->squared_errors[side] += made.error * made.error;
  lane->max_residual = MAX(lane->max_residual, magnitude_of(made.residual));
  lane->max_integer = MAX(lane->max_integer, (uint32_t)made.integer + (TKV1_LIMIT - 1));
  lane->integers[at] = made.integer;
  lane->residuals[at] = (uint32_t)made.residual << 2 | activity;
}

INLINE void quantise_token(LaneChannels* lane, const char* row, const Place* place,
                           const Pair* pairs, uint32_t runs, uint32_t rope, uint64_t position) {
  const uint32_t dtype = place->dtype;
  const int adjacent = element_bits(dtype) == 16 && place->channel_stride == 2;
  lane->max_residual = lane->max_integer = 0;
  if (runs && adjacent && (uint64_t)row % 16 == 0 && is_binary(&lane->quantiser)) {
    for (uint32_t i = 0; i < lane->half; i += 8) {
      float a[8], b[8];
      load_eight(row, pairs[i].first, dtype, a);
      load_eight(row, pairs[i].second, dtype, b);
      if (rope) {
        UNROLL for (int j = 0; j < 8; j++) unrotate(a + j, b + j, pairs[i + j].frequency, position);
      }
      UNROLL for (int j = 0; j < 8; j++) {
        quantise_channel(lane, 0, i + j, a[j], 1);
        quantise_channel(lane, 1, i + j, b[j], 1);
      }
    }
    return;
  }
  NO_UNROLL for (uint32_t i = 0; i < lane->half; i++) {
    uint32_t first, second;
    load_pair(row, place, dtype, pairs[i], &first, &second);
    float a = source_value(first, dtype), b = source_value(second, dtype);
    if (rope) unrotate(&a, &b, pairs[i].frequency, position);
    quantise_channel(lane, 0, i, a, 0);
    quantise_channel(lane, 1, i, b, 0);
  }
}

// Encodes lane `number` of job `job_number`, and gives its tally. `state` has room for two words
// for each channel, and then the hot models.
INLINE Tkv1JobTally encode_lane(const Tkv1EncodeLaunch* launch, uint32_t job_number,
                                uint32_t number, const Place* place, uint32_t* state) {
  const Tkv1Job* job = launch->jobs + job_number;
  const Tkv1Array* array = launch->sources.arrays + job->array;
  const uint32_t width = job->width, head_groups = 2 * array->pair_count / width;
  const uint32_t group = number / job->blocks, block = number % job->blocks;
  const uint64_t in_stream = (uint64_t)block * array->heads * head_groups + group;
  const Tkv1Chan* chans = launch->chans + job->chan + group * width;
  const Tkv1Hot* layout = launch->hot + job->chan + group * width;
  const Pair* pairs = launch->sources.pairs + array->pairs + group % head_groups * width / 2;
  const Pair first_pair = *pairs;
  char* head = head_address(place, group / head_groups);

  uint32_t started[STARTED_WORDS] = {0};
  uint32_t* scratch = launch->scratch + job->scratch + in_stream * job->scratch_words;
  const ColdModels cold = {scratch, launch->prior, started, chans};
  uint32_t* hot = state + 2 * width * HOT_STRIDE;
  start_hot_models(hot, cold, layout, width);
  LaneChannels lane = {layout, state, state + width * HOT_STRIDE, width / 2,
                       quantiser_for(job->unit)};
  for (uint32_t c = 0; c < width; c++)
    lane.integers[c * HOT_STRIDE] = layout[c].mu, lane.residuals[c * HOT_STRIDE] = 0;

  RangeEncoder encoder =
      open_encoder(launch->coded + job->coded + in_stream * job->room, job->room);
  const uint32_t first = (job->first_block + block) * TKV1_BLOCK;
  const uint32_t end = first + MIN(TKV1_BLOCK, array->tokens - first);
  const uint32_t sink = job->sink, sink_div = job->sink_div, runs = job->runs, rope = array->rope;
  const uint64_t start = array->start;
  const int shallow = is_shallow(layout);
  const char* row = source_row(place, launch->sources.slots, head, first);
  int too_far = 0;
  for (uint32_t token = first; token < end; token++) {
    set_scale(&lane.quantiser, token < sink ? 1 : sink_div);
    quantise_token(&lane, row, place, pairs, runs, rope, start + token);
    too_far = !is_valid_token(lane.max_residual, lane.max_integer, lane.quantiser.scale);
    if (UNLIKELY(too_far)) break;
    row = source_row(place, launch->sources.slots, head, MIN(token + 1, end - 1));
    prefetch(row + first_pair.first * place->channel_stride);
    prefetch(row + MAX(first_pair.second, 0) * place->channel_stride);
    if (shallow)
      encode_token(&encoder, hot, lane.residuals, cold, layout, width, 0);
    else
      encode_token(&encoder, hot, lane.residuals, cold, layout, width, 1);
  }
  const uint32_t length = too_far ? TKV1_TOO_FAR : close_encoder(&encoder);
  const Tkv1Substream substream = {length <= job->max_length ? length : 0, job_number};
  launch->substreams[job->first_substream + in_stream] = substream;
  launch->sizes[job->first_substream + in_stream] =
      framed_size(substream.length) + (in_stream ? 0 : job->header_size);
  const double squared_error = lane.squared_errors[0] + lane.squared_errors[1];
  const Tkv1JobTally tally = {(uint64_t)tallied_error(squared_error, sink_div), length};
  return tally;
}
