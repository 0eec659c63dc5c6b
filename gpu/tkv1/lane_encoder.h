// Encodes one lane of a TKV1 stream in the GPU layout, as a CUDA thread or in C: RoPE undone, AR(1)
// prediction, rounding, and adaptive binary arithmetic coding. `encode_lane`, at the end, is the
// entry, and tkv1/jobs.h gives the layout. It must write the bytes of native/tkv1_encode.c.
//
// A token is first quantised, pair by pair, and then coded, channel by channel. The coding has the
// shape of tkv1/lane.h, for the same reason.
#pragma once
#include "tkv1/contexts.h"
#include "tkv1/quantise.h"
#include "tkv1/range_encoder.h"
#include "tkv1/source.h"

// The models of the first `depth` levels are hot, at `context`.
INLINE void encode_residual(RangeEncoder* encoder, int32_t residual, uint32_t* context,
                            uint32_t depth, ColdModels cold, const Tkv1Chan* chan,
                            uint32_t activity) {
  const uint32_t magnitude = residual < 0 ? -residual : residual, nonzero = magnitude != 0;
  const uint32_t zeros = leading_zeros(magnitude | 1), level = 31 - zeros;
  const uint32_t below = magnitude << zeros << 1;  // the bits under the leading one, at the top
  const uint32_t has_hot_mant = level - 1 < depth - 1;
  uint32_t* mant = hot_mant(context, choose(has_hot_mant, level, 0));
  uint32_t unary[TKV1_EAGER_LEVELS];
  UNROLL for (int i = 0; i < TKV1_EAGER_LEVELS; i++) unary[i] = *hot_unary(context, i);

  flush_words(encoder);
  encode_bit(encoder, context, *context, !nonzero, 1);
  const uint32_t mant_counters = *mant;  // Without a hot `mant`, this is the model just updated.
  encode_bypass(encoder, residual < 0, nonzero);
  UNROLL for (uint32_t i = 0; i < TKV1_EAGER_LEVELS; i++) {
    if (i % 2) ensure_room(encoder);
    const uint32_t active = (magnitude >= 1u << i) & (!i || i < depth);
    encode_bit(encoder, hot_unary(context, i), unary[i], active & (level > i), active);
  }
  if (level >= MIN(depth, TKV1_EAGER_LEVELS)) {
    NO_UNROLL for (uint32_t i = TKV1_EAGER_LEVELS; i <= MIN(level, depth - 1); i++) {
      ensure_room(encoder);
      encode_bit(encoder, hot_unary(context, i), *hot_unary(context, i), i < level, 1);
    }
    if (UNLIKELY(level >= depth)) {
      uint32_t* models = cold_context(cold, chan, activity);
      NO_UNROLL for (uint32_t i = depth; i <= level; i++) {
        flush_words(encoder);
        encode_bit(encoder, models + 1 + i, models[1 + i], i < level, 1);
      }
      flush_words(encoder);
      uint32_t* cold_mant = models + 1 + TKV1_LEVELS + level;
      encode_bit(encoder, cold_mant, *cold_mant, below >> 31, 1);
    }
  }
  ensure_room(encoder);
  encode_bit(encoder, mant, mant_counters, has_hot_mant & below >> 31, has_hot_mant);
  encode_bypass(encoder, below >> 30 & 1, level > 1);
  NO_UNROLL for (uint32_t i = 2; i < level; i++) {
    ensure_room(encoder);
    encode_bypass(encoder, below << i >> 31, 1);
  }
}

// A lane's channels. Each has two words beside the hot models: its last integer, and its last
// residual << 2 | the activity that came before that.
typedef struct {
  const Tkv1Chan* chans;
  uint32_t *integers, *residuals;
  uint32_t half;  // of the lane's width
  Quantiser quantiser;
  double squared_errors[2];  // in units: of the pairs' first channels, and of their second ones
  uint32_t too_far;          // whether an integer or a residual reached 2^24
} LaneChannels;

INLINE void quantise_channel(LaneChannels* lane, uint32_t side, uint32_t pair, float value) {
  const uint32_t c = side * lane->half + pair, at = c * HOT_STRIDE;
  const int32_t mu = lane->chans[c].mu, rho = lane->chans[c].rho;
  const int32_t before = (int32_t)lane->residuals[at] >> 2;
  const int32_t prediction = mu + (rho * ((int32_t)lane->integers[at] - mu) >> 4);
  const Quantised made = quantise(&lane->quantiser, value, prediction);
  lane->squared_errors[side] += made.error * made.error;
  lane->too_far |= made.too_far;
  lane->integers[at] = made.integer;
  lane->residuals[at] = (uint32_t)made.residual << 2 | MIN(before < 0 ? -before : before, 2);
}

INLINE void quantise_token(LaneChannels* lane, const char* row, const Place* place,
                           const Pair* pairs, uint32_t runs, uint32_t rope, uint64_t position) {
  const uint32_t dtype = place->dtype;
  if (runs && element_bits(dtype) == 16 && place->channel_stride == 2 && (uint64_t)row % 16 == 0) {
    for (uint32_t i = 0; i < lane->half; i += 8) {
      float a[8], b[8];
      load_eight(row, pairs[i].first, dtype, a);
      load_eight(row, pairs[i].second, dtype, b);
      if (rope) {
        UNROLL for (int j = 0; j < 8; j++) unrotate(a + j, b + j, pairs[i + j].frequency, position);
      }
      UNROLL for (int j = 0; j < 8; j++) {
        quantise_channel(lane, 0, i + j, a[j]);
        quantise_channel(lane, 1, i + j, b[j]);
      }
    }
    return;
  }
  NO_UNROLL for (uint32_t i = 0; i < lane->half; i++) {
    uint32_t first, second;
    load_pair(row, place, dtype, pairs[i], &first, &second);
    float a = source_value(first, dtype), b = source_value(second, dtype);
    if (rope) unrotate(&a, &b, pairs[i].frequency, position);
    quantise_channel(lane, 0, i, a);
    quantise_channel(lane, 1, i, b);
  }
}

// Encodes lane `number` of job `job_number`. `state` has room for two words for each channel, and
// then the hot models.
INLINE void encode_lane(const Tkv1EncodeLaunch* launch, uint32_t job_number, uint32_t number,
                        const Place* place, uint32_t* state) {
  const Tkv1Job* job = launch->jobs + job_number;
  const Tkv1Array* array = launch->sources.arrays + job->array;
  const uint32_t width = job->width, head_groups = 2 * array->pair_count / width;
  const uint32_t group = number / job->blocks, block = number % job->blocks;
  const uint64_t in_stream = (uint64_t)block * array->heads * head_groups + group;
  const Tkv1Chan* chans = launch->chans + job->chan + group * width;
  const Tkv1Hot* layout = launch->hot + job->chan + group * width;
  const Pair* pairs = launch->sources.pairs + array->pairs + group % head_groups * width / 2;
  char* head = head_address(place, group / head_groups);

  uint32_t started[STARTED_WORDS] = {0};
  uint32_t* scratch = launch->scratch + job->scratch + in_stream * job->scratch_words;
  const ColdModels cold = {scratch, launch->prior, started};
  uint32_t* hot = state + 2 * width * HOT_STRIDE;
  start_hot_models(hot, launch->prior, chans, layout, width);
  LaneChannels lane = {chans, state, state + width * HOT_STRIDE, width / 2, quantiser_for(job->unit)};
  for (uint32_t c = 0; c < width; c++)
    lane.integers[c * HOT_STRIDE] = chans[c].mu, lane.residuals[c * HOT_STRIDE] = 0;

  RangeEncoder encoder = open_encoder(launch->coded + job->coded + in_stream * job->room, job->room);
  const uint32_t first = (job->first_block + block) * job->block_tokens;
  const uint32_t end = first + MIN(job->block_tokens, array->tokens - first);
  for (uint32_t token = first; token < end; token++) {
    set_scale(&lane.quantiser, token < job->sink ? 1 : job->sink_div);
    quantise_token(&lane, source_row(place, launch->sources.slots, head, token), place, pairs,
                   job->runs, array->rope, (uint64_t)array->start + token);
    if (UNLIKELY(lane.too_far)) break;
    // These are loaded a channel ahead, since the models' addresses need them.
    Tkv1Hot next_layout = load_layout(layout);
    int32_t next_word = *lane.residuals;
    for (uint32_t c = 0; c < width; c++) {
      const int32_t residual = next_word >> 2;
      const uint32_t activity = next_word & 3, depth = next_layout.depth;
      uint32_t* context = hot_context(hot, next_layout, activity);
      next_layout = load_layout(layout + c + 1), next_word = lane.residuals[(c + 1) * HOT_STRIDE];
      encode_residual(&encoder, residual, context, depth, cold, chans + c, activity);
    }
  }
  const Tkv1LaneResult result = {
      tallied_error(lane.squared_errors[0] + lane.squared_errors[1], job->sink_div),
      lane.too_far ? 0 : close_encoder(&encoder), job_number};
  launch->results[job->first_result + in_stream] = result;
}
